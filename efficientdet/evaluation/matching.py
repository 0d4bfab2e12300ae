"""COCO's greedy matching of detections to true boxes, for all images, classes, sizes and overlaps at once."""

from dataclasses import dataclass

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
    pairs = overlaps(split, split.box_images() * class_count + split.labels, results.boxes, groups, 0.5)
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
