"""The `--augment` presets."""

from collections.abc import Sequence
from typing import Any

from efficientdet.config.settings import Settings
from efficientdet.data.transforms import Augmenter

_NONE = {"flip": 0.0, "vertical_flip": 0.0, "scale_jitter": (1.0, 1.0), "color_jitter": 0.0, "mosaic": 0.0}
PRESETS: dict[str, dict[str, Any]] = {
    "none": _NONE,
    "light": _NONE | {"flip": 0.5, "scale_jitter": (0.7, 1.4)},
    "strong": _NONE | {"flip": 0.5, "scale_jitter": (0.5, 1.6), "color_jitter": 0.3, "mosaic": 0.5},
}
_PAPER = _NONE | {"flip": 0.5, "scale_jitter": (0.1, 2.0)}


def augmentation(settings: Settings) -> dict[str, Any]:
    """Each part as the user set it, else as the preset has it."""
    preset = _PAPER if settings.recipe == "paper" and settings.augment is None else PRESETS[settings.augment or "light"]
    return {key: value if getattr(settings, key) is None else getattr(settings, key) for key, value in preset.items()}


def augmenter_for(settings: Settings, size: tuple[int, int], mean: Sequence[float]) -> Augmenter | None:
    parts = augmentation(settings)
    return None if parts == _NONE else Augmenter(size, mean, **parts)
