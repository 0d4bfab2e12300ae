"""From the network's outputs to detections on the canvas."""

import torch
from torch import Tensor, nn
from torchvision.ops import batched_nms, nms

from efficientdet.model.anchors import decode_boxes
from efficientdet.model.heads import HeadOutputs
from efficientdet.model.matcher import batched_gather
from efficientdet.model.spec import ModelSpec

RAW_EXPORT_OUTPUTS = ("boxes", "scores")

EXPORT_OUTPUTS = ("boxes", "scores", "labels", "count")

MIN_SCORE = 0.001
VOTING_IOU = 0.6


def pre_nms_topk(spec: ModelSpec) -> int:
    """How many pairs of an anchor and a class enter NMS."""
    return max(5000, 20 * spec.max_detections)


def topk_candidates(predictions: HeadOutputs, spec: ModelSpec) -> tuple[Tensor, Tensor, Tensor]:
    """Boxes, scores and labels of the best pairs of an anchor and a class, best first. Only they are decoded."""
    logits, count = predictions.logits, pre_nms_topk(spec)
    if not all(spec.classes):
        unnamed = torch.tensor([not name for name in spec.classes], device=logits.device)
        logits = logits.masked_fill(unnamed, -torch.inf)
    classes = logits.shape[2]
    # The best pairs lie among the anchors with the best maxima, which are far fewer to sort.
    places = logits.amax(2).topk(min(count, logits.shape[1]), sorted=False).indices
    best, pairs = batched_gather(logits, places).flatten(1).float().topk(min(count, places.shape[1] * classes))
    places = places.gather(1, pairs // classes)
    boxes = decode_boxes(batched_gather(predictions.deltas, places), predictions.anchors.boxes[places])
    corner = boxes.new_tensor(predictions.input_size * 2)
    return torch.minimum(boxes.clamp(min=0), corner), best.sigmoid(), pairs % classes


@torch.no_grad()
def postprocess(predictions: HeadOutputs, spec: ModelSpec, threshold: float = MIN_SCORE) -> list[dict[str, Tensor]]:
    """Each image's `boxes` (xyxy on the canvas), `scores` and `labels`, best first, after NMS within each class."""
    found = []
    with torch.autocast(predictions.logits.device.type, enabled=False):
        # NMS is a chain of small dependent steps, so one copy to the CPU beats a wait for the device at each.
        all_boxes, all_scores, all_labels = (t.cpu() for t in topk_candidates(predictions, spec))
        for boxes, scores, labels in zip(all_boxes, all_scores, all_labels, strict=True):
            finite = boxes.isfinite().all(1) & scores.isfinite()
            boxes, scores, labels = boxes[finite], scores[finite], labels[finite]
            eligible = int((scores >= threshold).sum())
            kept = _suppress(boxes[:eligible], scores[:eligible], labels[:eligible], spec)
            placed = box_voting(boxes[kept], labels[kept], boxes, scores, labels, spec)
            found.append({"boxes": placed, "scores": scores[kept], "labels": labels[kept]})
    return found


def box_voting(
    kept: Tensor, kept_labels: Tensor, boxes: Tensor, scores: Tensor, labels: Tensor, spec: ModelSpec
) -> Tensor:
    """Each kept box, moved to the weighted mean of the best candidates of its class that overlap it. Any batch shape.

    A vote fades to nothing at each limit, so that rounding, which differs between runtimes, cannot make a box jump.
    """
    if not spec.box_voting:
        return kept
    count = min(1000 + 2 * spec.max_detections, scores.shape[-1])
    boxes, scores, labels = boxes[..., :count, :], scores[..., :count], labels[..., :count]
    say = (scores - scores[..., -1:] - MIN_SCORE).clamp(min=0).square()
    left, top, right, bottom = kept[..., None].unbind(-2)
    x1, y1, x2, y2 = boxes[..., None, :, :].unbind(-1)
    shared = (right.minimum(x2) - left.maximum(x1)).clamp(min=0) * (bottom.minimum(y2) - top.maximum(y1)).clamp(min=0)
    iou = shared / ((right - left) * (bottom - top) + (x2 - x1) * (y2 - y1) - shared).clamp(min=1.0)
    weights = (iou - VOTING_IOU).clamp(min=0) * say[..., None, :] * (kept_labels[..., None] == labels[..., None, :])
    return (weights @ boxes + 1e-5 * kept) / (weights.sum(-1, keepdim=True) + 1e-5)


def _suppress(boxes: Tensor, scores: Tensor, labels: Tensor, spec: ModelSpec) -> Tensor:
    """NMS costs the square of its input, and a worse box never changes a better one's fate: try the best few first."""
    count = 5 * spec.max_detections
    while True:
        kept = batched_nms(boxes[:count], scores[:count], labels[:count], spec.nms_threshold)
        if len(kept) >= spec.max_detections or count >= len(boxes):
            return kept.sort().values[: spec.max_detections]
        count *= 3


def padded_detections(
    boxes: Tensor, scores: Tensor, labels: Tensor, spec: ModelSpec, for_onnx: bool = False
) -> tuple[Tensor, ...]:
    """`EXPORT_OUTPUTS`, from candidates that come best first. Unused rows hold zeros and the label -1."""
    images, count = scores.shape
    survivors = (_onnx_survivors if for_onnx else _torch_survivors)(boxes, scores, labels, spec)
    alive = torch.zeros_like(scores).flatten().scatter(0, survivors, 1.0).view(images, count) * (scores >= MIN_SCORE)
    precedence, places = (alive * torch.arange(count, 0, -1, device=scores.device)).topk(
        min(spec.max_detections, count)
    )
    used, spare = precedence > 0, max(0, spec.max_detections - count)
    placed = box_voting(batched_gather(boxes, places), labels.gather(1, places), boxes, scores, labels, spec)
    return (
        nn.functional.pad(torch.where(used[..., None], placed, 0.0), (0, 0, 0, spare)),
        nn.functional.pad(torch.where(used, scores.gather(1, places), 0.0), (0, spare)),
        nn.functional.pad(torch.where(used, labels.gather(1, places), -1), (0, spare), value=-1),
        used.long().sum(1),
    )


def _onnx_survivors(boxes: Tensor, scores: Tensor, labels: Tensor, spec: ModelSpec) -> Tensor:
    """ONNX's NMS takes a batch, and a row of scores for each class. The result indexes the flattened candidates."""
    by_class = scores[:, None] * (labels[:, None] == torch.arange(len(spec.classes))[:, None])
    limits = [torch.tensor([value]) for value in (spec.max_detections, float(spec.nms_threshold), MIN_SCORE / 2)]
    # Its real length depends on the data; no later step reads it.
    chosen = torch.onnx.ops.symbolic(
        "NonMaxSuppression", [boxes, by_class, *limits], dtype=torch.int64, shape=(scores.shape[0], 3)
    )
    return chosen[:, 0] * scores.shape[1] + chosen[:, 2]


def _torch_survivors(boxes: Tensor, scores: Tensor, labels: Tensor, spec: ModelSpec) -> Tensor:
    """torchvision's NMS knows no groups, so each image's and class's boxes are moved to a place of their own."""
    groups = torch.arange(scores.shape[0], device=scores.device)[:, None] * len(spec.classes) + labels
    apart = boxes.double() + (groups * (max(spec.image_size) + 1))[..., None]
    eligible = (scores.flatten() >= MIN_SCORE).nonzero()[:, 0]
    return eligible[nms(apart.flatten(0, 1)[eligible], scores.flatten()[eligible].double(), spec.nms_threshold)]
