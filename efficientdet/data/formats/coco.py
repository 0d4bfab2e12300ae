"""Finding and reading COCO JSON files, as COCO, Roboflow, CVAT, Label Studio, FiftyOne and converters write them."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from efficientdet.common.files import read_text
from efficientdet.data.formats.coco_segmentation import segmentation_to_box
from efficientdet.data.formats.json_files import JsonObject, as_object, as_objects, parse_json
from efficientdet.data.formats.raw_annotations import (
    MAX_NAME_LENGTH,
    NAN_BOX,
    AnnotationSource,
    RawAnnotations,
    clean_image_sizes,
    is_true,
    normalize_class_name,
    parse_number,
)
from efficientdet.data.formats.split_folders import correct_splits
from efficientdet.data.index.file_listing import (
    SNIFF_BYTES,
    FileListing,
    decode_leniently,
    infer_split,
    is_named_as_split,
    stem_of,
)
from efficientdet.data.index.ids import EXCLUDED, Id, as_id, lookup_ids
from efficientdet.data.index.problems import ProblemList
from efficientdet.errors import InputError

MAX_FILES_SNIFFED = 200  # A folder with more JSON files than this has one per image, and not one per split.
_MAX_EMPTY_SPLIT_BYTES = 1 << 20  # of a file that lists only categories
_TOOL_OF_STEM = {"_annotations.coco": "Roboflow", "result": "Label Studio", "labels": "FiftyOne"}
_OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")
_FILE_NAME_KEYS = ("file_name", "filename", "path", "coco_url")
_COCO_KEY = re.compile(r'"(images|annotations|categories)"\s*:\s*\[')
_COCO_FIELD = re.compile(r'"(image_id|category_id|coco_url|supercategory|iscrowd|segmentation)"\s*:')
_IMAGE_FIELDS = tuple(re.compile(rf'"{key}"\s*:') for key in ("file_name", "id", "height"))
_ANNOTATION_NAME = re.compile(r"(?i)(^|/)_?annotations?[/._]|coco[^/]*$|(^|/)(result|labels)\.json$")
_UNREAD_KEYS = frozenset({"ignore", "angle", "theta", "rotation"})  # They would change what a box means.
CVAT_ATTRIBUTES = frozenset({"occluded", "rotation", "track_id", "keyframe", "is_crowd"})  # It adds these itself.
_MIN_MASKS = 10  # If so many masks are most of a file, they are not crowds.
_POLYGONS = re.compile(r'"segmentation"\s*:\s*\[[^"{}]*\]')


def find(listing: FileListing) -> list[AnnotationSource]:
    """Return a source for each COCO annotation file in `listing`."""
    candidates = _candidate_files(listing)
    files = [file for file in candidates if _has_coco_name(file) or looks_like_coco(listing.root / file)]
    files = [file for file in files if not stem_of(file).startswith(_OTHER_TASK_PREFIXES)] or files
    # A damaged val.json must give an error. Otherwise training would silently hold out images instead.
    splits = {infer_split(file) for file in files} | {None}
    folders, names = set(map(posixpath.dirname, files)), set(map(posixpath.basename, files))
    files += [
        file
        for file in candidates
        if infer_split(file) not in splits
        and (posixpath.basename(file) in names or (posixpath.dirname(file) in folders and is_named_as_split(file)))
    ]
    return correct_splits(listing, [make_source(listing, file) for file in files])


def find_damaged(listing: FileListing) -> list[AnnotationSource]:
    """As a last resort, return a JSON file that is named like annotations and is invalid, or that has COCO's lists."""
    for file in _candidate_files(listing)[:MAX_FILES_SNIFFED]:
        try:
            document = as_object(parse_json(read_text(listing.root / file), listing.root / file))
            is_coco = {"images", "annotations"} <= document.keys()
        except InputError:  # Reading it will report the error.
            is_coco = is_named_as_split(file) or _ANNOTATION_NAME.search(file) is not None
        if is_coco:
            return [make_source(listing, file)]
    return []


def make_source(listing: FileListing, file: str) -> AnnotationSource:
    """Describe the COCO JSON `file` of `listing`: its name, its split, and where its images are likely to be."""
    folder, stem = posixpath.dirname(file), stem_of(file)
    name = re.sub(r"(?i)^instances_", "", stem)
    if folder and (stem in _TOOL_OF_STEM or (infer_split(folder) and not infer_split(stem))):
        name = re.sub(r"(?i)/annotations$", "", folder)
    bases = (folder, posixpath.dirname(folder))
    guesses = [posixpath.join(base, *inner) for base in bases for inner in ([name], ["images", name], [name, "images"])]
    guesses += [posixpath.join(base, inner).rstrip("/") for base in bases for inner in ("", "data", "images")]
    tool = _TOOL_OF_STEM.get(stem, "CVAT" if name in ("default", "Train", "Validation", "Test") else None)
    return AnnotationSource(
        layout=f"COCO ({tool})" if tool else "COCO",
        name=name,
        split=infer_split(file),
        file=file,
        image_folders=tuple(guess for guess in dict.fromkeys(guesses) if guess in listing.folders),
        read=partial(_read, listing, file),
        is_empty=partial(_is_empty, listing.root / file),
    )


def _has_coco_name(file: str) -> bool:
    return stem_of(file).lower().startswith(("instances_", "_annotations.coco"))


def _candidate_files(listing: FileListing) -> list[str]:
    """Return the JSON files that may hold a split. A converter may leave one among labelme's per-image files."""
    files = listing.files(".json")
    if len(files) <= MAX_FILES_SNIFFED:
        return files
    image_stems = set(map(stem_of, listing.images))
    others = [file for file in files if stem_of(file) not in image_stems]
    folder_counts = Counter(map(posixpath.dirname, others))
    in_small_folders = {file for file in others if folder_counts[posixpath.dirname(file)] <= MAX_FILES_SNIFFED}
    return [file for file in files if file in in_small_folders or _has_coco_name(file) or is_named_as_split(file)]


def looks_like_coco(path: Path) -> bool:
    """Return whether COCO's keys are at the start or at the end of the file `path`."""
    try:
        with path.open("rb") as file:
            start = file.read(SNIFF_BYTES)
            size = file.seek(0, 2)
            file.seek(max(0, size - SNIFF_BYTES))
            text = decode_leniently(start + file.read())
    except OSError:
        return True  # Reading it will report the error.
    keys = set(_COCO_KEY.findall(text))
    if size <= 2 * SNIFF_BYTES:  # All of it was seen. Label Studio's notes.json for YOLO has only categories.
        keys.discard("categories")
    has_fields = _COCO_FIELD.search(text) or all(field.search(text) for field in _IMAGE_FIELDS)
    return bool({"images", "annotations"} <= keys or (keys and has_fields)) and not text.lstrip().startswith("[")


def _read(listing: FileListing, file: str, problems: ProblemList) -> RawAnnotations:
    path = listing.root / file
    document = _load_json(path, with_polygons=False)
    images, annotations, categories = (
        _get_list(path, document, key) for key in ("images", "annotations", "categories")
    )
    if not images:
        raise InputError(f"{path}: lists no `images`. Export the dataset again as COCO JSON.")
    image_ids, file_names, sizes = _parse_images(path, images)
    box_image_ids = [each.get("image_id") for each in annotations]
    image_indices = lookup_ids(((each, i) for i, each in enumerate(image_ids)), box_image_ids)

    box_category_ids = [each.get("category_id") for each in annotations]
    categories = categories or _categories_from_ids(path, box_category_ids, problems)
    classes, category_ids, extra, supercategories = _parse_categories(path, categories, box_category_ids, problems)
    if len(classes) == 1:
        box_category_ids = [category_ids[0] if each is None else each for each in box_category_ids]
    labels = lookup_ids([*extra, *((each, label) for label, each in enumerate(category_ids))], box_category_ids)

    # Label Studio declares a photo's stored size, and scales polygons to it. Its rectangles are in upright pixels.
    is_label_studio = as_object(document.get("info")).get("contributor") == "Label Studio"
    with_polygons = _get_list(path, _load_json(path, with_polygons=True), "annotations") if is_label_studio else []

    def describe_box(row: int) -> str:
        box_id = as_id(annotations[row].get("id"))
        image = file_names[image_indices[row]] if image_indices[row] >= 0 else f"image_id {box_image_ids[row]!r:.60}"
        category = "" if labels[row] >= 0 else f", category_id {box_category_ids[row]!r:.60}"
        return f"annotation {f'number {row + 1}' if box_id is None else f'{box_id!s:.60}'} ({image}{category})"

    crowd = np.array([is_true(each.get("iscrowd")) for each in annotations], bool)
    masks = [] if listing.legacy_splits else _masks_marked_as_crowds(annotations, crowd)
    crowd[masks] = False
    message = "masks have `iscrowd`, which CVAT and other tools set for every mask, and are used as single objects"
    problems.add("mask_as_crowd", message, map(describe_box, masks), "To keep a crowd, remove its mask.", "note")
    message = "crowd regions are not trained on, and detections inside them are not scored"
    problems.add("crowd_region", message, map(describe_box, np.flatnonzero(crowd).tolist()), severity="note")
    with_unread_keys = [row for row, each in enumerate(annotations) if not _UNREAD_KEYS.isdisjoint(each)]
    for key in sorted(_UNREAD_KEYS):
        problems.add(
            "unused_value",
            f"annotations have `{key}`, which is not part of COCO and is not used",
            (describe_box(row) for row in with_unread_keys if annotations[row].get(key) not in (None, 0, "0", "")),
            "Mark a region to ignore with `iscrowd`." if key == "ignore" else "Give a rotated box as a polygon.",
        )
    attributes = {key for each in annotations for key in as_object(each.get("attributes"))} - CVAT_ATTRIBUTES
    message = "an annotation's category is its class, and these attributes are not used"
    problems.add("unused_value", message, sorted(attributes), severity="note")
    message = "annotations have a `score`, so they may be a model's detections, and all are used as labels"
    with_scores = (row for row, each in enumerate(annotations) if "score" in each and parse_number(each["score"]) < 1)
    problems.add("unused_value", message, map(describe_box, with_scores), severity="note")
    return RawAnnotations(
        file_names=file_names,
        image_ids=image_ids,
        sizes=sizes,
        classes=classes,
        category_ids=category_ids,
        image_indices=image_indices,
        labels=labels,
        boxes=_parse_boxes(path, annotations),
        box_format="xywh",
        describe_box=describe_box,
        areas=_parse_numbers([each.get("area") for each in annotations]),
        crowd=crowd,
        exif_rule="upright" if is_label_studio else "guess",
        in_declared_size=np.array([bool(each.get("segmentation")) for each in with_polygons])
        if with_polygons
        else None,
        rotations=_parse_rotations(annotations),
        supercategories=supercategories,
        extra_categories=extra + [(each, EXCLUDED) for each in _unmatched_ids(box_category_ids, labels)],
        unlisted_image_ids=_unmatched_ids(box_image_ids, image_indices),
    )


def _masks_marked_as_crowds(annotations: list[JsonObject], crowd: np.ndarray) -> list[int]:
    """COCO's rules tie RLE masks to `iscrowd`, so tools set it for single objects. CVAT also writes `occluded`."""
    masks = [row for row in np.flatnonzero(crowd).tolist() if isinstance(annotations[row].get("segmentation"), dict)]
    if len(masks) >= max(_MIN_MASKS, len(annotations) / 2):
        return masks
    attributes = ((row, as_object(annotations[row].get("attributes"))) for row in masks)
    return [row for row, each in attributes if "occluded" in each and not is_true(each.get("is_crowd"))]


def _is_empty(path: Path) -> bool:
    try:
        if path.stat().st_size > _MAX_EMPTY_SPLIT_BYTES:
            return False
        document = _load_json(path, with_polygons=False)
    except (OSError, InputError):
        return False  # Reading it will report the error.
    return not (document["images"] or document.get("annotations"))


def _load_json(path: Path, *, with_polygons: bool) -> JsonObject:
    """Polygons are most of a large file, and removing them first is much faster than parsing them."""
    text = read_text(path) if with_polygons else _POLYGONS.sub('"segmentation":1', read_text(path))
    try:
        document = parse_json(text, path)
    except InputError:
        if with_polygons:
            raise
        return _load_json(path, with_polygons=True)  # This gives the true line and column.
    first = document[0] if isinstance(document, list) and document else document
    keys = first.keys() if isinstance(first, dict) else set()
    if isinstance(document, dict) and "images" in keys:
        return document
    if isinstance(document, list) and keys & {"score", "bbox"}:
        raise InputError(f"{path}: a results file (detections), not annotations. Evaluate it with `eval --results`.")
    raise InputError(
        f"{path}: not COCO annotations, which have lists of `images`, `annotations` and `categories`. "
        "Export the dataset as COCO JSON, Pascal VOC or YOLO."
    )


def _get_list(path: Path, document: JsonObject, key: str) -> list[JsonObject]:
    return as_objects(document.get(key), path, f"`{key}`")


def _require_id(path: Path, entry: JsonObject, kind: str, position: int) -> Id:
    entry_id = as_id(entry.get("id"))
    if entry_id is None or len(str(entry_id)) > MAX_NAME_LENGTH:
        raise InputError(f"{path}: {kind} number {position} needs an `id`: a number or a short string.")
    return entry_id


def _parse_images(path: Path, images: list[JsonObject]) -> tuple[list[Id], list[str], np.ndarray]:
    """Return the ids, the file names and the (N, 2) declared sizes of `images`."""
    names: dict[Id, str] = {}
    sizes: list[Any] = []
    for position, entry in enumerate(images, 1):
        image_id = _require_id(path, entry, "image", position)
        name = str(next(filter(None, map(entry.get, _FILE_NAME_KEYS)), ""))
        if len(name) > MAX_NAME_LENGTH:
            raise InputError(f"{path}: the file_name of image {image_id!r} is over {MAX_NAME_LENGTH} characters.")
        if image_id not in names:
            names[image_id] = name
            sizes += entry.get("width"), entry.get("height")
        elif names[image_id] != name:
            raise InputError(
                f"{path}: image id {image_id!r} is given to both {names[image_id]!r} and {name!r}, so its boxes could "
                "belong to either. Give each image a unique id."
            )
    return list(names), list(names.values()), clean_image_sizes(_parse_numbers(sizes))


def _categories_from_ids(path: Path, box_category_ids: list[Any], problems: ProblemList) -> list[JsonObject]:
    ids = [each for each in dict.fromkeys(map(as_id, box_category_ids)) if each is not None]
    if box_category_ids and not ids:
        raise InputError(
            f"{path}: has no `categories`, and its annotations have no `category_id`. "
            "Give each box a class in the labeling tool and export again."
        )
    problems.add("no_categories", "no `categories`, so classes are named by their ids", map(str, ids))
    return [{"id": each} for each in ids]


def _parse_categories(
    path: Path, categories: list[JsonObject], box_category_ids: list[Any], problems: ProblemList
) -> tuple[list[str], list[Id], list[tuple[Id, int]], list[str]]:
    """Return the class names in id order, their ids, the (id, label) of repeated names, and the supercategories."""
    names: dict[Id, str] = {}
    parents = set()
    repeated, unnamed = [], []
    for position, entry in enumerate(categories, 1):
        category_id = _require_id(path, entry, "category", position)
        name = normalize_class_name("" if entry.get("name") is None else entry["name"])
        if not name:
            name = normalize_class_name(category_id) or str(category_id)
            unnamed.append(name)
        if category_id in names:
            repeated.append(name)
        if names.setdefault(category_id, name) != name:
            raise InputError(
                f"{path}: category id {category_id!r} is given to both {names[category_id]!r} and {name!r}. "
                "Give each class a unique id."
            )
        if entry.get("supercategory") is not None and normalize_class_name(entry["supercategory"]) != name:
            parents.add(normalize_class_name(entry["supercategory"]))
    problems.add("unnamed_category", "categories without a name are named by their ids", unnamed, severity="note")
    ids = sorted(names, key=lambda each: np.nan_to_num(parse_number(each), nan=np.inf))
    used = set(lookup_ids(((each, i) for i, each in enumerate(ids)), box_category_ids).tolist())
    # Roboflow's supercategory may have the name of a class, so an id that has boxes is preferred.
    main_index: dict[str, int] = {}
    for i in sorted(range(len(ids)), key=lambda i: i not in used):
        main_index.setdefault(names[ids[i]], i)
    labels = {name: label for label, name in enumerate(sorted(main_index, key=main_index.__getitem__))}
    extra = [(each, labels[names[each]]) for i, each in enumerate(ids) if main_index[names[each]] != i]
    problems.add(
        "repeated_category",
        "categories that are listed more than once are merged",
        dict.fromkeys(repeated + [names[each] for each, _ in extra]),
        severity="note",
    )
    return list(labels), [ids[main_index[name]] for name in labels], extra, [name for name in labels if name in parents]


def _unmatched_ids(values: Sequence[object], indices: np.ndarray) -> list[Id]:
    ids = dict.fromkeys(as_id(values[row]) for row in np.flatnonzero(indices < 0).tolist())
    return [each for each in ids if each is not None and len(str(each)) <= MAX_NAME_LENGTH]


def _parse_numbers(values: list[Any]) -> np.ndarray:
    return np.array([value if type(value) is float else parse_number(value) for value in values], np.float64)


def _parse_boxes(path: Path, annotations: list[JsonObject]) -> np.ndarray:
    """Return (B, 4) float64 xywh. An annotation without a `bbox` gets the box of its `segmentation`."""
    values: list[Any] = [each.get("bbox") for each in annotations]
    try:
        boxes = np.array(values, np.float64).reshape(len(values), 4)
    except (ValueError, TypeError, OverflowError):
        boxes = np.array([_parse_box(value) for value in values], np.float64)
    if annotations and "bbox_mode" in annotations[0]:  # Detectron2's BoxMode.XYXY_ABS is 0.
        are_corners = np.array([each.get("bbox_mode") in (0, "BoxMode.XYXY_ABS") for each in annotations])
        with np.errstate(invalid="ignore", over="ignore"):
            boxes[are_corners, 2:] -= boxes[are_corners, :2]
    without_box = np.flatnonzero(np.isnan(boxes).all(1) | ~boxes.any(1)).tolist()
    if segmented := [row for row in without_box if annotations[row].get("segmentation")]:
        with_polygons = _get_list(path, _load_json(path, with_polygons=True), "annotations")
        for row in segmented:
            left, top, right, bottom = segmentation_to_box(with_polygons[row]["segmentation"])
            boxes[row] = left, top, right - left, bottom - top
    return boxes


def _parse_box(value: Any) -> list[float]:
    if isinstance(value, str):
        value = re.split(r"[\s,;]+", value.strip("[]() "))
    elif isinstance(value, dict):
        value = [value.get(key, value.get(key[0])) for key in ("x", "y", "width", "height")]
    elif isinstance(value, list) and len(value) == 1:
        value = value[0]
    return [parse_number(each) for each in value] if isinstance(value, list) and len(value) == 4 else NAN_BOX


def _parse_rotations(annotations: list[JsonObject]) -> np.ndarray:
    """CVAT writes a rotated box as it was before the rotation, with the angle in its attributes."""
    attributes = (each.get("attributes") for each in annotations)
    return _parse_numbers([each.get("rotation") if isinstance(each, dict) else 0.0 for each in attributes])
