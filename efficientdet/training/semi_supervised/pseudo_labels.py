"""From a teacher's detections to pseudo-labels: the threshold of each class, and the boxes that the loss ignores."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from efficientdet.data.index.dataset_index import Split
from efficientdet.evaluation.fast_coco_eval import find_overlaps
from efficientdet.evaluation.results import Results

THRESHOLD_RANGE = (0.75, 1.33)  # of a class's threshold, as multiples of the threshold with the best F1
UNCERTAIN_FROM = 0.7  # From this multiple of its class's threshold, a detection is not taught as background.
MIN_SCORE_FACTOR = UNCERTAIN_FROM * THRESHOLD_RANGE[0]  # Lower scores, relative to the best F1's, are never used.
_SAME_OBJECT_IOU = 0.5
_INSIDE = 0.5  # A box with this much of its area in another is a part of it.


@dataclass(frozen=True, eq=False)
class PseudoLabels:
    """The B boxes that the student learns in some images of a split, sorted by image."""

    images: np.ndarray  # (N,) int64: the images that the teacher has seen, with or without a box
    image_indices: np.ndarray  # (B,) int64
    boxes: np.ndarray  # (B, 4) float64 xyxy in original pixels
    labels: np.ndarray  # (B,) int64
    is_uncertain: np.ndarray  # (B,) bool: neither an object nor background, like a crowd region

    @property
    def images_with_objects(self) -> np.ndarray:
        """The sorted indices of the images with at least one box that is not uncertain."""
        return np.unique(self.image_indices[~self.is_uncertain])

    def class_counts(self, num_classes: int) -> np.ndarray:
        """Return the number of boxes of each of `num_classes` labels, without the uncertain ones."""
        return np.bincount(self.labels[~self.is_uncertain], minlength=num_classes)

    def apply_to(self, split: Split, images: np.ndarray) -> Split:
        """Return the `images` of `split`, with these boxes in place of its own."""
        relabeled = split.with_boxes(self.image_indices, self.boxes, self.labels, self.is_uncertain)
        return relabeled.subset(np.isin(np.arange(len(split)), images))

    def state_dict(self) -> dict[str, Tensor]:
        """Return the arrays as tensors, which a checkpoint can hold."""
        return {name: torch.tensor(array) for name, array in vars(self).items()}

    @classmethod
    def from_dict(cls, stored: dict[str, Tensor]) -> "PseudoLabels":
        """Rebuild the pseudo-labels from `stored`, the result of `state_dict`."""
        return cls(**{name: tensor.numpy() for name, tensor in stored.items()})


def class_frequencies(train: Split) -> np.ndarray:
    """Return each class's boxes per image that is labeled for it in `train`. One box is added, so none is 0."""
    masks = train.class_masks()
    num_images = len(train) if masks is None else masks[train.source_indices].sum(0).clip(1)
    return (train.class_counts() + 1) / num_images


def choose_thresholds(detections: Results, threshold: float, frequencies: np.ndarray) -> np.ndarray:
    """Return a score threshold for each class, so that the pseudo-labels have about the class shares of the labels.

    With one threshold, the classes that the teacher knows best would take over. The total stays the number of
    detections that reach `threshold`, so images without objects do not lower the thresholds.

    Args:
        detections: The teacher's, in unlabeled images.
        threshold: The score threshold with the best F1 in validation.
        frequencies: (K,) how often each class is labeled, on any scale. It is 0 if the teacher lacks the class.
    """
    detections = detections[~detections.suppressed_mask()]
    quotas = np.ceil((detections.scores >= threshold).sum() * frequencies / frequencies.sum()).astype(int)
    thresholds = np.full(len(frequencies), threshold)
    for label in np.flatnonzero(quotas):
        scores = np.sort(detections.scores[detections.labels == label])
        thresholds[label] = scores[-quotas[label]] if len(scores) >= quotas[label] else 0
    return thresholds.clip(*np.multiply(THRESHOLD_RANGE, threshold))


def label_unlabeled(images: np.ndarray, detections: Results, thresholds: np.ndarray) -> PseudoLabels:
    """Return the pseudo-labels of the unlabeled `images`, from their `detections` and the (K,) `thresholds`.

    A weak teacher misses many objects, and the student would learn them as background. So the detections somewhat
    below the threshold are uncertain. So is an object's second class, but only if it reaches its own threshold.
    """
    margins = detections.scores / thresholds[detections.labels]
    is_second = detections.suppressed_mask()
    is_object = (margins >= 1) & ~is_second
    is_uncertain = np.where(is_second, margins >= 1, (margins >= UNCERTAIN_FROM) & ~is_object)
    return _join(images, detections[is_object], _outside(detections[is_uncertain], detections[is_object]))


def label_labeled(images: np.ndarray, detections: Results, threshold: float, split: Split) -> PseudoLabels:
    """Return the teacher's version of the labels of the `images` of `split`.

    The labels still say which objects there are. An object gets the teacher's box, if one of the `detections` that
    reach `threshold` matches it: those boxes are more consistent than drawn ones. Other detections are uncertain.
    """
    labels = Results(split.box_image_indices(), split.boxes, np.ones(len(split.boxes)), split.labels.astype(np.int64))
    is_seen = np.isin(labels.image_indices, images)
    objects, regions = labels[is_seen & ~split.crowd], labels[is_seen & split.crowd]
    detections = detections.labeled_in(split)
    detections = detections[(detections.scores >= UNCERTAIN_FROM * threshold) & ~detections.suppressed_mask()]

    confident = detections[detections.scores >= threshold]
    object_groups, confident_groups = _groups(objects, confident)
    pairs = find_overlaps(objects.boxes, object_groups, confident.boxes, confident_groups, _SAME_OBJECT_IOU)
    pairs = pairs[np.argsort(-pairs.ious, kind="stable")]
    pairs = pairs[np.sort(np.unique(pairs.det_idx, return_index=True)[1])]  # the best object of each detection
    pairs = pairs[np.unique(pairs.gt_idx, return_index=True)[1]]  # and of those, the best detection of each object
    boxes = objects.boxes.copy()
    boxes[pairs.gt_idx] = confident.boxes[pairs.det_idx]

    # The labels also say what class an object has, so another class in its place is background.
    pairs = find_overlaps(
        objects.boxes, objects.image_indices, detections.boxes, detections.image_indices, _SAME_OBJECT_IOU
    )
    unlabeled = detections[~np.isin(np.arange(len(detections)), pairs.det_idx)]
    uncertain = Results.concatenate([regions, _outside(unlabeled, objects)])
    return _join(images, replace(objects, boxes=boxes), uncertain)


def _groups(first: Results, second: Results) -> tuple[np.ndarray, np.ndarray]:
    """A number for each box of both that is equal within one image and class."""
    num_classes = 1 + max(first.labels.max(initial=0), second.labels.max(initial=0))
    return first.image_indices * num_classes + first.labels, second.image_indices * num_classes + second.labels


def _outside(uncertain: Results, objects: Results) -> Results:
    """Drop the `uncertain` boxes that are a part of one of `objects`. The student must learn to suppress those."""
    object_groups, groups = _groups(objects, uncertain)
    parts = find_overlaps(objects.boxes, object_groups, uncertain.boxes, groups, _INSIDE, np.ones(len(objects), bool))
    return uncertain[~np.isin(np.arange(len(uncertain)), parts.det_idx)]


def _join(images: np.ndarray, objects: Results, uncertain: Results) -> PseudoLabels:
    image_indices = np.concatenate([objects.image_indices, uncertain.image_indices])
    order = np.argsort(image_indices, kind="stable")
    return PseudoLabels(
        images=images,
        image_indices=image_indices[order],
        boxes=np.concatenate([objects.boxes, uncertain.boxes])[order],
        labels=np.concatenate([objects.labels, uncertain.labels])[order],
        is_uncertain=order >= len(objects),
    )
