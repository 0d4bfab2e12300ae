"""The box around a COCO `segmentation`: polygons, or a run-length mask."""

from typing import Any

import numpy as np

from efficientdet.data.formats.raw_annotations import NO_BOX, bounding_box, parse_number


def segmentation_to_box(outline: Any) -> list[float]:
    """xyxy, or NaN for what cannot be read."""
    return _mask_bounds(outline) if isinstance(outline, dict) else bounding_box(_flat(outline))


def _flat(value: Any, depth: int = 3) -> list[float]:
    if isinstance(value, list) and depth:
        return [each for item in value for each in _flat(item, depth - 1)]
    return [parse_number(value)]


@np.errstate(invalid="ignore", over="ignore")
def _mask_bounds(mask: dict[str, Any]) -> list[float]:
    """Runs alternate between background and object, down each column in turn."""
    size, counts = _flat(mask.get("size")), mask.get("counts")
    runs = np.array(_decompressed(counts) if isinstance(counts, str) else _flat(counts), np.float64)
    ends = runs.cumsum()
    if len(size) != 2 or not (size[0] >= 1 and (runs >= 0).all() and runs[1::2].any() and ends[-1] <= np.prod(size)):
        return NO_BOX
    lengths, ends = runs[1::2][runs[1::2] > 0], ends[1::2][runs[1::2] > 0]
    (first_columns, tops), (last_columns, bottoms) = np.divmod(ends - lengths, size[0]), np.divmod(ends - 1, size[0])
    wraps = (last_columns > first_columns).any()
    return [first_columns[0], 0 if wraps else tops.min(), last_columns[-1] + 1, size[0] if wraps else bottoms.max() + 1]


def _decompressed(text: str) -> list[float]:
    """Five bits a character, and each run relative to the last of its kind. pycocotools' decoder trusts its input."""
    runs: list[float] = []
    value = shift = 0
    for character in text:
        code = ord(character) - 48
        if not 0 <= code < 64 or shift > 40:
            return []
        value, shift = value | (code & 31) << shift, shift + 5
        if not code & 32:
            runs.append(value - (1 << shift if code & 16 else 0) + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs
