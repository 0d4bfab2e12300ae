"""Recognizing the images whose labels are still as `predict` wrote them. A model must not be scored on those."""

import json
import mmap
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from efficientdet.common.files import read_text
from efficientdet.data.formats.raw_annotations import normalize_class_name
from efficientdet.data.index.cache import IndexedSplit, pause_garbage_collection
from efficientdet.data.index.dataset_index import Split
from efficientdet.data.index.ids import as_id
from efficientdet.data.index.prediction_folder import DATASET_MARKER, PREDICTED_LABELS
from efficientdet.data.index.problems import ProblemList
from efficientdet.errors import InputError

_TOLERANCE = 0.05  # pixels, for the rounding of each format
_COCO_KEYS = {"id", "image_id", "category_id", "bbox", "area", "iscrowd", "segmentation", "score"}
_YOLO_ROW = re.compile(r"\d+( [01]\.\d{7}){4}")
_YOLO_CONFIG = "train: images\nnc: "


def find_predicted(indexed: IndexedSplit) -> np.ndarray:
    """Return the (N,) bool mask of the images of `indexed` that have the labels of `predict`, with no correction.

    The detections that `predict` keeps beside its dataset tell that exactly. Without them, the way that it writes
    boxes does, but an image that has only lost boxes then counts as uncorrected.
    """
    split = indexed.split
    folder = split.root.parent if split.root.name in ("annotations", "images", "labels") else split.root
    if os.path.isfile(folder / PREDICTED_LABELS):  # noqa: PTH113  (Path.is_file raises on a long name)
        return _has_these_detections(indexed, _read_detections(folder / PREDICTED_LABELS))
    if split.source.lower().endswith(".json"):
        is_predicted = _has_only_scored_boxes(split)
    elif os.path.isfile(folder / DATASET_MARKER) or _text_of(folder / "data.yaml").startswith(_YOLO_CONFIG):  # noqa: PTH113
        is_predicted = np.array([_has_predicted_rows(split, index) for index in range(len(split))], bool)
    else:
        return np.zeros(len(split), bool)
    has_boxes = np.diff(split.offsets) > 0
    return np.where(has_boxes, is_predicted, (is_predicted & has_boxes).any())


def report_scored_predictions(scored: IndexedSplit, problems: ProblemList) -> None:
    """Add to `problems` the images with the labels of `predict` in `scored`, a split that cannot be scored without."""
    problems.add(
        "scored_predictions",
        "scored images have labels that are still as `predict` wrote them",
        map(scored.split.file_name, np.flatnonzero(find_predicted(scored)).tolist()),
        "Correct them, or score on other labels.",
    )


def _read_detections(file: Path) -> list[tuple[list[str], np.ndarray]]:
    """The class names and the (K, 4) xyxy boxes of each image in `file` that has any."""
    images = defaultdict(list)
    try:
        with pause_garbage_collection():
            for entry in json.loads(read_text(file)):
                images[entry["file"], entry.get("frame")].append(entry)
        return [
            (
                [normalize_class_name(each["label"]) for each in entries],
                np.array([each["box"] for each in entries], float).reshape(-1, 4),
            )
            for entries in images.values()
        ]
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise InputError(
            f"{file}: is damaged, so the labels that `predict` wrote cannot be told from corrected ones. Delete it."
        ) from error


def _has_these_detections(indexed: IndexedSplit, detections: Iterable[tuple[list[str], np.ndarray]]) -> np.ndarray:
    """Images are found by their boxes, because labeling tools rename them. One without boxes cannot be told."""
    by_position = defaultdict(list)
    for names, boxes in detections:
        by_position[round(boxes.max(initial=0)), round(boxes[:, 0].mean())].append((names, boxes))
        kept = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])  # The index drops a box that has no area.
        if kept.any() and not kept.all():
            entry = ([name for row, name in enumerate(names) if kept[row]], boxes[kept])
            by_position[round(boxes[kept].max()), round(boxes[kept, 0].mean())].append(entry)
    split = indexed.split
    is_predicted = np.ones(len(split), bool)
    for index in np.flatnonzero(np.diff(split.offsets)).tolist():
        rows = slice(split.offsets[index], split.offsets[index + 1])
        names, boxes = [indexed.classes[label] for label in split.labels[rows].tolist()], split.boxes[rows]
        margins = (-_TOLERANCE, _TOLERANCE)
        keys = {(round(boxes.max() + a), round(boxes[:, 0].mean() + b)) for a in margins for b in margins}
        is_predicted[index] = any(_is_same(names, boxes, *other) for key in keys for other in by_position.get(key, ()))
    return is_predicted


def _is_same(names: list[str], boxes: np.ndarray, other_names: list[str], other_boxes: np.ndarray) -> bool:
    if sorted(names) != sorted(other_names):
        return False
    return bool(np.abs(np.sort(boxes, axis=0) - np.sort(other_boxes, axis=0)).max() <= _TOLERANCE)


def _has_only_scored_boxes(split: Split) -> np.ndarray:
    """Each COCO annotation that `predict` writes has a score, which labeling tools do not write back."""
    is_predicted = np.zeros(len(split), bool)
    with Path(split.source).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data.find(b'"score"') < 0:
            return is_predicted
        try:
            with pause_garbage_collection():
                document = json.loads(data[:])
        except ValueError:  # The reader has accepted what `predict` never writes, such as another encoding.
            return is_predicted
    annotations = document.get("annotations") if isinstance(document, dict) else None
    entries = [each for each in annotations if isinstance(each, dict)] if isinstance(annotations, list) else []
    images = split.find_images([as_id(each.get("image_id")) for each in entries])
    is_scored = np.array(list(map(_is_predicted_annotation, entries)), bool)
    is_predicted[images[(images >= 0) & is_scored]] = True
    is_predicted[images[(images >= 0) & ~is_scored]] = False
    return is_predicted


def _is_predicted_annotation(entry: dict[str, Any]) -> bool:
    match entry:
        case {"score": float(score), "segmentation": [], "bbox": [_, _, float(width), float(height)], "area": area}:
            return entry.keys() == _COCO_KEYS and score < 1 and area == round(width * height, 2)
    return False


def _has_predicted_rows(split: Split, index: int) -> bool:
    """`predict` writes seven decimals, and labeling tools write six or all."""
    stem = posixpath.splitext(split.path(index).name)[0]
    rows = _text_of(split.path(index).parent.with_name("labels") / f"{stem}.txt").splitlines()
    return bool(rows) and all(map(_YOLO_ROW.fullmatch, rows))


def _text_of(file: Path) -> str:
    return file.read_bytes().decode("ascii", "replace") if os.path.isfile(file) else ""  # noqa: PTH113
