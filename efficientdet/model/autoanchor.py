"""How well anchors suit a dataset's boxes, and anchors that suit them better. Nothing here imports torch.

Box sizes are widths and heights in pixels on the canvas, boxes x 2.
"""

import math
from dataclasses import replace

import numpy as np

from efficientdet.config.parsers import MAX_IMAGE_SIDE
from efficientdet.config.recipes import RECIPES
from efficientdet.config.settings import Settings
from efficientdet.model.spec import AnchorSpec, ModelSpec

COVERING_IOU = 0.5
GOOD_COVERAGE = 0.9
SMALLEST_SIDE = 4.0  # half of the finest stride: below it, neighboring objects share their cells
_SMALLEST_SCALE = 1.0  # anchors narrower than their stride leave gaps between them
_FINEST_STRIDE = 8
_WORTH_NEW_RATIOS = 0.1  # in coverage
_SAMPLE = 4000


def best_ious(sizes: np.ndarray, spec: ModelSpec) -> np.ndarray:
    """Each box's IoU with the anchor that is nearest in shape, as if their centers met."""
    canvas = np.array(spec.image_size)
    strides = np.array([canvas / np.ceil(canvas / 2**level) for level in range(3, 3 + spec.size.levels)])
    shapes = (strides[:, None] * np.array(spec.anchors.shapes())).reshape(-1, 2)
    shared = np.minimum(sizes[:, None, 0], shapes[:, 0]) * np.minimum(sizes[:, None, 1], shapes[:, 1])
    return (shared / (sizes.prod(1)[:, None] + shapes.prod(1) - shared)).max(1)


def _sample(sizes: np.ndarray) -> np.ndarray:
    """A spread of the boxes that does not depend on their order."""
    ordered = sizes[np.lexsort(sizes.T)]
    return ordered[np.linspace(0, len(sizes) - 1, _SAMPLE).astype(int)] if len(sizes) > _SAMPLE else ordered


def coverage(sizes: np.ndarray, spec: ModelSpec) -> float:
    """The share of boxes that have an anchor of about their shape."""
    return float((best_ious(_sample(sizes), spec) >= COVERING_IOU).mean()) if len(sizes) else 1.0


def fit_anchors(sizes: np.ndarray, spec: ModelSpec) -> AnchorSpec:
    """The spec's anchors if they are good enough, else ones that are scaled to the boxes and, if that helps, shaped.

    They stay somewhat larger than the typical box. Shrinking them until every box is covered would push the larger
    boxes up to coarse levels, which have few cells to learn from.
    """
    if (present := coverage(sizes, spec)) >= GOOD_COVERAGE:
        return spec.anchors
    sizes = _sample(sizes)
    small, typical = np.quantile(np.sqrt(sizes.prod(1)), [0.3, 0.5])
    scale = math.floor(min(2 * small, 1.25 * typical) / _FINEST_STRIDE * 10) / 10
    scaled = replace(spec.anchors, scale=min(max(scale, _SMALLEST_SCALE), spec.anchors.scale))
    stretches = np.sqrt(np.quantile(sizes[:, 0] / sizes[:, 1], [0.5, 0.9, 0.1]))
    shaped = replace(scaled, ratios=tuple((round(float(s), 3), round(float(1 / s), 3)) for s in stretches))
    plain, better = (coverage(sizes, replace(spec, anchors=each)) for each in (scaled, shaped))
    if better > plain + _WORTH_NEW_RATIOS:
        return shaped if better > present else spec.anchors
    return scaled if plain >= present else spec.anchors


def with_fitted_anchors(spec: ModelSpec, settings: Settings, sizes: np.ndarray) -> ModelSpec:
    """Return `spec` with anchors fitted to the box `sizes`, unless `settings` or their recipe have chosen anchors."""
    chosen = settings.anchor_scale, settings.anchors_scales, settings.anchors_ratios
    if not RECIPES[settings.recipe].autoanchor or any(each is not None for each in chosen):
        return spec
    return replace(spec, anchors=fit_anchors(sizes, spec))


def image_size_for_small_boxes(sizes: np.ndarray, spec: ModelSpec) -> tuple[int, int] | None:
    """A canvas on which the smallest quarter of the boxes would be large enough, or None if this one will do."""
    side = float(np.quantile(np.sqrt(sizes.prod(1)), 0.25)) if len(sizes) else SMALLEST_SIDE
    if side >= SMALLEST_SIDE:
        return None
    width, height = (math.ceil(length * 1.5 * SMALLEST_SIDE / side / 32) * 32 for length in spec.image_size)
    return min(width, MAX_IMAGE_SIDE), min(height, MAX_IMAGE_SIDE)
