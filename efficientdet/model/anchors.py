"""Anchors, and boxes as offsets from them."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from efficientdet.model.spec import AnchorSpec

Grids = tuple[tuple[int, int], ...]

_LARGEST_LOG_RATIO = math.log(1000)  # keeps exp finite when a prediction is wild


class Anchors(NamedTuple):
    """Ordered by level, row, column, scale and ratio. Pairs are (x, y)."""

    boxes: Tensor  # anchors x 4, xyxy
    strides: Tensor  # levels x 2
    shapes: Tensor  # levels x anchors a cell x 2, in pixels
    centers: Tensor  # levels x 2 x the longest side: each column's and row's center, then infinity
    columns: Tensor  # levels
    starts: Tensor  # levels: the place of the first anchor


def get_anchors(spec: AnchorSpec, canvas: tuple[int, int], grids: Grids, device: torch.device) -> Anchors:
    # A tracer's tensors must not outlive it in the cache.
    return (_make if torch.compiler.is_compiling() else _remembered)(spec, canvas, grids, device)


@lru_cache(maxsize=16)
def _remembered(spec: AnchorSpec, canvas: tuple[int, int], grids: Grids, device: torch.device) -> Anchors:
    with torch.inference_mode(False):
        return _make(spec, canvas, grids, device)


def _make(spec: AnchorSpec, canvas: tuple[int, int], grids: Grids, device: torch.device) -> Anchors:
    cells = torch.tensor(grids)
    strides = torch.tensor(canvas) / cells
    shapes = strides[:, None] * torch.tensor(spec.shapes())
    places = torch.arange(max(grids[0]))
    centers = torch.where(places < cells[..., None], (places + 0.5) * strides[..., None], math.inf)
    boxes = []
    for level, (columns, rows) in enumerate(grids):
        y, x = torch.meshgrid(centers[level, 1, :rows], centers[level, 0, :columns], indexing="ij")
        middle, half = torch.stack([x, y], -1)[:, :, None], shapes[level] / 2
        boxes.append(torch.cat([middle - half, middle + half], -1).reshape(-1, 4))
    starts = torch.tensor([sum(len(level) for level in boxes[:place]) for place in range(len(boxes))])
    return Anchors(*(t.to(device) for t in (torch.cat(boxes), strides, shapes, centers, cells[:, 0], starts)))


def _center_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]


def encode_boxes(boxes: Tensor, anchors: Tensor) -> Tensor:
    """xyxy boxes as (ty, tx, th, tw), the order of the published weights."""
    (center, size), (anchor_center, anchor_size) = _center_and_size(boxes), _center_and_size(anchors)
    shift, growth = (center - anchor_center) / anchor_size, (size.clamp(min=1e-8) / anchor_size).log()
    return torch.cat([shift.flip(-1), growth.flip(-1)], -1)


def decode_boxes(deltas: Tensor, anchors: Tensor) -> Tensor:
    """The inverse of `encode_boxes`, in fp32 whatever the precision of `deltas`."""
    ty, tx, th, tw = deltas.float().unbind(-1)
    anchor_center, anchor_size = _center_and_size(anchors)
    center = anchor_center + torch.stack([tx, ty], -1) * anchor_size
    half = torch.stack([tw, th], -1).clamp(max=_LARGEST_LOG_RATIO).exp() * anchor_size / 2
    return torch.cat([center - half, center + half], -1)
