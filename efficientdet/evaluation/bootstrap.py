"""Confidence intervals for mAP, from a bootstrap over the images of a split.

Matching happens within an image, so it is done only once. A resample then counts each image's detections and
ground-truth boxes as often as it has drawn that image.

Shapes: N images, S resamples, C classes, T IoU thresholds, and K detections of one class.
"""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from efficientdet.data.index.dataset_index import Split
from efficientdet.evaluation.fast_coco_eval import RECALL_POINTS, Matches

CONFIDENCE = 0.95
MIN_IMAGES = 5  # With fewer labeled images, resampling them says too little.
MIN_RESAMPLES, MAX_RESAMPLES = 100, 1000
_MAX_RESAMPLED_BOXES = 2_000_000  # A large split gets fewer resamples.
_ELEMENTS_PER_CHUNK = 2**20

Interval = list[float]  # the lower and the upper limit


def draw_resamples(split: Split, seed: int = 0) -> np.ndarray:
    """Return (N, S) uint8: how often each resample has drawn each image of `split`. The `seed` decides the draws."""
    num_resamples = min(max(_MAX_RESAMPLED_BOXES // max(1, len(split.boxes), len(split)), MIN_RESAMPLES), MAX_RESAMPLES)
    rng = np.random.default_rng(seed)
    counts = np.empty((len(split), num_resamples), np.uint8)
    for column in counts.T:
        column[:] = np.bincount(rng.integers(len(split), size=len(split)), minlength=len(split))
    return counts


def resampled_aps(split: Split, matches: Matches, counts: np.ndarray) -> np.ndarray:
    """Return the (C, S) AP50-95 of each class in each resample, or NaN where it has no box of that class.

    Args:
        split: The ground truth.
        matches: The detections of a model, matched to `split`.
        counts: (N, S), from `draw_resamples`. Models that get the same counts can be compared in pairs.
    """
    num_classes = matches.num_gt.shape[1]
    order = np.flatnonzero(~split.crowd)
    order = order[np.argsort(split.labels[order], kind="stable")]
    gt_images = np.split(split.box_image_indices()[order], np.searchsorted(split.labels[order], range(1, num_classes)))
    aps = np.full((num_classes, counts.shape[1]), np.nan)
    for label in np.flatnonzero(matches.num_gt[0]).tolist():
        rows = matches.class_slice(label)
        tp = matches.tp[0, :, rows]
        fp = ~tp & ~matches.ignored[0, :, rows]
        step = max(1, _ELEMENTS_PER_CHUNK // max(1, tp.shape[1], len(tp) * len(gt_images[label])))
        for start in range(0, counts.shape[1], step):
            chunk = counts[:, start : start + step]
            aps[label, start : start + step] = _weighted_ap(
                tp, fp, chunk[matches.results.image_indices[rows]], chunk[gt_images[label]].sum(axis=0)
            )
    return aps


def mean_over_classes(aps: np.ndarray) -> np.ndarray:
    """Return the (S,) mAP of the (C, S) `aps`. As in COCO, a class without boxes is left out."""
    num_classes = (~np.isnan(aps)).sum(axis=0)
    return np.where(num_classes > 0, np.nansum(aps, axis=0) / np.maximum(num_classes, 1), np.nan)


def confidence_interval(
    estimate: float, resampled: np.ndarray, num_images: int, lowest: float = 0.0
) -> Interval | None:
    """Return the 95% interval around `estimate`, or None if there are too few images.

    It is Student's interval with the bootstrap's root mean squared error, which includes the bias: mAP is higher on a
    set with fewer distinct images. Percentiles would not do, because with many rare classes almost all resamples lie
    above the estimate.

    Args:
        estimate: The value on the whole split.
        resampled: (S,) its values in the resamples, with NaN where it is undefined.
        num_images: The number of images that have a box which counts for it.
        lowest: The lowest possible value. The highest is 1.
    """
    if num_images < MIN_IMAGES:
        return None
    degrees = num_images - 1
    error = float(np.nanmean((resampled - estimate) ** 2) * num_images / degrees) ** 0.5
    z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    t = z + (z**3 + z) / (4 * degrees) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * degrees**2)  # Cornish-Fisher
    return [max(lowest, estimate - t * error), min(1.0, estimate + t * error)]


def rare_class_caveat(class_counts: Sequence[int]) -> str:
    """Return a sentence to append if over a quarter of the nonzero `class_counts` are too low for the bootstrap."""
    if 4 * sum(0 < count < MIN_IMAGES for count in class_counts) <= np.count_nonzero(class_counts):
        return ""
    return f" Many classes have fewer than {MIN_IMAGES} examples here, so the true uncertainty is larger."


def _weighted_ap(tp: np.ndarray, fp: np.ndarray, weights: np.ndarray, num_gt: np.ndarray) -> np.ndarray:
    """The (S,) AP of one class. `tp` and `fp` are (T, K) by descending score, `weights` is (K, S), `num_gt` (S,)."""
    # Most detections are false positives at every IoU, and only need to be added up between the others.
    always_fp = np.asarray(fp.all(axis=0))
    rows = np.flatnonzero(~always_fp)
    if not len(rows):
        return np.where(num_gt > 0, 0.0, np.nan)
    shared_fp = np.add.reduceat((weights * always_fp[:, None])[: rows[-1] + 1], [0, *rows[:-1] + 1], dtype=np.float32)
    row_weights = weights[rows].astype(np.float32)
    num_tp = np.cumsum(tp[:, rows, None] * row_weights, axis=1)
    num_detections = np.cumsum((tp | fp)[:, rows, None] * row_weights + shared_fp, axis=1)
    precision = np.maximum.accumulate((num_tp / np.maximum(num_detections, 1))[:, ::-1], axis=1)[:, ::-1]
    # Each detection supplies the precision for the recall points that it is the first to reach. The first one has 0.
    points = np.floor(num_tp * (len(RECALL_POINTS) - 1) / np.maximum(num_gt, 1).astype(np.float32))
    total = (precision * np.diff(points, axis=1, prepend=np.float32(-1))).sum(axis=(0, 1))
    return np.where(num_gt > 0, total / (len(tp) * len(RECALL_POINTS)), np.nan)
