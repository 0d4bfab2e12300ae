"""The settings that the Trainer reads, after the recipe and the hardware have decided every open value."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from efficientdet.common.files import default_cache_dir
from efficientdet.config.recipes import NO_AUGMENTATION, RECIPES, SCHEDULE_KEYS, Origin, Recipe, apply_recipe
from efficientdet.config.settings import Settings

_NO_EPOCH_LIMIT = 2**32


@dataclass(frozen=True)
class ResolvedSettings:
    """No field is None. A field that shares its name with one of `Settings` has the same meaning."""

    recipe: Recipe
    num_epochs: int  # only an upper limit if there is a time budget
    batch_size: int
    optim: str
    lr: float
    backbone_lr_factor: float
    weight_decay: float
    warmup_epochs: float
    ema_decay: float
    clip_norm: float
    head_only: bool
    freeze_bn: bool
    bn_momentum: float
    seed: int
    val_interval: int
    es_patience: int
    es_min_delta: float
    augment: str  # the name of the preset, or of the recipe whose augmentation is used
    augmentation: dict[str, Any]  # the keyword arguments of Augmenter

    device: str  # this process's own, such as cuda:1
    precision: str  # fp32, bf16 or fp16
    val_precision: str
    accumulate: int
    sync_bn: bool
    low_memory: bool
    compile: bool
    num_workers: int
    cache: str
    cache_dir: Path

    save_interval: int  # 0 turns saving by step count off
    save_time: float
    start_time: float  # the time.time() at which the command started
    time_budget: float  # 0 if there is none
    deadline: float  # the time.time() at which max_time ends, or infinity
    debug: bool


def resolve_settings(
    config: Mapping[str, Any], hardware: Mapping[str, Any], num_images: int, start_time: float = 0.0
) -> ResolvedSettings:
    """Combine the run's settings with this machine's.

    Args:
        config: The result of `apply_recipe`. It does not depend on the machine, and config.yaml stores it.
        hardware: The result of `training.hardware.setup_device`.
        num_images: The number of training images.
        start_time: The time.time() from which `max_time` and `time_budget` count.
    """
    recipe = RECIPES[config["recipe"]]
    values = {
        **config,
        **hardware,
        "recipe": recipe,
        "bn_momentum": recipe.bn_momentum(config["batch_size"], num_images, config["num_epochs"]),
        "augment": config["augment"] or recipe.name,
        "augmentation": {key: config[key] for key in NO_AUGMENTATION},
        "cache_dir": config["cache_dir"] or default_cache_dir(),
        "save_interval": config["save_interval"] or 0,
        "start_time": start_time,
        "time_budget": config["time_budget"] or 0.0,
        "deadline": start_time + (config["max_time"] or math.inf),
    }
    return ResolvedSettings(**{field.name: values[field.name] for field in fields(ResolvedSettings)})


def with_stage_length(
    settings: ResolvedSettings,
    config: Mapping[str, Any],
    open_keys: Collection[str],
    num_images: int,
    origin: Origin,
    stage_epochs: float,
) -> ResolvedSettings:
    """Return `settings` with the recipe's values for a stage whose length a time budget has decided.

    Args:
        settings: The current settings of the run.
        config: As for `resolve_settings`.
        open_keys: Those of `SCHEDULE_KEYS` that the user has left to the recipe.
        num_images: The number of training images.
        origin: How much of the network is pretrained.
        stage_epochs: The length of the stage.
    """
    requested = Settings(**{key: value for key, value in config.items() if key not in open_keys})
    chosen = apply_recipe(requested, num_images, origin, stage_epochs=stage_epochs)
    chosen["num_epochs"] = requested.num_epochs or _NO_EPOCH_LIMIT
    bn_momentum = settings.recipe.bn_momentum(settings.batch_size, num_images, stage_epochs)
    return replace(settings, bn_momentum=bn_momentum, **{key: chosen[key] for key in SCHEDULE_KEYS})
