"""What happens to an image between the file and the network. Boxes follow their pixels through every step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from efficientdet.config import parsers
from efficientdet.config.recipes import NO_AUGMENTATION
from efficientdet.config.settings import IMAGENET_MEAN, IMAGENET_STD

Boxes = TypeVar("Boxes", np.ndarray, Tensor)

MIN_VISIBILITY = 0.2  # of a cropped box's area, for it to stay an object


@dataclass(frozen=True, eq=False)
class Sample:
    image: np.ndarray  # uint8 RGB, height x width x 3
    boxes: np.ndarray  # float32 xyxy, in the pixels of `image`
    labels: np.ndarray  # int64, from 0
    index: int = 0  # in the dataset

    @property
    def size(self) -> tuple[int, int]:
        return self.image.shape[1], self.image.shape[0]


def fitted_size(size: Sequence[int], bounds: Sequence[float]) -> tuple[int, int]:
    """The largest width and height of `size`'s proportions within `bounds`."""
    scale = min(bounds[0] / size[0], bounds[1] / size[1])
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def resize_image(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Pillow's bilinear filter, which a deployed model can reproduce without torch."""
    if image.shape[1::-1] == size:
        return image
    return np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BILINEAR))


def rescale_boxes(boxes: np.ndarray, old: Sequence[int], new: Sequence[int]) -> np.ndarray:
    across, down = new[0] / old[0], new[1] / old[1]
    return (boxes.reshape(-1, 4) * (across, down, across, down)).astype(np.float32)


def _blank_canvas(size: tuple[int, int], mean: Sequence[float]) -> np.ndarray:
    row = np.tile(np.array([round(255 * channel) for channel in mean], np.uint8), (1, size[0], 1))
    return row.repeat(size[1], 0)


class Resizer:
    """Fits an image to the top left of a canvas of the mean color, keeping its proportions."""

    def __init__(self, size: int | tuple[int, int], mean: Sequence[float] = IMAGENET_MEAN) -> None:
        self.size, self.mean = parsers.image_size(size), tuple(mean)

    def __call__(self, sample: Sample) -> Sample:
        if sample.size == self.size:
            return sample
        boxes = rescale_boxes(sample.boxes, sample.size, fitted_size(sample.size, self.size))
        return replace(sample, image=self.on_canvas(sample.image), boxes=boxes)

    def on_canvas(self, image: np.ndarray) -> np.ndarray:
        width, height = fitted_size(image.shape[1::-1], self.size)
        canvas = _blank_canvas(self.size, self.mean)
        canvas[:height, :width] = resize_image(image, (width, height))
        return canvas

    def to_original(self, boxes: Boxes, original_size: Sequence[int]) -> Boxes:
        """Boxes on the canvas, in the pixels of the (width, height) image that it was made from, and clipped to it."""
        size = [int(side) for side in original_size]
        restored = rescale_boxes(np.asarray(boxes), fitted_size(size, self.size), size)
        restored = restored.clip(0, np.array(size * 2, np.float32))
        return torch.from_numpy(restored) if isinstance(boxes, Tensor) else restored


class Augmenter:
    """Paints a randomly flipped, zoomed, cropped and recolored view of an image on a canvas of `size`.

    A zoom of 1 is the size that `Resizer` gives. A mosaic cuts the canvas in four, with an image in each part.
    """

    def __init__(
        self, size: int | tuple[int, int], mean: Sequence[float] = IMAGENET_MEAN, *,
        flip: float = 0.5, vertical_flip: float = 0.0, scale_jitter: tuple[float, float] = (0.7, 1.4),
        color_jitter: float = 0.0, mosaic: float = 0.0,
    ) -> None:  # fmt: skip
        self.size, self.mean = parsers.image_size(size), tuple(mean)
        self.flip, self.vertical_flip, self.scale_jitter = flip, vertical_flip, scale_jitter
        self.color_jitter, self.mosaic = color_jitter, mosaic

    def __call__(self, sample: Sample, rng: np.random.Generator, another: Callable[[], Sample] | None = None) -> Sample:
        """`another` draws a random sample. Without it there is no mosaic."""
        width, height = self.size
        parts = [(sample, (0, 0, width, height))]
        if rng.random() < self.mosaic and another is not None:
            x, y = (int(side * rng.uniform(0.3, 0.7)) for side in self.size)
            regions = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
            parts = list(zip([sample, another(), another(), another()], regions, strict=True))
        canvas = _blank_canvas(self.size, self.mean)
        boxes, labels = zip(*(self._paint(canvas, part, region, rng) for part, region in parts), strict=True)
        return replace(sample, image=canvas, boxes=np.concatenate(boxes), labels=np.concatenate(labels))

    def _paint(
        self, canvas: np.ndarray, sample: Sample, region: tuple[int, int, int, int], rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        left, top, right, bottom = region
        room, zoom = (right - left, bottom - top), rng.uniform(*self.scale_jitter)
        zoomed = fitted_size(sample.size, [side * zoom for side in self.size])
        width, height = min(zoomed[0], room[0]), min(zoomed[1], room[1])
        # Cropping whole source pixels first spares resizing what would be cut away.
        columns = _random_span(sample.size[0], width * sample.size[0] / zoomed[0], room != self.size, rng)
        rows = _random_span(sample.size[1], height * sample.size[1] / zoomed[1], room != self.size, rng)
        x, y = left + int(rng.integers(room[0] - width + 1)), top + int(rng.integers(room[1] - height + 1))
        flips = rng.random() < self.flip, rng.random() < self.vertical_flip

        pixels = _resampled(sample.image[rows, columns], (width, height), flips)
        if self.color_jitter:
            pixels = _recolored(pixels, *rng.uniform(1 - self.color_jitter, 1 + self.color_jitter, 3))
        canvas[y : y + height, x : x + width] = pixels

        scale = width / (columns.stop - columns.start), height / (rows.stop - rows.start)
        corners = (sample.boxes.reshape(-1, 2, 2) - (columns.start, rows.start)) * scale
        for axis, side in enumerate((width, height)):
            if flips[axis]:
                corners[..., axis] = side - corners[:, ::-1, axis]
        visible = np.minimum(np.maximum(corners, 0), (width, height))
        kept = _areas(visible) > MIN_VISIBILITY * _areas(corners)
        return (visible[kept] + (x, y)).reshape(-1, 4).astype(np.float32), sample.labels[kept]


def build_augmenter(params: dict[str, Any], size: tuple[int, int], mean: Sequence[float]) -> Augmenter | None:
    """Return `Augmenter(size, mean, **params)`, or None if `params` turn every augmentation off."""
    return None if params == NO_AUGMENTATION else Augmenter(size, mean, **params)


def _random_span(side: int, length: float, in_mosaic: bool, rng: np.random.Generator) -> slice:
    """A mosaic's small window would seldom show the borders, so it may fall outside and be pushed back in."""
    length = max(round(length), 1)
    slack, last = length if in_mosaic else 0, side - length
    start = min(max(int(rng.integers(-slack, last + slack + 1)), 0), last)
    return slice(start, start + length)


def _areas(corners: np.ndarray) -> np.ndarray:
    sides = corners[:, 1] - corners[:, 0]
    return sides[:, 0] * sides[:, 1]


def _resampled(image: np.ndarray, size: tuple[int, int], flips: tuple[bool, bool]) -> np.ndarray:
    """torch's uint8 filter is Pillow's, vectorized."""
    pixels = torch.from_numpy(np.array(image))[None].permute(0, 3, 1, 2)
    pixels = F.interpolate(pixels, size[::-1], mode="bilinear", antialias=True)
    result = (pixels.flip(3) if flips[0] else pixels)[0].permute(1, 2, 0).numpy()
    return result[::-1] if flips[1] else result


def _recolored(image: np.ndarray, brightness: float, contrast: float, saturation: float) -> np.ndarray:
    """All three changes as one color matrix."""
    luma = np.array([0.299, 0.587, 0.114])
    mixing = contrast * (saturation * np.eye(3) + (1 - saturation) * luma)
    lift = (1 - contrast) * float(image[::8, ::8].mean((0, 1)) @ luma)
    matrix = brightness * np.column_stack([mixing, np.full(3, lift)])
    return np.asarray(Image.fromarray(np.ascontiguousarray(image)).convert("RGB", tuple(matrix.flat)))


class Normalizer(nn.Module):
    """Turns uint8 N x H x W x 3 into the network's input, on its device. `mean` and `std` are RGB from 0 to 1."""

    scale: Tensor
    shift: Tensor

    def __init__(self, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD) -> None:
        super().__init__()
        self.register_buffer("scale", 1 / (255 * torch.tensor(std)), persistent=False)
        self.register_buffer("shift", -torch.tensor(mean) / torch.tensor(std), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        _, height, width, _ = images.shape
        # Whole rows vectorize, where a last axis of three does not.
        scale, shift = (factor.to(images.device).repeat(width) for factor in (self.scale, self.shift))
        rows = torch.addcmul(shift, images.flatten(2).to(scale.dtype), scale)
        return rows.view(-1, height, width, 3).permute(0, 3, 1, 2)
