"""The description of a detector that a checkpoint stores next to its weights. This module does not import torch."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from efficientdet.config.settings import IMAGENET_MEAN, IMAGENET_STD, Settings
from efficientdet.model.sizes import SIZES, ModelSize

_SETTINGS_KEYS = ("backbone", "image_size", "mean", "std", "max_detections", "nms_threshold")


@dataclass(frozen=True)
class AnchorSpec:
    """An anchor's size is `scale` * its level's stride * one of `scales` * one (width, height) pair of `ratios`."""

    scale: float = 4.0
    scales: tuple[float, ...] = (1.0, 2 ** (1 / 3), 2 ** (2 / 3))
    ratios: tuple[tuple[float, float], ...] = ((1.0, 1.0), (1.4, 0.7), (0.7, 1.4))

    @property
    def per_cell(self) -> int:
        """The number of anchors at each position of a feature map."""
        return len(self.scales) * len(self.ratios)

    def shapes(self) -> list[tuple[float, float]]:
        """Return each anchor's (width, height) in units of the stride, in the order of the heads' channels."""
        return [(self.scale * s * w, self.scale * s * h) for s in self.scales for w, h in self.ratios]


@dataclass(frozen=True)
class ModelSpec:
    """Everything except the weights that is needed to rebuild a detector and its pre- and postprocessing."""

    compound_coef: int
    backbone: str
    image_size: tuple[int, int]  # width, height
    classes: tuple[str, ...]  # A class named "" is never reported, like the unused ids among COCO's 90.
    category_ids: tuple[int | str, ...]
    anchors: AnchorSpec
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    zero_pool_padding: bool = False  # YAED pads max pooling with 0. Other implementations pad with -inf.
    white_level: float | None = None  # the 16-bit value that becomes 255
    dark_level: float = 0  # the 16-bit value that becomes 0; format 1 lacks it
    max_detections: int = 100
    nms_threshold: float = 0.5
    box_voting: bool = False  # whether a detection's box is averaged with the candidates that overlap it
    score_threshold: float | None = None  # the best threshold in validation

    @property
    def size(self) -> ModelSize:
        """The architecture that `compound_coef` selects."""
        return SIZES[self.compound_coef]

    @property
    def levels(self) -> tuple[float, float] | None:
        """The dark and the white level, or None if the model was trained on 8-bit images."""
        return None if self.white_level is None else (self.dark_level, self.white_level)

    def with_levels(self, levels: tuple[float, float] | None) -> "ModelSpec":
        """Return a copy that has a dataset's `levels`."""
        dark_level, white_level = levels or (0, None)
        return replace(self, dark_level=dark_level, white_level=white_level)

    @classmethod
    def standard(
        cls, compound_coef: int, classes: Sequence[str], category_ids: Sequence[int | str] | None = None
    ) -> "ModelSpec":
        """Return the published model of `compound_coef` for `classes`. By default, `category_ids` count from 1."""
        size = SIZES[compound_coef]
        return cls(
            compound_coef=compound_coef,
            backbone=size.backbone,
            image_size=(size.image_size, size.image_size),
            classes=tuple(classes),
            category_ids=tuple(range(1, len(classes) + 1) if category_ids is None else category_ids),
            anchors=AnchorSpec(size.anchor_scale),
        )

    def with_overrides(self, settings: Settings) -> "ModelSpec":
        """Return a copy with the values that the user has set in `settings`, except `compound_coef` and the classes."""
        anchors = {"scale": settings.anchor_scale, "scales": settings.anchors_scales, "ratios": settings.anchors_ratios}
        overrides = _without_none({key: getattr(settings, key) for key in _SETTINGS_KEYS})
        return replace(self, anchors=replace(self.anchors, **_without_none(anchors)), **overrides)

    def to_settings(self) -> dict[str, Any]:
        """Return the values of the settings that describe this model."""
        return {
            **{key: getattr(self, key) for key in ("compound_coef", *_SETTINGS_KEYS)},
            "anchor_scale": self.anchors.scale,
            "anchors_scales": self.anchors.scales,
            "anchors_ratios": self.anchors.ratios,
        }

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as plain Python values."""
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "ModelSpec":
        """Rebuild a spec from `stored`, the result of `to_dict`. JSON may have turned its tuples into lists."""
        return cls(**{**_lists_to_tuples(stored), "anchors": AnchorSpec(**_lists_to_tuples(stored["anchors"]))})


def _without_none(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _lists_to_tuples(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _lists_to_tuples(item) for key, item in value.items()}
    return tuple(map(_lists_to_tuples, value)) if isinstance(value, list | tuple) else value
