"""The weights that a new run starts from."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from efficientdet.config.settings import Settings
from efficientdet.console import log
from efficientdet.errors import InputError
from efficientdet.model.backbone import pretrained_config
from efficientdet.model.initialisation import start_near_identity
from efficientdet.model.network import EfficientDet
from efficientdet.model.spec import ModelSpec
from efficientdet.weights.checkpoint import read_weights
from efficientdet.weights.coco import coco_weights
from efficientdet.weights.download import STALL_SECONDS, Unavailable
from efficientdet.weights.foreign import Foreign
from efficientdet.weights.imagenet import load_imagenet_weights
from efficientdet.weights.slots import COCO_SLOTS, slot_names
from efficientdet.weights.transfer import transfer

Origin = Literal["detector", "imagenet", "none"]
Adapt = Callable[[ModelSpec], ModelSpec]

AUTO_ANSWER_SECONDS = 6.0  # how long `auto` waits for each source's first word

_COST_OF_IMAGENET = (
    "Falling back to ImageNet weights: only the backbone is pretrained, so expect lower AP and a need for more epochs."
)
_COST_OF_NONE = (
    "Falling back to random weights: training from scratch needs many times the epochs, and on a few hundred images "
    "ends at a far lower AP. If that is what you want, say --pretrained none."
)


@dataclass(frozen=True, eq=False)
class StartingPoint:
    network: EfficientDet
    origin: Origin  # how much of the network is pretrained


def starting_point(
    settings: Settings, classes: tuple[str, ...], category_ids: tuple[int | str, ...],
    adapt: Adapt = lambda spec: spec,
) -> StartingPoint:  # fmt: skip
    """Follows `--load_weights`, else `--pretrained`. `adapt` fits the spec to the data before the network is built."""
    spec = ModelSpec.standard(settings.compound_coef or 0, classes, category_ids).overridden_by(settings)
    if settings.load_weights is not None:
        return _from_detector(settings.load_weights, spec, settings, adapt)

    auto = settings.pretrained == "auto"
    answer_seconds = AUTO_ANSWER_SECONDS if auto else STALL_SECONDS
    failures: list[Unavailable] = []
    if _wants_coco(spec, settings):
        try:
            path = coco_weights(spec.compound_coef, settings.cache_dir, answer_seconds)
        except Unavailable as failure:
            if not auto:
                raise
            failures.append(failure)
        else:
            return _from_detector(path, spec, replace(settings, obj_list=COCO_SLOTS), adapt)

    if (config := pretrained_config(spec.backbone)) is not None:
        spec = replace(spec, mean=tuple(config.mean), std=tuple(config.std)).overridden_by(settings)
    network = EfficientDet(adapt(spec))
    if settings.recipe == "default":
        start_near_identity(network)
    if settings.pretrained == "none":
        log.info("Starting from random weights.")
        return StartingPoint(network, "none")
    try:
        load_imagenet_weights(network, answer_seconds)
    except Unavailable as failure:
        if not auto:
            raise
        _warn(_COST_OF_NONE, [*failures, failure])
        return StartingPoint(network, "none")
    if failures:
        _warn(_COST_OF_IMAGENET, failures)
    log.info("Starting from ImageNet weights. Loaded: the backbone, %s. New: the BiFPN and the heads.", spec.backbone)
    return StartingPoint(network, "imagenet")


def _wants_coco(spec: ModelSpec, settings: Settings) -> bool:
    own_backbone = spec.backbone == spec.size.backbone
    if settings.pretrained == "coco" and not own_backbone:
        raise InputError(
            f"The COCO weights of {spec.size.name} are for its own backbone, {spec.size.backbone}, not for "
            f"{spec.backbone!r}. Leave backbone out, or use --pretrained imagenet."
        )
    if settings.pretrained == "auto":
        return own_backbone and settings.recipe != "paper"  # the paper starts from ImageNet
    return settings.pretrained == "coco"


def _from_detector(path: Path, wanted: ModelSpec, settings: Settings, adapt: Adapt) -> StartingPoint:
    """The file's network, with the classes of `wanted` and whatever the user has set."""
    trained = read_weights(path, settings)
    source, slots = "", trained.spec.classes
    if isinstance(trained, Foreign):
        source = f"{trained.project}'s "
        slots = slot_names(trained.slots, settings.obj_list, lambda: (wanted.classes, wanted.category_ids)) or ()
    spec = replace(
        trained.spec.overridden_by(settings), backbone=trained.spec.backbone,
        classes=wanted.classes, category_ids=wanted.category_ids, score_threshold=None,
    )  # fmt: skip
    network = EfficientDet(adapt(spec))
    summary = transfer(path, trained.model, slots, network)
    log.info("Starting from %s%s in %s. %s", source, spec.size.name, path, summary)
    return StartingPoint(network, "detector")


def _warn(cost: str, failures: list[Unavailable]) -> None:
    log.warning("%s", "\n  ".join([cost, *map(str, failures)]))
