"""A few plain sentences on what to improve first, drawn from the figures in metrics.json."""

from collections.abc import Iterator
from typing import Any

import numpy as np

Metrics = dict[str, Any]

NOTABLE_LOSS = 0.01
FEW_BOXES = 30
_REMEDIES = {
    "class": "Boxes with the wrong class cost {points}{pair}. Check that these classes are labeled consistently, and "
    "add examples that tell them apart.",
    "position": "Boxes that are too far off their object cost {points}. Check that the labels are drawn tightly and by "
    "one rule, then try a larger --image_size or more epochs.",
    "duplicate": "Second boxes on one object cost {points}. Try a lower --nms_threshold.",
    "background": "Boxes where nothing is labeled cost {points}. Look at the worst images: if these are real objects, "
    "the labels are incomplete; if not, train on more pictures of such backgrounds.",
    "missed": "Objects that get no box at all cost {points}. Add training examples like the ones missed in the worst "
    "images, or try a larger --image_size.",
}


def advise(metrics: Metrics, most_objects: int) -> list[str]:
    """`most_objects` is the count in the fullest image."""
    if metrics["AP"] is None:
        return ["This split has no labeled object, so AP is undefined. Score a split that has some."]
    if not metrics["detections"]:
        return ["There are no detections at all, so AP is 0. If training has only just begun, let it run for longer."]
    sentences = [_overview(metrics)]
    if most_objects > metrics["max_detections"]:
        sentences.append(
            f"One image has {most_objects:,} objects, more than the limit of {metrics['max_detections']:,} detections. "
            "Raise --max_detections."
        )
    return [*sentences, *_costliest(metrics), *_weak_spots(metrics)]


def _overview(metrics: Metrics) -> str:
    if (best := metrics["best_f1"]) is None:
        return "No detection matches an object. Check that the model and the labels mean the same classes and images."
    return (
        f"At its best score threshold, {best['threshold']:.2f}, the model finds {best['recall']:.0%} of the objects, "
        f"and {best['precision']:.0%} of its boxes are right."
    )


def _costliest(metrics: Metrics) -> Iterator[str]:
    losses = sorted(((error["AP50_lost"], kind) for kind, error in metrics["errors"].items()), reverse=True)
    for lost, kind in losses[:2]:
        if lost >= max(NOTABLE_LOSS, losses[0][0] / 3):
            yield _REMEDIES[kind].format(points=f"{lost:.3f} of AP50", pair=_most_confused(metrics))
    if metrics["AP50"] - metrics["AP75"] > max(0.1, losses[0][0]):
        yield (
            f"Boxes fit loosely: AP falls from {metrics['AP50']:.3f} at IoU 0.5 to {metrics['AP75']:.3f} at 0.75. If "
            "exact outlines matter, check how tightly the labels are drawn, then try a larger --image_size or -c."
        )


def _most_confused(metrics: Metrics) -> str:
    pairs = confused_pairs(metrics)
    return f", most often “{pairs[0][0]}” taken for “{pairs[0][1]}”" if pairs else ""


def confused_pairs(metrics: Metrics) -> list[tuple[str, str, int]]:
    """True class, predicted class and count, commonest first."""
    names, matrix = list(metrics["per_class"]), np.array(metrics["confusion"]["matrix"])[:-1, :-1]
    pairs = [(names[row], names[col], int(matrix[row, col])) for row, col in np.argwhere(matrix) if row != col]
    return sorted(pairs, key=lambda pair: -pair[2])


def _weak_spots(metrics: Metrics) -> Iterator[str]:
    scored = {name: figures for name, figures in metrics["per_class"].items() if figures["boxes"]}
    telling = {name: figures for name, figures in scored.items() if figures["boxes"] >= FEW_BOXES / 3} or scored
    name, weakest = min(telling.items(), key=lambda item: (item[1]["AP"], -item[1]["boxes"]))
    if weakest["AP"] < 0.75 * metrics["AP"]:
        yield (
            f"The class “{name}” lags, with AP {weakest['AP']:.3f} against {metrics['AP']:.3f} overall. "
            "Check its labels, and add examples of it."
        )
    larger = max(metrics["APm"] or 0, metrics["APl"] or 0)
    if metrics["APs"] is not None and metrics["APs"] < larger / 2:
        yield (
            f"Small objects reach AP {metrics['APs']:.3f}, against {larger:.3f} for larger ones. Try a larger "
            "--image_size, or --tile if the pictures are much larger than the model's canvas."
        )
    if rare := sum(figures["boxes"] < FEW_BOXES for figures in scored.values()):
        yield (
            f"{rare} of {len(scored)} classes {'has' if rare == 1 else 'have'} fewer than {FEW_BOXES} objects in this "
            "split, too few for a steady score."
        )
