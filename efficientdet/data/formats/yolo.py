"""Finding and reading YOLO datasets. A label file has one line per box: the class, and the normalized center and size.

A split is given by `locations`. Each one is a folder of images, or a text file that lists images.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from efficientdet.common.files import read_text
from efficientdet.config.yaml_loader import read_yaml
from efficientdet.data.formats import unsupported
from efficientdet.data.formats.raw_annotations import (
    AnnotationSource,
    RawAnnotations,
    normalize_class_name,
    parse_number,
)
from efficientdet.data.formats.yolo_paths import (
    add_listed_folders,
    find_own_copy,
    labels_folder,
    read_image_list,
    resolve_location,
)
from efficientdet.data.formats.yolo_rows import detect_keypoints, parse_box, split_fields
from efficientdet.data.images.image_io import IMAGE_SUFFIXES
from efficientdet.data.index.file_listing import (
    SNIFF_BYTES,
    FileListing,
    image_ids_from_paths,
    infer_split,
    is_named_as_split,
    normalize_path,
    stem_key,
    stem_of,
    suffix_of,
    without_split_words,
    without_suffix,
)
from efficientdet.data.index.ids import lookup_ids
from efficientdet.data.index.problems import ProblemList
from efficientdet.errors import InputError

MAX_LABEL_BYTES = 32 << 20
MAX_UNNAMED_CLASSES = 10_000
CLASS_LIST_FILES = ("classes.txt", "labels.txt")
_MAX_FILES_SAMPLED = 200  # to tell keypoints from polygons
_ROBOFLOW_VAL = "../valid/images"  # Roboflow writes this even for a dataset that has no validation images.
_NAMES_KEY = re.compile(r"""(?m)^[\s{]{0,8}["']?names["']?\s?:""")


class _LabelFormat(NamedTuple):
    class_names: dict[int, str]  # empty if the dataset does not name its classes
    has_keypoints: bool | None = None  # None if the YAML does not say
    in_any_folder: bool = False  # The label files are neither in labels/ nor next to the images.


def find_with_yaml(listing: FileListing) -> list[AnnotationSource]:
    """Return the splits of the data.yaml in `listing`, or of another YAML file that has `names`."""
    if not (sources := find_without_labels(listing)) or _labeled_folders_by_split(listing):
        return sources
    # The YAML may be next to annotations in another format, which were never converted.
    return sources if not listing.files(".xml") and _labeled_folders_by_split(listing, in_any_folder=True) else []


def find_without_labels(listing: FileListing) -> list[AnnotationSource]:
    """Return the splits of the data.yaml in `listing` even if there are no label files. Reading them then says so."""
    files = [f for f in listing.files(".yaml", ".yml") if stem_of(f) == "data" or _NAMES_KEY.search(listing.head(f))]
    if not files:
        return []
    files = [file for file in files if file.count("/") == min(each.count("/") for each in files)]
    file, *others = [file for file in files if stem_of(file) in ("data", "dataset")] or files
    if others:
        raise InputError(f"{listing.root}: both {file} and {others[0]} describe a YOLO dataset. Give one to --data.")
    return open_yaml(listing, file, owns_folder=True)


def open_yaml(listing: FileListing, file: str, *, owns_folder: bool = False) -> list[AnnotationSource]:
    """Return the splits that a YOLO dataset's YAML describes.

    Args:
        listing: The files near the YAML. Those that it names elsewhere are added.
        file: The YAML.
        owns_folder: Whether all of `listing` is this dataset, so that any folder may replace a missing split.
    """
    config = read_yaml(listing.root / file)
    entries = {split: _entries(config, split) for split in ("train", "val", "test")}
    if not (owns_folder or any(entries.values()) or "names" in config):
        raise InputError(
            f"{listing.full_path(file)}: has no `train` or `names`, as a data.yaml does. Give a project file to -p."
        )
    resolve = partial(resolve_location, listing, file, config.get("path"))
    resolved = {split: list(map(resolve, entries[split])) for split in entries}
    used = {location for locations in resolved.values() for location in locations if location is not None}
    for list_file in sorted(used - listing.folders):
        add_listed_folders(listing, list_file)
    for location in sorted(used & listing.folders):
        if (copy := find_own_copy(listing, file, listing.root / location)) and copy not in used:
            listing.alternatives[location] = listing.root / copy
    class_names = _class_names_from_yaml(listing.full_path(file), config) or _class_names_from_list(listing)
    has_keypoints = True if "kpt_shape" in config else False if config.get("task") in ("segment", "obb") else None
    label_format = _LabelFormat(class_names, has_keypoints)
    folders = _labeled_folders_by_split(listing)
    siblings = set(map(without_split_words, used))
    sources = []
    for split, locations in resolved.items():
        found = [each for each in locations if each is not None]
        # If the YAML's path is wrong or absent, a folder that is named like the split takes its place.
        spare = [
            folder
            for folder in folders.get(split, [])
            if folder not in used and (owns_folder or not used or without_split_words(folder) in siblings)
        ]
        is_optional = split == "test" or (split == "val" and (entries[split] == [_ROBOFLOW_VAL] or not folders))
        if None in locations and (found or not (spare or is_optional)):
            error = InputError(
                f"{listing.full_path(file)}: {split} names {entries[split][locations.index(None)]!r:.200}, "
                f"which does not exist. Correct `{split}` or `path`"
                + (", or remove `val` to hold out training images." if split == "val" else ".")
            )
            if split != "val":
                raise error
            sources.append(_missing_source(file, error))
        elif found or spare:
            sources.append(_make_source(listing, split, found or spare, label_format))
    if "all" in folders and not sources:
        return [_make_source(listing, "all", folders["all"], label_format)]
    return sources


def _missing_source(file: str, error: InputError) -> AnnotationSource:
    """Return a validation split that raises `error` when it is read. The other splits can be used without it."""

    def read(_: ProblemList) -> RawAnnotations:
        raise error

    return AnnotationSource(layout="YOLO", name="val", split="val", file=file, image_folders=("",), read=read)


def _entries(config: dict[str, Any], split: str) -> list[Any]:
    keys = [key for key in (split, *config) if key in config and infer_split(key) == split and key.isalpha()]
    value = config[keys[0]] if keys else ""
    return [each for each in (value if isinstance(value, list) else [value]) if each not in ("", "null", "~", "None")]


def find_without_yaml(listing: FileListing) -> list[AnnotationSource]:
    """Return the splits in `listing` as labelImg, Label Studio, makesense and Darknet write them, with no YAML."""
    standard_folders = _labeled_folders_by_split(listing)
    if not (folders := standard_folders or _labeled_folders_by_split(listing, in_any_folder=True)):
        return []
    label_format = _LabelFormat(_class_names_from_list(listing), in_any_folder=not standard_folders)
    splits = (folders.keys() == {"all"} and _darknet_split_lists(listing)) or folders
    for list_file in sorted({each for locations in splits.values() for each in locations} - listing.folders):
        add_listed_folders(listing, list_file)
    return [_make_source(listing, name, locations, label_format) for name, locations in splits.items()]


def _make_source(listing: FileListing, name: str, locations: list[str], label_format: _LabelFormat) -> AnnotationSource:
    return AnnotationSource(
        layout="YOLO",
        name=name,
        split=infer_split(name),
        file=labels_folder(locations[0]) if labels_folder(locations[0]) in listing.folders else locations[0],
        image_folders=("",),
        read=partial(_read, listing, infer_split(name), locations, label_format),
        needs_images=True,
        is_empty=partial(_is_empty, listing, locations),
    )


def _darknet_split_lists(listing: FileListing) -> dict[str, list[str]]:
    """Find Darknet's train.txt and valid.txt, which divide one folder of images."""
    lists: dict[str, list[str]] = defaultdict(list)
    for file in filter(is_named_as_split, listing.files(".txt")):
        first_line = listing.head(file).strip().partition("\n")[0]
        if suffix_of(first_line.strip()) in IMAGE_SUFFIXES:
            lists[stem_of(file)].append(file)
    return dict(lists) if "train" in map(infer_split, lists) else {}


def _labeled_folders_by_split(listing: FileListing, in_any_folder: bool = False) -> dict[str, list[str]]:
    """Return the folders whose images have label files. Those that name no split are under "all"."""
    find_label_file = _label_file_finder(listing, in_any_folder)
    by_split: dict[str, list[str]] = defaultdict(list)
    seen = set()
    for image in listing.images if listing.files(".txt") else ():
        if (folder := posixpath.dirname(image)) not in seen and find_label_file(image):
            seen.add(folder)
            by_split[infer_split(folder) or "all"].append(folder)
    return dict(by_split)


def _class_names_from_yaml(file: str, config: dict[str, Any]) -> dict[int, str]:
    names = config.get("names") or []
    if isinstance(names, dict | list):
        pairs = [(str(key), name) for key, name in (names.items() if isinstance(names, dict) else enumerate(names))]
        if all(re.fullmatch(r"[0-9]{1,9}", key) and isinstance(name, str) for key, name in pairs):
            return dict(sorted((int(key), normalize_class_name(name) or key) for key, name in pairs))
    raise InputError(f"{file}: `names` must be a list of class names, or lines such as `0: cat`.")


def _class_names_from_list(listing: FileListing) -> dict[int, str]:
    files = listing.files(".names", ".labels") or [
        file for file in listing.files(".txt") if posixpath.basename(file).lower() in CLASS_LIST_FILES
    ]
    if not files:
        return {}
    lists = {file: read_text(listing.root / file).strip().splitlines() for file in files}
    longest = max(lists, key=lambda file: len(lists[file]))
    for file, lines in lists.items():
        if lines != lists[longest][: len(lines)]:
            raise InputError(f"{listing.root}: {file} and {longest} list different classes. Keep the correct one.")
    return {number: normalize_class_name(line) or str(number) for number, line in enumerate(lists[longest])}


def _label_file_finder(listing: FileListing, in_any_folder: bool) -> Callable[[str], str | None]:
    """Return a function that finds an image's label file: in labels/, next to it, or anywhere with `in_any_folder`."""
    if in_any_folder:
        by_stem = {stem_key(file): file for file in listing.files(".txt")}
        counts = Counter(stem_key(file) for file in (*listing.files(".txt"), *listing.images))
        if any(counts[stem] > 2 for stem in by_stem):
            by_stem = {}  # Matching the files to the images would be a guess.
        return lambda image: by_stem.get(stem_key(image))
    by_path = {normalize_path(without_suffix(file)): file for file in listing.files(".txt")}

    def find(image: str) -> str | None:
        folder, stem = posixpath.split(without_suffix(image))
        paths = (normalize_path(posixpath.join(each, stem)) for each in (labels_folder(folder), folder))
        return next(filter(None, map(by_path.get, paths)), None)

    return find


def _is_empty(listing: FileListing, locations: list[str]) -> bool:
    has_images = any(
        _list_images(listing, None, each) if each in listing.folders else listing.head(each).strip()
        for each in locations
    )
    return not has_images and not _labels_without_image(listing, locations, set())


def _read(
    listing: FileListing, split: str | None, locations: list[str], label_format: _LabelFormat, problems: ProblemList
) -> RawAnnotations:
    names = list(dict.fromkeys(name for location in locations for name in _list_images(listing, split, location)))
    label_files = list(map(_label_file_finder(listing, label_format.in_any_folder), names))
    problems.add(
        "no_annotation",
        "images have no label file, and count as background",
        (name for name, file in zip(names, label_files, strict=True) if file is None),
        "If they contain objects, label them.",
    )
    images_of_file = defaultdict(list)
    for name, file in zip(names, label_files, strict=True):
        images_of_file[file].append(name)
    problems.add(
        "shared_stem",
        "images share one label file, and all get its boxes",
        (f"{' and '.join(each[:4])} share {file}" for file, each in images_of_file.items() if file and each[1:]),
        "Rename or remove all but one.",
    )
    without_image = _labels_without_image(listing, locations, set(label_files))
    names += without_image.keys()
    label_files += without_image.values()
    if not names:
        raise InputError(f"{listing.full_path(locations[0])}: contains no images.")

    existing = list(filter(None, label_files))
    sample = existing[:: max(1, len(existing) // _MAX_FILES_SAMPLED)]
    unsupported.refuse_any(listing, sample[:1])
    has_keypoints = label_format.has_keypoints
    if has_keypoints is None:
        has_keypoints = _has_keypoints(listing, sample, problems)

    rows: list[tuple[int, int, str, list[float]]] = []  # image index, line number, class and box
    unreadable = {}
    for image, file in enumerate(label_files):
        try:
            text = read_text(listing.root / file, MAX_LABEL_BYTES) if file else ""
            rows += [
                (image, number, fields[0], parse_box(fields[1:], has_keypoints))
                for number, line in enumerate(text.splitlines(), 1)
                if (fields := split_fields(line))
            ]
        except InputError as error:
            unreadable[image] = str(error)

    box_classes = [field for _, _, field, _ in rows]
    class_names = label_format.class_names or _class_names_from_numbers(box_classes, problems)
    _check_numbering(listing, box_classes, class_names, label_format, problems.file)
    first_id = {name: category_id for category_id, name in reversed(class_names.items())}
    labels = {name: label for label, name in enumerate(dict.fromkeys(class_names.values()))}
    by_id = [(category_id, labels[name]) for category_id, name in class_names.items()]
    # Some tools write the name of the class instead of its number.
    by_name = {name: label for name, label in labels.items() if np.isnan(parse_number(name))}
    box_ids = [normalize_class_name(field) if field in by_name else parse_number(field) for field in box_classes]
    return RawAnnotations(
        file_names=names,
        image_ids=image_ids_from_paths(names),
        sizes=np.zeros((len(names), 2), np.int32),
        classes=list(labels),
        category_ids=[first_id[name] for name in labels],
        image_indices=np.array([image for image, *_ in rows], np.int64),
        labels=lookup_ids([*by_id, *by_name.items()], box_ids),
        boxes=np.array([box for *_, box in rows], np.float64).reshape(-1, 4),
        box_format="normalized xyxy",
        describe_box=lambda row: f"{label_files[rows[row][0]]}, line {rows[row][1]}",
        unreadable=unreadable,
        extra_categories=[(each, label) for each, label in by_id if each != first_id[class_names[each]]],
    )


def _leading_rows(listing: FileListing, file: str) -> list[list[str]]:
    """Return the fields of the rows at the start of `file`. Errors are left to the code that reads all of it."""
    head = listing.head(file)
    lines = head.splitlines()
    return list(filter(None, map(split_fields, lines[:-1] if len(head) == SNIFF_BYTES else lines)))


def _has_keypoints(listing: FileListing, files: list[str], problems: ProblemList) -> bool:
    found = detect_keypoints([fields[1:] for file in files for fields in _leading_rows(listing, file)[:20]])
    if found is None:
        raise InputError(
            f"{problems.file}: the rows could be boxes with keypoints, or polygons. In data.yaml, add "
            "`kpt_shape: [N, 2]` for N keypoints, or `task: segment` for polygons."
        )
    if found:
        problems.add(
            "keypoints", "the rows are boxes with keypoints, and only the boxes are used", files[:1], "", "note"
        )
    return found


def _check_numbering(
    listing: FileListing, box_classes: list[str], class_names: dict[int, str], label_format: _LabelFormat, where: str
) -> None:
    """Refuse class numbers that fit the names only when all are shifted by one. Every box would get the wrong class."""

    def find_shift(fields: set[str]) -> tuple[int, list[int]]:
        used = {int(number) for number in map(parse_number, fields) if number.is_integer() and number >= 0}
        fits = (shift for shift in (0, 1, -1) if {number - shift for number in used} <= class_names.keys())
        return next(fits, 0), sorted(used)

    if not find_shift(set(box_classes))[0]:
        return
    # One split may have a stray number and lack the first class, so the whole dataset decides.
    files = filter(None, map(_label_file_finder(listing, label_format.in_any_folder), listing.images))
    shift, used = find_shift({*box_classes, *(row[0] for file in files for row in _leading_rows(listing, file))})
    if shift:
        first = min(class_names)
        raise InputError(
            f"{where}: the classes seem to be numbered from {first + shift}, so every box would be shifted to another "
            f"class. The labels use {used[0]} to {used[-1]}, but the names are numbered {first} to {max(class_names)}. "
            f"Renumber the labels, or start the names in data.yaml with `{first + shift}: {class_names[first]}`."
        )


def _list_images(listing: FileListing, split: str | None, location: str) -> list[str]:
    if location in listing.folders:
        return [image for image in listing.images if not location or image.startswith(f"{location}/")]
    return read_image_list(listing, location, split)


def _labels_without_image(listing: FileListing, locations: list[str], used: set[str | None]) -> dict[str, str]:
    """Return the label files that are not `used`, each under the name that its image would have."""
    return {
        location + without_suffix(file.removeprefix(folder)): file
        for location in locations
        if location in listing.folders and (folder := labels_folder(location)) != location
        for file in listing.files(".txt")
        if file.startswith(f"{folder}/") and file not in used and posixpath.basename(file) not in CLASS_LIST_FILES
    }


def _class_names_from_numbers(box_classes: list[str], problems: ProblemList) -> dict[int, str]:
    numbers = {parse_number(field) for field in set(box_classes)}
    used = sorted(int(number) for number in numbers if number.is_integer() and 0 <= number < MAX_UNNAMED_CLASSES)
    problems.add(
        "no_categories",
        "the classes have no names, so their numbers are used",
        map(str, used),
        "List the names in data.yaml or classes.txt.",
    )
    return {number: str(number) for number in used}
