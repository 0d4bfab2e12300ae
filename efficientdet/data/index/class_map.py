"""The setting `class_map`, which renames, merges and drops classes before anything else looks at their names."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from efficientdet.data.formats.raw_annotations import normalize_class_name
from efficientdet.data.index.cache import IndexedSplit
from efficientdet.data.index.classes import unknown_class_error
from efficientdet.data.index.dataset_index import Split
from efficientdet.data.index.ids import EXCLUDED
from efficientdet.data.index.problems import ProblemList

ClassMap = dict[str, str | None]  # a class's name in the annotations: its new name, or None to drop it


def check_class_map(class_map: ClassMap, classes: Iterable[str], dataset: str) -> None:
    """Raise InputError if `class_map` names a class that is not among the `classes` of the `dataset`."""
    known = list(dict.fromkeys(classes))
    for name in map(normalize_class_name, class_map):
        if name not in known:
            raise unknown_class_error("class_map", name, dataset, known)


def new_names(classes: Iterable[str], class_map: ClassMap) -> dict[str, str | None]:
    """Return what each of `classes` becomes. `class_map` is applied once, so it can also swap two names."""
    normalized = {normalize_class_name(old): new and normalize_class_name(new) for old, new in class_map.items()}
    return {name: normalized.get(name, name) or None for name in classes}


def apply_class_map(
    splits: Mapping[str, IndexedSplit], class_map: ClassMap, problems: ProblemList
) -> dict[str, IndexedSplit]:
    """Return `splits` with their classes changed by `class_map`. Each change is added to `problems`."""
    names = new_names((name for each in splits.values() for name in each.classes), class_map)
    counts = dict.fromkeys(names, 0)
    for each in {id(each): each for each in splits.values()}.values():  # train and val may be the same split
        for name, count in zip(each.classes, each.split.class_counts().tolist(), strict=True):
            counts[name] += count
    changes = (
        f"{old} is now {new}" if new else f"{old} is dropped, with its {counts[old]:,} boxes"
        for old, new in names.items()
        if old != new
    )
    problems.add("mapped_class", "class_map changes classes", changes, severity="note")
    return {name: map_split(each, class_map) for name, each in splits.items()}


def map_split(indexed: IndexedSplit, class_map: ClassMap) -> IndexedSplit:
    """Return `indexed` with its classes changed by `class_map`.

    Merged classes take the category id of the one that keeps its name, or else of the first.
    """
    names = new_names(indexed.classes, class_map)
    if all(old == new for old, new in names.items()):
        return indexed
    ids = {}
    for (old, new), category_id in zip(names.items(), indexed.split.category_ids, strict=True):
        if new is not None and (new not in ids or new == old):
            ids[new] = category_id
    labels: dict[str | None, int] = {name: label for label, name in enumerate(ids)}
    split = indexed.split.remap_labels([labels.get(new, EXCLUDED) for new in names.values()], list(ids.values()))
    has_merged = len(ids) < sum(new is not None for new in names.values())
    return replace(
        indexed,
        split=_without_duplicates(split) if has_merged else split,
        classes=list(ids),
        supercategories=[name for name in indexed.supercategories if names.get(name) == name],
    )


def _without_duplicates(split: Split) -> Split:
    """An object that was labeled with two classes has the same box twice once they are merged."""
    images = split.box_image_indices()
    keep = np.zeros(len(images), bool)
    keep[np.unique(np.column_stack([images, split.labels, split.crowd, split.boxes]), return_index=True, axis=0)[1]] = 1
    copies = np.column_stack([images, split.labels, np.ones_like(images)])[~keep]
    return replace(
        split.select_boxes(keep),
        fixed_box_info=np.concatenate([split.fixed_box_info, copies]),
        fixed_boxes=np.concatenate([split.fixed_boxes, np.stack([split.boxes[~keep]] * 2, 1)]),
    )
