"""The two losses. Both return sums, so that devices and passes add up exactly before the one division."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from efficientdet import kernels
from efficientdet.kernels.focal_loss import background_loss_and_picks
from efficientdet.model.anchors import decode_boxes, encode_boxes
from efficientdet.model.heads import HeadOutputs
from efficientdet.model.matcher import Targets, batched_gather, match_by_threshold, match_topk


@dataclass
class Losses:
    """Sums over images. Call `total.backward()`."""

    classification: Tensor
    box: Tensor
    positives: Tensor  # anchors that were given a box
    unmatched: Tensor  # boxes that were given no anchor

    @property
    def total(self) -> Tensor:
        return (self.classification + self.box) / (self.positives + 1)


class Criterion(nn.Module):
    """`assign` chooses targets, and stays outside compiled regions. `forward` measures the predictions against them."""

    gamma: float
    background_weight: float

    def __init__(self, class_counts: Sequence[int] = ()) -> None:
        """`class_counts` are the training set's boxes of each class."""
        super().__init__()

    def assign(self, predictions: HeadOutputs, boxes: Tensor, labels: Tensor) -> Targets:
        raise NotImplementedError

    def positive_losses(self, logits: Tensor, deltas: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        """The class loss and the box loss of each pair, from its own class's logit and its deltas."""
        raise NotImplementedError

    def forward(self, logits: Tensor, deltas: Tensor, targets: Targets) -> Losses:
        # Every logit is first scored as background, and the few positives are then put right: no one-hot targets.
        flat, wanted = logits.flatten(1), targets.places * logits.shape[2] + targets.labels
        if kernels.supports(flat):
            background, picked = background_loss_and_picks(flat, wanted, self.gamma)
        else:
            background, picked = self._as_background(flat.float()).sum(), flat.gather(1, wanted).float()
        as_object, box = self.positive_losses(picked, batched_gather(deltas, targets.places).float(), targets)
        correction = as_object - self.background_weight * self._as_background(picked)
        classification = self.background_weight * background + (correction * targets.positive).sum()
        return Losses(classification, (box * targets.positive).sum(), targets.positive.sum(), targets.unmatched)

    def _as_background(self, logits: Tensor) -> Tensor:
        return logits.sigmoid().pow(self.gamma) * F.softplus(logits)


class PaperLoss(Criterion):
    """Focal loss, and Huber loss on the deltas."""

    alpha, gamma, background_weight = 0.25, 1.5, 0.75
    box_weight, huber_delta = 50.0, 0.1

    def assign(self, predictions: HeadOutputs, boxes: Tensor, labels: Tensor) -> Targets:
        return match_by_threshold(predictions.anchors, boxes, labels)

    def positive_losses(self, logits: Tensor, deltas: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        wanted = encode_boxes(targets.boxes, targets.anchors)
        huber = F.huber_loss(deltas, wanted, reduction="none", delta=self.huber_delta)
        return self.alpha * self._as_background(-logits), self.box_weight * huber.mean(-1)


class QualityLoss(Criterion):
    """GIoU loss on the boxes. A score learns its box's IoU; only the background is damped as in focal loss."""

    gamma, background_weight = 2.0, 1.0
    box_weight, anchors_per_box = 2.0, 12
    strictness = 1.5  # the power of the IoU that a score learns
    largest_boost = 5.0
    class_weights: Tensor

    def __init__(self, class_counts: Sequence[int]) -> None:
        """AP weighs every class alike, so a rare class's boxes count for more: by the root of its rarity."""
        super().__init__(class_counts)
        counts = torch.tensor(class_counts, dtype=torch.float32).clamp(min=1)
        boosts = (counts.max() / counts).sqrt().clamp(max=self.largest_boost)
        self.register_buffer("class_weights", boosts * counts.sum() / (boosts * counts).sum(), persistent=False)

    def assign(self, predictions: HeadOutputs, boxes: Tensor, labels: Tensor) -> Targets:
        return match_topk(predictions.anchors, boxes, labels, self.anchors_per_box)

    def positive_losses(self, logits: Tensor, deltas: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        iou, generalized = _paired_ious(decode_boxes(deltas, targets.anchors), targets.boxes)
        cross_entropy = F.softplus(logits) - logits * iou.detach() ** self.strictness
        weights = self.class_weights[targets.labels]
        return weights * cross_entropy, weights * self.box_weight * (1 - generalized)


def _paired_ious(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """IoU and generalized IoU, pair by pair. torchvision's version indexes with a mask, which waits for the device."""

    def area(sides: Tensor) -> Tensor:
        return sides[..., 0] * sides[..., 1]

    low, high = torch.minimum(a, b), torch.maximum(a, b)
    shared = area((low[..., 2:] - high[..., :2]).clamp(min=0))
    union = area(a[..., 2:] - a[..., :2]) + area(b[..., 2:] - b[..., :2]) - shared + 1e-7
    hull = area(high[..., 2:] - low[..., :2]) + 1e-7
    iou = shared / union
    return iou, iou - (hull - union) / hull


CRITERIA: dict[str, type[Criterion]] = {"quality": QualityLoss, "focal": PaperLoss}
