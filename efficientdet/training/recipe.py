"""The values of the settings that a user leaves open. docs/better-results.md gives the reasons."""

import math
from dataclasses import replace
from typing import Any

from efficientdet.config.settings import Settings
from efficientdet.data.presets import augmentation
from efficientdet.weights.starting_point import Origin

SHORT_RUN = 600  # steps: the learning rate falls for longer runs
NMS_WITH_VOTING = 0.6
FALLING_SHARE = 0.6  # of a run: its end, over which the learning rate falls to 0
MOSAIC_UNTIL = 0.85  # of a run; the rest sees whole images, as validation does


def resolve(settings: Settings, images: int, origin: Origin, epochs_done: float = 0.0, mosaic: float = 1.0) -> Settings:
    """`settings` with nothing about the training left open, for a stage that starts after `epochs_done`.

    `mosaic` is the share of the boxes that suit one.
    """
    paper = settings.recipe == "paper"
    epochs = 300 if paper else usual_epochs(images, origin)
    settings = _filled(settings, num_epochs=math.ceil(epochs_done) + epochs, optim="sgd" if paper else "adamw")
    assert settings.num_epochs is not None
    epochs_left = max(settings.num_epochs - epochs_done, 1e-3)
    settings = _filled(settings, **(_paper if paper else _default)(settings, images, origin, epochs_left))
    interval = max(1, int(epochs_left) // 30)
    return _filled(settings, val_interval=interval, freeze_bn=False, **augmentation(settings, mosaic))


def _filled(settings: Settings, **values: Any) -> Settings:
    return replace(settings, **{key: value for key, value in values.items() if getattr(settings, key) is None})


def usual_epochs(images: int, origin: Origin) -> int:
    return round(min(max(1500 / math.sqrt(images), 12), 150)) * (2 if origin == "none" else 1)


def _paper(settings: Settings, images: int, origin: Origin, epochs: float) -> dict[str, Any]:
    lr = 0.08 if settings.optim == "sgd" else 2e-3
    return {
        "lr": lr * settings.batch_size / 64,
        "backbone_lr_factor": 1.0,
        "weight_decay": 4e-5,
        "warmup_epochs": min(1.0, epochs / 2),
        "ema_decay": 0.9998,
    }


def _default(settings: Settings, images: int, origin: Origin, epochs: float) -> dict[str, Any]:
    per_epoch = math.ceil(images / settings.batch_size)
    steps, adamw = per_epoch * epochs, settings.optim == "adamw"
    lr = (8e-3 if adamw else 4e-2) * math.sqrt(min(settings.batch_size, 64) / 8) * min(1, SHORT_RUN / steps) ** 0.25
    if origin == "detector":
        lr /= 2 if settings.head_only else 4
    return {
        "lr": _rounded(lr),
        "backbone_lr_factor": 0.25,  # from scratch too: at the full rate, EfficientNet's last stages turn unstable
        "weight_decay": 0.05 if adamw else 1e-4,
        "warmup_epochs": _rounded(min(max(25, 0.05 * steps), steps / 3, 1000) / per_epoch),
        "ema_decay": round(min(1 - 1 / max(0.05 * steps, 1), 0.9998), 5),
        "augment": "light",
    }


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def norm_momentum(settings: Settings, images: int) -> float:
    """BatchNorm's statistics average over at least 80 images, and over more in a long run."""
    if settings.recipe == "paper":
        return 0.01
    assert settings.num_epochs is not None
    horizon = max(80, 0.01 * images * settings.num_epochs)
    return min(max(settings.batch_size / horizon, 0.01), 0.25)


def describe(settings: Settings, images: int) -> str:
    s = settings
    parts = ", ".join(f"{key} {value}" for key, value in augmentation(s).items() if value not in (0, (1, 1)))
    frozen = [name for name, on in (("backbone and BiFPN", s.head_only), ("BatchNorm statistics", s.freeze_bn)) if on]
    return (
        f"Recipe: {s.recipe}, {s.num_epochs} epochs of {math.ceil(images / s.batch_size)} steps, batch {s.batch_size}\n"
        f"  {s.optim} at {s.lr:g} (backbone x{s.backbone_lr_factor:g}), warm-up {s.warmup_epochs:g} epochs, "
        f"weight decay {s.weight_decay:g}, EMA {s.ema_decay:g}, BatchNorm momentum {norm_momentum(s, images):.2g}\n"
        f"  augmentation {s.augment or s.recipe}" + (f": {parts}" if parts else "")
    ) + (f"\n  frozen: {'; '.join(frozen)}" if frozen else "")
