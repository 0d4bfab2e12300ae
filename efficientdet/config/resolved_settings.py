"""The settings that the Trainer reads, after the recipe and the hardware have decided every open value."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from efficientdet.config.recipes import Recipe


@dataclass(frozen=True)
class ResolvedSettings:
    """No field is None. A field that shares its name with one of `Settings` has the same meaning.

    `training.hardware.resolve_settings` builds it once. What depends on the length of the run is in its `Schedule`.
    """

    recipe: Recipe
    batch_size: int
    optim: str
    backbone_lr_factor: float
    weight_decay: float
    clip_norm: float
    head_only: bool
    freeze_bn: bool
    share_class_weights: bool
    anchors_per_box: int
    progressive_freezing: bool
    seed: int
    es_patience: int
    es_min_delta: float
    augment: str  # the name of the preset, or of the recipe whose augmentation is used
    augmentation: dict[str, Any]  # the keyword arguments of Augmenter
    final_augmentation: dict[str, Any]  # those that `--augment ramp` rises to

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
