"""COCO results files, in the dataset's own image and category ids."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from efficientdet.console import log
from efficientdet.data.ids import UNKNOWN
from efficientdet.data.index import Split
from efficientdet.data.records import number
from efficientdet.errors import InputError
from efficientdet.evaluation.official import to_xywh
from efficientdet.evaluation.results import Results
from efficientdet.files import read_text, write_text

_KEYS = ("image_id", "category_id", "bbox", "score")
_EXPECTED = 'a list of {"image_id", "category_id", "bbox": [x, y, width, height], "score"}'


def write_results(path: Path, split: Split, results: Results) -> None:
    """Nothing is rounded, so the file scores exactly as the model did."""
    ids = [split.image_id(image) for image in range(len(split))]
    columns = (results.images, results.labels, to_xywh(results.boxes), results.scores)
    lines = (
        json.dumps(dict(zip(_KEYS, (ids[image], split.category_ids[label], box.tolist(), score), strict=True)))
        for image, label, box, score in zip(*columns, strict=True)
    )
    write_text(path, "[\n" + ",\n".join(lines) + "\n]\n")


def read_results(path: Path, split: Split) -> Results:
    entries = _entries(path)
    images = split.find_images([entry["image_id"] for entry in entries])
    labels = split.find_labels([entry["category_id"] for entry in entries])
    boxes = np.array([[number(value) for value in entry["bbox"]] for entry in entries], float).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    scores = np.array([number(entry["score"]) for entry in entries], float)

    def first(chosen: np.ndarray, key: str) -> str:
        row = int(chosen.argmax())
        example = f"the first is number {row + 1}: {entries[row][key]!r:.60}"
        return f"{chosen.sum():,} of {len(entries):,} detections ({example})"

    if (strangers := images == UNKNOWN).any():
        raise InputError(
            f"{path}: {first(strangers, 'image_id')} have an image_id that is not in {split.source}. "
            "Are they results for another split? Choose it with --split or --annotations."
        )
    if (unscored := ~np.isfinite(scores)).any():
        raise InputError(f"{path}: {first(unscored, 'score')} have a score that is not a number. Write them again.")
    if (strangers := labels == UNKNOWN).any():
        fault = f"{path}: {first(strangers, 'category_id')} have a category_id that is not in {split.source}"
        if strangers.all():
            raise InputError(f"{fault}. Use its ids: {list(split.category_ids)!r:.200}.")
        log.warning("%s, and are left out. Do both files count their ids from the same number?", fault)
    kept, boxes = split.mend_results(images, labels, boxes, scores)
    if (broken := kept & ~(np.isfinite(boxes).all(axis=1) & (boxes[:, 2:] >= boxes[:, :2]).all(axis=1))).any():
        log.warning("%s: %s have a negative size or are not numbers, and are left out.", path, first(broken, "bbox"))
    return Results.concatenate([Results(images, boxes, scores, labels)[kept & ~broken]])


def _entries(path: Path) -> list[dict[str, Any]]:
    try:
        entries = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON, or cut off ({error!s:.100}). Expected {_EXPECTED}.") from error
    if not isinstance(entries, list):
        mend = " Give annotations with --annotations." if isinstance(entries, dict) and "images" in entries else ""
        raise InputError(f"{path}: not COCO results, which are {_EXPECTED}.{mend}")
    for place, entry in enumerate(entries, 1):
        if missing := [key for key in _KEYS if not isinstance(entry, dict) or key not in entry]:
            raise InputError(f"{path}: detection number {place} has no {missing[0]!r}. Expected {_EXPECTED}.")
        if not isinstance(entry["bbox"], list) or len(entry["bbox"]) != 4:
            raise InputError(f"{path}: the bbox of detection number {place} is not four numbers. Expected {_EXPECTED}.")
    return entries
