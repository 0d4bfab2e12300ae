"""Choosing the input size for a dataset, and recommending a better one. This module does not import torch."""

import math
from dataclasses import replace

import numpy as np

from efficientdet.config.parsers import AUTO
from efficientdet.config.settings import Settings
from efficientdet.data.dataset_index import Split
from efficientdet.data.problems import Problem
from efficientdet.model.autoanchor import MIN_BOX_SIDE, image_size_for_small_boxes
from efficientdet.model.spec import ModelSpec

_SIDE_MULTIPLE = 32  # the stride of the backbone's last feature map
_FULL_RESOLUTION_FRACTION = 0.95  # of the images. A few with another shape should not bring the padding back.
_MIN_PADDING_TO_REPORT = 0.25
_MAX_ADVISED_SIDE = 2048


def with_fitted_input(spec: ModelSpec, settings: Settings, train: Split) -> ModelSpec:
    """Return `spec` with the input size that suits the split `train`, if `settings` ask for `auto`."""
    if settings.image_size != AUTO:
        return spec
    side = max(spec.image_size)
    return replace(spec, image_size=_without_padding((side, side), train.sizes))


def recommend_input(spec: ModelSpec, settings: Settings, train: Split) -> list[Problem]:
    """Return a problem, with the flags that fix it, if another input size would be much more accurate or faster.

    Args:
        spec: The model, after `with_fitted_input`.
        settings: The settings that the user asked for.
        train: The training split.
    """
    box_sizes = train.box_sizes_at(spec.image_size)
    at_input = "at the input size {}x{}".format(*spec.image_size)
    if larger_size := image_size_for_small_boxes(box_sizes, spec):
        fraction = (np.sqrt(box_sizes.prod(1)) < MIN_BOX_SIDE).mean()
        message = (
            f"{fraction:.0%} of the boxes are smaller than {MIN_BOX_SIDE:g} pixels {at_input}, which is too small to "
            "detect well"
        )
        fix = "Train with --image_size {}x{}.".format(*_without_padding(larger_size, train.sizes))
        if max(larger_size) > min(_MAX_ADVISED_SIDE, 2 * train.sizes.max()):
            fix = "Raise --image_size as far as memory allows, or cut the images into tiles."
        return [Problem("small_boxes", "warning", train.source, message, fix)]

    tight_size = _without_padding(spec.image_size, train.sizes)
    padding = 1 - math.prod(tight_size) / math.prod(spec.image_size)
    if padding < _MIN_PADDING_TO_REPORT or settings.image_size == AUTO:
        return []
    size = "{}x{}".format(*tight_size)
    flag = f"{AUTO} ({size})" if settings.image_size is None else size  # `auto` would not keep the user's resolution.
    fix = f"A new run with --image_size {flag} has the same resolution, and is faster."
    return [Problem("padding", "note", train.source, f"{padding:.0%} of each image is padding {at_input}", fix)]


def _without_padding(input_size: tuple[int, int], image_sizes: np.ndarray) -> tuple[int, int]:
    """The smallest input size that shows nearly all of the (N, 2) `image_sizes` as large as `input_size` does."""
    resized = image_sizes * (np.array(input_size) / image_sizes).min(1, keepdims=True)
    needed = np.quantile(resized.round(), _FULL_RESOLUTION_FRACTION, axis=0, method="higher")
    width, height = np.minimum(np.ceil(needed.clip(1) / _SIDE_MULTIPLE) * _SIDE_MULTIPLE, input_size)
    return int(width), int(height)
