"""Telling the false positives that point to wrong labels from those that are the model's own errors."""

import numpy as np

from efficientdet.evaluation.error_analysis import max_per_key
from efficientdet.evaluation.fast_coco_eval import find_overlaps
from efficientdet.evaluation.metrics import Evaluation

_MIN_ERRORS = 5  # Fewer are no evidence.
_MIN_PRECISE_FRACTION = 0.6  # mAP75 over mAP50, of a model whose boxes can judge those of the labels
_MIN_FRACTION_ON_OBJECT = 0.1  # of a detection that is a part of a labeled object, or that joins several


def contradicted_fraction(evaluation: Evaluation, tile: int | None) -> float:
    """Return the fraction of the most confident detections in `evaluation` that are evidence of wrong labels.

    A weak model errs where it is unsure, but a wrong label is as likely under a high score as under a lower one. So the
    result is 0 unless the model is sure of those errors, and makes them almost as often as further down the ranking.
    Most of these detections must also be on labeled objects, because a model can be sure and wrong everywhere on
    unfamiliar images. `tile` is the tile size that the detections were made with.
    """
    evaluation = evaluation.with_every_label()
    results = evaluation.matches.results
    num_gt = evaluation.matches.num_gt[0].sum()
    is_tp, is_fp, _ = evaluation.analysis.outcomes(-np.inf)
    is_fp[evaluation.analysis.errors("duplicate", -np.inf)[0]] = False
    # Confidence is the lead over the next class on the same object, so that guessing between two classes has none.
    top = np.flatnonzero(is_tp | is_fp)
    top = top[np.argsort(-results.scores[top], kind="stable")[: 2 * num_gt]]
    pairs = find_overlaps(results.boxes, results.image_indices, results.boxes[top], results.image_indices[top], 0.5)
    pairs = pairs[results.labels[pairs.gt_idx] != results.labels[top[pairs.det_idx]]]
    leads = results.scores[top] - max_per_key(pairs.det_idx, results.scores[pairs.gt_idx], len(top))
    order, next_order = np.split(np.argsort(-leads, kind="stable")[:num_gt], [num_gt // 2])
    errors = is_fp[top[order]]
    on_object = ~errors | np.isin(top[order], evaluation.analysis.errors("class", -np.inf)[0])
    if errors.sum() < _MIN_ERRORS or on_object.mean() < 0.5:
        return 0.0
    is_sure = np.median(results.scores[top[order]][errors]) >= 0.5 and np.median(leads[order][errors]) >= 0.1
    upper, lower = np.array_split(errors, 2)
    is_even = upper.mean() >= lower.mean() / 2
    # A few errors can miss the upper half by chance. If the next detections are mostly right, they are a larger sample.
    if len(next_order) and (next_rate := is_fp[top[next_order]].mean()) < 0.5:
        is_even |= errors.mean() >= next_rate / 2
    if not (is_sure and is_even):
        return 0.0
    confident = top[order]
    is_own = _is_imprecise(evaluation, confident) | _is_unlearned_class(evaluation, confident, is_tp)
    if tile is not None:
        is_own |= _is_from_tiling(evaluation, confident, tile)
    return float((errors & ~is_own).mean())


def _is_imprecise(evaluation: Evaluation, detections: np.ndarray) -> np.ndarray:
    """A model whose boxes are all loose misses an IoU of 0.5 at any score."""
    is_loose = evaluation.metrics["AP75"] < _MIN_PRECISE_FRACTION * evaluation.metrics["AP50"]
    return is_loose & np.isin(detections, evaluation.analysis.errors("position", -np.inf)[0])


def _is_unlearned_class(evaluation: Evaluation, detections: np.ndarray, is_tp: np.ndarray) -> np.ndarray:
    """A model that has not learned a class takes most of its objects for another. Wrong labels are a minority."""
    det_idx, gt_idx = evaluation.analysis.errors("class", -np.inf)
    is_chosen = np.isin(det_idx, detections)
    det_idx, true_labels = det_idx[is_chosen], evaluation.split.labels[gt_idx[is_chosen]]
    num_classes = len(evaluation.metrics["per_class"])
    num_right = np.bincount(evaluation.matches.results.labels[detections[is_tp[detections]]], minlength=num_classes)
    is_unlearned = np.bincount(true_labels, minlength=num_classes) > 2 * num_right
    return np.isin(detections, det_idx[is_unlearned[true_labels]])


def _is_from_tiling(evaluation: Evaluation, detections: np.ndarray, tile: int) -> np.ndarray:
    """Tile borders cut and join objects whatever their score, and the pass over the whole image is rarely trained."""
    split = evaluation.split
    results = evaluation.matches.results[detections]
    images = split.box_image_indices()
    as_crowds = np.ones(len(split.boxes), bool)  # The overlap is then a fraction of the detection.
    pairs = find_overlaps(split.boxes, images, results.boxes, results.image_indices, _MIN_FRACTION_ON_OBJECT, as_crowds)
    is_on_object = np.isin(np.arange(len(results)), pairs.det_idx)
    is_large = (results.boxes[:, 2:] - results.boxes[:, :2]).max(1) >= tile / 2  # The whole image gives only such.
    return (is_on_object | is_large) & ~np.isin(detections, evaluation.analysis.errors("class", -np.inf)[0])
