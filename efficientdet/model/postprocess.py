"""From the network's outputs to detections: top-k selection, box decoding, NMS and box voting."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import nms

from efficientdet.common.box_index import BoxIndex, box_areas, paired_intersections
from efficientdet.model.anchors import decode_boxes
from efficientdet.model.heads import HeadOutputs
from efficientdet.model.matcher import batched_gather
from efficientdet.model.nms import sorted_nms
from efficientdet.model.spec import ModelSpec

MIN_SCORE = 0.001
VOTING_IOU = 0.6  # A candidate needs a higher IoU with a detection to vote on its box.
_MAX_DETECTIONS_ON_GPU = 500  # The memory of NMS and of voting on a whole batch grows with the square of this.
_MAX_DENSE_VOTES = 200_000  # With more pairs of a detection and a voter, the CPU looks up those that overlap.
_VOTE_SCALE = 64  # keeps small weights from underflowing in fp16
_OWN_VOTE = 1e-5 * _VOTE_SCALE  # A detection without voters keeps its box.


@torch.no_grad()
def postprocess(outputs: HeadOutputs, spec: ModelSpec, threshold: float = MIN_SCORE) -> list[dict[str, Tensor]]:
    """Return the detections of each image after per-class NMS, on the CPU and sorted by descending score.

    Args:
        outputs: The network's outputs.
        spec: Gives the NMS threshold, the maximum number of detections, and whether box voting is on.
        threshold: The lowest score that is kept.

    Returns:
        One dict per image: `boxes` (D, 4) float32 xyxy in input pixels, `scores` (D,) float32, `labels` (D,) int64.
    """
    with torch.autocast(outputs.logits.device.type, enabled=False):
        return select_detections(*topk_candidates(outputs, spec), spec, threshold)


def select_detections(
    boxes: Tensor, scores: Tensor, labels: Tensor, spec: ModelSpec, threshold: float = MIN_SCORE
) -> list[dict[str, Tensor]]:
    """Run NMS and box voting on the `boxes`, `scores` and `labels` from `topk_candidates`. See `postprocess`."""
    use_gpu = boxes.is_cuda and len(boxes) > 0 and spec.max_detections <= _MAX_DETECTIONS_ON_GPU
    if use_gpu and (boxes.sum() + scores.sum()).isfinite():
        return _batch_detections(boxes, scores, labels, spec, threshold)
    images = zip(boxes.cpu(), scores.cpu(), labels.cpu(), strict=True)
    return [_image_detections(*candidates, spec, threshold) for candidates in images]


def pre_nms_topk(spec: ModelSpec) -> int:
    """Return how many (anchor, class) pairs per image enter NMS for `spec`."""
    return max(5000, 20 * spec.max_detections)


def topk_candidates(
    outputs: HeadOutputs, spec: ModelSpec, topk: Callable[..., tuple[Tensor, Tensor]] = torch.topk
) -> tuple[Tensor, Tensor, Tensor]:
    """Select and decode the T best (anchor, class) pairs of `outputs`. Classes without a name in `spec` score 0.

    An export passes its own `topk`.

    Returns:
        The (N, T, 4) float32 xyxy boxes, clipped to the input, the (N, T) float32 scores in descending order, and the
        (N, T) int64 labels. T is at most `pre_nms_topk(spec)`.
    """
    logits = outputs.logits
    k = pre_nms_topk(spec)
    if not all(spec.classes):
        unnamed = torch.tensor([not name for name in spec.classes], device=logits.device)
        logits = logits.masked_fill(unnamed, -torch.inf)
    _, num_anchors, num_classes = logits.shape
    # The best k pairs are among the k anchors with the highest maximum, and there are far fewer anchors to sort.
    anchor_idx = topk(logits.amax(2), min(k, num_anchors), sorted=False)[1]
    pair_logits = batched_gather(logits, anchor_idx).flatten(1).float()
    top_logits, pair_idx = topk(pair_logits, min(k, num_anchors * num_classes))
    # The ONNX form of `//` compares booleans, which TensorRT cannot do.
    anchor_idx = anchor_idx.gather(1, pair_idx.div(num_classes, rounding_mode="trunc"))
    boxes = decode_boxes(batched_gather(outputs.deltas, anchor_idx), outputs.anchors.boxes[anchor_idx])
    max_xyxy = boxes.new_tensor(outputs.input_size * 2)
    return torch.minimum(boxes.clamp(min=0), max_xyxy), top_logits.sigmoid(), pair_idx % num_classes


def box_voting(
    kept_boxes: Tensor, kept_labels: Tensor, boxes: Tensor, scores: Tensor, labels: Tensor, spec: ModelSpec
) -> Tensor:
    """Replace each kept box with the weighted mean of the best candidates of its class that overlap it.

    A vote falls smoothly to 0 at the IoU limit and at the score limit. So rounding, which differs between runtimes,
    cannot make a box jump.

    Args:
        kept_boxes: (..., D, 4) xyxy boxes that NMS kept. The result has the same shape.
        kept_labels: (..., D) their labels.
        boxes: (..., T, 4) xyxy candidates from before NMS.
        scores: (..., T) their scores, in descending order.
        labels: (..., T) their labels.
        spec: If its `box_voting` is off, `kept_boxes` is returned unchanged.
    """
    if not spec.box_voting:
        return kept_boxes
    vote_weight = _vote_weights(scores, spec)
    boxes, labels = boxes[..., : vote_weight.shape[-1], :], labels[..., : vote_weight.shape[-1]]
    scale = fp16_safe_scale(spec)
    left, top, right, bottom = (kept_boxes * scale)[..., None].unbind(-2)
    x1, y1, x2, y2 = (boxes * scale)[..., None, :, :].unbind(-1)
    inter = (right.minimum(x2) - left.maximum(x1)).clamp(min=0) * (bottom.minimum(y2) - top.maximum(y1)).clamp(min=0)
    iou = inter / ((right - left) * (bottom - top) + (x2 - x1) * (y2 - y1) - inter).clamp(min=scale**2)
    same_class = kept_labels[..., None] == labels[..., None, :]
    weights = (iou - VOTING_IOU).clamp(min=0) * vote_weight[..., None, :] * same_class
    total = weights.sum(-1, keepdim=True) + _OWN_VOTE
    return (weights / total) @ boxes + (_OWN_VOTE / total) * kept_boxes


def sparse_box_voting(
    kept_boxes: Tensor, kept_labels: Tensor, boxes: Tensor, scores: Tensor, labels: Tensor, spec: ModelSpec
) -> Tensor:
    """Like `box_voting` for one image on the CPU. Its time and memory grow with the overlaps, not with D times T."""
    if not spec.box_voting:
        return kept_boxes
    vote_weight = _vote_weights(scores, spec).numpy()
    num_voters = np.count_nonzero(vote_weight)
    kept, voters = kept_boxes.numpy(), boxes[:num_voters].numpy()
    index = BoxIndex(voters, labels[:num_voters].numpy())
    totals = np.full(len(kept), _OWN_VOTE)
    sums = _OWN_VOTE * kept.T.astype(float)
    for rows, voter_idx in index.candidates(kept, kept_labels.numpy(), VOTING_IOU):
        first, second = kept.take(rows, 0), voters.take(voter_idx, 0)
        inter = paired_intersections(first, second)
        iou = inter / (box_areas(first) + box_areas(second) - inter).clip(1)
        weights = (iou - VOTING_IOU).clip(0) * vote_weight[voter_idx].astype(float)
        totals += np.bincount(rows, weights, len(kept))
        sums += [np.bincount(rows, weights * coordinate, len(kept)) for coordinate in second.T]
    return torch.from_numpy(np.ascontiguousarray((sums / totals).T, np.float32))


def max_voters(spec: ModelSpec) -> int:
    """Return how many of the best candidates of an image take part in box voting for `spec`."""
    return 1000 + 2 * spec.max_detections


def fp16_safe_scale(spec: ModelSpec) -> float:
    """Return a factor for the coordinates of `spec`'s input, after which the sum of two areas is finite in fp16.

    Some runtimes compute a whole export in fp16. The factor is a power of 2, so it causes no rounding.
    """
    return 2.0 ** math.floor(math.log2(128 / max(spec.image_size)))


def _vote_weights(scores: Tensor, spec: ModelSpec) -> Tensor:
    """The (..., V) weights of the voters, which are the first V of the candidates with these `scores`."""
    scores = scores[..., : min(max_voters(spec), scores.shape[-1])]
    margin = (scores - scores[..., -1:] - MIN_SCORE).clamp(min=0)
    return margin * _VOTE_SCALE * margin


def _image_detections(
    boxes: Tensor, scores: Tensor, labels: Tensor, spec: ModelSpec, threshold: float
) -> dict[str, Tensor]:
    """Run NMS and box voting on the (T, ...) candidates of one image, with as little arithmetic as possible."""
    finite = boxes.isfinite().all(1) & scores.isfinite()
    boxes, scores, labels = boxes[finite], scores[finite], labels[finite]
    num_above = int((scores >= threshold).sum())
    keep = _incremental_nms(boxes[:num_above], labels[:num_above], spec)
    vote = box_voting if len(keep) * max_voters(spec) <= _MAX_DENSE_VOTES else sparse_box_voting
    voted_boxes = vote(boxes[keep], labels[keep], boxes, scores, labels, spec)
    return {"boxes": voted_boxes, "scores": scores[keep], "labels": labels[keep]}


def _batch_detections(
    boxes: Tensor, scores: Tensor, labels: Tensor, spec: ModelSpec, threshold: float
) -> list[dict[str, Tensor]]:
    """Like `_image_detections` for finite (N, T, ...) candidates on a GPU, with as few operations as possible."""
    # An offset keeps the classes apart. NMS takes quadratic time, so each image gets its own call.
    shifted = boxes + labels[..., None] * (boxes.amax((1, 2), keepdim=True) + 1)
    kept = [
        nms(shifted[image, :count], scores[image, :count], spec.nms_threshold)
        for image, count in enumerate((scores >= threshold).sum(1).tolist())
    ]
    keep_idx = pad_sequence([keep.sort().values[: spec.max_detections] for keep in kept], batch_first=True)
    kept_labels = labels.gather(1, keep_idx)
    voted_boxes = box_voting(batched_gather(boxes, keep_idx), kept_labels, boxes, scores, labels, spec)
    padded = {"boxes": voted_boxes.cpu(), "scores": scores.gather(1, keep_idx).cpu(), "labels": kept_labels.cpu()}
    return [{key: values[image, : len(keep)] for key, values in padded.items()} for image, keep in enumerate(kept)]


def _incremental_nms(boxes: Tensor, labels: Tensor, spec: ModelSpec) -> Tensor:
    """Return the (D,) indices that per-class NMS keeps, of one image's candidates in descending order of score.

    A box never suppresses one with a higher score, so the best few are tried first.
    """
    count = 5 * spec.max_detections
    while True:
        keep = sorted_nms(boxes[:count].numpy(), labels[:count].numpy(), spec.nms_threshold, spec.max_detections)
        if len(keep) >= spec.max_detections or count >= len(boxes):
            return torch.from_numpy(keep)
        count *= 3
