"""Samples stacked into tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from efficientdet.data.transforms import Sample


@dataclass(frozen=True, eq=False)
class Batch:
    images: Tensor  # uint8 RGB, images x height x width x 3
    boxes: Tensor  # images x slots x 4, with as many slots as the most crowded image needs
    labels: Tensor  # images x slots; -1 in an unused slot
    indices: list[int]  # in the dataset

    def __len__(self) -> int:
        return len(self.indices)

    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.images, self.boxes, self.labels

    def to(self, device: torch.device | str) -> "Batch":
        images, boxes, labels = (t.to(device, non_blocking=t.is_cpu and t.is_pinned()) for t in self.tensors())
        return Batch(images, boxes, labels, self.indices)

    def pin_memory(self) -> "Batch":
        return Batch(self.images.pin_memory(), self.boxes.pin_memory(), self.labels.pin_memory(), self.indices)


def collate(samples: Sequence[Sample]) -> Batch:
    slots = max(1, *(len(sample.labels) for sample in samples))
    boxes, labels = np.zeros((len(samples), slots, 4), np.float32), np.full((len(samples), slots), -1, np.int64)
    for row, sample in enumerate(samples):
        boxes[row, : len(sample.labels)], labels[row, : len(sample.labels)] = sample.boxes, sample.labels
    images = torch.from_numpy(np.stack([sample.image for sample in samples]))
    return Batch(images, torch.from_numpy(boxes), torch.from_numpy(labels), [sample.index for sample in samples])


def empty_batch(size: tuple[int, int]) -> Batch:
    """The share of a process that has no image in this batch."""
    images = torch.zeros(0, size[1], size[0], 3, dtype=torch.uint8)
    return Batch(images, torch.zeros(0, 1, 4), torch.zeros(0, 1, dtype=torch.int64), [])


def dummy_batch(empty: Batch) -> Batch:
    """Return one gray image without boxes, with the size and the device of the `empty` batch."""
    images, boxes, labels = (
        tensor.new_full((1, *tensor.shape[1:]), fill)
        for tensor, fill in zip(empty.tensors(), (128, 0, -1), strict=True)
    )
    return Batch(images, boxes, labels, [0])
