"""Non-maximum suppression (NMS) on the CPU, in a time that grows linearly with the size of the scene."""

import numpy as np
import torch
from torchvision.ops import batched_nms

from efficientdet.common.box_index import BoxIndex

MAX_UNINDEXED = 5000  # torchvision compares all pairs, which is faster up to about this many boxes.
BLOCK_SIZE = 1500


def sorted_nms(boxes: np.ndarray, groups: np.ndarray, iou_threshold: float, limit: int | None = None) -> np.ndarray:
    """Return the ascending indices of the boxes that greedy NMS keeps.

    Args:
        boxes: (N, 4) finite xyxy, the best first.
        groups: (N,) int64. A box suppresses only those of its own group.
        iou_threshold: It does so if their IoU is higher than this.
        limit: Stop after this many boxes are kept.
    """
    if len(boxes) <= MAX_UNINDEXED:
        return _all_pairs_nms(boxes, groups, iou_threshold)[:limit]
    index = BoxIndex(boxes, groups)
    is_open = np.ones(len(boxes), bool)  # neither kept nor suppressed so far
    kept: list[int] = []
    start = 0
    while start < len(boxes) and (limit is None or len(kept) < limit):
        block = start + np.flatnonzero(is_open[start : start + 8 * BLOCK_SIZE])[:BLOCK_SIZE]
        start = block[-1] + 1 if len(block) else start + 8 * BLOCK_SIZE
        block = block[_all_pairs_nms(boxes[block], groups[block], iou_threshold)]
        kept += block.tolist()
        for _, others, ious in index.overlaps(boxes[block], groups[block], iou_threshold):
            is_open[others[ious.astype(float) > iou_threshold]] = False
    return np.array(kept[:limit], np.int64)


def _all_pairs_nms(boxes: np.ndarray, groups: np.ndarray, iou_threshold: float) -> np.ndarray:
    tensor = torch.from_numpy(boxes)
    ranks = torch.arange(len(boxes), 0, -1, dtype=tensor.dtype)  # Unlike scores, these have no ties.
    return batched_nms(tensor, ranks, torch.from_numpy(groups), iou_threshold).numpy()
