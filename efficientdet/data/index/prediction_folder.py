"""The layout of the output folder of `predict`. Its images have boxes drawn on them, so it is not a dataset."""

import hashlib
import os
from collections.abc import Collection
from pathlib import Path

from efficientdet.common.console import format_list
from efficientdet.errors import InputError

PREDICTIONS = "predictions.json"
COCO_ANNOTATIONS = "annotations.coco.json"
DATASET = "dataset"  # the subfolder with the clean images and their labels
DATASET_MARKER = ".predicted"  # a file in that subfolder, with a hash of the other files as `predict` wrote them
PREDICTED_LABELS = ".predicted.json"  # beside it: its detections, as in PREDICTIONS, to tell which were corrected
LABEL_HASHES = ".predicted.sha256"  # beside it: `label_hashes`, to tell which format was corrected
_LABEL_FILES = {"coco": ("annotations/*.json",), "yolo": ("data.yaml", "labels/*.txt")}


def is_predicted_dataset(folder: Path) -> bool:
    """Return whether `predict` wrote `folder` as a dataset."""
    return os.path.isfile(folder / DATASET_MARKER)  # noqa: PTH113  (Path.is_file raises on a long name)


def is_prediction_folder(folder: Path, names: Collection[str]) -> bool:
    """Return whether `folder`, whose entries have these `names`, is an output of `predict --coco` or `--yolo`."""
    return PREDICTIONS in names and (COCO_ANNOTATIONS in names or bool(_datasets_in(folder, names)))


def find_clean_dataset(folder: Path) -> Path:
    """Return the dataset inside `folder` if that is an output of `predict`, and otherwise `folder` itself.

    Raises:
        InputError: It is such an output, but has no dataset or several.
    """
    names = os.listdir(folder)  # noqa: PTH208
    if not is_prediction_folder(folder, names):
        return folder
    datasets = _datasets_in(folder, names)
    if len(datasets) > 1:
        raise InputError(
            f"{folder}: has several datasets ({format_list(map(str, datasets))}). Give one of them as --data."
        )
    if not datasets:
        raise InputError(
            f"{folder}: this is an output of `predict`, whose images have boxes drawn on them, so it is not a dataset. "
            f"Run `predict --coco` again, which adds {DATASET}/ with the clean images, or move {COCO_ANNOTATIONS} to "
            f"the folder of the original images. If the images here are the originals, delete {PREDICTIONS}."
        )
    return datasets[0]


def label_hashes(folder: Path) -> dict[str, str]:
    """Return a hash of the label files of each format in the dataset `folder`. Copying the folder changes none."""
    hashes = {}
    for name, patterns in _LABEL_FILES.items():
        hasher = hashlib.sha256(name.encode())
        files = (file for pattern in patterns for file in folder.glob(pattern) if not file.name.startswith("."))
        # Line ends and file names do not count, because Git and archivers may change them.
        for content in sorted(hashlib.sha256(b" ".join(file.read_bytes().split())).digest() for file in files):
            hasher.update(content)
        hashes[name] = hasher.hexdigest()
    return hashes


def _datasets_in(folder: Path, names: Collection[str]) -> list[Path]:
    return sorted(folder / name for name in names if name.startswith(DATASET) and is_predicted_dataset(folder / name))
