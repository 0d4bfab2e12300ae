"""The one decoder of training, scoring and prediction: any picture becomes upright uint8 RGB."""

import os
import struct
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from efficientdet.errors import InputError

MAX_PIXELS = 250_000_000
_SUFFIXES = {
    "JPEG": ".jpg .jpeg .jpe .jfif .mpo",
    "PNG": ".png",
    "TIFF": ".tif .tiff",
    "WEBP": ".webp",
    "BMP": ".bmp",
    "GIF": ".gif",
    "PPM": ".ppm .pgm .pbm .pnm",
    "JPEG2000": ".jp2",
    "AVIF": ".avif",
}
IMAGE_SUFFIXES = frozenset(" ".join(_SUFFIXES.values()).split())

Image.init()
_FORMATS = [name for name in _SUFFIXES if name in Image.OPEN]  # named, because Pillow would hand EPS to Ghostscript
if Image.MAX_IMAGE_PIXELS is not None and Image.MAX_IMAGE_PIXELS < MAX_PIXELS:
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own limit is below a phone's camera
    warnings.filterwarnings("error", category=Image.DecompressionBombWarning)

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_DECODING_ERRORS = (OSError, SyntaxError, ValueError, TypeError, EOFError, IndexError, OverflowError, struct.error)
_TOO_LARGE = f"has more than the limit of {MAX_PIXELS:,} pixels. Cut it into tiles or scale it down"


class ImageError(InputError):
    def __init__(self, path: str | Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}."


class ImageInfo(NamedTuple):
    width: int  # of the stored pixels, before any EXIF rotation
    height: int
    turned: bool  # EXIF swaps the width and the height
    deep: bool  # more than 8 bits a channel


def read_image(
    path: str | Path,
    white_level: int | None = None,
    *,
    apply_exif: bool = True,
    at_least: tuple[int, int] | None = None,
) -> np.ndarray:
    """Height x width x 3. With `at_least` (width, height), a JPEG may come smaller, but not below that size.

    `white_level` is the value of a deep image that becomes 255. None takes it from the image, by `white_level_of`.
    """
    with _opened(path) as image:
        orientation = _orientation(image)
        if at_least is not None:
            width, height = (max(1, side) for side in at_least)
            image.draft(None, (height, width) if apply_exif and orientation > 4 else (width, height))
        return _pixels(image, white_level, orientation, apply_exif)


def to_rgb(image: Image.Image, white_level: int | None = None) -> np.ndarray:
    """As `read_image`, for a picture that is already open."""
    with _explained(getattr(image, "filename", "") or "The image"):
        return _pixels(image, white_level, _orientation(image), apply_exif=True)


def white_level_of(peak: float) -> int:
    """The largest value of the fewest bits that hold `peak`: 4095 for 12-bit data, and 1 for floats from 0 to 1."""
    return 1 if peak <= 1 else max(255, 2 ** int(peak).bit_length() - 1)


def read_white_level(path: str | Path) -> int:
    with _opened(path) as image:
        values = _deep_values(image)
        return 255 if values is None else white_level_of(values.max())


def inspect_image(path: str | Path) -> ImageInfo:
    """Goes through the whole file, and raises ImageError if it is broken."""
    with _opened(path) as image:
        size = image.size
        if image.format == "TIFF":  # Pillow gives a TIFF's upright size
            tags = image.getexif()
            size = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
        facts = ImageInfo(*size, _orientation(image) > 4, _is_deep_gray(image) or _deep_color_mode(image) is not None)
        if _is_whole_png(image):
            image.verify()  # its checksums show damage far sooner than decoding does
        else:
            image.draft(None, (1, 1))
            image.load()
        return facts


@contextmanager
def _explained(path: str | Path) -> Iterator[None]:
    try:
        yield
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ImageError(path, _TOO_LARGE) from error
    except UnidentifiedImageError as error:
        raise ImageError(path, "is not an image, or is in a format that cannot be read. Save it as JPEG") from error
    except _DECODING_ERRORS as error:
        cause = getattr(error, "strerror", None) or error
        raise ImageError(path, f"cannot be read ({cause}). Restore the file or remove it") from error


@contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    with _explained(path), Image.open(path, formats=_FORMATS) as image:
        if image.width * image.height > MAX_PIXELS:
            raise ImageError(path, _TOO_LARGE)
        yield image


def _is_whole_png(image: Any) -> bool:
    if image.format != "PNG":
        return False
    image.fp.seek(-16, os.SEEK_END)
    return b"IEND" in image.fp.read()


def _orientation(image: Image.Image) -> int:
    try:  # PNG's own getexif would decode the whole file
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except _DECODING_ERRORS:
        return 1  # viewers, and so labelers, show a picture with damaged EXIF as it is stored
    return int(value) if value is not None and value in _UPRIGHT else 1


def _pixels(image: Image.Image, white_level: int | None, orientation: int, apply_exif: bool) -> np.ndarray:
    if image.format == "TIFF":  # Pillow turns a TIFF upright as it loads it
        orientation = 1 if apply_exif else {6: 8, 8: 6}.get(orientation, orientation)
    elif not apply_exif:
        orientation = 1
    if (values := _deep_values(image)) is not None:
        values *= 255 / (white_level or white_level_of(values.max()))
        image = Image.fromarray(values.clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if image.getchannel("A").getbbox() is not None:  # an alpha of all zeros is an unused channel
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    return np.array(image if orientation == 1 else image.transpose(_UPRIGHT[orientation]))


def _is_deep_gray(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _deep_color_mode(image: Image.Image) -> str | None:
    """How a file that is not yet decoded stores 16-bit color, of which Pillow would keep only the high bytes."""
    for *_, arguments in getattr(image, "tile", None) or ():
        mode = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
        if isinstance(mode, str) and mode.startswith(("RGB", "LA")) and mode.endswith((";16B", ";16L", ";16N")):
            return mode
    return None


def _deep_values(image: Any) -> np.ndarray | None:
    """float32 values, or None for an 8-bit image."""
    if _is_deep_gray(image):
        return np.nan_to_num(np.array(image, np.float32), copy=False, posinf=0, neginf=0)
    mode = _deep_color_mode(image)
    if mode is None:
        return None
    # Decoded as if its byte order were the other one, the file gives up its low bytes. Gray with alpha has no other
    # order, but its four bytes can be read as RGBA.
    big_endian = mode.endswith("B") or (mode.endswith("N") and sys.byteorder == "big")
    swapped = "RGBA" if mode.startswith("LA") else mode[:-1] + ("L" if big_endian else "B")
    again: Any = Image.open(image.fp, formats=_FORMATS)
    again.tile = [
        tile._replace(args=swapped if isinstance(tile.args, str) else (swapped, *tile.args[1:])) for tile in again.tile
    ]
    low = np.asarray(again)[..., slice(1, 2) if mode.startswith("LA") else slice(3)]
    return np.asarray(image)[..., :3].astype(np.float32) * 256 + low
