"""Finding training images that are also in the val or test split, or in two sources, under any name or size."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from efficientdet.data.images.levels import Levels
from efficientdet.data.index.dataset_index import DatasetIndex, Split
from efficientdet.data.index.leaks import describe_leak, find_copies_by_name, find_near_copies
from efficientdet.data.index.problems import Problem, ProblemList, Severity

MAX_IMAGES_COMPARED = 20_000  # by their pixels; a larger dataset is only searched for identical files, and by names
DUPLICATE_KINDS = ("same_picture", "similar_picture", "shared_picture")  # the problems whose records are pairs
_THUMBNAIL_SIZE = 32
_MAX_PIXEL_DIFFERENCE = 10  # out of 255, at every pixel of two thumbnails of the same image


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
    by_pixels = sum(map(len, index.splits.values())) <= MAX_IMAGES_COMPARED
    if not by_pixels:
        message = f"with over {MAX_IMAGES_COMPARED:,} images, the splits are only checked for identical files"
        problems.append(Problem("large_dataset", "note", problems.file, message, ""))
    for name, other in index.splits.items():
        shared = list(_pairs_between_sources(other, index.levels, by_pixels))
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
        matches = _find_matches(train, other, index.levels, by_pixels)
        already_reported = other.shares_files_with(train) & (name == "val")  # by load_dataset
        leaks = [
            ImagePair("same_picture" if is_same else "similar_picture", (other, train), (other_index, train_index))
            for train_index, other_index, is_same in matches
            if not already_reported[other_index]
        ]
        all_pairs += leaks
        problems += _problem_of_pairs(
            "same_picture",
            f"the same image, or a mirrored or turned copy, is in both {name} and train, which inflates mAP",
            leaks,
            "Remove these duplicates from one split.",
            "warning",
        )
        problems += _problem_of_pairs(
            "similar_picture",
            f"images in {name} are very similar to images in train",
            leaks,
            "If they are frames of one video, or slices or augmented copies of one image, keep them in one split.",
            "warning" if describe_leak(other, train) else "note",
        )
    return problems, all_pairs


def _problem_of_pairs(kind: str, message: str, pairs: list[ImagePair], fix: str, severity: Severity) -> list[Problem]:
    records = tuple(" and ".join(pair.file_names()) for pair in pairs if pair.kind == kind)
    return [Problem(kind, severity, "", message, fix, len(records), records)] if records else []


def _pairs_between_sources(split: Split, levels: Levels | None, by_pixels: bool) -> Iterator[ImagePair]:
    """Compare the images of each source with those of all sources before it."""
    is_earlier = np.zeros(len(split), bool)
    for number in range(len(split.sources)):
        is_own = split.images_of_source(number)
        if is_earlier.any() and is_own.any():
            earlier, own = split.subset(is_earlier), split.subset(is_own)
            for match in _find_matches(earlier, own, levels, by_pixels):
                if match.is_same:
                    yield ImagePair("shared_picture", (earlier, own), (match.train_index, match.other_index))
        is_earlier |= is_own


def _find_matches(train: Split, other: Split, levels: Levels | None, by_pixels: bool) -> Iterator[_Match]:
    assert train.file_hashes is not None
    assert other.file_hashes is not None
    index_of_file = {file_hash: index for index, file_hash in enumerate(train.file_hashes.tolist())}
    near_copies = find_near_copies(other, train) if by_pixels else find_copies_by_name(other, train)
    for index, (file_hash, near_copy) in enumerate(zip(other.file_hashes.tolist(), near_copies.tolist(), strict=True)):
        if file_hash in index_of_file:
            yield _Match(index_of_file[file_hash], index, True)
        elif near_copy >= 0:
            yield _Match(near_copy, index, by_pixels and _is_same_image((train, near_copy), (other, index), levels))


def _is_same_image(first: tuple[Split, int], second: tuple[Split, int], levels: Levels | None) -> bool:
    """Whether two images differ only in size, in compression, or by a mirroring or a quarter turn."""
    a, b = (_thumbnail(split, index, levels) for split, index in (first, second))
    versions = (np.rot90(each, turns) for each in (b, b[:, ::-1]) for turns in range(4))
    return any(np.abs(a - version).max() <= _MAX_PIXEL_DIFFERENCE for version in versions)


def _thumbnail(split: Split, index: int, levels: Levels | None) -> np.ndarray:
    image = Image.fromarray(split.read(index, levels, (4 * _THUMBNAIL_SIZE, 4 * _THUMBNAIL_SIZE)))
    return np.asarray(image.resize((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), Image.Resampling.BILINEAR), np.int16)
