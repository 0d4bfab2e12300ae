"""The weights that a new run starts from."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError

from efficientdet.common.console import format_list, log
from efficientdet.common.files import cache_folder
from efficientdet.config.recipes import RECIPES, Origin
from efficientdet.config.settings import Settings
from efficientdet.errors import InputError
from efficientdet.model.backbone import pretrained_config
from efficientdet.model.efficientdet import EfficientDet, init_near_identity
from efficientdet.model.spec import ModelSpec
from efficientdet.weights.checkpoint import read_weights
from efficientdet.weights.convert.class_names import COCO_CLASSES, infer_class_names
from efficientdet.weights.convert.third_party import ThirdPartyCheckpoint
from efficientdet.weights.download import STALL_SECONDS, DownloadError, call_with_timeout, download, has_hash
from efficientdet.weights.state_dict import BOX_OUTPUT, CLASS_OUTPUT, StateDict, check_state_dict

Adapt = Callable[[ModelSpec], ModelSpec]

AUTO_ANSWER_SECONDS = 6.0  # how long `auto` waits for each source's first word

_COST_OF_IMAGENET = (
    "Falling back to ImageNet weights: only the backbone is pretrained, so expect lower AP and a need for more epochs."
)
_COST_OF_NONE = (
    "Falling back to random weights: training from scratch needs many times the epochs, and on a few hundred images "
    "ends at a far lower AP. If that is what you want, say --pretrained none."
)


class InitialNetwork(NamedTuple):
    network: EfficientDet
    origin: Origin  # how much of the network is pretrained


def build_network(
    settings: Settings, classes: tuple[str, ...], category_ids: tuple[int | str, ...],
    adapt: Adapt = lambda spec: spec,
) -> InitialNetwork:  # fmt: skip
    """Follows `--load_weights`, else `--pretrained`. `adapt` fits the spec to the data before the network is built."""
    spec = ModelSpec.standard(settings.compound_coef or 0, classes, category_ids).with_overrides(settings)
    if settings.load_weights is not None:
        return _from_detector(settings.load_weights, spec, settings, adapt)

    auto = settings.pretrained == "auto"
    answer_seconds = AUTO_ANSWER_SECONDS if auto else STALL_SECONDS
    failures: list[DownloadError] = []
    if _wants_coco(spec, settings):
        try:
            path = download_coco_weights(spec.compound_coef, settings.cache_dir, answer_seconds)
        except DownloadError as failure:
            if not auto:
                raise
            failures.append(failure)
        else:
            return _from_detector(path, spec, replace(settings, obj_list=COCO_CLASSES), adapt)

    if (config := pretrained_config(spec.backbone)) is not None:
        spec = replace(spec, mean=tuple(config.mean), std=tuple(config.std)).with_overrides(settings)
    network = EfficientDet(adapt(spec))
    if RECIPES[settings.recipe].identity_init:
        init_near_identity(network)
    if settings.pretrained == "none":
        log.info("Starting from random weights.")
        return InitialNetwork(network, "none")
    try:
        load_imagenet_weights(network, answer_seconds)
    except DownloadError as failure:
        if not auto:
            raise
        _warn(_COST_OF_NONE, [*failures, failure])
        return InitialNetwork(network, "none")
    if failures:
        _warn(_COST_OF_IMAGENET, failures)
    log.info("Starting from ImageNet weights. Loaded: the backbone, %s. New: the BiFPN and the heads.", spec.backbone)
    return InitialNetwork(network, "imagenet")


def _wants_coco(spec: ModelSpec, settings: Settings) -> bool:
    own_backbone = spec.backbone == spec.size.backbone
    if settings.pretrained == "coco" and not own_backbone:
        raise InputError(
            f"The COCO weights of {spec.size.name} are for its own backbone, {spec.size.backbone}, not for "
            f"{spec.backbone!r}. Leave backbone out, or use --pretrained imagenet."
        )
    if settings.pretrained == "auto":
        return own_backbone and RECIPES[settings.recipe].coco_pretrained
    return settings.pretrained == "coco"


def _from_detector(path: Path, wanted: ModelSpec, settings: Settings, adapt: Adapt) -> InitialNetwork:
    """The file's network, with the classes of `wanted` and whatever the user has set."""
    trained = read_weights(path, settings)
    source, slots = "", trained.spec.classes
    if isinstance(trained, ThirdPartyCheckpoint):
        source = f"{trained.project}'s "
        slots = infer_class_names(trained.slots, settings.obj_list, lambda: (wanted.classes, wanted.category_ids)) or ()
    spec = replace(
        trained.spec.with_overrides(settings), backbone=trained.spec.backbone,
        classes=wanted.classes, category_ids=wanted.category_ids, score_threshold=None,
    )  # fmt: skip
    network = EfficientDet(adapt(spec))
    summary = transfer_weights(path, trained.model, slots, network)
    log.info("Starting from %s%s in %s. %s", source, spec.size.name, path, summary)
    return InitialNetwork(network, "detector")


def _warn(cost: str, failures: list[DownloadError]) -> None:
    log.warning("%s", "\n  ".join([cost, *map(str, failures)]))


RELEASE_URL = "https://github.com/rwightman/efficientdet-pytorch/releases/download/v0.1"
MIRROR_VARIABLE = "EFFICIENTDET_WEIGHTS_URL"

# By size. Each name ends in the start of the file's SHA-256.
COCO_FILES = (
    "tf_efficientdet_d0_34-f153e0cf.pth",
    "tf_efficientdet_d1_40-a30f94af.pth",
    "tf_efficientdet_d2_43-8107aa99.pth",
    "tf_efficientdet_d3_47-0b525f35.pth",
    "tf_efficientdet_d4_49-f56376d9.pth",
    "tf_efficientdet_d5_51-c79f9be6.pth",
    "tf_efficientdet_d6_52-4eda3773.pth",
    "tf_efficientdet_d7_53-6d1d7a95.pth",
    "tf_efficientdet_d7x-f390b87c.pth",
)


def download_coco_weights(compound_coef: int, cache_dir: Path | None, answer_seconds: float) -> Path:
    """The verified file, from a cache or the network."""
    name = COCO_FILES[compound_coef]
    sha256_start = Path(name).stem.rpartition("-")[2]
    effdets_copy = Path(torch.hub.get_dir()) / "checkpoints" / name
    if os.access(effdets_copy, os.R_OK) and has_hash(effdets_copy, sha256_start):
        return effdets_copy
    url = f"{(os.environ.get(MIRROR_VARIABLE) or RELEASE_URL).rstrip('/')}/{name}"
    path = cache_folder(cache_dir, "weights") / name
    try:
        download(url, path, sha256_start, answer_seconds)
    except DownloadError as error:
        raise DownloadError(
            f"The COCO weights could not be downloaded ({error}). To supply them by hand, fetch {url} elsewhere, "
            f"then put it in {path.parent} or give it as -w FILE."
        ) from error
    return path


def load_imagenet_weights(network: EfficientDet, answer_seconds: float) -> None:
    name = network.spec.backbone
    config = pretrained_config(name)
    if config is None or not config.has_weights:
        raise DownloadError(f"timm has no ImageNet weights for {name}. timm.list_pretrained() names those that it has.")
    options: dict[str, Any] = {"img_size": network.spec.image_size[::-1]} if network.backbone.fixed_size else {}
    try:
        if cached := _cached_file(config):
            options["pretrained_cfg_overlay"] = {"file": cached}
        elif config.hf_hub_id:
            _ask_the_hub(config.hf_hub_id, answer_seconds)
        with torch.random.fork_rng(devices=[]), _quiet_about_the_classifier():
            trained = timm.create_model(name, features_only=True, pretrained=True, **options)
    except Exception as error:  # each release of the hub's client raises those of another HTTP library
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        by_hand = (
            f"run `hf download {config.hf_hub_id}` elsewhere, then copy that model's folder to {constants.HF_HUB_CACHE}"
            if config.hf_hub_id
            else f"fetch {config.url} elsewhere, then put it in {torch.hub.get_dir()}/checkpoints"
        )
        raise DownloadError(
            f"The ImageNet weights of {name} could not be loaded ({reason}). To supply them by hand, {by_hand}."
        ) from error
    network.backbone.body.load_state_dict(trained.state_dict())


def _cached_file(config: Any) -> str | None:
    """The hub's client would first ask whether the file has changed."""
    names = [config.hf_hub_filename] if config.hf_hub_filename else ["model.safetensors", "pytorch_model.bin"]
    found = (try_to_load_from_cache(config.hf_hub_id, name) for name in names if config.hf_hub_id)
    return next((path for path in found if isinstance(path, str)), None)


def _ask_the_hub(repository: str, answer_seconds: float) -> None:
    """One request without retries, for a file so small that even a mirror answers at once."""
    url = hf_hub_url(repository, "config.json")
    with contextlib.suppress(EntryNotFoundError):  # an answer all the same
        call_with_timeout(answer_seconds, lambda: get_hf_file_metadata(url, timeout=2 * answer_seconds))


@contextlib.contextmanager
def _quiet_about_the_classifier() -> Iterator[None]:
    """timm warns that the file holds more than a backbone needs, as it always does."""

    def matters(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("Unexpected keys")

    logger = logging.getLogger("timm.models._builder")
    logger.addFilter(matters)
    try:
        yield
    finally:
        logger.removeFilter(matters)


def transfer_weights(path: Path, weights: StateDict, slots: Sequence[str], network: EfficientDet) -> str:
    """`slots` names the classes of `weights`. Returns what was loaded and what is new, in words.

    Anchors of other shapes keep the output layers: boxes are predicted relative to their anchors.
    """
    spec, fresh = network.spec, network.state_dict()
    per_cell, trained_per_cell = spec.anchors.per_cell, len(weights[f"{BOX_OUTPUT}.bias"]) // 4
    kept = _matching_slots(spec.classes, slots) if per_cell == trained_per_cell else {}
    merged = dict(weights)
    for tensor in ("weight", "bias"):
        if per_cell != trained_per_cell:
            merged[f"{BOX_OUTPUT}.{tensor}"] = fresh[f"{BOX_OUTPUT}.{tensor}"]
        name = f"{CLASS_OUTPUT}.{tensor}"
        rows = fresh[name].unflatten(0, (per_cell, -1)).clone()
        if kept:
            rows[:, list(kept)] = weights[name].unflatten(0, (per_cell, -1))[:, list(kept.values())].to(rows)
        merged[name] = rows.flatten(0, 1)
    check_state_dict(path, merged, fresh, "the network of these settings", "Keep the file's own image_size.")
    network.load_state_dict(merged)

    if per_cell != trained_per_cell:
        return (
            "Loaded: the backbone, the BiFPN and the heads' inner layers. "
            f"New: both output layers, for {per_cell} anchors a cell where the file has {trained_per_cell}."
        )
    known = [name for label, name in enumerate(spec.classes) if label in kept]
    new = [name for label, name in enumerate(spec.classes) if label not in kept and name]
    if not new:
        return "Loaded: the whole network. New: nothing."
    loaded = f"the class head, with its outputs for {format_list(known)}" if known else "the class head's inner layers"
    return f"Loaded: the backbone, the BiFPN, the box head and {loaded}. New: the outputs for {format_list(new)}."


def _matching_slots(classes: Sequence[str], slots: Sequence[str]) -> dict[int, int]:
    """The trained slot of each label that has one: of the same name, else of that name in another letter case."""
    named = [(name, slot) for slot, name in enumerate(slots) if name]
    exact, any_case = dict(named), {name.casefold(): slot for name, slot in named}
    found = {label: exact.get(name, any_case.get(name.casefold())) for label, name in enumerate(classes)}
    return {label: slot for label, slot in found.items() if slot is not None}
