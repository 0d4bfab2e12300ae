"""Putting the frames of a video in order by their pixels, when their names do not tell it."""

from collections.abc import Iterable, Iterator

import numpy as np

from efficientdet.data.index.similarity import SAME_SCENE, compare_all, find_blocks

_NUM_CANDIDATES = 8  # for the two neighbors of a frame
_COPY = 0.9  # the similarity of descriptors from which two images come first


def rank_neighbors(thumbnails: np.ndarray, descriptors: np.ndarray) -> np.ndarray:
    """Return (K, 2) pairs of images of one scene that may be neighbors in time, the most likely first.

    The frames of a fixed camera differ only in what moves, so the background is subtracted before they are compared.
    """
    pairs, scores = [], []
    for block in find_blocks(descriptors):
        pixels = thumbnails[block].reshape(len(block), -1).astype(np.float32)
        changes = pixels - np.median(pixels, axis=0)
        changes = np.sign(changes) * np.sqrt(np.abs(changes))  # A faint object counts nearly as much as a clear one.
        changes /= np.maximum(np.linalg.norm(changes, axis=1, keepdims=True), 1)
        similarities = changes @ changes.T
        looks = compare_all(descriptors[block], descriptors[block])
        if np.median(looks) < SAME_SCENE:  # There is no common background, and only `looks` finds mirrored copies.
            similarities += looks >= _COPY
        np.fill_diagonal(similarities, -np.inf)
        count = min(_NUM_CANDIDATES, len(block) - 1)
        nearest = np.argpartition(-similarities, count)[:, :count]
        pairs.append(np.stack([np.repeat(block, count), block[nearest].ravel()], axis=1))
        scores.append(np.take_along_axis(similarities, nearest, axis=1).ravel())
    return np.concatenate(pairs)[np.argsort(-np.concatenate(scores), kind="stable")]


def chain_images(num_images: int, pairs: Iterable[Iterable[int]]) -> Iterator[int]:
    """Join each of `pairs` in turn, unless that makes a branch or a loop. Yield all images, one chain after another."""
    neighbors: list[list[int]] = [[] for _ in range(num_images)]
    other_end = list(range(num_images))
    for first, second in pairs:
        if len(neighbors[first]) < 2 and len(neighbors[second]) < 2 and other_end[first] != second:
            start, end = other_end[first], other_end[second]
            other_end[start], other_end[end] = end, start
            neighbors[first].append(second)
            neighbors[second].append(first)
    for start in range(num_images):
        if len(neighbors[start]) < 2 and start <= other_end[start]:
            previous, current = -1, start
            yield current
            while current != other_end[start]:
                previous, current = current, next(each for each in neighbors[current] if each != previous)
                yield current
