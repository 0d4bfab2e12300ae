"""How a batch gets from a worker to the process that asked for it.

New shared memory costs a page fault for every 4 kB, and each shared tensor a connection to the worker. So a batch
travels in one block, and a few blocks are used in turn. The boxes are in it too: a worker that was killed halfway
through a long message would leave its reader waiting for ever.
"""

from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.util import Finalize

import torch
from torch import Tensor

from efficientdet.data.collate import Batch

PREFETCH_FACTOR = 2  # the batches that a worker is asked for, beyond the one that is being opened


@dataclass(frozen=True, eq=False)
class SharedBatch:
    """A batch in a block that is on loan. It must be opened before the next one is asked for."""

    block: Tensor
    layout: list[tuple[torch.dtype, torch.Size]]  # of the labels, boxes and images: the widest type first, to align
    indices: list[int]

    def opened(self) -> Batch:
        return self._copied(Tensor.clone)

    def pin_memory(self) -> Batch:
        """The DataLoader's pinning thread calls this. Pinning copies, so it opens the parcel too."""
        return self._copied(Tensor.pin_memory)

    def _copied(self, copy: Callable[[Tensor], Tensor]) -> Batch:
        labels, boxes, images = map(copy, self.views())
        return Batch(images, boxes, labels, self.indices)

    def views(self) -> list[Tensor]:
        parts = self.block.split([dtype.itemsize * shape.numel() for dtype, shape in self.layout])
        return [part.view(dtype).view(shape) for part, (dtype, shape) in zip(parts, self.layout, strict=True)]


class SharedBatchPool:
    """One worker's blocks."""

    def __init__(self) -> None:
        self._blocks: dict[int, Tensor] = {}
        self._turn = 0

    def packed(self, batch: Batch) -> SharedBatch:
        tensors = batch.labels, batch.boxes, batch.images
        block = self._next_block(sum(tensor.nbytes for tensor in tensors))
        parcel = SharedBatch(block, [(tensor.dtype, tensor.shape) for tensor in tensors], batch.indices)
        for view, tensor in zip(parcel.views(), tensors, strict=True):
            view.copy_(tensor)
        return parcel

    def _next_block(self, size: int) -> Tensor:
        if not self._blocks:  # a worker ends without collecting garbage, and macOS's blocks are files that would stay
            Finalize(None, self._blocks.clear, exitpriority=0)
        self._turn = turn = (self._turn + 1) % (PREFETCH_FACTOR + 1)
        if len(self._blocks.get(turn, ())) < size:
            room = size + size // 64  # for more boxes
            # Left to the queue's thread, a failure to share would hang the run.
            self._blocks[turn] = torch.empty(room, dtype=torch.uint8).share_memory_()
        return self._blocks[turn][:size]
