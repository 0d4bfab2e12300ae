"""Reading YOLO label files: a line a box, with its class's number and its center and size as fractions."""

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
    infer_split,
    is_named_as_split,
    normalize_path,
    short_names,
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
from efficientdet.data.problems import Problems
from efficientdet.errors import InputError

MAX_LABEL_BYTES = 32 << 20
MAX_UNNAMED_CLASSES = 10_000
NAME_LISTS = ("classes.txt", "labels.txt")


class Labeling(NamedTuple):
    names: dict[int, str]  # empty when the dataset does not name its classes
    has_keypoints: bool = False
    anywhere: bool = False  # the label files are in a folder of any name


@lru_cache(maxsize=1024)
def labels_folder(folder: str) -> str:
    return re.sub(r"(?i)^(.*/)?(?:jpeg)?images(?=/|$)", r"\1labels", folder)


def label_finder(tree: FileListing, anywhere: bool = False) -> Callable[[str], str | None]:
    """Gives an image's label file: in labels/ or beside it, or with `anywhere`, the one of its name."""
    if anywhere:
        by_stem = {normalize_path(stem_of(file)): file for file in tree.files(".txt")}
        counts = Counter(normalize_path(stem_of(file)) for file in (*tree.files(".txt"), *tree.images))
        if any(counts[stem] > 2 for stem in by_stem):
            by_stem = {}  # which file is whose would be a guess
        return lambda image: by_stem.get(normalize_path(stem_of(image)))
    files = {normalize_path(without_suffix(file)): file for file in tree.files(".txt")}

    def find(image: str) -> str | None:
        folder, name = posixpath.split(without_suffix(image))
        places = (normalize_path(posixpath.join(home, name)) for home in (labels_folder(folder), folder))
        return next(filter(None, map(files.get, places)), None)

    return find


def is_empty(tree: FileListing, places: list[str]) -> bool:
    filled = (_images(tree, None, place) if place in tree.folders else tree.head(place).strip() for place in places)
    return not any(filled) and not _orphans(tree, places, set())


def read_labels(
    tree: FileListing, role: str | None, places: list[str], labeling: Labeling, problems: Problems
) -> RawAnnotations:
    """`places` are folders of images, or files that list images."""
    names = list(dict.fromkeys(name for place in places for name in _images(tree, role, place)))
    files = list(map(label_finder(tree, labeling.anywhere), names))
    problems.add(
        "no_annotation", "images have no label file, and count as background",
        (name for name, file in zip(names, files, strict=True) if file is None), "If they hold objects, label them.",
    )  # fmt: skip
    orphans = _orphans(tree, places, set(files))
    names, files = [*names, *orphans], [*files, *orphans.values()]
    if not names:
        raise InputError(f"{tree.shown(places[0])}: holds no images.")

    lines: list[tuple[int, int]] = []
    classes, boxes, unreadable = [], [], {}
    for image, file in enumerate(files):
        try:
            text = read_text(tree.root / file, MAX_LABEL_BYTES) if file else ""
        except InputError as error:
            unreadable[image] = str(error)
            continue
        for place, line in enumerate(text.splitlines()):
            if words := _words(line):
                lines.append((image, place + 1))
                classes.append(words[0])
                boxes.append(_box([parse_number(word) for word in words[1:]], labeling.has_keypoints))

    named = labeling.names or _unnamed(classes, problems)
    own_ids = {name: each for each, name in reversed(named.items())}
    labels = {name: label for label, name in enumerate(dict.fromkeys(named.values()))}
    numbered = [(each, labels[name]) for each, name in named.items()]
    by_name = {
        name: label for name, label in labels.items() if np.isnan(parse_number(name))
    }  # some tools write the name
    wanted = [normalize_class_name(word) if word in by_name else parse_number(word) for word in classes]
    return RawAnnotations(
        names, list(short_names(names)), np.zeros((len(names), 2), np.int32),
        list(labels), [own_ids[name] for name in labels],
        images=np.array([image for image, _ in lines], np.int64), labels=lookup_ids([*numbered, *by_name.items()], wanted),
        boxes=np.array(boxes, np.float64).reshape(-1, 4), form="xyxy fractions",
        describe=lambda row: f"{files[lines[row][0]]}, line {lines[row][1]}", unreadable=unreadable,
        other_categories=[(each, label) for each, label in numbered if each != own_ids[named[each]]],
    )  # fmt: skip


def _images(tree: FileListing, role: str | None, place: str) -> list[str]:
    if place in tree.folders:
        return [image for image in tree.images if not place or image.startswith(f"{place}/")]
    listed = [line.strip()[:MAX_NAME_LENGTH] for line in read_text(tree.root / place).splitlines() if line.strip()]
    found = find_image_files(tree, listed, (posixpath.dirname(place), ""), role)
    return [files[0] if len(files) == 1 else name for name, files in zip(listed, found, strict=True)]


def _orphans(tree: FileListing, places: list[str], used: set[str | None]) -> dict[str, str]:
    """Label files without an image, by the name that it would have."""
    orphans = {}
    for place in places:
        if place in tree.folders and (home := labels_folder(place)) != place:
            for file in tree.files(".txt"):
                if file.startswith(f"{home}/") and file not in used and posixpath.basename(file) not in NAME_LISTS:
                    orphans[place + without_suffix(file.removeprefix(home))] = file
    return orphans


def _words(line: str) -> list[str]:
    """Commas part the numbers unless something else does, which leaves them to be decimal commas."""
    line = line.partition("#")[0].replace('"', " ").strip("\ufeff\x1a ")
    words = [word.strip(",") for word in line.replace(";", " ").split()]
    return [word.replace(",", ".") for word in (words if len(words) >= 5 else re.split(r"[\s,;]+", line)) if word]


def _box(values: list[float], has_keypoints: bool) -> list[float]:
    if len(values) in (4, 5) or (has_keypoints and len(values) > 4):  # a fifth is a score or a track
        across, down, width, height = values[:4]
        return [across - width / 2, down - height / 2, across + width / 2, down + height / 2]
    return bounding_box(values)  # an outline, or a turned box's corners


def _unnamed(classes: list[str], problems: Problems) -> dict[int, str]:
    numbers = {parse_number(word) for word in set(classes)}
    used = sorted(int(each) for each in numbers if each.is_integer() and 0 <= each < MAX_UNNAMED_CLASSES)
    mend = "List the names in data.yaml or classes.txt."
    problems.add("no_categories", "the classes have no names, so they go by their numbers", map(str, used), mend)
    return {each: str(each) for each in used}


_NAMES_KEY = re.compile(rb"""(?m)^(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s{]{0,8}["']?names["']?\s?:""")


def find_described(tree: FileListing) -> list[AnnotationSource]:
    files = tree.files(".yaml", ".yml")
    files = [file for file in files if stem_of(file) == "data" or _NAMES_KEY.search(tree.head(file))]
    if not files:
        return []
    files = [file for file in files if file.count("/") == min(each.count("/") for each in files)]
    file, *others = [file for file in files if stem_of(file) in ("data", "dataset")] or files
    if others:
        raise InputError(f"{tree.root}: both {file} and {others[0]} describe a YOLO dataset. Name one data.yaml.")
    description = read_yaml(tree.root / file)
    labeling = Labeling(_names(tree.shown(file), description) or _listed_names(tree), "kpt_shape" in description)
    by_folder = _folders_by_role(tree)
    sources: list[AnnotationSource] = []
    named: set[str | None] = set()
    for role in ("train", "val", "test"):
        given = next((description[key] for key in description if infer_split(key) == role and key.isalpha()), "")
        entries = [each for each in (given if isinstance(given, list) else [given]) if each not in ("", "null", "~")]
        places = [_resolve(tree, posixpath.dirname(file), description.get("path"), each) for each in entries]
        if None in places and (any(places) or (role == "train" and role not in by_folder)):
            raise InputError(
                f"{tree.shown(file)}: {role} names {entries[places.index(None)]!r:.200}, which is not there."
            )
        if places and None not in places:
            named.update(places)
            sources.append(_source(tree, role, [place for place in places if place is not None], labeling))
        elif free := [folder for folder in by_folder.get(role, []) if folder not in named]:
            sources.append(_source(tree, role, free, labeling))  # a split that the YAML misplaces or leaves out
    if tree.files(".xml") and not _folders_by_role(tree):
        return []  # a YAML beside Pascal VOC files that were never converted
    if "all" in by_folder and not sources:
        return [_source(tree, "all", by_folder["all"], labeling)]
    return sources


def find_bare(tree: FileListing) -> list[AnnotationSource]:
    """As labelImg, Label Studio, makesense and Darknet write it: no YAML, and perhaps a list of the names."""
    usual = _folders_by_role(tree)
    if not (by_folder := usual or _folders_by_role(tree, anywhere=True)):
        return []
    labeling = Labeling(_listed_names(tree), anywhere=not usual)
    places = (by_folder.keys() == {"all"} and _split_lists(tree)) or by_folder
    return [_source(tree, name, each, labeling) for name, each in places.items()]


def _split_lists(tree: FileListing) -> dict[str, list[str]]:
    """Darknet's train.txt and valid.txt, which part one folder of images."""
    lists: dict[str, list[str]] = defaultdict(list)
    for file in filter(is_named_as_split, tree.files(".txt")):
        first_line = tree.head(file).decode(errors="ignore").strip().partition("\n")[0]
        if suffix_of(first_line.strip()) in IMAGE_SUFFIXES:
            lists[stem_of(file)].append(file)
    return dict(lists) if "train" in map(infer_split, lists) else {}


def _source(tree: FileListing, name: str, places: list[str], labeling: Labeling) -> AnnotationSource:
    shown = labels_folder(places[0]) if labels_folder(places[0]) in tree.folders else places[0]
    read = partial(read_labels, tree, infer_split(name), places, labeling)
    empty = partial(is_empty, tree, places)
    return AnnotationSource("YOLO", name, infer_split(name), shown, ("",), read, needs_images=True, is_empty=empty)


def _folders_by_role(tree: FileListing, anywhere: bool = False) -> dict[str, list[str]]:
    """The folders whose images have label files."""
    label_of = label_finder(tree, anywhere)
    found: dict[str, list[str]] = defaultdict(list)
    seen = set()
    for image in tree.images if tree.files(".txt") else ():
        folder = posixpath.dirname(image)
        if folder not in seen and label_of(image):
            seen.add(folder)
            found[infer_split(folder) or "all"].append(folder)
    return dict(found)


def _resolve(tree: FileListing, home: str, base: Any, entry: Any) -> str | None:
    """The folder or list file that an entry means. Its path is often another computer's, of which the end is ours."""
    if not isinstance(entry, str):
        return None
    entry = entry.replace("\\", "/")
    whole = posixpath.join(base.replace("\\", "/") if isinstance(base, str) else "", entry)
    parts = [part for part in whole.split("/") if part not in ("", ".", "..")]
    endings = ["/".join(parts[start:]) for start in range(max(0, len(parts) - 20), len(parts))]
    known = {normalize_path(name): name for name in (*tree.folders, *tree.files(".txt"))}
    for spelled in (entry, whole):
        if place := known.get(normalize_path(posixpath.normpath(posixpath.join(home, spelled)))):
            return place
    for spelled in (whole, entry):
        if os.path.isdir(folder := tree.root / home / spelled):  # noqa: PTH112  (Path.is_dir raises on a long name)
            return _add_folder(tree, folder)
    for ending in endings:
        if infer_split(ending) == infer_split(entry) and (
            place := known.get(normalize_path(posixpath.join(home, ending)))
        ):
            return place
    return None


def _add_folder(tree: FileListing, folder: Path) -> str | None:
    folder, root = folder.resolve(), tree.root.resolve()
    if root.is_relative_to(folder) and root != folder:
        return None  # "/" or "..": a slip, and far too much to list
    name = (folder.relative_to(root) if folder.is_relative_to(root) else folder).as_posix()
    name = "" if name == "." else name
    tree.add(name)
    tree.add(labels_folder(name))
    return name if name in tree.folders else None


def _names(file: str, description: dict[str, Any]) -> dict[int, str]:
    names = description.get("names") or []
    numbered = names.items() if isinstance(names, dict) else enumerate(names) if isinstance(names, list) else None
    if numbered is not None:
        pairs = [(str(key), name) for key, name in numbered]
        if all(re.fullmatch(r"[0-9]{1,9}", key) and isinstance(name, str) for key, name in pairs):
            return dict(sorted((int(key), normalize_class_name(name) or key) for key, name in pairs))
    raise InputError(f"{file}: `names` must be a list of class names, or lines such as `0: cat`.")


def _listed_names(tree: FileListing) -> dict[int, str]:
    lists = [file for file in tree.files(".txt") if posixpath.basename(file).lower() in NAME_LISTS]
    found = {
        file: read_text(tree.root / file).strip().splitlines() for file in tree.files(".names", ".labels") or lists
    }
    longest = max(found, key=lambda file: len(found[file]), default=None)
    if longest is None:
        return {}
    for file, lines in found.items():
        if lines != found[longest][: len(lines)]:
            raise InputError(f"{tree.root}: {file} and {longest} list different classes. Keep the one that is right.")
    return {number: normalize_class_name(line) or str(number) for number, line in enumerate(found[longest])}
