"""Our checkpoint format, a dict that `torch.load(weights_only=True)` opens, and other projects' files in its form."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, cast

import torch
from torch import Tensor

from efficientdet.common.console import log
from efficientdet.common.files import atomic_write
from efficientdet.config.settings import DEFAULTS, Settings
from efficientdet.data.build import load_dataset
from efficientdet.errors import InputError
from efficientdet.model.efficientdet import EfficientDet
from efficientdet.model.spec import ModelSpec
from efficientdet.weights.convert.class_names import Categories, infer_class_names
from efficientdet.weights.convert.third_party import ThirdPartyCheckpoint, convert, require_architecture
from efficientdet.weights.convert.yaed import parse_epoch_and_step
from efficientdet.weights.safe_load import damaged_error, safe_load
from efficientdet.weights.state_dict import check_state_dict, empty_network, expected_state_dict

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Checkpoint:
    spec: ModelSpec
    model: dict[str, Tensor]  # the weights that validation uses
    step: int = 0
    settings: dict[str, Any] = field(default_factory=dict)  # of the run, as `parse_settings` reads them
    training: dict[str, Any] | None = None  # what resuming needs; only `last.pth` has it

    def network(self) -> EfficientDet:
        network = empty_network(self.spec)
        network.load_state_dict(self.model)
        return network


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Atomic and synced. Raises OSError when the disk refuses, and leaves the earlier file whole."""
    contents = {"format_version": FORMAT_VERSION, **vars(checkpoint), "spec": checkpoint.spec.to_dict()}
    with atomic_write(path) as file:
        watched = _WatchedFile(file)
        try:
            torch.save(_on_cpu(contents), cast(BinaryIO, watched))
        except RuntimeError:
            if watched.failure is None:
                raise
        if watched.failure is not None:
            raise watched.failure


def _on_cpu(value: Any) -> Any:
    """A plain `torch.load` puts each tensor back on its device, and fails on a machine that has none such."""
    if isinstance(value, dict):
        return {key: _on_cpu(item) for key, item in value.items()}
    return value.cpu() if isinstance(value, Tensor) else value


class _WatchedFile:
    """Remembers why a write failed. torch reports only a RuntimeError about the position in its archive."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.flush = file, file.flush
        self.failure: BaseException | None = None

    def write(self, data: bytes) -> int:
        try:
            return self._file.write(data)
        except BaseException as error:
            self.failure = self.failure or error
            raise


def load_checkpoint(path: Path, settings: Settings | None = None) -> Checkpoint:
    """Ours as it was saved, or YAED's or effdet's. `settings` supplies what their files do not hold."""
    settings = settings or DEFAULTS
    weights = read_weights(path, settings)
    return weights if isinstance(weights, Checkpoint) else _completed(path, weights, settings)


def read_weights(path: Path, settings: Settings) -> Checkpoint | ThirdPartyCheckpoint:
    contents = safe_load(path)
    if not (isinstance(contents, dict) and "format_version" in contents):
        return convert(path, contents, settings)
    checkpoint = _own(path, contents)
    require_architecture(path, checkpoint.spec, settings)
    return checkpoint


def _own(path: Path, contents: dict[str, Any]) -> Checkpoint:
    version = contents["format_version"]
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{path}: written by a newer release (format {version}; this one reads {FORMAT_VERSION}). "
            "Upgrade efficientdet."
        )
    kinds = {"format_version": int, "spec": dict, "model": dict, "step": int, "settings": dict, "training": dict | None}
    contents = {"settings": {}, "training": None, **contents}
    if wrong := [key for key, kind in kinds.items() if not isinstance(contents.get(key), cast(type, kind))]:
        raise damaged_error(path, f"it has no usable {wrong[0]!r}")
    try:
        spec = ModelSpec.from_dict(contents["spec"])
        wanted = expected_state_dict(spec)
    except InputError as error:
        raise InputError(f"{path}: {error} The file may need a newer timm.") from error
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise damaged_error(path, "its 'spec' describes no network") from error
    model = {str(name): tensor for name, tensor in contents["model"].items() if isinstance(tensor, Tensor)}
    check_state_dict(
        path, model, wanted, "the network that it describes", "Was it edited, or written with another timm?"
    )
    return Checkpoint(spec, model, contents["step"], contents["settings"], contents["training"])


def _completed(path: Path, foreign: ThirdPartyCheckpoint, settings: Settings) -> Checkpoint:
    spec = foreign.spec.with_overrides(settings)
    if spec.anchors.per_cell != foreign.anchors_per_cell:
        raise InputError(
            f"{path} was trained with {foreign.anchors_per_cell} anchors a cell, but anchors_scales and anchors_ratios "
            f"make {spec.anchors.per_cell}. The file does not hold its anchors: give -p the project that trained it."
        )
    ids = tuple(range(1, foreign.slots + 1))
    classes = infer_class_names(foreign.slots, settings.obj_list, lambda: _dataset_categories(settings))
    if classes is None:
        classes = tuple(f"class {each}" for each in ids)
        log.warning(
            "%s does not name its %d classes, so they go by category id. To name them, give -p a project whose "
            "obj_list has %d entries.", path, foreign.slots, foreign.slots,
        )  # fmt: skip
    log.info(
        "Loaded %s's %s from %s: %d classes, images of %dx%d.",
        foreign.project, spec.size.name, path, sum(map(bool, classes)), *spec.image_size,
    )  # fmt: skip
    _, step = parse_epoch_and_step(path) or (0, 0)
    return Checkpoint(replace(spec, classes=classes, category_ids=ids), foreign.model, step)


def _dataset_categories(settings: Settings) -> Categories:
    """Prediction may have a project without its dataset."""
    if (settings.data is None and settings.project_name is None) or not settings.data_folder.is_dir():
        return (), ()
    try:
        index = load_dataset(replace(settings, obj_list=None), ("val",), with_images=False)
    except InputError as error:
        log.info("The dataset cannot name the classes: %s", error)
        return (), ()
    return index.classes, index.category_ids
