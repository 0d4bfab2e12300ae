"""Finding and reading YOLO datasets. A label file has one line per box: the class, and the normalized center and size.

A split is given by `locations`. Each one is a folder of images, or a text file that lists images.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from efficientdet.common.files import read_text
from efficientdet.config.yaml_loader import read_yaml
from efficientdet.data.formats import darknet, unsupported
from efficientdet.data.formats.raw_annotations import (
    AnnotationSource,
    RawAnnotations,
    normalize_class_name,
    parse_number,
)
from efficientdet.data.formats.split_folders import find_split_folders
from efficientdet.data.formats.yolo_classes import (
    ClassNames,
    check_class_count,
    compare_with_class_lists,
    compare_with_yamls,
    find_class_names,
    is_class_list,
    name_classes_by_number,
    read_class_list,
    read_yaml_names,
)
from efficientdet.data.formats.yolo_labels import find_label_files
from efficientdet.data.formats.yolo_paths import (
    add_listed_folders,
    find_own_copy,
    labels_folder,
    read_image_list,
    resolve_location,
)
from efficientdet.data.formats.yolo_rows import MAX_LABEL_BYTES, RowKind, detect_row_kind, parse_box, split_fields
from efficientdet.data.index.file_listing import (
    SNIFF_BYTES,
    FileListing,
    files_by_folder,
    image_ids_from_paths,
    infer_split,
    stem_key,
    stem_of,
    without_split_words,
    without_suffix,
)
from efficientdet.data.index.ids import lookup_ids
from efficientdet.data.index.problems import ProblemList
from efficientdet.errors import InputError

_MAX_FILES_SAMPLED = 200  # to tell keypoints from polygons
_ROBOFLOW_VAL = "../valid/images"  # Roboflow writes this even for a dataset that has no validation images.
_NAMES_KEY = re.compile(r"""(?m)^[\s{]{0,8}["']?names["']?\s?:""")


class _LabelFormat(NamedTuple):
    class_names: ClassNames  # empty if the dataset does not name its classes
    row_kind: RowKind | None = None  # None if the YAML does not say


def find_with_yaml(listing: FileListing, class_list: str | None = None) -> list[AnnotationSource]:
    """Return the splits of the data.yaml in `listing`, or of another YAML file that has `names`.

    `class_list` is a file of class names that the user has chosen. It replaces all others.
    """
    sources = find_without_labels(listing, class_list)
    label_files = find_label_files(listing) if sources else {}
    # The YAML may be next to annotations in another format, which were never converted.
    folders = ((posixpath.dirname(image), posixpath.dirname(file)) for image, file in label_files.items())
    is_in_place = (labels in (images, labels_folder(images)) for images, labels in folders)
    return sources if label_files and (not listing.files(".xml") or any(is_in_place)) else []


def find_without_labels(listing: FileListing, class_list: str | None = None) -> list[AnnotationSource]:
    """Return the splits of the data.yaml in `listing` even if there are no label files. Reading them then says so."""
    files = [f for f in listing.files(".yaml", ".yml") if stem_of(f) == "data" or _NAMES_KEY.search(listing.head(f))]
    if not files:
        return []
    depth = min(file.count("/") for file in files)
    topmost = [file for file in files if file.count("/") == depth]
    chosen = [file for file in topmost if stem_of(file) in ("data", "dataset")] or topmost
    if len(chosen) > 1:
        return _open_exports(listing, chosen, class_list)
    sources = open_yaml(listing, chosen[0], owns_folder=True, class_list=class_list)
    if len(files) > 1 and find_label_files(listing) and not (class_list or listing.legacy_splits):
        compare_with_yamls(listing, chosen[0], files)
    return sources


def _open_exports(listing: FileListing, files: list[str], class_list: str | None) -> list[AnnotationSource]:
    """Return the splits of exports that lie side by side, each with one of the YAML `files` and its own images."""
    images = files_by_folder(listing.images, map(posixpath.dirname, files))
    if len(images) < len(files) or not all(images.values()):
        raise InputError(f"{listing.root}: both {files[0]} and {files[1]} describe a YOLO dataset. Give one to --data.")
    sources = []
    for file, folder in zip(files, images, strict=True):
        if not class_list:
            names = read_yaml_names(listing, file, read_yaml(listing.root / file))
            compare_with_class_lists(listing, file, names, folder)
        own = open_yaml(listing, file, class_list=class_list)
        if not own or not all(each.file.startswith(f"{folder}/") for each in own):
            raise InputError(f"{listing.full_path(file)}: names no images of its own. Give each export to --data.")
        sources += own
    return sources


def open_yaml(
    listing: FileListing, file: str, *, owns_folder: bool = False, class_list: str | None = None
) -> list[AnnotationSource]:
    """Return the splits that a YOLO dataset's YAML describes.

    Args:
        listing: The files near the YAML. Those that it names elsewhere are added.
        file: The YAML.
        owns_folder: Whether all of `listing` is this dataset, so that any folder may replace a missing split.
        class_list: As for `find_with_yaml`.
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
    class_names = read_class_list(listing, class_list) if class_list else read_yaml_names(listing, file, config)
    label_files = find_label_files(listing)
    if class_names and owns_folder and label_files and not (class_list or listing.legacy_splits):
        compare_with_class_lists(listing, file, class_names)
    class_names = class_names or find_class_names(listing)
    check_class_count(listing, file, "nc", config.get("nc"), class_names)
    row_kind: RowKind | None = "polygon" if config.get("task") in ("segment", "obb") else None
    label_format = _LabelFormat(class_names, "box first" if "kpt_shape" in config else row_kind)
    folders = _folders_by_split(listing, label_files, class_names)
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


def find_without_yaml(listing: FileListing, class_list: str | None = None) -> list[AnnotationSource]:
    """Return the splits in `listing` as labelImg, Label Studio, makesense and Darknet write them, with no YAML.

    `class_list` is as for `find_with_yaml`.
    """
    label_files = find_label_files(listing)
    if not label_files:
        return []
    data_file = None if listing.legacy_splits else darknet.find_data_file(listing)
    if class_list:
        class_names = read_class_list(listing, class_list)
    elif data_file and data_file.class_list:
        class_names = data_file.class_names
        compare_with_class_lists(listing, data_file.class_list, class_names)
    else:
        class_names = find_class_names(listing)
    folders = _folders_by_split(listing, label_files, class_names)
    if data_file and not data_file.image_lists.keys() <= folders.keys():
        return _make_sources(listing, data_file.image_lists, class_names)
    lists = darknet.find_image_lists(listing) if folders.keys() == {"all"} else {}
    return _make_sources(listing, lists or folders, class_names)


def open_data_file(listing: FileListing, file: str) -> list[AnnotationSource]:
    """Return the splits that `file` of `listing`, such as Darknet's obj.data, describes."""
    data_file = darknet.read_data_file(listing, file)
    class_names = data_file.class_names or find_class_names(listing)
    splits = data_file.image_lists or _folders_by_split(listing, find_label_files(listing), class_names)
    return _make_sources(listing, splits, class_names)


def _make_sources(listing: FileListing, splits: dict[str, list[str]], names: ClassNames) -> list[AnnotationSource]:
    for list_file in sorted({each for locations in splits.values() for each in locations} - listing.folders):
        add_listed_folders(listing, list_file)
    return [_make_source(listing, name, locations, _LabelFormat(names)) for name, locations in splits.items()]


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


def _folders_by_split(listing: FileListing, images: Iterable[str], class_names: ClassNames) -> dict[str, list[str]]:
    """Return the folders of the labeled `images`. Those that are in no split are under "all"."""
    by_split = defaultdict(list)
    labeled = set(images)
    folders = (posixpath.dirname(image) for image in listing.images if image in labeled)
    for folder, split in find_split_folders(listing, folders, class_names.values).items():
        by_split[split or "all"].append(folder)
    return dict(by_split)


def _is_empty(listing: FileListing, locations: list[str]) -> bool:
    images = files_by_folder(listing.images, listing.folders.intersection(locations))
    has_images = any(images[each] if each in images else listing.head(each).strip() for each in locations)
    return not has_images and not _labels_without_image(listing, locations, set())


def _read(
    listing: FileListing, split: str | None, locations: list[str], label_format: _LabelFormat, problems: ProblemList
) -> RawAnnotations:
    names = _list_images(listing, split, locations)
    label_file_of = find_label_files(listing, names)
    label_files = [label_file_of.get(name) for name in names]
    problems.add(
        "changed_name",
        "images are matched to label files with a slightly different name",
        (
            f"{name} has {file}"
            for name, file in zip(names, label_files, strict=True)
            if file and stem_key(name) != stem_key(file)
        ),
        severity="note",
    )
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
    without_image = _labels_without_image(listing, locations, set(label_file_of.values()))
    names += without_image.keys()
    label_files += without_image.values()
    if not names:
        raise InputError(f"{listing.full_path(locations[0])}: contains no images.")

    existing = list(filter(None, label_files))
    sample = existing[:: max(1, len(existing) // _MAX_FILES_SAMPLED)]
    unsupported.refuse_any(listing, sample[:1])
    row_kind = label_format.row_kind or _detect_row_kind(listing, sample, problems)

    rows: list[tuple[int, int, str, list[float]]] = []  # image index, line number, class and box
    with_extra_values = []  # the indices of such rows, and their last values
    unreadable = {}
    for image, file in enumerate(label_files):
        try:
            text = read_text(listing.root / file, MAX_LABEL_BYTES) if file else ""
        except InputError as error:
            unreadable[image] = str(error)
            continue
        for number, fields in enumerate(map(split_fields, text.splitlines()), 1):
            if fields:
                values = [parse_number(field) for field in fields[1:]]
                box, has_extra_values = parse_box(values, row_kind)
                if has_extra_values:
                    with_extra_values.append((len(rows), values[4] if len(values) == 5 else 0))
                rows.append((image, number, fields[0], box))

    def describe_box(row: int) -> str:
        return f"{label_files[rows[row][0]]}, line {rows[row][1]}"

    _report_extra_values(with_extra_values, row_kind, describe_box, problems)
    box_classes = [field for _, _, field, _ in rows]
    class_names = label_format.class_names or name_classes_by_number(box_classes, problems)
    _check_numbering(listing, box_classes, class_names, label_file_of.values(), problems.file)
    repeated = (name for name, count in Counter(class_names.values()).items() if count > 1)
    problems.add("repeated_category", "classes that are listed more than once are merged", repeated, severity="note")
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
        describe_box=describe_box,
        unreadable=unreadable,
        extra_categories=[(each, label) for each, label in by_id if each != first_id[class_names[each]]],
    )


def _leading_rows(listing: FileListing, file: str) -> list[list[str]]:
    """Return the fields of the rows at the start of `file`. Errors are left to the code that reads all of it."""
    head = listing.head(file)
    lines = head.splitlines()
    return list(filter(None, map(split_fields, lines[:-1] if len(head) == SNIFF_BYTES else lines)))


def _detect_row_kind(listing: FileListing, files: list[str], problems: ProblemList) -> RowKind:
    kind = detect_row_kind([fields[1:] for file in files for fields in _leading_rows(listing, file)[:20]])
    if kind is None:
        raise InputError(
            f"{problems.file}: the rows could be boxes with keypoints, or polygons. In data.yaml, add "
            "`kpt_shape: [N, 2]` for N keypoints, or `task: segment` for polygons."
        )
    return kind


def _report_extra_values(
    rows: list[tuple[int, float]], kind: RowKind, describe_box: Callable[[int], str], problems: ProblemList
) -> None:
    """`rows` has the index of each row with unused values, and its value after the box if it has just one."""
    records = (describe_box(row) for row, _ in rows)
    if kind == "box second":
        message = "rows have a value between the class and the box, such as a track id or a score, which is not used"
        problems.add("extra_values", message, records, severity="note")
    elif any(value < -1 or (value % 1 and not 0 < value < 1) or value in (90, 180, 270) for _, value in rows[:20]):
        message = "rows have a value after the box that looks like an angle, but the boxes are not rotated"
        problems.add("extra_values", message, records, "If it is one, write each box as its four corners.")
    else:
        message = "rows have further values, such as a score, keypoints or a polygon, and only their boxes are used"
        problems.add(
            "extra_values", message, records, "If the rows are polygons, add `task: segment` to data.yaml.", "note"
        )


def _check_numbering(
    listing: FileListing, box_classes: list[str], class_names: ClassNames, files: Iterable[str], where: str
) -> None:
    """Refuse class numbers that fit the names only when all are shifted by one. Every box would get the wrong class."""

    def find_shift(fields: set[str]) -> tuple[int, list[int]]:
        used = {int(number) for number in map(parse_number, fields) if number.is_integer() and number >= 0}
        fits = (shift for shift in (0, 1, -1) if {number - shift for number in used} <= class_names.keys())
        return next(fits, 0), sorted(used)

    if not find_shift(set(box_classes))[0]:
        return
    # One split may have a stray number and lack the first class, so the whole dataset decides.
    shift, used = find_shift({*box_classes, *(row[0] for file in files for row in _leading_rows(listing, file))})
    if shift:
        first = min(class_names)
        raise InputError(
            f"{where}: the classes seem to be numbered from {first + shift}, so every box would be shifted to another "
            f"class. The labels use {used[0]} to {used[-1]}, but the names are numbered {first} to {max(class_names)}. "
            f"Renumber the labels, or start the names in data.yaml with `{first + shift}: {class_names[first]}`."
        )


def _list_images(listing: FileListing, split: str | None, locations: list[str]) -> list[str]:
    listed = {each: read_image_list(listing, each, split) for each in locations if each not in listing.folders}
    images = files_by_folder(listing.images, locations) | listed
    return list(dict.fromkeys(name for location in locations for name in images[location]))


def _labels_without_image(listing: FileListing, locations: list[str], used: set[str]) -> dict[str, str]:
    """Return the label files that are not `used`, each under the name that its image would have."""
    folders = {
        labels_folder(each): each for each in locations if each in listing.folders and labels_folder(each) != each
    }
    unused = (file for file in listing.files(".txt") if file not in used and not is_class_list(file))
    return {
        folders[folder] + without_suffix(file.removeprefix(folder)): file
        for folder, files in files_by_folder(unused, folders).items()
        for file in files
    }
