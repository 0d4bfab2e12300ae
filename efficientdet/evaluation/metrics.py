"""The content of metrics.json: the COCO metrics from pycocotools, precision and recall, and the error analysis."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from efficientdet.data.dataset_index import Split
from efficientdet.evaluation.advice import Metrics, advise
from efficientdet.evaluation.coco_eval import pycocotools_curves
from efficientdet.evaluation.error_analysis import ERROR_TYPES, ErrorAnalysis
from efficientdet.evaluation.fast_coco_eval import Matches, best_operating_point, match
from efficientdet.evaluation.results import Results

NUM_WORST_IMAGES = 8


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The metrics of a split, and what the report needs besides."""

    split: Split
    matches: Matches
    worst_indices: list[int]  # the index in the split of each of metrics["worst_images"]
    metrics: Metrics


def evaluate(split: Split, classes: Sequence[str], results: Results, max_detections: int) -> Evaluation:
    """Compute everything in metrics.json.

    Args:
        split: The ground truth.
        classes: The name of each label.
        results: The detections.
        max_detections: The most detections that count for one class in one image.
    """
    curves = pycocotools_curves(split, len(classes), results, max_detections)
    matches = match(split, len(classes), results, max_detections)
    analysis = ErrorAnalysis(split, matches)
    best = _best_f1(matches, None)
    threshold = best["threshold"] if best else 0.0
    num_fp, num_fn = analysis.errors_per_image(threshold)
    num_errors = num_fp + num_fn
    worst = [index for index in np.argsort(-num_errors, kind="stable")[:NUM_WORST_IMAGES].tolist() if num_errors[index]]
    metrics: Metrics = {
        **curves.summary(),
        "max_detections": max_detections,
        "images": len(split),
        "detections": len(results.labeled_in(split)),
        "best_f1": best,
        "per_class": {
            name: {
                **curves.average_precisions(label),
                "boxes": int(matches.num_gt[0, label]),
                "best_f1": _best_f1(matches, label),
            }
            for label, name in enumerate(classes)
        },
        "errors": {
            error_type: {"AP50_lost": analysis.ap50_lost(error_type), "count": analysis.count(error_type, threshold)}
            for error_type in ERROR_TYPES
        },
        "worst_images": [
            {
                "image_id": split.image_id(index),
                "wrong_boxes": int(num_fp[index]),
                "objects_not_found": int(num_fn[index]),
            }
            for index in worst
        ],
        "confusion": {"threshold": threshold, "matrix": analysis.confusion_matrix(threshold).tolist()},
        "precision_curves": {
            name: curves.precision[0, :, label, 0].round(4).tolist()
            for label, name in enumerate(classes)
            if matches.num_gt[0, label]
        },
    }
    metrics["advice"] = advise(metrics, max_objects=int(split.boxes_per_image().max(initial=0)))
    return Evaluation(split, matches, worst, metrics)


def class_table(metrics: Metrics) -> list[list[str]]:
    """Return the rows of the class table for `metrics`: the header, `all`, and then each class.

    Precision and recall come from the confusion matrix. So every row uses the score threshold with the best overall
    F1, and the row `all` equals `best_f1`.
    """
    matrix = np.array(metrics["confusion"]["matrix"])
    # For each class: the true positives, the detections and the ground-truth boxes.
    counts = np.stack([matrix.diagonal(), matrix.sum(axis=0), matrix.sum(axis=1)], axis=1)[:-1]
    rows = [["Class", "Boxes", "Precision", "Recall", "mAP50", "mAP50-95"]]
    for (name, values), (num_tp, num_detections, num_gt) in zip(
        [("all", metrics), *metrics["per_class"].items()], [counts.sum(axis=0), *counts], strict=True
    ):
        precision = num_tp / num_detections if num_detections else None
        recall = num_tp / num_gt if num_gt else None
        rows.append([name, f"{num_gt:,}", *map(format_metric, (precision, recall, values["AP50"], values["AP"]))])
    return rows


def format_metric(value: float | None) -> str:
    """Format `value` with three decimals, or as a dash if it is undefined."""
    return "-" if value is None else f"{value:.3f}"


def _best_f1(matches: Matches, label: int | None) -> dict[str, float] | None:
    best = best_operating_point(matches, label)
    return best._asdict() if best else None
