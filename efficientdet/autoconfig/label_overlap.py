"""Whether the objects of a dataset have one label each, which decides if prediction uses class-agnostic NMS."""

import numpy as np
import torch
from torchvision.ops import box_iou

from efficientdet.data.index.dataset_index import Split

MAX_SHARED_FRACTION = 0.02  # of any one class's boxes, so that a rare class that is a second label still counts
_MAX_IMAGES = 5000
_MAX_BOXES_PER_IMAGE = 200  # that are compared with all the others of their image


def has_one_label_per_object(split: Split, iou_threshold: float) -> bool:
    """Return whether boxes of different classes in `split` almost never overlap by more than `iou_threshold`.

    It is False for a single class, and for partial labels, where no image shows how the classes overlap.
    """
    num_classes = len(split.category_ids)
    if num_classes == 1 or split.class_masks() is not None:
        return False
    rng = np.random.default_rng(0)
    num_boxes, num_shared = np.zeros((2, num_classes), int)
    for index in rng.permutation(len(split))[:_MAX_IMAGES].tolist():
        boxes, labels = split.ground_truth(index)
        rows = rng.permutation(len(boxes))[:_MAX_BOXES_PER_IMAGE]
        ious = box_iou(torch.from_numpy(boxes[rows]), torch.from_numpy(boxes)).numpy()
        np.add.at(num_boxes, labels[rows], 1)
        np.add.at(num_shared, labels[rows], ((ious > iou_threshold) & (labels[rows, None] != labels)).any(axis=1))
    return bool((num_shared <= MAX_SHARED_FRACTION * num_boxes).all())
