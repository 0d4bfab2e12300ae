"""Sending batches from a DataLoader worker to the training process through reused shared memory.

New shared memory costs a page fault for every 4 kB, and each shared tensor costs a connection to the worker. So a
batch is sent in one buffer, and each worker reuses a ring of buffers. The boxes are in the buffer too, which keeps the
message short: if a worker were killed in the middle of a long message, the reader would wait forever.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.util import Finalize

import torch
from torch import Tensor

from efficientdet.data.collate import Batch

PREFETCH_FACTOR = 2  # the batches that each worker prepares, in addition to the one that is being unpacked


@dataclass(frozen=True, eq=False)
class SharedBatch:
    """A batch in a buffer that its worker will reuse. It must be unpacked before the next batch is requested."""

    buffer: Tensor  # 1-D uint8
    layout: dict[str, tuple[torch.dtype, torch.Size]]  # of each tensor of the batch: widest dtype first, for alignment
    indices: list[int]

    def unpack(self, copy: Callable[[Tensor], Tensor] = Tensor.clone) -> Batch:
        """Copy the batch out of the buffer, with the function `copy`."""
        return Batch(indices=self.indices, **{name: copy(view) for name, view in self.views().items()})

    def pin_memory(self) -> Batch:
        """Unpack the batch into pinned memory. The DataLoader's pinning thread calls this."""
        return self.unpack(Tensor.pin_memory)

    def views(self) -> dict[str, Tensor]:
        """Return the tensors of the batch by name, as views of the buffer."""
        parts = self.buffer.split([dtype.itemsize * shape.numel() for dtype, shape in self.layout.values()])
        return {
            name: part.view(dtype).view(shape)
            for part, (name, (dtype, shape)) in zip(parts, self.layout.items(), strict=True)
        }


@dataclass(eq=False)
class SharedBatchPool:
    """One worker's ring of shared buffers."""

    _buffers: dict[int, Tensor] = field(default_factory=dict)
    _position: int = 0

    def pack(self, batch: Batch) -> SharedBatch:
        """Copy `batch` into the next buffer."""
        tensors = dict(sorted(batch.tensors().items(), key=lambda item: -item[1].itemsize))
        buffer = self._next_buffer(sum(tensor.nbytes for tensor in tensors.values()))
        shared = SharedBatch(buffer, {name: (each.dtype, each.shape) for name, each in tensors.items()}, batch.indices)
        for name, view in shared.views().items():
            view.copy_(tensors[name])
        return shared

    def _next_buffer(self, size: int) -> Tensor:
        if not self._buffers:  # A worker exits without garbage collection, and on macOS the buffers are files.
            Finalize(None, self._buffers.clear, exitpriority=0)
        self._position = (self._position + 1) % (PREFETCH_FACTOR + 1)
        if len(self._buffers.get(self._position, ())) < size:
            # The margin is for batches with more boxes. The buffer is shared here, because a failure to share it in
            # the queue's thread would hang the run.
            self._buffers[self._position] = torch.empty(size + size // 64, dtype=torch.uint8).share_memory_()
        return self._buffers[self._position][:size]
