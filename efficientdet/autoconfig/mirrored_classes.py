"""Finding the classes that a flip falsifies, from the edges in the training boxes.

The edges of a box have a symmetric part, which a flip keeps, and an antisymmetric part, which it negates. If two
classes differ almost only in the antisymmetric part, a flip turns each into the other, as with "b" and "d". They need
not be exact mirror images: the signs for no left turn and no right turn have the same slash.
"""

import re
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from efficientdet.autoconfig.box_crops import CROP_SIDE, MIN_CROPS, BoxCrops, sample_crops
from efficientdet.common.files import cache_folder
from efficientdet.data.images.levels import Levels
from efficientdet.data.index.array_store import StoreContents, digest, load_or_create
from efficientdet.data.index.dataset_index import Split

FLIP_DIRECTIONS = {"flip": "horizontal", "vertical_flip": "vertical"}  # of each setting
_AXES = {"horizontal": 2, "vertical": 1}
_NUM_CELLS = 8  # along each side of a crop
# Of the squared distance between two classes, the antisymmetric part has at least this share:
_MIRRORED_SHARE = 0.75  # if they are mirror images
_ONE_WAY_SHARE = 0.2  # if the way that they face matters, as with text
_MIN_ACCURACY = 0.75  # with which the antisymmetric part alone tells the boxes of the two classes apart
_MIN_SIGMAS = 3  # by which that accuracy must exceed guessing
_MIN_CONSISTENCY = 0.06  # of a class that faces one way. Objects that face any way have about 0, and text 0.1 to 0.6.
_MIN_TEXT_CONSISTENCY = 0.2  # Without a mirror image as evidence, the boxes of a few scenes can reach half of this.
_MIRRORED_WORDS = {"left": "right", "right": "left"}


class FlipEffects(NamedTuple):
    """What a flip in one direction does to the classes."""

    swapped: list[list[int]]  # the pairs of labels that turn into each other
    one_way: list[int]  # the labels that are told from another class by the way that they face
    num_measured: int  # the number of classes that have enough boxes to tell


def cached_flip_effects(split: Split, levels: Levels | None, cache_dir: Path | None) -> dict[str, FlipEffects]:
    """Return the `flip_effects` in `split` at these `levels` for each direction. They are kept in `cache_dir`."""

    def measure() -> StoreContents:
        crops = sample_crops(split, levels)
        return {}, {direction: flip_effects(crops, axis) for direction, axis in _AXES.items()}

    code = [file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))]
    some_files = [split.path(index) for index in range(0, len(split), len(split) // 20 + 1)]
    versions = [(file, file.stat().st_mtime_ns) for file in some_files if file.exists()]
    key = digest(code, versions, split.fingerprint(), levels)
    stored = load_or_create(cache_folder(cache_dir, "fingerprints"), key, measure).metadata
    return {direction: FlipEffects(*values) for direction, values in stored.items()}


def flip_effects(crops: BoxCrops, axis: int) -> FlipEffects:
    """Return what flipping the `crops` along `axis` of their pixels does to their classes."""
    is_enough = np.bincount(crops.labels)[crops.labels] >= MIN_CROPS
    classes, labels, counts = np.unique(crops.labels[is_enough], return_inverse=True, return_counts=True)
    if len(classes) < 2:
        return FlipEffects([], [], 0)
    pixels, images = crops.pixels[is_enough], crops.images[is_enough]
    plain, flipped = _edge_features(pixels), _edge_features(np.flip(pixels, axis))
    antisymmetric = plain - flipped
    distances = _class_distances(antisymmetric, labels)
    shares = distances / (distances + _class_distances(plain + flipped, labels)).clip(1e-9)
    needed = np.maximum(_MIN_ACCURACY, 0.5 + _MIN_SIGMAS * 0.5 / np.sqrt(counts[:, None] + counts))
    # [a, b]: the boxes of class a face one way, and that tells them from class b.
    is_told_apart = _pairwise_accuracies(antisymmetric, labels, images) >= needed
    consistencies = _consistencies(antisymmetric, labels, images)
    is_told_apart[consistencies < _MIN_CONSISTENCY] = False
    shares[~(is_told_apart & is_told_apart.T)] = 0
    swapped = [
        classes[[first, second]].tolist()
        for first, second in combinations(range(len(classes)), 2)
        if shares[first, second] >= _MIRRORED_SHARE
    ]
    is_one_way = (shares.max(1) >= _ONE_WAY_SHARE) & (consistencies >= _MIN_TEXT_CONSISTENCY)
    return FlipEffects(swapped, classes[is_one_way].tolist(), len(classes))


def left_right_classes(classes: Sequence[str]) -> list[str]:
    """Return the `classes` whose names differ only by left and right. Edges may not show that, as with hands."""
    words_of = {
        name: tuple(word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_]", name))
        for name in classes
    }
    mirrored = {name: tuple(_MIRRORED_WORDS.get(word, word) for word in words) for name, words in words_of.items()}
    known = set(words_of.values())
    return [name for name in classes if mirrored[name] != words_of[name] and mirrored[name] in known]


def _class_means(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.array([features[labels == label].mean(0) for label in range(labels.max() + 1)])


def _squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first**2).sum(1)[:, None] + (second**2).sum(1) - 2 * first @ second.T


def _class_distances(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The (C, C) squared distances between the classes' mean `features`, without the part that is sampling noise."""
    means = _class_means(features, labels)
    noise = _class_means((features - means[labels]) ** 2, labels).sum(1) / (np.bincount(labels) - 1)
    return (_squared_distances(means, means) - noise[:, None] - noise).clip(0)


def _pairwise_accuracies(features: np.ndarray, labels: np.ndarray, images: np.ndarray) -> np.ndarray:
    """(C, C): the fraction of the row class's `features` that are nearer to its mean than to the column class's.

    The objects of one image are often alike, so the own mean comes from other images.
    """
    own_distances = np.full(len(labels), np.inf)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        is_elsewhere = images[rows, None] != images[rows]
        if is_elsewhere.any():
            own_means = is_elsewhere @ features[rows] / is_elsewhere.sum(1, keepdims=True)
            own_distances[rows] = ((features[rows] - own_means) ** 2).sum(1)
    return _class_means(own_distances[:, None] < _squared_distances(features, _class_means(features, labels)), labels)


def _consistencies(features: np.ndarray, labels: np.ndarray, images: np.ndarray) -> np.ndarray:
    """(C,): the mean cosine similarity of the `features` of two boxes of a class, in different images."""
    directions = features / np.linalg.norm(features, axis=1, keepdims=True).clip(1e-6)
    consistencies = np.zeros(labels.max() + 1)
    for label in range(len(consistencies)):
        rows = np.flatnonzero(labels == label)
        similarities = (directions[rows] @ directions[rows].T)[images[rows, None] != images[rows]]
        consistencies[label] = similarities.sum() / max(len(similarities), 1)
    return consistencies


def _edge_features(pixels: np.ndarray) -> np.ndarray:
    """(N, F) histograms of gradient orientation in a grid of cells, as Fourier coefficients. They ignore color."""
    distances = (np.arange(CROP_SIDE) + 0.5) * _NUM_CELLS / CROP_SIDE - np.arange(_NUM_CELLS)[:, None] - 0.5
    pooling = (1 - np.abs(distances)).clip(0).astype(np.float32)
    features = np.empty((len(pixels), 5 * _NUM_CELLS**2))
    for row, crop in zip(features, pixels, strict=True):
        dy, dx = np.gradient(crop.astype(np.float32), axis=(0, 1))
        strength = np.hypot(dx, dy)
        doubled = ((dx + 1j * dy) / strength.clip(1e-6)) ** 2  # Doubling the angle makes a dark edge like a light one.
        second, fourth = (strength * doubled).sum(2), (strength * doubled**2).sum(2)
        maps = np.stack([strength.sum(2), second.real, second.imag, fourth.real, fourth.imag])
        row[:] = (pooling @ maps @ pooling.T).ravel()
    return features / np.linalg.norm(features, axis=1, keepdims=True).clip(1e-6)
