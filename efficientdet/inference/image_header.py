"""What the header of an image file says, without decoding its pixels."""

from pathlib import Path
from typing import NamedTuple

from efficientdet.data import image_io


class ImageHeader(NamedTuple):
    """What `read_header` finds."""

    format: str | None  # Pillow's name, such as "JPEG"
    num_pixels: int
    is_upright: bool  # No EXIF orientation rotates or flips it.
    high_bit_depth: bool


def read_header(path: Path) -> ImageHeader:
    """Describe the image at `path`, or raise ImageError."""
    with image_io._open_file(path) as image:
        high_bit_depth = image_io._is_high_bit_depth_gray(image) or bool(image_io._raw_mode_of_16_bit_color(image))
        is_upright = image_io._exif_orientation(image) == 1
        return ImageHeader(image.format, image.width * image.height, is_upright, high_bit_depth)


def decoded_bytes(path: Path) -> int:
    """Return the size of the image at `path` as uint8 RGB, or 0 if it is unknown."""
    try:
        return 3 * read_header(path).num_pixels if path.is_file() else 0  # A pipe can be read only once.
    except (OSError, image_io.ImageError):
        return 0  # Decoding it will report the error.
