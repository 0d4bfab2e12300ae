"""Which anchors learn which boxes.

Boxes come as images x slots x 4 with labels of -1 in the unused slots. No matcher reads a value back to the host, and
each works through the slots in chunks, so that its memory is bounded.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import box_iou

from efficientdet.model.anchors import Anchors

MAX_PAIRS_PER_CHUNK = 1 << 22


class Targets(NamedTuple):
    """Pairs of an anchor and a box, images x pairs. Those that `positive` leaves out only keep the shapes fixed."""

    places: Tensor  # of the anchors
    anchors: Tensor
    boxes: Tensor
    labels: Tensor
    positive: Tensor
    unmatched: Tensor  # how many boxes have no anchor


def batched_gather(rows: Tensor, places: Tensor) -> Tensor:
    """`rows[image, places[image]]` for each image."""
    return rows.gather(1, places[..., None].expand(-1, -1, rows.shape[-1]))


def _targets(
    anchors: Anchors, boxes: Tensor, labels: Tensor, places: Tensor, slots: Tensor, positive: Tensor
) -> Targets:
    claims = torch.zeros_like(labels).scatter_add_(1, slots, positive.long())
    unmatched = ((claims == 0) & (labels >= 0)).sum()
    paired = anchors.boxes[places]
    # A pair that does not count still needs a box of some size, or its masked loss would be NaN.
    wanted = torch.where(positive[..., None], batched_gather(boxes, slots), paired)
    return Targets(places, paired, wanted, labels.gather(1, slots).clamp(min=0), positive, unmatched)


def _first_claim(places: Tensor, slots: Tensor, anchor_count: int, none: int) -> Tensor:
    """For each anchor, the lowest slot that claims it. In floats, because MPS cannot reduce integers this way."""
    first = torch.full((len(places), anchor_count), float(none), device=places.device)
    return first.scatter_reduce_(1, places, slots.float(), "amin").long()


def match_by_threshold(anchors: Anchors, boxes: Tensor, labels: Tensor, threshold: float = 0.5) -> Targets:
    """The paper's rule: an anchor takes the box that it overlaps most, if enough; each box claims its best."""
    (images, slot_count), count = labels.shape, len(anchors.boxes)
    best_iou, best_slot = boxes.new_full((images, count), -1.0), labels.new_zeros(images, count)
    favourites, step = [], max(1, MAX_PAIRS_PER_CHUNK // (images * count))
    for start in range(0, slot_count, step):
        chunk = slice(start, start + step)
        iou = box_iou(boxes[:, chunk].reshape(-1, 4), anchors.boxes).view(images, -1, count)
        iou = iou.masked_fill_(labels[:, chunk, None] < 0, -1.0)
        favourites.append(iou.argmax(2))
        value, slot = iou.max(1)
        best_slot = torch.where(value > best_iou, slot + start, best_slot)
        best_iou = torch.maximum(value, best_iou)
    claimants = torch.where(labels >= 0, torch.arange(slot_count, device=labels.device), slot_count)
    claimed_by = _first_claim(torch.cat(favourites, 1), claimants, count, slot_count)
    claimed = claimed_by < slot_count
    places = torch.arange(count, device=labels.device).expand(images, -1)
    slots = torch.where(claimed, claimed_by, best_slot)
    return _targets(anchors, boxes, labels, places, slots, claimed | (best_iou >= threshold))


def match_topk(anchors: Anchors, boxes: Tensor, labels: Tensor, count: int) -> Targets:
    """Each box takes its `count` anchors of highest IoU, however low. A contested one goes to the best overlap."""
    images, slot_count = labels.shape
    step = max(1, MAX_PAIRS_PER_CHUNK // (anchors.shapes[..., 0].numel() * 4 * count))
    found = [_best_anchors(anchors, chunk, count) for chunk in boxes.reshape(-1, 4).split(step)]
    places, iou = (torch.cat(parts).view(images, slot_count, -1) for parts in zip(*found, strict=True))
    slots = torch.arange(slot_count, device=labels.device)[:, None].expand_as(places).flatten(1)
    places, iou = places.flatten(1), iou.masked_fill(labels[..., None] < 0, 0).flatten(1)

    best = iou.new_zeros(images, len(anchors.boxes)).scatter_reduce_(1, places, iou, "amax")
    leading = (iou > 0) & (iou == best.gather(1, places))
    first = _first_claim(places, torch.where(leading, slots, slot_count), len(anchors.boxes), slot_count)
    return _targets(anchors, boxes, labels, places, slots, leading & (slots == first.gather(1, places)))


@lru_cache(maxsize=16)
def _ranks(count: int, nearest: int, device: torch.device) -> tuple[Tensor, Tensor]:
    pairs = [(i, j) for i in range(nearest) for j in range(nearest) if (i + 1) * (j + 1) <= count]
    with torch.inference_mode(False):
        column_rank, row_rank = torch.tensor(pairs, device=device).unbind(1)
    return column_rank, row_rank


def _best_anchors(anchors: Anchors, boxes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The places and IoUs of each box's best anchors, nearest center first among equals, without trying them all.

    For one anchor shape, overlap only falls with distance along each axis. So the cell in the i-th nearest column and
    j-th nearest row is beaten by i * j - 1 others, and only cells with i * j <= count can be among the best.
    """
    center, size = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    nearest = min(count, anchors.centers.shape[-1])
    distance, cell = (anchors.centers - center[:, None, :, None]).abs().topk(nearest, largest=False)
    column_rank, row_rank = _ranks(count, nearest, boxes.device)

    size, shapes = size[:, None, None], anchors.shapes[None]  # boxes x levels x shapes x axes
    overlap = (((size + shapes) / 2)[..., None] - distance[:, :, None]).clamp_(min=0)
    overlap = torch.minimum(overlap, torch.minimum(size, shapes)[..., None])
    shared = overlap[..., 0, :].index_select(-1, column_rank) * overlap[..., 1, :].index_select(-1, row_rank)
    iou = shared / ((size.prod(-1) + shapes.prod(-1))[..., None] - shared)

    steps = distance / anchors.strides[..., None]
    away = torch.hypot(steps[:, :, 0, column_rank], steps[:, :, 1, row_rank])
    ranking = (iou / (1 + 1e-4 * away[:, :, None])).flatten(1)
    chosen = ranking.topk(min(count, ranking.shape[1])).indices

    per_cell, pairs = iou.shape[2:]
    cells = cell[:, :, 1, row_rank] * anchors.columns[:, None] + cell[:, :, 0, column_rank]
    firsts = (anchors.starts[:, None] + cells * per_cell).flatten(1)
    level, shape, pair = chosen // (per_cell * pairs), chosen // pairs % per_cell, chosen % pairs
    places = firsts.gather(1, level * pairs + pair) + shape
    # A cell past the edge of a small level has an IoU of 0, so it is never positive, but it must be a valid place.
    return places.clamp_(max=len(anchors.boxes) - 1), iou.flatten(1).gather(1, chosen)
