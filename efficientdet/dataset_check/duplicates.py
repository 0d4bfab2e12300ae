"""Pictures that are trained on and then validated or tested on, under whatever name, size or compression."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from PIL import Image

from efficientdet.common.console import Progress
from efficientdet.common.system import usable_cores
from efficientdet.data.index import DatasetIndex, Split
from efficientdet.data.problems import Problem, Problems
from efficientdet.errors import InputError

MAX_IMAGES_COMPARED = 20_000  # by their pixels; a larger dataset is searched for identical files
_SIDE = 32
_SAME_WITHIN = 10  # levels of 255, at every pixel of a thumbnail
_SIMILAR_FROM = 0.95  # the correlation of two thumbnails: neighboring frames of a video pass it
_CHUNK = 512


class _Pair(NamedTuple):
    ours: int
    theirs: int
    same: bool  # or only similar


def find_duplicates(index: DatasetIndex) -> list[Problem]:
    train = index.splits["train"]
    problems = Problems("")
    trained_on = None
    if sum(map(len, index.splits.values())) <= MAX_IMAGES_COMPARED:
        trained_on = _thumbnails(train, index.white_level)
    else:
        message = f"with over {MAX_IMAGES_COMPARED:,} images, only identical files are looked for in two splits"
        problems.append(Problem("large_dataset", "note", problems.file, message, ""))
    for name, other in index.splits.items():
        if other is train:
            continue
        found = (
            _identical(train, other)
            if trained_on is None
            else _alike(trained_on, _thumbnails(other, index.white_level))
        )
        pairs: dict[bool, list[str]] = {True: [], False: []}
        reported = np.isin(other.names, train.names) & (name == "val")  # when the dataset was opened
        for pair in found:
            if not reported[pair.theirs]:
                pairs[pair.same].append(f"{other.file_name(pair.theirs)} and {train.file_name(pair.ours)}")
        problems.add(
            "same_picture", f"the same picture is in both {name} and train, which flatters AP", pairs[True],
            "Remove these duplicates from one split.",
        )  # fmt: skip
        problems.add(
            "similar_picture", f"pictures in {name} look much like pictures in train", pairs[False],
            "If they are frames of one video or shots of one scene, keep them in one split.", "note",
        )  # fmt: skip
    return problems


def _thumbnails(split: Split, white_level: int | None) -> np.ndarray:
    def thumbnail(image: int) -> np.ndarray:
        pixels = split.read(image, white_level, (4 * _SIDE, 4 * _SIDE))
        return np.asarray(Image.fromarray(pixels).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR))

    thumbnails = np.empty((len(split), _SIDE, _SIDE, 3), np.uint8)
    with Progress("Comparing images", len(split)) as progress, ThreadPoolExecutor(min(4, usable_cores())) as pool:
        for image, pixels in enumerate(pool.map(thumbnail, range(len(split)))):
            thumbnails[image] = pixels
            progress.advance()
    return thumbnails


def _alike(ours: np.ndarray, theirs: np.ndarray) -> Iterable[_Pair]:
    """The nearest is found at a quarter of the size, and then compared in full."""
    coarse, others = (each.reshape(-1, _SIDE // 4, 4, _SIDE // 4, 4, 3).mean((2, 4)) for each in (ours, theirs))
    coarse, others = coarse.reshape(len(ours), -1), others.reshape(len(theirs), -1)
    for start in range(0, len(theirs), _CHUNK):
        nearest = ((coarse**2).sum(1) - 2 * others[start : start + _CHUNK] @ coarse.T).argmin(1)
        for place, image in enumerate(nearest.tolist(), start):
            one, other = (each.astype(np.float32).reshape(-1, 3) for each in (ours[image], theirs[place]))
            same = bool(np.abs(one - other).max() <= _SAME_WITHIN)
            one, other = one - one.mean(0), other - other.mean(0)
            if same or (one * other).sum() > _SIMILAR_FROM * np.linalg.norm(one) * np.linalg.norm(other):
                yield _Pair(image, place, same)


def _identical(ours: Split, theirs: Split) -> Iterable[_Pair]:
    try:
        lengths = [np.array([each.path(image).stat().st_size for image in range(len(each))]) for each in (ours, theirs)]
        known, others = (
            {image: hashlib.sha256(each.path(image).read_bytes()).digest() for image in np.flatnonzero(alike).tolist()}
            for each, alike in ((ours, np.isin(lengths[0], lengths[1])), (theirs, np.isin(lengths[1], lengths[0])))
        )
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be read ({error.strerror}).") from error
    by_content = {content: image for image, content in known.items()}
    return [_Pair(by_content[content], image, True) for image, content in others.items() if content in by_content]
