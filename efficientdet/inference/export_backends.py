"""The backends that run an exported model: ONNX Runtime, LiteRT (TFLite) and torch.export."""

import copy
import io
import json
import os
import threading
import zipfile
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from efficientdet.common import device as devices
from efficientdet.common.console import log
from efficientdet.errors import InputError, require_extra
from efficientdet.inference.backends import Backend, ImageDetections, detections_from_heads
from efficientdet.inference.export_metadata import (
    AGNOSTIC_IOU_TENSOR,
    METADATA_FILE,
    from_onnx_properties,
    missing_metadata_error,
    spec_from_metadata,
)
from efficientdet.model.heads import HeadOutputs
from efficientdet.model.matcher import batched_gather
from efficientdet.model.padded_postprocess import RAW_EXPORT_OUTPUTS
from efficientdet.model.postprocess import MIN_SCORE, pre_nms_topk, select_detections
from efficientdet.model.spec import ModelSpec

Candidates = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # the boxes, scores and labels before NMS

_MAX_BATCHED_DETECTIONS = 500  # With a higher limit, the box voting in a graph needs too much memory for a batch.


class ExportBackend(Backend):
    """The base class of the backends for exports.

    Args:
        metadata: That of the file.
        name: What error messages call the file.
        has_nms: Whether its graph contains NMS.
        batch_size: The first dimension of its input. Anything but an int means that it is dynamic.
    """

    def __init__(self, metadata: Mapping[str, Any], name: object, has_nms: bool, batch_size: object) -> None:
        self.metadata = metadata
        self.spec = spec_from_metadata(metadata, name)
        self.graph_nms: str | None = metadata.get("graph_nms", "per_class") if has_nms else None
        self.export_precision: str = metadata.get("precision", "fp32")
        self.batch_size = batch_size if isinstance(batch_size, int) else None

    def override_nms(self, max_detections: int | None, nms_threshold: float | None, agnostic_nms: bool | None) -> None:
        """Apply each of the three settings unless it is None. Raise an error if the graph's NMS prevents that."""
        spec = replace(
            self.spec,
            max_detections=max_detections or self.spec.max_detections,
            nms_threshold=self.spec.nms_threshold if nms_threshold is None else nms_threshold,
            agnostic_nms=self.spec.agnostic_nms if agnostic_nms is None else agnostic_nms,
        )
        is_changed = spec.max_detections > self.spec.max_detections or spec.nms_threshold != self.spec.nms_threshold
        if self.graph_nms and is_changed:
            raise InputError(
                f"This export keeps {self.spec.max_detections} detections, after NMS at {self.spec.nms_threshold}. "
                "For another nms_threshold or a higher max_detections, export it again with those settings."
            )
        if self.graph_nms == "agnostic" and not spec.agnostic_nms:
            raise InputError(
                "The class-agnostic NMS in the graph of this export cannot be turned off. Export it again."
            )
        self.spec = spec

    def as_exported(self) -> "ExportBackend":
        """Return a backend that runs the graph as other programs do, with all of its NMS."""
        return self

    def forward(self, images: np.ndarray) -> list[np.ndarray]:
        """Return the graph's outputs for any number of `images` (N, H, W, 3) uint8. exporters/ describes them."""
        is_heavy = self.graph_nms and self.spec.max_detections > _MAX_BATCHED_DETECTIONS
        batch_size = self.batch_size or (1 if is_heavy else len(images))
        if batch_size == len(images):
            return self._run(images)
        padded = np.concatenate([images, images[-1:].repeat(-len(images) % batch_size, 0)])
        parts = map(self._run, np.split(padded, len(padded) // batch_size))
        return [np.concatenate(outputs)[: len(images)] for outputs in zip(*parts, strict=True)]

    def postprocess(self, outputs: Sequence[np.ndarray], threshold: float) -> list[ImageDetections]:
        """See `Backend`."""
        return unpad_detections(outputs, self.spec, threshold)

    @abstractmethod
    def _run(self, images: np.ndarray) -> list[np.ndarray]:
        """Run the graph once, on a batch of a size that it accepts."""


class OnnxBackend(ExportBackend):
    """Runs an .onnx file with ONNX Runtime.

    The graph's class-agnostic NMS is turned off. mAP needs the boxes that it drops, and `Pipeline` applies its own.

    Args:
        content: The file's bytes. With a path, the model could make the runtime read other files.
        name: What error messages call the file.
        device: Where to run it. The CPU is used if this build of ONNX Runtime does not support the device.
    """

    def __init__(self, content: bytes, name: object, device: torch.device = devices.CPU) -> None:
        require_extra("onnx", "An .onnx model", "onnxruntime")
        # Unless this is set before it starts, ONNX Runtime reports the use of each model to Microsoft.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        if f"{device.type.upper()}ExecutionProvider" not in onnxruntime.get_available_providers():
            log.info("This build of ONNX Runtime cannot use %s, so the model runs on the CPU.", device)
            device = devices.CPU
        self.device = device
        self._content = content
        self._name = name
        # No IoU is above 1. The session reads this memory, and ignores it if the graph has no such tensor.
        self._overrides = {AGNOSTIC_IOU_TENSOR: onnxruntime.OrtValue.ortvalue_from_numpy(np.ones(1, np.float32))}
        self._session = self._open_session(self._overrides)
        metadata = from_onnx_properties(self._session.get_modelmeta().custom_metadata_map, name)
        shapes = [each.shape for each in self._session.get_inputs()]
        has_nms = len(self._session.get_outputs()) != len(RAW_EXPORT_OUTPUTS)
        super().__init__(metadata, name, has_nms, shapes[0][0] if shapes and shapes[0] else None)
        self._is_bypassed = metadata.get("agnostic_iou_tensor") == AGNOSTIC_IOU_TENSOR
        if self._is_bypassed:
            self.graph_nms = "per_class"

    def as_exported(self) -> ExportBackend:
        """See `ExportBackend`."""
        if not self._is_bypassed:
            return self
        backend = copy.copy(self)
        backend.graph_nms = "agnostic"
        backend._session = self._open_session({})
        return backend

    def _open_session(self, overrides: Mapping[str, Any]) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # fatal errors only
        for tensor, value in overrides.items():
            options.add_initializer(tensor, value)
        device = self.device
        provider_options = {"device_id": device.index} if device.index else {}
        if device.type == "cuda":
            provider_options["use_tf32"] = 0  # as in `devices.true_fp32`
        provider = (f"{device.type.upper()}ExecutionProvider", provider_options)
        try:
            return onnxruntime.InferenceSession(self._content, options, [provider])
        except Exception as error:  # The errors of ONNX Runtime have no narrower base class.
            raise InputError(f"{self._name}: ONNX Runtime cannot load it ({error!s:.200}). Export it again.") from error

    def _run(self, images: np.ndarray) -> list[np.ndarray]:
        return self._session.run(None, {"images": images})


class TfliteBackend(ExportBackend):
    """Runs a .tflite file with the LiteRT interpreter, on the CPU. The arguments are those of `OnnxBackend`."""

    def __init__(self, content: bytes, name: object, device: torch.device = devices.CPU) -> None:
        require_extra("tflite", "A .tflite model", "ai_edge_litert")
        from ai_edge_litert.interpreter import Interpreter

        if device.type != "cpu":
            log.info("A .tflite model runs on the CPU, not on %s.", device)
        try:
            self._interpreter = Interpreter(model_content=content, num_threads=torch.get_num_threads())
            self._interpreter.allocate_tensors()
        except (RuntimeError, ValueError) as error:
            raise InputError(f"{name}: LiteRT cannot load it ({error!s:.200}). Export it again.") from error
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive, archive.open(METADATA_FILE) as file:
                metadata = json.loads(file.read(len(content)))  # We never compress it, so it is not any longer.
            self._grid_sizes = tuple((width, height) for width, height in metadata["grid_sizes"])
        except (zipfile.BadZipFile, KeyError, TypeError, ValueError) as error:
            raise missing_metadata_error(name) from error
        super().__init__(metadata, name, has_nms=False, batch_size=1)
        self._input = self._interpreter.get_input_details()[0]["index"]
        self._outputs = [each["index"] for each in self._interpreter.get_output_details()]
        self._lock = threading.Lock()  # The interpreter has one set of buffers.

    def head_outputs(self, outputs: Sequence[np.ndarray]) -> HeadOutputs:
        """Wrap the (N, A, 4) deltas and the (N, A, C) logits in the `outputs` of `forward`."""
        deltas, logits = map(torch.from_numpy, outputs)
        return HeadOutputs(logits, deltas, self.spec.anchors, self.spec.image_size, self._grid_sizes)

    def postprocess(self, outputs: Sequence[np.ndarray], threshold: float) -> list[ImageDetections]:
        """See `Backend`."""
        return detections_from_heads(self.head_outputs(outputs), self.spec, threshold)

    def _run(self, images: np.ndarray) -> list[np.ndarray]:
        with self._lock:
            self._interpreter.set_tensor(self._input, images)
            self._interpreter.invoke()
            return [self._interpreter.get_tensor(index) for index in self._outputs]


class Pt2Backend(ExportBackend):
    """Runs a .pt2 program on the CPU. Loading one can run any code. The arguments are those of `OnnxBackend`."""

    def __init__(self, content: bytes, name: object, device: torch.device = devices.CPU) -> None:
        if device.type != "cpu":
            log.info("A .pt2 program runs on the CPU, not on %s.", device)
        extra_files = {METADATA_FILE: ""}
        try:
            program = torch.export.load(io.BytesIO(content), extra_files=extra_files)
        except (RuntimeError, ValueError, zipfile.BadZipFile) as error:
            raise InputError(f"{name}: torch cannot load it ({error!s:.200}). Export it again.") from error
        signature = program.graph_signature
        images = next(node for node in program.graph.nodes if node.name in signature.user_inputs)
        has_nms = len(signature.user_outputs) != len(RAW_EXPORT_OUTPUTS)
        super().__init__(json.loads(extra_files[METADATA_FILE] or "{}"), name, has_nms, images.meta["val"].shape[0])
        self._module = program.module()

    def _run(self, images: np.ndarray) -> list[np.ndarray]:
        return [output.numpy() for output in self._module(torch.from_numpy(images))]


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


def unpad_detections(
    outputs: Sequence[np.ndarray], spec: ModelSpec, threshold: float = MIN_SCORE
) -> list[ImageDetections]:
    """Split the `outputs` of an exported graph by image.

    If the graph has no NMS, apply it as `spec` says, to the candidates that reach the score `threshold`.
    """
    if len(outputs) == len(RAW_EXPORT_OUTPUTS):
        per_image = select_detections(*raw_candidates(outputs, spec), spec, threshold)
        return list(map(ImageDetections.from_tensors, per_image))
    return [
        ImageDetections(*columns).select(slice(min(count, spec.max_detections)))
        for *columns, count in zip(*outputs, strict=True)
    ]
