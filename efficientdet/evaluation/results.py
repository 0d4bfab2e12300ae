"""The detections of a whole split as flat arrays, and reading and writing them in the COCO results format."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from efficientdet.common.console import log
from efficientdet.common.files import atomic_write, read_text
from efficientdet.data.formats.raw_annotations import parse_number
from efficientdet.data.index.cache import pause_garbage_collection
from efficientdet.data.index.dataset_index import Split
from efficientdet.data.index.ids import UNKNOWN
from efficientdet.errors import InputError

_ROWS_PER_WRITE = 20_000  # As text, a detection takes ten times the memory.
_KEYS = ("image_id", "category_id", "bbox", "score")
_FORMAT = 'a list of {"image_id", "category_id", "bbox": [x, y, width, height], "score"}'


@dataclass(frozen=True, eq=False)
class Results:
    """The D detections of a split."""

    image_indices: np.ndarray  # (D,) int64: the index of the image in the split
    boxes: np.ndarray  # (D, 4) float64 xyxy in original pixels
    scores: np.ndarray  # (D,) float64
    labels: np.ndarray  # (D,) int64, from 0
    # (D,) bool: class-agnostic NMS drops it in `predict`, so it counts only for mAP. None means that none is.
    suppressed: np.ndarray | None = None

    @classmethod
    def from_images(cls, indices: Sequence[int], detections: Sequence[Mapping[str, Any]]) -> "Results":
        """Collect the detections of several images.

        Boxes without area are dropped. They were on the letterbox padding, and clipping has emptied them.

        Args:
            indices: The index of each image in the split.
            detections: For each image, `boxes` (K, 4) xyxy in original pixels, `scores` (K,), `labels` (K,) and
                optionally `suppressed` (K,).
        """
        results = cls.concatenate(
            [
                cls(
                    np.full(len(image["scores"]), int(index)),
                    np.asarray(image["boxes"]),
                    np.asarray(image["scores"]),
                    np.asarray(image["labels"]),
                    image.get("suppressed"),
                )
                for index, image in zip(indices, detections, strict=True)
            ]
        )
        return results[(results.boxes[:, 2:] - results.boxes[:, :2]).min(axis=1) > 0]

    @classmethod
    def concatenate(cls, parts: Sequence["Results"]) -> "Results":
        """Join `parts` and sort by image, so that the result does not depend on the batches or the processes."""
        results = cls(
            np.concatenate([np.empty(0), *(part.image_indices for part in parts)]).astype(np.int64),
            np.concatenate([np.empty((0, 4)), *(part.boxes.reshape(-1, 4) for part in parts)]),
            np.concatenate([np.empty(0), *(part.scores for part in parts)]),
            np.concatenate([np.empty(0), *(part.labels for part in parts)]).astype(np.int64),
            np.concatenate([np.empty(0, bool), *(part.suppressed_mask() for part in parts)]),
        )
        return results[np.argsort(results.image_indices, kind="stable")]

    def suppressed_mask(self) -> np.ndarray:
        """Return `suppressed`, also if it is None."""
        return np.zeros(len(self), bool) if self.suppressed is None else self.suppressed

    def labeled_in(self, split: Split) -> "Results":
        """Drop the detections of classes that their image in `split` is not labeled for. They cannot be judged."""
        return self if split.class_masks() is None else self[split.is_labeled(self.image_indices, self.labels)]

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: np.ndarray | slice) -> "Results":
        suppressed = None if self.suppressed is None else self.suppressed[index]
        return Results(self.image_indices[index], self.boxes[index], self.scores[index], self.labels[index], suppressed)


def write_results(path: Path, split: Split, results: Results) -> None:
    """Write `results` to `path` with the ids of `split`.

    Nothing is rounded and masked detections are left out, so the file gives the same metrics in any COCO tool.
    """
    results = results.labeled_in(split)
    image_ids = [json.dumps(split.image_id(index)) for index in range(len(split))]
    category_ids = [json.dumps(each) for each in split.category_ids]
    with atomic_write(path) as file:
        file.write(b"[\n")
        for start in range(0, len(results), _ROWS_PER_WRITE):
            part = results[start : start + _ROWS_PER_WRITE]
            marks = np.where(part.suppressed_mask(), ', "suppressed": true', "")
            columns = (part.image_indices, part.labels, *to_xywh(part.boxes).T, part.scores, marks)
            rows = zip(*(column.tolist() for column in columns), strict=True)
            lines = (
                f'{{"image_id": {image_ids[index]}, "category_id": {category_ids[label]}, '
                f'"bbox": [{x!r}, {y!r}, {width!r}, {height!r}], "score": {score!r}{mark}}}'
                for index, label, x, y, width, height, score, mark in rows
            )
            file.write(((",\n" if start else "") + ",\n".join(lines)).encode())
        file.write(b"\n]\n")


def read_results(path: Path, split: Split) -> Results:
    """Read the COCO results file `path`, and check its ids against `split`."""
    return parse_results(read_text(path), path, split)[0]


@pause_garbage_collection()
def parse_results(text: str, path: Path, split: Split) -> tuple[Results, bool]:
    """Parse `text`, the content of the COCO results file `path`, and check its ids against `split`.

    Returns:
        The detections, and whether `text` holds exactly these, with nothing skipped, fixed or converted. Then it can
        stand in for the output of `write_results`, which takes longer than scoring does.
    """
    entries = _parse_entries(text, path)
    image_ids, category_ids, bboxes, written_scores = (list(map(itemgetter(key), entries)) for key in _KEYS)
    image_indices = split.find_images(image_ids)
    labels = split.find_labels(category_ids)
    numbers = [*written_scores, *chain.from_iterable(bboxes)]
    array = np.array(numbers) if set(map(type, numbers)) <= {int, float} else None
    are_numbers = array is not None and array.dtype != object  # A huge integer becomes an object.
    if not are_numbers:
        array = np.array(list(map(parse_number, numbers)))
    scores, boxes = np.split(np.asarray(array, float), [len(entries)])
    boxes = boxes.reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]

    def describe(mask: np.ndarray, key: str) -> str:
        first = int(mask.argmax())
        example = f"the first is number {first + 1}: {entries[first][key]!r:.60}"
        return f"{path}: {mask.sum():,} of {len(entries):,} detections ({example})"

    unknown = image_indices == UNKNOWN
    if unknown.any():
        raise InputError(
            f"{describe(unknown, 'image_id')} have an image_id that is not in {split.source}. "
            "Are they results for another split? Choose it with --split or --annotations."
        )
    invalid = ~np.isfinite(scores)
    if invalid.any():
        raise InputError(f"{describe(invalid, 'score')} have a score that is not a number. Write the file again.")
    unknown = labels == UNKNOWN
    if unknown.any():
        problem = f"{describe(unknown, 'category_id')} have a category_id that is not in {split.source}"
        if unknown.all():
            raise InputError(f"{problem}. Use its ids: {list(split.category_ids)!r:.200}.")
        log.warning("%s, and are skipped. Do the ids in both files start at the same number?", problem)
    written_boxes = boxes
    keep, boxes = split.sanitize_results(image_indices, labels, boxes, scores)
    invalid = keep & ~(np.isfinite(boxes).all(axis=1) & (boxes[:, 2:] >= boxes[:, :2]).all(axis=1))
    if invalid.any():
        log.warning("%s have a negative size or are not numbers, and are skipped.", describe(invalid, "bbox"))
    suppressed = np.array([entry.get("suppressed") is True for entry in entries], bool)
    results = Results.concatenate([Results(image_indices, boxes, scores, labels, suppressed)[keep & ~invalid]])
    own_image_ids = np.array([split.image_id(index) for index in range(len(split))], object)
    is_exact = (
        are_numbers
        and len(results.labeled_in(split)) == len(entries)
        and np.array_equal(boxes, written_boxes)
        and own_image_ids[image_indices].tolist() == image_ids
        and np.array(split.category_ids, object)[labels].tolist() == category_ids
    )
    return results, is_exact


def to_xywh(boxes: np.ndarray) -> np.ndarray:
    """Convert (N, 4) `boxes` from xyxy to xywh."""
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


def _parse_entries(text: str, path: Path) -> list[dict[str, Any]]:
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: invalid or truncated JSON ({error!s:.100}). Expected {_FORMAT}.") from error
    if not isinstance(entries, list):
        hint = " Give annotations with --annotations." if isinstance(entries, dict) and "images" in entries else ""
        raise InputError(f"{path}: not a COCO results file. Expected {_FORMAT}.{hint}")
    required = set(_KEYS)
    for number, entry in enumerate(entries, 1):
        if not (isinstance(entry, dict) and entry.keys() >= required):
            missing = [key for key in _KEYS if not isinstance(entry, dict) or key not in entry]
            raise InputError(f"{path}: detection number {number} has no {missing[0]!r}. Expected {_FORMAT}.")
        if not isinstance(entry["bbox"], list) or len(entry["bbox"]) != 4:
            raise InputError(f"{path}: the bbox of detection number {number} is not four numbers. Expected {_FORMAT}.")
    return entries
