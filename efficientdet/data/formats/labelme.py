"""labelme and the tools derived from it, such as AnyLabeling: one JSON file per image, with a list of `shapes`."""

import math
import re

from efficientdet.common.files import read_text
from efficientdet.data.formats.json_files import JsonObject, as_objects, flatten_numbers, numbers_of, parse_json
from efficientdet.data.formats.raw_annotations import NAN_BOX, bounding_box
from efficientdet.data.formats.record_format import RecordFormat
from efficientdet.data.formats.records import BoxRecord, Document, ImageRecord, ellipse_box, label_of, merge_parts
from efficientdet.data.index.file_listing import FileListing
from efficientdet.errors import InputError

_SHAPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")


def _recognizes(head: str) -> bool:
    # The image itself may be in `imageData`, and then the keys that follow it are far from the start.
    has_shapes = re.search(r'"shapes"\s*:\s*\[', head) and re.search(r'"(imagePath|shape_type|points)"', head)
    return head.lstrip().startswith("{") and bool(has_shapes or re.search(r'"imageData"\s*:\s*"[^"]*$', head))


def _parse(listing: FileListing, file: str) -> Document:
    path = listing.root / file
    document = parse_json(read_text(path), path)
    if not isinstance(document, dict) or "shapes" not in document:
        raise InputError(f"{path}: has no `shapes`, as a file of labelme does. Save it again in labelme.")
    shapes = []
    for position, shape in enumerate(as_objects(document["shapes"], path, "`shapes`"), 1):
        record = BoxRecord(
            label_of(shape.get("label")), _box(shape), position, difficult=shape.get("difficult") is True
        )
        is_part = shape.get("shape_type") in (None, "polygon", "mask")
        shapes.append((record, shape.get("group_id") if is_part else None))
    size = numbers_of(document, "imageWidth", "imageHeight")
    return Document([ImageRecord(str(document.get("imagePath") or ""), merge_parts(shapes), size)])


def _box(shape: JsonObject) -> list[float] | None:
    kind = shape.get("shape_type")
    if kind in _SHAPES_WITHOUT_AREA or shape.get("label") in ("__ignore__", "_background_"):
        return None
    points = flatten_numbers(shape.get("points"))
    if kind == "circle":  # The points are the center, and one on the circle.
        if len(points) != 4:
            return NAN_BOX
        radius = math.dist(points[:2], points[2:])
        return ellipse_box(points[0], points[1], radius, radius)
    return bounding_box(points)  # A rectangle's corners are in the order in which they were drawn.


FORMAT = RecordFormat("labelme", (".json",), _recognizes, _parse, always_per_image=True, exif_rule="declared size")
