"""The layout of the output folder of `predict`. Its images have boxes drawn on them, so it is not a dataset."""

import os
from pathlib import Path

PREDICTIONS = "predictions.json"
COCO_ANNOTATIONS = "annotations.coco.json"
DATASET = "dataset"  # the subfolder with the clean images and their labels
DATASET_MARKER = ".predicted"  # a file in that subfolder, with a hash of the other files as `predict` wrote them


def is_predicted_dataset(folder: Path) -> bool:
    """Return whether `predict` wrote `folder` as a dataset."""
    return os.path.isfile(folder / DATASET_MARKER)  # noqa: PTH113  (Path.is_file raises on a long name)
