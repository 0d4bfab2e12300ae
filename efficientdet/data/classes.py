"""One list of classes for all splits: matched by name, then narrowed or renamed by `obj_list`."""

import difflib
from collections.abc import Mapping, Sequence

import numpy as np

from efficientdet.data.formats.raw_annotations import normalize_class_name
from efficientdet.data.ids import EXCLUDED, Id
from efficientdet.data.index import Split
from efficientdet.data.index_cache import IndexedSplit
from efficientdet.data.problems import Problems
from efficientdet.errors import InputError

_PLACEHOLDERS = ("background", "_background_", "__background__", "__ignore__")  # from labelme and from mask formats


def choose_classes(parts: Sequence[IndexedSplit], obj_list: Sequence[str] | None, problems: Problems) -> dict[str, str]:
    """The dataset's name for each label, in order, with the name that it goes by."""
    ids: dict[str, Id] = {}
    used = set()
    for part in parts:
        for name, category_id in zip(part.classes, part.split.category_ids, strict=True):
            ids.setdefault(name, category_id)
        used |= {part.classes[label] for label in np.flatnonzero(np.bincount(part.split.labels))}
    parents = [name for name in ids if name not in used and any(name in part.parents for part in parts)]
    problems.add("parent_category", "categories that only group the others are left out", parents, severity="note")
    unreal = [name for name in ids if name not in used and name not in parents and name.lower() in _PLACEHOLDERS]
    problems.add("background_category", "categories that stand for no object are left out", unreal, severity="note")
    real = [name for name in ids if name not in parents and name not in unreal]
    if obj_list is None:
        return {name: name for name in real}

    listed = {
        place + 1: normalize_class_name(name) for place, name in enumerate(obj_list) if normalize_class_name(name)
    }
    unknown = [name for name in listed.values() if name not in ids]
    if not unknown:
        others = (name for name in ids if name in used and name not in listed.values())
        problems.add("unlisted_class", "classes that obj_list does not name are left out", others, severity="note")
        return {name: name for name in listed.values()}

    names = {str(ids[name]): name for name in real}
    if names.keys() == set(map(str, listed)) and len(set(listed.values())) == len(listed):
        renamed = {names[str(number)]: name for number, name in listed.items()}
        if all(old == new or new not in ids for old, new in renamed.items()):  # else a typo would swap two classes
            changes = (f"{old} is now {new}" for old, new in renamed.items() if old != new)
            problems.add("renamed_class", "obj_list renames classes, by their category ids", changes)
            return renamed
    nearest = difflib.get_close_matches(unknown[0], ids, 1) or [n for n in ids if n.lower() == unknown[0].lower()]
    raise InputError(
        f"obj_list names {unknown[0]!r}, which is not a class of {parts[0].split.source}. "
        + (f"Did you mean {nearest[0]!r}? " if nearest else "")
        + f"Its classes are {', '.join(map(repr, list(names.values())[:30]))}{', ...' if len(names) > 30 else ''}."
    )


def with_classes(part: IndexedSplit, classes: Mapping[str, str], parts: Sequence[IndexedSplit]) -> Split:
    """The split under the dataset's labels. A class that it does not list borrows an id that it does not use."""
    ids = dict(zip(part.classes, part.split.category_ids, strict=True))
    taken = {str(each) for each in (*ids.values(), *(each for each, _ in part.split.other_categories))}
    for other in parts:
        for name, category_id in zip(other.classes, other.split.category_ids, strict=True):
            if name in classes and name not in ids:
                while str(category_id) in taken:
                    category_id = category_id + 1 if isinstance(category_id, int) else len(taken)
                ids[name] = category_id
                taken.add(str(category_id))
    labels = {name: label for label, name in enumerate(classes)}
    return part.split.remap_labels(
        [labels.get(name, EXCLUDED) for name in part.classes], [ids[name] for name in classes]
    )


def report_unshared(parts: Mapping[str, IndexedSplit], classes: Mapping[str, str], problems: Problems) -> None:
    lacking: dict[str, list[str]] = {}
    listed = {split: set(part.classes) for split, part in parts.items()}
    for name in dict.fromkeys(name for part in parts.values() for name in part.classes):
        having = [split for split in parts if name in listed[split]]
        if len(having) < len(parts) and (name in classes or having == ["test"]):
            lacking[name] = having
    problems.add(
        "unshared_class", "classes are listed by only some splits",
        (f"{name} (only in {' and '.join(having)})" for name, having in lacking.items()),
        "If two names mean one class, spell them alike.",
    )  # fmt: skip
