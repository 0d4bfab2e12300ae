"""Label Studio's JSON and JSON-MIN exports: a list of tasks, whose regions are in percent of the upright image."""

import math
import posixpath
import re
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from efficientdet.common.files import read_text
from efficientdet.data.formats.json_files import (
    JsonObject,
    as_object,
    as_objects,
    first_value,
    flatten_numbers,
    numbers_of,
    parse_json,
)
from efficientdet.data.formats.raw_annotations import bounding_box, is_true, parse_number
from efficientdet.data.formats.record_format import RecordFormat
from efficientdet.data.formats.records import DEFAULT_CLASS, BoxRecord, Document, ImageRecord, ellipse_box, label_of
from efficientdet.data.images.image_io import IMAGE_SUFFIXES
from efficientdet.data.index.file_listing import FileListing, normalize_path, suffix_of
from efficientdet.data.index.problems import ProblemList
from efficientdet.errors import InputError

_REGION_KEY = re.compile(r'"(?:(?:rectangle|polygon|ellipse)labels|from_name|was_cancelled|total_annotations)"\s*:')
_GEOMETRY_KEYS = {"x", "points", "rle"}
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(?:-|__)")  # Label Studio adds it to the name of each file that it stores.


def _recognizes(head: str) -> bool:
    is_minimal = '"original_width"' in head and '"annotation_id"' in head
    return head.lstrip().startswith(("[", "{")) and (is_minimal or bool(_REGION_KEY.search(head)))


def _parse(listing: FileListing, file: str) -> Document:
    path = listing.root / file
    document = parse_json(read_text(path), path)
    tasks = as_objects([document] if isinstance(document, dict) else document, path, "the file")
    local_names = _local_names(listing)
    images: dict[str, ImageRecord] = {}
    repeated = []
    for number, task in enumerate(tasks, 1):
        annotations = _annotations(task, path)
        if not annotations:
            continue  # Nobody has labeled it yet, so it is not a background image.
        regions = annotations[-1]
        if any("sequence" in region for region in regions):
            raise InputError(f"{path}: Label Studio's video tracks are not supported. Label the frames as images.")
        for item, url in enumerate(_image_urls(task, f"{path}, task {number}")):
            if len(annotations) > 1 or url in images:
                repeated.append(url)
            own = [region for region in regions if (region.get("item_index") or 0) == item]
            boxes = [BoxRecord(_label(each), _box(each), position) for position, each in enumerate(own, 1)]
            images[url] = ImageRecord(_file_name(url, local_names), boxes)
    problems = ProblemList(str(path))
    message = "images have several annotations, and the one marked as ground truth or else the last one is used"
    problems.add("several_annotations", message, dict.fromkeys(repeated), severity="note")
    return Document(list(images.values()), "normalized xyxy", position_name="region", problems=problems)


def _annotations(task: JsonObject, path: Path) -> list[list[JsonObject]]:
    """Return the regions of each submitted annotation, with the preferred annotation last. Predictions are left out."""
    if not isinstance(task.get("data"), dict):  # JSON-MIN has one entry per annotation, with a list for each tool.
        lists = (value for value in task.values() if isinstance(value, list))
        regions = [each for value in lists for each in value if as_object(each).keys() & {*_GEOMETRY_KEYS, "sequence"}]
        return [regions] if regions or task.get("annotation_id") else []
    annotations = as_objects(first_value(task, "annotations", "completions"), path, "`annotations`")
    submitted = [each for each in annotations if not is_true(first_value(each, "was_cancelled", "skipped"))]
    submitted.sort(key=lambda each: (is_true(each.get("ground_truth")), str(each.get("created_at") or "")))
    return [_regions(as_objects(each.get("result"), path, "`result`")) for each in submitted]


def _regions(results: list[JsonObject]) -> list[JsonObject]:
    """A region's shape, its label and its other attributes may be separate results with the same id."""
    regions: dict[object, JsonObject] = {}
    for number, result in enumerate(results):
        regions.setdefault(str(result.get("id") or "") or number, {}).update(result, **as_object(result.get("value")))
    return [region for region in regions.values() if region.keys() & {*_GEOMETRY_KEYS, "sequence"}]


def _image_urls(task: JsonObject, where: str) -> list[str]:
    """The labeling configuration chooses the key of the image. It is not in the export."""
    data = as_object(task.get("data")) or task
    lists: dict[str, list[Any]] = {key: value if isinstance(value, list) else [value] for key, value in data.items()}
    texts = {key: urls for key, urls in lists.items() if urls and all(isinstance(url, str) for url in urls)}
    if "image" in texts:
        return texts["image"]
    found = [urls for urls in texts.values() if suffix_of(_file_name(urls[0], frozenset())) in IMAGE_SUFFIXES]
    if len(found) != 1:
        raise InputError(f"{where}: its data names {len(found)} images. Name the key of the labeled one `image`.")
    return found[0]


@lru_cache(maxsize=1)  # There may be a file for each task.
def _local_names(listing: FileListing) -> frozenset[str]:
    return frozenset(normalize_path(posixpath.basename(image)) for image in listing.images)


def _file_name(url: str, local_names: frozenset[str]) -> str:
    """Return the path in `url`. If only the file from before the upload is among `local_names`, return its name."""
    path = unquote(url.partition("?d=")[2]) if "?d=" in url else url.partition("?")[0]
    name = posixpath.basename(path)
    spellings = (name, unquote(name), _UPLOAD_PREFIX.sub("", unquote(name)), _UPLOAD_PREFIX.sub("", name))
    return posixpath.join(
        posixpath.dirname(path), next((each for each in spellings if normalize_path(each) in local_names), name)
    )


def _label(region: JsonObject) -> str:
    lists = [value for key, value in region.items() if key.endswith("labels") and isinstance(value, list)]
    return label_of(next((value[0] for value in lists if value), None)) if lists else DEFAULT_CLASS


def _box(region: JsonObject) -> list[float] | None:
    """Return the normalized xyxy box. A rotation is about (x, y), in pixels, so it needs the image's aspect ratio."""
    if "points" in region:
        return [value / 100 for value in bounding_box(flatten_numbers(region["points"]))]
    if not region.keys() & {"height", "radiusX"}:
        return None  # This is a keypoint or a brush mask.
    x, y, image_width, image_height = numbers_of(region, "x", "y", "original_width", "original_height")
    degrees = parse_number(region.get("rotation") or 0) % 360
    aspect = 1.0 if not degrees else image_width / image_height if image_width > 0 < image_height else math.nan
    if "radiusX" in region:
        radius_x, radius_y = numbers_of(region, "radiusX", "radiusY")
        left, top, right, bottom = ellipse_box(0, 0, radius_x * aspect, radius_y, degrees)
    else:
        width, height = numbers_of(region, "width", "height")
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        corners = [(u, v) for u in (0, width * aspect) for v in (0, height)]
        left, top, right, bottom = bounding_box([w for u, v in corners for w in (u * cos - v * sin, u * sin + v * cos)])
    aspect = aspect or math.nan
    return [(x + left / aspect) / 100, (y + top) / 100, (x + right / aspect) / 100, (y + bottom) / 100]


FORMAT = RecordFormat("Label Studio JSON", (".json",), _recognizes, _parse, exif_rule="upright")
