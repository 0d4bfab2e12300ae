"""The bounding box of a COCO `segmentation`, which is a list of polygons or a run-length encoded (RLE) mask."""

from typing import Any

import numpy as np

from efficientdet.data.formats.json_files import flatten_numbers
from efficientdet.data.formats.raw_annotations import NAN_BOX, bounding_box


def segmentation_to_box(segmentation: Any) -> list[float]:
    """Return the xyxy box of `segmentation` in pixels, or NAN_BOX if it cannot be read."""
    return _rle_to_box(segmentation) if isinstance(segmentation, dict) else bounding_box(flatten_numbers(segmentation))


@np.errstate(invalid="ignore", over="ignore")
def _rle_to_box(rle: dict[str, Any]) -> list[float]:
    """The runs alternate between background and object, in column-major order."""
    size = flatten_numbers(rle.get("size"))  # height, width
    counts = rle.get("counts")
    runs = np.array(_decode_counts(counts) if isinstance(counts, str) else flatten_numbers(counts), np.float64)
    ends = runs.cumsum()
    if len(size) != 2 or not (size[0] >= 1 and (runs >= 0).all() and runs[1::2].any() and ends[-1] <= np.prod(size)):
        return NAN_BOX
    starts, ends = (edges[1::2][runs[1::2] > 0] for edges in (ends - runs, ends))  # of the object's runs
    first_columns, tops = np.divmod(starts, size[0])
    last_columns, bottoms = np.divmod(ends - 1, size[0])
    wraps = (last_columns > first_columns).any()  # A run that continues in the next column spans the full height.
    return [first_columns[0], 0 if wraps else tops.min(), last_columns[-1] + 1, size[0] if wraps else bottoms.max() + 1]


def _decode_counts(text: str) -> list[float]:
    """Decode compressed RLE. pycocotools is not used, because its decoder does not check its input.

    Each character holds five bits, and each run is stored as its difference from the previous run of the same kind.
    """
    runs: list[float] = []
    value = shift = 0
    for character in text:
        code = ord(character) - 48
        if not 0 <= code < 64 or shift > 40:
            return []
        value |= (code & 31) << shift
        shift += 5
        if not code & 32:
            runs.append(value - (1 << shift if code & 16 else 0) + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs
