"""Our checkpoint format: a dict that `torch.load(weights_only=True)` opens."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from efficientdet.config.settings import Settings
from efficientdet.errors import InputError
from efficientdet.files import replacing
from efficientdet.model.network import EfficientDet
from efficientdet.model.spec import ModelSpec

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Checkpoint:
    spec: ModelSpec
    model: dict[str, Tensor]  # the weights that validation uses
    step: int = 0
    settings: dict[str, Any] = field(default_factory=dict)  # of the run, as `parse_settings` reads them
    training: dict[str, Any] | None = None  # what resuming needs; only `last.pth` has it

    def network(self) -> EfficientDet:
        network = EfficientDet(self.spec)
        network.load_state_dict(self.model)
        return network


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Atomic and synced. Raises OSError when the disk refuses, and leaves the earlier file whole."""
    contents = {"format_version": FORMAT_VERSION, **vars(checkpoint), "spec": checkpoint.spec.to_dict()}
    with replacing(path) as file:
        torch.save(contents, file)


def load_checkpoint(path: Path, settings: Settings | None = None) -> Checkpoint:
    """`settings` supplies what another project's file does not hold."""
    contents = torch.load(path, map_location="cpu", weights_only=True)
    if contents.pop("format_version") > FORMAT_VERSION:
        raise InputError(f"{path}: written by a newer release. Upgrade efficientdet.")
    return Checkpoint(**{**contents, "spec": ModelSpec.from_dict(contents["spec"])})
