"""Boxes and captions drawn on pictures."""

import colorsys
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path

import matplotlib
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

from efficientdet.common.console import log, printable

Color = tuple[int, int, int]

LONGEST_CAPTION = 40
PANEL_SIDE = 640  # of each half of a comparison
DEFAULT_FONT = Path(matplotlib.get_data_path()) / "fonts" / "ttf" / "DejaVuSans.ttf"


def class_color(label: int) -> Color:
    """Steps of the golden angle keep neighboring labels far apart in hue."""
    hue = (0.58 + label * 0.381966) % 1
    red, green, blue = colorsys.hsv_to_rgb(hue, (0.9, 0.65)[label // 8 % 2], (1.0, 0.75)[label // 16 % 2])
    return round(red * 255), round(green * 255), round(blue * 255)


def format_captions(names: Sequence[str], scores: ArrayLike) -> list[str]:
    return [f"{_shortened(name)} {score:.2f}" for name, score in zip(names, np.asarray(scores).tolist(), strict=True)]


def draw_boxes(pixels: np.ndarray, boxes: ArrayLike, captions: Sequence[str], labels: ArrayLike) -> Image.Image:
    """A copy of the uint8 RGB `pixels` with xyxy boxes on it. Of captions that would collide, the first is shown."""
    picture = Image.fromarray(np.ascontiguousarray(pixels)).copy()
    pen = ImageDraw.Draw(picture)
    side = (picture.width * picture.height) ** 0.5
    corners = np.asarray(boxes, dtype=float).reshape(-1, 4).clip(0, [picture.width - 1, picture.height - 1] * 2)
    colors = [class_color(label) for label in np.asarray(labels).tolist()]
    for (left, top, right, bottom), color in zip(corners[::-1], colors[::-1], strict=True):
        thickness = max(1, round(min(side / 300, (right - left) / 6, (bottom - top) / 6)))
        pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=color, width=thickness)
    used = np.empty((0, 4))
    for box, caption, color in zip(corners, captions, colors, strict=True):
        if not caption:
            continue
        text = _shortened(caption, LONGEST_CAPTION + 5)
        font = _font(text, round(np.clip(max(box[2:] - box[:2]) / 5, max(9, side / 100), max(10, side / 42))))
        if (place := _free_place(box, (font.getlength(text) + 4, font.size * 1.3), picture.size, used)) is not None:
            used = np.vstack([used, place])
            _write(pen, place, text, font, color)
    return picture


def draw_gt_and_predictions(
    pixels: np.ndarray, truth_boxes: ArrayLike, truth_labels: ArrayLike,
    boxes: ArrayLike, labels: ArrayLike, scores: ArrayLike, classes: Sequence[str],
) -> Image.Image:  # fmt: skip
    """The truth on the left and the predictions on the right, at one readable size whatever the picture's own."""
    height, width = pixels.shape[:2]
    size = tuple(max(1, round(side * PANEL_SIDE / max(width, height))) for side in (width, height))
    fitted = np.asarray(Image.fromarray(np.ascontiguousarray(pixels)).resize((size[0], size[1])))
    scale = np.tile(np.divide(size, (width, height)), 2)
    truth_names, names = ([classes[label] for label in np.asarray(each).tolist()] for each in (truth_labels, labels))
    panels = {
        "Truth": draw_boxes(fitted, np.reshape(np.asarray(truth_boxes), (-1, 4)) * scale, truth_names, truth_labels),
        "Predicted": draw_boxes(
            fitted, np.reshape(np.asarray(boxes), (-1, 4)) * scale, format_captions(names, scores), labels
        ),
    }
    title_height, step = 22, max(size[0], 80) + 8
    both = Image.new("RGB", (2 * step - 8, size[1] + title_height), "white")
    for place, (title, panel) in enumerate(panels.items()):
        both.paste(panel, (place * step, title_height))
        ImageDraw.Draw(both).text((place * step + 2, 2), title, "black", _font(title, 15))
    return both


def _shortened(text: str, limit: int = LONGEST_CAPTION) -> str:
    text = printable(text)
    return text if len(text) <= limit else text[: limit - 1] + "…"


def _free_place(
    box: np.ndarray, size: tuple[float, float], bounds: tuple[int, int], used: np.ndarray
) -> np.ndarray | None:
    """Room for a caption above the box, else just inside it, else below it."""
    width, height = size
    left = max(0, min(box[0], bounds[0] - width))
    for top in (box[1] - height, box[1], box[3]):
        place = np.array([left, top, left + width, top + height])
        collides = ((used[:, :2] < place[2:]) & (used[:, 2:] > place[:2])).all(axis=1).any()
        if top >= 0 and place[3] <= bounds[1] and not collides:
            return place
    return None


def _write(pen: ImageDraw.ImageDraw, place: np.ndarray, text: str, font: ImageFont.FreeTypeFont, on: Color) -> None:
    ink = "black" if np.dot(on, (0.299, 0.587, 0.114)) > 140 else "white"
    pen.rectangle(place.tolist(), fill=on)
    pen.text((place[0] + 2, (place[1] + place[3]) / 2), text, ink, font, anchor="lm")


def _font(text: str, size: int) -> ImageFont.FreeTypeFont:
    return _sized_font(_font_file(frozenset(ord(letter) for letter in text if not letter.isascii())), size)


@lru_cache(maxsize=128)
def _sized_font(file: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)


@cache
def _font_file(letters: frozenset[int]) -> str:
    """The usual font, or the installed one that has most of these letters and of the digits in a score."""
    if not letters:
        return str(DEFAULT_FONT)
    from matplotlib.font_manager import findSystemFonts  # slow to import, and most names never need it

    wanted = letters | set(map(ord, "0123456789."))
    best, fewest = str(DEFAULT_FONT), len(wanted) + 1
    for file in [best, *sorted(findSystemFonts(), key=lambda file: ("Regular" not in file, file))]:
        if (missing := _count_missing(file, wanted)) < fewest:
            best, fewest = file, missing
        if fewest == 0:
            return best
    _warn_of_missing_font()
    return best


def _count_missing(file: str, letters: frozenset[int]) -> int:
    from matplotlib.ft2font import FT2Font

    try:
        _sized_font(file, 12)
        font = FT2Font(file)
    except (OSError, RuntimeError):  # a bitmap font, or a damaged one, has nothing to offer
        return len(letters)
    return sum(font.get_char_index(letter) == 0 for letter in letters)


@cache
def _warn_of_missing_font() -> None:
    log.warning("No installed font has every letter of the class names, so pictures lack some. Noto Sans has most.")
