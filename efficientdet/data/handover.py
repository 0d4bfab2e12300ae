"""How a batch gets from a worker to the process that asked for it.

New shared memory costs a page fault for every 4 kB, and each shared tensor a connection to the worker. So the images
travel in a few blocks that are used in turn, and the boxes travel in the message.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from efficientdet.data.batches import Batch

AHEAD = 2  # the batches that a worker is asked for, beyond the one that is being opened


@dataclass(frozen=True, eq=False)
class Parcel:
    """A batch whose images are on loan. It must be opened before the next one is asked for."""

    images: Tensor
    boxes: np.ndarray
    labels: np.ndarray
    indices: list[int]

    def opened(self) -> Batch:
        return self._with_images(self.images.clone())

    def pin_memory(self) -> Batch:
        """The DataLoader's pinning thread calls this. Pinning copies, so it opens the parcel too."""
        return self._with_images(self.images).pin_memory()

    def _with_images(self, images: Tensor) -> Batch:
        return Batch(images, torch.from_numpy(self.boxes), torch.from_numpy(self.labels), self.indices)


class Packer:
    """One worker's blocks."""

    def __init__(self) -> None:
        self._blocks: dict[int, Tensor] = {}
        self._turn = 0

    def packed(self, batch: Batch) -> Parcel:
        self._turn = turn = (self._turn + 1) % (AHEAD + 1)
        size = batch.images.numel()
        if len(self._blocks.get(turn, ())) < size:
            # Left to the queue's thread, a failure to share would hang the run.
            self._blocks[turn] = torch.empty(size, dtype=torch.uint8).share_memory_()
        images = self._blocks[turn][:size].view_as(batch.images).copy_(batch.images)
        return Parcel(images, batch.boxes.numpy(), batch.labels.numpy(), batch.indices)
