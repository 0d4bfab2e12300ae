"""Grouping the images that show the same thing, so that a hold-out does not validate on what it has trained on."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from efficientdet.data.index.dataset_index import Split
from efficientdet.data.index.image_names import find_originals, find_sequences, is_named_as_video
from efficientdet.data.index.similarity import describe, find_links, link_by_pixels

# In a video, a frame resembles the next one more than it resembles the frames at these distances, on either side.
_DISTANCES = (4, 6, 9, 14, 21, 32, 48, 72)
_WINDOW = 25  # images on each side, among which it is counted how often that holds
_VIDEO_RATE = 0.65  # For unrelated photos, it holds about one time in ten.
_SERIES_RATE = 0.4  # as in a video with seconds between its frames, or photos that were taken in a row
_SERIES_LENGTH = 20  # Such a series is cut into pieces of at least this many images.
# With this many numbered sequences, such as walk3_#, each short one comes from one recording, visit or original.
_MANY_SEQUENCES = 8
_SHORT_SEQUENCE = 50
_MAX_PIXEL_ORDER = 2000  # frames without a known order; a longer scene is ordered by the links that it has

Link = tuple[int, int]


class Groups(NamedTuple):
    """How the N images of a split belong together. Each field is (N,)."""

    copies: np.ndarray  # the same number for identical files, augmented copies and the slices of one image
    scenes: np.ndarray  # the same number for those, and for near-identical images and the frames of one video
    positions: np.ndarray  # In this order, each image of a scene follows those that it resembles.
    continuity: np.ndarray  # the similarity to the images before it in that order, which is low after a cut


def find_groups(split: Split) -> Groups:
    """Group the images of `split` by their names, and by their pixels if it has thumbnails."""
    names = [split.file_name(index) for index in range(len(split))]
    order, sequences = find_sequences(names)
    originals = find_originals(names)
    copy_links = list(_link_copies(originals))
    frame_links = list(_link_named_sequences(order, sequences))
    if not copy_links:  # The slices of a single image are divided as the frames of a single video are.
        frame_links += _link_equal((index, originals[index]) for index in order)
    similar: list[tuple[int, int, float]] = []
    continuity = np.ones(len(split), np.float32)
    if split.thumbnails is not None and split.file_hashes is not None:
        descriptors = describe(split.thumbnails)
        colors = split.thumbnails[:, ::2, ::2].reshape(len(split), -1)
        copy_links += _link_copies(split.file_hashes.tolist())
        frame_links += _link_frames(order, sequences, colors)
        # A tool that gives frames random names may still list them in their order.
        listed_links = list(_link_frames(range(len(split)), ["#"] * len(split), colors))
        if len(listed_links) > max(2 * len(frame_links), len(split) / 2):
            order, frame_links = list(range(len(split))), listed_links
        descriptors = descriptors[order]
        continuity[order[1:]] = np.einsum("nij,nij->n", descriptors[1:], descriptors[:-1])
        similar = [(order[a], order[b], similarity) for a, b, similarity in find_links(descriptors, colors[order])]
    scenes = _components(len(split), [*copy_links, *frame_links, *(link[:2] for link in similar)])

    positions = np.argsort(order)
    sizes = np.bincount(scenes, minlength=len(split))
    is_unordered = 2 * np.bincount(scenes[[first for first, _ in frame_links]], minlength=len(split)) < sizes
    weighted = [*similar, *((first, second, 1.0) for first, second in (*copy_links, *frame_links))]
    longest = sizes.argmax()
    if split.thumbnails is not None and is_unordered[longest] and sizes[longest] <= _MAX_PIXEL_ORDER:
        members = np.flatnonzero(scenes == longest)
        weighted = [link for link in weighted if scenes[link[0]] != longest]
        weighted += [(members[a], members[b], weight) for a, b, weight in link_by_pixels(split.thumbnails[members])]
    ranked = ((int(positions[a]), int(positions[b]), weight) for a, b, weight in weighted if is_unordered[scenes[a]])
    for position, (rank, similarity) in enumerate(list(_walk_scenes(ranked))):
        positions[order[rank]] = position
        continuity[order[rank]] = similarity
    return Groups(_components(len(split), copy_links), scenes, positions, continuity)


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
    lengths = Counter(each for each in sequences if "#" in each)
    short = {each for each, length in lengths.items() if 1 < length <= _SHORT_SEQUENCE}
    linked = set(filter(is_named_as_video, lengths))
    if len(short) >= _MANY_SEQUENCES:
        linked |= short
    return _link_equal((index, sequences[index]) for index in order if sequences[index] in linked)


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


def _walk_scenes(links: Iterable[tuple[int, int, float]]) -> Iterator[tuple[int, float]]:
    """Order frames whose names do not: from one end of each scene, yield each image with the link that reaches it."""
    neighbors: dict[int, list[tuple[float, int]]] = defaultdict(list)
    for first, second, similarity in links:
        neighbors[first].append((-similarity, second))
        neighbors[second].append((-similarity, first))

    def walk(start: int) -> dict[int, float]:
        reached: dict[int, float] = {}
        frontier = [(-1.0, start)]
        while frontier:
            cost, index = heapq.heappop(frontier)
            if index not in reached:
                reached[index] = -cost
                for each in neighbors[index]:
                    heapq.heappush(frontier, each)
        return reached

    done: set[int] = set()
    for index in sorted(neighbors):
        if index not in done:
            scene = walk(list(walk(index))[-1])
            done.update(scene)
            yield from scene.items()
