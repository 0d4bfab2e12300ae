"""Everything in metrics.json: pycocotools' numbers, and the analysis of what they hide."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from efficientdet.data.index import Split
from efficientdet.evaluation.advice import Metrics, advise
from efficientdet.evaluation.coco_eval import pycocotools_curves
from efficientdet.evaluation.error_analysis import ERROR_TYPES, ErrorAnalysis
from efficientdet.evaluation.fast_coco_eval import Matches, best_operating_point, match
from efficientdet.evaluation.results import Results

WORST_IMAGES = 8


@dataclass(frozen=True, eq=False)
class Evaluation:
    split: Split
    matches: Matches
    worst: list[int]  # the rows of the images in metrics["worst_images"]
    metrics: Metrics


def evaluate(split: Split, classes: Sequence[str], results: Results, max_detections: int) -> Evaluation:
    curves = pycocotools_curves(split, len(classes), results, max_detections)
    matches = match(split, len(classes), results, max_detections)
    mistakes = ErrorAnalysis(split, matches)
    best = _best_f1(matches, None)
    threshold = best["threshold"] if best else 0.0
    wrong, unfound = mistakes.by_image(threshold)
    faults = wrong + unfound
    worst = [row for row in np.argsort(-faults, kind="stable")[:WORST_IMAGES].tolist() if faults[row]]
    metrics: Metrics = {
        **curves.summary(),
        "max_detections": max_detections,
        "images": len(split),
        "detections": len(results),
        "best_f1": best,
        "per_class": {
            name: {
                **curves.average_precisions(label),
                "boxes": int(matches.objects[0, label]),
                "best_f1": _best_f1(matches, label),
            }
            for label, name in enumerate(classes)
        },
        "errors": {
            kind: {"AP50_lost": mistakes.ap50_lost(kind), "count": mistakes.count(kind, threshold)}
            for kind in ERROR_TYPES
        },
        "worst_images": [
            {"image_id": split.image_id(row), "wrong_boxes": int(wrong[row]), "objects_not_found": int(unfound[row])}
            for row in worst
        ],
        "confusion": {"threshold": threshold, "matrix": mistakes.confusion(threshold).tolist()},
        "precision_curves": {
            name: curves.precision[0, :, label, 0].round(4).tolist()
            for label, name in enumerate(classes)
            if matches.objects[0, label]
        },
    }
    most_objects = int(split.boxes_per_image().max(initial=0))
    return Evaluation(split, matches, worst, metrics | {"advice": advise(metrics, most_objects)})


def _best_f1(matches: Matches, label: int | None) -> dict[str, Any] | None:
    best = best_operating_point(matches, label)
    return best._asdict() if best else None


def format_metric(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"
