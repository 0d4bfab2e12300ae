"""The hardware settings, settled for this machine."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from efficientdet import device as devices
from efficientdet import kernels
from efficientdet.config.settings import Settings
from efficientdet.console import log
from efficientdet.data.loader import SHARED_MEMORY_ADVICE, is_out_of_shared_memory, usual_worker_count
from efficientdet.errors import TrainingError
from efficientdet.machine import usable_cores
from efficientdet.training.world import World


def device_name(settings: Settings) -> str:
    return "cpu" if settings.num_gpus == 0 and settings.device == "auto" else settings.device


def process_count(settings: Settings) -> int:
    """How many processes to start on this machine."""
    count = settings.devices or 1
    if settings.devices is None and settings.num_gpus:
        present = 0 if settings.device == "cpu" else devices.accelerator_count()
        count = max(1, min(settings.num_gpus, present))
        if present < settings.num_gpus:
            using = f"{present}" if present else "the CPU"
            log.warning("num_gpus is %d, but this machine has %d. Using %s.", settings.num_gpus, present, using)
    devices.choose_device(device_name(settings), count - 1)
    return count


def claim(settings: Settings, world: World) -> tuple[torch.device, Settings]:
    """This process's device, and the settings with its precision and its number of workers."""
    device = world.device(device_name(settings))
    devices.activate(device)
    if "OMP_NUM_THREADS" not in os.environ:  # torch counts the host's cores, not a container's
        torch.set_num_threads(min(torch.get_num_threads(), max(1, usable_cores() // world.local_size)))
    precision = settings.precision
    if precision == "auto":
        fastest = world.collect(devices.fastest_precision(device, device.type == "cpu" and kernels.available()))
        precision = fastest[0] if len(set(fastest)) == 1 else "fp32"
    workers = usual_worker_count(device, world.local_size) if settings.num_workers is None else settings.num_workers
    return device, replace(settings, precision=precision, num_workers=workers)


def describe(settings: Settings, device: torch.device, world: World) -> str:
    processes = f"{world.size} processes, each on " if world.size > 1 else ""
    return (
        f"Hardware: {processes}{devices.describe(device)}; {settings.precision}; {settings.num_workers} loader workers"
    )


@contextmanager
def quiet_unless_main(world: World) -> Iterator[None]:
    level = log.level
    log.setLevel(level if world.is_main else logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


@contextmanager
def memory_faults_explained(settings: Settings) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_shared_memory(error):
            raise TrainingError(SHARED_MEMORY_ADVICE) from error
        if str(error).startswith("DataLoader worker"):  # torch does not always learn why
            raise TrainingError(
                "A loader worker died, most likely for lack of memory or of shared memory. Lower --num_workers, or in "
                "Docker raise --shm-size, and add --resume."
            ) from error
        if not devices.is_out_of_memory(error):
            raise
        mends = [f"--accumulate {2 * settings.accumulate}"] * (settings.accumulate < settings.batch_size)
        mends += ["--low_memory"] * (not settings.low_memory)
        mend = f"Add {' or '.join(mends)}, with --resume; or lower --image_size." if mends else "Lower --image_size."
        raise TrainingError(f"The device ran out of memory. {mend}") from error
