"""report.html, which shows the content of metrics.json as tables, plots and images."""

from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from efficientdet.common.html import Html, bar, bullets, gallery, paragraph, plot, section, table, tag, write_page
from efficientdet.evaluation.error_analysis import ERROR_TYPES
from efficientdet.evaluation.fast_coco_eval import RECALL_POINTS, operating_points
from efficientdet.evaluation.metrics import Evaluation, Metrics, class_table, class_title, describe_map, format_metric
from efficientdet.evaluation.report.crops import ImageReader
from efficientdet.evaluation.report.facts import ModelFacts
from efficientdet.evaluation.report.figures import error_examples, worst_images_section

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# These keep the page small and readable for any number of classes. metrics.json has them all.
MAX_CLASS_ROWS = 300
MAX_CURVES = 40
MAX_CLASSES_IN_MATRIX = 20
MAX_CONFUSED_PAIRS = 10
MAX_THRESHOLDS_PLOTTED = 500
INPUT_SIDES = (8, 16, 32, 64, 128)  # the limits between the rows of the table of sizes, in input pixels
BLUE = "#1a5fb4"
_KEYS_BY_OBJECT_SIZE = {
    "All": ("AP", "AR100"),
    "Small (under 32×32 pixels)": ("APs", "ARs"),
    "Medium": ("APm", "ARm"),
    "Large (over 96×96 pixels)": ("APl", "ARl"),
}


def write_report(
    path: Path, evaluation: Evaluation, facts: ModelFacts | None, subject: str, read_image: ImageReader
) -> None:
    """Write the report as one self-contained page.

    Args:
        path: The file to write.
        evaluation: What to report.
        facts: About the model, or None for a results file.
        subject: Says which model and split were evaluated.
        read_image: Supplies the images with errors.
    """
    metrics = evaluation.metrics
    num_gt = sum(values["boxes"] for values in metrics["per_class"].values())
    write_page(
        path,
        "Evaluation report",
        paragraph(f"{subject}: {metrics['images']:,} images, {num_gt:,} ground-truth boxes. {describe_map(metrics)}"),
        section("What to improve first", bullets(metrics["advice"])),
        _metrics_section(metrics),
        _masked_section(metrics) if metrics["masked_classes"] else "",
        _input_sizes_section(evaluation, facts) if facts else "",
        _errors_section(evaluation, read_image),
        _classes_section(metrics),
        _curves_section(evaluation),
        _confusion_section(evaluation),
        worst_images_section(evaluation, read_image),
    )


def _metrics_section(metrics: Metrics) -> Html:
    header, overall, *_ = class_table(metrics)
    return section(
        "Metrics",
        paragraph(
            "mAP50-95 is the mean average precision over IoU thresholds from 0.5 to 0.95 (COCO's AP). mAP50 and mAP75 "
            "use IoU 0.5 and 0.75. Precision and recall are at IoU 0.5 and score threshold "
            f"{metrics['confusion']['threshold']:.2f}. AR is the average recall, with at most "
            f"{metrics['max_detections']:,} detections per image and class (AR1: 1, AR10: 10)."
        ),
        table(
            [*header[2:], "mAP75", "AR1", "AR10"],
            [[*overall[2:], *(format_metric(metrics[key]) for key in ("AP75", "AR1", "AR10"))]],
            text_columns=0,
        ),
        table(
            ["Object size in the image", "mAP50-95", "AR"],
            ([size, *(_metric_bar(metrics[key]) for key in keys)] for size, keys in _KEYS_BY_OBJECT_SIZE.items()),
        ),
    )


def _masked_section(metrics: Metrics) -> Html:
    keys = ("scored_images", "masked_images", "detections", "images_with_detections")
    rows = (
        [name, *("-" if counts[key] is None else f"{counts[key]:,}" for key in keys)]
        for name, counts in list(metrics["masked_classes"].items())[:MAX_CLASS_ROWS]
    )
    return section(
        "Masked classes",
        paragraph(
            "Some sources do not label these classes, so their scores come only from the other images. A detection in "
            f"a masked image is neither right nor wrong. They are counted at score threshold "
            f"{metrics['confusion']['threshold']:.2f}.",
            _shown_classes(MAX_CLASS_ROWS, len(metrics["masked_classes"]), "first"),
        ),
        table(["Class", "Scored images", "Masked images", "Detections in them", "Images with detections"], rows),
    )


def _input_sizes_section(evaluation: Evaluation, facts: ModelFacts) -> Html:
    bins = np.digitize(facts.input_sides(evaluation.split), INPUT_SIDES)
    names = [f"Under {INPUT_SIDES[0]}", *(f"{low} to {high}" for low, high in pairwise(INPUT_SIDES))]
    names.append(f"{INPUT_SIDES[-1]} or more")
    found = evaluation.found()
    rows = (
        [names[each], f"{(bins == each).sum():,}", _metric_bar(found[bins == each].mean())] for each in np.unique(bins)
    )
    return section(
        "Object sizes at the network's input",
        paragraph(
            f"Each {'tile' if facts.tile else 'image'} is resized to fit {facts.input_size[0]}×{facts.input_size[1]} "
            "pixels. The side of a box is the square root of its area after that."
        ),
        table(["Side in pixels", "Boxes", f"Recall at score {evaluation.threshold:.2f}"], rows),
    )


def _errors_section(evaluation: Evaluation, read_image: ImageReader) -> Html:
    metrics = evaluation.metrics
    errors = sorted(metrics["errors"].items(), key=lambda item: -item[1]["AP50_lost"])
    max_loss = errors[0][1]["AP50_lost"] or 1
    rows = (
        [
            *ERROR_TYPES[error_type],
            bar(error["AP50_lost"] / max_loss, format_metric(error["AP50_lost"])),
            f"{error['count']:,}",
        ]
        for error_type, error in errors
    )
    return section(
        "Error types",
        paragraph(
            "How much mAP50 would rise if only one type were fixed. These values do not add up to 1 - mAP50. They "
            "include detections with any score, so a type can lose mAP50 although its count is 0."
        ),
        table(["Type", "Meaning", "mAP50 lost", f"Count at score {evaluation.threshold:.2f}"], rows, 2),
        *error_examples(evaluation, [error_type for error_type, _ in errors], read_image),
    )


def _classes_section(metrics: Metrics) -> Html:
    rows = (
        [
            class_title(metrics, name),
            f"{values['boxes']:,}",
            _metric_bar(values["AP"]),
            *(format_metric(values[key]) for key in ("AP50", "APs", "APm", "APl")),
            *(format_metric((values["best_f1"] or {}).get(key)) for key in ("threshold", "f1", "precision", "recall")),
        ]
        for name, values in _weakest_first(metrics, "AP")[:MAX_CLASS_ROWS]
    )
    return section(
        "Classes, weakest first",
        paragraph(
            "Small, Medium and Large are mAP50-95 by object size. In this table, F1, precision and recall are at the "
            "best score threshold of each class.",
            _shown_classes(MAX_CLASS_ROWS, len(metrics["per_class"]), "weakest"),
        ),
        table(
            [
                "Class",
                "Boxes",
                "mAP50-95",
                "mAP50",
                "Small",
                "Medium",
                "Large",
                "Threshold",
                "F1",
                "Precision",
                "Recall",
            ],
            rows,
        ),
    )


def _weakest_first(metrics: Metrics, key: str) -> list[tuple[str, Metrics]]:
    return sorted(metrics["per_class"].items(), key=lambda item: (item[1][key] is None, item[1][key]))


def _shown_classes(limit: int, num_classes: int, which: str) -> str:
    if num_classes <= limit:
        return ""
    return f" Only the {limit} {which} of {num_classes:,} classes are shown. metrics.json has all of them."


def _metric_bar(value: float | None) -> object:
    return "-" if value is None else bar(value, format_metric(value))


def _curves_section(evaluation: Evaluation) -> Html:
    metrics = evaluation.metrics
    if metrics["best_f1"] is None:
        return section("Precision and recall", paragraph("There are no true positives, so there are no curves."))
    curves = metrics["precision_curves"]
    names = [name for name, _ in _weakest_first(metrics, "AP50") if name in curves]
    gray = "each class is gray" if len(names) <= MAX_CURVES else f"{MAX_CURVES} classes, weakest to best, are gray"
    overall = [
        plot(
            partial(_plot_pr_curves, np.array([curves[name] for name in names])),
            f"At IoU 0.5. The mean is blue, and {gray}.",
        ),
        plot(partial(_plot_thresholds, evaluation), "All classes together. The dashed line marks the best F1."),
    ]
    per_class = (
        tag(
            "figure",
            _small_pr_curve(curves[name]),
            tag("figcaption", tag("bdi", name), f": {metrics['per_class'][name]['AP50']:.3f}"),
        )
        for name in names[:MAX_CURVES]
    )
    return section(
        "Precision and recall",
        gallery(overall),
        paragraph(
            "The curve and the mAP50 of each class. Recall is on the x axis and precision on the y axis, 0 to 1.",
            _shown_classes(MAX_CURVES, len(names), "weakest"),
        ),
        gallery(per_class, 130),
    )


def _evenly_spaced(rows: np.ndarray, count: int) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(count, len(rows))).round().astype(int)]


def _plot_pr_curves(curves: np.ndarray, axes: "Axes") -> None:
    axes.plot(RECALL_POINTS, _evenly_spaced(curves, MAX_CURVES).T, color="#c3c9d4", linewidth=0.7)
    axes.plot(RECALL_POINTS, curves.mean(axis=0), color=BLUE, linewidth=2)
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02))


def _plot_thresholds(evaluation: Evaluation, axes: "Axes") -> None:
    points = operating_points(evaluation.matches)
    thresholds = np.linspace(points[-1, 0], points[0, 0], MAX_THRESHOLDS_PLOTTED)
    points = points[np.unique(np.searchsorted(-points[:, 0], -thresholds))]
    axes.plot(points[:, 0], points[:, 1:], label=["F1", "Precision", "Recall"])
    axes.axvline(evaluation.metrics["best_f1"]["threshold"], color="#535d6e", linestyle="--", linewidth=1)
    axes.set(xlabel="Score threshold", xlim=(min(0, points[-1, 0]), max(1, points[0, 0])), ylim=(0, 1.02))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)


def _small_pr_curve(precision: list[float]) -> Html:
    """Plain SVG, because a matplotlib figure for each class would take seconds."""
    points = " ".join(f"{recall},{70 * (1 - value):.1f}" for recall, value in enumerate(precision))
    return tag(
        "svg",
        tag("rect", width=100, height=70, fill="#f0f2f6"),
        tag("polygon", points=f"0,70 {points} 100,70", fill="#b3d1f5"),
        tag("polyline", points=points, fill="none", stroke=BLUE),
        viewBox="0 -1 100 72",
    )


def _confusion_section(evaluation: Evaluation) -> Html:
    names, matrix = _most_confused(evaluation)
    row_totals = matrix.sum(axis=1)

    def cell(row: int, column: int) -> Html:
        if not (count := matrix[row, column]):
            return Html("<td></td>")
        color = "46,160,90" if row == column else "224,70,60"
        style = f"background:rgba({color},{0.12 + 0.6 * count / row_totals[row]:.2f})"
        return tag("td", count, style=style, title=f"{names[row]} → {names[column]}")

    labels = range(len(names))
    header = tag("tr", tag("td", "True ↓ Predicted →"), *(tag("th", tag("span", name)) for name in names))
    rows = (tag("tr", tag("th", names[row]), *(cell(row, column) for column in labels)) for row in labels)
    num_classes = int(
        np.count_nonzero(evaluation.confusion[:-1].sum(axis=1) + evaluation.confusion[:, :-1].sum(axis=0))
    )
    pairs = evaluation.confused_pairs(MAX_CONFUSED_PAIRS) if num_classes > MAX_CLASSES_IN_MATRIX else []
    return section(
        "Confusion matrix",
        paragraph(
            f"At IoU 0.5 and score threshold {evaluation.threshold:.2f}. Each box is counted once.",
            _shown_classes(MAX_CLASSES_IN_MATRIX, num_classes, "most confused"),
        ),
        _explain_unmatched(evaluation),
        table(["True class", "Predicted class", "Count"], pairs, 2) if pairs else "",
        tag("div", tag("table", tag("thead", header), tag("tbody", *rows), class_="matrix"), class_="scroll"),
    )


def _most_confused(evaluation: Evaluation) -> tuple[list[str], np.ndarray]:
    """The names and the confusion matrix of the classes to show, with `no match` last."""
    matrix = evaluation.confusion
    boxes = (matrix.sum(axis=0) + matrix.sum(axis=1))[:-1]
    errors = boxes - 2 * matrix.diagonal()[:-1]
    confusions = errors - matrix[-1, :-1] - matrix[:-1, -1]
    ranked = np.lexsort((-errors, -confusions))
    labels = np.sort(ranked[boxes[ranked] > 0][:MAX_CLASSES_IN_MATRIX]).tolist()
    names = list(evaluation.metrics["per_class"])
    return [*(names[label] for label in labels), "(no match)"], matrix[np.ix_([*labels, -1], [*labels, -1])]


def _explain_unmatched(evaluation: Evaluation) -> Html:
    """Reconcile the last row and the last column of the confusion matrix with the counts of the error types."""
    missed = evaluation.analysis.num_unmatched_missed(evaluation.threshold)
    paired = evaluation.metrics["errors"]["missed"]["count"] - missed
    also_missed = f" {paired:,} more missed objects overlap a detection of another class, and are in its column."
    detections, objects = evaluation.confusion[-1].sum(), evaluation.confusion[:, -1].sum()
    unmatched = evaluation.analysis.unmatched_by_type(evaluation.threshold)
    parts = ", ".join(f"{count:,} {ERROR_TYPES[error_type][0].lower()}" for error_type, count in unmatched.items())
    return bullets(
        [
            f"The row “no match” counts detections that have no ground-truth box of their own, {detections:,} over all "
            f"classes. By error type they are: {parts}. A classification error is in this row if another detection has "
            "taken its object.",
            f"The column “no match” counts ground-truth boxes that have no detection of their own, {objects:,} over "
            f"all classes. The error types count {missed:,} as missed. A localization or classification error points "
            f"at the other {objects - missed:,}.{also_missed if paired else ''}",
        ]
    )
