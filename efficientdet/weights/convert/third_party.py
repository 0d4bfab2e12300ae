"""Recognizing another project's checkpoint by its content, and giving its tensors our names."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from efficientdet.common.console import printable
from efficientdet.config.settings import Settings
from efficientdet.errors import InputError
from efficientdet.model.sizes import SIZES, ModelSize
from efficientdet.model.spec import AnchorSpec, ModelSpec
from efficientdet.weights.convert import effdet, yaed
from efficientdet.weights.state_dict import BOX_OUTPUT, CLASS_OUTPUT, StateDict, check_state_dict, expected_state_dict


class Project(NamedTuple):
    name: str
    their_names: Callable[[Sequence[str], ModelSize], list[str]]
    is_unused: Callable[[str, ModelSize], bool]
    zero_pool_padding: bool
    supported: str

    def their_name(self, ours: str, size: ModelSize = SIZES[0]) -> str:
        return self.their_names([ours], size)[0]


YAED = Project("YAED", yaed.their_names, yaed.is_unused, True, "YAED's unmodified D0 to D7x")
EFFDET = Project("effdet", effdet.their_names, effdet.is_unused, False, "effdet's tf_efficientdet_d0 to d7x")

_HOLDERS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model")  # averaged weights first
_WRAPPERS = re.compile(r"^(?:(?:module|model|_orig_mod)\.)+")
_SIZE_IN_NAME = re.compile(r"(?:(?<![a-z0-9])|(?<=det))d\dx?(?![a-z0-9])")


@dataclass(frozen=True, eq=False)
class ThirdPartyCheckpoint:
    """Weights tell how many classes and anchors there are, but not which: `spec` has none, and the usual anchors."""

    project: str
    spec: ModelSpec
    model: StateDict
    slots: int
    anchors_per_cell: int


def convert(path: Path, contents: Any, settings: Settings) -> ThirdPartyCheckpoint:
    project, found = _recognize(path, contents)
    spec = ModelSpec.standard(_compound_coef(path, project, found, effdet.model_name(contents), settings), ())
    require_architecture(path, spec, settings)
    spec = replace(spec, zero_pool_padding=project.zero_pool_padding, **effdet.preprocessing(path, contents))
    box_rows, class_rows = (_rows(found, project.their_name(f"{x}.weight")) for x in (BOX_OUTPUT, CLASS_OUTPUT))
    per_cell = max(box_rows // 4, 1)
    slots = max(class_rows // per_cell, 1)

    ours = expected_state_dict(
        replace(spec, classes=("",) * slots, anchors=AnchorSpec(1.0, (1.0,) * per_cell, ((1.0, 1.0),)))
    )
    names = dict(zip(project.their_names(list(ours), spec.size), ours, strict=True))
    # No result depends on BatchNorm's counters, which some files lack.
    counters = {name: torch.tensor(0) for name in names if name.endswith("num_batches_tracked")}
    found = {name: tensor for name, tensor in found.items() if not project.is_unused(name, spec.size)} | counters
    wanted = {theirs: ours[name] for theirs, name in names.items()}
    check_state_dict(
        path, found, wanted, f"{project.name}'s {spec.size.name}", f"Only {project.supported} can be loaded."
    )
    if broken := next((name for name, tensor in found.items() if not tensor.isfinite().all()), None):
        raise InputError(f"{path}: {broken} holds NaN or infinity, as after a run diverges. Use an earlier checkpoint.")
    model = {name: found[theirs].detach().to(ours[name].dtype) for theirs, name in names.items()}
    return ThirdPartyCheckpoint(project.name, spec, model, slots, per_cell)


def require_architecture(path: Path, spec: ModelSpec, settings: Settings) -> None:
    """Refuse a size or a backbone that contradicts the file's. A tag only says where a backbone's weights began."""
    if settings.compound_coef is not None and settings.compound_coef != spec.compound_coef:
        raise InputError(
            f"{path} holds a {spec.size.name}, but compound_coef is {settings.compound_coef} "
            f"({SIZES[settings.compound_coef].name}). Give -c {spec.compound_coef}, or leave it out."
        )
    if settings.backbone is not None and settings.backbone.split(".")[0] != spec.backbone.split(".")[0]:
        raise InputError(
            f"{path} has the backbone {printable(spec.backbone)}, but backbone is {settings.backbone!r}. "
            "Leave that setting out, or use other weights."
        )


def _recognize(path: Path, contents: Any) -> tuple[Project, StateDict]:
    if isinstance(contents, Mapping):
        held = next((contents[key] for key in _HOLDERS if isinstance(contents.get(key), Mapping)), contents)
        found = {
            effdet.usual_name(_WRAPPERS.sub("", name)): tensor
            for name, tensor in held.items()
            if isinstance(name, str) and isinstance(tensor, Tensor)
        }
        for project in (YAED, EFFDET):
            if project.their_name("box_head.depthwise.weight") in found:
                return project, found
    raise InputError(
        f"{path}: not a checkpoint of a known detector. "
        f"Only those of `efficientdet train`, {YAED.supported} and {EFFDET.supported} can be loaded."
    )


def _rows(found: StateDict, name: str) -> int:
    """0 for a tensor that is not there, which the comparison of all names then reports."""
    return len(found[name]) if name in found and found[name].ndim and found[name].numel() else 0


def _compound_coef(path: Path, project: Project, found: StateDict, model_name: str, settings: Settings) -> int:
    width = _rows(found, project.their_name("box_head.depthwise.weight"))
    fitting = [coef for coef, size in enumerate(SIZES) if size.width == width]
    if not fitting:
        raise InputError(f"{path}: its heads have {width} channels. Only {project.supported} can be loaded.")
    levels = 6 if project.their_name("box_head.layers.0.norms.5.weight") in found else 5
    fitting = [coef for coef in fitting if SIZES[coef].levels == levels] or fitting
    if settings.compound_coef is not None and settings.compound_coef in fitting:
        return settings.compound_coef
    if len(fitting) == 1:
        return fitting[0]
    for name in (model_name, path.name) if settings.compound_coef is None else ():
        named = [coef for coef in fitting if SIZES[coef].name.lower() in _SIZE_IN_NAME.findall(name.lower())]
        if len(named) == 1:
            return named[0]
    raise InputError(
        f"{path} holds a {' or a '.join(SIZES[coef].name for coef in fitting)}, which have the same shapes. "
        f"Say which with {' or '.join(f'-c {coef}' for coef in fitting)}."
    )
