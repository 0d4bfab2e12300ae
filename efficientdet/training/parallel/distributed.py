"""Ranks, process groups and collective communication, for --devices, torchrun and Slurm."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from efficientdet.common import device as devices
from efficientdet.common.console import log
from efficientdet.errors import EfficientDetError

T = TypeVar("T")

# gloo detects a dead process immediately. NCCL detects a dead machine only by this timeout.
TIMEOUT = timedelta(minutes=10)
_OBJECT_TIMEOUT = timedelta(hours=6)  # One machine may decode a whole dataset while the others wait.


@contextmanager
def _suppress_stdout() -> Iterator[None]:
    """gloo in torch 2.9 prints each connection to standard output, which would break --json."""
    with Path(os.devnull).open("wb") as devnull:
        original = os.dup(1)
        os.dup2(devnull.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(original, 1)
            os.close(original)


@cache
@_suppress_stdout()
def _object_group(default_group: object) -> Any:
    """Python objects are sent through gloo, so they need no GPU."""
    return dist.new_group(backend="gloo", timeout=_OBJECT_TIMEOUT)


@dataclass(frozen=True)
class World:
    """This process's rank among all processes, and among those on its machine. With one, collectives do nothing."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0

    def device(self, name: str) -> torch.device:
        """Return this rank's device, counting from the one that `name` gives."""
        # With Slurm's --gpus-per-task, each process sees only its own GPU.
        own_only = "SLURM_PROCID" in os.environ and devices.accelerator_count() == 1
        return devices.choose_device(name, 0 if own_only else self.local_rank)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def all_gather(self, value: T) -> list[T]:
        """Return the picklable `value` of every rank, in order. It also serves as a barrier."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, _object_group(dist.group.WORLD))
        return values

    def broadcast_from_main(self, compute: Callable[[], T]) -> T:
        """Call `compute` on rank 0, and return its result on every rank. Its error is raised on every rank too."""
        if self.size == 1:
            return compute()
        group = _object_group(dist.group.WORLD)  # Create it now, before the other ranks wait for `compute`.
        message: list[Any] = [None]
        if self.is_main:
            try:
                message[0] = compute()
            except EfficientDetError as error:
                message[0] = error
        dist.broadcast_object_list(message, group=group)
        if isinstance(message[0], EfficientDetError):
            raise message[0]
        return message[0]

    def broadcast_tensors(self, tensors: list[Tensor]) -> None:
        """Overwrite `tensors` with those of rank 0, in one broadcast."""
        if self.size > 1 and tensors:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            dist.broadcast(flat, 0)
            for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(part.view_as(tensor))


def launched_world(environment: Mapping[str, str] = os.environ) -> World | None:
    """Return this process's rank, if `environment` shows that torchrun or srun started it as one of several."""
    if "RANK" in environment and int(environment.get("WORLD_SIZE", 1)) > 1:
        local = int(environment.get("LOCAL_RANK", 0)), int(environment.get("LOCAL_WORLD_SIZE", 1))
        return World(int(environment["RANK"]), int(environment["WORLD_SIZE"]), *local)
    # A batch script has SLURM_NTASKS too, but only srun's tasks are a step.
    size = int(environment.get("SLURM_STEP_NUM_TASKS", 1))
    if size > 1 and not _runs_in_interactive_shell(environment):
        local_size = -(-size // int(environment.get("SLURM_STEP_NUM_NODES", 1)))
        return World(int(environment["SLURM_PROCID"]), size, int(environment["SLURM_LOCALID"]), local_size)
    return None


def _runs_in_interactive_shell(environment: Mapping[str, str]) -> bool:
    """After `srun -n 4 --pty bash`, only task 0 has a terminal. The other tasks' shells have no input, and exit.

    The variables alone cannot tell: the tasks of a later `srun` in that shell inherit SLURM_PTY_PORT, and with
    `srun --pty python train.py` every task trains. But an interactive shell gives each command its own process group.
    """
    if not ({"SLURM_PTY_PORT", "SLURM_TASK_PID"} <= environment.keys() and environment["SLURM_PROCID"] == "0"):
        return False
    try:
        task = psutil.Process(int(environment["SLURM_TASK_PID"]))
        return task.terminal() is not None and os.getpgid(task.pid) != os.getpgrp()
    except (psutil.Error, OSError):  # A container may hide the task's process.
        return psutil.Process().terminal() is not None


def master_address(environment: Mapping[str, str] = os.environ) -> tuple[str, str]:
    """Return the host and the port of rank 0. Under Slurm, they follow from the nodes and job id in `environment`."""
    first_node = re.match(r"(?:[^,\[]|\[[^\]]*\])*", environment.get("SLURM_STEP_NODELIST", "localhost"))
    assert first_node is not None
    host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", first_node[0])
    port = 10000 + (int(environment.get("SLURM_JOB_ID", 0)) * 16 + int(environment.get("SLURM_STEP_ID", 0))) % 20000
    return environment.get("MASTER_ADDR", host), environment.get("MASTER_PORT", str(port))


def init_process_group(world: World, device: torch.device, store: dist.Store | None = None) -> None:
    """Join the other ranks of `world`, with the backend for `device`. Without `store`, connect to `master_address`."""
    if store is None:
        os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = master_address()
    devices.set_device(device)
    backend = devices.distributed_backend(device)
    with _suppress_stdout():
        dist.init_process_group(backend, store=store, rank=world.rank, world_size=world.size, timeout=TIMEOUT)


def current_world(device: str | torch.device = "auto") -> World:
    """Return this process's rank. If a launcher started it, first create the process group for `device` if needed."""
    launched = launched_world()
    if not (dist.is_available() and dist.is_initialized()):
        if launched is not None:
            init_process_group(launched, device if isinstance(device, torch.device) else launched.device(device))
        return launched or World()
    return launched or World(dist.get_rank(), dist.get_world_size(), dist.get_rank(), dist.get_world_size())


@contextmanager
def log_on_main_only(world: World) -> Iterator[None]:
    """Silence the log, apart from errors, unless this is rank 0 of `world`."""
    level = log.level
    log.setLevel(level if world.is_main else logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
