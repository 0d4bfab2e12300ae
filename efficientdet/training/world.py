"""The processes that train together, however they were started."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from efficientdet import device as devices
from efficientdet.errors import EfficientDetError

T = TypeVar("T")

# gloo notices a dead process at once. NCCL learns of a dead machine only by waiting this long for its tensors.
TIMEOUT = timedelta(minutes=10)
_OBJECT_TIMEOUT = timedelta(hours=6)  # one machine may decode a whole dataset while the others wait


@contextmanager
def _without_greeting() -> Iterator[None]:
    """gloo in torch 2.9 announces each connection on standard output, which would spoil --json."""
    with Path(os.devnull).open("wb") as nowhere:
        original = os.dup(1)
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(original, 1)
            os.close(original)


@cache
@_without_greeting()
def _object_group(default_group: object) -> Any:
    """Python objects travel by gloo, so they need no device."""
    return dist.new_group(backend="gloo", timeout=_OBJECT_TIMEOUT)


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def device(self, name: str) -> torch.device:
        # Slurm's --gpus-per-task shows each process its own GPU only.
        own_only = "SLURM_PROCID" in os.environ and devices.accelerator_count() == 1
        return devices.choose_device(name, 0 if own_only else self.local_rank)

    def add_up(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def collect(self, value: T) -> list[T]:
        """Every process's value, in order of rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, _object_group(dist.group.WORLD))
        return values

    def from_main(self, compute: Callable[[], T]) -> T:
        """What the main process computes. Its error is raised everywhere, so that no one is left waiting."""
        if self.size == 1:
            return compute()
        group = _object_group(dist.group.WORLD)  # made now, while no one has to wait for it
        parcel: list[Any] = [None]
        if self.is_main:
            try:
                parcel[0] = compute()
            except EfficientDetError as error:
                parcel[0] = error
        dist.broadcast_object_list(parcel, group=group)
        if isinstance(parcel[0], EfficientDetError):
            raise parcel[0]
        return parcel[0]

    def copy_from_main(self, tensors: list[Tensor]) -> None:
        if self.size > 1 and tensors:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            dist.broadcast(flat, 0)
            for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(part.view_as(tensor))


def launched_world(environment: Mapping[str, str] = os.environ) -> World | None:
    """This process's place, if torchrun or Slurm's srun started it as one of several."""
    if "RANK" in environment and int(environment.get("WORLD_SIZE", 1)) > 1:
        local = int(environment.get("LOCAL_RANK", 0)), int(environment.get("LOCAL_WORLD_SIZE", 1))
        return World(int(environment["RANK"]), int(environment["WORLD_SIZE"]), *local)
    # A batch script has SLURM_NTASKS too, but only srun's tasks are a step.
    if (size := int(environment.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        here = -(-size // int(environment.get("SLURM_STEP_NUM_NODES", 1)))
        return World(int(environment["SLURM_PROCID"]), size, int(environment["SLURM_LOCALID"]), here)
    return None


def meeting_point(environment: Mapping[str, str] = os.environ) -> tuple[str, str]:
    """The main process's host and port. Slurm gives neither, so they follow from its node list and the job's number."""
    first_node = re.match(r"(?:[^,\[]|\[[^\]]*\])*", environment.get("SLURM_STEP_NODELIST", "localhost"))
    assert first_node is not None
    host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", first_node[0])
    port = 10000 + (int(environment.get("SLURM_JOB_ID", 0)) * 16 + int(environment.get("SLURM_STEP_ID", 0))) % 20000
    return environment.get("MASTER_ADDR", host), environment.get("MASTER_PORT", str(port))


def join(world: World, device: torch.device, store: dist.Store | None = None) -> None:
    if store is None:
        os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = meeting_point()
    devices.activate(device)
    backend = devices.communication_backend(device)
    with _without_greeting():
        dist.init_process_group(backend, store=store, rank=world.rank, world_size=world.size, timeout=TIMEOUT)


def current_world(device: str | torch.device = "auto") -> World:
    """Joins the other processes first, if a launcher started some and the program has not joined them yet."""
    launched = launched_world()
    if not (dist.is_available() and dist.is_initialized()):
        if launched is not None:
            join(launched, device if isinstance(device, torch.device) else launched.device(device))
        return launched or World()
    return launched or World(dist.get_rank(), dist.get_world_size(), dist.get_rank(), dist.get_world_size())
