"""The class names of a YOLO dataset. Its labels have only numbers, so a wrong list gives every box the wrong class."""

import posixpath
import re
from collections.abc import Iterable
from typing import Any

from efficientdet.common.files import read_text
from efficientdet.config.yaml_loader import read_yaml
from efficientdet.data.formats.json_files import as_object, as_objects, parse_json
from efficientdet.data.formats.raw_annotations import normalize_class_name, parse_number
from efficientdet.data.index.file_listing import FileListing, stem_key, suffix_of
from efficientdet.data.index.problems import ProblemList
from efficientdet.errors import InputError

MAX_UNNAMED_CLASSES = 10_000
CLASS_LIST_FILES = ("classes.txt", "labels.txt", "notes.json")  # The last is Label Studio's.
DARKNET_STOCK_FILES = (
    "coco",
    "voc",
    "9k",
    "openimages",
    "imagenet",
    "imagenet1k",
    "imagenet22k",
    "imagenet9k",
    "combine9k",
)

ClassNames = dict[int, str]  # by class number


def read_yaml_names(listing: FileListing, file: str, config: dict[str, Any]) -> ClassNames:
    """Return the `names` in `config`, which is the YAML `file` of `listing`."""
    names = config.get("names") or []
    if isinstance(names, dict | list):
        pairs = [(str(key), name) for key, name in (names.items() if isinstance(names, dict) else enumerate(names))]
        if all(re.fullmatch(r"[0-9]{1,9}", key) and isinstance(name, str) for key, name in pairs):
            return dict(sorted((int(key), normalize_class_name(name) or key) for key, name in pairs))
    raise InputError(f"{listing.full_path(file)}: `names` must be a list of class names, or lines such as `0: cat`.")


def read_class_list(listing: FileListing, file: str) -> ClassNames:
    """Return the names in `file` of `listing`, which has one on each line or is Label Studio's notes.json."""
    if suffix_of(file) == ".json":
        path = listing.root / file
        categories = as_objects(as_object(parse_json(read_text(path), path)).get("categories"), path, "`categories`")
        return read_yaml_names(listing, file, {"names": {str(each.get("id")): each.get("name") for each in categories}})
    lines = read_text(listing.root / file).strip().splitlines()
    return {number: normalize_class_name(line) or str(number) for number, line in enumerate(lines)}


def is_class_list(file: str) -> bool:
    """Return whether `file` is named as a list of classes is."""
    return file.lower().endswith((".names", ".labels")) or posixpath.basename(file).lower() in CLASS_LIST_FILES


def find_class_names(listing: FileListing) -> ClassNames:
    """Return the names in the class lists of `listing`, or none. Raise InputError if two lists disagree."""
    files = _class_lists(listing, ".names", ".labels") or _class_lists(listing, ".txt")
    files = files or listing.files(".names") or _class_lists(listing, ".json")
    if not files:
        return {}
    lists = {file: read_class_list(listing, file) for file in files}
    longest = max(lists, key=lambda file: len(lists[file]))
    for file, names in lists.items():
        if not names.items() <= lists[longest].items():
            raise _disagreement(listing, file, longest)
    if not listing.legacy_splits:
        compare_with_class_lists(listing, longest, lists[longest])
    return lists[longest]


def compare_with_class_lists(listing: FileListing, file: str, names: ClassNames, folder: str = "") -> None:
    """Refuse the `names` of `file` if a list in `folder` has them in another order. Report one with other names."""
    position_of = {name.casefold(): position for position, name in reversed(list(enumerate(names.values())))}
    used = list(names.values())
    different = []
    for other in _class_lists(listing, ".names", ".labels", ".txt", ".json"):
        is_compared = other != file and (not folder or other.startswith(f"{folder}/"))
        listed = read_class_list(listing, other).values() if is_compared else ()
        changed = [theirs for ours, theirs in zip(used, listed, strict=False) if ours.casefold() != theirs.casefold()]
        if any(name.casefold() in position_of for name in changed):
            raise _disagreement(listing, file, other)
        if changed:
            different.append(f"{other} has {changed[0]!r:.60}")
    listing.problems.add(
        "other_class_list",
        f"the class names of {file} are used, but other lists differ",
        different,
        "If another list is the right one, give it to --data.",
    )


def compare_with_yamls(listing: FileListing, file: str, others: Iterable[str]) -> None:
    """Refuse the YAML `file` if one of the `others` has its names in another order. The rest describe other data."""
    names = list(read_yaml_names(listing, file, read_yaml(listing.root / file)).values())
    for other in others:
        try:
            listed = list(read_yaml_names(listing, other, read_yaml(listing.root / other)).values())
        except InputError:
            continue  # It is another program's file.
        if listed != names and sorted(listed) == sorted(names):
            raise _disagreement(listing, file, other)


def check_class_count(listing: FileListing, file: str, key: str, value: object, names: ClassNames) -> None:
    """Report the `value` of `key` in `file` of `listing`, a number of classes, if it is not the number of `names`."""
    if names and value and parse_number(value) != len(names):
        record = f"{file} has {key} {value!s:.20}, but there are {len(names):,} names"
        listing.problems.add("class_count", "the number of classes does not fit the names, which are used", [record])


def name_classes_by_number(box_classes: Iterable[str], problems: ProblemList) -> ClassNames:
    """Return the numbers among `box_classes`, the first fields of the rows, as names. That is added to `problems`."""
    numbers = {parse_number(field) for field in set(box_classes)}
    used = sorted(int(number) for number in numbers if number.is_integer() and 0 <= number < MAX_UNNAMED_CLASSES)
    problems.add(
        "no_categories",
        "the classes have no names, so their numbers are used",
        map(str, used),
        "List the names in data.yaml or classes.txt.",
    )
    return {number: str(number) for number in used}


def _class_lists(listing: FileListing, *suffixes: str) -> list[str]:
    """The lists that come with Darknet do not count, nor does a notes.json of another program."""
    files = [
        file for file in filter(is_class_list, listing.files(*suffixes)) if stem_key(file) not in DARKNET_STOCK_FILES
    ]
    return [
        file
        for file in files
        if suffix_of(file) != ".json" or (not listing.legacy_splits and '"Label Studio"' in listing.head(file))
    ]


def _disagreement(listing: FileListing, first: str, second: str) -> InputError:
    return InputError(
        f"{listing.root}: {first} and {second} list different classes for the same numbers, so boxes could get the "
        "wrong class. Give the correct file to --data, or remove the other."
    )
