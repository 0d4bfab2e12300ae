"""Recognizing a checkpoint of YAED or effdet by its contents, and converting its state dict to our keys."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from efficientdet.common.console import printable
from efficientdet.config.settings import Settings
from efficientdet.config.sizes import DEFAULT_MODEL, SIZES, ModelSize
from efficientdet.errors import InputError
from efficientdet.model.spec import AnchorSpec, ModelSpec
from efficientdet.weights.convert import effdet, yaed
from efficientdet.weights.state_dict import BOX_OUTPUT, CLASS_OUTPUT, StateDict, check_state_dict, expected_state_dict

# Where a checkpoint may keep its state dict. EMA weights are preferred.
_STATE_DICT_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model")
_WRAPPER_PREFIXES = re.compile(r"^(?:(?:module|model|_orig_mod)\.)+")
_SIZE_IN_NAME = re.compile(r"(?:(?<![a-z0-9])|(?<=det))d\dx?(?![a-z0-9])")


class Project(NamedTuple):
    """Another implementation of EfficientDet whose checkpoints can be converted."""

    name: str
    to_their_keys: Callable[[Sequence[str], ModelSize], list[str]]
    is_unused: Callable[[str, ModelSize], bool]
    zero_pool_padding: bool
    supported: str  # names the supported models in error messages

    def to_their_key(self, our_key: str) -> str:
        """Return this project's key for `our_key`, which must belong to a head."""
        return self.to_their_keys([our_key], SIZES[DEFAULT_MODEL])[0]


YAED = Project("YAED", yaed.to_their_keys, yaed.is_unused, True, "YAED's unmodified D0 to D7x")
EFFDET = Project(
    "effdet", effdet.to_their_keys, effdet.is_unused, False, "effdet's tf_efficientdet_d0 to d7x and lite0 to lite4"
)


@dataclass(frozen=True, eq=False)
class ThirdPartyCheckpoint:
    """A converted checkpoint. Its shapes show how many classes and anchors there are, but not which ones."""

    project: str
    spec: ModelSpec  # without classes, and with the default anchors
    model: StateDict  # with our keys
    num_classes: int
    anchors_per_cell: int


def convert(path: Path, contents: Any, settings: Settings) -> ThirdPartyCheckpoint:
    """Convert the `contents` of the file `path`. `settings` may choose between D6 and D7, which have equal shapes."""
    project, weights = _detect_project(path, contents)
    spec = ModelSpec.standard(_infer_model(path, project, weights, effdet.model_name(contents), settings), ())
    require_architecture(path, spec, settings)
    spec = replace(spec, zero_pool_padding=project.zero_pool_padding, **effdet.preprocessing(path, contents))
    per_cell = max(_out_channels(project, weights, BOX_OUTPUT) // 4, 1)
    num_classes = max(_out_channels(project, weights, CLASS_OUTPUT) // per_cell, 1)

    ours = expected_state_dict(
        replace(spec, classes=("",) * num_classes, anchors=AnchorSpec(1.0, (1.0,) * per_cell, ((1.0, 1.0),)))
    )
    key_map = dict(zip(project.to_their_keys(list(ours), spec.size), ours, strict=True))
    # Some files lack BatchNorm's counters, and no result depends on them.
    counters = {key: torch.tensor(0) for key in key_map if key.endswith("num_batches_tracked")}
    weights = {key: tensor for key, tensor in weights.items() if not project.is_unused(key, spec.size)} | counters
    expected = {their_key: ours[our_key] for their_key, our_key in key_map.items()}
    check_state_dict(
        path, weights, expected, f"{project.name}'s {spec.size.name}", f"Only {project.supported} can be loaded."
    )
    if bad_key := next((key for key, tensor in weights.items() if not tensor.isfinite().all()), None):
        raise InputError(
            f"{path}: {bad_key} holds NaN or infinity, so its training may have diverged. Use an earlier checkpoint."
        )
    model = {our_key: weights[their_key].detach().to(ours[our_key].dtype) for their_key, our_key in key_map.items()}
    return ThirdPartyCheckpoint(project.name, spec, model, num_classes, per_cell)


def require_architecture(path: Path, spec: ModelSpec, settings: Settings) -> None:
    """Raise InputError if `settings` name another size or backbone than the `spec` of the file `path`.

    A timm tag, such as ".in1k", is ignored. It only names the backbone's initial weights.
    """
    if settings.model_name is not None and settings.model_name != spec.model:
        raise InputError(
            f"{path} holds a {spec.size.name}, but the settings ask for a {SIZES[settings.model_name].name}. "
            f"Give --model {spec.model}, or leave out --model and -c."
        )
    if settings.backbone is not None and settings.backbone.split(".")[0] != spec.backbone.split(".")[0]:
        raise InputError(
            f"{path} has the backbone {printable(spec.backbone)}, but backbone is {settings.backbone!r}. "
            "Leave that setting out, or use other weights."
        )


def _detect_project(path: Path, contents: Any) -> tuple[Project, StateDict]:
    if isinstance(contents, Mapping):
        stored = next((contents[key] for key in _STATE_DICT_KEYS if isinstance(contents.get(key), Mapping)), contents)
        weights = {
            effdet.normalize_key(_WRAPPER_PREFIXES.sub("", key)): tensor
            for key, tensor in stored.items()
            if isinstance(key, str) and isinstance(tensor, Tensor)
        }
        for project in (YAED, EFFDET):
            if project.to_their_key("box_head.depthwise.weight") in weights:
                return project, weights
    raise InputError(
        f"{path}: not a checkpoint of a known detector. "
        f"Only those of this project, {YAED.supported}, and {EFFDET.supported} can be loaded."
    )


def _out_channels(project: Project, weights: StateDict, our_layer: str) -> int:
    """Return 0 for a missing layer, which `check_state_dict` reports later."""
    weight = weights.get(project.to_their_key(f"{our_layer}.weight"))
    return len(weight) if weight is not None and weight.ndim and weight.numel() else 0


def _infer_model(path: Path, project: Project, weights: StateDict, model_name: str, settings: Settings) -> str:
    """Decide by the shapes, then by the settings, then by the stored model name, and then by the file name."""
    channels = _out_channels(project, weights, "box_head.depthwise")
    is_lite = project is EFFDET and not any(".se." in key for key in weights)  # no squeeze-and-excitation
    candidates = [model for model, size in SIZES.items() if (size.fpn_channels, size.is_lite) == (channels, is_lite)]
    if not candidates:
        raise InputError(f"{path}: its heads have {channels} channels. Only {project.supported} can be loaded.")
    levels = 6 if project.to_their_key("box_head.layers.0.norms.5.weight") in weights else 5
    candidates = [model for model in candidates if SIZES[model].num_levels == levels] or candidates
    requested = settings.model_name
    if requested is not None and requested in candidates:
        return requested
    if len(candidates) == 1:
        return candidates[0]
    for name in (model_name, path.name) if requested is None else ():
        named = [model for model in candidates if model in _SIZE_IN_NAME.findall(name.lower())]
        if len(named) == 1:
            return named[0]
    raise InputError(
        f"{path} holds a {' or a '.join(SIZES[model].name for model in candidates)}, which have the same shapes. "
        f"Choose one with {' or '.join(f'--model {model}' for model in candidates)}."
    )
