"""Verifying that an exported model gives the same detections as its checkpoint.

Rounding can reorder boxes with nearly equal scores, and NMS then keeps different ones. So the detections are not
compared row by row. Instead, the export may return only boxes that the checkpoint predicts, and may omit only those
that NMS or `max_detections` could remove.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw
from torchvision.ops import box_iou

from efficientdet.data.transforms import Normalizer
from efficientdet.errors import EfficientDetError
from efficientdet.exporters.graph import Graph, graph_outputs
from efficientdet.exporters.options import ExportOptions
from efficientdet.inference.backends import ImageDetections
from efficientdet.inference.export_backends import Candidates, ExportBackend, raw_candidates, unpad_detections
from efficientdet.model.efficientdet import EfficientDet
from efficientdet.model.fuse import fuse_for_inference
from efficientdet.model.postprocess import MIN_SCORE, box_voting, pre_nms_topk
from efficientdet.model.spec import ModelSpec

SCORE_TOLERANCE = 1e-3
BOX_TOLERANCE = 1e-3  # a fraction of the longer side of the input
IOU_TOLERANCE = 0.01
_ORDER_TOLERANCE = 1e-6  # A runtime's sigmoid may be off by a rounding error, and so need not keep the order.
_RAW = ExportOptions(raw=True)
_NUM_NEAREST = 50  # how many anchors are tried as the origin of a detection


class ExportDifference(NamedTuple):
    """The largest differences between an export and its checkpoint. The fields are keys of `export --json`."""

    boxes: int  # how many were compared
    box_difference: float  # in input pixels
    score_difference: float


@torch.inference_mode()
def require_finite_outputs(network: EfficientDet, dtype: torch.dtype, name: str, advice: str) -> None:
    """Raise an error that starts with `name` and ends with `advice` if `network` gives NaN or infinity in `dtype`.

    Running the export would not show that: its NMS drops NaN, and ONNX Runtime computes fp16 in fp32 on x86 CPUs.
    """
    spec = network.spec
    images = Normalizer(spec.mean, spec.std)(torch.from_numpy(synthetic_images(spec.image_size)[:1]))
    outputs = fuse_for_inference(network).to(dtype)(images.to(dtype))
    if not (outputs.logits.isfinite().all() and outputs.deltas.isfinite().all()):
        raise EfficientDetError(f"{name} has outputs that are not finite, so it was not exported. {advice}")


def verify_export(network: EfficientDet, backend: ExportBackend) -> ExportDifference:
    """Run `backend` on three images and on one, and raise an error unless both results agree with `network`."""
    spec = network.spec
    images = synthetic_images(spec.image_size)
    tolerances = np.array([BOX_TOLERANCE * max(spec.image_size), SCORE_TOLERANCE])
    with torch.inference_mode():
        boxes, scores = (output.numpy() for output in Graph(network, _RAW).eval()(torch.from_numpy(images)))
    expected = unpad_detections((boxes, scores), replace(spec, box_voting=False))
    candidates = list(zip(*raw_candidates((boxes, scores), spec), strict=True))
    parts = []
    for batch_size in (len(images), 1):
        outputs = backend.forward(images[:batch_size])
        if hasattr(backend, "head_outputs"):  # The graph does not decode its boxes.
            outputs = [output.numpy() for output in graph_outputs(backend.head_outputs(outputs), spec, _RAW)]
        if backend.graph_nms is None:
            pairs = zip(outputs, (boxes[:batch_size], scores[:batch_size]), strict=True)
            parts.append(np.stack([np.abs(actual - wanted).max(axis=2).ravel() for actual, wanted in pairs], axis=1))
            continue
        for index, actual in enumerate(unpad_detections(outputs, spec)):
            errors, unvoted = _nearest_errors(actual, boxes[index], scores[index], candidates[index], spec, tolerances)
            parts.append(errors)
            is_agnostic = backend.graph_nms == "agnostic"
            is_valid = _nms_is_valid(unvoted, expected[index], scores[index], spec, is_agnostic)
            is_separated = not is_agnostic or _are_separated(_ious(actual, actual), spec)
            _require(is_valid and is_separated, "NMS keeps different boxes")
    errors = np.concatenate(parts)
    largest = errors.max(axis=0, initial=0)
    _require((largest <= tolerances).all(), f"boxes differ by {largest[0]:.3g} pixels and scores by {largest[1]:.3g}")
    return ExportDifference(len(errors), *largest.tolist())


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise EfficientDetError(f"The exported model disagrees with the checkpoint ({problem}), so it was not written.")


def _nearest_errors(
    actual: ImageDetections,
    boxes: np.ndarray,
    scores: np.ndarray,
    candidates: Candidates,
    spec: ModelSpec,
    tolerances: np.ndarray,
) -> tuple[np.ndarray, ImageDetections]:
    """Return each detection's (box, score) error from the nearest anchor, and the detections before box voting."""
    errors = np.full((len(actual.scores), 2), np.inf)
    unvoted = actual.boxes.copy()
    for row, (box, score, label) in enumerate(zip(*actual, strict=True)):
        score_errors = np.abs(scores[:, label] - score)
        anchor_idx = np.flatnonzero(score_errors <= max(SCORE_TOLERANCE, np.nanmin(score_errors, initial=np.inf)))
        nearest_boxes = np.abs(boxes[anchor_idx] - box).max(axis=1).argsort()[:_NUM_NEAREST]
        # Search by score too, because box voting can move a box with a low score far from its anchor's.
        anchor_idx = anchor_idx[np.union1d(nearest_boxes, score_errors[anchor_idx].argsort()[:_NUM_NEAREST])]
        if len(anchor_idx):
            voted = box_voting(torch.from_numpy(boxes[anchor_idx]), torch.tensor([label]), *candidates, spec).numpy()
            anchor_errors = np.stack([np.abs(voted - box).max(axis=1), score_errors[anchor_idx]], axis=1)
            best = (anchor_errors / tolerances).max(axis=1).argmin()
            errors[row] = anchor_errors[best]
            unvoted[row] = boxes[anchor_idx[best]] if spec.box_voting else box
    return errors, actual._replace(boxes=unvoted)


def _nms_is_valid(
    actual: ImageDetections, expected: ImageDetections, all_scores: np.ndarray, spec: ModelSpec, is_agnostic: bool
) -> bool:
    """Whether `actual` is sorted, has no overlapping boxes, and keeps or suppresses every expected detection."""
    pre_nms_score = np.sort(all_scores, axis=None)[-min(pre_nms_topk(spec), all_scores.size)]
    # Class-agnostic NMS comes after the limit, so its result does not show whether the limit was reached.
    limited = expected if is_agnostic else actual
    min_score = max(MIN_SCORE, pre_nms_score, limited.scores[-1] if len(limited.scores) == spec.max_detections else 0)
    has_area = (expected.boxes[:, 2:] - expected.boxes[:, :2] >= 1).all(axis=1)
    required = expected.select(has_area & (expected.scores > min_score + SCORE_TOLERANCE))
    overlaps = _same_class_ious(required, actual) >= spec.nms_threshold - IOU_TOLERANCE
    if is_agnostic:  # It compares boxes after voting, and the box that it suppressed may be a neighbor of this one.
        overlaps |= _ious(required, actual) > 0
    covered = (overlaps & (actual.scores >= required.scores[:, None] - SCORE_TOLERANCE)).any(axis=1)
    is_sorted = (np.diff(actual.scores) <= _ORDER_TOLERANCE).all()
    return bool(covered.all() and is_sorted and _are_separated(_same_class_ious(actual, actual), spec))


def _are_separated(ious: np.ndarray, spec: ModelSpec) -> bool:
    return bool((np.triu(ious, 1) <= spec.nms_threshold + IOU_TOLERANCE).all())


def _ious(first: ImageDetections, second: ImageDetections) -> np.ndarray:
    return box_iou(torch.from_numpy(first.boxes), torch.from_numpy(second.boxes)).nan_to_num().numpy()


def _same_class_ious(first: ImageDetections, second: ImageDetections) -> np.ndarray:
    return np.where(first.labels[:, None] == second.labels, _ious(first, second), -1)


def synthetic_images(size: tuple[int, int]) -> np.ndarray:
    """Return (3, H, W, 3) uint8 images of `size`: two of random shapes, and one that is nearly blank.

    Most detectors respond to the shapes at least weakly.
    """
    rng = np.random.default_rng(0)
    images = []
    for num_shapes in (12, 60, 0):
        image = Image.new("RGB", size, tuple(rng.integers(60, 200, 3).tolist()))
        draw = ImageDraw.Draw(image)
        for index in range(num_shapes):
            corner = rng.uniform(0, 0.9, 2) * size
            sides = rng.uniform(0.03, 0.3, 2) * min(size)
            draw_shape = draw.rectangle if index % 2 else draw.ellipse
            draw_shape([*corner, *(corner + sides)], tuple(rng.integers(0, 256, 3).tolist()))
        images.append((np.asarray(image) + rng.normal(0, 3, (*size[::-1], 3))).clip(0, 255).astype(np.uint8))
    return np.stack(images)
