"""Reading YOLO label files: a line a box, with its class's number and its centre and size as fractions."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from efficientdet.data.ids import look_up
from efficientdet.data.locating import locate
from efficientdet.data.problems import Problems
from efficientdet.data.records import MAX_NAME_LENGTH, Records, bounds, class_name, number
from efficientdet.data.tree import Tree, folded, short_names, stem_of, without_suffix
from efficientdet.errors import InputError
from efficientdet.files import read_text

MAX_LABEL_BYTES = 32 << 20
MAX_UNNAMED_CLASSES = 10_000
NAME_LISTS = ("classes.txt", "labels.txt")


class Labelling(NamedTuple):
    names: dict[int, str]  # empty when the dataset does not name its classes
    has_keypoints: bool = False
    anywhere: bool = False  # the label files are in a folder of any name


@lru_cache(maxsize=1024)
def labels_folder(folder: str) -> str:
    return re.sub(r"(?i)^(.*/)?(?:jpeg)?images(?=/|$)", r"\1labels", folder)


def label_finder(tree: Tree, anywhere: bool = False) -> Callable[[str], str | None]:
    """Gives an image's label file: in labels/ or beside it, or with `anywhere`, the one of its name."""
    if anywhere:
        by_stem = {folded(stem_of(file)): file for file in tree.files(".txt")}
        counts = Counter(folded(stem_of(file)) for file in (*tree.files(".txt"), *tree.images))
        if any(counts[stem] > 2 for stem in by_stem):
            by_stem = {}  # which file is whose would be a guess
        return lambda image: by_stem.get(folded(stem_of(image)))
    files = {folded(without_suffix(file)): file for file in tree.files(".txt")}

    def find(image: str) -> str | None:
        folder, name = posixpath.split(without_suffix(image))
        places = (folded(posixpath.join(home, name)) for home in (labels_folder(folder), folder))
        return next(filter(None, map(files.get, places)), None)

    return find


def is_empty(tree: Tree, places: list[str]) -> bool:
    filled = (_images(tree, None, place) if place in tree.folders else tree.head(place).strip() for place in places)
    return not any(filled) and not _orphans(tree, places, set())


def read_labels(tree: Tree, role: str | None, places: list[str], labelling: Labelling, problems: Problems) -> Records:
    """`places` are folders of images, or files that list images."""
    names = list(dict.fromkeys(name for place in places for name in _images(tree, role, place)))
    files = list(map(label_finder(tree, labelling.anywhere), names))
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
                boxes.append(_box([number(word) for word in words[1:]], labelling.has_keypoints))

    named = labelling.names or _unnamed(classes, problems)
    own_ids = {name: each for each, name in reversed(named.items())}
    labels = {name: label for label, name in enumerate(dict.fromkeys(named.values()))}
    numbered = [(each, labels[name]) for each, name in named.items()]
    by_name = {name: label for name, label in labels.items() if np.isnan(number(name))}  # some tools write the name
    wanted = [class_name(word) if word in by_name else number(word) for word in classes]
    return Records(
        names, list(short_names(names)), np.zeros((len(names), 2), np.int32),
        list(labels), [own_ids[name] for name in labels],
        images=np.array([image for image, _ in lines], np.int64), labels=look_up([*numbered, *by_name.items()], wanted),
        boxes=np.array(boxes, np.float64).reshape(-1, 4), form="xyxy fractions",
        describe=lambda row: f"{files[lines[row][0]]}, line {lines[row][1]}", unreadable=unreadable,
        other_categories=[(each, label) for each, label in numbered if each != own_ids[named[each]]],
    )  # fmt: skip


def _images(tree: Tree, role: str | None, place: str) -> list[str]:
    if place in tree.folders:
        return [image for image in tree.images if not place or image.startswith(f"{place}/")]
    listed = [line.strip()[:MAX_NAME_LENGTH] for line in read_text(tree.root / place).splitlines() if line.strip()]
    found = locate(tree, listed, (posixpath.dirname(place), ""), role)
    return [files[0] if len(files) == 1 else name for name, files in zip(listed, found, strict=True)]


def _orphans(tree: Tree, places: list[str], used: set[str | None]) -> dict[str, str]:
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
    return bounds(values)  # an outline, or a turned box's corners


def _unnamed(classes: list[str], problems: Problems) -> dict[int, str]:
    numbers = {number(word) for word in set(classes)}
    used = sorted(int(each) for each in numbers if each.is_integer() and 0 <= each < MAX_UNNAMED_CLASSES)
    mend = "List the names in data.yaml or classes.txt."
    problems.add("no_categories", "the classes have no names, so they go by their numbers", map(str, used), mend)
    return {each: str(each) for each in used}
