"""The published COCO weights: Google's, as converted by Ross Wightman for effdet (Apache-2.0)."""

import os
from pathlib import Path

import torch

from efficientdet.files import cache_folder
from efficientdet.weights.download import Unavailable, download, has_hash

RELEASE_URL = "https://github.com/rwightman/efficientdet-pytorch/releases/download/v0.1"
MIRROR_VARIABLE = "EFFICIENTDET_WEIGHTS_URL"

# By size. Each name ends in the start of the file's SHA-256.
FILES = (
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


def coco_weights(compound_coef: int, cache_dir: Path | None, answer_seconds: float) -> Path:
    """The verified file, from a cache or the network."""
    name = FILES[compound_coef]
    sha256_start = Path(name).stem.rpartition("-")[2]
    effdets_copy = Path(torch.hub.get_dir()) / "checkpoints" / name
    if os.access(effdets_copy, os.R_OK) and has_hash(effdets_copy, sha256_start):
        return effdets_copy
    url = f"{(os.environ.get(MIRROR_VARIABLE) or RELEASE_URL).rstrip('/')}/{name}"
    path = cache_folder(cache_dir, "weights") / name
    try:
        download(url, path, sha256_start, answer_seconds)
    except Unavailable as error:
        raise Unavailable(
            f"The COCO weights could not be downloaded ({error}). To supply them by hand, fetch {url} elsewhere, "
            f"then put it in {path.parent} or give it as -w FILE."
        ) from error
    return path
