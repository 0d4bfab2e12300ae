"""The `--augment` presets."""

from collections.abc import Sequence
from typing import Any

from efficientdet.config.settings import Settings
from efficientdet.data.index import Split
from efficientdet.data.transforms import Augmenter

_NONE = {"flip": 0.0, "vertical_flip": 0.0, "scale_jitter": (1.0, 1.0), "color_jitter": 0.0, "mosaic": 0.0}
PRESETS: dict[str, dict[str, Any]] = {
    "none": _NONE,
    "light": _NONE | {"flip": 0.5, "scale_jitter": (0.7, 1.4), "mosaic": 1.0},
    "strong": _NONE | {"flip": 0.5, "scale_jitter": (0.5, 1.6), "color_jitter": 0.3, "mosaic": 1.0},
}
_PAPER: dict[str, Any] = _NONE | {"flip": 0.5, "scale_jitter": (0.1, 2.0)}
_FITS_A_MOSAIC = 0.4  # of the canvas, along either axis: a larger box would seldom be whole


def mosaic_share(split: Split, canvas: tuple[int, int]) -> float:
    """The share of the boxes that are small enough for a mosaic."""
    fitting = (split.canvas_box_sizes(canvas) / canvas < _FITS_A_MOSAIC).all(1)
    return round(float(fitting.mean()), 1) if len(fitting) else 0.0


def augmentation(settings: Settings, mosaic: float = 1.0) -> dict[str, Any]:
    """Each part as the user set it, else as the preset has it. A preset's mosaic is limited to `mosaic`."""
    preset = _PAPER if settings.recipe == "paper" and settings.augment is None else PRESETS[settings.augment or "light"]
    preset = preset | {"mosaic": min(preset["mosaic"], mosaic)}
    return {key: value if getattr(settings, key) is None else getattr(settings, key) for key, value in preset.items()}


def augmenter_for(settings: Settings, split: Split, size: tuple[int, int], mean: Sequence[float]) -> Augmenter | None:
    parts = augmentation(settings, mosaic_share(split, size))
    return None if parts == _NONE else Augmenter(size, mean, **parts)
