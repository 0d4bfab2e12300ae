"""All that a checkpoint must know, beside its weights, to rebuild a detector. Nothing here imports torch."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from efficientdet.config.settings import IMAGENET_MEAN, IMAGENET_STD, Settings
from efficientdet.model.sizes import SIZES, ModelSize

_SETTINGS_KEYS = ("backbone", "image_size", "mean", "std", "max_detections", "nms_threshold")


@dataclass(frozen=True)
class AnchorSpec:
    """An anchor's side is `scale` x its level's stride x one of `scales` x one (width, height) of `ratios`."""

    scale: float = 4.0
    scales: tuple[float, ...] = (1.0, 2 ** (1 / 3), 2 ** (2 / 3))
    ratios: tuple[tuple[float, float], ...] = ((1.0, 1.0), (1.4, 0.7), (0.7, 1.4))

    @property
    def per_cell(self) -> int:
        return len(self.scales) * len(self.ratios)

    def shapes(self) -> list[tuple[float, float]]:
        """Width and height in strides, in the order of the heads' channels."""
        return [(self.scale * s * w, self.scale * s * h) for s in self.scales for w, h in self.ratios]


@dataclass(frozen=True)
class ModelSpec:
    compound_coef: int
    backbone: str
    image_size: tuple[int, int]  # width, height
    classes: tuple[str, ...]  # "" marks a slot that is never reported, as in COCO's 90
    category_ids: tuple[int | str, ...]
    anchors: AnchorSpec
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    zero_pool_padding: bool = False  # YAED's max-pools pad with 0, everyone else's with -inf
    white_level: int | None = None  # the 16-bit value that becomes 255
    max_detections: int = 100
    nms_threshold: float = 0.5
    box_voting: bool = False  # a detection's box is the mean of those that agree with it
    score_threshold: float | None = None  # the best in validation

    @property
    def size(self) -> ModelSize:
        return SIZES[self.compound_coef]

    @classmethod
    def standard(
        cls, compound_coef: int, classes: Sequence[str], category_ids: Sequence[int | str] | None = None
    ) -> "ModelSpec":
        """A size as published. Category ids count from 1 unless they are given."""
        size = SIZES[compound_coef]
        ids = range(1, len(classes) + 1) if category_ids is None else category_ids
        side = size.image_side
        return cls(
            compound_coef, size.backbone, (side, side), tuple(classes), tuple(ids), AnchorSpec(size.anchor_scale)
        )

    def with_overrides(self, settings: Settings) -> "ModelSpec":
        """With whatever the user has set, other than the size and the classes."""
        anchors = {"scale": settings.anchor_scale, "scales": settings.anchors_scales, "ratios": settings.anchors_ratios}
        own = _given({key: getattr(settings, key) for key in _SETTINGS_KEYS})
        return replace(self, anchors=replace(self.anchors, **_given(anchors)), **own)

    def to_settings(self) -> dict[str, Any]:
        """Return the values of the settings that describe this model."""
        return {
            **{key: getattr(self, key) for key in ("compound_coef", *_SETTINGS_KEYS)},
            "anchor_scale": self.anchors.scale,
            "anchors_scales": self.anchors.scales,
            "anchors_ratios": self.anchors.ratios,
        }

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "ModelSpec":
        """Reads `to_dict`, also after a trip through JSON."""
        return cls(**{**_tuples(stored), "anchors": AnchorSpec(**_tuples(stored["anchors"]))})


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _tuples(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _tuples(item) for key, item in value.items()}
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) else value
