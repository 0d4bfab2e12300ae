"""One list of classes for all splits. Classes are matched by name, and `obj_list` selects or renames them."""

import difflib
from collections.abc import Mapping, Sequence

import numpy as np

from efficientdet.data.formats.raw_annotations import normalize_class_name
from efficientdet.data.index.cache import IndexedSplit
from efficientdet.data.index.dataset_index import Split
from efficientdet.data.index.ids import EXCLUDED, Id
from efficientdet.data.index.problems import ProblemList
from efficientdet.errors import InputError

_BACKGROUND_NAMES = ("background", "_background_", "__background__", "__ignore__")  # from labelme and mask formats


def choose_classes(
    splits: Sequence[IndexedSplit], obj_list: Sequence[str] | None, problems: ProblemList
) -> dict[str, str]:
    """Return the classes of `splits` in label order, as {name in the dataset: final name}.

    `obj_list` selects or renames classes. Each class that is dropped or renamed is added to `problems`.
    """
    ids: dict[str, Id] = {}
    used = set()
    for indexed in splits:
        for name, category_id in zip(indexed.classes, indexed.split.category_ids, strict=True):
            ids.setdefault(name, category_id)
        used |= {indexed.classes[label] for label in np.flatnonzero(np.bincount(indexed.split.labels))}
    parents = [name for name in ids if name not in used and any(name in each.supercategories for each in splits)]
    problems.add("parent_category", "supercategories without boxes are skipped", parents, severity="note")
    background = [
        name for name in ids if name not in used and name not in parents and name.lower() in _BACKGROUND_NAMES
    ]
    problems.add("background_category", "background categories without boxes are skipped", background, severity="note")
    classes = [name for name in ids if name not in parents and name not in background]
    if obj_list is None:
        return {name: name for name in classes}

    requested = {position: name for position, name in enumerate(map(normalize_class_name, obj_list), 1) if name}
    unknown = [name for name in requested.values() if name not in ids]
    if not unknown:
        unlisted = [name for name in ids if name in used and name not in requested.values()]
        distinct_splits = {id(each): each for each in splits}.values()  # train and val may be the same split
        num_boxes = sum(_count_boxes(each, set(unlisted)) for each in distinct_splits)
        message = f"classes that are not in obj_list are skipped, which drops {num_boxes:,} boxes"
        problems.add("unlisted_class", message, unlisted, severity="note")
        return {name: name for name in requested.values()}

    # If the positions in obj_list are exactly the category ids, obj_list renames the classes.
    name_of_id = {str(ids[name]): name for name in classes}
    if name_of_id.keys() == set(map(str, requested)) and len(set(requested.values())) == len(requested):
        renamed = {name_of_id[str(position)]: name for position, name in requested.items()}
        if all(old == new or new not in ids for old, new in renamed.items()):  # A typo must not swap two classes.
            changes = (f"{old} is now {new}" for old, new in renamed.items() if old != new)
            problems.add("renamed_class", "obj_list renames classes, by their category ids", changes)
            return renamed
    raise unknown_class_error("obj_list", unknown[0], splits[0].split.source, classes)


def unknown_class_error(setting: str, name: str, dataset: str, classes: Sequence[str]) -> InputError:
    """Return the error for a `name` in `setting` that is not among the `classes` of the `dataset`."""
    similar = [each for each in classes if each.lower() == name.lower()] or difflib.get_close_matches(name, classes, 1)
    return InputError(
        f"{setting} names {name!r}, which is not a class of {dataset}. "
        + (f"Did you mean {similar[0]!r}? " if similar else "")
        + f"Its classes are {', '.join(map(repr, classes[:30]))}"
        + (", ...." if len(classes) > 30 else ".")
    )


def relabel_split(indexed: IndexedSplit, classes: Mapping[str, str], splits: Sequence[IndexedSplit]) -> Split:
    """Return the split of `indexed`, with its labels numbered as in `classes`.

    A class that it does not list gets its category id from the other `splits`, or an unused id if that one is taken.
    """
    ids = dict(zip(indexed.classes, indexed.split.category_ids, strict=True))
    used_ids = {str(each) for each in (*ids.values(), *(each for each, _ in indexed.split.extra_categories))}
    for other in splits:
        for name, category_id in zip(other.classes, other.split.category_ids, strict=True):
            if name in classes and name not in ids:
                while str(category_id) in used_ids:
                    category_id = category_id + 1 if isinstance(category_id, int) else len(used_ids)
                ids[name] = category_id
                used_ids.add(str(category_id))
    labels = {name: label for label, name in enumerate(classes)}
    return indexed.split.remap_labels(
        [labels.get(name, EXCLUDED) for name in indexed.classes], [ids[name] for name in classes]
    )


def report_unshared_classes(
    splits: Mapping[str, IndexedSplit], classes: Mapping[str, str], problems: ProblemList
) -> None:
    """Add to `problems` the `classes` that only some of `splits` list, and the classes that only the test split has."""
    records = []
    dropped = set()
    classes_of = {split: set(indexed.classes) for split, indexed in splits.items()}
    for name in dict.fromkeys(name for indexed in splits.values() for name in indexed.classes):
        present_in = [split for split in splits if name in classes_of[split]]
        if len(present_in) < len(splits) and (name in classes or present_in == ["test"]):
            records.append(f"{name} (only in {' and '.join(present_in)})")
            dropped |= {name} - classes.keys()
    message = "classes are listed by only some splits"
    if num_dropped := _count_boxes(splits["test"], dropped) if dropped else 0:
        message += f", which drops {num_dropped:,} of the {splits['test'].split.class_counts().sum():,} boxes of test"
    problems.add(
        "unshared_class", message, records, "If two names mean one class, merge them with --class_map OLD=NEW."
    )


def _count_boxes(indexed: IndexedSplit, classes: set[str]) -> int:
    counts = zip(indexed.classes, indexed.split.class_counts().tolist(), strict=True)
    return sum(count for name, count in counts if name in classes)
