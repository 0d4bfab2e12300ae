"""From a model's file and the user's settings to something that runs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from efficientdet import device as devices
from efficientdet import kernels
from efficientdet.config.project import requested_settings
from efficientdet.config.settings import Settings, parse_settings
from efficientdet.errors import InputError
from efficientdet.inference.runners import NetworkRunner, OnnxRunner, Runner
from efficientdet.model.network import EfficientDet
from efficientdet.weights.checkpoint import Checkpoint, load_checkpoint
from efficientdet.weights.paths import is_onnx


@dataclass(frozen=True)
class ModelRequest:
    """A project's YAML says how to train, so the hardware and the canvas of a trained model come from flags alone."""

    project: dict[str, Any]  # the YAML's settings, with the flags over them
    flags: Settings

    @classmethod
    def of(cls, project: str | Path | None, flags: Mapping[str, Any]) -> "ModelRequest":
        return cls(requested_settings(project, flags), Settings(**{"precision": "fp32", **parse_settings(flags)}))

    @property
    def settings(self) -> Settings:
        return Settings(**self.project)

    def checkpoint(self, path: Path) -> Checkpoint | None:
        """None for an .onnx file. `path` comes from `model_file`."""
        return None if is_onnx(path) else load_checkpoint(path, self.settings)

    def network(self, checkpoint: Checkpoint) -> EfficientDet:
        network, size = checkpoint.network(), self.flags.image_size
        if network.backbone.fixed_size and size not in (None, network.spec.image_size):
            raise InputError(f"The backbone {network.spec.backbone} runs only at its own size. Leave out image_size.")
        limits = Settings(max_detections=self.settings.max_detections, nms_threshold=self.settings.nms_threshold)
        network.spec = network.spec.overridden_by(replace(limits, image_size=size))
        return network

    def runner(self, path: Path, checkpoint: Checkpoint | None) -> Runner:
        device, precision = devices.choose_device(self.flags.device), self.flags.precision
        if checkpoint is not None:
            precision = devices.fastest_precision(device, kernels.available()) if precision == "auto" else precision
            return NetworkRunner(self.network(checkpoint), device, precision)
        runner = OnnxRunner.open(path, device)
        if self.flags.image_size not in (None, runner.spec.image_size) or precision not in ("auto", "fp32"):
            raise InputError(
                f"{path}: an exported model has one image_size and runs in fp32. Leave those settings out."
            )
        runner.limit(self.settings.max_detections, self.settings.nms_threshold)
        return runner
