"""Cutting a large picture into overlapping tiles, and making one set of objects from what was found in each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torchvision.ops import batched_nms

from efficientdet.inference.backends import ImageDetections

OVERLAP = 0.25  # of a tile, at least. Any object smaller than this is whole in some tile.
EDGE = 0.02  # of a tile: a box this close to a seam may have been cut by it
LARGE = 0.5  # of a tile. Smaller objects are left to the tiles: shrunk with the whole picture, they pass for others.
SAME_OBJECT_IOU = 0.5
_OUTWARDS = np.array([-1, -1, 1, 1])  # the direction in which each side of an xyxy box grows


def tile_windows(width: int, height: int, tile: int | None) -> np.ndarray:
    """The xyxy windows to look at: the whole picture, and then its tiles if it is larger than one."""
    windows = [(0, 0, width, height)]
    if tile is not None and max(width, height) > tile:
        lefts, tops = _starts(width, tile), _starts(height, tile)
        windows += [(x, y, min(x + tile, width), min(y + tile, height)) for y in tops for x in lefts]
    return np.array(windows)


def merge_tiles(windows: np.ndarray, found: Sequence[ImageDetections], nms_threshold: float) -> ImageDetections:
    """`found` is in each window's own pixels; the result is in the picture's."""
    if len(windows) == 1:
        return found[0]
    tile = int((windows[1, 2:] - windows[1, :2]).max())
    boxes, scores, labels = map(np.concatenate, zip(*found, strict=True))
    view = np.repeat(np.arange(len(windows)), [len(each.scores) for each in found])
    boxes = boxes + np.tile(windows[view, :2], 2)
    cut = (np.abs(boxes - windows[view]) <= EDGE * tile) & (windows[view] != windows[0])
    too_small_for_the_overview = (view == 0) & ((boxes[:, 2:] - boxes[:, :2]).max(axis=1) < LARGE * tile)
    alive = ~too_small_for_the_overview & ~_seen_better_elsewhere(boxes, cut, windows, windows[view], EDGE * tile)

    pieces = _Pieces(boxes, scores, labels, windows[view], cut, alive)
    for piece in sorted(np.flatnonzero(alive & cut.any(axis=1)).tolist(), key=lambda piece: -scores[piece]):
        pieces.complete(piece)
    whole = ImageDetections(boxes.astype(np.float32), scores, labels).take(alive)
    # torchvision keeps classes apart by shifting their boxes, which on a large picture needs float64.
    exact = (torch.from_numpy(each) for each in (boxes[alive], scores[alive].astype(float), labels[alive]))
    return whole.take(batched_nms(*exact, nms_threshold).numpy())


def _starts(length: int, tile: int) -> list[int]:
    room = max(0, length - tile)
    return np.linspace(0, room, math.ceil(room / (tile * (1 - OVERLAP))) + 1).round().astype(int).tolist()


def _seen_better_elsewhere(
    boxes: np.ndarray, cut: np.ndarray, windows: np.ndarray, own: np.ndarray, margin: float
) -> np.ndarray:
    """Cut boxes that lie well inside the tile across the seam, which therefore saw all of this and more."""
    better = np.zeros(len(boxes), bool)
    for axis in (0, 1):
        starts, ends = np.unique(windows[1:, axis]), np.unique(windows[1:, axis + 2])
        place = np.searchsorted(starts, own[:, axis])
        next_start, previous_end = starts[np.minimum(place + 1, len(starts) - 1)], ends[place - 1]
        better |= cut[:, axis + 2] & (boxes[:, axis] > next_start + 2 * margin)
        better |= cut[:, axis] & (boxes[:, axis + 2] < previous_end - 2 * margin)
    return better


@dataclass
class _Pieces:
    """Detections that are joined across seams, in place."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    windows: np.ndarray  # what was in sight
    cut: np.ndarray  # for each side, whether it lies on a seam
    alive: np.ndarray

    def complete(self, piece: int) -> None:
        """Grow a cut box with its continuations, or give it up for a box that shows the same object whole."""
        while self.alive[piece] and (other := self._continuation(piece)) is not None:
            self.scores[[piece, other]] = self.scores[[piece, other]].max()
            if self.cut[other].any():
                sides = self._sees_further(piece, other)
                for array in (self.boxes, self.windows, self.cut):
                    array[piece, sides] = array[other, sides]
                self.alive[other] = False
            else:
                self.alive[piece] = False

    def _sees_further(self, piece: int, others: int | np.ndarray) -> np.ndarray:
        return self.cut[piece] & ((self.windows[others] - self.windows[piece]) * _OUTWARDS > 0)

    def _continuation(self, piece: int) -> int | None:
        """The best box that sees past a cut, and agrees with this one about the area that both had in sight."""
        box, (left, top, right, bottom) = self.boxes[piece], self.boxes.T
        touching = (left < box[2]) & (right > box[0]) & (top < box[3]) & (bottom > box[1])
        others = np.flatnonzero(touching & self.alive & (self.labels == self.labels[piece]))
        others = others[self._sees_further(piece, others).any(axis=1)]
        mine, theirs = _common(box, self.windows[others]), _common(self.boxes[others], self.windows[piece])
        shared = _area(_common(mine, theirs))
        others = others[shared > SAME_OBJECT_IOU * (_area(mine) + _area(theirs) - shared)]
        return int(others[self.scores[others].argmax()]) if len(others) else None


def _common(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.minimum(first * _OUTWARDS, second * _OUTWARDS) * _OUTWARDS


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).clip(0).prod(axis=1)
