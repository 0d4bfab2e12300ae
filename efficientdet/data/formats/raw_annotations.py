"""What a reader gives: a split's annotations as they were written, before any image is opened or box mended."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from efficientdet.data.ids import Id
from efficientdet.data.problems import Problems

MAX_NAME_LENGTH = 1000  # of a file name, a class name or an id
NO_BOX = [np.nan] * 4
_THOUSANDS = re.compile(r"\s*[1-9]\d{0,2},\d{3}\s*")


@dataclass
class RawAnnotations:
    names: list[str]  # each image's file, however the annotations spell it
    ids: list[Id]
    sizes: np.ndarray  # images x 2: the declared width and height, or 0

    classes: list[str]
    category_ids: list[Id]

    images: np.ndarray  # each box's place in `names`; negative if there is none
    labels: np.ndarray  # each box's place in `classes`; negative if there is none
    boxes: np.ndarray  # boxes x 4 float64, NaN where a number cannot be read
    form: Literal["xywh", "xyxy", "xyxy fractions"]
    describe: Callable[[int], str]  # names a box's record, for messages

    areas: np.ndarray | None = None
    crowd: np.ndarray | None = None
    turns: np.ndarray | None = None  # degrees by which each box is turned about its center
    parents: list[str] = field(default_factory=list)  # classes that are the supercategory of others
    other_categories: list[tuple[Id, int]] = field(default_factory=list)  # as in Split
    unlisted_ids: list[Id] = field(default_factory=list)  # of images that boxes name and the image list lacks
    unreadable: dict[int, str] = field(default_factory=dict)  # why an image's own annotation file cannot be read


@dataclass(frozen=True)
class AnnotationSource:
    """One split of a dataset, found but not yet read."""

    layout: str
    name: str  # what train_set calls it
    role: str | None  # train, val or test, where the name says so
    file: str  # its annotation file or folder, from the dataset's root
    folders: tuple[str, ...]  # where this layout keeps its images, likeliest first
    read: Callable[[Problems], RawAnnotations]
    needs_images: bool = False  # the boxes mean nothing without the images' sizes
    is_empty: Callable[[], bool] = lambda: False  # no images and no boxes, as tools write a split that was given 0%


def normalize_class_name(value: object) -> str:
    """Names that look alike on a screen are one name."""
    return " ".join(unicodedata.normalize("NFC", str(value)).replace("\0", "").split())[:MAX_NAME_LENGTH]


def parse_number(value: object) -> float:
    """NaN for what is not a number. Text may have a decimal comma, unless it could part thousands."""
    try:
        if isinstance(value, str) and not _THOUSANDS.fullmatch(value):
            return float(value.replace(",", ".").replace("−", "-"))
        return float(value) if isinstance(value, int | float) else np.nan
    except (ValueError, OverflowError):
        return np.nan


def declared_sizes(sizes: np.ndarray) -> np.ndarray:
    """Whole numbers, and 0 for a size that no image could have."""
    sizes = sizes.reshape(-1, 2)
    return np.where(((sizes >= 1) & (sizes < 2**31 - 1)).all(1, keepdims=True), sizes, 0).round().astype(np.int32)


def bounding_box(points: list[float]) -> list[float]:
    """The xyxy box around x, y, x, y, ..."""
    if len(points) < 4 or len(points) % 2:
        return NO_BOX
    pairs = np.reshape(points, (-1, 2))
    return [*pairs.min(0).tolist(), *pairs.max(0).tolist()]
