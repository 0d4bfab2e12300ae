"""Batches, made on request by worker processes that last as long as the loader."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from efficientdet.common import device as devices
from efficientdet.common.process import ignore_stop_signals
from efficientdet.common.system import usable_cores
from efficientdet.data.collate import Batch, collate, empty_batch
from efficientdet.data.dataset import CocoDataset
from efficientdet.data.shared_memory import PREFETCH_FACTOR, SharedBatch, SharedBatchPool
from efficientdet.errors import EfficientDetError

SHARED_MEMORY_ADVICE = (
    "The loader's workers ran out of shared memory. Start the container with more (docker run --shm-size 8g), "
    "or lower --num_workers; 0 needs none."
)
_SHARED_MEMORY_SYMPTOMS = ("shared memory", "bus error", "/torch_")


class BatchRequest(NamedTuple):
    indices: list[int]
    epoch: int = 0
    mosaic: bool = True


def sequential_requests(indices: range, batch_size: int) -> list[BatchRequest]:
    return [BatchRequest(list(indices[start : start + batch_size])) for start in range(0, len(indices), batch_size)]


def default_num_workers(device: torch.device, processes_here: int = 1) -> int:
    """A CPU that trains needs its cores for that; an accelerator leaves them all for loading."""
    cores = usable_cores() // processes_here
    return cores // 8 if device.type == "cpu" else min(8, max(cores - 1, 1))


def is_out_of_shared_memory(error: BaseException) -> bool:
    return any(symptom in str(error).lower() for symptom in _SHARED_MEMORY_SYMPTOMS)


class _Batches(Dataset[Batch | SharedBatch | EfficientDetError]):
    def __init__(self, dataset: CocoDataset) -> None:
        self.dataset, self._packer = dataset, SharedBatchPool()

    def __getitem__(self, request: BatchRequest) -> Batch | SharedBatch | EfficientDetError:
        assert self.dataset.resizer is not None
        if not request.indices:
            return empty_batch(self.dataset.resizer.size)
        try:
            batch = collate([self.dataset.sample(index, request.epoch, request.mosaic) for index in request.indices])
            return self._packer.packed(batch) if torch.utils.data.get_worker_info() else batch
        except EfficientDetError as error:  # sent as a value: a worker would bury its message in a traceback
            return error
        except RuntimeError as error:
            if not is_out_of_shared_memory(error):
                raise
            return EfficientDetError(SHARED_MEMORY_ADVICE)


class _Requests:
    """A sampler that can be refilled."""

    waiting: Iterable[BatchRequest] = ()

    def __iter__(self) -> Iterator[BatchRequest]:
        return iter(self.waiting)


class BatchLoader:
    """Use it in a `with` block, which ends the workers."""

    def __init__(self, dataset: CocoDataset, device: torch.device, workers: int = 0) -> None:
        self._device, self._requests = device, _Requests()
        self._loader: Any = DataLoader(
            _Batches(dataset), batch_size=None, sampler=self._requests, num_workers=workers, collate_fn=_unchanged,
            pin_memory=devices.supports_pin_memory(device), persistent_workers=workers > 0, worker_init_fn=_start_worker,
            prefetch_factor=PREFETCH_FACTOR if workers else None,
            generator=torch.Generator(),  # or each pass would draw from the global generator
        )  # fmt: skip

    def batches(self, requests: Iterable[BatchRequest]) -> Iterator[Batch]:
        """A batch on the device for each request, in order."""
        self._requests.waiting = requests
        with _main_script_hidden():
            made = iter(self._loader)
        return devices.prefetch_to_device(self._device, map(_received, made))

    def __enter__(self) -> "BatchLoader":
        return self

    def __exit__(self, *_: object) -> None:
        if (running := self._loader._iterator) is not None:
            running._shutdown_workers()
            for worker in running._workers:  # they ignore the polite signal
                worker.kill()
                worker.join()
            self._loader._iterator = None


def _unchanged(batch: Any) -> Any:
    return batch


def _received(made: Batch | SharedBatch | EfficientDetError) -> Batch:
    if isinstance(made, EfficientDetError):
        raise made
    return made.opened() if isinstance(made, SharedBatch) else made


def _start_worker(_: int) -> None:
    ignore_stop_signals()


@contextmanager
def _main_script_hidden() -> Iterator[None]:
    """A spawned worker runs the main script again, unless it cannot see one. Ours need nothing from it."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
