"""Choosing the input size and the tile size for a dataset, and recommending better ones. It does not import torch."""

import math
from dataclasses import replace

import numpy as np

from efficientdet.autoconfig.autoanchor import MIN_BOX_SIDE, image_size_for_small_boxes
from efficientdet.config.parsers import AUTO
from efficientdet.config.settings import Settings
from efficientdet.data.index.dataset_index import Split
from efficientdet.data.index.problems import Problem
from efficientdet.model.spec import ModelSpec

_SIDE_MULTIPLE = 32  # the stride of the backbone's last feature map
_FULL_RESOLUTION_FRACTION = 0.95  # of the images. A few with another shape should not bring the padding back.
_MIN_PADDING_TO_REPORT = 0.3  # more than 4:3 images have
_MAX_ADVISED_SIDE = 2048
_MAX_CHEAP_SIDE = 1024  # Up to here, a larger input costs less than tiles do.
_SMALL_BOX_IN_TILE = 16  # in input pixels: two cells of the finest feature map
_MIN_CLASS_COUNT = 10  # A class with fewer boxes has less weight in the choice of the tile size.
_MIN_ZOOM = 1.5  # how many times as large tiles must show the objects, to be of use
_MIN_ZOOM_TO_ADVISE = 3  # if the objects are large enough to be detected without tiles


def with_fitted_input(spec: ModelSpec, settings: Settings, train: Split) -> ModelSpec:
    """Return `spec` with the input size and the tile size that suit the split `train`, where `settings` say `auto`."""
    if settings.tile == AUTO:
        spec = replace(spec, tile=_choose_tile(spec, settings, train))
    if settings.image_size == AUTO:
        side = max(spec.image_size)
        spec = replace(spec, image_size=_without_padding((side, side), train.window_sizes(spec.tile)))
    return spec


def recommend_input(spec: ModelSpec, settings: Settings, train: Split) -> list[Problem]:
    """Return a problem, with the flags that fix it, if other sizes would be much more accurate.

    Args:
        spec: The model, after `with_fitted_input`.
        settings: The settings that the user asked for.
        train: The training split.
    """
    box_sizes = train.box_sizes_at(spec.image_size, spec.tile)
    window_sizes = train.window_sizes(spec.tile)
    at_input = "at the input size {}x{}".format(*spec.image_size)
    tile = _choose_tile(spec, settings, train)
    zoom = 1 if tile is None else float(np.median(train.box_sizes_at(spec.image_size, tile) / box_sizes))
    tile_fix = f"Train with --tile auto, which is --tile {tile} here."
    if larger_size := image_size_for_small_boxes(box_sizes, spec):
        fraction = (np.sqrt(box_sizes.prod(1)) < MIN_BOX_SIDE).mean()
        message = (
            f"{fraction:.0%} of the boxes are smaller than {MIN_BOX_SIDE:g} pixels {at_input}, which is too small to "
            "detect well"
        )
        if zoom >= _MIN_ZOOM and max(larger_size) > _MAX_CHEAP_SIDE:
            fix = tile_fix
        elif max(larger_size) <= min(_MAX_ADVISED_SIDE, 2 * window_sizes.max()):
            if not isinstance(settings.image_size, tuple):  # The user's own size keeps its shape.
                larger_size = _without_padding(larger_size, window_sizes)
            fix = "Train with --image_size {}x{}.".format(*larger_size)
        else:
            fix = "They are tiny in the images too. Check the labels, and raise --image_size as far as memory allows."
        return [Problem("small_boxes", "warning", train.source, message, fix)]
    if zoom >= _MIN_ZOOM_TO_ADVISE:
        message = f"tiles would show the small objects {zoom:.0f} times as large as they are {at_input}"
        return [Problem("large_images", "note", train.source, message, tile_fix)]
    return []


def padding_advice(spec: ModelSpec, settings: Settings, train: Split) -> str | None:
    """Return the flag that saves the time spent on padding, if that is much. The arguments are `recommend_input`'s."""
    tight_size = _without_padding(spec.image_size, train.window_sizes(spec.tile))
    padding = 1 - math.prod(tight_size) / math.prod(spec.image_size)
    if padding < _MIN_PADDING_TO_REPORT or settings.image_size == AUTO or recommend_input(spec, settings, train):
        return None
    size = "{}x{}".format(*tight_size)
    flag = f"{AUTO} ({size})" if settings.image_size is None else size  # `auto` would not keep the user's resolution.
    return (
        f"{padding:.0%} of the input is padding. A new run with --image_size {flag} has the same resolution, and is "
        "faster."
    )


def _choose_tile(spec: ModelSpec, settings: Settings, train: Split) -> int | None:
    """The largest tile that shows the small objects well, or None if that is about the whole image.

    A smaller tile would need more steps to cover the images. No tile is enlarged, because that adds no detail.
    """
    if not len(labels := train.labels[~train.crowd]):
        return None
    sides = np.sqrt((train.boxes[:, 2:] - train.boxes[:, :2])[~train.crowd].prod(1))
    order = np.argsort(sides)
    # mAP weighs all classes equally, and so does this quartile.
    weights = np.cumsum(1 / train.class_counts().clip(_MIN_CLASS_COUNT)[labels[order]])
    small_side = sides[order[np.searchsorted(weights, weights[-1] / 4)]]
    input_side = max(spec.image_size) if settings.image_size == AUTO else min(spec.image_size)
    tile = max(round(input_side * small_side / _SMALL_BOX_IN_TILE / _SIDE_MULTIPLE) * _SIDE_MULTIPLE, input_side)
    image_sides = train.sizes.max(1)[train.box_image_indices()]
    return tile if np.quantile(image_sides, 0.9) >= _MIN_ZOOM * tile else None


def _without_padding(input_size: tuple[int, int], image_sizes: np.ndarray) -> tuple[int, int]:
    """The smallest input size that shows nearly all of the (N, 2) `image_sizes` as large as `input_size` does."""
    resized = image_sizes * (np.array(input_size) / image_sizes).min(1, keepdims=True)
    needed = np.quantile(resized.round(), _FULL_RESOLUTION_FRACTION, axis=0, method="higher")
    width, height = np.minimum(np.ceil(needed.clip(1) / _SIDE_MULTIPLE) * _SIDE_MULTIPLE, input_size)
    return int(width), int(height)
