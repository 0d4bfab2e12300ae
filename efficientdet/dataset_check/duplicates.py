"""Finding training images that are also in the val or test split, or in two sources, under any name or size."""

import hashlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from PIL import Image

from efficientdet.common.console import Progress
from efficientdet.common.system import usable_cores
from efficientdet.data.images.levels import Levels
from efficientdet.data.index.dataset_index import DatasetIndex, Split
from efficientdet.data.index.problems import Problem, ProblemList, Severity
from efficientdet.errors import InputError

MAX_IMAGES_COMPARED = 20_000  # by their pixels; a larger dataset is only searched for identical files
DUPLICATE_KINDS = ("same_picture", "similar_picture", "shared_picture")  # the problems whose records are pairs
_THUMBNAIL_SIZE = 32
_MAX_PIXEL_DIFFERENCE = 10  # out of 255, at every pixel of two thumbnails of the same image
_MIN_CORRELATION = 0.95  # of two similar thumbnails; neighboring frames of a video exceed it
_CHUNK_SIZE = 512


class _Match(NamedTuple):
    train_index: int
    other_index: int
    is_same: bool  # If False, the images are only similar.


class ImagePair(NamedTuple):
    """Two images that are the same or similar."""

    kind: str  # one of DUPLICATE_KINDS
    splits: tuple[Split, Split]
    indices: tuple[int, int]

    def file_names(self) -> list[str]:
        """Return the names of both images."""
        return [split.file_name(index) for split, index in zip(self.splits, self.indices, strict=True)]


def find_duplicates(index: DatasetIndex) -> tuple[list[Problem], list[ImagePair]]:
    """Report the images in the other splits of `index` that are the same as, or similar to, a training image.

    Also report the images that two sources have in the same split. Every pair is a record, however many there are.

    Returns:
        The problems, and the pairs that they list.
    """
    train = index.splits["train"]
    problems = ProblemList("")
    all_pairs = []
    train_thumbnails = None
    if sum(map(len, index.splits.values())) <= MAX_IMAGES_COMPARED:
        train_thumbnails = _thumbnails(train, index.levels)
    else:
        message = f"with over {MAX_IMAGES_COMPARED:,} images, the splits are only checked for identical files"
        problems.append(Problem("large_dataset", "note", problems.file, message, ""))
    for name, other in index.splits.items():
        thumbnails = train_thumbnails
        if other is not train and train_thumbnails is not None:
            thumbnails = _thumbnails(other, index.levels)
        shared = list(_pairs_between_sources(other, thumbnails))
        all_pairs += shared
        problems += _problem_of_pairs(
            "shared_picture",
            f"the same image is in two sources, so {name} has it twice",
            shared,
            "Remove one copy, unless the sources label different classes.",
            "note",
        )
        if other is train:
            continue
        matches = _find_matches(train, other, train_thumbnails, thumbnails)
        already_reported = other.shares_files_with(train) & (name == "val")  # by load_dataset
        leaks = [
            ImagePair("same_picture" if is_same else "similar_picture", (other, train), (other_index, train_index))
            for train_index, other_index, is_same in matches
            if not already_reported[other_index]
        ]
        all_pairs += leaks
        problems += _problem_of_pairs(
            "same_picture",
            f"the same image is in both {name} and train, which inflates mAP",
            leaks,
            "Remove these duplicates from one split.",
            "warning",
        )
        problems += _problem_of_pairs(
            "similar_picture",
            f"images in {name} are very similar to images in train",
            leaks,
            "If they are frames of one video or photos of one scene, keep them in one split.",
            "note",
        )
    return problems, all_pairs


def _problem_of_pairs(kind: str, message: str, pairs: list[ImagePair], fix: str, severity: Severity) -> list[Problem]:
    records = tuple(" and ".join(pair.file_names()) for pair in pairs if pair.kind == kind)
    return [Problem(kind, severity, "", message, fix, len(records), records)] if records else []


def _pairs_between_sources(split: Split, thumbnails: np.ndarray | None) -> Iterator[ImagePair]:
    """Compare the images of each source with those of all sources before it."""
    is_earlier = np.zeros(len(split), bool)
    for number in range(len(split.sources)):
        is_own = split.images_of_source(number)
        if is_earlier.any() and is_own.any():
            earlier, own = split.subset(is_earlier), split.subset(is_own)
            small = (None, None) if thumbnails is None else (thumbnails[is_earlier], thumbnails[is_own])
            for match in _find_matches(earlier, own, *small):
                if match.is_same:
                    yield ImagePair("shared_picture", (earlier, own), (match.train_index, match.other_index))
        is_earlier |= is_own


def _find_matches(
    train: Split, other: Split, train_thumbnails: np.ndarray | None, other_thumbnails: np.ndarray | None
) -> Iterable[_Match]:
    if train_thumbnails is None or other_thumbnails is None:
        return _identical_files(train, other)
    return _similar_images(train_thumbnails, other_thumbnails)


def _thumbnails(split: Split, levels: Levels | None) -> np.ndarray:
    def make_thumbnail(index: int) -> np.ndarray:
        image = split.read(index, levels, (4 * _THUMBNAIL_SIZE, 4 * _THUMBNAIL_SIZE))
        return np.asarray(Image.fromarray(image).resize((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), Image.Resampling.BILINEAR))

    thumbnails = np.empty((len(split), _THUMBNAIL_SIZE, _THUMBNAIL_SIZE, 3), np.uint8)
    with Progress("Comparing images", len(split)) as progress, ThreadPoolExecutor(min(4, usable_cores())) as pool:
        for index, thumbnail in enumerate(pool.map(make_thumbnail, range(len(split)))):
            thumbnails[index] = thumbnail
            progress.advance()
    return thumbnails


def _similar_images(train: np.ndarray, other: np.ndarray) -> Iterable[_Match]:
    """Find each thumbnail's nearest neighbor in `train` at a quarter of the size, then compare the two in full."""
    train_small, other_small = (
        each.reshape(-1, _THUMBNAIL_SIZE // 4, 4, _THUMBNAIL_SIZE // 4, 4, 3).mean((2, 4)).reshape(len(each), -1)
        for each in (train, other)
    )
    for start in range(0, len(other), _CHUNK_SIZE):
        nearest = ((train_small**2).sum(1) - 2 * other_small[start : start + _CHUNK_SIZE] @ train_small.T).argmin(1)
        for other_index, train_index in enumerate(nearest.tolist(), start):
            a, b = (each.astype(np.float32).reshape(-1, 3) for each in (train[train_index], other[other_index]))
            is_same = bool(np.abs(a - b).max() <= _MAX_PIXEL_DIFFERENCE)
            a, b = a - a.mean(0), b - b.mean(0)
            if is_same or (a * b).sum() > _MIN_CORRELATION * np.linalg.norm(a) * np.linalg.norm(b):
                yield _Match(train_index, other_index, is_same)


def _identical_files(train: Split, other: Split) -> Iterable[_Match]:
    """Only files whose size occurs in both splits are hashed."""
    try:
        sizes = [np.array([split.path(i).stat().st_size for i in range(len(split))]) for split in (train, other)]
        train_hashes, other_hashes = (
            {i: hashlib.sha256(split.path(i).read_bytes()).digest() for i in np.flatnonzero(mask).tolist()}
            for split, mask in ((train, np.isin(sizes[0], sizes[1])), (other, np.isin(sizes[1], sizes[0])))
        )
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be read ({error.strerror}).") from error
    train_index = {digest: i for i, digest in train_hashes.items()}
    return [_Match(train_index[digest], i, True) for i, digest in other_hashes.items() if digest in train_index]
