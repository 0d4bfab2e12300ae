"""The weights that a new run starts from."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from efficientdet.config.settings import Settings
from efficientdet.model.backbone import pretrained_config
from efficientdet.model.network import EfficientDet
from efficientdet.model.spec import ModelSpec

Origin = Literal["detector", "imagenet", "none"]


@dataclass(frozen=True, eq=False)
class StartingPoint:
    network: EfficientDet
    origin: Origin  # how much of the network is pretrained


def starting_point(
    settings: Settings, classes: tuple[str, ...], category_ids: tuple[int | str, ...],
    adapt: Callable[[ModelSpec], ModelSpec] = lambda spec: spec,
) -> StartingPoint:  # fmt: skip
    """Follows `--load_weights`, else `--pretrained`. `adapt` fits the spec to the data before the network is built."""
    spec = ModelSpec.standard(settings.compound_coef or 0, classes, category_ids).overridden_by(settings)
    if (config := pretrained_config(spec.backbone)) is not None:
        spec = replace(spec, mean=tuple(config.mean), std=tuple(config.std)).overridden_by(settings)
    pretrained = settings.pretrained != "none"
    return StartingPoint(EfficientDet(adapt(spec), pretrained), "imagenet" if pretrained else "none")
