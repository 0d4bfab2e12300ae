"""Stacking samples into a batch of tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from efficientdet.data.transforms import Sample


@dataclass(frozen=True, eq=False)
class Batch:
    """N images and their ground truth. M is the largest number of boxes in one image, and at least 1."""

    images: Tensor  # (N, H, W, 3) uint8 RGB
    boxes: Tensor  # (N, M, 4) float32 xyxy in input pixels, padded with 0
    labels: Tensor  # (N, M) int64 from 0, padded with -1
    indices: list[int]  # of the images in the dataset

    def __len__(self) -> int:
        return len(self.indices)

    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the images, the boxes and the labels."""
        return self.images, self.boxes, self.labels

    def to(self, device: torch.device | str) -> "Batch":
        """Return the batch on `device`. The copy is asynchronous if the batch is in pinned memory."""
        images, boxes, labels = (t.to(device, non_blocking=t.is_cpu and t.is_pinned()) for t in self.tensors())
        return Batch(images, boxes, labels, self.indices)

    def pin_memory(self) -> "Batch":
        """Return the batch in pinned memory. The DataLoader calls this."""
        return Batch(self.images.pin_memory(), self.boxes.pin_memory(), self.labels.pin_memory(), self.indices)


def collate(samples: Sequence[Sample]) -> Batch:
    """Stack `samples`, whose images have the same size, and pad their boxes and labels."""
    max_boxes = max(1, *(len(sample.labels) for sample in samples))
    boxes = np.zeros((len(samples), max_boxes, 4), np.float32)
    labels = np.full((len(samples), max_boxes), -1, np.int64)
    for row, sample in enumerate(samples):
        boxes[row, : len(sample.labels)] = sample.boxes
        labels[row, : len(sample.labels)] = sample.labels
    images = torch.from_numpy(np.stack([sample.image for sample in samples]))
    return Batch(images, torch.from_numpy(boxes), torch.from_numpy(labels), [sample.index for sample in samples])


def empty_batch(size: tuple[int, int]) -> Batch:
    """Return a batch of no images of `size` (width, height), for a rank that has no image in this step."""
    images = torch.zeros(0, size[1], size[0], 3, dtype=torch.uint8)
    return Batch(images, torch.zeros(0, 1, 4), torch.zeros(0, 1, dtype=torch.int64), [])


def dummy_batch(empty: Batch) -> Batch:
    """Return one gray image without boxes, with the size and the device of the `empty` batch."""
    return Batch(
        images=empty.images.new_full((1, *empty.images.shape[1:]), 128),
        boxes=empty.boxes.new_zeros((1, *empty.boxes.shape[1:])),
        labels=empty.labels.new_full((1, *empty.labels.shape[1:]), -1),
        indices=[0],
    )
