"""COCO's greedy matching of detections to true boxes, for all images, classes, sizes and overlaps at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from efficientdet.data.index import Split
from efficientdet.evaluation.results import Results

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
AREA_RANGES = np.array([(0, 1e10), (0, 32**2), (32**2, 96**2), (96**2, 1e10)])  # all, small, medium, large
PAIRS_AT_ONCE = 500_000


@dataclass(frozen=True, eq=False)
class Matches:
    results: Results  # at most `max_detections` of a class in an image; by class, then best first
    ranks: np.ndarray  # each detection's place among those of its image and class
    hit: np.ndarray  # area ranges x thresholds x detections: it found an object that counts
    ignored: np.ndarray  # the same shape: neither right nor wrong, being on a crowd or outside the range
    found: np.ndarray  # the row of the true box that each detection took at IoU 0.5, else -1
    objects: np.ndarray  # area ranges x classes: how many true boxes count

    def of_class(self, label: int) -> slice:
        return slice(*np.searchsorted(self.results.labels, [label, label + 1]))


@dataclass(frozen=True, eq=False)
class Overlaps:
    """Pairs of a detection and a true box, ordered by detection."""

    detections: np.ndarray
    truths: np.ndarray
    ious: np.ndarray

    def __getitem__(self, chosen: np.ndarray) -> "Overlaps":
        return Overlaps(self.detections[chosen], self.truths[chosen], self.ious[chosen])


def image_ranks(split: Split) -> np.ndarray:
    """Each image's place when sorted by id, which is how pycocotools breaks ties between equal scores."""
    ids = [split.image_id(image) for image in range(len(split))]
    return np.argsort(sorted(range(len(ids)), key=lambda image: (isinstance(ids[image], str), ids[image])))


def box_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def overlaps(split: Split, truth_groups: np.ndarray, boxes: np.ndarray, groups: np.ndarray, least: float) -> Overlaps:
    """Every pair within one group whose IoU is at least `least`. On a crowd, IoU is the share of the box inside it."""
    by_group = np.argsort(truth_groups, kind="stable")
    first = np.searchsorted(truth_groups[by_group], groups)
    counts = np.searchsorted(truth_groups[by_group], groups, side="right") - first
    cuts = np.flatnonzero(np.diff(np.cumsum(counts) // PAIRS_AT_ONCE)) + 1
    parts = []
    for chunk in np.split(np.arange(len(boxes)), cuts):
        detections = np.repeat(chunk, counts[chunk])
        truths = by_group[first[detections] + places_in_runs(detections)]
        ious = _paired_ious(boxes[detections], split.boxes[truths], split.crowd[truths])
        parts.append([each[ious >= least] for each in (detections, truths, ious)])
    return Overlaps(*map(np.concatenate, zip(*parts, strict=True)))


def places_in_runs(keys: np.ndarray) -> np.ndarray:
    """0, 1, 2, ... within each run of equal keys."""
    places = np.arange(len(keys))
    return places - np.maximum.accumulate(np.where(np.diff(keys, prepend=keys[:1]) != 0, places, 0))


def match(split: Split, class_count: int, results: Results, max_detections: int) -> Matches:
    ranked = image_ranks(split)
    results = results[np.lexsort((ranked[results.images], -results.scores, results.labels))]
    groups = results.images * class_count + results.labels
    ranks = _places_in_groups(groups)
    kept = ranks < max_detections
    results, groups, ranks = results[kept], groups[kept], ranks[kept]

    uncounted = _outside_ranges(split.areas) | split.crowd
    pairs = overlaps(split, split.box_image_indices() * class_count + split.labels, results.boxes, groups, 0.5)
    contenders, taken = _take_turns(pairs, groups, uncounted, split.crowd)
    on_uncounted = np.take_along_axis(uncounted[:, None, :], taken, axis=2)

    hit = np.zeros((len(AREA_RANGES), len(IOU_THRESHOLDS), len(results)), bool)
    hit[..., contenders] = (taken >= 0) & ~on_uncounted
    ignored = np.repeat(_outside_ranges(box_areas(results.boxes))[:, None], len(IOU_THRESHOLDS), axis=1)
    ignored[..., contenders] = np.where(taken >= 0, on_uncounted, ignored[..., contenders])
    found = np.full(len(results), -1)
    found[contenders] = taken[0, 0]
    objects = np.array([np.bincount(split.labels[~each], minlength=class_count) for each in uncounted])
    return Matches(results, ranks, hit, ignored, found, objects)


def _take_turns(
    pairs: Overlaps, groups: np.ndarray, uncounted: np.ndarray, crowd: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The detections that overlap anything, and the true box that each takes (ranges x thresholds x those; else -1).

    Detections choose best first, but only those of one image and class compete, so each turn serves every group.
    """
    contenders, owners = np.unique(pairs.detections, return_inverse=True)
    turns = _places_in_groups(groups[contenders])[owners]
    order = np.lexsort((pairs.truths, pairs.ious, owners, turns))  # each detection's favourite comes last
    taken = np.full((len(AREA_RANGES), len(IOU_THRESHOLDS), len(contenders)), -1, np.int32)
    free = np.ones((*taken.shape[:2], len(crowd)), bool)
    for turn in np.split(order, np.flatnonzero(np.diff(turns[order])) + 1) if len(order) else []:
        truths = pairs.truths[turn]
        appeal = np.arange(len(turn)) + len(turn) * ~uncounted[:, None, truths]  # any box that counts beats the rest
        possible = free[..., truths] & (pairs.ious[turn] >= IOU_THRESHOLDS[:, None])
        starts = np.flatnonzero(np.diff(owners[turn], prepend=-1))
        best = np.maximum.reduceat(np.where(possible, appeal, -1), starts, axis=2)
        chosen = np.where(best >= 0, truths[best % len(turn)], -1)
        taken[..., owners[turn][starts]] = chosen
        used_up = np.nonzero((chosen >= 0) & ~crowd[chosen])
        free[used_up[0], used_up[1], chosen[used_up]] = False
    return contenders, taken


def _places_in_groups(groups: np.ndarray) -> np.ndarray:
    order = np.argsort(groups, kind="stable")
    places = np.empty(len(groups), np.int64)
    places[order] = places_in_runs(groups[order])
    return places


def _outside_ranges(areas: np.ndarray) -> np.ndarray:
    return (areas < AREA_RANGES[:, :1]) | (areas > AREA_RANGES[:, 1:])


def _paired_ious(boxes: np.ndarray, truths: np.ndarray, crowd: np.ndarray) -> np.ndarray:
    sides = (np.minimum(boxes[:, 2:], truths[:, 2:]) - np.maximum(boxes[:, :2], truths[:, :2])).clip(0)
    shared, own = sides[:, 0] * sides[:, 1], box_areas(boxes)
    whole = np.where(crowd, own, own + box_areas(truths) - shared)
    return np.divide(shared, whole, out=np.zeros(len(boxes)), where=shared > 0)


RECALL_POINTS = np.linspace(0, 1, 101)
_SIZES = {"s": 1, "m": 2, "l": 3}


@dataclass(frozen=True)
class CocoScores:
    summary: dict[str, float | None]  # the twelve numbers; None where there is no true box to find
    per_class: dict[str, dict[str, Any]]  # AP, AP50 and boxes
    threshold: float | None  # the score threshold with the best F1 at IoU 0.5
    precision: float  # at that threshold
    recall: float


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


def compute_coco_scores(split: Split, classes: Sequence[str], results: Results, max_detections: int) -> CocoScores:
    matches = match(split, len(classes), results, max_detections)
    curves = accumulate(matches)
    per_class: dict[str, dict[str, Any]] = {}
    for label, name in enumerate(classes):
        figures = curves.average_precisions(label)
        per_class[name] = {"AP": figures["AP"], "AP50": figures["AP50"], "boxes": int(matches.objects[0, label])}
    best = best_operating_point(matches)
    at_best_f1 = (best.threshold, best.precision, best.recall) if best else (None, 0.0, 0.0)
    return CocoScores(curves.summary(), per_class, *at_best_f1)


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
