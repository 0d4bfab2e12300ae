"""Stacking samples into a batch of tensors."""

from collections.abc import Callable, Sequence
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
    class_mask: Tensor | None = None  # (N, C) bool: the classes that each image is labeled for; None means all

    def __len__(self) -> int:
        return len(self.indices)

    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the images, the boxes and the labels."""
        return self.images, self.boxes, self.labels

    def all_tensors(self) -> list[Tensor]:
        """Return `tensors`, followed by the class mask if there is one."""
        return [*self.tensors(), *(() if self.class_mask is None else [self.class_mask])]

    def to(self, device: torch.device | str) -> "Batch":
        """Return the batch on `device`. The copy is asynchronous if the batch is in pinned memory."""
        return self._map(lambda tensor: tensor.to(device, non_blocking=tensor.is_cpu and tensor.is_pinned()))

    def pin_memory(self) -> "Batch":
        """Return the batch in pinned memory. The DataLoader calls this."""
        return self._map(lambda tensor: tensor.pin_memory())

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        images, boxes, labels = map(function, self.tensors())
        return Batch(
            images, boxes, labels, self.indices, None if self.class_mask is None else function(self.class_mask)
        )


def collate(samples: Sequence[Sample]) -> Batch:
    """Stack `samples`, whose images have the same size, and pad their boxes and labels."""
    max_boxes = max(1, *(len(sample.labels) for sample in samples))
    boxes = np.zeros((len(samples), max_boxes, 4), np.float32)
    labels = np.full((len(samples), max_boxes), -1, np.int64)
    for row, sample in enumerate(samples):
        boxes[row, : len(sample.labels)] = sample.boxes
        labels[row, : len(sample.labels)] = sample.labels
    images = torch.from_numpy(np.stack([sample.image for sample in samples]))
    indices = [sample.index for sample in samples]
    return Batch(images, torch.from_numpy(boxes), torch.from_numpy(labels), indices, _stack_class_masks(samples))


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


def _stack_class_masks(samples: Sequence[Sample]) -> Tensor | None:
    masks = [sample.class_mask for sample in samples]
    if (example := next((mask for mask in masks if mask is not None), None)) is None:
        return None
    return torch.from_numpy(np.stack([np.ones_like(example) if mask is None else mask for mask in masks]))
