"""A split's boxes as the network will see them."""

from dataclasses import replace

import numpy as np

from efficientdet.config.settings import Settings
from efficientdet.data.index import Split
from efficientdet.model.anchor_fit import fit_anchors
from efficientdet.model.spec import ModelSpec


def canvas_box_sizes(split: Split, image_size: tuple[int, int]) -> np.ndarray:
    """The width and height of each box to train on, once its image is fitted to the canvas."""
    scales = (np.array(image_size) / split.sizes).min(1)[split.box_images()]
    return ((split.boxes[:, 2:] - split.boxes[:, :2]) * scales[:, None])[~split.crowd]


def adapted_spec(spec: ModelSpec, settings: Settings, split: Split) -> ModelSpec:
    """With anchors fitted to the boxes, unless the user or the paper's recipe has chosen them."""
    chosen = settings.anchor_scale, settings.anchors_scales, settings.anchors_ratios
    if settings.recipe == "paper" or any(each is not None for each in chosen):
        return spec
    return replace(spec, anchors=fit_anchors(canvas_box_sizes(split, spec.image_size), spec))
