"""The interface of the backends that run a model on a batch, and the backend for checkpoints."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch

from efficientdet import kernels
from efficientdet.common import device as devices
from efficientdet.data.transforms import Normalizer
from efficientdet.errors import EfficientDetError
from efficientdet.model.efficientdet import EfficientDet
from efficientdet.model.fuse import fuse_for_inference
from efficientdet.model.heads import HeadOutputs
from efficientdet.model.nms import sorted_nms
from efficientdet.model.postprocess import postprocess
from efficientdet.model.spec import ModelSpec


class ImageDetections(NamedTuple):
    """The K detections of one image, sorted by descending score."""

    boxes: np.ndarray  # (K, 4) float32 xyxy
    scores: np.ndarray  # (K,) float32
    labels: np.ndarray  # (K,) int64

    def select(self, index: np.ndarray | slice) -> "ImageDetections":
        """Return the detections at `index`, which is a mask, an array of indices or a slice."""
        return ImageDetections(self.boxes[index], self.scores[index], self.labels[index])

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, torch.Tensor]) -> "ImageDetections":
        """Convert the `tensors` that `postprocess` returns for one image."""
        return cls(*(tensors[key].numpy() for key in cls._fields))

    def suppressed(self, iou_threshold: float) -> np.ndarray:
        """Return the (K,) mask of the detections that class-agnostic NMS at `iou_threshold` drops."""
        mask = np.ones(len(self.scores), bool)
        mask[sorted_nms(self.boxes, np.zeros_like(self.labels), iou_threshold)] = False
        return mask


class Backend(ABC):
    """Runs a model on a batch. Its NMS is per class, unless an export has class-agnostic NMS in its graph."""

    spec: ModelSpec
    device: torch.device = devices.CPU
    batch_size: int | None = None  # the fixed batch size of an export

    def __call__(self, images: np.ndarray, threshold: float) -> list[ImageDetections]:
        """Detect in letterboxed `images` (N, H, W, 3) uint8 RGB. Boxes are in input pixels.

        A backend may skip detections with a score below `threshold`, but does not have to.
        """
        with explain_out_of_memory(self.device, len(images)):
            return self.postprocess(self.forward(images), threshold)

    @abstractmethod
    def forward(self, images: np.ndarray) -> Any:
        """Return the model's outputs for `images` (N, H, W, 3) uint8."""

    @abstractmethod
    def postprocess(self, outputs: Any, threshold: float) -> list[ImageDetections]:
        """Return the detections in the `outputs` of `forward`. Those below `threshold` may be skipped."""


class TorchBackend(Backend):
    """Runs a fused copy of `network` with PyTorch, on `device` and in `precision`."""

    def __init__(self, network: EfficientDet, device: torch.device = devices.CPU, precision: str = "fp32") -> None:
        self.spec = network.spec
        self.device = device
        self._precision = precision
        # Fusing runs the network once on the CPU, which is no reason to compile the CPU kernels for a GPU.
        with explain_out_of_memory(device), nullcontext() if device.type == "cpu" else kernels.disabled():
            self._network = fuse_for_inference(network).to(device)
            self._normalizer = Normalizer(self.spec.mean, self.spec.std).to(device)

    @torch.inference_mode()
    def forward(self, images: np.ndarray) -> HeadOutputs:
        """See `Backend`."""
        inputs = self._normalizer(torch.from_numpy(images).to(self.device))
        with devices.inference_precision(self.device, self._precision):
            return self._network(inputs)

    def postprocess(self, outputs: HeadOutputs, threshold: float) -> list[ImageDetections]:
        """See `Backend`."""
        with devices.true_fp32(self.device):  # Box voting is a matrix product of coordinates.
            return detections_from_heads(outputs, self.spec, threshold)


@torch.inference_mode()
def detections_from_heads(outputs: HeadOutputs, spec: ModelSpec, threshold: float) -> list[ImageDetections]:
    """Return the result of `postprocess(outputs, spec, threshold)` as arrays."""
    return list(map(ImageDetections.from_tensors, postprocess(outputs, spec, threshold)))


@contextmanager
def explain_out_of_memory(device: torch.device, batch_size: int = 0) -> Iterator[None]:
    """Turn running out of memory on `device` into advice. `batch_size` is 0 while the model is loaded."""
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
        caveat = devices.out_of_memory_caveat(error)
        raise EfficientDetError(f"The device {device} ran out of memory. To continue, {advice}.{caveat}") from error
