"""report.html, which shows the content of metrics.json as tables, plots and images."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from efficientdet.common.drawing import draw_gt_and_predictions
from efficientdet.common.html import (
    Html,
    bar,
    bullets,
    gallery,
    image_figure,
    paragraph,
    plot,
    section,
    table,
    tag,
    write_page,
)
from efficientdet.evaluation.advice import Metrics, confused_pairs
from efficientdet.evaluation.error_analysis import ERROR_TYPES
from efficientdet.evaluation.fast_coco_eval import RECALL_POINTS, operating_points
from efficientdet.evaluation.metrics import Evaluation, class_table, format_metric

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Maps an index in the split to the image's name and its (H, W, 3) uint8 pixels, or None if they are not available.
ImageReader = Callable[[int], tuple[str, np.ndarray | None]]

MAX_CLASSES_IN_SMALL_MATRIX = 20
MAX_CONFUSED_PAIRS = 10
BLUE = "#1a5fb4"
_KEYS_BY_OBJECT_SIZE = {
    "All": ("AP", "AR100"),
    "Small (under 32×32 pixels)": ("APs", "ARs"),
    "Medium": ("APm", "ARm"),
    "Large (over 96×96 pixels)": ("APl", "ARl"),
}


def write_report(path: Path, evaluation: Evaluation, subject: str, read_image: ImageReader) -> None:
    """Write the report as one self-contained page.

    Args:
        path: The file to write.
        evaluation: What to report.
        subject: Says which model and split were evaluated.
        read_image: Supplies the worst images.
    """
    metrics = evaluation.metrics
    num_gt = sum(values["boxes"] for values in metrics["per_class"].values())
    write_page(
        path,
        "Evaluation report",
        paragraph(f"{subject}: {metrics['images']:,} images, {num_gt:,} ground-truth boxes."),
        section("What to improve first", bullets(metrics["advice"])),
        _metrics_section(metrics),
        _errors_section(metrics),
        _classes_section(metrics),
        _curves_section(evaluation),
        _confusion_section(metrics),
        _worst_images_section(evaluation, read_image),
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
            ["Object size", "mAP50-95", "AR"],
            ([size, *(_metric_bar(metrics[key]) for key in keys)] for size, keys in _KEYS_BY_OBJECT_SIZE.items()),
        ),
    )


def _errors_section(metrics: Metrics) -> Html:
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
        paragraph("How much mAP50 would rise if only one type were fixed. These values do not add up to 1 - mAP50."),
        table(["Type", "Meaning", "mAP50 lost", f"Count at score {metrics['confusion']['threshold']:.2f}"], rows, 2),
    )


def _classes_section(metrics: Metrics) -> Html:
    rows = (
        [
            name,
            f"{values['boxes']:,}",
            _metric_bar(values["AP"]),
            *(format_metric(values[key]) for key in ("AP50", "APs", "APm", "APl")),
            *(format_metric((values["best_f1"] or {}).get(key)) for key in ("threshold", "f1", "precision", "recall")),
        ]
        for name, values in _weakest_first(metrics, "AP")
    )
    return section(
        "Classes, weakest first",
        paragraph(
            "Small, Medium and Large are mAP50-95 by object size. In this table, F1, precision and recall are at the "
            "best score threshold of each class."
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


def _metric_bar(value: float | None) -> object:
    return "-" if value is None else bar(value, format_metric(value))


def _curves_section(evaluation: Evaluation) -> Html:
    metrics = evaluation.metrics
    if metrics["best_f1"] is None:
        return section("Precision and recall", paragraph("There are no true positives, so there are no curves."))
    curves = metrics["precision_curves"]
    overall = [
        plot(partial(_plot_pr_curves, list(curves.values())), "At IoU 0.5. The mean is blue, and each class is gray."),
        plot(partial(_plot_thresholds, evaluation), "All classes together. The dashed line marks the best F1."),
    ]
    per_class = (
        tag("figure", _small_pr_curve(curves[name]), tag("figcaption", tag("bdi", name), f": {values['AP50']:.3f}"))
        for name, values in _weakest_first(metrics, "AP50")
        if name in curves
    )
    return section(
        "Precision and recall",
        gallery(overall),
        paragraph(
            "The curve and the mAP50 of each class. Recall is on the x axis and precision on the y axis, 0 to 1."
        ),
        gallery(per_class, 130),
    )


def _plot_pr_curves(curves: list[list[float]], axes: "Axes") -> None:
    axes.plot(RECALL_POINTS, np.transpose(curves), color="#c3c9d4", linewidth=0.7)
    axes.plot(RECALL_POINTS, np.mean(curves, axis=0), color=BLUE, linewidth=2)
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02))


def _plot_thresholds(evaluation: Evaluation, axes: "Axes") -> None:
    points = operating_points(evaluation.matches)
    axes.plot(points[:, 0], points[:, 1:], label=["F1", "Precision", "Recall"])
    axes.axvline(evaluation.metrics["best_f1"]["threshold"], color="#535d6e", linestyle="--", linewidth=1)
    axes.set(xlabel="Score threshold", xlim=(min(0, points[-1, 0]), max(1, points[0, 0])), ylim=(0, 1.02))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)


def _small_pr_curve(precision: list[float]) -> Html:
    """Plain SVG, because a matplotlib figure for each of a thousand classes would take minutes."""
    points = " ".join(f"{recall},{70 * (1 - value):.1f}" for recall, value in enumerate(precision))
    return tag(
        "svg",
        tag("rect", width=100, height=70, fill="#f0f2f6"),
        tag("polygon", points=f"0,70 {points} 100,70", fill="#b3d1f5"),
        tag("polyline", points=points, fill="none", stroke=BLUE),
        viewBox="0 -1 100 72",
    )


def _confusion_section(metrics: Metrics) -> Html:
    names = [*metrics["per_class"], tag("i", "background")]
    matrix = np.array(metrics["confusion"]["matrix"])
    row_totals = matrix.sum(axis=1)
    labels = [label for label in range(len(names) - 1) if matrix[label].any() or matrix[:, label].any()] + [-1]

    def cell(row: int, column: int) -> Html:
        if not (count := matrix[row, column]):
            return Html("<td></td>")
        color = "46,160,90" if row == column else "224,70,60"
        style = f"background:rgba({color},{0.12 + 0.6 * count / row_totals[row]:.2f})"
        title = " → ".join("background" if label < 0 else names[label] for label in (row, column))
        return tag("td", count, style=style, title=title)

    header = tag("tr", tag("td", "True ↓ Predicted →"), *(tag("th", tag("span", names[label])) for label in labels))
    rows = (tag("tr", tag("th", names[row]), *(cell(row, column) for column in labels)) for row in labels)
    is_large = len(labels) > MAX_CLASSES_IN_SMALL_MATRIX + 1
    grid = tag("table", tag("thead", header), tag("tbody", *rows), class_="matrix large" if is_large else "matrix")
    pairs = confused_pairs(metrics)[:MAX_CONFUSED_PAIRS]
    return section(
        "Confusion matrix",
        paragraph(
            f"At IoU 0.5 and score threshold {metrics['confusion']['threshold']:.2f}. The last column counts "
            "ground-truth boxes without a detection, and the last row counts detections without a ground-truth box."
        ),
        table(["True class", "Predicted class", "Count"], pairs, 2) if is_large and pairs else "",
        tag("div", grid, class_="scroll"),
    )


def _worst_images_section(evaluation: Evaluation, read_image: ImageReader) -> Html:
    metrics = evaluation.metrics
    results = evaluation.matches.results
    figures, rows = [], []
    for index, errors in zip(evaluation.worst_indices, metrics["worst_images"], strict=True):
        name, image = read_image(index)
        num_fp, num_fn = errors["wrong_boxes"], errors["objects_not_found"]
        if image is None:
            rows.append([name, num_fp, num_fn])
            continue
        shown = results[(results.image_indices == index) & (results.scores >= metrics["confusion"]["threshold"])]
        shown = shown[np.argsort(-shown.scores)]
        comparison = draw_gt_and_predictions(
            image,
            *evaluation.split.ground_truth(index),
            shown.boxes,
            shown.labels,
            shown.scores,
            list(metrics["per_class"]),
        )
        figures.append(image_figure(comparison, f"{name}. False positives: {num_fp}. False negatives: {num_fn}."))
    return section(
        "Worst images",
        paragraph(
            "These images have the most errors. Some may be errors in the ground truth."
            if evaluation.worst_indices
            else "No image has an error."
        ),
        table(["Image", "False positives", "False negatives"], rows) if rows else "",
        *figures,
    )
