"""Finding the validation images that training has seen: exact copies, near-copies, and copies by their names."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from efficientdet.data.index.array_store import StoreContents, digest, load_or_create
from efficientdet.data.index.cache import code_fingerprint
from efficientdet.data.index.dataset_index import Split
from efficientdet.data.index.history import SplitHistory
from efficientdet.data.index.image_names import find_originals
from efficientdet.data.index.similarity import NEAR_COPY, describe, find_nearest

SAME_SPLIT_SHARE = 0.9  # If this share of one split is in another, the two are the same on purpose.
_MANY = 0.1  # of the scored images
_MAX_SAMPLE = 500  # of them are compared with all training images, to estimate that share
_SAME_PIXELS = 0.98  # This similarity is a copy even among the images of a fixed camera.
_CONSEQUENCE = "so expect less on new images."


def find_exact_copies(split: Split, others: Sequence[Split], cache: Path) -> dict[int, str]:
    """Return the indices of the images of `split` whose pixels equal those of an image in `others`, each with its name.

    Images with equal thumbnails but other bytes are decoded, so that result is kept in the index `cache`.
    """
    images = [(each, index) for each in others for index in range(len(each))]
    if not images:
        return {}
    own_hashes, other_hashes = _file_hashes([split]), _file_hashes(others)
    position_of_file = {file_hash: position for position, file_hash in enumerate(other_hashes.tolist())}
    positions = np.array([position_of_file.get(file_hash, -1) for file_hash in own_hashes.tolist()])
    other_looks = [_look(*image) for image in images]
    own_looks = {index: _look(split, index) for index in np.flatnonzero(positions < 0).tolist()}
    shared = set(other_looks).intersection(own_looks.values())

    def compare_pixels() -> StoreContents:
        position_of_pixels = {
            _hash_pixels(*images[position]): position for position, look in enumerate(other_looks) if look in shared
        }
        for index, look in own_looks.items():
            if look in shared:
                positions[index] = position_of_pixels.get(_hash_pixels(split, index), -1)
        return {"positions": positions}, None

    if shared:
        key = digest(code_fingerprint(), own_hashes, other_hashes)
        positions = load_or_create(cache, key, compare_pixels).arrays["positions"]
    return {index: Split.file_name(*images[positions[index]]) for index in np.flatnonzero(positions >= 0).tolist()}


def find_near_copies(scored: Split, train: Split) -> np.ndarray:
    """Return, for each image of `scored`, the index of a near-copy in `train`, or -1.

    That is the same or a neighboring frame, a mirrored, turned or otherwise augmented copy, or a slice of one image.
    """
    assert scored.thumbnails is not None
    assert train.thumbnails is not None
    queries, candidates = describe(scored.thumbnails), describe(train.thumbnails)
    nearest, similarity = find_nearest(queries, candidates)
    # All images of a fixed camera are similar. A near-copy must be much closer than the others are.
    typical = np.einsum("nij,ij->n", queries, candidates.mean(0))
    is_near = similarity >= np.clip((1 + typical) / 2, NEAR_COPY, _SAME_PIXELS)
    return np.where(is_near, nearest, find_copies_by_name(scored, train))


def find_copies_by_name(scored: Split, train: Split) -> np.ndarray:
    """Return, for each image of `scored`, the index of one in `train` that is named after the same original, or -1."""
    originals = find_originals([split.file_name(index) for split in (train, scored) for index in range(len(split))])
    index_of = {original: index for index, original in enumerate(originals[: len(train)])}
    return np.array([index_of.get(original, -1) for original in originals[len(train) :]], np.int64)


def describe_leak(scored: Split, train: Split | None, history: SplitHistory | None = None) -> str:
    """Return why a score on `scored` is too high for new images, as a sentence for the line that prints it, or "".

    Args:
        scored: The split that is scored.
        train: The training split, if it is known.
        history: That of the model. It also knows the images of earlier rounds.
    """
    if scored.file_hashes is None:
        return ""
    seen = np.zeros(len(scored), bool) if history is None else history.find_images(scored)[0]
    if train is not None and train.file_hashes is not None:
        seen |= np.isin(scored.file_hashes, train.file_hashes)
    if seen.mean() >= SAME_SPLIT_SHARE:
        return f"It is measured on the training images, {_CONSEQUENCE}"
    if seen.mean() >= _MANY:
        return f"{seen.mean():.0%} of the scored images were trained on, {_CONSEQUENCE}"
    if train is None or train.file_hashes is None:
        return ""
    sample = np.isin(np.arange(len(scored)), np.argsort(scored.file_hashes)[:_MAX_SAMPLE])
    is_near = seen[sample] | (find_near_copies(scored.subset(sample), train) >= 0)
    if is_near.mean() < _MANY or is_near.sum() < 2:
        return ""
    return f"{is_near.mean():.0%} of the scored images have near-copies in training, {_CONSEQUENCE}"


def _file_hashes(splits: Sequence[Split]) -> np.ndarray:
    return np.concatenate([np.asarray(each.file_hashes) for each in splits])


def _look(split: Split, index: int) -> int:
    assert split.thumbnails is not None
    return hash(split.thumbnails[index].tobytes() + split.sizes[index].tobytes())


def _hash_pixels(split: Split, index: int) -> bytes:
    return hashlib.sha256(split.read(index, None).tobytes()).digest()
