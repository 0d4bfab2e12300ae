"""The rules for the input size and the tile size: when objects are too small, and what shows them larger."""

import math
from typing import NamedTuple

import numpy as np

from efficientdet.autoconfig.fingerprint import Fingerprint

# The one definition of "too small": `Fingerprint.small_side` is below this many input pixels, which are two cells of
# the finest feature map.
SMALL_SIDE = 16
WARNING_SIDE = SMALL_SIDE / 3  # Objects that are too small, but above this, cause no warning.
MIN_ZOOM = 1.5  # how many times as large another input must show the objects, to be worth its time
_SIDE_MULTIPLE = 32  # the stride of the backbone's last feature map
_FULL_RESOLUTION_FRACTION = 0.95  # of the images. A few with another shape should not bring the padding back.
_MAX_SIDE_WITHOUT_TILES = 768  # Memory grows with the input, and not with the number of tiles.
_MAX_SIDE = 2048  # where tiles do not help
_MAX_ENLARGEMENT = 2  # of the original images


class View(NamedTuple):
    """How a network sees an image: whole or in windows of `tile` pixels, letterboxed to `size`."""

    size: tuple[int, int]
    tile: int | None

    def square(self) -> "View":
        """Return the view whose input is a square of this one's longer side."""
        return View((max(self.size), max(self.size)), self.tile)


def choose_view(fingerprint: Fingerprint, view: View) -> View:
    """Return `view`, or a larger input or tiles if it shrinks the objects of `fingerprint` until they are too small.

    The images are not enlarged, and a gain of less than `MIN_ZOOM` is not taken.
    """
    side = fingerprint.small_side(*view)
    if MIN_ZOOM * side > min(SMALL_SIDE, fingerprint.small_side()):
        return view
    larger = _zoomed(fingerprint, view, min(SMALL_SIDE, fingerprint.small_side()) / side)
    if max(larger.size) <= _MAX_SIDE_WITHOUT_TILES:
        return larger
    tiled = without_padding(fingerprint, View(view.size, choose_tile(fingerprint, max(view.size))).square())
    return tiled if fingerprint.small_side(*tiled) >= MIN_ZOOM * side else view


def closer_view(fingerprint: Fingerprint, view: View) -> View | None:
    """Return a larger input or smaller tiles to recommend, if the objects of `fingerprint` are too small in `view`.

    It goes further than `choose_view`, which acts unasked. The result is None if the objects are tiny in the images.
    """
    side = fingerprint.small_side(*view)
    if side >= SMALL_SIDE:
        return None
    zoom = min(max(SMALL_SIDE / side, MIN_ZOOM), _MAX_ENLARGEMENT * fingerprint.small_side() / side)
    larger = _zoomed(fingerprint, view, zoom)
    tiled = View(view.size, choose_tile(fingerprint, min(view.size)))
    if max(larger.size) > _MAX_SIDE_WITHOUT_TILES and fingerprint.small_side(*tiled) >= MIN_ZOOM * side:
        return tiled
    return larger if zoom >= MIN_ZOOM and max(larger.size) <= _MAX_SIDE else None


def choose_tile(fingerprint: Fingerprint, input_side: int) -> int | None:
    """Return the largest tile whose objects are not too small at `input_side`, or None if it is about the whole image.

    A smaller tile would need more steps to cover the images. No tile is enlarged, because that adds no detail.
    """
    side = fingerprint.small_side()
    if math.isinf(side):
        return None
    tile = max(round(input_side * side / SMALL_SIDE / _SIDE_MULTIPLE) * _SIDE_MULTIPLE, input_side)
    image_sides = fingerprint.split.sizes.max(1)[fingerprint.split.box_image_indices()]
    return tile if np.quantile(image_sides, 0.9) >= MIN_ZOOM * tile else None


def without_padding(fingerprint: Fingerprint, view: View) -> View:
    """Return `view` with the smallest input size that shows nearly all images of `fingerprint` as large as before."""
    windows = fingerprint.split.window_sizes(view.tile)
    resized = windows * (np.array(view.size) / windows).min(1, keepdims=True)
    needed = np.quantile(resized.round(), _FULL_RESOLUTION_FRACTION, axis=0, method="higher")
    width, height = np.minimum(np.ceil(needed.clip(1) / _SIDE_MULTIPLE) * _SIDE_MULTIPLE, view.size)
    return View((int(width), int(height)), view.tile)


def pixels_per_image(fingerprint: Fingerprint, view: View) -> float:
    """Return the input pixels that `view` spends on an average image of `fingerprint`. Time is about proportional."""
    split = fingerprint.split
    return math.prod(view.size) * float((split.sizes / split.window_sizes(view.tile)).prod(1).round().mean())


def _zoomed(fingerprint: Fingerprint, view: View, zoom: float) -> View:
    width, height = (math.ceil(round(length * zoom) / _SIDE_MULTIPLE) * _SIDE_MULTIPLE for length in view.size)
    return without_padding(fingerprint, View((width, height), view.tile))
