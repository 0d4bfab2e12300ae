"""The detections of a whole split, in flat arrays."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from efficientdet.common.console import log
from efficientdet.common.files import read_text, write_text
from efficientdet.data.formats.raw_annotations import parse_number
from efficientdet.data.ids import UNKNOWN
from efficientdet.data.index import Split
from efficientdet.errors import InputError


@dataclass(frozen=True, eq=False)
class Results:
    """Ordered by image, so that how the images were shared among batches or processes leaves no trace."""

    images: np.ndarray  # int64: the image's row in the split
    boxes: np.ndarray  # detections x 4 float64: xyxy in original pixels
    scores: np.ndarray  # float64
    labels: np.ndarray  # int64, from 0

    @classmethod
    def from_images(cls, rows: Sequence[int], found: Sequence[Mapping[str, Any]]) -> "Results":
        """`found` has the `boxes`, `scores` and `labels` of each image in `rows`, as arrays or tensors.

        A box that clipping has left with no area lay on the canvas's padding, and is not a detection.
        """
        whole = cls.concatenate(
            [
                cls(np.full(len(each["scores"]), int(row)), *(_array(each[k]) for k in ("boxes", "scores", "labels")))
                for row, each in zip(rows, found, strict=True)
            ]
        )
        return whole[(whole.boxes[:, 2:] - whole.boxes[:, :2]).min(axis=1) > 0]

    @classmethod
    def concatenate(cls, parts: Sequence["Results"]) -> "Results":
        whole = cls(
            np.concatenate([np.empty(0), *(part.images for part in parts)]).astype(np.int64),
            np.concatenate([np.empty((0, 4)), *(part.boxes.reshape(-1, 4) for part in parts)]),
            np.concatenate([np.empty(0), *(part.scores for part in parts)]),
            np.concatenate([np.empty(0), *(part.labels for part in parts)]).astype(np.int64),
        )
        return whole[np.argsort(whole.images, kind="stable")]

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, chosen: np.ndarray | slice) -> "Results":
        return Results(self.images[chosen], self.boxes[chosen], self.scores[chosen], self.labels[chosen])


def _array(values: Any) -> np.ndarray:
    return np.asarray(values.detach().cpu().double() if hasattr(values, "detach") else values)


def to_xywh(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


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
    boxes = np.array([[parse_number(value) for value in entry["bbox"]] for entry in entries], float).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    scores = np.array([parse_number(entry["score"]) for entry in entries], float)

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
    kept, boxes = split.sanitize_results(images, labels, boxes, scores)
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
