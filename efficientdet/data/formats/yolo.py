"""Finding and reading YOLO datasets. A label file has one line per box: the class, and the normalized center and size.

A split is given by `locations`. Each one is a folder of images, or a text file that lists images.
"""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from efficientdet.common.files import read_text
from efficientdet.config.yaml_loader import read_yaml
from efficientdet.data.file_listing import (
    FileListing,
    find_image_files,
    image_ids_from_paths,
    infer_split,
    is_named_as_split,
    normalize_path,
    stem_of,
    suffix_of,
    without_suffix,
)
from efficientdet.data.formats.raw_annotations import (
    MAX_NAME_LENGTH,
    AnnotationSource,
    RawAnnotations,
    bounding_box,
    normalize_class_name,
    parse_number,
)
from efficientdet.data.ids import lookup_ids
from efficientdet.data.image_io import IMAGE_SUFFIXES
from efficientdet.data.problems import ProblemList
from efficientdet.errors import InputError

MAX_LABEL_BYTES = 32 << 20
MAX_UNNAMED_CLASSES = 10_000
CLASS_LIST_FILES = ("classes.txt", "labels.txt")
_NAMES_KEY = re.compile(r"""(?m)^[\s{]{0,8}["']?names["']?\s?:""")


class _LabelFormat(NamedTuple):
    class_names: dict[int, str]  # empty if the dataset does not name its classes
    has_keypoints: bool = False
    in_any_folder: bool = False  # The label files are neither in labels/ nor next to the images.


def find_with_yaml(listing: FileListing) -> list[AnnotationSource]:
    """Return the splits of the data.yaml in `listing`, or of another YAML file that has `names`."""
    files = [f for f in listing.files(".yaml", ".yml") if stem_of(f) == "data" or _NAMES_KEY.search(listing.head(f))]
    if not files:
        return []
    files = [file for file in files if file.count("/") == min(each.count("/") for each in files)]
    file, *others = [file for file in files if stem_of(file) in ("data", "dataset")] or files
    if others:
        raise InputError(f"{listing.root}: both {file} and {others[0]} describe a YOLO dataset. Name one data.yaml.")
    return sources_of_yaml(listing, file)


def sources_of_yaml(listing: FileListing, file: str) -> list[AnnotationSource]:
    """Return the splits that the YAML `file` of `listing` describes."""
    config = read_yaml(listing.root / file)
    class_names = _class_names_from_yaml(listing.full_path(file), config) or _class_names_from_list(listing)
    label_format = _LabelFormat(class_names, has_keypoints="kpt_shape" in config)
    folders = _labeled_folders_by_split(listing)
    sources: list[AnnotationSource] = []
    used: set[str | None] = set()
    for split in ("train", "val", "test"):
        value = next((config[key] for key in config if infer_split(key) == split and key.isalpha()), "")
        entries = [each for each in (value if isinstance(value, list) else [value]) if each not in ("", "null", "~")]
        locations = [_resolve_location(listing, posixpath.dirname(file), config.get("path"), each) for each in entries]
        if None in locations and (any(locations) or (split == "train" and split not in folders)):
            raise InputError(
                f"{listing.full_path(file)}: {split} names {entries[locations.index(None)]!r:.200}, "
                "which does not exist."
            )
        if locations and None not in locations:
            used.update(locations)
            sources.append(_make_source(listing, split, [each for each in locations if each is not None], label_format))
        elif unused := [folder for folder in folders.get(split, []) if folder not in used]:
            sources.append(_make_source(listing, split, unused, label_format))  # The YAML's path is wrong or absent.
    if listing.files(".xml") and not _labeled_folders_by_split(listing):
        return []  # The YAML is next to Pascal VOC files that were never converted.
    if "all" in folders and not sources:
        return [_make_source(listing, "all", folders["all"], label_format)]
    return sources


def find_without_yaml(listing: FileListing) -> list[AnnotationSource]:
    """Return the splits in `listing` as labelImg, Label Studio, makesense and Darknet write them, with no YAML."""
    standard_folders = _labeled_folders_by_split(listing)
    if not (folders := standard_folders or _labeled_folders_by_split(listing, in_any_folder=True)):
        return []
    label_format = _LabelFormat(_class_names_from_list(listing), in_any_folder=not standard_folders)
    splits = (folders.keys() == {"all"} and _darknet_split_lists(listing)) or folders
    return [_make_source(listing, name, locations, label_format) for name, locations in splits.items()]


def _make_source(listing: FileListing, name: str, locations: list[str], label_format: _LabelFormat) -> AnnotationSource:
    return AnnotationSource(
        layout="YOLO",
        name=name,
        split=infer_split(name),
        file=_labels_folder(locations[0]) if _labels_folder(locations[0]) in listing.folders else locations[0],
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


def _resolve_location(listing: FileListing, yaml_folder: str, base: Any, entry: Any) -> str | None:
    """Return the folder or list file that a YAML `entry` means, where `base` is the YAML's `path`.

    The path often comes from another computer, and then only its end matches.
    """
    if not isinstance(entry, str):
        return None
    entry = entry.replace("\\", "/")
    joined = posixpath.join(base.replace("\\", "/") if isinstance(base, str) else "", entry)
    known = {normalize_path(name): name for name in (*listing.folders, *listing.files(".txt"))}
    for path in (entry, joined):
        if location := known.get(normalize_path(posixpath.normpath(posixpath.join(yaml_folder, path)))):
            return location
    for path in (joined, entry):
        if os.path.isdir(folder := listing.root / yaml_folder / path):  # noqa: PTH112  (is_dir raises on a long name)
            return _add_to_listing(listing, folder)
    parts = [part for part in joined.split("/") if part not in ("", ".", "..")]
    for ending in ("/".join(parts[start:]) for start in range(max(0, len(parts) - 20), len(parts))):
        location = known.get(normalize_path(posixpath.join(yaml_folder, ending)))
        if location and infer_split(ending) == infer_split(entry):
            return location
    return None


def _add_to_listing(listing: FileListing, folder: Path) -> str | None:
    folder, root = folder.resolve(), listing.root.resolve()
    if root.is_relative_to(folder) and root != folder:
        return None  # "/" or ".." is a mistake, and far too much to list.
    name = "" if folder == root else (folder.relative_to(root) if folder.is_relative_to(root) else folder).as_posix()
    listing.add_folder(name)
    listing.add_folder(_labels_folder(name))
    return name if name in listing.folders else None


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


@lru_cache(maxsize=1024)
def _labels_folder(image_folder: str) -> str:
    return re.sub(r"(?i)^(.*/)?(?:jpeg)?images(?=/|$)", r"\1labels", image_folder)


def _label_file_finder(listing: FileListing, in_any_folder: bool) -> Callable[[str], str | None]:
    """Return a function that finds an image's label file: in labels/, next to it, or anywhere with `in_any_folder`."""
    if in_any_folder:
        by_stem = {normalize_path(stem_of(file)): file for file in listing.files(".txt")}
        counts = Counter(normalize_path(stem_of(file)) for file in (*listing.files(".txt"), *listing.images))
        if any(counts[stem] > 2 for stem in by_stem):
            by_stem = {}  # Matching the files to the images would be a guess.
        return lambda image: by_stem.get(normalize_path(stem_of(image)))
    by_path = {normalize_path(without_suffix(file)): file for file in listing.files(".txt")}

    def find(image: str) -> str | None:
        folder, stem = posixpath.split(without_suffix(image))
        paths = (normalize_path(posixpath.join(each, stem)) for each in (_labels_folder(folder), folder))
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
    without_image = _labels_without_image(listing, locations, set(label_files))
    names += without_image.keys()
    label_files += without_image.values()
    if not names:
        raise InputError(f"{listing.full_path(locations[0])}: contains no images.")

    rows: list[tuple[int, int, str, list[float]]] = []  # image index, line number, class and box
    unreadable = {}
    for image, file in enumerate(label_files):
        try:
            text = read_text(listing.root / file, MAX_LABEL_BYTES) if file else ""
            rows += [
                (image, number, fields[0], _parse_box(fields[1:], label_format.has_keypoints))
                for number, line in enumerate(text.splitlines(), 1)
                if (fields := _split_fields(line))
            ]
        except InputError as error:
            unreadable[image] = str(error)

    box_classes = [field for _, _, field, _ in rows]
    class_names = label_format.class_names or _class_names_from_numbers(box_classes, problems)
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


def _list_images(listing: FileListing, split: str | None, location: str) -> list[str]:
    if location in listing.folders:
        return [image for image in listing.images if not location or image.startswith(f"{location}/")]
    names = [line.strip()[:MAX_NAME_LENGTH] for line in read_text(listing.root / location).splitlines() if line.strip()]
    matches = find_image_files(listing, names, (posixpath.dirname(location), ""), split)
    return [files[0] if len(files) == 1 else name for name, files in zip(names, matches, strict=True)]


def _labels_without_image(listing: FileListing, locations: list[str], used: set[str | None]) -> dict[str, str]:
    """Return the label files that are not `used`, each under the name that its image would have."""
    return {
        location + without_suffix(file.removeprefix(folder)): file
        for location in locations
        if location in listing.folders and (folder := _labels_folder(location)) != location
        for file in listing.files(".txt")
        if file.startswith(f"{folder}/") and file not in used and posixpath.basename(file) not in CLASS_LIST_FILES
    }


def _split_fields(line: str) -> list[str]:
    """Commas are decimal commas if something else separates the fields. Otherwise they are the separator."""
    # Files that were joined with `cat` or DOS `copy` have byte order marks or Ctrl-Z in the middle.
    line = line.partition("#")[0].replace('"', " ").strip("\ufeff\x1a ")
    fields = [field.strip(",") for field in line.replace(";", " ").split()]
    return [field.replace(",", ".") for field in (fields if len(fields) >= 5 else re.split(r"[\s,;]+", line)) if field]


def _parse_box(fields: list[str], has_keypoints: bool) -> list[float]:
    """Return the normalized xyxy box of the `fields` that follow the class."""
    values = [parse_number(field) for field in fields]
    if len(values) in (4, 5) or (has_keypoints and len(values) > 4):  # A fifth value is a score or a track id.
        center_x, center_y, width, height = values[:4]
        return [center_x - width / 2, center_y - height / 2, center_x + width / 2, center_y + height / 2]
    return bounding_box(values)  # This is a polygon, or the corners of a rotated box.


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
