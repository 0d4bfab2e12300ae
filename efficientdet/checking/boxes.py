"""The anchors that a split's boxes call for."""

from dataclasses import replace

from efficientdet.config.settings import Settings
from efficientdet.data.index import Split
from efficientdet.model.anchor_fit import fit_anchors
from efficientdet.model.spec import ModelSpec


def adapted_spec(spec: ModelSpec, settings: Settings, split: Split) -> ModelSpec:
    """With anchors fitted to the boxes, unless the user or the paper's recipe has chosen them."""
    chosen = settings.anchor_scale, settings.anchors_scales, settings.anchors_ratios
    if settings.recipe == "paper" or any(each is not None for each in chosen):
        return spec
    return replace(spec, anchors=fit_anchors(split.canvas_box_sizes(spec.image_size), spec))
