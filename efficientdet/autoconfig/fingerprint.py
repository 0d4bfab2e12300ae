"""The dataset fingerprint: the measurements of a dataset that the planner's rules read. Each is taken on demand."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from efficientdet.autoconfig.mirrored_classes import FlipEffects, cached_flip_effects
from efficientdet.data.images.levels import Levels
from efficientdet.data.index.dataset_index import DatasetIndex, Split

_MIN_CLASS_COUNT = 20  # A class with fewer boxes has less weight in the size of the small objects.
_MAX_OVERLAP_IMAGES = 5000
_MAX_OVERLAP_BOXES = 200  # of an image are compared with all its other boxes


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """Measures the boxes and the images of `split`. Only `flip_effects` opens images."""

    split: Split
    classes: tuple[str, ...] = ()
    levels: Levels | None = None
    val: Split | None = None
    cache_dir: Path | None = None

    @classmethod
    def of(cls, index: DatasetIndex, cache_dir: Path | None = None) -> "Fingerprint":
        """Return the fingerprint of the training split of `index`. `cache_dir` is the setting of that name."""
        return cls(index.splits["train"], index.classes, index.levels, index.splits.get("val"), cache_dir)

    def fully_labeled(self) -> "Fingerprint | None":
        """Return the fingerprint of the images that have no masked class, or None if there are none."""
        masks = self.split.class_masks()
        if masks is None:
            return self
        is_complete = np.asarray(masks.all(1))[self.split.source_indices]
        return replace(self, split=self.split.subset(is_complete)) if is_complete.any() else None

    def small_side(self, input_size: tuple[int, int] | None = None, tile: int | None = None) -> float:
        """Return the side of the small objects: the first quartile of the square roots of the boxes' areas.

        mAP weighs all classes equally, and so does this quartile. It is infinite if there is no box.

        Args:
            input_size: The result is in pixels of this input. None means original pixels.
            tile: As for `Split.box_sizes_at`.
        """
        split = self.split
        labels = split.labels[~split.crowd]
        if not len(labels):
            return np.inf
        original_sizes = (split.boxes[:, 2:] - split.boxes[:, :2])[~split.crowd]
        sides = np.sqrt((split.box_sizes_at(input_size, tile) if input_size else original_sizes).prod(1))
        order = np.argsort(sides)
        weights = np.cumsum(1 / split.class_counts().clip(_MIN_CLASS_COUNT)[labels[order]])
        return float(sides[order[np.searchsorted(weights, weights[-1] / 4)]])

    def max_objects(self, tile: int | None) -> int:
        """Return the most objects in one `tile`, or in one image, of the training and the validation split."""
        return max(max_boxes_per_window(split, tile) for split in (self.split, self.val) if split is not None)

    def second_label_fraction(self, iou_threshold: float) -> float:
        """Return the highest fraction of a class's boxes that overlap another class by more than `iou_threshold`."""
        rng = np.random.default_rng(0)
        num_boxes, num_shared = np.zeros((2, len(self.split.category_ids)), int)
        for index in rng.permutation(len(self.split))[:_MAX_OVERLAP_IMAGES].tolist():
            boxes, labels = self.split.ground_truth(index)
            rows = rng.permutation(len(boxes))[:_MAX_OVERLAP_BOXES]
            sides = np.minimum(boxes[rows, None, 2:], boxes[:, 2:]) - np.maximum(boxes[rows, None, :2], boxes[:, :2])
            intersections = sides.clip(0).prod(2)
            areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
            overlaps = intersections / (areas[rows, None] + areas - intersections) > iou_threshold
            np.add.at(num_boxes, labels[rows], 1)
            np.add.at(num_shared, labels[rows], (overlaps & (labels[rows, None] != labels)).any(axis=1))
        return float((num_shared / num_boxes.clip(1)).max())

    @cached_property
    def flip_effects(self) -> dict[str, FlipEffects]:
        """What a `horizontal` and a `vertical` flip do to the classes. It is cached on disk too."""
        return cached_flip_effects(self.split, self.levels, self.cache_dir)


def max_boxes_per_window(split: Split, tile: int | None) -> int:
    """Return about the most boxes of `split` whose centers lie in one `tile`, or in one image without a tile size."""
    if tile is None or not len(split.boxes):
        return int(np.diff(split.offsets).max())
    centers = (split.boxes[:, :2] + split.boxes[:, 2:]) / 2
    images = split.box_image_indices()
    # Four grids, half a tile apart, stand for all positions of a window.
    cells = ((centers + shift) // tile for shift in np.array([(0, 0), (1, 0), (0, 1), (1, 1)]) * tile / 2)
    return max(int(np.unique(np.column_stack([images, each]), axis=0, return_counts=True)[1].max()) for each in cells)
