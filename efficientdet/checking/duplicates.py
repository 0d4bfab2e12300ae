"""Pictures that are trained on and then validated or tested on, under whatever name, size or compression."""

import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from efficientdet.console import Progress
from efficientdet.data.index import DatasetIndex, Split
from efficientdet.data.problems import Problem, Problems
from efficientdet.errors import InputError

MAX_IMAGES_COMPARED = 20_000  # by their pixels; a larger dataset is searched for identical files
_SIDE = 32
_SAME_WITHIN = 10  # levels of 255, at every pixel of a thumbnail
_CHUNK = 512


def find_duplicates(index: DatasetIndex) -> list[Problem]:
    train, splits = index.splits["train"], list(index.splits.values())
    problems = Problems(str(train.root))
    if sum(map(len, splits)) <= MAX_IMAGES_COMPARED:
        thumbnails = {split.name: _thumbnails(split, index.white_level) for split in splits}
        pairs = {other: _alike(thumbnails["train"], thumbnails[other.name]) for other in splits if other is not train}
    else:
        pairs = {other: _identical(train, other) for other in splits if other is not train}
        message = f"with over {MAX_IMAGES_COMPARED:,} images, only identical files are looked for in two splits"
        problems.append(Problem("large_dataset", "note", problems.file, message, ""))
    for other, found in pairs.items():
        named = ((other.file_name(theirs), train.file_name(ours)) for ours, theirs in found)
        problems.add(
            "same_picture", f"the same or nearly the same picture is in both train and {other.name}, which flatters AP",
            (f"{theirs} repeats {ours}" for theirs, ours in named if theirs != ours or other.name != "val"),
            "Keep duplicates, and the frames of one video, in one split.",
        )  # fmt: skip
    return problems


def _thumbnails(split: Split, white_level: int | None) -> np.ndarray:
    def thumbnail(image: int) -> np.ndarray:
        pixels = split.read(image, white_level, (4 * _SIDE, 4 * _SIDE))
        return np.asarray(Image.fromarray(pixels).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR))

    thumbnails = np.empty((len(split), _SIDE, _SIDE, 3), np.uint8)
    with Progress("Comparing images", len(split)) as progress, ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        for image, pixels in enumerate(pool.map(thumbnail, range(len(split)))):
            thumbnails[image] = pixels
            progress.advance()
    return thumbnails


def _alike(ours: np.ndarray, theirs: np.ndarray) -> Iterable[tuple[int, int]]:
    """The nearest is found at a quarter of the size, and then must agree everywhere."""
    coarse, others = (each.reshape(-1, _SIDE // 4, 4, _SIDE // 4, 4, 3).mean((2, 4)) for each in (ours, theirs))
    coarse, others = coarse.reshape(len(ours), -1), others.reshape(len(theirs), -1)
    for start in range(0, len(theirs), _CHUNK):
        nearest = ((coarse**2).sum(1) - 2 * others[start : start + _CHUNK] @ coarse.T).argmin(1)
        differences = np.abs(ours[nearest].astype(np.int16) - theirs[start : start + _CHUNK]).max((1, 2, 3))
        for place in np.flatnonzero(differences <= _SAME_WITHIN).tolist():
            yield int(nearest[place]), start + place


def _identical(ours: Split, theirs: Split) -> Iterable[tuple[int, int]]:
    try:
        lengths = [np.array([each.path(image).stat().st_size for image in range(len(each))]) for each in (ours, theirs)]
        known, others = (
            {image: hashlib.sha256(each.path(image).read_bytes()).digest() for image in np.flatnonzero(alike).tolist()}
            for each, alike in ((ours, np.isin(lengths[0], lengths[1])), (theirs, np.isin(lengths[1], lengths[0])))
        )
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be read ({error.strerror}).") from error
    by_content = {content: image for image, content in known.items()}
    return [(by_content[content], image) for image, content in others.items() if content in by_content]
