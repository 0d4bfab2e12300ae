"""Indexing one source: read, find the images, mend the boxes, and keep the result until a file changes."""

import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from efficientdet.data.array_store import Contents, digest, load_or_create
from efficientdet.data.file_listing import FileListing, normalize_path, stem_of
from efficientdet.data.formats.raw_annotations import AnnotationSource, RawAnnotations
from efficientdet.data.ids import pack_ids, pack_texts
from efficientdet.data.index import Split
from efficientdet.data.problems import Problem, Problems
from efficientdet.data.sanitize import sanitize_boxes, scan_declared_sizes, scan_images

VAL_FRACTION, MAX_VAL_IMAGES = 0.2, 5000


@dataclass(frozen=True)
class IndexedSplit:
    """A source's images, labeled by its own classes."""

    split: Split
    classes: list[str]
    parents: list[str]
    held_out: np.ndarray  # the images to validate on, should the dataset have no validation split
    white_level: int | None
    problems: list[Problem]


def index_source(tree: FileListing, source: AnnotationSource, cache: Path, with_images: bool) -> IndexedSplit:
    with_images = with_images or source.needs_images
    root = tree.root.resolve()
    key = digest(_code_state(), root, tree.state(), source.file, source.name, with_images)
    stored = load_or_create(cache, key, lambda: _build(tree, source, with_images))
    if unlisted := stored.notes["unlisted"]:  # the tree's state does not cover images outside it
        key = digest(key, [_file_state(root / name) for name in unlisted])
        stored = load_or_create(cache, key, lambda: _build(tree, source, with_images))
    notes, arrays, shown = stored.notes, dict(stored.arrays), tree.shown(source.file)
    held_out = arrays.pop("held_out")
    split = Split(
        name=source.name, source=shown, root=root, category_ids=tuple(notes["category_ids"]),
        other_categories=tuple(map(tuple, notes["other_categories"])), stored=stored, **arrays,
    )  # fmt: skip
    problems = [replace(Problem(*values), file=shown, records=tuple(values[-1])) for values in notes["problems"]]
    return IndexedSplit(split, notes["classes"], notes["parents"], held_out, notes["white_level"], problems)


def memory_map_split(split: Split, cache: Path) -> Split:
    """The same split, with its arrays in the cache."""
    if split.stored is not None:
        return split
    arrays = split.arrays()
    stored = load_or_create(cache, digest(*arrays, *arrays.values()), lambda: (arrays, None))
    return replace(split, stored=stored, **stored.arrays)  # type: ignore[arg-type]


def _build(tree: FileListing, source: AnnotationSource, with_images: bool) -> Contents:
    problems = Problems(tree.shown(source.file))
    with _collector_paused():
        records = source.read(problems)
        survey = scan_images(tree, source, records, problems) if with_images else scan_declared_sizes(records, problems)
        split = Split(
            name=source.name, source=problems.file, root=tree.root, names=pack_texts(survey.names),
            ids=pack_ids(records.ids), sizes=survey.sizes, unrotated=survey.unrotated, category_ids=(),
            other_categories=(), left_out_ids=pack_ids(records.unlisted_ids), stored=None,
            **sanitize_boxes(records, survey, problems),
        ).subset(survey.usable)  # fmt: skip
        found = {name for name, usable in zip(survey.names, survey.usable, strict=True) if usable and with_images}
        notes = {
            "classes": records.classes,
            "category_ids": records.category_ids,
            "other_categories": records.other_categories,
            "parents": records.parents,
            "white_level": survey.white_level,
            "problems": [astuple(problem) for problem in problems],
            "unlisted": sorted(found.difference(tree.images)),
        }
        held_out = _held_out(records)[survey.usable]
        del records  # or the collector would wake to millions of objects
    return split.arrays() | {"held_out": held_out}, notes


def _held_out(records: RawAnnotations) -> np.ndarray:
    """A share chosen by a hash of file names, so that no seed, order, path or missing image changes it."""
    # Roboflow's augmented copies of one picture differ only after ".rf.", and must stay on one side.
    names = [
        re.sub(r"\.rf\.\w+$", "", normalize_path(stem_of(name))) or str(place)
        for place, name in enumerate(records.names)
    ]
    if len(set(names)) < len(names) / 2 and not any(".rf." in name for name in records.names):
        names = [normalize_path(name.replace("\\", "/")) or str(place) for place, name in enumerate(records.names)]
    labeled = {names[place] for place in np.unique(records.images[records.images >= 0]).tolist()}
    share = min(VAL_FRACTION, MAX_VAL_IMAGES / len(names))
    chosen = sorted(labeled, key=digest)[: max(len(labeled) > 1, round(share * len(labeled)))]
    background = set(names) - labeled
    held_out = {*chosen, *sorted(background, key=digest)[: round(share * len(background))]}
    return np.array([name in held_out for name in names], bool)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Parsing makes millions of objects and no cycles, and the collector would walk them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _file_state(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


@cache
def _code_state() -> str:
    """An index that other code made is not trusted."""
    return digest(*(file.read_bytes() for file in sorted(Path(__file__).parent.rglob("*.py"))))
