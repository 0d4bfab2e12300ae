"""The validation set. With `--tile` it has the windows of tiled inference, so it gives the mAP that `eval` does."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from efficientdet.data.dataset import CocoDataset, annotate
from efficientdet.data.images.image_cache import ImageCache
from efficientdet.data.index.dataset_index import DatasetIndex, counts_to_offsets
from efficientdet.data.tiled_dataset import drop_tiny_boxes, select_boxes_in
from efficientdet.data.transforms import Resizer, Sample, fitted_size
from efficientdet.evaluation.results import Results
from efficientdet.inference.backends import ImageDetections
from efficientdet.inference.tiling import merge_tiles, tile_windows


class ValidationSet(CocoDataset):
    """The validation split of `index`, with one item for each of the `tile_windows` of each image.

    Args:
        index: The dataset.
        tile: The side of a tile, in original pixels. With None, each image is one window.
        resizer: It letterboxes each window to the input size.
    """

    resizer: Resizer

    def __init__(self, index: DatasetIndex, tile: int | None, resizer: Resizer) -> None:
        super().__init__(index, "val", resizer=resizer)
        self._is_tiled = self.split.needs_tiles(tile)
        if self._is_tiled:
            self.image_cache = _WindowCache(self.split, index.levels, resizer.size, tile=tile, resizer=resizer)
        per_image = [tile_windows(width, height, tile) for width, height in self.split.sizes.tolist()]
        self._windows = np.concatenate(per_image)  # (len(self), 4) xyxy in original pixels
        self._offsets = counts_to_offsets(np.array([len(windows) for windows in per_image]))
        self.window_sizes = self._windows[:, 2:] - self._windows[:, :2]
        self.max_tiles = max(int(np.diff(self._offsets).max()) - 1, 1)  # The first window is the whole image.

    def __len__(self) -> int:
        return len(self._windows)

    def sample(self, index: int, epoch: int, mosaic: bool = True) -> Sample:
        """Return window `index`, letterboxed. `epoch` and `mosaic` have no effect."""
        if not self._is_tiled:
            return super().sample(index, epoch, mosaic)
        image_index = int(np.searchsorted(self._offsets, index, side="right")) - 1
        position = index - self._offsets[image_index]
        height = self.resizer.size[1]
        image = self.image_cache[image_index][position * height : (position + 1) * height]
        sample = replace(annotate(self.split, image_index, image), index=index)
        sample = select_boxes_in(sample, self._windows[index])
        size = self.window_sizes[index].tolist()
        sample = sample.clip(size).rescale(size, fitted_size(size, self.resizer.size))
        is_whole_image = position == 0 and len(self.windows_of([image_index])) > 1
        return drop_tiny_boxes(sample, self.resizer.size) if is_whole_image else sample

    def windows_of(self, image_indices: Sequence[int]) -> list[int]:
        """Return the indices of all windows of these images."""
        return [index for image in image_indices for index in range(self._offsets[image], self._offsets[image + 1])]

    def merge(self, results: Results, image_indices: Sequence[int], nms_threshold: float) -> Results:
        """Merge the detections of windows into those of their images.

        Args:
            results: Sorted by `image_indices`, which here are the indices of windows. Boxes are in the window's pixels.
            image_indices: The images that those windows belong to.
            nms_threshold: The IoU threshold of the final NMS.
        """
        detections = ImageDetections(results.boxes, results.scores, results.labels)
        starts = np.searchsorted(results.image_indices, np.arange(len(self) + 1))
        merged = []
        for image_index in image_indices:
            windows = self.windows_of([image_index])
            per_window = [detections.select(slice(starts[index], starts[index + 1])) for index in windows]
            merged.append(merge_tiles(self._windows[windows], per_window, nms_threshold)._asdict())
        return Results.from_images(image_indices, merged)


@dataclass(eq=False)
class _WindowCache(ImageCache):
    """Each entry holds the letterboxed windows of one image, one below the other."""

    resizer: Resizer = field(kw_only=True)

    def _cached_size(self, width: int, height: int) -> tuple[int, int]:
        return self.resizer.size[0], self.resizer.size[1] * len(tile_windows(width, height, self.tile))

    def _variant(self) -> tuple[object, ...]:
        return *super()._variant(), self.resizer.mean

    def _decode(self, index: int) -> np.ndarray:
        image = self.split.read(index, self.levels)
        windows = tile_windows(image.shape[1], image.shape[0], self.tile)
        width, height = self.resizer.size
        stacked = np.empty((len(windows), height, width, 3), np.uint8)
        for output, (left, top, right, bottom) in zip(stacked, windows, strict=True):
            output[:] = self.resizer.letterbox(image[top:bottom, left:right])
        return stacked.reshape(-1, width, 3)
