"""Finding COCO JSON files, as COCO itself, Roboflow, CVAT, Label Studio, FiftyOne and converters lay them out."""

import json
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from efficientdet.common.files import read_text
from efficientdet.data.file_listing import FileListing, infer_split, is_named_as_split, stem_of
from efficientdet.data.formats.coco_segmentation import segmentation_to_box
from efficientdet.data.formats.raw_annotations import (
    MAX_NAME_LENGTH,
    NO_BOX,
    AnnotationSource,
    RawAnnotations,
    declared_sizes,
    normalize_class_name,
    parse_number,
)
from efficientdet.data.ids import EXCLUDED, Id, as_id, lookup_ids
from efficientdet.data.problems import Problems
from efficientdet.errors import InputError

MAX_FILES_SNIFFED = 200  # more JSON files than this in a folder are one an image, not one a split
_SNIFFED_BYTES = 1 << 16
_LAYOUT_OF_NAME = {"_annotations.coco": "Roboflow", "result": "Label Studio", "labels": "FiftyOne"}
_OTHER_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")
_COCO_KEY = re.compile(rb'"(images|annotations|categories)"\s*:\s*\[')


def find(tree: FileListing) -> list[AnnotationSource]:
    files = _candidates(tree)
    found = [file for file in files if _is_surely_named(file) or _looks_like_coco(tree, file)]
    found = [file for file in found if not stem_of(file).startswith(_OTHER_TASKS)] or found
    if found:  # a damaged val.json must be refused, not passed over for a held-out share
        roles = {infer_split(file) for file in found} | {None}
        kin = {posixpath.dirname(file) for file in found}, {posixpath.basename(file) for file in found}
        found += [
            file
            for file in files
            if infer_split(file) not in roles
            and (posixpath.basename(file) in kin[1] or (posixpath.dirname(file) in kin[0] and is_named_as_split(file)))
        ]
    return [source_of(tree, file) for file in found]


def find_any_json(tree: FileListing) -> list[AnnotationSource]:
    """The last resort. Reading the file either works or says what it is instead."""
    return [source_of(tree, file) for file in tree.files(".json")[:1]]


def source_of(tree: FileListing, file: str) -> AnnotationSource:
    folder, stem = posixpath.dirname(file), stem_of(file)
    name = re.sub(r"(?i)^instances_", "", stem)
    if folder and (stem in _LAYOUT_OF_NAME or (infer_split(folder) and not infer_split(stem))):
        name = re.sub(r"(?i)/annotations$", "", folder)
    above = posixpath.dirname(folder)
    homes = [
        posixpath.join(base, *inner)
        for base in (folder, above)
        for inner in ([name], ["images", name], [name, "images"])
    ]
    homes += [posixpath.join(base, inner).rstrip("/") for base in (folder, above) for inner in ("", "data", "images")]
    folders = tuple(home for home in dict.fromkeys(homes) if home in tree.folders)
    layout = _LAYOUT_OF_NAME.get(stem, "CVAT" if name in ("default", "Train", "Validation", "Test") else "COCO")
    layout = layout if layout == "COCO" else f"COCO ({layout})"
    read, empty = partial(read_coco, tree.root / file), partial(is_empty, tree.root / file)
    return AnnotationSource(layout, name, infer_split(file), file, folders, read, is_empty=empty)


def _is_surely_named(file: str) -> bool:
    return stem_of(file).lower().startswith(("instances_", "_annotations.coco"))


def _candidates(tree: FileListing) -> list[str]:
    """The JSON files that may hold a split. A converter leaves its output among labelme's files, one an image."""
    files = tree.files(".json")
    if len(files) <= MAX_FILES_SNIFFED:
        return files
    pictured = set(map(stem_of, tree.images))
    others = [file for file in files if stem_of(file) not in pictured]
    in_folder = Counter(map(posixpath.dirname, others))
    uncrowded = {file for file in others if in_folder[posixpath.dirname(file)] <= MAX_FILES_SNIFFED}
    return [file for file in files if file in uncrowded or _is_surely_named(file) or is_named_as_split(file)]


def _looks_like_coco(tree: FileListing, file: str) -> bool:
    try:
        with (tree.root / file).open("rb") as stream:
            ends = stream.read(_SNIFFED_BYTES)
            size = stream.seek(0, 2)
            stream.seek(max(0, size - _SNIFFED_BYTES))
            ends += stream.read()
    except OSError:
        return True  # reading it will say why it cannot be read
    ends = ends.replace(b"\0", b"")  # UTF-16
    keys = set(_COCO_KEY.findall(ends))
    if size <= 2 * _SNIFFED_BYTES:  # seen whole: Label Studio's notes.json, beside YOLO labels, has only categories
        keys.discard(b"categories")
    return bool(keys) and not ends.lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").startswith(b"[")


Entry = dict[str, Any]

_POLYGONS = re.compile(r'"segmentation"\s*:\s*\[[^"{}]*\]')
_NAME_KEYS = ("file_name", "filename", "path", "coco_url")
_MAX_EMPTY_BYTES = 1 << 20  # of a file that lists only categories


def read_coco(path: Path, problems: Problems) -> RawAnnotations:
    document = _parse(path, with_polygons=False)
    listed, annotations, categories = (_entries(path, document, key) for key in ("images", "annotations", "categories"))
    if not listed:
        raise InputError(f"{path}: lists no `images`. Export the dataset again as COCO JSON.")
    ids, names, sizes = _images(path, listed)
    image_ids = [each.get("image_id") for each in annotations]
    images = lookup_ids(((each, place) for place, each in enumerate(ids)), image_ids)

    wanted = [each.get("category_id") for each in annotations]
    if not categories:
        categories = _categories_from_ids(path, wanted, problems)
    classes, category_ids, others, parents = _classes(path, categories, wanted, problems)
    if len(classes) == 1:
        wanted = [category_ids[0] if each is None else each for each in wanted]
    labels = lookup_ids([*others, *((each, label) for label, each in enumerate(category_ids))], wanted)

    def describe(row: int) -> str:
        own_id = as_id(annotations[row].get("id"))
        where = names[images[row]] if images[row] >= 0 else f"image_id {image_ids[row]!r:.60}"
        what = "" if labels[row] >= 0 else f", category_id {wanted[row]!r:.60}"
        return f"annotation {f'number {row + 1}' if own_id is None else f'{own_id!s:.60}'} ({where}{what})"

    return RawAnnotations(
        names, ids, sizes, classes, category_ids, images, labels,
        _boxes(path, annotations), "xywh", describe,
        areas=_numbers([each.get("area") for each in annotations]),
        crowd=np.array([bool(flag) and _is_set(flag) for flag in (each.get("iscrowd") for each in annotations)], bool),
        turns=_turns(annotations),
        parents=parents,
        other_categories=others + [(each, EXCLUDED) for each in _unmatched(wanted, labels)],
        unlisted_ids=_unmatched(image_ids, images),
    )  # fmt: skip


def is_empty(path: Path) -> bool:
    try:
        if path.stat().st_size > _MAX_EMPTY_BYTES:
            return False
        document = _parse(path, with_polygons=False)
    except (OSError, InputError):
        return False  # reading it will say what is wrong
    return not (document["images"] or document.get("annotations"))


def _parse(path: Path, *, with_polygons: bool) -> Entry:
    """Polygons are most of a large file, and skipping them is far quicker than parsing them."""
    text = read_text(path) if with_polygons else _POLYGONS.sub('"segmentation":1', read_text(path))
    try:
        document = json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        if not with_polygons:
            return _parse(path, with_polygons=True)  # for the true line and column
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: {_syntax_fault(error)}. Export it again."
        ) from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}: the JSON is nested too deeply, or has a number that is too long.") from error
    first = document[0] if isinstance(document, list) and document else document
    keys = first.keys() if isinstance(first, dict) else set()
    if isinstance(document, dict) and "images" in keys:
        return document
    if isinstance(document, list) and keys & {"score", "bbox"}:
        raise InputError(f"{path}: a results file (detections), not annotations. Score it with `eval --results`.")
    if "shapes" in keys:
        raise InputError(f"{path}: labelme's own format, one file an image. Convert the folder to COCO JSON.")
    raise InputError(
        f"{path}: not COCO annotations, which have lists of `images`, `annotations` and `categories`. "
        "Export the dataset as COCO JSON, Pascal VOC or YOLO."
    )


def _syntax_fault(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].strip()
    if not before and not after:
        return "the file is empty"
    if error.msg.startswith("Unterminated") or (len(after) < 8 and not after.endswith(("}", "]"))):
        return "the JSON is cut off"
    if before.endswith(",") and after.startswith(("}", "]")):
        return "not valid JSON (a comma before a closing bracket)"
    return f"not valid JSON ({error.msg}, at {after[:20]!r})"


def _entries(path: Path, document: Entry, key: str) -> list[Entry]:
    entries = document.get(key) or []
    if not isinstance(entries, list):
        raise InputError(f"{path}: `{key}` must be a list, as in COCO's own files.")
    for place, entry in enumerate(entries):
        if not isinstance(entry, dict) and entry is not None:
            raise InputError(f"{path}: entry {place + 1} of `{key}` is {entry!r:.60}, not an object with keys.")
    return [entry for entry in entries if entry]


def _own_id(path: Path, entry: Entry, kind: str, place: int) -> Id:
    found = as_id(entry.get("id"))
    if found is None or len(str(found)) > MAX_NAME_LENGTH:
        raise InputError(f"{path}: {kind} number {place + 1} needs an `id`: a number or a short text.")
    return found


def _images(path: Path, listed: list[Entry]) -> tuple[list[Id], list[str], np.ndarray]:
    names: dict[Id, str] = {}
    sizes: list[Any] = []
    for place, entry in enumerate(listed):
        image_id = _own_id(path, entry, "image", place)
        name = str(next(filter(None, map(entry.get, _NAME_KEYS)), ""))
        if len(name) > MAX_NAME_LENGTH:
            raise InputError(f"{path}: the file_name of image {image_id!r} is over {MAX_NAME_LENGTH} characters.")
        if image_id not in names:
            names[image_id] = name
            sizes += entry.get("width"), entry.get("height")
        elif names[image_id] != name:
            raise InputError(
                f"{path}: image id {image_id!r} is given to both {names[image_id]!r} and {name!r}, so its boxes could "
                "belong to either. Give each image an id of its own."
            )
    return list(names), list(names.values()), declared_sizes(_numbers(sizes))


def _categories_from_ids(path: Path, wanted: list[Any], problems: Problems) -> list[Entry]:
    ids = [each for each in dict.fromkeys(map(as_id, wanted)) if each is not None]
    if wanted and not ids:
        raise InputError(
            f"{path}: has no `categories`, and its annotations have no `category_id`. "
            "Give each box a class in the labeling tool and export again."
        )
    problems.add("no_categories", "no `categories`, so classes are named by their ids", map(str, ids))
    return [{"id": each} for each in ids]


def _classes(
    path: Path, categories: list[Entry], wanted: list[Any], problems: Problems
) -> tuple[list[str], list[Id], list[tuple[Id, int]], list[str]]:
    """Class names in the order of their ids, the id of each, their further ids, and which are others' parents."""
    names: dict[Id, str] = {}
    parents, repeated = set(), []
    for place, entry in enumerate(categories):
        category_id = _own_id(path, entry, "category", place)
        name = normalize_class_name("" if entry.get("name") is None else entry["name"]) or str(category_id)
        if category_id in names:
            repeated.append(name)
        if names.setdefault(category_id, name) != name:
            raise InputError(
                f"{path}: category id {category_id!r} is given to both {names[category_id]!r} and {name!r}. "
                "Give each class an id of its own."
            )
        if entry.get("supercategory") is not None and normalize_class_name(entry["supercategory"]) != name:
            parents.add(normalize_class_name(entry["supercategory"]))
    ids = sorted(names, key=lambda each: np.nan_to_num(parse_number(each), nan=np.inf))
    used = set(lookup_ids(((each, place) for place, each in enumerate(ids)), wanted).tolist())
    own: dict[str, int] = {}
    for place in sorted(range(len(ids)), key=lambda place: place not in used):  # Roboflow's parent may share a name
        own.setdefault(names[ids[place]], place)
    labels = {name: label for label, name in enumerate(sorted(own, key=own.__getitem__))}
    others = [(each, labels[names[each]]) for place, each in enumerate(ids) if own[names[each]] != place]
    repeated += [names[each] for each, _ in others]
    problems.add(
        "repeated_category", "categories listed more than once are one class", dict.fromkeys(repeated), "", "note"
    )
    return list(labels), [ids[own[name]] for name in labels], others, [name for name in labels if name in parents]


def _unmatched(values: Sequence[object], found: np.ndarray) -> list[Id]:
    ids = dict.fromkeys(as_id(values[row]) for row in np.flatnonzero(found < 0).tolist())
    return [each for each in ids if each is not None and len(str(each)) <= MAX_NAME_LENGTH]


def _numbers(values: list[Any]) -> np.ndarray:
    return np.array([value if type(value) is float else parse_number(value) for value in values], np.float64)


def _boxes(path: Path, annotations: list[Entry]) -> np.ndarray:
    values: list[Any] = [each.get("bbox") for each in annotations]
    try:
        boxes = np.array(values, np.float64).reshape(len(values), 4)
    except (ValueError, TypeError, OverflowError):
        boxes = np.array([_box(value) for value in values], np.float64)
    boxless = np.flatnonzero(np.isnan(boxes).all(1) | ~boxes.any(1)).tolist()
    if outlined := [row for row in boxless if annotations[row].get("segmentation")]:
        whole = _entries(path, _parse(path, with_polygons=True), "annotations")
        for row in outlined:
            left, top, right, bottom = segmentation_to_box(whole[row]["segmentation"])
            boxes[row] = left, top, right - left, bottom - top
    return boxes


def _box(value: Any) -> list[float]:
    if isinstance(value, str):
        value = re.split(r"[\s,;]+", value.strip("[]() "))
    elif isinstance(value, dict):
        value = [value.get(key, value.get(key[0])) for key in ("x", "y", "width", "height")]
    elif isinstance(value, list) and len(value) == 1:
        value = value[0]
    return [parse_number(each) for each in value] if isinstance(value, list) and len(value) == 4 else NO_BOX


def _turns(annotations: list[Entry]) -> np.ndarray:
    """CVAT writes a turned box as it was before turning, with the angle among its attributes."""
    attributes = (each.get("attributes") for each in annotations)
    return _numbers([each.get("rotation") if isinstance(each, dict) else 0.0 for each in attributes])


def _is_set(flag: Any) -> bool:
    return parse_number(flag) > 0 or str(flag).strip().lower() in ("true", "yes")
