"""Error analysis at IoU 0.5. The error types follow the idea of TIDE (Bolya et al., ECCV 2020)."""

import numpy as np

from efficientdet.data.dataset_index import Split
from efficientdet.evaluation.fast_coco_eval import Matches, Overlaps, find_overlaps, precision_curve

# The name and the meaning of each key of `errors` in metrics.json.
ERROR_TYPES = {
    "class": ("Classification", "A false positive with an IoU of 0.5 or more, but the wrong class"),
    "position": ("Localization", "A false positive with the right class, but an IoU from 0.1 to 0.5"),
    "duplicate": ("Duplicate", "A false positive on a ground-truth box that already has a match"),
    "background": ("Background", "Any other false positive"),
    "missed": ("Missed", "A false negative that no classification or localization error explains"),
}
MIN_LOCALIZATION_IOU = 0.1


class ErrorAnalysis:
    """Assigns each false positive in `matches` an error type, and the ground-truth box of `split` that it is about."""

    def __init__(self, split: Split, matches: Matches) -> None:
        self._split = split
        self._results = results = matches.results
        self._matched_gt = matches.gt_idx
        self._num_gt = matches.num_gt[0]
        self._tp = matches.tp[0, 0]
        self._fp = ~self._tp & ~matches.ignored[0, 0]
        fp_idx = np.flatnonzero(self._fp)
        pairs = find_overlaps(
            split, split.box_image_indices(), results.boxes[fp_idx], results.image_indices[fp_idx], MIN_LOCALIZATION_IOU
        )
        pairs = Overlaps(fp_idx[pairs.det_idx], pairs.gt_idx, pairs.ious)[~split.crowd[pairs.gt_idx]]
        same_class = results.labels[pairs.det_idx] == split.labels[pairs.gt_idx]
        localized = pairs.ious >= 0.5
        self._misclassified = pairs[~same_class & localized]

        self._error_types = np.where(self._fp, "background", "")
        self._target_gt = np.full(len(results), -1)
        for error_type, candidates in (  # If several types apply, the last one wins.
            ("position", pairs[same_class & ~localized]),
            ("class", self._misclassified),
            ("duplicate", pairs[same_class & localized]),
        ):
            best = candidates[_argmax_per_key(candidates.det_idx, candidates.ious)]
            self._error_types[best.det_idx] = error_type
            self._target_gt[best.det_idx] = best.gt_idx

    def count(self, error_type: str, threshold: float) -> int:
        """Count the errors of `error_type` when detections need a score of at least `threshold`."""
        keep = self._results.scores >= threshold
        return int((self._missed(keep) if error_type == "missed" else keep & (self._error_types == error_type)).sum())

    def ap50_lost(self, error_type: str) -> float:
        """Return how much mAP50 would rise if only the errors of `error_type` were fixed."""
        labels = self._results.labels.copy()
        tp = self._tp.copy()
        num_gt = self._num_gt
        before = self._ap50(labels, tp, self._fp, num_gt)
        keep_all = np.ones(len(tp), bool)
        if error_type == "missed":
            num_gt = num_gt - np.bincount(self._split.labels[self._missed(keep_all)], minlength=len(num_gt))
        elif error_type in ("class", "position"):
            # The best such detection of each false negative becomes a true positive. The others are removed.
            det_idx = np.flatnonzero(self._error_types == error_type)
            det_idx = det_idx[self._false_negatives(keep_all)[self._target_gt[det_idx]]]
            fixed = det_idx[_argmax_per_key(self._target_gt[det_idx], self._results.scores[det_idx])]
            labels[fixed] = self._split.labels[self._target_gt[fixed]]
            tp[fixed] = True
        return max(0.0, self._ap50(labels, tp, self._fp & (self._error_types != error_type), num_gt) - before)

    def confusion_matrix(self, threshold: float) -> np.ndarray:
        """Return (C + 1, C + 1) int64 counts at a score `threshold`: true class by predicted class, background last."""
        keep = self._results.scores >= threshold
        background = len(self._num_gt)
        unmatched = self._false_negatives(keep)
        true_labels = np.where(self._tp, self._results.labels, background)
        pairs = self._misclassified[keep[self._misclassified.det_idx] & unmatched[self._misclassified.gt_idx]]
        pairs = pairs[np.lexsort((-pairs.ious, -self._results.scores[pairs.det_idx]))]
        for det, gt in zip(pairs.det_idx.tolist(), pairs.gt_idx.tolist(), strict=True):
            if unmatched[gt] and true_labels[det] == background:
                unmatched[gt] = False
                true_labels[det] = self._split.labels[gt]
        counted = keep & (self._tp | self._fp)
        matrix = np.zeros((background + 1, background + 1), np.int64)
        np.add.at(matrix, (true_labels[counted], self._results.labels[counted]), 1)
        np.add.at(matrix, (self._split.labels[unmatched], background), 1)
        return matrix

    def errors_per_image(self, threshold: float) -> tuple[np.ndarray, np.ndarray]:
        """Count the false positives and the false negatives at a score `threshold`. Both are (num_images,) int64."""
        keep = self._results.scores >= threshold
        return (
            np.bincount(self._results.image_indices[keep & self._fp], minlength=len(self._split)),
            np.bincount(self._split.box_image_indices()[self._false_negatives(keep)], minlength=len(self._split)),
        )

    def _false_negatives(self, keep: np.ndarray) -> np.ndarray:
        unmatched = ~self._split.crowd
        unmatched[self._matched_gt[keep & self._tp]] = False
        return unmatched

    def _missed(self, keep: np.ndarray) -> np.ndarray:
        missed = self._false_negatives(keep)
        missed[self._target_gt[keep & np.isin(self._error_types, ("class", "position"))]] = False
        return missed

    def _ap50(self, labels: np.ndarray, tp: np.ndarray, fp: np.ndarray, num_gt: np.ndarray) -> float:
        """A class scores 1 if all its ground-truth boxes were removed as missed, because it has no error left."""
        order = np.flatnonzero(tp | fp)
        order = order[np.lexsort((-self._results.scores[order], labels[order]))]
        tp_per_class = np.split(tp[order], np.searchsorted(labels[order], np.arange(1, len(num_gt))))
        ap_per_class = [
            precision_curve(tp_per_class[label], num_gt[label]).mean() if num_gt[label] else 1.0
            for label in np.flatnonzero(self._num_gt)
        ]
        return float(np.mean(ap_per_class)) if ap_per_class else 0.0


def _argmax_per_key(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each distinct key, the index of its largest value."""
    order = np.argsort(-values, kind="stable")
    return order[np.unique(keys[order], return_index=True)[1]]
