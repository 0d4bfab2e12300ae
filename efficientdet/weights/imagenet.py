"""A backbone's ImageNet weights, which timm fetches. Left alone, it retries for minutes without a network."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import timm
import torch
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError

from efficientdet.model.backbone import pretrained_config
from efficientdet.model.network import EfficientDet
from efficientdet.weights.download import Unavailable, answer_within


def load_imagenet_weights(network: EfficientDet, answer_seconds: float) -> None:
    name = network.spec.backbone
    config = pretrained_config(name)
    if config is None or not config.has_weights:
        raise Unavailable(f"timm has no ImageNet weights for {name}. timm.list_pretrained() names those that it has.")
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
        raise Unavailable(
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
        answer_within(answer_seconds, lambda: get_hf_file_metadata(url, timeout=2 * answer_seconds))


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
