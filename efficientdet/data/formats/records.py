"""The records that a simple format's parser yields, and their conversion to the arrays of `RawAnnotations`."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from efficientdet.data.formats.raw_annotations import (
    BoxFormat,
    ExifRule,
    RawAnnotations,
    bounding_box,
    clean_image_sizes,
    normalize_class_name,
)
from efficientdet.data.index.file_listing import image_ids_from_paths
from efficientdet.data.index.ids import UNKNOWN, Id, as_id
from efficientdet.data.index.problems import Problem, ProblemList

DEFAULT_CLASS = "object"  # for a file that gives its boxes no class
_CLASS_NUMBER = re.compile(r"0|[1-9][0-9]{0,8}")


class BoxRecord(NamedTuple):
    """One shape, as it is written."""

    label: str  # from `label_of`
    box: list[float] | None  # in the document's `box_format`; None for a shape without an area, such as a point
    position: int  # its line, or its number among the shapes of its image
    rotation: float = 0  # in degrees, about the center of the box
    crowd: bool = False
    difficult: bool = False
    of_every_class: bool = False  # It is a region to ignore, which has no `label`.


@dataclass(slots=True)
class ImageRecord:
    """One image and its shapes."""

    name: str  # as the annotations spell it
    boxes: list[BoxRecord] = field(default_factory=list)
    size: Sequence[float] = (0, 0)  # the declared width and height
    subset: str = ""  # the name of its split, if the file has several
    error: str = ""  # why its annotations cannot be read


@dataclass
class Document:
    """The contents of one annotation file."""

    images: list[ImageRecord]
    box_format: BoxFormat = "xyxy"
    classes: Sequence[str] = ()  # those that the file declares, whether or not they have boxes
    first_id: int = 1  # the category id of the first declared class
    position_name: str = "object"  # what `BoxRecord.position` counts
    problems: Sequence[Problem] = ()


def label_of(value: object) -> str:
    """Return the class name that the JSON or text `value` means. It is empty if there is none."""
    name = as_id(value)
    return "" if name is None else normalize_class_name(name)


def merge_parts(shapes: Iterable[tuple[BoxRecord, object]]) -> list[BoxRecord]:
    """Join the xyxy boxes that are parts of one object. Each of `shapes` has a group, or None if it stands alone."""
    merged: dict[object, BoxRecord] = {}
    for number, (shape, group) in enumerate(shapes):
        key = number if group is None else (shape.label, str(group))
        first = merged.setdefault(key, shape)
        if first is not shape and first.box and shape.box:
            merged[key] = first._replace(box=bounding_box(first.box + shape.box))
    return list(merged.values())


def ellipse_box(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> list[float]:
    """Return the xyxy box of an ellipse with the center (`x`, `y`) and the given radii, rotated by `degrees`."""
    angle = math.radians(degrees) if math.isfinite(degrees) else 0
    half_width = math.hypot(radius_x * math.cos(angle), radius_y * math.sin(angle))
    half_height = math.hypot(radius_x * math.sin(angle), radius_y * math.cos(angle))
    return [x - half_width, y - half_height, x + half_width, y + half_height]


def number_classes(documents: Sequence[Document]) -> dict[str, Id]:
    """Return the classes of `documents` with their category ids: the declared ones, then the others sorted by name."""
    declared = dict.fromkeys(name for document in documents for name in document.classes if name)
    used = {each.label for document in documents for image in document.images for each in image.boxes if each.box}
    others = sorted(used - declared.keys() - {""})
    if not declared and all(map(_CLASS_NUMBER.fullmatch, others)):
        return {name: int(name) for name in sorted(others, key=int)}
    first_id = min((document.first_id for document in documents), default=1)
    return {name: category_id for category_id, name in enumerate([*declared, *others], first_id)}


def to_raw_annotations(
    records: Sequence[tuple[str, ImageRecord]],
    example: Document,
    classes: dict[str, Id],
    exif_rule: ExifRule,
    problems: ProblemList,
) -> RawAnnotations:
    """Convert the records of one split.

    Args:
        records: Each image, with the annotation file that lists it. Records of the same image are joined.
        example: One of the split's documents, for the box format.
        classes: The result of `number_classes`.
        exif_rule: As in `RawAnnotations`.
        problems: Shapes that have no box are added to it.
    """
    images: dict[str, ImageRecord] = {}
    for _, image in records:
        images.setdefault(image.name, image)
    index_of = {name: index for index, name in enumerate(images)}
    labels = {name: label for label, name in enumerate(classes)}
    rows = [(record, each) for record in records for each in record[1].boxes if each.box and not each.of_every_class]
    regions = [(record, each) for record in records for each in record[1].boxes if each.of_every_class]
    rows += [(record, each._replace(label=name)) for record, each in regions for name in classes]

    def describe(record: tuple[str, ImageRecord], shape: BoxRecord) -> str:
        return f"{record[0]}, {example.position_name} {shape.position} ({record[1].name})"

    problems.add(
        "not_a_box",
        "shapes that give no box, such as points and lines, are skipped",
        (describe(record, each) for record in records for each in record[1].boxes if not each.box),
        "If they mark objects, draw them as boxes or polygons.",
    )
    return RawAnnotations(
        file_names=list(images),
        image_ids=image_ids_from_paths(list(images)),
        sizes=clean_image_sizes(np.array([image.size for image in images.values()], np.float64)),
        classes=list(classes),
        category_ids=list(classes.values()),
        image_indices=np.array([index_of[image.name] for (_, image), _ in rows], np.int64),
        labels=np.array([labels.get(each.label, UNKNOWN) for _, each in rows], np.int64),
        boxes=np.array([each.box for _, each in rows], np.float64).reshape(-1, 4),
        box_format=example.box_format,
        describe_box=lambda row: describe(*rows[row]),
        crowd=np.array([each.crowd for _, each in rows], bool),
        difficult=np.array([each.difficult for _, each in rows], bool),
        rotations=np.array([each.rotation for _, each in rows], np.float64),
        exif_rule=exif_rule,
        unreadable={index_of[image.name]: image.error for _, image in records if image.error},
    )
