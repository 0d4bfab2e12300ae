"""The backends that run a model on a batch (PyTorch and ONNX Runtime), and loading a model into one of them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from efficientdet import kernels
from efficientdet.common import device as devices
from efficientdet.common.console import log
from efficientdet.config.settings import Settings, parse_settings
from efficientdet.data.transforms import Normalizer, Resizer
from efficientdet.errors import EfficientDetError, InputError, require_extra
from efficientdet.model.efficientdet import EfficientDet
from efficientdet.model.fuse import fuse_for_inference
from efficientdet.model.matcher import batched_gather
from efficientdet.model.postprocess import RAW_EXPORT_OUTPUTS, padded_detections, postprocess, pre_nms_topk
from efficientdet.model.spec import STORED_KEYS, ModelSpec
from efficientdet.weights.checkpoint import Checkpoint, load_checkpoint
from efficientdet.weights.paths import is_onnx

EXPORT_VERSION = 2  # 2 added dark_level

Candidates = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # the boxes, scores and labels before NMS


class ImageDetections(NamedTuple):
    """The K detections of one image, sorted by descending score."""

    boxes: np.ndarray  # (K, 4) float32 xyxy
    scores: np.ndarray  # (K,) float32
    labels: np.ndarray  # (K,) int64

    def select(self, index: np.ndarray | slice) -> "ImageDetections":
        """Return the detections at `index`, which is a mask, an array of indices or a slice."""
        return ImageDetections(self.boxes[index], self.scores[index], self.labels[index])


class Backend(Protocol):
    """Runs a model on a batch."""

    spec: ModelSpec
    device: torch.device

    def __call__(self, images: np.ndarray, threshold: float) -> list[ImageDetections]:
        """Detect in letterboxed `images` (N, H, W, 3) uint8 RGB. Boxes are in input pixels.

        A backend may skip detections with a score below `threshold`, but does not have to.
        """


class TorchBackend:
    """Runs a fused copy of `network` with PyTorch, on `device` and in `precision`."""

    def __init__(self, network: EfficientDet, device: torch.device = devices.CPU, precision: str = "fp32") -> None:
        self.spec = network.spec
        self.device = device
        self._precision = precision
        # Fusing runs the network once on the CPU, which is no reason to compile the CPU kernels for a GPU.
        with _explain_out_of_memory(device), nullcontext() if device.type == "cpu" else kernels.disabled():
            self._network = fuse_for_inference(network).to(device)
            self._normalizer = Normalizer(self.spec.mean, self.spec.std).to(device)

    @torch.inference_mode()
    def __call__(self, images: np.ndarray, threshold: float) -> list[ImageDetections]:
        """See `Backend`."""
        with _explain_out_of_memory(self.device, len(images)):
            inputs = self._normalizer(torch.from_numpy(images).to(self.device))
            with devices.autocast(self.device, self._precision):
                outputs = self._network(inputs)
            detections = postprocess(outputs, self.spec, threshold)
        return [ImageDetections(*(each[key].numpy() for key in ImageDetections._fields)) for each in detections]


class OnnxBackend:
    """Runs an exported model with ONNX Runtime.

    Args:
        model: The content of the .onnx file. With a path, the model could make the runtime read other files.
        name: What error messages call the model.
        device: Where to run it. The CPU is used if this build of ONNX Runtime does not support the device.
    """

    def __init__(self, model: bytes, name: object, device: torch.device = devices.CPU) -> None:
        require_extra("onnx", "An .onnx model", "onnxruntime")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # fatal errors only
        if f"{device.type.upper()}ExecutionProvider" not in onnxruntime.get_available_providers():
            log.info("This build of ONNX Runtime cannot use %s, so the model runs on the CPU.", device)
            device = devices.CPU
        provider = (f"{device.type.upper()}ExecutionProvider", {"device_id": device.index} if device.index else {})
        try:
            self._session = onnxruntime.InferenceSession(model, options, [provider])
        except Exception as error:  # The errors of ONNX Runtime have no narrower base class.
            raise InputError(f"{name}: ONNX Runtime cannot load it ({error!s:.200}). Export it again.") from error
        self.device = device
        self.spec = _spec_from_metadata(self._session.get_modelmeta().custom_metadata_map, name)

    def override_nms(self, max_detections: int | None, nms_threshold: float | None) -> None:
        """Apply `max_detections` and `nms_threshold` unless None. Raise an error if the graph's NMS prevents it."""
        max_detections = max_detections or self.spec.max_detections
        nms_threshold = self.spec.nms_threshold if nms_threshold is None else nms_threshold
        has_nms = len(self._session.get_outputs()) != len(RAW_EXPORT_OUTPUTS)
        if has_nms and (max_detections > self.spec.max_detections or nms_threshold != self.spec.nms_threshold):
            raise InputError(
                f"This .onnx file keeps {self.spec.max_detections} detections, after NMS at {self.spec.nms_threshold}. "
                "For another nms_threshold or a higher max_detections, export it again with those settings."
            )
        self.spec = replace(self.spec, max_detections=max_detections, nms_threshold=nms_threshold)

    def run(self, images: np.ndarray) -> list[np.ndarray]:
        """Return the outputs of the graph for `images` (N, H, W, 3) uint8. export/graph.py describes them."""
        with _explain_out_of_memory(self.device, len(images)):
            return self._session.run(None, {"images": images})

    def __call__(self, images: np.ndarray, threshold: float) -> list[ImageDetections]:
        """See `Backend`."""
        return unpad_detections(self.run(images), self.spec)


@dataclass(frozen=True)
class ModelLoader:
    """Loads a trained model with the user's settings.

    A project file describes training, so the hardware and the input size come only from the flags.
    """

    settings: Settings  # the project's, overridden by the flags
    flags: Settings

    @classmethod
    def create(cls, values: Mapping[str, Any], flags: Mapping[str, Any]) -> "ModelLoader":
        """Make a loader from the `values` that `load_settings` returns, and from the unparsed `flags`."""
        return cls(Settings(**values), Settings(**{"precision": "fp32", **parse_settings(flags)}))

    def load_checkpoint(self, path: Path) -> Checkpoint | None:
        """Load the checkpoint at `path`, which `resolve_model_path` returned. Return None for an .onnx file."""
        return None if is_onnx(path) else load_checkpoint(path, self.settings)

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
        return network

    def build_backend(self, path: Path, checkpoint: Checkpoint | None) -> Backend:
        """Return a backend for `checkpoint`, or for the .onnx file at `path` if `checkpoint` is None."""
        device = devices.choose_device(self.flags.device)
        precision = self.flags.precision
        if checkpoint is not None:
            if precision == "auto":
                precision = devices.fastest_precision(device, device.type == "cpu" and kernels.available())
            return TorchBackend(self.build_network(checkpoint), device, precision)
        try:
            backend = OnnxBackend(path.read_bytes(), path, device)
        except OSError as error:
            raise InputError(f"{path}: cannot be read ({error.strerror}).") from error
        if self.flags.image_size not in (None, backend.spec.image_size) or precision not in ("auto", "fp32"):
            raise InputError(f"{path}: an exported model has a fixed image_size and runs in fp32. Leave out both.")
        backend.override_nms(self.settings.max_detections, self.settings.nms_threshold)
        return backend


def raw_candidates(outputs: Sequence[np.ndarray], spec: ModelSpec) -> Candidates:
    """Select the best candidates, like `topk_candidates`.

    Args:
        outputs: The boxes (N, A, 4) xyxy in input pixels and the scores (N, A, C) of a graph without NMS.
        spec: Determines the number K of candidates.

    Returns:
        boxes (N, K, 4), scores (N, K) and labels (N, K), sorted by descending score.
    """
    boxes, scores = map(torch.from_numpy, outputs)
    top_scores, flat_idx = scores.flatten(1).topk(min(pre_nms_topk(spec), scores[0].numel()))
    return batched_gather(boxes, flat_idx // scores.shape[2]), top_scores, flat_idx % scores.shape[2]


def unpad_detections(outputs: Sequence[np.ndarray], spec: ModelSpec) -> list[ImageDetections]:
    """Split the `outputs` of an exported graph by image. If the graph has no NMS, apply it as `spec` says."""
    if len(outputs) == len(RAW_EXPORT_OUTPUTS):
        outputs = [output.numpy() for output in padded_detections(*raw_candidates(outputs, spec), spec)]
    return [
        ImageDetections(*columns).select(slice(min(count, spec.max_detections)))
        for *columns, count in zip(*outputs, strict=True)
    ]


def export_metadata(spec: ModelSpec) -> dict[str, str]:
    """Return the metadata that an exported file stores for `spec`. Each value is JSON."""
    width, height = spec.image_size
    padding_color = Resizer((32, 33), spec.mean).letterbox(np.zeros((32, 32, 3), np.uint8))[-1, -1]
    metadata = {
        **spec.to_dict(),
        "efficientdet_export_version": EXPORT_VERSION,
        "canvas_color": padding_color.tolist(),
        "preprocessing": f"Resize the upright RGB image to fit {width}x{height} (bilinear, antialiased), keeping its "
        "aspect ratio, and pad it at the right and bottom with canvas_color. The graph applies mean and std itself.",
    }
    return {key: json.dumps(value) for key, value in metadata.items()}


@contextmanager
def _explain_out_of_memory(device: torch.device, batch_size: int = 0) -> Iterator[None]:
    """`batch_size` is 0 while the model is loaded."""
    try:
        yield
    except Exception as error:  # The errors of ONNX Runtime have no narrower base class.
        if not devices.is_out_of_memory(error):
            raise
        fixes = {
            f"use --batch_size {batch_size // 2}": batch_size > 1,
            "lower --image_size": batch_size == 1,
            "close other programs that use it": True,
            "use --device cpu": device.type != "cpu",
        }
        advice = ", or ".join(fix for fix, applies in fixes.items() if applies)
        raise EfficientDetError(f"The device {device} ran out of memory. To continue, {advice}.") from error


def _spec_from_metadata(metadata: dict[str, str], name: object) -> ModelSpec:
    try:
        if json.loads(metadata["efficientdet_export_version"]) > EXPORT_VERSION:
            raise InputError(f"{name}: written by a newer release. Upgrade efficientdet.")
        # Fields that were added after the file was written get their defaults.
        keys = (key for key in STORED_KEYS if key in metadata)
        return ModelSpec.from_dict({key: json.loads(metadata[key]) for key in keys})
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"{name}: lacks the classes and the preprocessing in its metadata. Export it with `efficientdet export`."
        ) from error
