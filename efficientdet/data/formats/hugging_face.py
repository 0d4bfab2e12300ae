"""Hugging Face's ImageFolder: metadata.jsonl has one line per image, with `objects` whose boxes are xywh in pixels."""

import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from efficientdet.common.files import read_text
from efficientdet.config.yaml_loader import parse_yaml
from efficientdet.data.formats.json_files import (
    JsonObject,
    as_object,
    first_value,
    flatten_numbers,
    numbers_of,
    parse_json,
)
from efficientdet.data.formats.raw_annotations import NAN_BOX, is_true
from efficientdet.data.formats.record_format import RecordFormat
from efficientdet.data.formats.records import DEFAULT_CLASS, BoxRecord, Document, ImageRecord, label_of
from efficientdet.data.index.file_listing import FileListing
from efficientdet.data.index.problems import ProblemList
from efficientdet.errors import InputError

_BOX_KEYS = ("bbox", "bboxes", "boxes")
_CLASS_KEYS = (
    *("category_name", "category", "categories", "label", "labels", "category_id", "class", "classes"),
    *("class_name", "class_names", "class_labels", "name", "names"),
    *("category_ids", "class_id", "class_ids", "label_id"),
)
_FRONT_MATTER = re.compile(r"(?s)---\r?\n(.*?)\n---")


def _recognizes(head: str) -> bool:
    return bool(re.search(r'file_name"\s*:', head) and re.search(r'"(bbox|bboxes|boxes)"\s*:', head))


def _parse(listing: FileListing, file: str) -> Document:
    path = listing.root / file
    classes = _classes_of_dataset_card(listing, posixpath.dirname(file))
    name_of_number = {str(number): name for number, name in enumerate(classes)}
    images = []
    without_class = []
    unused: dict[str, None] = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", read_text(path)), 1):
        if not line.strip():
            continue
        entry = as_object(parse_json(line, path, number))
        name = entry.get("file_name") or next((entry[key] for key in entry if key.endswith("_file_name")), None)
        if not name:
            raise InputError(f"{path}, line {number}: has no `file_name`. Each line must name its image.")
        image = ImageRecord(str(name), size=numbers_of(entry, "width", "height"))
        for each in _objects(entry, f"{path}, line {number}"):
            box = flatten_numbers(first_value(each, *_BOX_KEYS))
            label = label_of(first_value(each, *_CLASS_KEYS)) if each.keys() & _CLASS_KEYS else DEFAULT_CLASS
            without_class += [] if each.keys() & _CLASS_KEYS else [f"line {number}"]
            label = label if label in classes else name_of_number.get(label, label)
            unused |= dict.fromkeys([key for key in _CLASS_KEYS if each.get(key) is not None][1:])
            crowd = is_true(each.get("iscrowd"))
            image.boxes.append(BoxRecord(label, box if len(box) == 4 else NAN_BOX, number, crowd=crowd))
        images.append(image)
    problems = ProblemList(str(path))
    message = f"boxes have no `category`, so they get the class {DEFAULT_CLASS!r}"
    problems.add("no_categories", message, without_class, "To give them classes, add `category` to `objects`.")
    message = "objects have several keys that could be their class, and these are not used"
    problems.add("unused_value", message, unused, severity="note")
    undeclared = sorted({box.label for image in images for box in image.boxes} - {*classes, ""}) if classes else []
    problems.add("undeclared_class", "classes that README.md does not list are used as they are written", undeclared)
    return Document(images, "xywh", list(classes), first_id=0, position_name="line", problems=problems)


def _objects(entry: JsonObject, where: str) -> list[JsonObject]:
    """The objects are a list of JSON objects, or one JSON object of parallel lists."""
    objects = first_value(entry, "objects", "annotations") or entry
    if isinstance(objects, list):
        return list(map(as_object, objects))
    columns = {key: objects[key] for key in (*_BOX_KEYS, *_CLASS_KEYS, "iscrowd") if key in as_object(objects)}
    if objects is entry:
        columns.pop("name", None)  # Here it is the name of the image.
    if not first_value(columns, *_BOX_KEYS):
        if isinstance(objects, dict) and (objects is entry or objects.keys() & _BOX_KEYS):
            return []
        raise InputError(f"{where}: `objects` has no `bbox`. Give a list of [x, y, width, height] in pixels.")
    if not all(isinstance(each, list) for each in columns.values()) or len(set(map(len, columns.values()))) > 1:
        raise InputError(f"{where}: {' and '.join(columns)} must be lists of the same length, with one entry per box.")
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _classes_of_dataset_card(listing: FileListing, folder: str) -> dict[str, None]:
    """Return the names of the class numbers, in order, if the README.md in or above `folder` declares them."""
    cards = [
        file
        for file in listing.files(".md")
        if posixpath.basename(file) == "README.md" and f"{folder}/".startswith(file.removesuffix("README.md"))
    ]
    for file in sorted(cards, key=len, reverse=True):
        if "class_label" in listing.head(file) and (match := _FRONT_MATTER.match(read_text(listing.root / file))):
            for names in _class_labels(parse_yaml("\n" + match[1], Path(listing.full_path(file)))):
                ordered = [names.get(str(number)) for number in range(len(names))] if isinstance(names, dict) else names
                classes = dict.fromkeys(label_of(name) for name in ordered)
                if len(classes) == len(ordered) and "" not in classes:
                    return classes
    return {}


def _class_labels(value: Any, feature: object = None) -> Iterator[list[Any] | JsonObject]:
    """Yield the `names` of each `class_label` that describes the class of an object."""
    if isinstance(value, dict):
        names = as_object(value.get("class_label")).get("names")
        if feature in _CLASS_KEYS and isinstance(names, list | dict):
            yield names
        feature = value.get("name", feature)
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _class_labels(child, feature)


FORMAT = RecordFormat("Hugging Face ImageFolder", (".jsonl",), _recognizes, _parse)
