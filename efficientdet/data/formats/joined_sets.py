"""Reading several exports as one set, such as the tasks of a labeling project that were unpacked side by side."""

import posixpath
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np

from efficientdet.data.formats.raw_annotations import AnnotationSource, RawAnnotations
from efficientdet.data.index.file_listing import FileListing, files_by_folder, image_ids_from_paths
from efficientdet.data.index.ids import Id
from efficientdet.data.index.name_matching import find_image_files
from efficientdet.data.index.problems import ProblemList, join_problems
from efficientdet.errors import InputError


def join_exports(listing: FileListing, sets: Sequence[AnnotationSource]) -> AnnotationSource | None:
    """Return `sets` as one, if each is a file of the same name in a folder with its own images. Otherwise return None.

    Files of other names, or files that share their images, may be versions or splits. The user must choose among those.
    """
    if len(sets) < 2 or len({posixpath.basename(each.file) for each in sets}) > 1:
        return None
    paths = [each.file.split("/") for each in sets]
    depth = len(posixpath.commonprefix(paths))
    folders = ["/".join(parts[: depth + 1]) for parts in paths]
    images = files_by_folder(listing.images, folders)
    if len(images) < len(sets) or not all(images.values()):
        return None
    return replace(
        sets[0],
        name=" + ".join(each.file for each in sets),
        file="/".join(paths[0][:depth]),
        image_folders=("",),
        read=partial(_read, listing, sets, images),
        is_empty=lambda: all(each.is_empty() for each in sets),
    )


def _read(
    listing: FileListing, sets: Sequence[AnnotationSource], images: dict[str, list[str]], problems: ProblemList
) -> RawAnnotations:
    parts = []
    for source, folder in zip(sets, images, strict=True):
        if source.is_empty():
            continue
        own_problems = ProblemList(listing.full_path(source.file))
        raw = source.read(own_problems)
        problems.extend(own_problems)
        # The exports may use the same names, so each sees only its own images.
        own_files = FileListing(listing.root, ())
        own_files.images = images[folder]
        own_folders = [each for each in source.image_folders if f"{each}/".startswith(f"{folder}/")]
        matches = find_image_files(own_files, raw.file_names, own_folders, None)
        names = []
        for image, (name, files) in enumerate(zip(raw.file_names, matches, strict=True)):
            names.append(files[0] if len(files) == 1 else f"{folder}/{name}")
            if len(files) != 1:
                raw.unreadable[image] = f"{source.file} lists {name}, which matches {len(files)} files in {folder}"
        parts.append((source.file, replace(raw, file_names=names)))
    problems[:] = join_problems(problems)
    if len({raw.box_format for _, raw in parts}) != 1:
        raise InputError(
            f"{problems.file}: its exports are empty, or write their boxes differently. Give each to --data."
        )
    problems.add(
        "joined_sets",
        "these files are read as one set",
        (file for file, _ in parts),
        "To use them separately, choose with --train_set and --val_set.",
        "note",
    )
    return _concatenate([file for file, _ in parts], [raw for _, raw in parts])


def _concatenate(files: Sequence[str], parts: Sequence[RawAnnotations]) -> RawAnnotations:
    ids = _join_classes(parts)
    label_of = {name: label for label, name in enumerate(ids)}
    names = [name for raw in parts for name in raw.file_names]
    image_ids = [each for raw in parts for each in raw.image_ids]
    first_images = np.cumsum([0] + [len(raw.file_names) for raw in parts]).tolist()
    first_boxes = np.cumsum([0] + [len(raw.boxes) for raw in parts])
    image_indices, labels = [], []
    unreadable: dict[int, str] = {}
    for raw, first in zip(parts, first_images, strict=False):
        image_indices.append(np.where(raw.image_indices < 0, raw.image_indices, raw.image_indices + first))
        new_labels = np.array([*(label_of[name] for name in raw.classes), 0], np.int64)
        labels.append(np.where(raw.labels < 0, raw.labels, new_labels[raw.labels.clip(0)]))
        unreadable |= {image + first: reason for image, reason in raw.unreadable.items()}

    def per_box(field: str, default: float | bool) -> np.ndarray:
        arrays = [(getattr(raw, field), len(raw.boxes)) for raw in parts]
        return np.concatenate([np.full(size, default) if array is None else array for array, size in arrays])

    def describe_box(row: int) -> str:
        part = int(np.searchsorted(first_boxes, row, "right")) - 1
        text = parts[part].describe_box(row - int(first_boxes[part]))
        return text if text.startswith(files[part]) else f"{files[part]}, {text}"

    return RawAnnotations(
        file_names=names,
        image_ids=image_ids if len(set(image_ids)) == len(image_ids) else image_ids_from_paths(names),
        sizes=np.concatenate([raw.sizes for raw in parts]),
        classes=list(ids),
        category_ids=list(ids.values()),
        image_indices=np.concatenate(image_indices),
        labels=np.concatenate(labels),
        boxes=np.concatenate([raw.boxes for raw in parts]),
        box_format=parts[0].box_format,
        describe_box=describe_box,
        areas=per_box("areas", np.nan),
        crowd=per_box("crowd", False),
        difficult=per_box("difficult", False),
        exif_rule=parts[0].exif_rule,
        in_declared_size=per_box("in_declared_size", False),
        rotations=per_box("rotations", 0.0),
        supercategories=[name for raw in parts for name in raw.supercategories],
        unreadable=unreadable,
    )


def _join_classes(parts: Sequence[RawAnnotations]) -> dict[str, Id]:
    """A class keeps its id in the first part that has it. If that id is taken, it gets the lowest free one."""
    ids: dict[str, Id] = {}
    taken: set[str] = set()
    free_ids = (each for each in count(1) if str(each) not in taken)
    for raw in parts:
        for name, category_id in zip(raw.classes, raw.category_ids, strict=True):
            if name not in ids:
                ids[name] = next(free_ids) if str(category_id) in taken else category_id
                taken.add(str(ids[name]))
    return ids
