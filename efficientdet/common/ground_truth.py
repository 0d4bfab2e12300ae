"""GroundTruth: everything that the loss knows about an image, in one container from the dataset to the loss."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np
from torch import Tensor

Array = TypeVar("Array", np.ndarray, Tensor)
Self = TypeVar("Self", bound="GroundTruth[Any]")


@dataclass(frozen=True, eq=False)
class GroundTruth(Generic[Array]):
    """The annotations of one image as arrays, or of a batch as tensors. `Sample` and `Batch` add the pixels.

    In a batch, each shape starts with N, boxes are padded with 0, and labels are padded with -1.
    """

    boxes: Array  # (M, 4) float32 xyxy in the pixels of the image
    labels: Array  # (M,) int64 from 0
    class_mask: Array | None = None  # (K,) bool: the classes that the image is labeled for; None means all
    # Crowd regions and ignored difficult objects, which are neither objects to learn nor background.
    ignore_boxes: Array | None = None  # (R, 4), like `boxes`
    ignore_labels: Array | None = None  # (R,), like `labels`

    def map_boxes(self: Self, function: Callable[[Array], Array]) -> Self:
        """Return a copy with `function` applied to all boxes, as when the image is resized or cropped."""
        ignore_boxes = None if self.ignore_boxes is None else function(self.ignore_boxes)
        return replace(self, boxes=function(self.boxes), ignore_boxes=ignore_boxes)

    def select(self: Self, keep: Array) -> Self:
        """Return a copy with only the objects of one image that the (M,) bool `keep` selects."""
        return replace(self, boxes=self.boxes[keep], labels=self.labels[keep])
