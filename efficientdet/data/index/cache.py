"""Indexing one split: read its annotations, check its images and boxes, and cache the result until a file changes."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from efficientdet.data.formats.raw_annotations import AnnotationSource
from efficientdet.data.images.levels import ValueRange, choose_levels
from efficientdet.data.index.array_store import StoreContents, digest, load_or_create
from efficientdet.data.index.dataset_index import Split
from efficientdet.data.index.file_listing import FileListing
from efficientdet.data.index.ids import pack_ids, pack_texts
from efficientdet.data.index.problems import Problem, ProblemList
from efficientdet.data.index.sanitize import sanitize_boxes, scan_declared_sizes, scan_images
from efficientdet.data.index.similarity import read_appearance


@dataclass(frozen=True)
class ReadOptions:
    """The settings that change how annotations are read."""

    exif: str = "auto"
    ignore_difficult: bool = False


DEFAULT_OPTIONS = ReadOptions()


@dataclass(frozen=True)
class IndexedSplit:
    """A split whose labels still refer to its own list of classes."""

    split: Split
    classes: list[str]
    supercategories: list[str]
    value_range: ValueRange | None  # of the images with more than 8 bits
    problems: list[Problem]
    listed: np.ndarray  # each image in the annotations, skipped or not, with the fields names, has_boxes and usable


def index_source(
    listing: FileListing,
    source: AnnotationSource,
    folder: Path,
    with_images: bool,
    options: ReadOptions = DEFAULT_OPTIONS,
) -> IndexedSplit:
    """Index one source, or load its index from the cache.

    Args:
        listing: The files of the dataset.
        source: The split to index.
        folder: The folder of the index cache.
        with_images: Whether to find and check the images. Formats that need the image sizes always do.
        options: How to read the annotations.
    """
    with_images = with_images or source.needs_images
    root = listing.root.resolve()
    key = digest(
        code_fingerprint(), root, listing.fingerprint(), source.file, source.name, source.layout, with_images, options
    )
    store = load_or_create(folder, key, lambda: _build(listing, source, with_images, options))
    if unlisted := store.metadata["unlisted_images"]:  # The listing's fingerprint does not cover these.
        key = digest(key, [_size_and_mtime(root / name) for name in unlisted])
        store = load_or_create(folder, key, lambda: _build(listing, source, with_images, options))
    metadata = store.metadata
    split = Split(
        name=source.name,
        source=listing.full_path(source.file),
        root=root,
        category_ids=tuple(metadata["category_ids"]),
        extra_categories=tuple(map(tuple, metadata["extra_categories"])),
        store=store,
        sources=(),
        **{name: array for name, array in store.arrays.items() if name != "listed"},
    )
    return IndexedSplit(
        split=split,
        classes=metadata["classes"],
        supercategories=metadata["supercategories"],
        listed=store.arrays["listed"],
        value_range=metadata["value_range"] and ValueRange(*metadata["value_range"]),
        problems=[replace(Problem(*row), file=split.source, records=tuple(row[-1])) for row in metadata["problems"]],
    )


def memory_map_split(split: Split, folder: Path) -> Split:
    """Return `split` with its arrays memory-mapped from the index cache in `folder`."""
    if split.store is not None:
        return split
    arrays = split.arrays()
    store = load_or_create(folder, digest(*arrays, *arrays.values()), lambda: (arrays, None))
    return replace(split, store=store, **store.arrays)  # type: ignore[arg-type]


def _build(listing: FileListing, source: AnnotationSource, with_images: bool, options: ReadOptions) -> StoreContents:
    problems = ProblemList(listing.full_path(source.file))
    with pause_garbage_collection():
        raw = source.read(problems)
        with_images = with_images or raw.box_format == "normalized xyxy"
        scan = (
            scan_images(listing, source, raw, options.exif, problems)
            if with_images
            else scan_declared_sizes(raw, problems)
        )
        split = Split(
            name=source.name,
            source=problems.file,
            root=listing.root,
            names=pack_texts(scan.names),
            ids=pack_ids(raw.image_ids),
            sizes=scan.sizes,
            ignore_exif=scan.ignore_exif,
            category_ids=(),
            extra_categories=(),
            excluded_ids=pack_ids(raw.unlisted_image_ids),
            store=None,
            sources=(),
            **sanitize_boxes(raw, scan, options.ignore_difficult, problems),
        ).subset(scan.usable)
        opened = {name for name, usable in zip(scan.names, scan.usable, strict=True) if usable and with_images}
        metadata = {
            "classes": raw.classes,
            "category_ids": raw.category_ids,
            "extra_categories": raw.extra_categories,
            "supercategories": raw.supercategories,
            "value_range": scan.value_range,
            "problems": [astuple(problem) for problem in problems],
            "unlisted_images": sorted(opened.difference(listing.images)),
        }
        has_boxes = np.isin(np.arange(len(scan.usable)), raw.image_indices)
        names = pack_texts(raw.file_names)
        fields = [("names", names.dtype), ("has_boxes", bool), ("usable", bool)]
        listed = np.rec.fromarrays([names, has_boxes, scan.usable], fields)
        del raw  # Otherwise the garbage collector would visit its millions of objects when it resumes.
    appearance = read_appearance(split, choose_levels(scan.value_range)) if with_images else {}
    return split.arrays() | appearance | {"listed": listed}, metadata


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Parsing creates millions of objects and no cycles, and the garbage collector would visit them repeatedly."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _size_and_mtime(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


@cache
def code_fingerprint() -> str:
    """Hash this package's source, so that an index made by another version is not used."""
    return digest(*(file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py"))))
