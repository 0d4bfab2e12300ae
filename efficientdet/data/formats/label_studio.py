"""Label Studio's JSON and JSON-MIN exports: a list of tasks, whose regions are in percent of the upright image."""

import math
import posixpath
import re
from collections import Counter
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
from efficientdet.data.index.file_listing import FileListing, stem_key, stem_of, suffix_of
from efficientdet.data.index.name_matching import match_stems, path_in_url
from efficientdet.data.index.problems import ProblemList
from efficientdet.errors import InputError

_REGION_KEY = re.compile(r'"(?:(?:rectangle|polygon|ellipse)labels|from_name|was_cancelled|total_annotations)"\s*:')
_GEOMETRY_KEYS = {"x", "points", "rle", "vertices", "imageDataURL"}
_SHAPE_KEYS = ("x", "y", "width", "height", "radiusX", "radiusY", "rotation", "points", "rle", "item_index")
# The keys of a task in JSON-MIN that are not those of a control.
_TASK_KEYS = {"id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement"}


def _recognizes(head: str) -> bool:
    is_minimal = '"original_width"' in head and '"annotation_id"' in head
    return head.lstrip().startswith(("[", "{")) and (is_minimal or bool(_REGION_KEY.search(head)))


def _parse(listing: FileListing, file: str) -> Document:
    path = listing.root / file
    document = parse_json(read_text(path), path)
    tasks = as_objects([document] if isinstance(document, dict) else document, path, "the file")
    images: dict[str, ImageRecord] = {}
    repeated, without_class = [], []
    unused: dict[str, None] = {}
    for number, task in enumerate(tasks, 1):
        annotations = _annotations(task, path)
        if not annotations:
            continue  # Nobody has labeled it yet, so it is not a background image.
        regions = annotations[-1]
        if any("sequence" in region for region in regions):
            raise InputError(f"{path}: Label Studio's video tracks are not supported. Label the frames as images.")
        for url, own in _regions_by_image(task, regions, f"{path}, task {number}").items():
            if len(annotations) > 1 or url in images:
                repeated.append(url)
            images[url] = ImageRecord(_file_name(url))
            for position, region in enumerate(own, 1):
                label, *others = _classes(region) or [DEFAULT_CLASS]
                images[url].boxes.append(BoxRecord(label, _box(region), position))
                unused |= dict.fromkeys(f"{other} on {label}" for other in others)
                if not _classes(region):
                    without_class.append(f"task {number}, region {position}{_describe_controls(task)}")
    _use_local_names(listing, list(images.values()))
    problems = ProblemList(str(path))
    message = "images have several annotations, and the one marked as ground truth or else the last one is used"
    problems.add("several_annotations", message, dict.fromkeys(repeated), severity="note")
    message = "regions have several labels or choices, and only the first is their class"
    problems.add("unused_value", message, unused, severity="note")
    problems.add(
        "no_categories",
        f"regions have no label, so they get the class {DEFAULT_CLASS!r}",
        without_class,
        "If their classes are choices per region, export as JSON. JSON-MIN does not say which region has which.",
    )
    return Document(list(images.values()), "normalized xyxy", position_name="region", problems=problems)


def _annotations(task: JsonObject, path: Path) -> list[list[JsonObject]]:
    """Return the regions of each submitted annotation, with the preferred annotation last. Predictions are left out."""
    if not isinstance(task.get("data"), dict):  # JSON-MIN has one entry per annotation, with a list for each tool.
        regions = _minimal_regions(task)
        return [regions] if regions or task.get("annotation_id") else []
    annotations = as_objects(first_value(task, "annotations", "completions"), path, "`annotations`")
    submitted = [each for each in annotations if not is_true(first_value(each, "was_cancelled", "skipped"))]
    submitted.sort(key=lambda each: (is_true(each.get("ground_truth")), str(each.get("created_at") or "")))
    return [_regions(as_objects(each.get("result"), path, "`result`")) for each in submitted]


def _minimal_regions(task: JsonObject) -> list[JsonObject]:
    """JSON-MIN has no region ids. Two controls may list a shape and its labels, with equal coordinates."""
    regions: dict[tuple[str, int], JsonObject] = {}
    for control in task.values():
        seen: Counter[str] = Counter()
        for each in map(as_object, control if isinstance(control, list) else ()):
            if each.keys() & {*_GEOMETRY_KEYS, "sequence"}:
                shape = str([each.get(key) for key in _SHAPE_KEYS])
                seen[shape] += 1
                _update_region(regions.setdefault((shape, seen[shape]), {}), each)
    return list(regions.values())


def _regions(results: list[JsonObject]) -> list[JsonObject]:
    """A region's shape, its label and its other attributes may be separate results with the same id."""
    regions: dict[object, JsonObject] = {}
    for number, result in enumerate(results):
        region = regions.setdefault(str(result.get("id") or "") or number, {})
        _update_region(region, result | as_object(result.get("value")))
    return [region for region in regions.values() if region.keys() & {*_GEOMETRY_KEYS, "sequence"}]


def _update_region(region: JsonObject, values: JsonObject) -> None:
    """Two controls of one kind write their labels under the same key. Both are kept."""
    for key, value in values.items():
        is_second_list = _holds_classes(key, value) and isinstance(region.get(key), list)
        region[key] = region[key] + value if is_second_list else value


def _holds_classes(key: str, value: Any) -> bool:
    return isinstance(value, list) and (key.endswith("labels") or key in ("choices", "taxonomy"))


def _classes(region: JsonObject) -> list[str]:
    """Return the labels of `region`, and then its choices. A taxonomy's value is a path, which ends in the class."""
    keys = sorted(
        (key for key, value in region.items() if _holds_classes(key, value)), key=lambda key: "labels" not in key
    )
    values = (each for key in keys for each in region[key])
    return list(dict.fromkeys(label_of(each[-1] if isinstance(each, list) and each else each) for each in values))


def _describe_controls(task: JsonObject) -> str:
    """Name the other values of a task in JSON-MIN, one of which may hold the classes."""
    if isinstance(task.get("data"), dict):
        return ""
    keys = [key for key in task if key not in _TASK_KEYS and key not in _image_urls(task)]
    return f" (the task has {', '.join(keys):.200})"


def _image_urls(task: JsonObject) -> dict[str, list[str]]:
    """Return the values of `task` that name images, by their keys. The labeling configuration chooses those."""
    data = as_object(task.get("data")) or task
    lists: dict[str, list[Any]] = {key: value if isinstance(value, list) else [value] for key, value in data.items()}
    texts = {key: urls for key, urls in lists.items() if urls and all(isinstance(url, str) for url in urls)}
    return {
        key: urls for key, urls in texts.items() if key == "image" or suffix_of(_file_name(urls[0])) in IMAGE_SUFFIXES
    }


def _regions_by_image(task: JsonObject, regions: list[JsonObject], where: str) -> dict[str, list[JsonObject]]:
    """A task may show several images. A region names the element that it is on, which is often named as its key."""
    urls = _image_urls(task)
    targets = [str(region.get("to_name")) for region in regions]
    if len(urls) > 1 and targets and urls.keys() >= set(targets):
        keys = targets
    elif len(urls) == 1 or ("image" in urls and len(set(targets)) < 2):
        targets = ["image" if "image" in urls else next(iter(urls))]
        keys = targets * len(regions)
    else:
        raise InputError(
            f"{where}: its data names {len(urls)} images. Name the key of the labeled one `image`, or give each "
            "<Image> the name of its key."
        )
    by_image: dict[str, list[JsonObject]] = {}
    for key in dict.fromkeys(targets):
        for item, url in enumerate(urls[key]):
            own = (region for region, on in zip(regions, keys, strict=True) if on == key)
            by_image[url] = [region for region in own if (region.get("item_index") or 0) == item]
    return by_image


def _file_name(url: str) -> str:
    return path_in_url(url).partition("?")[0]


def _use_local_names(listing: FileListing, images: list[ImageRecord]) -> None:
    """Name `images` as their files from before the upload, so that their ids do not depend on the upload."""
    local = _local_stems(listing)
    if all(stem_key(image.name) in local for image in images):
        return
    # A file for each task would make this quadratic, so one task is compared only with the files that end like it.
    candidates = local.values() if len(images) > 1 else _without_prefix(images[0].name, local)
    stems = match_stems((image.name for image in images), candidates)
    for image in images:
        key = stem_key(image.name)
        if stems.get(key, key) != key:
            image.name = posixpath.join(
                posixpath.dirname(image.name), stem_of(local[stems[key]]) + suffix_of(image.name)
            )


def _without_prefix(name: str, local: dict[str, str]) -> list[str]:
    keys = {stem_key(name), stem_key(unquote(name))}
    return [local[key[start:]] for key in keys for start in range(len(key)) if key[start:] in local]


@lru_cache(maxsize=1)  # There may be a file for each task.
def _local_stems(listing: FileListing) -> dict[str, str]:
    return {stem_key(image): image for image in listing.images}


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
