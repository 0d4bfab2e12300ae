"""Choosing the scores that the loss ignores, because the ground truth does not say that they are background.

Like the matchers, this never syncs the device with the host.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from efficientdet.common.ground_truth import GroundTruth
from efficientdet.model.heads import HeadOutputs
from efficientdet.model.matcher import MAX_PAIRS_PER_CHUNK, Targets

MIN_COVERAGE = 0.5  # An anchor is in a region that covers this much of its area.
UNLABELED_SCORE = 0.4  # From this score, the model takes something for an object that its image is not labeled for.
_IGNORED_LOGIT = -1e4  # Its loss as background is exactly 0, in PyTorch and in the kernel, and it is finite in fp16.

Matcher = Callable[[HeadOutputs, Tensor, Tensor], Targets]


@dataclass(frozen=True)
class IgnoreRules:
    """Which scores get no loss and no gradient."""

    regions: bool = True  # those of a crowd's or a difficult object's class, at the anchors in its region
    # Of a class that an image is not labeled for: all scores, or only those that look like an unlabeled object.
    whole_classes: bool = False

    def apply(
        self,
        outputs: HeadOutputs,
        ground_truth: GroundTruth[Tensor],
        targets: Targets,
        match: Matcher,
        has_no_boxes: Tensor,
    ) -> Tensor:
        """Return the (N, A, K) logits of `outputs`, with a constant in place of the ignored ones.

        Args:
            outputs: The network's outputs for N images.
            ground_truth: That of the same images.
            targets: The anchors of its objects.
            match: The matcher that gave `targets`.
            has_no_boxes: (K,) bool, the classes without any training box. Where such a class is masked, all its scores
                are ignored, because background alone would make a fine-tuned model forget it.
        """
        logits = outputs.logits
        if ground_truth.class_mask is not None:
            ignored = ~ground_truth.class_mask[:, None]
            if not self.whole_classes:
                ignored = ignored & (has_no_boxes | _looks_like_an_object(logits, targets))
            logits = logits.masked_fill(ignored, _IGNORED_LOGIT)
        boxes, labels = ground_truth.ignore_boxes, ground_truth.ignore_labels
        if self.regions and boxes is not None and labels is not None:
            logits = logits.masked_fill(_in_regions(outputs, boxes, labels, targets, match), _IGNORED_LOGIT)
        return logits


def _looks_like_an_object(logits: Tensor, targets: Targets) -> Tensor:
    """(N, A, K) bool: the high scores, except at the anchors of labeled objects, whose class is known.

    With no background at all from these images, the class would fire on whatever only they show.
    """
    objects = torch.zeros(logits.shape[:2], device=logits.device)
    objects.scatter_add_(1, targets.anchor_idx, targets.positive.float())
    return (logits > math.log(UNLABELED_SCORE / (1 - UNLABELED_SCORE))) & (objects == 0)[..., None]


@torch.no_grad()
def _in_regions(outputs: HeadOutputs, boxes: Tensor, labels: Tensor, targets: Targets, match: Matcher) -> Tensor:
    """(N, A, K) bool: the scores of the regions with the (N, R, 4) `boxes` and the (N, R) `labels`."""
    batch_size, num_anchors, num_classes = outputs.logits.shape
    anchors = outputs.anchors.boxes[:, None]
    min_overlap = MIN_COVERAGE * (anchors[..., 2:] - anchors[..., :2]).prod(-1)
    counts = torch.zeros(outputs.logits.shape, device=boxes.device)
    chunk_size = max(1, MAX_PAIRS_PER_CHUNK // (batch_size * num_anchors))
    for regions, classes in zip(boxes[:, None].split(chunk_size, 2), labels[:, None].split(chunk_size, 2), strict=True):
        sides = torch.minimum(anchors[..., 2:], regions[..., 2:]) - torch.maximum(anchors[..., :2], regions[..., :2])
        covered = sides.clamp_(min=0).prod(-1) >= min_overlap  # (N, A, regions). Padding has no area.
        counts.scatter_add_(2, classes.clamp(min=0).expand_as(covered), covered.float())
    # An object that is smaller than the anchors covers none of them, so it takes those that it would be matched to.
    # And an object that is labeled inside a region is still learned.
    for pairs, weight in ((match(outputs, boxes, labels), 1.0), (targets, -1e9)):
        counts.flatten(1).scatter_add_(1, pairs.anchor_idx * num_classes + pairs.gt_labels, weight * pairs.positive)
    return counts > 0
