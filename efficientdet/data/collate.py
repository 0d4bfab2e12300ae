"""Stacking samples into a batch of tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from efficientdet.common.ground_truth import GroundTruth
from efficientdet.data.transforms import Sample


@dataclass(frozen=True, eq=False, kw_only=True)
class Batch(GroundTruth[Tensor]):
    """N images and their ground truth. M is the largest number of boxes in one image, and at least 1."""

    images: Tensor  # (N, H, W, 3) uint8 RGB
    indices: list[int]  # of the images in the dataset

    def __len__(self) -> int:
        return len(self.indices)

    def tensors(self) -> dict[str, Tensor]:
        """Return the fields that are tensors, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def to(self, device: torch.device | str) -> "Batch":
        """Return the batch on `device`. The copy is asynchronous if the batch is in pinned memory."""
        return self._map(lambda tensor: tensor.to(device, non_blocking=tensor.is_cpu and tensor.is_pinned()))

    def pin_memory(self) -> "Batch":
        """Return the batch in pinned memory. The DataLoader calls this."""
        return self._map(lambda tensor: tensor.pin_memory())

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        tensors: dict[str, Any] = {name: function(tensor) for name, tensor in self.tensors().items()}
        return replace(self, **tensors)


def collate(samples: Sequence[Sample]) -> Batch:
    """Stack `samples`, whose images have the same size, and pad their boxes and labels."""
    has_regions = any(len(sample.ignore_labels) for sample in samples)  # Otherwise the loss need not look for them.
    return Batch(
        boxes=_pad([sample.boxes.reshape(-1, 4) for sample in samples], 0, np.float32),
        labels=_pad([sample.labels for sample in samples], -1, np.int64),
        class_mask=_stack_class_masks(samples),
        ignore_boxes=_pad([sample.ignore_boxes for sample in samples], 0, np.float32) if has_regions else None,
        ignore_labels=_pad([sample.ignore_labels for sample in samples], -1, np.int64) if has_regions else None,
        images=torch.from_numpy(np.stack([sample.image for sample in samples])),
        indices=[sample.index for sample in samples],
    )


def empty_batch(size: tuple[int, int]) -> Batch:
    """Return a batch of no images of `size` (width, height), for a rank that has no image in this step."""
    images = torch.zeros(0, size[1], size[0], 3, dtype=torch.uint8)
    return Batch(torch.zeros(0, 1, 4), torch.zeros(0, 1, dtype=torch.int64), images=images, indices=[])


def dummy_batch(empty: Batch) -> Batch:
    """Return one gray image without boxes, with the size and the device of the `empty` batch."""
    return Batch(
        images=empty.images.new_full((1, *empty.images.shape[1:]), 128),
        boxes=empty.boxes.new_zeros((1, *empty.boxes.shape[1:])),
        labels=empty.labels.new_full((1, *empty.labels.shape[1:]), -1),
        indices=[0],
    )


def _pad(arrays: Sequence[np.ndarray], value: int, dtype: type) -> Tensor:
    padded: np.ndarray = np.full((len(arrays), max(1, *map(len, arrays)), *arrays[0].shape[1:]), value, dtype)
    for row, array in zip(padded, arrays, strict=True):
        row[: len(array)] = array
    return torch.from_numpy(padded)


def _stack_class_masks(samples: Sequence[Sample]) -> Tensor | None:
    masks = [sample.class_mask for sample in samples]
    example = next((mask for mask in masks if mask is not None), None)
    if example is None:
        return None
    return torch.from_numpy(np.stack([np.ones_like(example) if mask is None else mask for mask in masks]))
