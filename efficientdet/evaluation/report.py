"""report.html: the figures of metrics.json, for people."""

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
from efficientdet.evaluation.metrics import Evaluation, format_metric

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# An image's name and pixels, by its row. There are no pixels when only annotations are at hand.
Pictures = Callable[[int], tuple[str, np.ndarray | None]]

CLASSES_IN_A_SMALL_MATRIX = 20
PAIRS_LISTED = 10
BLUE = "#1a5fb4"


def write_report(path: Path, evaluation: Evaluation, subject: str, pictures: Pictures) -> None:
    metrics = evaluation.metrics
    objects = sum(figures["boxes"] for figures in metrics["per_class"].values())
    write_page(
        path,
        "Evaluation report",
        paragraph(f"{subject}: {metrics['images']:,} images, {objects:,} objects."),
        section("What to improve first", bullets(metrics["advice"])),
        _scores(metrics),
        _errors(metrics),
        _classes(metrics),
        _curves(evaluation),
        _confusion(metrics),
        _worst_images(evaluation, pictures),
    )


def _scores(metrics: Metrics) -> Html:
    sizes = {"All": ("AP", "AR100"), "Small (under 32×32 pixels)": ("APs", "ARs"), "Medium": ("APm", "ARm")}
    sizes["Large (over 96×96 pixels)"] = ("APl", "ARl")
    overall = ("AP", "AP50", "AP75", "AR1", "AR10")
    return section(
        "Scores",
        paragraph(
            "AP is average precision, from 0 to 1, over overlaps (IoU) from 0.5 to 0.95. AP50 asks only for an overlap "
            f"of 0.5. AR is average recall. The limit is {metrics['max_detections']:,} detections an image."
        ),
        table(overall, [[format_metric(metrics[key]) for key in overall]], text_columns=0),
        table(["Object size", "AP", "AR"], ([size, *(_bar(metrics[k]) for k in keys)] for size, keys in sizes.items())),
    )


def _errors(metrics: Metrics) -> Html:
    errors = sorted(metrics["errors"].items(), key=lambda item: -item[1]["AP50_lost"])
    largest = errors[0][1]["AP50_lost"] or 1
    rows = (
        [
            kind,
            ERROR_TYPES[kind],
            bar(each["AP50_lost"] / largest, format_metric(each["AP50_lost"])),
            f"{each['count']:,}",
        ]
        for kind, each in errors
    )
    return section(
        "Kinds of error",
        paragraph("What AP50 would gain if one kind alone were mended. The gains do not add up to the whole gap."),
        table(["Kind", "Meaning", "AP50 lost", f"Count at {metrics['confusion']['threshold']:.2f}"], rows, 2),
    )


def _weakest_first(metrics: Metrics, key: str) -> list[tuple[str, Metrics]]:
    return sorted(metrics["per_class"].items(), key=lambda item: (item[1][key] is None, item[1][key]))


def _classes(metrics: Metrics) -> Html:
    rows = (
        [
            name,
            f"{figures['boxes']:,}",
            _bar(figures["AP"]),
            *(format_metric(figures[key]) for key in ("AP50", "APs", "APm", "APl")),
            *(format_metric((figures["best_f1"] or {}).get(key)) for key in ("threshold", "f1", "precision", "recall")),
        ]
        for name, figures in _weakest_first(metrics, "AP")
    )
    header = ["Class", "Objects", "AP", "AP50", "Small", "Medium", "Large"]
    header += ["Best threshold", "F1", "Precision", "Recall"]
    return section("Classes, weakest first", table(header, rows))


def _curves(evaluation: Evaluation) -> Html:
    metrics, curves = evaluation.metrics, evaluation.metrics["precision_curves"]
    if metrics["best_f1"] is None:
        return section("Precision and recall", paragraph("No detection matches an object, so there are no curves."))
    overall = [
        plot(partial(_draw_precision, list(curves.values())), "At IoU 0.5: the mean, and each class in gray."),
        plot(partial(_draw_thresholds, evaluation), "All classes together. The dashed line marks the best F1."),
    ]
    each = (
        tag("figure", _small_curve(curves[name]), tag("figcaption", tag("bdi", name), f": {figures['AP50']:.3f}"))
        for name, figures in _weakest_first(metrics, "AP50")
        if name in curves
    )
    by_class = paragraph("Each class, with its AP50: precision upwards and recall to the right, both from 0 to 1.")
    return section("Precision and recall", gallery(overall), by_class, gallery(each, 130))


def _draw_precision(curves: list[list[float]], axes: "Axes") -> None:
    axes.plot(RECALL_POINTS, np.transpose(curves), color="#c3c9d4", linewidth=0.7)
    axes.plot(RECALL_POINTS, np.mean(curves, axis=0), color=BLUE, linewidth=2)
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02))


def _draw_thresholds(evaluation: Evaluation, axes: "Axes") -> None:
    points = operating_points(evaluation.matches)
    axes.plot(points[:, 0], points[:, 1:], label=["F1", "Precision", "Recall"])
    axes.axvline(evaluation.metrics["best_f1"]["threshold"], color="#535d6e", linestyle="--", linewidth=1)
    axes.set(xlabel="Score threshold", xlim=(min(0, points[-1, 0]), max(1, points[0, 0])), ylim=(0, 1.02))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)


def _small_curve(precision: list[float]) -> Html:
    """Bare SVG, because a matplotlib figure for each of a thousand classes would take minutes."""
    outline = " ".join(f"{recall},{70 * (1 - value):.1f}" for recall, value in enumerate(precision))
    return tag(
        "svg",
        tag("rect", width=100, height=70, fill="#f0f2f6"),
        tag("polygon", points=f"0,70 {outline} 100,70", fill="#b3d1f5"),
        tag("polyline", points=outline, fill="none", stroke=BLUE),
        viewBox="0 -1 100 72",
    )


def _confusion(metrics: Metrics) -> Html:
    names = [*metrics["per_class"], tag("i", "background")]
    matrix = np.array(metrics["confusion"]["matrix"])
    shown = [label for label in range(len(names) - 1) if matrix[label].any() or matrix[:, label].any()] + [-1]

    def cell(row: int, column: int, total: int) -> Html:
        if not (count := matrix[row, column]):
            return Html("<td></td>")
        color = "46,160,90" if row == column else "224,70,60"
        style = f"background:rgba({color},{0.12 + 0.6 * count / total:.2f})"
        pair = " → ".join("background" if label < 0 else names[label] for label in (row, column))
        return tag("td", count, style=style, title=pair)

    header = tag("tr", tag("td", "True ↓ Predicted →"), *(tag("th", tag("span", names[label])) for label in shown))
    totals = matrix.sum(axis=1)
    rows = (tag("tr", tag("th", names[r]), *(cell(r, column, totals[r]) for column in shown)) for r in shown)
    large = len(shown) > CLASSES_IN_A_SMALL_MATRIX + 1
    grid = tag("table", tag("thead", header), tag("tbody", *rows), class_="matrix large" if large else "matrix")
    pairs = confused_pairs(metrics)[:PAIRS_LISTED]
    return section(
        "Confusion",
        paragraph(
            f"At score {metrics['confusion']['threshold']:.2f} and IoU 0.5. The last column counts objects that got no "
            "box, and the last row boxes that have no object."
        ),
        table(["True class", "Taken for", "Times"], pairs, 2) if large and pairs else "",
        tag("div", grid, class_="scroll"),
    )


def _worst_images(evaluation: Evaluation, pictures: Pictures) -> Html:
    metrics, split, results = evaluation.metrics, evaluation.split, evaluation.matches.results
    drawn, listed = [], []
    for row, faults in zip(evaluation.worst, metrics["worst_images"], strict=True):
        name, pixels = pictures(row)
        wrong, unfound = faults["wrong_boxes"], faults["objects_not_found"]
        if pixels is None:
            listed.append([name, wrong, unfound])
            continue
        found = results[(results.images == row) & (results.scores >= metrics["confusion"]["threshold"])]
        found = found[np.argsort(-found.scores)]
        both = draw_gt_and_predictions(
            pixels, *split.objects(row), found.boxes, found.labels, found.scores, list(metrics["per_class"])
        )
        drawn.append(image_figure(both, f"{name}. Wrong boxes: {wrong}. Objects not found: {unfound}."))
    return section(
        "Worst images",
        paragraph("These have the most mistakes, some of which may be the labels'." if evaluation.worst else "None."),
        table(["Image", "Wrong boxes", "Objects not found"], listed) if listed else "",
        *drawn,
    )


def _bar(value: float | None) -> object:
    return "-" if value is None else bar(value, format_metric(value))
