"""Figures that show an error: a crop around it, with the ground truth and the detection in different colors."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from efficientdet.common.drawing import Color, crop_window, draw_view
from efficientdet.common.html import Html, image_figure, tag
from efficientdet.data.index.dataset_index import Split

# Maps an index in the split to the image's name and its (H, W, 3) uint8 pixels, or None if they are not available.
ImageReader = Callable[[int], tuple[str, np.ndarray | None]]

# The first three also differ in brightness, so that they can be told apart without seeing red and green.
TRUTH_COLOR = (255, 225, 0)
DETECTION_COLOR = (255, 30, 110)
CORRECT_COLOR = (0, 200, 255)
CONTEXT_COLOR = (30, 150, 80)
CROP_SIZE = 260
CROP_COLUMN_WIDTH = 200
_MAX_CROP_BYTES = 16_000


class Crop(NamedTuple):
    """One error. It has a ground-truth box, a detection or both."""

    image_index: int
    gt_box: np.ndarray | None  # (4,) xyxy in original pixels
    detection_box: np.ndarray | None
    title: str
    text: str


def crop_figures(split: Split, crops: Sequence[Crop], read_image: ImageReader) -> list[Html]:
    """Return a figure for each of the `crops` of `split`. It is empty if `read_image` has no pixels for it."""
    figures = [Html()] * len(crops)
    by_image = sorted(enumerate(crops), key=lambda item: item[1].image_index)
    for index, group in groupby(by_image, key=lambda item: item[1].image_index):  # Each image is decoded once.
        name, pixels = read_image(index)
        if pixels is None:
            continue
        context = split.boxes[split.offsets[index] : split.offsets[index + 1]]
        for number, crop in group:
            pairs = ((crop.gt_box, TRUTH_COLOR), (crop.detection_box, DETECTION_COLOR))
            boxes = np.array([box for box, _ in pairs if box is not None])
            window = crop_window(boxes, *pixels.shape[1::-1])
            # A dark edge keeps the bright lines visible on a pale image.
            edges = boxes + np.array([-1, -1, 1, 1]) * (window[2:] - window[:2]).max() / CROP_SIZE
            colors: list[Color] = [color for box, color in pairs if box is not None]
            colors += [(0, 0, 0)] * len(edges) + [CONTEXT_COLOR] * len(context)
            image = draw_view(pixels, np.vstack([boxes, edges, context]), [""] * len(colors), colors, CROP_SIZE, window)
            caption = tag("span", tag("strong", crop.title), " ", crop.text, tag("small", name))
            figures[number] = image_figure(image, caption, _MAX_CROP_BYTES)
    return figures
