"""The training recipes, which choose every hyperparameter that the user leaves open.

docs/better-results.md gives the reasons for the values.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from efficientdet.config.settings import Settings

# How much of the network is pretrained: all of it, the backbone, or nothing.
Origin = Literal["detector", "imagenet", "none"]

NO_AUGMENTATION = {
    "flip": 0.0,
    "vertical_flip": 0.0,
    "scale_jitter": (1.0, 1.0),
    "color_jitter": 0.0,
    "mosaic": 0.0,
    "object_crop": 0.0,
    "rotation": 0.0,
    "mixup": 0.0,
}
_LIGHT = NO_AUGMENTATION | {"flip": 0.5, "scale_jitter": (0.7, 1.4), "mosaic": 1.0, "object_crop": 0.8}
AUGMENTATION_PRESETS: dict[str, dict[str, Any]] = {
    "none": NO_AUGMENTATION,
    "light": _LIGHT,
    "strong": _LIGHT | {"scale_jitter": (0.5, 1.6), "color_jitter": 0.3, "rotation": 15.0, "mixup": 0.5},
    "ramp": _LIGHT,  # in the first epochs
}
AUGMENTATION_RAMP = (12, 20)  # Between these epochs, `ramp` goes from `light` to `strong`.
CLOSE_MOSAIC_AT = 0.85  # The rest of a stage trains on whole images, like the ones that validation uses.
PSEUDO_LABELED_PER_LABELED = 1.25  # the images that `unlabeled` or `teacher` adds to an epoch, for each labeled one
MAX_VALIDATION_SHARE = 0.1  # of the training time, unless the user sets val_interval
VALIDATION_COST = 0.5  # the time for an image, relative to training on it
ANCHORS_PER_BOX = 24  # Fewer positives learn less from a small dataset.
_MIN_VALIDATIONS = 6
# The settings whose values a recipe may choose from the length of the stage.
_SCHEDULE_KEYS = ("val_interval", "lr", "warmup_epochs", "ema_decay")
_SHORT_RUN_STEPS = 600  # Longer runs get a lower learning rate.


@dataclass(frozen=True)
class ScheduleValues:
    """The hyperparameters that depend on the length of a stage. The run's `Schedule` holds them."""

    lr: float
    warmup_epochs: float
    ema_decay: float
    bn_momentum: float
    val_interval: int = 1


@dataclass(frozen=True)
class Recipe:
    """Everything that depends on `--recipe`."""

    name: str
    loss: str  # a key of model.loss.CRITERIA
    lr_schedule: str  # a key of training.schedule.LR_DECAYS
    optim: str
    adam_beta2: float
    backbone_lr_factor: float
    weight_decay: dict[str, float]  # for each optimizer
    augment: str | None  # the name of `augmentation`, if it is a preset
    augmentation: dict[str, Any]  # used when the user names no preset
    coco_pretrained: bool  # whether `--pretrained auto` tries the COCO weights
    identity_init: bool  # whether a new BiFPN and new heads start close to the identity function
    clamp_fusion_weights: bool
    share_class_weights: bool
    progressive_freezing: bool  # with a pretrained backbone
    autoconfig: bool  # whether the planner may change the input, the anchors and the flip
    box_voting: bool
    limits_validation: bool  # whether a large validation split makes validations rarer
    num_epochs: Callable[[int, Origin], int]  # from the number of training images
    schedule: Callable[[Settings, int, Origin, float], ScheduleValues]  # from the training images and the epochs


def _default_num_epochs(num_images: int, origin: Origin) -> int:
    return round(min(max(1500 / math.sqrt(num_images), 12), 150)) * (2 if origin == "none" else 1)


def _default_schedule(settings: Settings, num_images: int, origin: Origin, epochs: float) -> ScheduleValues:
    steps_per_epoch = math.ceil(num_images / settings.batch_size)
    steps = steps_per_epoch * epochs
    base_lr = 8e-3 if settings.optim == "adamw" else 4e-2
    lr = base_lr * math.sqrt(min(settings.batch_size, 64) / 8) * min(1, _SHORT_RUN_STEPS / steps) ** 0.25
    min_warmup_steps = 25
    if origin == "detector":  # It has more to lose from a high learning rate, and few new layers to warm up.
        lr /= 2
        min_warmup_steps = 5
    warmup_steps = min(max(min_warmup_steps, 0.05 * steps), steps / 3, 1000)
    return ScheduleValues(
        lr=round_significant(lr),
        warmup_epochs=round_significant(warmup_steps / steps_per_epoch),
        ema_decay=round(min(1 - 1 / max(0.05 * steps, 1), 0.9998), 5),
        # The running statistics average over at least 80 images, and over 1% of a long run.
        bn_momentum=min(max(settings.batch_size / max(80, 0.01 * num_images * epochs), 0.01), 0.25),
    )


def _paper_schedule(settings: Settings, num_images: int, origin: Origin, epochs: float) -> ScheduleValues:
    lr = (0.08 if settings.optim == "sgd" else 2e-3) * settings.batch_size / 64
    return ScheduleValues(lr, warmup_epochs=min(1.0, epochs / 2), ema_decay=0.9998, bn_momentum=0.01)


DEFAULT = Recipe(
    name="default",
    loss="quality",
    lr_schedule="linear",
    optim="adamw",
    adam_beta2=0.97,  # Gradients shrink quickly in the first steps, and 0.999 would keep later updates too small.
    backbone_lr_factor=0.25,  # At the full learning rate, EfficientNet's last stages become unstable.
    weight_decay={"adamw": 0.05, "sgd": 1e-4},
    augment="ramp",
    augmentation=AUGMENTATION_PRESETS["ramp"],
    coco_pretrained=True,
    identity_init=True,
    clamp_fusion_weights=True,
    share_class_weights=True,
    progressive_freezing=True,
    autoconfig=True,
    box_voting=True,
    limits_validation=True,
    num_epochs=_default_num_epochs,
    schedule=_default_schedule,
)
PAPER = Recipe(
    name="paper",
    loss="focal",
    lr_schedule="cosine",
    optim="sgd",
    adam_beta2=0.999,
    backbone_lr_factor=1.0,
    weight_decay={"adamw": 4e-5, "sgd": 4e-5},
    augment=None,
    augmentation=NO_AUGMENTATION | {"flip": 0.5, "scale_jitter": (0.1, 2.0)},
    coco_pretrained=False,
    identity_init=False,
    clamp_fusion_weights=False,
    share_class_weights=False,
    progressive_freezing=False,
    autoconfig=False,
    box_voting=False,
    limits_validation=False,
    num_epochs=lambda num_images, origin: 300,
    schedule=_paper_schedule,
)
RECIPES = {recipe.name: recipe for recipe in (DEFAULT, PAPER)}


def apply_recipe(
    settings: Settings,
    num_images: int,
    origin: Origin,
    stage_start: float = 0.0,
    mosaic_fraction: float = 1.0,
    num_val_images: int = 0,
) -> Settings:
    """Return the settings that a run stores: the recipe's choice wherever the user made none.

    With a time budget, the values that depend on the length of the stage stay open. So does the augmentation that
    rises during the run.

    Args:
        settings: The settings that the user asked for.
        num_images: The number of training images.
        origin: How much of the network is pretrained.
        stage_start: The epochs that were done before this stage.
        mosaic_fraction: The fraction of the training boxes that are small enough for a mosaic.
        num_val_images: The number of validation images.
    """
    recipe = RECIPES[settings.recipe]
    optim = settings.optim or recipe.optim
    chosen: dict[str, Any] = {
        "optim": optim,
        "freeze_bn": False,
        "share_class_weights": recipe.share_class_weights,
        "anchors_per_box": ANCHORS_PER_BOX,
        # Each of its phases would have to be compiled again.
        "progressive_freezing": recipe.progressive_freezing and origin != "none" and not settings.compile,
        "backbone_lr_factor": recipe.backbone_lr_factor,
        "weight_decay": recipe.weight_decay[optim],
        "augment": recipe.augment,
    }
    if not settings.time_budget:
        num_epochs = settings.num_epochs or math.ceil(stage_start) + recipe.num_epochs(num_images, origin)
        epochs = max(num_epochs - stage_start, 1e-3)
        length = epoch_length(settings, num_images)
        values = schedule_values(replace(settings, optim=optim), length, origin, epochs)
        chosen |= {"num_epochs": num_epochs} | {key: getattr(values, key) for key in _SCHEDULE_KEYS}
        if recipe.limits_validation and not settings.es_patience:  # The patience counts validations.
            affordable = round(VALIDATION_COST * num_val_images / (MAX_VALIDATION_SHARE * length))
            chosen["val_interval"] = max(values.val_interval, min(affordable, int(epochs) // _MIN_VALIDATIONS))
    settings = replace(settings, **{key: value for key, value in chosen.items() if getattr(settings, key) is None})
    rising = final_augmentation_params(settings)
    augmentation = augmentation_params(settings, mosaic_fraction)
    return replace(settings, **{key: value for key, value in augmentation.items() if key not in rising})


def shares_class_weights(settings: Settings) -> bool:
    """Return the setting `share_class_weights` of `settings`, or else the recipe's choice."""
    given = settings.share_class_weights
    return RECIPES[settings.recipe].share_class_weights if given is None else given


def epoch_length(settings: Settings, num_images: int) -> int:
    """Return the length of an epoch with `settings`: the `num_images` labeled images, and any pseudo-labeled ones."""
    return num_images + (math.ceil(PSEUDO_LABELED_PER_LABELED * num_images) if settings.uses_pseudo_labels else 0)


def schedule_values(settings: Settings, num_images: int, origin: Origin, epochs: float) -> ScheduleValues:
    """Return the recipe's values for `epochs` epochs of `num_images` images, except where `settings` give one."""
    values = RECIPES[settings.recipe].schedule(settings, num_images, origin, epochs)
    given = {key: getattr(settings, key) for key in _SCHEDULE_KEYS if getattr(settings, key) is not None}
    return replace(values, **{"val_interval": max(1, int(epochs) // 30), **given})


def augmentation_params(settings: Settings, mosaic_fraction: float = 1.0) -> dict[str, Any]:
    """Return the keyword arguments of `Augmenter`: the user's values in `settings`, else the preset's.

    The preset's mosaic probability is limited to `mosaic_fraction`.
    """
    preset = AUGMENTATION_PRESETS[settings.augment] if settings.augment else RECIPES[settings.recipe].augmentation
    preset = preset | {"mosaic": min(preset["mosaic"], mosaic_fraction)}
    return {key: value if getattr(settings, key) is None else getattr(settings, key) for key, value in preset.items()}


def final_augmentation_params(settings: Settings) -> dict[str, Any]:
    """Return the values that `--augment ramp` rises to, except those that `settings` give. Other presets have none."""
    if settings.augment != "ramp" or (settings.num_epochs or math.inf) <= AUGMENTATION_RAMP[0]:
        return {}
    strong = AUGMENTATION_PRESETS["strong"]
    return {key: value for key, value in strong.items() if value != _LIGHT[key] and getattr(settings, key) is None}


def is_strongly_augmented(augment: str | None, epoch: float) -> bool:
    """Return whether the preset `augment` is `strong` in `epoch`."""
    return augment == "strong" or (augment == "ramp" and epoch >= AUGMENTATION_RAMP[1])


def round_significant(value: float) -> float:
    """Round `value` to three significant digits."""
    return float(f"{value:.3g}")
