"""Finding classes that are mirror images of each other, such as "b" and "d". A flip would give them the wrong label.

A model that was trained with flips only confuses such classes, as it does any that look alike. So the test is on the
training boxes themselves: by their edges, two classes can be told apart, and each looks like the other when flipped.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from efficientdet.common.files import cache_folder
from efficientdet.data.images.levels import Levels
from efficientdet.data.index.array_store import StoreContents, digest, load_or_create
from efficientdet.data.index.dataset_index import Split

FLIP_DIRECTIONS = {"flip": "horizontal", "vertical_flip": "vertical"}  # of each setting
MIN_CROPS = 12  # of a class. With fewer, chance would pass the test.
_MAX_CROPS = 40
_MAX_TOTAL_CROPS = 3000  # Every crop is compared with every other.
_MAX_CANDIDATES = 1000
_MAX_IMAGES = 300
_MAX_PIXELS = 150e6  # that are decoded. It keeps the check within a few seconds.
_DRAFT_COST = 1 / 8  # of its pixels, for a JPEG that is decoded at the smallest scale
_MIN_BOX_SIDE = 6  # in original pixels
_CROP_SIDE = 24
_NUM_CELLS = 5  # along each side of a crop
_NUM_NEIGHBORS = 4
_MIN_AGREEMENT = 0.7
_MIN_SIGMAS = 3  # by which the agreement must exceed that of guessing
_MIRRORED_WORDS = {"left": "right", "right": "left"}


def cached_mirrored_pairs(split: Split, levels: Levels | None, cache_dir: Path | None) -> dict[str, list[list[int]]]:
    """Return the `mirrored_pairs` of `split` at these `levels` for each direction. They are kept in `cache_dir`."""

    def measure() -> StoreContents:
        crops, labels = sample_crops(split, levels)
        return {}, {"horizontal": mirrored_pairs(crops, labels, 2), "vertical": mirrored_pairs(crops, labels, 1)}

    key = digest(Path(__file__).read_bytes(), split.path(0), split.fingerprint(), levels)
    return load_or_create(cache_folder(cache_dir, "fingerprints"), key, measure).metadata


def left_right_classes(classes: Sequence[str]) -> list[str]:
    """Return the `classes` whose names differ only by left and right. Edges may not show that, as with hands."""
    words_of = {
        name: tuple(word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_]", name))
        for name in classes
    }
    mirrored = {name: tuple(_MIRRORED_WORDS.get(word, word) for word in words) for name, words in words_of.items()}
    known = set(words_of.values())
    return [name for name in classes if mirrored[name] != words_of[name] and mirrored[name] in known]


def sample_crops(split: Split, levels: Levels | None) -> tuple[np.ndarray, np.ndarray]:
    """Return (N, S, S, 3) uint8 crops of some boxes of each class of `split` at these `levels`, and their labels."""
    crops = []
    labels = []
    pixels = 0.0
    for image_index, box_idx in _choose_boxes(split):
        size = split.sizes[image_index]
        boxes = split.boxes[box_idx]
        width, height = np.ceil(size * min(_CROP_SIDE / (boxes[:, 2:] - boxes[:, :2]).min(), 1)).astype(int).tolist()
        image = split.read(image_index, levels, (width, height))
        for left, top, right, bottom in (boxes * np.tile(image.shape[1::-1] / size, 2)).round().astype(int):
            crop = Image.fromarray(image[top:bottom, left:right])
            crops.append(np.asarray(crop.resize((_CROP_SIDE, _CROP_SIDE), Image.Resampling.BILINEAR)))
        labels += split.labels[box_idx].tolist()
        pixels += max(image.size / 3, _DRAFT_COST * size.prod(dtype=float))
        if pixels > _MAX_PIXELS or len(labels) >= _MAX_TOTAL_CROPS:
            break
    return np.array(crops, np.uint8).reshape(-1, _CROP_SIDE, _CROP_SIDE, 3), np.array(labels, int)


def mirrored_pairs(crops: np.ndarray, labels: np.ndarray, axis: int) -> list[tuple[int, int]]:
    """Return the pairs of `labels` that swap when the (N, S, S, 3) `crops` are flipped along `axis`."""
    classes = np.flatnonzero(np.bincount(labels) >= MIN_CROPS).tolist()
    if len(classes) < 2:
        return []
    features = np.stack([_edge_features(crops), _edge_features(np.flip(crops, axis))])
    features -= features.mean((0, 1))
    features /= np.linalg.norm(features, axis=2, keepdims=True).clip(1e-6)
    similarity = features @ features[0].T  # (2, N, N): of each crop, as it is and flipped, to each crop as it is
    similarity[:, range(len(crops)), range(len(crops))] = -1
    # (2, N, classes): the similarity to the nearest crops of each class
    plain, flipped = np.stack(
        [np.sort(similarity[..., labels == label])[..., -_NUM_NEIGHBORS:].mean(2) for label in classes], 2
    )

    def turns_into(source: int, target: int) -> bool:
        rows = labels == classes[source]
        own, other = plain[rows][:, [source, target]].T
        flipped_own, flipped_other = flipped[rows][:, [source, target]].T
        needed = max(_MIN_AGREEMENT, 0.5 + _MIN_SIGMAS * 0.5 / np.sqrt(rows.sum()))
        # Two unrelated classes can lean in opposite directions too, but a flip does not make them alike.
        is_alike = flipped_other.mean() > (own.mean() + other.mean()) / 2
        return bool(min((own > other).mean(), (flipped_other > flipped_own).mean()) >= needed and is_alike)

    nearest = [int(flipped[labels == label].mean(0).argmax()) for label in classes]
    return [
        (classes[first], classes[second])
        for first, second in enumerate(nearest)
        if first < second and nearest[second] == first and turns_into(first, second) and turns_into(second, first)
    ]


def _choose_boxes(split: Split) -> Iterator[tuple[int, np.ndarray]]:
    """Yield images in a random order, each with the indices of its boxes whose classes need more crops."""
    usable = ~split.crowd & ((split.boxes[:, 2:] - split.boxes[:, :2]).min(1) >= _MIN_BOX_SIDE)
    counts = np.bincount(split.labels[usable], minlength=len(split.category_ids))
    needed = np.where(counts >= MIN_CROPS, counts.clip(max=_MAX_CROPS), 0)
    if np.count_nonzero(needed) < 2:
        return
    images = split.box_image_indices()
    rng = np.random.default_rng(0)
    shuffled = rng.permutation(np.flatnonzero(usable))
    # Any boxes of a class will do, and the search below must be quick in millions of them.
    remaining = shuffled[rng.random(len(shuffled)) < _MAX_CANDIDATES / counts[split.labels[shuffled]]]
    for _ in range(_MAX_IMAGES):
        if not len(remaining := remaining[needed[split.labels[remaining]] > 0]):
            return
        image_index = int(images[remaining[0]])
        is_here = images[remaining] == image_index
        chosen = []
        for box in remaining[is_here]:
            if needed[split.labels[box]]:
                needed[split.labels[box]] -= 1
                chosen.append(box)
        remaining = remaining[~is_here]
        yield image_index, np.array(chosen)


def _edge_features(crops: np.ndarray) -> np.ndarray:
    """(N, F) histograms of gradient orientation in a grid of cells, as Fourier coefficients. They ignore color."""
    dy, dx = np.gradient(crops.astype(np.float32), axis=(1, 2))
    gradient = dx + 1j * dy
    strength = np.abs(gradient)
    doubled = (gradient / strength.clip(1e-6)) ** 2  # Doubling the angle makes a dark edge equal to a light one.
    second, fourth = (strength * doubled).sum(3), (strength * doubled**2).sum(3)
    maps = np.stack([strength.sum(3), second.real, second.imag, fourth.real, fourth.imag], 1)
    distances = (np.arange(_CROP_SIDE) + 0.5) * _NUM_CELLS / _CROP_SIDE - np.arange(_NUM_CELLS)[:, None] - 0.5
    pooling = (1 - np.abs(distances)).clip(0).astype(np.float32)
    features = (pooling @ maps @ pooling.T).reshape(len(crops), -1)
    return features / np.linalg.norm(features, axis=1, keepdims=True).clip(1e-6)
