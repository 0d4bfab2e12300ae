"""Indexing one split: read its annotations, check its images and boxes, and cache the result until a file changes."""

import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from efficientdet.data.formats.raw_annotations import AnnotationSource, RawAnnotations
from efficientdet.data.images.levels import ValueRange
from efficientdet.data.index.array_store import StoreContents, digest, load_or_create
from efficientdet.data.index.dataset_index import Split
from efficientdet.data.index.file_listing import FileListing, normalize_path, stem_key
from efficientdet.data.index.ids import pack_ids, pack_texts
from efficientdet.data.index.problems import Problem, ProblemList
from efficientdet.data.index.sanitize import sanitize_boxes, scan_declared_sizes, scan_images

VAL_FRACTION = 0.2  # of the images, held out if the dataset has no validation split
MAX_VAL_IMAGES = 5000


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
    held_out: np.ndarray  # (N,) bool: the images to validate on if the dataset has no validation split
    value_range: ValueRange | None  # of the images with more than 8 bits
    problems: list[Problem]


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
        _code_fingerprint(), root, listing.fingerprint(), source.file, source.name, source.layout, with_images, options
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
        **{name: array for name, array in store.arrays.items() if name != "held_out"},
    )
    return IndexedSplit(
        split=split,
        classes=metadata["classes"],
        supercategories=metadata["supercategories"],
        held_out=store.arrays["held_out"],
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
        held_out = _choose_held_out(raw)[scan.usable]
        del raw  # Otherwise the garbage collector would visit its millions of objects when it resumes.
    return split.arrays() | {"held_out": held_out}, metadata


def _choose_held_out(raw: RawAnnotations) -> np.ndarray:
    """Choose validation images by a hash of their names, so that no seed, order, path or missing image changes them."""
    # Roboflow's augmented copies of one image differ only after ".rf.", and must stay in the same split.
    keys = [re.sub(r"\.rf\.\w+$", "", stem_key(name)) or str(i) for i, name in enumerate(raw.file_names)]
    if len(set(keys)) < len(keys) / 2 and not any(".rf." in name for name in raw.file_names):
        keys = [normalize_path(name.replace("\\", "/")) or str(i) for i, name in enumerate(raw.file_names)]
    labeled = {keys[i] for i in np.unique(raw.image_indices[raw.image_indices >= 0]).tolist()}
    background = set(keys) - labeled
    fraction = min(VAL_FRACTION, MAX_VAL_IMAGES / len(keys))
    held_out = {
        *sorted(labeled, key=digest)[: max(len(labeled) > 1, round(fraction * len(labeled)))],
        *sorted(background, key=digest)[: round(fraction * len(background))],
    }
    return np.array([key in held_out for key in keys], bool)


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
def _code_fingerprint() -> str:
    """Hash this package's source, so that an index made by another version is not used."""
    return digest(*(file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py"))))
