"""The annotation formats, and finding out which one a folder or a file has. CONTRIBUTING.md says how to add one."""

import os
from pathlib import Path

from efficientdet.data.formats import (
    coco,
    createml,
    csv_table,
    cvat,
    darknet,
    dota,
    hugging_face,
    kitti,
    label_studio,
    labelme,
    model_maker,
    unsupported,
    voc,
    yolo,
)
from efficientdet.data.formats.raw_annotations import AnnotationSource
from efficientdet.data.formats.yolo_classes import is_class_list
from efficientdet.data.formats.yolo_labels import find_label_files
from efficientdet.data.index.file_listing import FileListing, list_files_near, suffix_of
from efficientdet.errors import InputError

RECORD_FORMATS = (
    cvat.FORMAT,
    labelme.FORMAT,
    label_studio.FORMAT,
    createml.FORMAT,
    hugging_face.FORMAT,
    csv_table.FORMAT,
    model_maker.FORMAT,
    kitti.FORMAT,
    dota.FORMAT,
)
FINDERS = (
    coco.find,
    yolo.find_with_yaml,
    voc.find,
    yolo.find_without_yaml,
    *(each.find for each in RECORD_FORMATS),
    yolo.find_without_labels,
    coco.find_damaged,
)
_EXPECTED = (
    "Expected COCO JSON, Pascal VOC, YOLO, CVAT XML, labelme, Label Studio JSON, CreateML, Hugging Face's "
    "metadata.jsonl, KITTI, DOTA, Model Maker's CSV, or a CSV file with columns such as filename, class, xmin, ymin, "
    "xmax and ymax."
)


def find_sources(listing: FileListing) -> list[AnnotationSource]:
    """Return the splits of the first format that is found in `listing`."""
    return next(filter(None, (find(listing) for find in FINDERS)), [])


def open_path(path: Path, legacy_splits: bool = False) -> tuple[FileListing, list[AnnotationSource]]:
    """Return the files and the splits of a dataset. Raise InputError if it has no annotations that can be read.

    Args:
        path: The dataset's folder, its data.yaml, or an annotation file. A file decides the format and which
            annotations are used, and its images are looked for near it.
        legacy_splits: Whether to find the splits and the crowds as version 0.1.0 did, for a run of that version.
    """
    if os.path.isdir(path):  # noqa: PTH112  (Path.is_dir raises on a long name)
        listing = FileListing(path)
        listing.legacy_splits = legacy_splits
        if sources := find_sources(listing):
            return listing, sources
        unsupported.refuse_any(listing, listing.files(*unsupported.SUFFIXES))
        csv_table.refuse_unknown_columns(listing, listing.files(*csv_table.FORMAT.suffixes))
        raise InputError(
            f"{path}: no annotations were found beside its {len(listing.images):,} images. {_EXPECTED}"
            + ("" if listing.images else " If it is an export, export it again with its images.")
        )
    if not os.path.isfile(path):  # noqa: PTH113
        raise InputError(f"{path}: there is no such file or folder. Check the path.")
    is_yaml = suffix_of(path.name) in (".yaml", ".yml")
    listing, file = (FileListing(path.parent), path.name) if is_yaml else list_files_near(path)
    listing.legacy_splits = legacy_splits
    listing.watch(file)
    if sources := _open_yaml(listing, file) if is_yaml else _open_file(listing, file):
        return listing, sources
    raise InputError(f"{path}: not an annotation file, or no images were found for it. {_EXPECTED}")


def _open_yaml(listing: FileListing, file: str) -> list[AnnotationSource]:
    sources = yolo.open_yaml(listing, file)
    if find_label_files(listing):
        return sources
    return dota.FORMAT.find(listing) or sources  # Roboflow writes a data.yaml for DOTA's labels too.


def _open_file(listing: FileListing, file: str) -> list[AnnotationSource]:
    suffix = suffix_of(file)
    if suffix == ".json" and coco.looks_like_coco(listing.root / file):
        return [coco.make_source(listing, file)]
    for each in RECORD_FORMATS:
        if suffix in each.suffixes and each.recognizes(listing.head(file)):
            return each.open(listing, file)
    unsupported.refuse_any(listing, [file])
    if suffix in csv_table.FORMAT.suffixes:
        csv_table.refuse_unknown_columns(listing, [file])
    if suffix == ".json" and not is_class_list(file):
        return [coco.make_source(listing, file)]  # Reading it says what is wrong with it.
    if suffix == ".xml" or (suffix == ".txt" and "imagesets/" in file.lower()):
        sources = voc.find(listing) or kitti.FORMAT.find(listing)
    elif suffix == ".data" and darknet.is_data_file(listing, file):
        return yolo.open_data_file(listing, file)
    elif is_class_list(file):
        sources = yolo.find_with_yaml(listing, file) or yolo.find_without_yaml(listing, file)
    elif suffix == ".txt":
        sources = yolo.find_with_yaml(listing) or yolo.find_without_yaml(listing)
        sources = sources or kitti.FORMAT.find(listing) or dota.FORMAT.find(listing)
    else:
        return []
    # A list of images selects its split. The file of one image, or a list of classes, stands for the whole dataset.
    return [source for source in sources if source.file == file] or sources
