"""The content of metrics.json: the COCO metrics, precision and recall, and the error analysis."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from efficientdet.data.index.dataset_index import Split
from efficientdet.evaluation import bootstrap, caveats
from efficientdet.evaluation.error_analysis import ERROR_TYPES, ErrorAnalysis
from efficientdet.evaluation.fast_coco_eval import Matches, accumulate, best_operating_point, match, match_reported
from efficientdet.evaluation.masked_classes import count_masked
from efficientdet.evaluation.results import Results

Metrics = dict[str, Any]  # the content of metrics.json

NUM_WORST_IMAGES = 8


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The metrics of a split, and what the advice and the report need besides."""

    split: Split
    matches: Matches  # of the detections that `predict` reports, which everything at a score threshold is about
    analysis: ErrorAnalysis
    per_class_matches: Matches  # of all detections, for mAP. They are the same without class-agnostic NMS.
    per_class_analysis: ErrorAnalysis
    confusion: np.ndarray  # (C + 1, C + 1) int64: metrics["confusion"]["matrix"]
    worst_indices: list[int]  # the index in the split of each of metrics["worst_images"]
    metrics: Metrics

    @property
    def threshold(self) -> float:
        """The score threshold with the best F1, at which errors are counted."""
        return self.metrics["confusion"]["threshold"]

    def with_every_label(self) -> "Evaluation":
        """Return a copy whose `matches` and `analysis` include the labels that class-agnostic NMS has dropped."""
        return replace(self, matches=self.per_class_matches, analysis=self.per_class_analysis)

    def confused_pairs(self, count: int) -> list[tuple[str, str, int]]:
        """Return (true class, predicted class, count) for the `count` most frequent confusions."""
        names = list(self.metrics["per_class"])
        rows, columns = np.nonzero(self.confusion[:-1, :-1])
        rows, columns = rows[rows != columns], columns[rows != columns]
        top = np.argsort(-self.confusion[rows, columns], kind="stable")[:count]
        return [(names[rows[i]], names[columns[i]], int(self.confusion[rows[i], columns[i]])) for i in top]

    def found(self) -> np.ndarray:
        """Return (M,) bool: whether each non-crowd ground-truth box has a true positive at `threshold`."""
        return ~self.analysis.outcomes(self.threshold)[2][~self.split.crowd]


def evaluate(split: Split, classes: Sequence[str], results: Results, max_detections: int) -> Evaluation:
    """Compute everything in metrics.json, except for the advice.

    Args:
        split: The ground truth.
        classes: The name of each label.
        results: The detections.
        max_detections: The most detections that count for one class in one image.
    """
    per_class_matches = match(split, len(classes), results, max_detections)
    per_class_analysis = ErrorAnalysis(split, per_class_matches)
    curves = accumulate(per_class_matches)
    summary = curves.summary()
    matches = match_reported(split, per_class_matches, max_detections)
    analysis = per_class_analysis if matches is per_class_matches else ErrorAnalysis(split, matches)
    best = _best_f1(matches, None)
    threshold = best["threshold"] if best else 0.0
    confusion = analysis.confusion_matrix(threshold)
    _, is_fp, is_fn = analysis.outcomes(threshold)
    num_fp = np.bincount(matches.results.image_indices[is_fp], minlength=len(split))
    num_fn = np.bincount(split.box_image_indices()[is_fn], minlength=len(split))
    num_errors = num_fp + num_fn
    worst = [index for index in np.argsort(-num_errors, kind="stable")[:NUM_WORST_IMAGES].tolist() if num_errors[index]]
    metrics: Metrics = {
        **summary,
        "AP_interval": _ap_interval(split, per_class_matches, summary["AP"]),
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
        "masked_classes": count_masked(split, classes, results[~results.suppressed_mask()], threshold),
        "errors": {
            error_type: {
                "AP50_lost": per_class_analysis.ap50_lost(error_type),
                "count": len(analysis.errors(error_type, threshold)[0]),
            }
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
        "confusion": {"threshold": threshold, "matrix": confusion.tolist()},
        "precision_curves": {
            name: curves.precision[0, :, label, 0].round(4).tolist()
            for label, name in enumerate(classes)
            if matches.num_gt[0, label]
        },
    }
    return Evaluation(split, matches, analysis, per_class_matches, per_class_analysis, confusion, worst, metrics)


def class_table(metrics: Metrics) -> list[list[str]]:
    """Return the rows of the class table for `metrics`: the header, `all`, and then each class.

    Precision and recall come from the confusion matrix. So every row uses the score threshold with the best overall
    F1, and the row `all` equals `best_f1`.
    """
    matrix = np.array(metrics["confusion"]["matrix"])
    # For each class: the true positives, the detections and the ground-truth boxes.
    counts = np.stack([matrix.diagonal(), matrix.sum(axis=0), matrix.sum(axis=1)], axis=1)[:-1]
    rows = [["Class", "Boxes", "Precision", "Recall", "mAP50", "mAP50-95"]]
    classes = [(class_title(metrics, name), values) for name, values in metrics["per_class"].items()]
    for (name, values), (num_tp, num_detections, num_gt) in zip(
        [("all", metrics), *classes], [counts.sum(axis=0), *counts], strict=True
    ):
        precision = num_tp / num_detections if num_detections else None
        recall = num_tp / num_gt if num_gt else None
        rows.append([name, f"{num_gt:,}", *map(format_metric, (precision, recall, values["AP50"], values["AP"]))])
    return rows


def class_title(metrics: Metrics, name: str) -> str:
    """Return the class `name` for a table. It is marked if its scores in `metrics` come from only some images."""
    return f"{name} (masked)" if name in metrics["masked_classes"] else name


def format_metric(value: float | None) -> str:
    """Format `value` with three decimals, or as a dash if it is undefined."""
    return "-" if value is None else f"{value:.3f}"


def describe_map(metrics: Metrics) -> str:
    """Return a sentence with the mAP of `metrics` and its confidence interval."""
    text = f"mAP50-95 is {format_metric(metrics['AP'])}"
    class_counts = [each["boxes"] for each in metrics["per_class"].values()]
    notes = metrics.get("caveat", ""), caveats.describe_unscored_classes(class_counts)
    if metrics["AP_interval"] is None:
        too_few = f"A confidence interval needs at least {bootstrap.MIN_IMAGES} labeled images."
        return caveats.join_sentences(f"{text}.", *notes, too_few)
    low, high = metrics["AP_interval"]
    text += f", with a 95% interval of {low:.3f} to {high:.3f} for the choice of images."
    return caveats.join_sentences(text, *notes) + bootstrap.rare_class_caveat(class_counts)


def _ap_interval(split: Split, matches: Matches, ap: float | None) -> list[float] | None:
    num_images = int(np.count_nonzero(split.boxes_per_image()))
    if ap is None or num_images < bootstrap.MIN_IMAGES:
        return None
    resampled = bootstrap.resampled_aps(split, matches, bootstrap.draw_resamples(split))
    return bootstrap.confidence_interval(ap, bootstrap.mean_over_classes(resampled), num_images)


def _best_f1(matches: Matches, label: int | None) -> dict[str, float] | None:
    best = best_operating_point(matches, label)
    return best._asdict() if best else None
