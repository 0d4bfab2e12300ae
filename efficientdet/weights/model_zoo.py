"""Where the published weights come from: COCO detectors from effdet's release, and ImageNet backbones from timm."""

import os
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import constants, get_session, hf_hub_url, try_to_load_from_cache

from efficientdet.common.files import cache_folder
from efficientdet.model.backbone import pretrained_config
from efficientdet.model.efficientdet import EfficientDet
from efficientdet.model.timm_internals import hide_unexpected_keys_warning
from efficientdet.weights.download import DownloadError, call_with_timeout, download, has_hash

RELEASE_URL = "https://github.com/rwightman/efficientdet-pytorch/releases/download/v0.1"
MIRROR_VARIABLE = "EFFICIENTDET_WEIGHTS_URL"

# Each file name ends with the first digits of the file's SHA-256 hash.
COCO_FILES = {
    "d0": "tf_efficientdet_d0_34-f153e0cf.pth",
    "d1": "tf_efficientdet_d1_40-a30f94af.pth",
    "d2": "tf_efficientdet_d2_43-8107aa99.pth",
    "d3": "tf_efficientdet_d3_47-0b525f35.pth",
    "d4": "tf_efficientdet_d4_49-f56376d9.pth",
    "d5": "tf_efficientdet_d5_51-c79f9be6.pth",
    "d6": "tf_efficientdet_d6_52-4eda3773.pth",
    "d7": "tf_efficientdet_d7_53-6d1d7a95.pth",
    "d7x": "tf_efficientdet_d7x-f390b87c.pth",
    "lite0": "tf_efficientdet_lite0-dfacfc78.pth",
    "lite1": "tf_efficientdet_lite1-6dc7ab30.pth",
    "lite2": "tf_efficientdet_lite2-86c5d55b.pth",
    "lite3": "tf_efficientdet_lite3-506852cb.pth",
    "lite3x": "tf_efficientdet_lite3x-8404c57b.pth",
    "lite4": "tf_efficientdet_lite4-391ddabc.pth",
}


def download_coco_weights(model: str, cache_dir: Path | None, connect_timeout: float) -> Path:
    """Return the path of a verified file of COCO weights. It is downloaded unless our cache or effdet's has it.

    Args:
        model: The name of the model size.
        cache_dir: The cache folder, or None for the default.
        connect_timeout: How many seconds to wait for the server's first response.
    """
    name = COCO_FILES[model]
    hash_prefix = Path(name).stem.rpartition("-")[2]
    torch_hub_path = Path(torch.hub.get_dir()) / "checkpoints" / name
    if os.access(torch_hub_path, os.R_OK) and has_hash(torch_hub_path, hash_prefix):
        return torch_hub_path
    url = f"{(os.environ.get(MIRROR_VARIABLE) or RELEASE_URL).rstrip('/')}/{name}"
    path = cache_folder(cache_dir, "weights") / name
    try:
        download(url, path, hash_prefix, connect_timeout)
    except DownloadError as error:
        raise DownloadError(
            f"The COCO weights could not be downloaded ({error}). To supply them by hand, download {url} on another "
            f"machine, then put it in {path.parent} or give it as -w FILE."
        ) from error
    return path


def load_imagenet_weights(network: EfficientDet, connect_timeout: float) -> None:
    """Load timm's weights into the backbone of `network`. The Hub must respond within `connect_timeout` seconds."""
    name = network.spec.backbone
    config = pretrained_config(name)
    if config is None or not config.has_weights:
        raise DownloadError(f"timm has no ImageNet weights for {name}. timm.list_pretrained() lists those that it has.")
    options: dict[str, Any] = {"img_size": network.spec.image_size[::-1]} if network.backbone.fixed_size else {}
    try:
        if cached := _find_in_hub_cache(config):
            options["pretrained_cfg_overlay"] = {"file": cached}
        elif config.hf_hub_id:
            _check_hub_responds(config.hf_hub_id, connect_timeout)
        with torch.random.fork_rng(devices=[]), hide_unexpected_keys_warning():
            pretrained = timm.create_model(name, features_only=True, pretrained=True, **options)
    except Exception as error:  # Different releases of huggingface_hub raise the errors of different HTTP libraries.
        cause = error.__cause__ if isinstance(error, FileNotFoundError) else None  # The Hub's own message is vague.
        reason = str(cause or error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise DownloadError(
            f"The ImageNet weights of {name} could not be loaded ({reason}). "
            f"To supply them by hand, {_manual_steps(config)}."
        ) from error
    network.backbone.body.load_state_dict(pretrained.state_dict())


def _manual_steps(config: Any) -> str:
    if not config.hf_hub_id:
        return f"download {config.url} on another machine, then put it in {torch.hub.get_dir()}/checkpoints"
    # The name of huggingface_hub's own command depends on its version, but this function is in all of them.
    arguments = f"{config.hf_hub_id!r}, {config.hf_hub_filename or 'model.safetensors'!r}, cache_dir='hub'"
    return (
        f'run `python -c "import huggingface_hub; huggingface_hub.hf_hub_download({arguments})"` on another machine, '
        f"then copy the content of its new folder `hub` to {constants.HF_HUB_CACHE}"
    )


def _find_in_hub_cache(config: Any) -> str | None:
    """Look without a request. A normal download would first ask the Hub whether the file has changed."""
    names = [config.hf_hub_filename] if config.hf_hub_filename else ["model.safetensors", "pytorch_model.bin"]
    paths = (try_to_load_from_cache(config.hf_hub_id, name) for name in names if config.hf_hub_id)
    return next((path for path in paths if isinstance(path, str)), None)


def _check_hub_responds(repo_id: str, connect_timeout: float) -> None:
    """Send one request, for a file so small that even a mirror responds at once.

    Any status is a response. huggingface_hub follows redirects and retries by itself.
    """
    url = hf_hub_url(repo_id, "config.json")
    session: Any = get_session()  # It is from requests before huggingface_hub 1.0, and from httpx since.
    no_redirects = {"follow_redirects" if hasattr(session, "follow_redirects") else "allow_redirects": False}
    call_with_timeout(connect_timeout, lambda: session.head(url, timeout=2 * connect_timeout, **no_redirects))
