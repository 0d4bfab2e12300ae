"""Batches, made on request by worker processes that last as long as the loader."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from efficientdet import device as devices
from efficientdet.data.batches import Batch, collate, empty_batch
from efficientdet.data.dataset import CocoDataset
from efficientdet.data.handover import AHEAD, Packer, Parcel
from efficientdet.errors import EfficientDetError
from efficientdet.machine import usable_cores
from efficientdet.signals import leave_signals_to_parent

SHARED_MEMORY_ADVICE = (
    "The loader's workers ran out of shared memory. Start the container with more (docker run --shm-size 8g), "
    "or lower --num_workers; 0 needs none."
)
_SHARED_MEMORY_SYMPTOMS = ("shared memory", "bus error", "/torch_")


class Request(NamedTuple):
    indices: list[int]
    epoch: int = 0
    mosaic: bool = True


def in_order(indices: range, batch_size: int) -> list[Request]:
    return [Request(list(indices[start : start + batch_size])) for start in range(0, len(indices), batch_size)]


def usual_worker_count(device: torch.device, processes_here: int = 1) -> int:
    """A CPU that trains needs its cores for that; an accelerator leaves them all for loading."""
    cores = usable_cores() // processes_here
    return cores // 8 if device.type == "cpu" else min(8, max(cores - 1, 1))


def is_out_of_shared_memory(error: BaseException) -> bool:
    return any(symptom in str(error).lower() for symptom in _SHARED_MEMORY_SYMPTOMS)


class _Batches(Dataset[Batch | Parcel | EfficientDetError]):
    def __init__(self, dataset: CocoDataset) -> None:
        self.dataset, self._packer = dataset, Packer()

    def __getitem__(self, request: Request) -> Batch | Parcel | EfficientDetError:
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

    waiting: Iterable[Request] = ()

    def __iter__(self) -> Iterator[Request]:
        return iter(self.waiting)


class Loader:
    """Use it in a `with` block, which ends the workers."""

    def __init__(self, dataset: CocoDataset, device: torch.device, workers: int = 0) -> None:
        self._device, self._requests = device, _Requests()
        self._loader: Any = DataLoader(
            _Batches(dataset), batch_size=None, sampler=self._requests, num_workers=workers, collate_fn=_unchanged,
            pin_memory=devices.pins_memory(device), persistent_workers=workers > 0, worker_init_fn=_start_worker,
            prefetch_factor=AHEAD if workers else None,
            generator=torch.Generator(),  # or each pass would draw from the global generator
        )  # fmt: skip

    def batches(self, requests: Iterable[Request]) -> Iterator[Batch]:
        """A batch on the device for each request, in order."""
        self._requests.waiting = requests
        with _main_script_hidden():
            made = iter(self._loader)
        return devices.moved_to(self._device, map(_received, made))

    def __enter__(self) -> "Loader":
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


def _received(made: Batch | Parcel | EfficientDetError) -> Batch:
    if isinstance(made, EfficientDetError):
        raise made
    return made.opened() if isinstance(made, Parcel) else made


def _start_worker(_: int) -> None:
    leave_signals_to_parent()


@contextmanager
def _main_script_hidden() -> Iterator[None]:
    """A spawned worker runs the main script again, unless it cannot see one. Ours need nothing from it."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
