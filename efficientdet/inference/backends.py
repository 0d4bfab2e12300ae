"""The things that turn a batch of canvases into detections: a checkpoint's network, or an exported graph."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from efficientdet import kernels
from efficientdet.common import device as devices
from efficientdet.common.console import log
from efficientdet.config.project import load_settings
from efficientdet.config.settings import Settings, parse_settings
from efficientdet.data.transforms import Normalizer, Resizer
from efficientdet.errors import InputError, require_extra
from efficientdet.model.efficientdet import EfficientDet
from efficientdet.model.fuse import fuse_for_inference
from efficientdet.model.matcher import batched_gather
from efficientdet.model.postprocess import RAW_EXPORT_OUTPUTS, padded_detections, postprocess, pre_nms_topk
from efficientdet.model.spec import ModelSpec
from efficientdet.weights.checkpoint import Checkpoint, load_checkpoint
from efficientdet.weights.paths import is_onnx

EXPORT_VERSION = 1


class ImageDetections(NamedTuple):
    """One picture's detections, best first."""

    boxes: np.ndarray  # float32 xyxy
    scores: np.ndarray  # float32
    labels: np.ndarray  # int64

    def take(self, rows: np.ndarray | slice) -> "ImageDetections":
        return ImageDetections(self.boxes[rows], self.scores[rows], self.labels[rows])


class Backend(Protocol):
    spec: ModelSpec
    device: torch.device

    def __call__(self, canvases: np.ndarray, threshold: float) -> list[ImageDetections]:
        """Boxes on each uint8 canvas. Those below `threshold` are not wanted, but need not be left out."""


class TorchBackend:
    def __init__(self, network: EfficientDet, device: torch.device = devices.CPU, precision: str = "fp32") -> None:
        self.spec, self.device, self._precision = network.spec, device, precision
        self._network = fuse_for_inference(network).to(device)
        self._normalizer = Normalizer(self.spec.mean, self.spec.std).to(device)

    @torch.inference_mode()
    def __call__(self, canvases: np.ndarray, threshold: float) -> list[ImageDetections]:
        images = self._normalizer(torch.from_numpy(canvases).to(self.device))
        with devices.autocast(self.device, self._precision):
            predictions = self._network(images)
        return [
            ImageDetections(*(each[key].numpy() for key in ImageDetections._fields))
            for each in postprocess(predictions, self.spec, threshold)
        ]


class OnnxBackend:
    def __init__(self, model: bytes, name: object, device: torch.device = devices.CPU) -> None:
        """From bytes, so that a model cannot name other files to be read."""
        require_extra("onnx", "An .onnx model", "onnxruntime")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        provider = f"{device.type.upper()}ExecutionProvider"
        if provider not in onnxruntime.get_available_providers():
            log.info("This build of ONNX Runtime cannot use %s, so the model runs on the CPU.", device)
            device, provider = devices.CPU, "CPUExecutionProvider"
        try:
            self._session = onnxruntime.InferenceSession(model, options, [(provider, _provider_options(device))])
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise InputError(f"{name}: ONNX Runtime cannot load it ({error!s:.200}). Export it again.") from error
        self.device, self.spec = device, _read_metadata(self._session.get_modelmeta().custom_metadata_map, name)
        self.is_raw = len(self._session.get_outputs()) == len(RAW_EXPORT_OUTPUTS)

    @classmethod
    def open(cls, path: Path, device: torch.device) -> "OnnxBackend":
        try:
            return cls(path.read_bytes(), path, device)
        except OSError as error:
            raise InputError(f"{path}: cannot be read ({error.strerror}).") from error

    def limit(self, max_detections: int | None, nms_threshold: float | None) -> None:
        """Take the user's settings, as far as the graph has not fixed them."""
        limit = max_detections or self.spec.max_detections
        overlap = self.spec.nms_threshold if nms_threshold is None else nms_threshold
        if not self.is_raw and (limit > self.spec.max_detections or overlap != self.spec.nms_threshold):
            raise InputError(
                f"This .onnx file keeps {self.spec.max_detections} detections, after NMS at {self.spec.nms_threshold}. "
                "For another nms_threshold or a higher max_detections, export it again with them."
            )
        self.spec = replace(self.spec, max_detections=limit, nms_threshold=overlap)

    def outputs(self, canvases: np.ndarray) -> list[np.ndarray]:
        return self._session.run(None, {"images": canvases})

    def __call__(self, canvases: np.ndarray, threshold: float) -> list[ImageDetections]:
        return unpad_detections(self.outputs(canvases), self.spec)


def raw_candidates(outputs: Sequence[np.ndarray], spec: ModelSpec) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """As `decoding.candidates`, from a raw graph's outputs."""
    boxes, scores = map(torch.from_numpy, outputs)
    best, pairs = scores.flatten(1).topk(min(pre_nms_topk(spec), scores[0].numel()))
    return batched_gather(boxes, pairs // scores.shape[2]), best, pairs % scores.shape[2]


def unpad_detections(outputs: Sequence[np.ndarray], spec: ModelSpec) -> list[ImageDetections]:
    """The detections in an exported graph's outputs. Raw ones get the NMS that they lack."""
    if len(outputs) == len(RAW_EXPORT_OUTPUTS):
        outputs = [each.numpy() for each in padded_detections(*raw_candidates(outputs, spec), spec)]
    return [
        ImageDetections(*columns).take(slice(min(count, spec.max_detections)))
        for *columns, count in zip(*outputs, strict=True)
    ]


def export_metadata(spec: ModelSpec) -> dict[str, str]:
    """What travels in an exported file. Each value is JSON."""
    width, height = spec.image_size
    blank = Resizer((32, 33), spec.mean).on_canvas(np.zeros((32, 32, 3), np.uint8))[-1, -1]
    entries = {
        **spec.to_dict(),
        "efficientdet_export_version": EXPORT_VERSION,
        "canvas_color": blank.tolist(),
        "preprocessing": f"Scale the upright RGB picture to fit {width}x{height} (bilinear, antialiased), keeping its "
        "proportions, and put it at the top left of a canvas of canvas_color. The graph applies mean and std itself.",
    }
    return {key: json.dumps(value) for key, value in entries.items()}


def _read_metadata(entries: dict[str, str], name: object) -> ModelSpec:
    try:
        if json.loads(entries["efficientdet_export_version"]) > EXPORT_VERSION:
            raise InputError(f"{name}: written by a newer release. Upgrade efficientdet.")
        stored = (each.name for each in fields(ModelSpec) if each.name in entries)  # later fields have defaults
        return ModelSpec.from_dict({name: json.loads(entries[name]) for name in stored})
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"{name}: lacks the classes and preprocessing that `efficientdet export` stores. Export it with that."
        ) from error


def _provider_options(device: torch.device) -> dict[str, Any]:
    return {"device_id": device.index} if device.index else {}


@dataclass(frozen=True)
class ModelLoader:
    """A project's YAML says how to train, so the hardware and the canvas of a trained model come from flags alone."""

    project: dict[str, Any]  # the YAML's settings, with the flags over them
    flags: Settings

    @classmethod
    def of(cls, project: str | Path | None, flags: Mapping[str, Any]) -> "ModelLoader":
        return cls(load_settings(project, flags), Settings(**{"precision": "fp32", **parse_settings(flags)}))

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
        network.spec = network.spec.with_overrides(replace(limits, image_size=size))
        return network

    def runner(self, path: Path, checkpoint: Checkpoint | None) -> Backend:
        device, precision = devices.choose_device(self.flags.device), self.flags.precision
        if checkpoint is not None:
            precision = devices.fastest_precision(device, kernels.available()) if precision == "auto" else precision
            return TorchBackend(self.network(checkpoint), device, precision)
        runner = OnnxBackend.open(path, device)
        if self.flags.image_size not in (None, runner.spec.image_size) or precision not in ("auto", "fp32"):
            raise InputError(
                f"{path}: an exported model has one image_size and runs in fp32. Leave those settings out."
            )
        runner.limit(self.settings.max_detections, self.settings.nms_threshold)
        return runner
