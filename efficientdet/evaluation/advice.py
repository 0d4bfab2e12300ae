"""Advice on what to improve first, derived from the values in metrics.json."""

from collections.abc import Iterator
from typing import Any

import numpy as np

Metrics = dict[str, Any]  # the content of metrics.json

MIN_AP50_LOSS = 0.01  # An error type that costs less gets no advice.
MIN_BOXES_PER_CLASS = 30  # With fewer ground-truth boxes, the AP of a class is noisy.
_ADVICE_BY_ERROR_TYPE = {
    "class": "Classification errors lower mAP50 by {loss:.3f}{confusion}. Check that these classes are labeled "
    "consistently, and add examples that show the difference between them.",
    "position": "Localization errors lower mAP50 by {loss:.3f}. Check that the ground-truth boxes are tight and "
    "consistent, then try a larger --image_size or more epochs.",
    "duplicate": "Duplicate detections lower mAP50 by {loss:.3f}. Try a lower --nms_threshold.",
    "background": "False positives on the background lower mAP50 by {loss:.3f}. Look at the worst images. If these are "
    "real objects, the ground truth is incomplete. If not, train on more images of such backgrounds.",
    "missed": "Missed objects (false negatives) lower mAP50 by {loss:.3f}. Add training examples like those that are "
    "missed in the worst images, or try a larger --image_size.",
}


def advise(metrics: Metrics, max_objects: int) -> list[str]:
    """Return advice on `metrics`, the most important first. `max_objects` is the most objects in any one image."""
    if metrics["AP"] is None:
        return ["This split has no ground-truth boxes, so mAP is undefined. Evaluate a split that has some."]
    if not metrics["detections"]:
        return ["There are no detections at all, so mAP is 0. If training has only just begun, train for longer."]
    advice = [_overview(metrics)]
    if max_objects > metrics["max_detections"]:
        advice.append(
            f"One image has {max_objects:,} objects, more than the limit of {metrics['max_detections']:,} detections. "
            "Raise --max_detections."
        )
    return [*advice, *_advice_on_errors(metrics), *_advice_on_classes_and_sizes(metrics)]


def confused_pairs(metrics: Metrics) -> list[tuple[str, str, int]]:
    """Return (true class, predicted class, count) for the confusions in `metrics`, the most frequent first."""
    names = list(metrics["per_class"])
    matrix = np.array(metrics["confusion"]["matrix"])[:-1, :-1]
    pairs = [(names[row], names[col], int(matrix[row, col])) for row, col in np.argwhere(matrix) if row != col]
    return sorted(pairs, key=lambda pair: -pair[2])


def _overview(metrics: Metrics) -> str:
    if (best := metrics["best_f1"]) is None:
        return "No detection matches the ground truth. Check that both refer to the same classes and images."
    return (
        f"The best F1 is {best['f1']:.2f}, at score threshold {best['threshold']:.2f}: "
        f"precision {best['precision']:.2f}, recall {best['recall']:.2f}."
    )


def _advice_on_errors(metrics: Metrics) -> Iterator[str]:
    losses = sorted(((error["AP50_lost"], name) for name, error in metrics["errors"].items()), reverse=True)
    pairs = confused_pairs(metrics)
    confusion = f" (most often, “{pairs[0][0]}” is predicted as “{pairs[0][1]}”)" if pairs else ""
    for loss, error_type in losses[:2]:
        if loss >= max(MIN_AP50_LOSS, losses[0][0] / 3):
            yield _ADVICE_BY_ERROR_TYPE[error_type].format(loss=loss, confusion=confusion)
    if metrics["AP50"] - metrics["AP75"] > max(0.1, losses[0][0]):
        yield (
            f"Localization is imprecise: mAP50 is {metrics['AP50']:.3f}, but mAP75 is {metrics['AP75']:.3f}. If exact "
            "boxes matter, check that the ground-truth boxes are tight, then try a larger --image_size or -c."
        )


def _advice_on_classes_and_sizes(metrics: Metrics) -> Iterator[str]:
    classes = {name: values for name, values in metrics["per_class"].items() if values["boxes"]}
    frequent = {name: values for name, values in classes.items() if values["boxes"] >= MIN_BOXES_PER_CLASS / 3}
    name, weakest = min((frequent or classes).items(), key=lambda item: (item[1]["AP"], -item[1]["boxes"]))
    if weakest["AP"] < 0.75 * metrics["AP"]:
        yield (
            f"The class “{name}” is weak: its mAP50-95 is {weakest['AP']:.3f}, compared with {metrics['AP']:.3f} "
            "overall. Check its annotations, and add examples of it."
        )
    ap_larger = max(metrics["APm"] or 0, metrics["APl"] or 0)
    if metrics["APs"] is not None and metrics["APs"] < ap_larger / 2:
        yield (
            f"Small objects reach mAP50-95 {metrics['APs']:.3f}, compared with {ap_larger:.3f} for larger ones. Try a "
            "larger --image_size, or --tile if the images are much larger than the model's input size."
        )
    if num_rare := sum(values["boxes"] < MIN_BOXES_PER_CLASS for values in classes.values()):
        yield (
            f"{num_rare} of {len(classes)} classes {'has' if num_rare == 1 else 'have'} fewer than "
            f"{MIN_BOXES_PER_CLASS} ground-truth boxes in this split, which is too few for a reliable mAP."
        )
