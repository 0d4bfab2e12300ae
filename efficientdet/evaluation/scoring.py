"""COCO's twelve numbers in vectorised numpy, fast enough for every validation. Tests hold them equal to pycocotools."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from efficientdet.data.index import Split
from efficientdet.evaluation.matching import AREA_RANGES, IOU_THRESHOLDS, Matches, match
from efficientdet.evaluation.results import Results

RECALL_POINTS = np.linspace(0, 1, 101)
_SIZES = {"s": 1, "m": 2, "l": 3}


@dataclass(frozen=True)
class Scores:
    summary: dict[str, float | None]  # the twelve numbers; None where there is no true box to find
    per_class: dict[str, dict[str, Any]]  # AP, AP50 and boxes
    threshold: float | None  # the score threshold with the best F1 at IoU 0.5


class OperatingPoint(NamedTuple):
    threshold: float
    f1: float
    precision: float
    recall: float


@dataclass(frozen=True, eq=False)
class Curves:
    """What every COCO figure is a mean of, laid out as pycocotools does. NaN where there is no true box."""

    precision: np.ndarray  # thresholds x recall points x classes x area ranges
    recall: np.ndarray  # thresholds x classes x area ranges x the limits of 1, 10 and `max_detections`

    def summary(self) -> dict[str, float | None]:
        return {
            **self.average_precisions(slice(None)),
            **{f"AR{limit}": _mean(self.recall[:, :, 0, place]) for place, limit in enumerate((1, 10, 100))},
            **{f"AR{size}": _mean(self.recall[:, :, place, 2]) for size, place in _SIZES.items()},
        }

    def average_precisions(self, labels: int | slice) -> dict[str, float | None]:
        precision = self.precision[:, :, labels]
        return {
            "AP": _mean(precision[..., 0]),
            "AP50": _mean(precision[0, ..., 0]),
            "AP75": _mean(precision[5, ..., 0]),
            **{f"AP{size}": _mean(precision[..., place]) for size, place in _SIZES.items()},
        }


def score(split: Split, classes: Sequence[str], results: Results, max_detections: int) -> Scores:
    matches = match(split, len(classes), results, max_detections)
    curves = accumulate(matches)
    per_class: dict[str, dict[str, Any]] = {}
    for label, name in enumerate(classes):
        figures = curves.average_precisions(label)
        per_class[name] = {"AP": figures["AP"], "AP50": figures["AP50"], "boxes": int(matches.objects[0, label])}
    best = best_operating_point(matches)
    return Scores(curves.summary(), per_class, best.threshold if best else None)


def accumulate(matches: Matches) -> Curves:
    class_count = matches.objects.shape[1]
    precision = np.full((len(IOU_THRESHOLDS), len(RECALL_POINTS), class_count, len(AREA_RANGES)), np.nan)
    recall = np.full((len(IOU_THRESHOLDS), class_count, len(AREA_RANGES), 3), np.nan)
    for area, label in np.argwhere(matches.objects):
        rows, objects = matches.of_class(label), matches.objects[area, label]
        hit, counted = matches.hit[area, :, rows], ~matches.ignored[area, :, rows]
        precision[:, :, label, area] = [precision_curve(h[c], objects) for h, c in zip(hit, counted, strict=True)]
        for place, limit in enumerate((1, 10, np.inf)):
            recall[:, label, area, place] = np.count_nonzero(hit[:, matches.ranks[rows] < limit], axis=1) / objects
    return Curves(precision, recall)


def precision_curve(hit: np.ndarray, objects: int) -> np.ndarray:
    """The best precision at or beyond each recall point, for detections that come best first."""
    tried = np.flatnonzero(hit) + 1  # precision peaks only at a hit
    right = np.arange(1, len(tried) + 1)
    envelope = np.maximum.accumulate((right / tried)[::-1])[::-1]
    return np.append(envelope, 0.0)[np.searchsorted(right / objects, RECALL_POINTS)]


def operating_points(matches: Matches, label: int | None = None) -> np.ndarray:
    """An `OperatingPoint` a row, at IoU 0.5, for each way that a threshold can cut one class's detections or all.

    Each threshold lies halfway between the last score that it keeps and the first that it drops.
    """
    rows = slice(None) if label is None else matches.of_class(label)
    objects = max(1, matches.objects[0].sum() if label is None else matches.objects[0, label])
    counted = ~matches.ignored[0, 0, rows]
    scores, hit = matches.results.scores[rows][counted], matches.hit[0, 0, rows][counted]
    order = np.argsort(-scores)
    scores = scores[order]
    last = np.flatnonzero(np.diff(scores, append=-np.inf))
    right, kept = np.cumsum(hit[order])[last], last + 1
    thresholds = (scores[last] + scores[np.minimum(kept, len(scores) - 1)]) / 2
    return np.stack([thresholds, 2 * right / (kept + objects), right / kept, right / objects], axis=1)


def best_operating_point(matches: Matches, label: int | None = None) -> OperatingPoint | None:
    """The highest threshold with the best F1. None when nothing was found."""
    points = operating_points(matches, label)
    return OperatingPoint(*points[points[:, 1].argmax()].tolist()) if points[:, 1].any() else None


def _mean(values: np.ndarray) -> float | None:
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else None
