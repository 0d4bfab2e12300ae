"""The rows of a YOLO label file: a class, and then a box, a polygon, or a box with further values."""

import re
from typing import Literal

import numpy as np

from efficientdet.data.formats.raw_annotations import bounding_box, parse_number

MAX_LABEL_BYTES = 32 << 20
_EVIDENCE_FRACTION = 0.9  # of the rows
_MIN_EVIDENCE_ROWS = 8  # for a reading that only the lack of counterexamples supports
_SAME_BOX = 0.01  # the largest difference between a box and the box of its own polygon

# What the rows with more than four values hold. "box second" has a track id or a score between the class and the box.
RowKind = Literal["polygon", "polygon and score", "box first", "box second"]


def split_fields(line: str) -> list[str]:
    """Return the fields of `line`. Commas are decimal commas if something else separates the fields."""
    # Files that were joined with `cat` or DOS `copy` have byte order marks or Ctrl-Z in the middle.
    line = line.partition("#")[0].replace('"', " ").strip("\ufeff\x1a ")
    fields = [field.strip(",") for field in line.replace(";", " ").split()]
    return [field.replace(",", ".") for field in (fields if len(fields) >= 5 else re.split(r"[\s,;]+", line)) if field]


def parse_box(values: list[float], kind: RowKind) -> tuple[list[float], bool]:
    """Return the normalized xyxy box of the `values` that follow the class, and whether some values are not used."""
    if kind == "polygon and score" and len(values) > 5:
        return bounding_box(values[:-1]), True
    if len(values) < 4 or (len(values) > 5 and kind == "polygon" and not _starts_with_own_box(values)):
        return bounding_box(values), False  # This is a polygon, or the corners of a rotated box.
    return _corners(values[1:5] if kind == "box second" and len(values) > 4 else values[:4]), len(values) > 4


def detect_row_kind(rows: list[list[str]]) -> RowKind | None:
    """Return what the long ones among `rows` hold, or None if it is unclear.

    Args:
        rows: A sample of the rows, each as the fields that follow the class.
    """
    long_rows = [[parse_number(field) for field in row] for row in rows if len(row) > 4]
    if not long_rows:
        return "polygon"
    if all(len(row) == 5 for row in long_rows):
        return "box second" if _is_box_second(np.array(long_rows)) else "box first"
    long_rows = [row for row in long_rows if len(row) > 5]
    if all(map(_starts_with_own_box, long_rows)) or _has_other_columns(long_rows):
        return "box first"
    has_keypoints = _has_keypoints(long_rows)
    if has_keypoints is None:
        return None
    if has_keypoints:
        return "box first"
    return "polygon and score" if all(len(row) % 2 for row in long_rows) else "polygon"


def _corners(box: list[float]) -> list[float]:
    center_x, center_y, width, height = box
    return [center_x - width / 2, center_y - height / 2, center_x + width / 2, center_y + height / 2]


def _starts_with_own_box(values: list[float]) -> bool:
    """Some converters write a polygon's box in front of it."""
    if len(values) < 10 or len(values) % 2:
        return False
    return all(abs(a - b) <= _SAME_BOX for a, b in zip(_corners(values[:4]), bounding_box(values[4:]), strict=True))


@np.errstate(invalid="ignore", over="ignore")
def _are_in_image(boxes: np.ndarray) -> np.ndarray:
    """`boxes` is (R, 4): centers and sizes."""
    return ((np.abs(boxes[:, :2] - 0.5) + boxes[:, 2:] / 2 <= 0.52) & (boxes[:, 2:] > 0)).all(1)


def _is_box_second(values: np.ndarray) -> bool:
    """`values` is (R, 5). Trackers' datasets and mAP tools put an id or a score before the box."""
    first, second = _are_in_image(values[:, :4]), _are_in_image(values[:, 1:])
    has_evidence = len(values) >= _MIN_EVIDENCE_ROWS or (values[:, 0] == values[:, 0].round()).all()
    return bool(has_evidence and second.mean() >= 0.98 and first.mean() < 0.6)


@np.errstate(invalid="ignore", over="ignore")
def _has_other_columns(rows: list[list[float]]) -> bool:
    """Return whether the `rows` are boxes with columns that are not coordinates, such as a score and a track id."""
    if len({len(row) for row in rows}) > 1:
        # Polygons differ in length. Their second corner is among the others, but a width and a height are anywhere.
        fitting = [_are_in_box(np.reshape(row[2:], (-1, 2)), row[:4]) for row in rows if len(row) % 2 == 0]
        num_boxes = sum(bool(each[1:].all() and not each[0]) for each in fitting)
        return len(rows) >= _MIN_EVIDENCE_ROWS and num_boxes >= 0.7 * len(rows)
    values = np.array(rows)
    in_image = _are_in_image(values[:, :4])
    others = values[:, 4:]
    is_whole = (others == others.round()).all(0) & ((others > 1) | (others < 0)).any(0)
    if (is_whole | np.isnan(others).all(0)).any():
        return bool(in_image.mean() >= 0.5)
    # Labels of only triangles are rarer than two more columns, and would not all fit in the image as boxes.
    return bool(values.shape[1] == 6 and len(values) >= _MIN_EVIDENCE_ROWS and in_image.all())


def _are_in_box(points: np.ndarray, box: list[float]) -> np.ndarray:
    return (np.abs(points - box[:2]) <= 0.6 * np.array(box[2:])).all(1)


@np.errstate(invalid="ignore", over="ignore")
def _has_keypoints(long_rows: list[list[float]]) -> bool | None:
    """Return whether the rows are boxes with keypoints instead of polygons, or None if it is unclear."""
    # A keypoint may be followed by its visibility: 0, 1 or 2. No coordinate is 2.
    flagged = [row[6::3] for row in long_rows if len(row) % 3 == 1 and set(row[6::3]) <= {0, 1, 2}]
    lengths = [len(row) for row in long_rows]
    length = max(set(lengths), key=lengths.count)
    is_uniform = lengths.count(length) >= _EVIDENCE_FRACTION * len(lengths)  # Polygons differ in length.
    if len(flagged) >= _EVIDENCE_FRACTION * len(long_rows) and (length % 2 or any(2 in each for each in flagged)):
        return True
    if not is_uniform:
        return False
    values = np.array([row for row in long_rows if len(row) == length])
    centers, sizes = values[:, None, :2], values[:, None, 2:4]

    def are_in_box(points: np.ndarray) -> np.ndarray:
        is_hidden = ~points.any(2)
        return ((np.abs(points - centers) <= 0.6 * sizes).all(2) | is_hidden).all(1)

    is_in_image = _are_in_image(values[:, :4])
    for step in (3, 2):
        if (length - 4) % step == 0:
            keypoints = values[:, 4:].reshape(len(values), -1, step)[..., :2]
            if (are_in_box(keypoints) & is_in_image).mean() >= _EVIDENCE_FRACTION:
                # The second corner of a polygon is among the others, but a width and a height are anywhere.
                if length % 2 or are_in_box(sizes).mean() < 0.5:
                    return True
                return False if _look_like_outlines(values.reshape(len(values), -1, 2)) else None
    return False


def _look_like_outlines(points: np.ndarray) -> bool:
    """Return whether most of the (R, P, 2) `points` are convex polygons, or start with a short step as contours do."""
    edges = np.roll(points, -1, 1) - points
    following = np.roll(edges, -1, 1)
    turns = edges[..., 0] * following[..., 1] - edges[..., 1] * following[..., 0]
    is_convex = (turns >= -1e-6).all(1) | (turns <= 1e-6).all(1)
    return bool((is_convex | (np.abs(edges[:, 0]) < 0.03).all(1)).mean() >= 0.5)
