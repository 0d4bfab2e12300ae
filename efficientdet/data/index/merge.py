"""Merging several sources into one dataset, and recording which classes each source does not label.

A source labels the classes that its train and val splits list, after `class_map`. In a format without a list of
classes, such as Pascal VOC, those are the names that its boxes use.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from efficientdet.config.settings import dataset_name
from efficientdet.data.images.levels import join_ranges
from efficientdet.data.index.cache import IndexedSplit
from efficientdet.data.index.class_map import ClassMap, apply_class_map, map_split, new_names
from efficientdet.data.index.classes import choose_classes, relabel_split, report_unshared_classes
from efficientdet.data.index.dataset_index import DatasetIndex, SourceInfo, Split, counts_to_offsets
from efficientdet.data.index.ids import EXCLUDED, Id, pack_ids, unpack_id
from efficientdet.data.index.problems import Problem, ProblemList
from efficientdet.data.index.source import DataSource
from efficientdet.data.index.splits import Splits

Categories = dict[str, Id]  # the category id of each class name, in label order

_EXPLAINED = ("train_only", "predicted_labels", "left_out_copy")  # problems that say why a source adds no images


def merge_sources(
    sources: Sequence[DataSource],
    per_source: Sequence[Splits],
    required: Sequence[str],
    class_map: ClassMap,
    partial_labels: bool | None,
    problems: ProblemList,
) -> dict[str, IndexedSplit]:
    """Join the splits of the same name. The classes and their ids do not depend on which splits are loaded.

    Args:
        sources: The sources, in the user's order.
        per_source: The splits that were loaded from each source.
        required: The splits that the command uses.
        class_map: It is applied to each source.
        partial_labels: Unless it is False, a source's images say nothing about the classes that it does not list.
        problems: The problems of their combination are added to it.
    """
    if len(sources) == 1:  # Its ids, names and per-split category ids stay as they are.
        return apply_class_map(per_source[0], class_map, problems)
    names = source_names([source.path for source in sources])
    defining = [source.index_if_usable(["train", "val"], with_images=False) for source in sources]
    listed = [_list_classes(splits, class_map, ProblemList("")) for splits in defining]
    _report_incomplete_merges(sources, defining, class_map)
    for source, splits, loaded in zip(sources, defining, per_source, strict=True):
        _report_source(source, splits, loaded, required, class_map)
    per_source = [
        apply_class_map(splits, class_map, source.problems) for source, splits in zip(sources, per_source, strict=True)
    ]
    _report_similar_names(names, listed, problems)

    merged = {}
    for name in dict.fromkeys([*required, *(name for splits in per_source for name in splits)]):
        parts = {number: splits[name] for number, splits in enumerate(per_source) if name in splits}
        labeled = list(listed)
        for number, part in parts.items() if name not in ("train", "val") else ():  # It may have further classes.
            labeled[number] = _list_classes({name: part}, {}, ProblemList("")) | listed[number]
        categories = _merge_categories([*listed, *labeled])
        infos = tuple(
            SourceInfo(
                name=source_name,
                path=source.path,
                root=source.listing.root.resolve(),
                layout=source.layout,
                unlisted=tuple(label for label, each in enumerate(categories) if each not in own),
                is_masked=partial_labels is not False,
            )
            for source_name, source, own in zip(names, sources, labeled, strict=True)
        )
        merged[name] = _concatenate(parts, categories, infos)
    return merged


def source_names(paths: Sequence[Path]) -> list[str]:
    """Return a distinct name for each of `paths`: its dataset's name, or as much of the path as tells it apart."""
    names = [dataset_name(path) for path in paths]
    parts = [path.resolve().parts[1:] for path in paths]
    for depth in range(1, max(map(len, parts)) + 1):
        counts = Counter(names)
        names = [
            name if counts[name] == 1 else "/".join(each[-depth:]) for name, each in zip(names, parts, strict=True)
        ]
    # On Windows, two paths may differ only in their drives.
    return names if len(set(names)) == len(names) else [f"{name}-{number}" for number, name in enumerate(names, 1)]


def report_masked_classes(index: DatasetIndex, required: Sequence[str]) -> Iterator[Problem]:
    """Say which classes of `index` each source of the `required` splits does not label, and what that means."""
    splits = [index.splits[name] for name in required]
    for number, source in enumerate(splits[0].sources):
        problems = ProblemList(str(source.path))
        classes = [index.classes[label] for label in source.unlisted]
        if not any(split.images_of_source(number).any() for split in splits):
            continue
        if not source.is_masked:
            message = "partial_labels is off, so classes that this source does not list are background in its images"
            problems.add("unmasked_class", message, classes, severity="note")
        elif len(classes) == len(index.classes):
            message = "this source lists none of the classes, so all are masked and its images teach only background"
            fix = "Match its names with --class_map. To use its images as background, set --partial_labels False."
            problems.add("masked_class", message, classes, fix)
        else:
            message = "classes that this source does not list are masked for its images, in the loss and in scoring"
            problems.add("masked_class", message, classes, severity="note")
        yield from problems


def _list_classes(splits: Splits, class_map: ClassMap, problems: ProblemList) -> Categories:
    """Placeholders such as Roboflow's supercategory do not count, even if another source has a class of that name."""
    mapped = [map_split(each, class_map) for each in splits.values()]
    classes = choose_classes(mapped, None, problems)
    return dict(zip(classes, relabel_split(mapped[0], classes, mapped).category_ids, strict=True)) if mapped else {}


def _merge_categories(per_source: Sequence[Categories]) -> Categories:
    """A class keeps its id in the first source that has it, unless an earlier class has that id."""
    merged: Categories = {}
    taken: set[str] = set()
    next_id = 1
    for name, category_id in (pair for categories in per_source for pair in categories.items()):
        if name in merged:
            continue
        while str(category_id) in taken:
            category_id = next_id
            next_id += 1
        merged[name] = category_id
        taken.add(str(category_id))
    return merged


def _concatenate(
    parts: Mapping[int, IndexedSplit], categories: Categories, infos: tuple[SourceInfo, ...]
) -> IndexedSplit:
    """Join `parts`, which are keyed by their position in `infos`."""
    labels = {name: label for label, name in enumerate(categories)}
    splits: list[Split] = []
    num_images = 0
    for number, part in parts.items():
        split = part.split.remap_labels([labels.get(name, EXCLUDED) for name in part.classes], [*categories.values()])
        ids = _prefix_ids(infos[number].name, np.concatenate([split.ids, split.excluded_ids]))
        splits.append(
            replace(
                split,
                ids=ids[: len(split)],
                excluded_ids=ids[len(split) :],
                fixed_box_info=split.fixed_box_info + np.array([num_images, 0, 0]),
                source_indices=np.full(len(split), number, np.int32),
            )
        )
        num_images += len(split)
    shared = [name for name in splits[0].arrays() if all(name in split.arrays() for split in splits)]
    arrays = dict.fromkeys(splits[0].arrays()) | {
        name: np.concatenate([getattr(split, name) for split in splits]) for name in shared
    }
    arrays["offsets"] = counts_to_offsets(np.concatenate([np.diff(split.offsets) for split in splits]))
    description = " + ".join(split.source for split in splits)
    return IndexedSplit(
        split=replace(splits[0], source=description, sources=infos, extra_categories=(), store=None, **arrays),  # type: ignore[arg-type]
        classes=list(categories),
        supercategories=[],
        value_range=join_ranges(part.value_range for part in parts.values()),
        problems=[problem for part in parts.values() for problem in part.problems],
        listed=np.empty(0),
    )


def _prefix_ids(source: str, packed: np.ndarray) -> np.ndarray:
    ids = [f"{source}:{unpack_id(each)}" for each in packed.tolist()]
    if len(set(ids)) < len(set(packed.tolist())):  # The source has both the id 3 and the id "3".
        ids = [f"{source}:{unpack_id(each)!r}" for each in packed.tolist()]
    return pack_ids(ids)


def _report_source(
    source: DataSource, defining: Splits, loaded: Splits, required: Sequence[str], class_map: ClassMap
) -> None:
    """Report what is particular to one source. `defining` are its train and val splits, before holding any out."""
    is_explained = source.is_train_only or any(each.kind in _EXPLAINED for each in source.problems)
    if not loaded.keys() & set(required) and not is_explained:
        message = f"this source has no {' or '.join(required)} split, so it adds no images"
        source.problems.append(Problem("unused_source", "warning", str(source.path), message, ""))
    if "train" not in required:
        return
    classes = _list_classes(defining, class_map, source.problems)
    mapped = {name: map_split(each, class_map) for name, each in defining.items()}
    report_unshared_classes(mapped, {name: name for name in classes}, source.problems)
    used = {each.classes[label] for each in mapped.values() for label in np.unique(each.split.labels)}
    source.problems.add(
        "empty_class",
        "classes that this source lists but has no box of are background in its images",
        (name for name in classes if name not in used),
        "If they were not labeled there, remove them from its list of classes.",
        "note",
    )


def _report_incomplete_merges(sources: Sequence[DataSource], defining: Sequence[Splits], class_map: ClassMap) -> None:
    """If one source tells cars from trucks, another that lists only cars has not labeled every vehicle."""
    members: list[dict[str, set[str]]] = []  # for each source, the names that become each class
    for splits in defining:
        members.append(defaultdict(set))
        for old, new in new_names(_list_classes(splits, {}, ProblemList("")), class_map).items():
            if new is not None:
                members[-1][new].add(old)
    for source, own in zip(sources, members, strict=True):
        records = (
            f"{new} lacks {', '.join(sorted(missing))}"
            for new, names in own.items()
            if (missing := {name for other in members if names < other.get(new, names) for name in other[new] - names})
        )
        source.problems.add(
            "incomplete_merge",
            "this source lists only some of the classes that class_map merges, so the others are background in it",
            records,
            "If its images show them, label them, or do not merge them.",
        )


def _report_similar_names(names: Sequence[str], listed: Sequence[Categories], problems: ProblemList) -> None:
    spellings: dict[str, dict[str, str]] = defaultdict(dict)  # each spelling, with the first source that has it
    for source, classes in zip(names, listed, strict=True):
        for name in classes:
            spellings[re.sub(r"[\s_-]", "", name.casefold()).removesuffix("s")].setdefault(name, source)
    records = (
        " and ".join(f"{name} (in {source})" for name, source in group.items())
        for group in spellings.values()
        if len(set(group.values())) > 1
    )
    message = "classes of different sources have similar names, and stay separate"
    problems.add("similar_class", message, records, "If they are one class, merge them with --class_map OLD=NEW.")
