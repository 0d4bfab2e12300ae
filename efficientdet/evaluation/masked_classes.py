"""What the scores of a masked class leave out: the images that are not labeled for it, and its detections there."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from efficientdet.data.index.dataset_index import Split
from efficientdet.evaluation.results import Results

MAX_CLASSES_DESCRIBED = 5


def count_masked(split: Split, classes: Sequence[str], results: Results, threshold: float) -> dict[str, dict[str, Any]]:
    """Return `masked_classes` of metrics.json: the counts of each class that some images of `split` do not label.

    Args:
        split: The ground truth.
        classes: The name of each label.
        results: The detections, with those of masked classes. A file may have left them out, and the counts of
            detections are then None.
        threshold: The lowest score of a detection that counts.
    """
    masks = split.class_masks()
    if masks is None or split.source_indices is None:
        return {}
    num_scored = np.bincount(split.source_indices, minlength=len(masks)) @ masks
    unscored = results[~split.is_labeled(results.image_indices, results.labels)]
    confident = unscored[unscored.scores >= threshold]
    counts = {}
    for label in np.flatnonzero(num_scored < len(split)).tolist():
        images = confident.image_indices[confident.labels == label]
        counts[classes[label]] = {
            "scored_images": int(num_scored[label]),
            "masked_images": len(split) - int(num_scored[label]),
            "detections": len(images) if len(unscored) else None,
            "images_with_detections": len(np.unique(images)) if len(unscored) else None,
        }
    return counts


def describe_masked(masked_classes: dict[str, dict[str, Any]]) -> list[str]:
    """Return sentences about the `masked_classes` of metrics.json, those with the most detections first."""
    ranked = sorted(masked_classes.items(), key=lambda item: -(item[1]["detections"] or 0))
    lines = [_describe_class(name, counts) for name, counts in ranked[:MAX_CLASSES_DESCRIBED]]
    if len(ranked) > MAX_CLASSES_DESCRIBED:
        lines.append(f"In all, {len(ranked):,} classes are masked. metrics.json and the report list them.")
    return lines


def _describe_class(name: str, counts: dict[str, Any]) -> str:
    total = counts["scored_images"] + counts["masked_images"]
    scored = f"The class “{name}” is masked: it is scored on only {counts['scored_images']:,} of the {total:,} images."
    if counts["detections"] is None:
        return f"{scored} These results do not say how often it is detected in the others."
    if not counts["detections"]:
        return f"{scored} It is never detected in the others."
    return (
        f"{scored} In the others, its detections are not scored: there are {counts['detections']:,}, in "
        f"{counts['images_with_detections']:,} of those images. If they do not show it, its precision is lower than "
        "reported."
    )
