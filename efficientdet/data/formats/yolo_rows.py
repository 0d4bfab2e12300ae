"""The rows of a YOLO label file: a class, and then a box, a polygon, or a box with keypoints."""

import re

import numpy as np

from efficientdet.data.formats.raw_annotations import bounding_box, parse_number

_EVIDENCE_FRACTION = 0.9  # of the rows


def split_fields(line: str) -> list[str]:
    """Return the fields of `line`. Commas are decimal commas if something else separates the fields."""
    # Files that were joined with `cat` or DOS `copy` have byte order marks or Ctrl-Z in the middle.
    line = line.partition("#")[0].replace('"', " ").strip("\ufeff\x1a ")
    fields = [field.strip(",") for field in line.replace(";", " ").split()]
    return [field.replace(",", ".") for field in (fields if len(fields) >= 5 else re.split(r"[\s,;]+", line)) if field]


def parse_box(fields: list[str], has_keypoints: bool) -> list[float]:
    """Return the normalized xyxy box of the `fields` that follow the class. See `detect_keypoints`."""
    values = [parse_number(field) for field in fields]
    if len(values) in (4, 5) or (has_keypoints and len(values) > 4):  # A fifth value is a score or a track id.
        center_x, center_y, width, height = values[:4]
        return [center_x - width / 2, center_y - height / 2, center_x + width / 2, center_y + height / 2]
    return bounding_box(values)  # This is a polygon, or the corners of a rotated box.


@np.errstate(invalid="ignore", over="ignore")
def detect_keypoints(rows: list[list[str]]) -> bool | None:
    """Return whether the long ones among `rows` are boxes with keypoints instead of polygons, or None if it is unclear.

    Args:
        rows: A sample of the rows, each as the fields that follow the class.
    """
    long_rows = [[parse_number(field) for field in row] for row in rows if len(row) > 5]
    if not long_rows:
        return False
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

    is_in_image = (np.abs(centers - 0.5) + sizes / 2 <= 0.52).all((1, 2))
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
