"""Finding training images that are also in the val or test split, under any name, size or compression."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from PIL import Image

from efficientdet.common.console import Progress
from efficientdet.common.system import usable_cores
from efficientdet.data.dataset_index import DatasetIndex, Split
from efficientdet.data.problems import Problem, ProblemList
from efficientdet.errors import InputError

MAX_IMAGES_COMPARED = 20_000  # by their pixels; a larger dataset is only searched for identical files
_THUMBNAIL_SIZE = 32
_MAX_PIXEL_DIFFERENCE = 10  # out of 255, at every pixel of two thumbnails of the same image
_MIN_CORRELATION = 0.95  # of two similar thumbnails; neighboring frames of a video exceed it
_CHUNK_SIZE = 512


class _Match(NamedTuple):
    train_index: int
    other_index: int
    is_same: bool  # If False, the images are only similar.


def find_duplicates(index: DatasetIndex) -> list[Problem]:
    """Report the images in the other splits of `index` that are the same as, or similar to, a training image."""
    train = index.splits["train"]
    problems = ProblemList("")
    train_thumbnails = None
    if sum(map(len, index.splits.values())) <= MAX_IMAGES_COMPARED:
        train_thumbnails = _thumbnails(train, index.white_level)
    else:
        message = f"with over {MAX_IMAGES_COMPARED:,} images, the splits are only checked for identical files"
        problems.append(Problem("large_dataset", "note", problems.file, message, ""))
    for name, other in index.splits.items():
        if other is train:
            continue
        matches = (
            _identical_files(train, other)
            if train_thumbnails is None
            else _similar_images(train_thumbnails, _thumbnails(other, index.white_level))
        )
        already_reported = np.isin(other.names, train.names) & (name == "val")  # by load_dataset
        records = [
            (match.is_same, f"{other.file_name(match.other_index)} and {train.file_name(match.train_index)}")
            for match in matches
            if not already_reported[match.other_index]
        ]
        problems.add(
            "same_picture",
            f"the same image is in both {name} and train, which inflates mAP",
            (record for is_same, record in records if is_same),
            "Remove these duplicates from one split.",
        )
        problems.add(
            "similar_picture",
            f"images in {name} are very similar to images in train",
            (record for is_same, record in records if not is_same),
            "If they are frames of one video or photos of one scene, keep them in one split.",
            "note",
        )
    return problems


def _thumbnails(split: Split, white_level: int | None) -> np.ndarray:
    def make_thumbnail(index: int) -> np.ndarray:
        image = split.read(index, white_level, (4 * _THUMBNAIL_SIZE, 4 * _THUMBNAIL_SIZE))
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
