"""The training losses: `QualityLoss`, which is the default, and the paper's `FocalLoss`.

Both return sums, so that devices and micro-batches add up exactly. The total is divided by the positives only once.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from efficientdet import kernels
from efficientdet.config.recipes import ANCHORS_PER_BOX
from efficientdet.kernels.focal_loss import background_loss_and_gather
from efficientdet.model.anchors import decode_boxes, encode_boxes
from efficientdet.model.heads import HeadOutputs
from efficientdet.model.ignore import IgnoreRules
from efficientdet.model.matcher import Targets, batched_gather, match_by_threshold, match_topk


@dataclass
class Losses:
    """Scalar tensors that are summed over the images. Call `total.backward()`."""

    terms: dict[str, Tensor]  # Each one is trained on, and is logged as loss/<name>.
    positives: Tensor  # the number of anchors that were matched to a ground-truth box
    unmatched: Tensor  # the number of ground-truth boxes that were matched to no anchor

    @property
    def classification(self) -> Tensor:
        """The term `class`."""
        return self.terms["class"]

    @property
    def box(self) -> Tensor:
        """The term `box`."""
        return self.terms["box"]

    def sum(self) -> Tensor:
        """Return the sum of all terms, which is not normalized."""
        return reduce(torch.add, self.terms.values())

    @property
    def total(self) -> Tensor:
        """The sum of all terms, normalized by the number of positives."""
        return self.sum() / (self.positives + 1)


class Criterion(nn.Module, ABC):
    """The base class of the losses. `class_counts` holds the number of training boxes of each class.

    `assign` is separate from `forward`, so that it can stay outside of `torch.compile`.
    """

    gamma: float  # the exponent of the focal loss
    background_weight: float
    ignore_rules = IgnoreRules()
    anchors_per_box = ANCHORS_PER_BOX  # for a loss that matches by rank
    has_no_boxes: Tensor  # (K,) bool: the classes that no training box teaches

    def __init__(self, class_counts: Sequence[int] = (1,)) -> None:
        super().__init__()
        self.register_buffer("has_no_boxes", torch.tensor(class_counts) == 0, persistent=False)

    @abstractmethod
    def assign(self, outputs: HeadOutputs, gt_boxes: Tensor, gt_labels: Tensor) -> Targets:
        """Match the anchors of `outputs` to (N, M, 4) xyxy `gt_boxes`. The (N, M) `gt_labels` are padded with -1."""

    @abstractmethod
    def positive_losses(self, logits: Tensor, deltas: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        """Return the (N, P) classification loss and the (N, P) box loss of the P pairs in `targets`.

        Args:
            logits: (N, P) float32 logits of each pair's anchor, for its ground-truth class.
            deltas: (N, P, 4) float32 deltas of each pair's anchor.
            targets: The result of `assign`.
        """

    def forward(self, logits: Tensor, deltas: Tensor, targets: Targets) -> Losses:
        """Return the losses of the (N, A, K) `logits` and the (N, A, 4) `deltas` for `targets`."""
        # To avoid one-hot targets, every logit is first scored as background. Then the few positives are corrected.
        flat_logits = logits.flatten(1)
        logit_idx = targets.anchor_idx * logits.shape[2] + targets.gt_labels
        if kernels.supports(flat_logits):
            background, pair_logits = background_loss_and_gather(flat_logits, logit_idx, self.gamma)
        else:
            background = self._background_loss(flat_logits.float()).sum()
            pair_logits = flat_logits.gather(1, logit_idx).float()
        foreground, box = self.positive_losses(pair_logits, batched_gather(deltas, targets.anchor_idx).float(), targets)
        correction = foreground - self.background_weight * self._background_loss(pair_logits)
        classification = self.background_weight * background + (correction * targets.positive).sum()
        terms = {"class": classification, "box": (box * targets.positive).sum()}
        return Losses(terms, targets.positive.sum(), targets.unmatched)

    def _background_loss(self, logits: Tensor) -> Tensor:
        """Return the elementwise focal loss for a target of 0."""
        return logits.sigmoid().pow(self.gamma) * F.softplus(logits)


class FocalLoss(Criterion):
    """The paper's loss: focal loss on the scores, and Huber loss on the deltas."""

    alpha = 0.25
    gamma = 1.5
    background_weight = 1 - alpha
    box_weight = 50.0
    huber_delta = 0.1
    ignore_rules = IgnoreRules(regions=False)  # The paper's code drops crowd regions, so they are background.

    def assign(self, outputs: HeadOutputs, gt_boxes: Tensor, gt_labels: Tensor) -> Targets:
        """Match by an IoU threshold."""
        return match_by_threshold(outputs.anchors, gt_boxes, gt_labels)

    def positive_losses(self, logits: Tensor, deltas: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        """Return the focal loss and the Huber loss of each pair."""
        gt_deltas = encode_boxes(targets.gt_boxes, targets.anchors)
        huber = F.huber_loss(deltas, gt_deltas, reduction="none", delta=self.huber_delta)
        return self.alpha * self._background_loss(-logits), self.box_weight * huber.mean(-1)


class QualityLoss(Criterion):
    """GIoU loss on the boxes, and scores that learn the IoU of their box. Only the background has a focal weight.

    mAP gives every class the same weight, so the boxes of a rare class get a higher one. It is proportional to
    1 / sqrt(count) for each count in `class_counts`, up to `max_class_weight` times that of the most frequent class.
    """

    gamma = 2.0
    background_weight = 1.0
    box_weight = 2.0
    iou_power = 1.5  # The target of a score is IoU ** iou_power.
    max_class_weight = 5.0
    class_weights: Tensor  # (K,), with a mean of 1 over the training boxes

    def __init__(self, class_counts: Sequence[int]) -> None:
        super().__init__(class_counts)
        counts = torch.tensor(class_counts, dtype=torch.float32).clamp(min=1)
        weights = (counts.max() / counts).sqrt().clamp(max=self.max_class_weight)
        self.register_buffer("class_weights", weights * counts.sum() / (weights * counts).sum(), persistent=False)

    def assign(self, outputs: HeadOutputs, gt_boxes: Tensor, gt_labels: Tensor) -> Targets:
        """Match each box to the `anchors_per_box` anchors with the highest IoU."""
        return match_topk(outputs.anchors, gt_boxes, gt_labels, self.anchors_per_box)

    def positive_losses(self, logits: Tensor, deltas: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        """Return the binary cross-entropy and the GIoU loss of each pair."""
        iou, giou = _iou_and_giou(decode_boxes(deltas, targets.anchors), targets.gt_boxes)
        cross_entropy = F.softplus(logits) - logits * iou.detach() ** self.iou_power
        weights = self.class_weights[targets.gt_labels]
        return weights * cross_entropy, weights * self.box_weight * (1 - giou)


CRITERIA: dict[str, type[Criterion]] = {"quality": QualityLoss, "focal": FocalLoss}


def _iou_and_giou(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Compare (..., 4) xyxy boxes elementwise. torchvision's version indexes with a mask, which syncs the device."""

    def area(sides: Tensor) -> Tensor:
        width, height = sides.unbind(-1)
        return width * height

    # The backward pass of `chunk` and `unbind` is one operation, while that of slices is two for each slice.
    a_start, a_end = a.chunk(2, -1)
    b_start, b_end = b.chunk(2, -1)
    outer_start, inner_end = torch.minimum(a, b).chunk(2, -1)
    inner_start, outer_end = torch.maximum(a, b).chunk(2, -1)
    intersection = area((inner_end - inner_start).clamp(min=0))
    union = area(a_end - a_start) + area(b_end - b_start) - intersection + 1e-7
    enclosing = area(outer_end - outer_start) + 1e-7
    iou = intersection / union
    return iou, iou - (enclosing - union) / enclosing
