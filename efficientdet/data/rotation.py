"""Rotating an image and its boxes by a small angle."""

import math

import numpy as np
from PIL import Image


def rotated_crop(image: np.ndarray, degrees: float, rows: slice, columns: slice, fill: tuple[int, ...]) -> np.ndarray:
    """Return `rows` and `columns` of the (H, W, 3) uint8 `image` after a counterclockwise turn about its center.

    Only those pixels are computed, because a mosaic shows a small part of each image. Empty corners get `fill`.
    """
    inverse = _rotation_matrix(degrees).T
    size = np.array(image.shape[1::-1])
    corners = [(x, y) for x in (columns.start, columns.stop) for y in (rows.start, rows.stop)]
    source_corners = (corners - size / 2) @ inverse + size / 2
    left, top = np.floor(source_corners.min(0) - 1).clip(0, size - 1).astype(int)
    right, bottom = np.ceil(source_corners.max(0) + 1).clip(1, size).astype(int)
    matrix = np.column_stack([inverse.T, source_corners[0] - (left, top)])
    crop_size = columns.stop - columns.start, rows.stop - rows.start
    crop = Image.fromarray(image[top:bottom, left:right]).transform(
        crop_size, Image.Transform.AFFINE, matrix.ravel().tolist(), Image.Resampling.BILINEAR, fillcolor=fill
    )
    return np.asarray(crop)


def rotate_boxes(boxes: np.ndarray, degrees: float, size: tuple[int, int]) -> np.ndarray:
    """Move (M, 4) xyxy `boxes` as `rotated_crop` turns an image of `size` (width, height). They are not clipped.

    Each new box encloses the ellipse inside the old one. Enclosing its corners would be too loose for most objects.
    """
    rotation = _rotation_matrix(degrees)
    pivot = np.divide(size, 2)
    centers = ((boxes[:, :2] + boxes[:, 2:]) / 2 - pivot) @ rotation + pivot
    half_sizes = np.sqrt(((boxes[:, 2:] - boxes[:, :2]) / 2) ** 2 @ rotation**2)
    return np.hstack([centers - half_sizes, centers + half_sizes]).astype(np.float32)


def _rotation_matrix(degrees: float) -> np.ndarray:
    """It multiplies a row (x, y) from the right."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return np.array([[cos, -sin], [sin, cos]])
