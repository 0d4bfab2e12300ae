"""What every format's reader returns, before any image is opened or box is fixed, and parsers that they share."""

import math
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from efficientdet.data.index.ids import Id
from efficientdet.data.index.problems import ProblemList

MAX_NAME_LENGTH = 1000  # of a file name, a class name or an id
NAN_BOX = [np.nan] * 4
_THOUSANDS_SEPARATOR = re.compile(r"\s*[1-9]\d{0,2},\d{3}\s*")

BoxFormat = Literal["xywh", "xyxy", "normalized xyxy"]
# How a tool treats a photo with an EXIF rotation: it always shows it upright, it declares the size at which it showed
# it, or the tool is not known.
ExifRule = Literal["upright", "declared size", "guess"]


@dataclass
class RawAnnotations:
    """The N images and B boxes of one split, as they are written in its files."""

    file_names: list[str]  # of the images, as the annotations spell them
    image_ids: list[Id]
    sizes: np.ndarray  # (N, 2) int32 declared width and height, or 0

    classes: list[str]
    category_ids: list[Id]

    image_indices: np.ndarray  # (B,) int64 index into `file_names`; negative if the image is unknown
    labels: np.ndarray  # (B,) int64 index into `classes`; negative if the class is unknown
    boxes: np.ndarray  # (B, 4) float64 in `box_format`; NaN where a number cannot be read
    box_format: BoxFormat
    describe_box: Callable[[int], str]  # says where a box is in the annotations, for messages

    areas: np.ndarray | None = None  # (B,) float64
    crowd: np.ndarray | None = None  # (B,) bool
    difficult: np.ndarray | None = None  # (B,) bool: Pascal VOC's flag
    exif_rule: ExifRule = "guess"
    in_declared_size: np.ndarray | None = None  # (B,) bool: the box was scaled to the declared size, even a wrong one
    rotations: np.ndarray | None = None  # (B,) float64 degrees, about the center of each box
    supercategories: list[str] = field(default_factory=list)  # classes that are the supercategory of others
    extra_categories: list[tuple[Id, int]] = field(default_factory=list)  # as in Split
    unlisted_image_ids: list[Id] = field(default_factory=list)  # used by boxes, but not in the list of images
    unreadable: dict[int, str] = field(default_factory=dict)  # image index: why its annotation file cannot be read


@dataclass(frozen=True)
class AnnotationSource:
    """One split of a dataset that has been found but not yet read."""

    layout: str  # the name of the format
    name: str  # the value of --train_set or --val_set that selects it
    split: str | None  # train, val or test, if its name says so
    file: str  # its annotation file or folder, relative to the dataset's root
    image_folders: tuple[str, ...]  # where this format keeps the images, the most likely folder first
    read: Callable[[ProblemList], RawAnnotations]
    needs_images: bool = False  # The boxes are normalized, so the image sizes are needed.
    is_empty: Callable[[], bool] = lambda: False  # Tools write a split without images or boxes when it is given 0%.


def normalize_class_name(value: object) -> str:
    """Return `value` as a class name. Names that look the same on a screen become equal."""
    text = str(value).encode("utf-8", "backslashreplace").decode()  # A lone surrogate cannot be printed or saved.
    return " ".join(unicodedata.normalize("NFC", text).replace("\0", "").split())[:MAX_NAME_LENGTH]


def parse_number(value: object) -> float:
    """Return `value` as a float, or NaN. A comma is a decimal comma, unless it could be a thousands separator."""
    try:
        if isinstance(value, str) and not _THOUSANDS_SEPARATOR.fullmatch(value):
            return float(value.replace(",", ".").replace("−", "-").replace("．", "."))
        return float(value) if isinstance(value, int | float) else np.nan
    except (ValueError, OverflowError):
        return np.nan


def is_true(flag: object) -> bool:
    """Return whether `flag` is set: a positive number, true or yes."""
    return bool(flag) and (parse_number(flag) > 0 or str(flag).strip().lower() in ("true", "yes"))


def clean_image_sizes(sizes: np.ndarray) -> np.ndarray:
    """Round the declared widths and heights in `sizes` to (N, 2) int32. An impossible size becomes (0, 0)."""
    sizes = sizes.reshape(-1, 2)
    return np.where(((sizes >= 1) & (sizes < 2**31 - 1)).all(1, keepdims=True), sizes, 0).round().astype(np.int32)


def bounding_box(points: list[float]) -> list[float]:
    """Return the xyxy box around `points` (x, y, x, y, ...), or NAN_BOX if they are not at least two whole pairs."""
    if len(points) < 4 or len(points) % 2:
        return NAN_BOX
    xs, ys = points[::2], points[1::2]
    return NAN_BOX if any(map(math.isnan, points)) else [min(xs), min(ys), max(xs), max(ys)]
