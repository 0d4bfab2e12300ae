"""Loading a checkpoint or an export into a backend, with the user's settings. Only a checkpoint imports torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from efficientdet.common.console import log
from efficientdet.config.export_formats import EXPORT_FORMATS
from efficientdet.config.model_paths import export_format
from efficientdet.config.parsers import AUTO
from efficientdet.config.settings import AUTO_KEYS, Settings, parse_settings
from efficientdet.errors import InputError
from efficientdet.inference.backends import Backend
from efficientdet.inference.pipeline import Pipeline

if TYPE_CHECKING:
    from efficientdet.model.efficientdet import EfficientDet
    from efficientdet.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class ModelLoader:
    """Loads a trained model with the user's settings.

    A project file describes training, so the hardware and the input size come only from the flags.
    """

    settings: Settings  # the project's, overridden by the flags
    flags: Settings
    agnostic_nms: bool | None = None  # None keeps the model's own choice.
    tta: bool = False

    @classmethod
    def create(
        cls, values: Mapping[str, Any], flags: Mapping[str, Any], agnostic_nms: bool | None = None, tta: bool = False
    ) -> ModelLoader:
        """Make a loader from the `values` that `load_settings` returns, and from the unparsed `flags`."""
        # A trained model has made its choice for `auto` already.
        parsed = {key: value for key, value in parse_settings(flags).items() if key not in AUTO_KEYS or value != AUTO}
        return cls(Settings(**values), Settings(**{"precision": "fp32", **parsed}), agnostic_nms, tta)

    def load_checkpoint(self, path: Path) -> Checkpoint | None:
        """Load the checkpoint at `path`, which `resolve_model_path` returned. Return None for an export."""
        if export_format(path):
            return None
        from efficientdet.weights.checkpoint import load_checkpoint

        return load_checkpoint(path, self.settings)

    def build_network(self, checkpoint: Checkpoint) -> EfficientDet:
        """Build the network of `checkpoint`, with the requested input size and NMS settings."""
        network = checkpoint.network()
        if network.backbone.fixed_size and self.flags.image_size not in (None, network.spec.image_size):
            raise InputError(f"The backbone {network.spec.backbone} has a fixed input size. Leave out image_size.")
        overrides = Settings(
            image_size=self.flags.image_size,
            max_detections=self.settings.max_detections,
            nms_threshold=self.settings.nms_threshold,
        )
        network.spec = network.spec.with_overrides(overrides)
        if self.agnostic_nms is not None:
            network.spec = replace(network.spec, agnostic_nms=self.agnostic_nms)
        return network

    def build_pipeline(self, path: Path, checkpoint: Checkpoint | None) -> Pipeline:
        """Return a pipeline that runs `build_backend(path, checkpoint)` as the flags say."""
        return Pipeline(
            self.build_backend(path, checkpoint),
            requested_tile=cast(int | None, self.flags.tile),  # `create` has dropped `auto`.
            batch_size=self.flags.batch_size,
            num_workers=self.flags.num_workers,
        )

    def build_backend(self, path: Path, checkpoint: Checkpoint | None) -> Backend:
        """Return a backend for `checkpoint`, or for the export at `path` if `checkpoint` is None."""
        return self._export_backend(path) if checkpoint is None else self._checkpoint_backend(checkpoint)

    def _checkpoint_backend(self, checkpoint: Checkpoint) -> Backend:
        from efficientdet import kernels
        from efficientdet.common import device as devices
        from efficientdet.inference.torch_backend import TorchBackend
        from efficientdet.inference.tta import FlipTTABackend

        device = devices.choose_device(self.flags.device)
        precision = self.flags.precision
        if precision == "auto":
            precision = devices.fastest_precision(device, kernels.available_on(device))
        tta = self.tta and checkpoint.settings.get("flip") != 0
        if self.tta and not tta:
            log.warning("--tta is ignored: this model was trained without flips, which may change its classes.")
        return (FlipTTABackend if tta else TorchBackend)(self.build_network(checkpoint), device, precision)

    def _export_backend(self, path: Path) -> Backend:
        if self.tta:
            raise InputError(f"{path}: --tta needs a checkpoint, and this is an exported model.")
        try:
            content = path.read_bytes()
        except OSError as error:
            raise InputError(f"{path}: cannot be read ({error.strerror}).") from error
        backend = EXPORT_FORMATS[export_format(path)].load(content, path, self.flags.device)
        if self.flags.image_size not in (None, backend.spec.image_size) or self.flags.precision not in ("auto", "fp32"):
            raise InputError(f"{path}: an exported model has a fixed image_size and precision. Leave out both.")
        backend.override_nms(self.settings.max_detections, self.settings.nms_threshold, self.agnostic_nms)
        return backend
