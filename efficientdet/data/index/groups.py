"""Grouping the images that show the same thing, so that a hold-out does not validate on what it has trained on."""

import posixpath
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from efficientdet.data.index.dataset_index import Split
from efficientdet.data.index.frame_order import chain_images, rank_neighbors
from efficientdet.data.index.image_names import find_originals, find_sequences, is_named_as_video
from efficientdet.data.index.similarity import describe, find_links

# In a video, a frame resembles the next one more than it resembles the frames at these distances, on either side.
_DISTANCES = (4, 6, 9, 14, 21, 32, 48, 72)
_WINDOW = 25  # images on each side, among which it is counted how often that holds
_VIDEO_RATE = 0.65  # For unrelated photos, it holds about one time in ten.
_SERIES_RATE = 0.4  # as in a video with seconds between its frames, or photos that were taken in a row
_SERIES_LENGTH = 20  # Such a series is cut into pieces of at least this many images.
# With this many numbered sequences, such as walk3_#, each short one comes from one recording, visit or original.
_MANY_SEQUENCES = 8
_SHORT_SEQUENCE = 50
_MANY_EQUAL_SEQUENCES = 4  # Fewer tell that too if they have one length, as the slices of images of one size do.
_MIN_FRAMES = 5  # A shorter scene is not divided, so its order does not matter.

Link = tuple[int, int]


class Groups(NamedTuple):
    """How the N images of a split belong together. Each field is (N,)."""

    copies: np.ndarray  # the same number for identical files, augmented copies and the slices of one image
    scenes: np.ndarray  # the same number for those, and for near-identical images and the frames of one video
    positions: np.ndarray  # In this order, each image of a scene follows those that it resembles.
    continuity: np.ndarray  # the similarity to the image before it in that order, which is low after a cut


def find_groups(split: Split) -> Groups:
    """Group the images of `split` by their names, and by their pixels if it has thumbnails."""
    names = [split.file_name(index) for index in range(len(split))]
    order, sequences = find_sequences(names)
    originals = find_originals(names)
    copy_links = list(_link_copies(originals))
    frame_links = [*_link_named_sequences(order, sequences), *_link_folders(order, names)]
    if not copy_links:  # The slices of a single image are divided as the frames of a single video are.
        frame_links += _link_equal((index, originals[index]) for index in order)
    if split.thumbnails is None or split.file_hashes is None:
        scenes = _components(len(split), [*copy_links, *frame_links])
        return Groups(_components(len(split), copy_links), scenes, np.argsort(order), np.ones(len(split), np.float32))

    descriptors = describe(split.thumbnails)
    colors = split.thumbnails[:, ::2, ::2].reshape(len(split), -1)
    copy_links += _link_copies(split.file_hashes.tolist())
    frame_links += _link_frames(order, sequences, colors)
    # A tool that gives frames random names may still list them in their order.
    listed_links = list(_link_frames(range(len(split)), ["#"] * len(split), colors))
    if len(listed_links) > max(2 * len(frame_links), len(split) / 2):
        order, frame_links = list(range(len(split))), listed_links
    similar = [(order[first], order[second]) for first, second in find_links(descriptors[order], colors[order])]
    scenes = _components(len(split), [*copy_links, *frame_links, *similar])
    copies = _components(len(split), copy_links)

    num_in_order = np.bincount(scenes[[first for first, _ in frame_links]], minlength=len(split))
    by_scene = np.array(order)[np.argsort(scenes[order], kind="stable")]
    for scene in np.split(by_scene, np.flatnonzero(np.diff(scenes[by_scene])) + 1):
        if len(scene) >= _MIN_FRAMES and 2 * num_in_order[scenes[scene[0]]] < len(scene):
            neighbors = rank_neighbors(split.thumbnails[scene], descriptors[scene]).tolist()
            pairs = [*_link_equal(enumerate(copies[scene].tolist())), *neighbors]
            scene[:] = scene[list(chain_images(len(scene), pairs))]  # It is a view of `by_scene`.
    descriptors = descriptors[by_scene]
    continuity = np.ones(len(split), np.float32)
    continuity[by_scene[1:]] = np.einsum("nij,nij->n", descriptors[1:], descriptors[:-1])
    return Groups(copies, scenes, np.argsort(by_scene), continuity)


def _link_equal(keys: Iterable[tuple[int, Hashable]]) -> Iterator[Link]:
    """Link each index to the previous one with the same key."""
    previous: dict[Hashable, int] = {}
    for index, key in keys:
        if key in previous:
            yield previous[key], index
        previous[key] = index


def _link_copies(keys: Sequence[Hashable]) -> Iterator[Link]:
    """If most images have one key, as the slices of a single image do, they have to be divided."""
    counts = Counter(keys)
    return _link_equal((index, key) for index, key in enumerate(keys) if counts[key] <= 0.7 * len(keys))


def _link_named_sequences(order: Sequence[int], sequences: Sequence[str]) -> Iterator[Link]:
    numbered = [each for each in sequences if "#" in each]
    linked = set(filter(is_named_as_video, set(numbered))) | _find_short_series(numbered)
    return _link_equal((index, sequences[index]) for index in order if sequences[index] in linked)


def _link_folders(order: Sequence[int], names: Sequence[str]) -> Iterator[Link]:
    """Link the images of each folder, if many have the same file names, as the slices field1/0_0.png and so on do."""
    folders, files = zip(*map(posixpath.split, names), strict=True)
    linked = _find_short_series(folders) if len(set(files)) <= len(files) / _MANY_EQUAL_SEQUENCES else set()
    return _link_equal((index, folders[index]) for index in order if folders[index] in linked)


def _find_short_series(keys: Sequence[str]) -> set[str]:
    short = {key: length for key, length in Counter(keys).items() if 1 < length <= _SHORT_SEQUENCE}
    if len(short) >= _MANY_SEQUENCES:
        return set(short)
    num_of_length = Counter(short.values())
    return {key for key, length in short.items() if num_of_length[length] >= _MANY_EQUAL_SEQUENCES}


def _link_frames(order: Sequence[int], sequences: Sequence[str], colors: np.ndarray) -> Iterator[Link]:
    """Link the neighbors in `order`, where their pixels show that it is the order of time."""
    distances = [each for each in _DISTANCES if each < len(order) - 1]
    if len(distances) < 3:
        return
    colors = colors[order].astype(np.int16)
    step = np.abs(colors[1:] - colors[:-1]).sum(1)
    num_closer = np.zeros(len(step), np.int64)
    for distance in distances:
        far = np.abs(np.roll(colors, -distance, axis=0) - colors).sum(1)
        num_closer += far[:-1] < step
        num_closer += np.roll(far, distance)[1:] < step
    is_nearest = (num_closer <= len(distances) // 5) & (step > 0)
    is_same_sequence = np.array([sequences[first] == sequences[second] for first, second in pairwise(order)])
    rates = _local_mean(is_nearest, is_same_sequence | is_nearest)
    is_neighbor = is_same_sequence | (num_closer == 0)
    is_link = is_neighbor & (rates >= _VIDEO_RATE)
    yield from ((order[position], order[position + 1]) for position in np.flatnonzero(is_link).tolist())

    # Join the most similar neighbors first, so that the pieces of a series end where the scene changes.
    other_end = list(range(len(order)))
    candidates = np.flatnonzero(is_neighbor & ~is_link & (rates >= _SERIES_RATE))
    for position in candidates[np.lexsort((step[candidates], num_closer[candidates]))].tolist():
        start, end = other_end[position], other_end[position + 1]
        if min(position + 1 - start, end - position) < _SERIES_LENGTH:
            other_end[start], other_end[end] = end, start
            yield order[position], order[position + 1]


def _local_mean(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The mean of those `values` in the window around each that `counts` selects. A few alone give a low one."""
    kernel = np.ones(2 * _WINDOW + 1)
    sums, numbers = (np.convolve(each, kernel)[_WINDOW:-_WINDOW] for each in (values, counts))
    return sums / np.maximum(numbers, min(len(values), _WINDOW))


def _components(num_images: int, links: Iterable[Link]) -> np.ndarray:
    """The (N,) lowest index in the connected component of each image."""
    parents = list(range(num_images))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for link in links:
        low, high = sorted(map(find_root, link))
        parents[high] = low
    return np.array(list(map(find_root, range(num_images))))
