"""Error analysis at IoU 0.5. The error types follow the idea of TIDE (Bolya et al., ECCV 2020)."""

import numpy as np

from efficientdet.data.index.dataset_index import Split
from efficientdet.evaluation.fast_coco_eval import Matches, Overlaps, find_overlaps, precision_curves

# The name and the meaning of each key of `errors` in metrics.json.
ERROR_TYPES = {
    "class": ("Classification", "A false positive with an IoU of 0.5 or more, but the wrong class"),
    "position": ("Localization", "A false positive with the right class, but an IoU from 0.1 to 0.5"),
    "duplicate": ("Duplicate", "A false positive on a ground-truth box that already has a match"),
    "background": ("Background", "Any other false positive"),
    "missed": ("Missed", "A false negative that no classification or localization error explains"),
}
MIN_LOCALIZATION_IOU = 0.1
_CODES = {error_type: code for code, error_type in enumerate(ERROR_TYPES)}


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
        fp = results[fp_idx]
        pairs = find_overlaps(split.boxes, split.box_image_indices(), fp.boxes, fp.image_indices, MIN_LOCALIZATION_IOU)
        pairs = Overlaps(fp_idx[pairs.det_idx], pairs.gt_idx, pairs.ious)[~split.crowd[pairs.gt_idx]]
        same_class = results.labels[pairs.det_idx] == split.labels[pairs.gt_idx]
        localized = pairs.ious >= 0.5
        self._misclassified = pairs[~same_class & localized]

        self._error_codes = np.where(self._fp, _CODES["background"], -1)
        self._target_gt = np.full(len(results), -1)
        for error_type, candidates in (  # If several types apply, the last one wins.
            ("position", pairs[same_class & ~localized]),
            ("class", self._misclassified),
            ("duplicate", pairs[same_class & localized]),
        ):
            best = candidates[argmax_per_key(candidates.det_idx, candidates.ious)]
            self._error_codes[best.det_idx] = _CODES[error_type]
            self._target_gt[best.det_idx] = best.gt_idx

    def errors(self, error_type: str, threshold: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the errors of `error_type` when detections need a score of at least `threshold`.

        Returns:
            The (E,) index of each error's detection in the matches, and the (E,) index of its ground-truth box. A
            missed object has the detection -1, and a false positive on the background has the box -1.
        """
        keep = self._results.scores >= threshold
        if error_type == "missed":
            gt_idx = np.flatnonzero(self._missed(keep))
            return np.full(len(gt_idx), -1), gt_idx
        det_idx = np.flatnonzero(keep & self._is_type(error_type))
        return det_idx, self._target_gt[det_idx]

    def outcomes(self, threshold: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return masks at a score `threshold`: (D,) true positives, (D,) false positives and (G,) false negatives."""
        keep = self._results.scores >= threshold
        return keep & self._tp, keep & self._fp, self._false_negatives(keep)

    def ap50_lost(self, error_type: str) -> float:
        """Return how much mAP50 would rise if only the errors of `error_type` were fixed."""
        labels = self._results.labels.copy()
        tp = self._tp.copy()
        num_gt = self._num_gt
        keep_all = np.ones(len(tp), bool)
        if error_type == "missed":
            num_gt = num_gt - np.bincount(self._split.labels[self._missed(keep_all)], minlength=len(num_gt))
        elif error_type in ("class", "position"):
            # The best such detection of each false negative becomes a true positive. The others are removed.
            det_idx = np.flatnonzero(self._is_type(error_type))
            det_idx = det_idx[self._false_negatives(keep_all)[self._target_gt[det_idx]]]
            fixed = det_idx[argmax_per_key(self._target_gt[det_idx], self._results.scores[det_idx])]
            labels[fixed] = self._split.labels[self._target_gt[fixed]]
            tp[fixed] = True
        before = self._ap50(self._results.labels, self._tp, self._fp, self._num_gt)
        return max(0.0, self._ap50(labels, tp, self._fp & ~self._is_type(error_type), num_gt) - before)

    def confusion_matrix(self, threshold: float) -> np.ndarray:
        """Return (C + 1, C + 1) int64 counts at a score `threshold`: true class by predicted class, background last."""
        true_labels, unmatched = self._assign(threshold)
        counted = true_labels >= 0
        matrix = np.zeros((len(self._num_gt) + 1,) * 2, np.int64)
        np.add.at(matrix, (true_labels[counted], self._results.labels[counted]), 1)
        np.add.at(matrix, (self._split.labels[unmatched], -1), 1)
        return matrix

    def unmatched_by_type(self, threshold: float) -> dict[str, int]:
        """Divide the last row of the confusion matrix at a score `threshold` by error type."""
        codes = self._error_codes[self._assign(threshold)[0] == len(self._num_gt)]
        return {error_type: int((codes == code).sum()) for error_type, code in _CODES.items() if error_type != "missed"}

    def num_unmatched_missed(self, threshold: float) -> int:
        """Count the boxes in the last column of the confusion matrix at a score `threshold` whose type is `missed`."""
        return int((self._assign(threshold)[1] & self._missed(self._results.scores >= threshold)).sum())

    def _assign(self, threshold: float) -> tuple[np.ndarray, np.ndarray]:
        """Each detection's row in the confusion matrix or -1, and the mask of the ground-truth boxes that are left."""
        is_tp, is_fp, unmatched = self.outcomes(threshold)
        background = len(self._num_gt)
        true_labels = np.select([is_tp, is_fp], [self._results.labels, background], -1)
        pairs = self._misclassified[is_fp[self._misclassified.det_idx] & unmatched[self._misclassified.gt_idx]]
        pairs = pairs[np.lexsort((-pairs.ious, -self._results.scores[pairs.det_idx]))]
        for det, gt in zip(pairs.det_idx.tolist(), pairs.gt_idx.tolist(), strict=True):
            if unmatched[gt] and true_labels[det] == background:
                unmatched[gt] = False
                true_labels[det] = self._split.labels[gt]
        return true_labels, unmatched

    def _is_type(self, error_type: str) -> np.ndarray:
        return self._error_codes == _CODES[error_type]

    def _false_negatives(self, keep: np.ndarray) -> np.ndarray:
        unmatched = ~self._split.crowd
        unmatched[self._matched_gt[keep & self._tp]] = False
        return unmatched

    def _missed(self, keep: np.ndarray) -> np.ndarray:
        missed = self._false_negatives(keep)
        missed[self._target_gt[keep & (self._is_type("class") | self._is_type("position"))]] = False
        return missed

    def _ap50(self, labels: np.ndarray, tp: np.ndarray, fp: np.ndarray, num_gt: np.ndarray) -> float:
        """A class scores 1 if all its ground-truth boxes were removed as missed, because it has no error left."""
        is_sorted = (labels == self._results.labels).all()
        order = slice(None) if is_sorted else np.lexsort((-self._results.scores, labels))
        ap_per_class = precision_curves(labels[order], tp[order], (tp | fp)[order], num_gt).mean(axis=1)
        return float(np.nan_to_num(ap_per_class[self._num_gt > 0], nan=1.0).mean()) if self._num_gt.any() else 0.0


def argmax_per_key(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each distinct one of the (N,) `keys`, return the index of the largest of its (N,) `values`."""
    order = np.argsort(-values, kind="stable")
    return order[np.unique(keys[order], return_index=True)[1]]


def max_per_key(keys: np.ndarray, values: np.ndarray, num_keys: int) -> np.ndarray:
    """Return the (num_keys,) largest of the (N,) `values` for each of the (N,) `keys`, and at least 0."""
    highest = np.zeros(num_keys)
    np.maximum.at(highest, keys, values)
    return highest
