"""Whether an exported graph gives its checkpoint's detections.

Rounding may reorder boxes of nearly equal score, and NMS then keeps others. So two lists are not compared row by row:
the export must return only boxes that the checkpoint predicts, and leave out only what NMS or the limit allows.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torchvision.ops import box_iou

from efficientdet.errors import EfficientDetError
from efficientdet.export.graph import RawGraph
from efficientdet.inference.backends import ImageDetections, raw_candidates, unpad_detections
from efficientdet.model.efficientdet import EfficientDet
from efficientdet.model.postprocess import MIN_SCORE, RAW_EXPORT_OUTPUTS, box_voting, pre_nms_topk
from efficientdet.model.spec import ModelSpec

SCORE_TOLERANCE = 1e-3
BOX_TOLERANCE = 1e-3  # of the canvas's longer side
IOU_TOLERANCE = 0.01
_RIVALS = 50  # how many of the predictions nearest to a detection are tried as its origin


class ExportDifference(NamedTuple):
    boxes: int  # how many were compared
    box_difference: float  # the largest, in pixels
    score_difference: float


def verify_export(network: EfficientDet, run: Callable[[np.ndarray], Sequence[np.ndarray]]) -> ExportDifference:
    """Run a batch of three and a batch of one, and raise unless both agree with `network`."""
    spec, canvases = network.spec, _test_canvases(network.spec.image_size)
    tolerances = np.array([BOX_TOLERANCE * max(spec.image_size), SCORE_TOLERANCE])
    with torch.inference_mode():
        all_boxes, all_scores = (each.numpy() for each in RawGraph(network).eval()(torch.from_numpy(canvases)))
    if not (np.isfinite(all_boxes).all() and np.isfinite(all_scores).all()):
        raise EfficientDetError("The checkpoint's outputs are not finite, so it was not exported. Use an earlier one.")
    expected = unpad_detections((all_boxes, all_scores), replace(spec, box_voting=False))
    voters = raw_candidates((all_boxes, all_scores), spec)
    differences = []
    for count in (len(canvases), 1):
        outputs = run(canvases[:count])
        if len(outputs) == len(RAW_EXPORT_OUTPUTS):
            pairs = zip(outputs, (all_boxes, all_scores), strict=True)
            differences.append(np.stack([np.abs(a - b[:count]).max(axis=2).ravel() for a, b in pairs], axis=1))
            continue
        for image, found in enumerate(unpad_detections(outputs, spec)):
            own_voters = voters[0][image], voters[1][image], voters[2][image]
            distances, unvoted = _distances(found, all_boxes[image], all_scores[image], own_voters, spec, tolerances)
            differences.append(distances)
            _require(_suppression_is_right(unvoted, expected[image], all_scores[image], spec), "NMS keeps other boxes")
    every = np.concatenate(differences)
    largest = every.max(axis=0, initial=0)
    _require((largest <= tolerances).all(), f"boxes differ by {largest[0]:.3g} pixels and scores by {largest[1]:.3g}")
    return ExportDifference(len(every), *largest.tolist())


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise EfficientDetError(f"The exported model disagrees with the checkpoint ({fault}), so it was not written.")


def _distances(
    found: ImageDetections, boxes: np.ndarray, scores: np.ndarray, voters: tuple[Tensor, Tensor, Tensor], spec: ModelSpec,
    tolerances: np.ndarray,
) -> tuple[np.ndarray, ImageDetections]:  # fmt: skip
    """How far each detection's box and score are from the checkpoint's nearest, and its box before voting."""
    nearest, unvoted = np.full((len(found.scores), 2), np.inf), found.boxes.copy()
    for row, (box, score, label) in enumerate(zip(*found, strict=True)):
        gaps = np.abs(scores[:, label] - score)
        close = np.flatnonzero(gaps <= max(SCORE_TOLERANCE, np.nanmin(gaps, initial=np.inf)))
        by_place, by_score = np.abs(boxes[close] - box).max(axis=1).argsort(), gaps[close].argsort()
        close = close[np.union1d(by_place[:_RIVALS], by_score[:_RIVALS])]  # voting may have moved a weak box far
        if len(close):
            placed = box_voting(torch.from_numpy(boxes[close]), torch.tensor([label]), *voters, spec).numpy()
            both = np.stack([np.abs(placed - box).max(axis=1), gaps[close]], axis=1)
            best = (both / tolerances).max(axis=1).argmin()
            nearest[row], unvoted[row] = both[best], boxes[close[best]] if spec.box_voting else box
    return nearest, found._replace(boxes=unvoted)


def _suppression_is_right(
    found: ImageDetections, expected: ImageDetections, all_scores: np.ndarray, spec: ModelSpec
) -> bool:
    def overlaps(first: ImageDetections, second: ImageDetections) -> np.ndarray:
        ious = box_iou(torch.from_numpy(first.boxes), torch.from_numpy(second.boxes)).nan_to_num().numpy()
        return np.where(first.labels[:, None] == second.labels, ious, -1)

    last_candidate = np.sort(all_scores, axis=None)[-min(pre_nms_topk(spec), all_scores.size)]
    floor = max(MIN_SCORE, last_candidate, found.scores[-1] if len(found.scores) == spec.max_detections else 0)
    has_area = (expected.boxes[:, 2:] - expected.boxes[:, :2] >= 1).all(axis=1)
    due = expected.take(has_area & (expected.scores > floor + SCORE_TOLERANCE))
    as_good = found.scores >= due.scores[:, None] - SCORE_TOLERANCE
    accounted_for = ((overlaps(due, found) >= spec.nms_threshold - IOU_TOLERANCE) & as_good).any(axis=1)
    apart = np.triu(overlaps(found, found), 1) <= spec.nms_threshold + IOU_TOLERANCE
    return bool(accounted_for.all() and apart.all() and (np.diff(found.scores) <= 0).all())


def _test_canvases(size: tuple[int, int]) -> np.ndarray:
    """Two pictures of blobs, which most detectors respond to at least faintly, and one that is nearly blank."""
    random = np.random.default_rng(0)
    canvases = []
    for blobs in (12, 60, 0):
        canvas = Image.new("RGB", size, tuple(random.integers(60, 200, 3).tolist()))
        pen = ImageDraw.Draw(canvas)
        for place in range(blobs):
            corner, sides = random.uniform(0, 0.9, 2) * size, random.uniform(0.03, 0.3, 2) * min(size)
            draw = pen.rectangle if place % 2 else pen.ellipse
            draw([*corner, *(corner + sides)], tuple(random.integers(0, 256, 3).tolist()))
        canvases.append((np.asarray(canvas) + random.normal(0, 3, (*size[::-1], 3))).clip(0, 255).astype(np.uint8))
    return np.stack(canvases)
