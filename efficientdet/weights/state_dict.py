"""The tensors that a network has, and how a file's differ from them."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor

from efficientdet.common.console import format_list
from efficientdet.errors import InputError
from efficientdet.model.efficientdet import EfficientDet
from efficientdet.model.spec import ModelSpec

StateDict = dict[str, Tensor]

CLASS_OUTPUT, BOX_OUTPUT = "class_head.predict", "box_head.predict"  # shaped by the classes and the anchors
TENSORS_NAMED = 3


def empty_network(spec: ModelSpec) -> EfficientDet:
    """A network whose weights are about to be replaced, so that they draw nothing from the caller's random state."""
    with torch.random.fork_rng(devices=[]):
        return EfficientDet(spec)


def expected_state_dict(spec: ModelSpec) -> StateDict:
    """The network's tensors, for their names, shapes and types."""
    # Not every timm model can be built without storage.
    with torch.device("meta") if spec.backbone == spec.size.backbone else nullcontext():
        return empty_network(spec).state_dict()


def check_state_dict(
    path: Path, found: Mapping[str, Tensor], wanted: Mapping[str, Tensor], what: str, mend: str
) -> None:
    """Refuse weights that would load only in part."""
    faults = {
        "missing": [name for name in wanted if name not in found],
        "unexpected": [name for name in found if name not in wanted],
        "of another shape": [
            f"{name} is {list(found[name].shape)}, not {list(tensor.shape)}"
            for name, tensor in wanted.items()
            if name in found and found[name].shape != tensor.shape
        ],
    }
    if any(faults.values()):
        counts = "; ".join(
            f"{len(names)} {kind} ({format_list((name[:200] for name in names), TENSORS_NAMED)})"
            for kind, names in faults.items()
            if names
        )
        raise InputError(f"{path}: does not fit {what}, so nothing was loaded. Tensors: {counts}. {mend}")
