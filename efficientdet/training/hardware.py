"""Resolving the settings on this machine: the device, the precision, and the processes, threads and workers."""

import math
import os
from dataclasses import fields
from typing import Any

import torch

from efficientdet import kernels
from efficientdet.common import device as devices
from efficientdet.common.console import format_count, log
from efficientdet.common.files import default_cache_dir
from efficientdet.common.system import usable_cores
from efficientdet.config.recipes import RECIPES, augmentation_params, final_augmentation_params
from efficientdet.config.resolved_settings import ResolvedSettings
from efficientdet.config.settings import DEFAULTS, Settings
from efficientdet.data.dataloader import default_num_workers
from efficientdet.training.parallel.data_parallel import MIN_IMAGES_WITHOUT_SYNC_BN, needs_sync_bn
from efficientdet.training.parallel.distributed import World


def num_processes(settings: Settings) -> int:
    """Return how many processes `settings` need on this machine. Raise InputError if it has too few devices."""
    count = settings.devices or 1
    if settings.devices is None and settings.num_gpus:
        available = 0 if settings.device == "cpu" else devices.accelerator_count()
        count = max(1, min(settings.num_gpus, available))
        if available < settings.num_gpus:
            using = available or "the CPU"
            log.warning("num_gpus is %d, but this machine has %d. Using %s.", settings.num_gpus, available, using)
    devices.choose_device(settings.device_name, count - 1)
    return count


def default_batch_size(num_devices: int) -> int:
    """Return the batch size of a new run on `num_devices` devices. Each gets enough images to need no SyncBatchNorm."""
    return DEFAULTS.batch_size * num_devices


def resolve_settings(settings: Settings, world: World, start_time: float = 0.0) -> ResolvedSettings:
    """Select the device and the thread count of this rank of `world`, and decide what depends on the machine.

    Args:
        settings: The result of `apply_recipe`.
        world: This process's rank among all processes.
        start_time: The time.time() from which `max_time` and `time_budget` count.
    """
    device = world.device(settings.device_name)
    devices.set_device(device)
    if "OMP_NUM_THREADS" not in os.environ:  # torch counts the host's cores, even in a container that has fewer.
        torch.set_num_threads(min(torch.get_num_threads(), max(1, usable_cores() // world.local_size)))
    precision = settings.precision
    if precision == "auto":
        fastest = world.all_gather(devices.fastest_precision(device, kernels.available_on(device)))
        precision = fastest[0] if len(set(fastest)) == 1 else "fp32"
    has_small_shards = needs_sync_bn(settings.batch_size, world.size * settings.accumulate)
    if has_small_shards and settings.sync_bn is None and world.size > 1 and not settings.freeze_bn:
        log.warning(
            "Batch size %d gives a device fewer than %d images at a time, so SyncBatchNorm is on. It makes the devices "
            "wait for each other in every layer, which is slow. Use --batch_size %d, or fewer devices. "
            "--sync_bn True hides this warning.",
            settings.batch_size,
            MIN_IMAGES_WITHOUT_SYNC_BN,
            MIN_IMAGES_WITHOUT_SYNC_BN * world.size * settings.accumulate,
        )
    default_workers = default_num_workers(device, world.local_size)
    values: dict[str, Any] = {
        **vars(settings),
        "recipe": RECIPES[settings.recipe],
        "augment": settings.augment or settings.recipe,
        "augmentation": augmentation_params(settings),
        "final_augmentation": final_augmentation_params(settings),
        "device": str(device),
        "precision": precision,
        # On a CPU, validation in fp32 costs little, and gives exactly the mAP that `eval` will report.
        "val_precision": "fp32" if device.type == "cpu" and settings.precision == "auto" else precision,
        "num_workers": default_workers if settings.num_workers is None else settings.num_workers,
        "sync_bn": has_small_shards if settings.sync_bn is None else settings.sync_bn,
        "cache_dir": settings.cache_dir or default_cache_dir(),
        "save_interval": settings.save_interval or 0,
        "start_time": start_time,
        "time_budget": settings.time_budget or 0.0,
        "deadline": start_time + (settings.max_time or math.inf),
    }
    return ResolvedSettings(**{field.name: values[field.name] for field in fields(ResolvedSettings)})


def describe_hardware(settings: ResolvedSettings, world: World) -> str:
    """Return one line about the processes of `world`, and the device and precision of `settings`."""
    processes = f"DDP with {world.size} processes, each on " if world.size > 1 else ""
    precision = "fp32" if settings.precision == "fp32" else f"{settings.precision} mixed precision"
    device = devices.describe_device(torch.device(settings.device))
    return f"Hardware: {processes}{device}; {precision}; {format_count(settings.num_workers, 'data loader worker')}"
