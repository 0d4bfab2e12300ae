"""How well anchors suit a dataset's boxes, and anchors that suit them better. Nothing here imports torch.

Box sizes are widths and heights in pixels on the canvas, boxes x 2.
"""

import math
from dataclasses import replace

import numpy as np

from efficientdet.model.spec import AnchorSpec, ModelSpec

COVERING_IOU = 0.5
GOOD_COVERAGE = 0.9
SMALLEST_SIDE = 4.0  # half of the finest stride: below it, neighbouring objects share their cells
_SMALLEST_SCALE = 1.0  # anchors narrower than their stride leave gaps between them
_SAMPLE = 4000


def best_ious(sizes: np.ndarray, spec: ModelSpec) -> np.ndarray:
    """Each box's IoU with the anchor that is nearest in shape, as if their centres met."""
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
    """The spec's anchors if they are good enough, else the smallest change to their scale and ratios that is."""
    if coverage(sizes, spec) >= GOOD_COVERAGE:
        return spec.anchors
    sizes = _sample(sizes)
    stretches = np.sqrt(np.quantile(sizes[:, 0] / sizes[:, 1], [0.5, 0.9, 0.1]))
    own_ratios = tuple((round(float(s), 3), round(float(1 / s), 3)) for s in stretches)
    scales = [s for s in (spec.anchors.scale, 3.0, 2.5, 2.0, 1.5, _SMALLEST_SCALE) if s <= spec.anchors.scale]
    options = [replace(spec.anchors, scale=s, ratios=r) for s in scales for r in (spec.anchors.ratios, own_ratios)]
    covered = [coverage(sizes, replace(spec, anchors=option)) for option in options]
    enough = max(covered) - 0.03
    return next(option for option, share in zip(options, covered, strict=True) if share >= enough)


def image_size_for_small_boxes(sizes: np.ndarray, spec: ModelSpec) -> tuple[int, int] | None:
    """A canvas on which the smallest quarter of the boxes would be large enough, or None if this one will do."""
    side = float(np.quantile(np.sqrt(sizes.prod(1)), 0.25)) if len(sizes) else SMALLEST_SIDE
    if side >= SMALLEST_SIDE:
        return None
    width, height = (math.ceil(length * 1.5 * SMALLEST_SIDE / side / 32) * 32 for length in spec.image_size)
    return width, height
