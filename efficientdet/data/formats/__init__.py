"""The annotation formats. To add one, add a module with `find(listing) -> list[AnnotationSource]` and list it here."""

import os
from pathlib import Path

from efficientdet.data.file_listing import FileListing, list_files_near, suffix_of
from efficientdet.data.formats import coco, voc, yolo
from efficientdet.data.formats.raw_annotations import AnnotationSource
from efficientdet.errors import InputError

FINDERS = (coco.find, yolo.find_with_yaml, voc.find, yolo.find_without_yaml, coco.find_any_json)


def find_sources(listing: FileListing) -> list[AnnotationSource]:
    """Return the splits of the first format that is found in `listing`."""
    return next(filter(None, (find(listing) for find in FINDERS)), [])


def open_path(path: Path) -> tuple[FileListing, list[AnnotationSource]]:
    """Return the files and the splits of a dataset. Raise InputError if it has no annotations that can be read.

    Args:
        path: The dataset's folder, its data.yaml, or an annotation file. A file decides the format and which
            annotations are used, and its images are looked for near it.
    """
    if os.path.isdir(path):  # noqa: PTH112  (Path.is_dir raises on a long name)
        listing = FileListing(path)
        if sources := find_sources(listing):
            return listing, sources
        not_voc = f", and {xml[0]} is not Pascal VOC" if (xml := listing.files(".xml")) else ""
        raise InputError(
            f"{path}: no annotations were found beside its {len(listing.images):,} images{not_voc}. Expected COCO "
            "JSON (such as annotations/instances_train.json), Pascal VOC XML files, or YOLO's data.yaml with labels/."
            + ("" if listing.images else " If it is an export, export it again with its images.")
        )
    if not os.path.isfile(path):  # noqa: PTH113
        raise InputError(f"{path}: there is no such file or folder. Check the path.")
    if suffix_of(path.name) in (".yaml", ".yml"):
        listing = FileListing(path.parent)
        listing.watch(path.name)
        return listing, yolo.sources_of_yaml(listing, path.name)
    listing, file = list_files_near(path)
    listing.watch(file)
    return listing, [coco.make_source(listing, file)]
