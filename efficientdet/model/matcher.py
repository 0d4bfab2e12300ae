"""Matching anchors to ground-truth boxes (label assignment).

The matchers never sync the device with the host, and they process the boxes in chunks to limit their memory.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import box_iou

from efficientdet.model.anchors import Anchors, center_and_size

MAX_PAIRS_PER_CHUNK = 1 << 22


class Targets(NamedTuple):
    """P pairs of an anchor and a ground-truth box per image. Pairs that are not `positive` are only padding."""

    anchor_idx: Tensor  # (N, P) int64
    anchors: Tensor  # (N, P, 4) float32 xyxy in input pixels
    gt_boxes: Tensor  # (N, P, 4) float32 xyxy in input pixels, padded with the pair's anchor
    gt_labels: Tensor  # (N, P) int64, padded with any valid label
    positive: Tensor  # (N, P) bool
    unmatched: Tensor  # the scalar number of ground-truth boxes without an anchor


def match_by_threshold(anchors: Anchors, gt_boxes: Tensor, gt_labels: Tensor, threshold: float = 0.5) -> Targets:
    """Match as the paper does: each anchor to its best box if the IoU is high enough, and each box to its best anchor.

    Args:
        anchors: The A anchors. The result has one pair for each, so P = A.
        gt_boxes: (N, M, 4) float32 xyxy in input pixels, with M >= 1.
        gt_labels: (N, M) int64, padded with -1.
        threshold: The IoU from which an anchor is positive.
    """
    batch_size, num_gt = gt_labels.shape
    num_anchors = len(anchors.boxes)
    best_iou = gt_boxes.new_full((batch_size, num_anchors), -1.0)
    best_gt_idx = gt_labels.new_zeros(batch_size, num_anchors)
    best_anchor_idx = []
    chunk_size = max(1, MAX_PAIRS_PER_CHUNK // (batch_size * num_anchors))
    for start in range(0, num_gt, chunk_size):
        chunk = slice(start, start + chunk_size)
        iou = box_iou(gt_boxes[:, chunk].reshape(-1, 4), anchors.boxes).view(batch_size, -1, num_anchors)
        iou.masked_fill_(gt_labels[:, chunk, None] < 0, -1.0)
        best_anchor_idx.append(iou.argmax(2))
        chunk_iou, chunk_gt_idx = iou.max(1)
        best_gt_idx = torch.where(chunk_iou > best_iou, chunk_gt_idx + start, best_gt_idx)
        best_iou = torch.maximum(chunk_iou, best_iou)

    # A box is matched to its best anchor even below the threshold, like Detectron2's low-quality matches.
    valid_gt_idx = torch.where(gt_labels >= 0, torch.arange(num_gt, device=gt_labels.device), num_gt)
    forced_gt_idx = _lowest_gt_per_anchor(torch.cat(best_anchor_idx, 1), valid_gt_idx, num_anchors, num_gt)
    is_forced = forced_gt_idx < num_gt
    anchor_idx = torch.arange(num_anchors, device=gt_labels.device).expand(batch_size, -1)
    gt_idx = torch.where(is_forced, forced_gt_idx, best_gt_idx)
    return _build_targets(anchors, gt_boxes, gt_labels, anchor_idx, gt_idx, is_forced | (best_iou >= threshold))


def match_topk(anchors: Anchors, gt_boxes: Tensor, gt_labels: Tensor, k: int) -> Targets:
    """Match each box to the `k` anchors with the highest IoU, however low that is.

    An anchor that several boxes select goes to the box with the highest IoU.

    Args:
        anchors: The A anchors.
        gt_boxes: (N, M, 4) float32 xyxy in input pixels, with M >= 1.
        gt_labels: (N, M) int64, padded with -1.
        k: The number of anchors per box. The result has P = M * k pairs.
    """
    batch_size, num_gt = gt_labels.shape
    chunk_size = max(1, MAX_PAIRS_PER_CHUNK // (anchors.shapes[..., 0].numel() * 4 * k))
    chunks = [_topk_anchors(anchors, boxes, k) for boxes in gt_boxes.reshape(-1, 4).split(chunk_size)]
    anchor_idx, iou = (torch.cat(parts).view(batch_size, num_gt, -1) for parts in zip(*chunks, strict=True))
    gt_idx = torch.arange(num_gt, device=gt_labels.device)[:, None].expand_as(anchor_idx).flatten(1)
    anchor_idx = anchor_idx.flatten(1)
    iou = iou.masked_fill(gt_labels[..., None] < 0, 0).flatten(1)

    best_iou = iou.new_zeros(batch_size, len(anchors.boxes)).scatter_reduce_(1, anchor_idx, iou, "amax")
    is_best = (iou > 0) & (iou == best_iou.gather(1, anchor_idx))
    # If several boxes have the same IoU with an anchor, the first one gets it.
    first_gt_idx = _lowest_gt_per_anchor(anchor_idx, torch.where(is_best, gt_idx, num_gt), len(anchors.boxes), num_gt)
    positive = is_best & (gt_idx == first_gt_idx.gather(1, anchor_idx))
    return _build_targets(anchors, gt_boxes, gt_labels, anchor_idx, gt_idx, positive)


def batched_gather(values: Tensor, idx: Tensor) -> Tensor:
    """Return `values[n, idx[n]]` for each image n, as (N, P, C). `values` is (N, A, C), and `idx` is (N, P) int64."""
    return values.gather(1, idx[..., None].expand(-1, -1, values.shape[-1]))


def _build_targets(
    anchors: Anchors, gt_boxes: Tensor, gt_labels: Tensor, anchor_idx: Tensor, gt_idx: Tensor, positive: Tensor
) -> Targets:
    """`anchor_idx`, `gt_idx` and `positive` are (N, P)."""
    anchors_per_gt = torch.zeros_like(gt_labels).scatter_add_(1, gt_idx, positive.long())
    unmatched = ((anchors_per_gt == 0) & (gt_labels >= 0)).sum()
    anchor_boxes = anchors.boxes[anchor_idx]
    # A padding pair still needs a box with an area. Otherwise its loss would be NaN, even after masking.
    boxes = torch.where(positive[..., None], batched_gather(gt_boxes, gt_idx), anchor_boxes)
    return Targets(anchor_idx, anchor_boxes, boxes, gt_labels.gather(1, gt_idx).clamp(min=0), positive, unmatched)


def _lowest_gt_per_anchor(anchor_idx: Tensor, gt_idx: Tensor, num_anchors: int, num_gt: int) -> Tensor:
    """Return the (N, A) lowest `gt_idx` that is paired with each anchor, or `num_gt` if there is none."""
    # This uses floats, because MPS cannot scatter-reduce integers.
    lowest = torch.full((len(anchor_idx), num_anchors), float(num_gt), device=anchor_idx.device)
    return lowest.scatter_reduce_(1, anchor_idx, gt_idx.float(), "amin").long()


def _topk_anchors(anchors: Anchors, boxes: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the (B, k) indices and IoUs of the best anchors of (B, 4) `boxes`, without computing every IoU.

    For one anchor shape, the IoU never rises with the distance along either axis. So the cell in the i-th nearest
    column and the j-th nearest row is no better than i * j - 1 others, and only cells with i * j <= k are candidates.
    Among equal IoUs, the nearest center comes first.
    """
    center, size = center_and_size(boxes)
    num_nearest = min(k, anchors.centers.shape[-1])
    # (B, L, 2, num_nearest): the nearest columns and rows of each level
    distance, nearest = (anchors.centers - center[:, None, :, None]).abs().topk(num_nearest, largest=False)
    column_rank, row_rank = _candidate_ranks(k, num_nearest, boxes.device)

    size = size[:, None, None]  # broadcasts with `anchors.shapes` to (B, L, anchors per cell, 2)
    overlap = (((size + anchors.shapes) / 2)[..., None] - distance[:, :, None]).clamp_(min=0)
    overlap = torch.minimum(overlap, torch.minimum(size, anchors.shapes)[..., None])
    intersection = overlap[..., 0, :].index_select(-1, column_rank) * overlap[..., 1, :].index_select(-1, row_rank)
    # (B, L, anchors per cell, candidate cells)
    iou = intersection / ((size.prod(-1) + anchors.shapes.prod(-1))[..., None] - intersection)

    distance_in_cells = distance / anchors.strides[..., None]
    center_distance = torch.hypot(distance_in_cells[:, :, 0, column_rank], distance_in_cells[:, :, 1, row_rank])
    ranking = (iou / (1 + 1e-4 * center_distance[:, :, None])).flatten(1)
    top_idx = ranking.topk(min(k, ranking.shape[1])).indices

    per_cell, num_cells = iou.shape[2:]
    cell_idx = nearest[:, :, 1, row_rank] * anchors.grid_widths[:, None] + nearest[:, :, 0, column_rank]
    cell_starts = (anchors.level_starts[:, None] + cell_idx * per_cell).flatten(1)
    level = top_idx // (per_cell * num_cells)
    anchor_idx = cell_starts.gather(1, level * num_cells + top_idx % num_cells) + top_idx // num_cells % per_cell
    # A cell beyond the edge of a small level has an IoU of 0, so it is never positive. But its index must be valid.
    return anchor_idx.clamp_(max=len(anchors.boxes) - 1), iou.flatten(1).gather(1, top_idx)


@lru_cache(maxsize=16)
@torch.inference_mode(False)  # Training may use the cached tensors later.
def _candidate_ranks(k: int, num_nearest: int, device: torch.device) -> tuple[Tensor, ...]:
    """Return the column ranks and the row ranks, from 0, of the cells that can hold one of the best `k` anchors."""
    ranks = [(i, j) for i in range(num_nearest) for j in range(num_nearest) if (i + 1) * (j + 1) <= k]
    return torch.tensor(ranks, device=device).unbind(1)
