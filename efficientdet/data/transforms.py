"""The transforms between a decoded image and the network's input: augmentation, letterboxing and normalization."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from efficientdet.common.ground_truth import GroundTruth
from efficientdet.config import parsers
from efficientdet.config.recipes import AUGMENTATION_RAMP, NO_AUGMENTATION
from efficientdet.config.sizes import IMAGENET_MEAN, IMAGENET_STD
from efficientdet.data.rotation import rotate_boxes, rotated_crop
from efficientdet.runtime.box_index import box_areas
from efficientdet.runtime.letterbox import fitted_size, letterbox, rescale_boxes, solid_image, to_original
from efficientdet.runtime.spec import padding_color

Boxes = TypeVar("Boxes", np.ndarray, Tensor)

MIN_VISIBILITY = 0.2  # A cropped box is dropped unless more than this fraction of its area is visible.
_ROTATION_PROBABILITY = 0.5
_MIXUP_BETA = 32.0  # Both images of a mixup get about half of the weight, so both keep their boxes.
_ROW_FIELDS = ("boxes", "labels", "ignore_boxes", "ignore_labels")  # Those of a mosaic's images are concatenated.


@dataclass(frozen=True, eq=False, kw_only=True)
class Sample(GroundTruth[np.ndarray]):
    """One image and its ground truth."""

    image: np.ndarray  # (H, W, 3) uint8 RGB
    index: int = 0  # of the image in the dataset
    ignore_boxes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4), np.float32))
    ignore_labels: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    @property
    def size(self) -> tuple[int, int]:
        """The image's (width, height)."""
        return self.image.shape[1], self.image.shape[0]

    def rescale(self, old_size: Sequence[int], new_size: Sequence[int]) -> "Sample":
        """Map the ground truth from an image of `old_size` to one of `new_size` (width, height)."""
        return self.map_boxes(lambda boxes: rescale_boxes(boxes, old_size, new_size))

    def clip(self, size: Sequence[int]) -> "Sample":
        """Clip the ground truth to an image of `size` (width, height)."""
        return self.map_boxes(lambda boxes: boxes.clip(0, np.tile(size, 2).astype(boxes.dtype)))

    def select_visible(self, size: Sequence[int]) -> "Sample":
        """Keep the objects that an image of `size` shows enough of, and the regions that it touches, unclipped."""
        clipped = self.clip(size)
        touched = box_areas(clipped.ignore_boxes) > 0
        visible = self.select(box_areas(clipped.boxes) > MIN_VISIBILITY * box_areas(self.boxes))
        return replace(visible, ignore_boxes=self.ignore_boxes[touched], ignore_labels=self.ignore_labels[touched])


class Resizer:
    """Letterboxes an image: resizes it with its aspect ratio kept, and pads it on the right and at the bottom.

    Args:
        size: The input size of the network, as one side or as (width, height).
        mean: The padding color, as RGB from 0 to 1.
    """

    def __init__(self, size: int | tuple[int, int], mean: Sequence[float] = IMAGENET_MEAN) -> None:
        self.size = parsers.image_size(size)
        self.mean = tuple(mean)

    def __call__(self, sample: Sample) -> Sample:
        """Letterbox the image of `sample`, and scale its boxes to match."""
        if sample.size == self.size:
            return sample
        resized = sample.rescale(sample.size, fitted_size(sample.size, self.size))
        return replace(resized, image=self.letterbox(sample.image))

    def letterbox(self, image: np.ndarray) -> np.ndarray:
        """Return the (H, W, 3) uint8 `image`, resized and padded to the input size."""
        return letterbox(image, self.size, padding_color(self.mean))

    def to_original(self, boxes: Boxes, original_size: Sequence[int]) -> Boxes:
        """Map (M, 4) xyxy `boxes` from input pixels to an image of `original_size` (width, height), and clip them."""
        restored = to_original(np.asarray(boxes), self.size, [int(side) for side in original_size])
        return torch.from_numpy(restored) if isinstance(boxes, Tensor) else restored


class Augmenter:
    """Applies random flips, scale jitter with cropping, color jitter, mosaic, rotation and mixup.

    The result has the input size.

    Args:
        size: The input size of the network, as one side or as (width, height).
        mean: The padding color, as RGB from 0 to 1.
        flip: The probability of a horizontal flip.
        vertical_flip: The probability of a vertical flip.
        scale_jitter: The range of the random scale. A scale of 1 is the size that `Resizer` gives.
        color_jitter: Brightness, contrast and saturation are each multiplied by a factor within 1 +- this.
        mosaic: The probability of a mosaic, which has four regions with a different image in each.
        object_crop: The probability that a region of a mosaic is cropped around an object, and not anywhere.
        rotation: Half of the images are rotated by up to this many degrees.
        mixup: The probability of blending the result with another one.
    """

    final_params: Mapping[str, Any] = {}  # the values that `for_epoch` moves to, over the epochs of the ramp

    def __init__(
        self,
        size: int | tuple[int, int],
        mean: Sequence[float] = IMAGENET_MEAN,
        *,
        flip: float = 0.5,
        vertical_flip: float = 0.0,
        scale_jitter: tuple[float, float] = (0.7, 1.4),
        color_jitter: float = 0.0,
        mosaic: float = 0.0,
        object_crop: float = 0.0,
        rotation: float = 0.0,
        mixup: float = 0.0,
    ) -> None:
        self.size = parsers.image_size(size)
        self.mean = tuple(mean)
        self.flip = flip
        self.vertical_flip = vertical_flip
        self.scale_jitter = scale_jitter
        self.color_jitter = color_jitter
        self.mosaic = mosaic
        self.object_crop = object_crop
        self.rotation = rotation
        self.mixup = mixup

    @property
    def max_scale(self) -> float:
        """The largest scale of any epoch."""
        return max(self.scale_jitter[1], self.final_params.get("scale_jitter", self.scale_jitter)[1])

    def for_epoch(self, epoch: int) -> "Augmenter":
        """Return the augmenter of `epoch`."""
        augmenter = copy.copy(self)
        strength = np.interp(epoch + 1, AUGMENTATION_RAMP, (0, 1))
        for key, final in self.final_params.items():
            first = np.array(getattr(self, key))
            setattr(augmenter, key, (first + strength * (final - first)).tolist())
        return augmenter

    def __call__(self, sample: Sample, rng: np.random.Generator, another: Callable[[], Sample] | None = None) -> Sample:
        """Augment `sample`, using `rng`.

        `another` returns a random sample with the same `class_mask`. Without it there is no mosaic, rotation or mixup.
        """
        result = self._compose(sample, rng, another)
        if another is None or not self.mixup or rng.random() >= self.mixup:
            return result
        other = self._compose(another(), rng, another)
        weight = rng.beta(_MIXUP_BETA, _MIXUP_BETA)
        blend = Image.blend(Image.fromarray(result.image), Image.fromarray(other.image), weight)
        return _join(sample, np.array(blend), [result, other])

    def _compose(self, sample: Sample, rng: np.random.Generator, another: Callable[[], Sample] | None) -> Sample:
        width, height = self.size
        parts = [(sample, (0, 0, width, height))]
        if rng.random() < self.mosaic and another is not None:
            x, y = (int(side * rng.uniform(0.3, 0.7)) for side in self.size)
            regions = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
            parts = list(zip([sample, another(), another(), another()], regions, strict=True))
        output = solid_image(self.size, padding_color(self.mean))
        angles = [self._random_angle(rng) if another is not None else 0.0 for _ in parts]
        pasted = [self._paste(output, *part, degrees, rng) for part, degrees in zip(parts, angles, strict=True)]
        return _join(sample, output, pasted)

    def _random_angle(self, rng: np.random.Generator) -> float:
        is_rotated = self.rotation and rng.random() < _ROTATION_PROBABILITY
        return rng.uniform(-self.rotation, self.rotation) if is_rotated else 0.0

    def _paste(
        self,
        output: np.ndarray,
        sample: Sample,
        region: tuple[int, int, int, int],
        degrees: float,
        rng: np.random.Generator,
    ) -> Sample:
        """Paste a random view of `sample`, turned by `degrees`, into the xyxy `region` of `output`.

        Return its ground truth in there.
        """
        if degrees:
            sample = sample.map_boxes(partial(rotate_boxes, degrees=degrees, size=sample.size))
        left, top, right, bottom = region
        region_size = (right - left, bottom - top)
        scale = rng.uniform(*self.scale_jitter)
        scaled_size = fitted_size(sample.size, [side * scale for side in self.size])
        width, height = min(scaled_size[0], region_size[0]), min(scaled_size[1], region_size[1])
        # Cropping comes first, at whole source pixels, so that no time is spent on resizing what is cut away.
        columns = _random_crop(sample.size[0], width * sample.size[0] / scaled_size[0], region_size != self.size, rng)
        rows = _random_crop(sample.size[1], height * sample.size[1] / scaled_size[1], region_size != self.size, rng)
        if len(sample.boxes) and self._crops_around_object(sample, region_size != self.size, rng):
            box = rng.choice(sample.boxes[sample.labels == rng.choice(np.unique(sample.labels))])
            columns = _shift_onto(columns, box[0], box[2], sample.size[0], rng)
            rows = _shift_onto(rows, box[1], box[3], sample.size[1], rng)
        x, y = (
            left + int(rng.integers(region_size[0] - width + 1)),
            top + int(rng.integers(region_size[1] - height + 1)),
        )
        flips = rng.random() < self.flip, rng.random() < self.vertical_flip

        crop = sample.image[rows, columns]
        if degrees:
            crop = rotated_crop(sample.image, degrees, rows, columns, padding_color(self.mean))
        image = _resize_and_flip(crop, (width, height), flips)
        if self.color_jitter:
            image = _adjust_colors(image, *rng.uniform(1 - self.color_jitter, 1 + self.color_jitter, 3))
        output[y : y + height, x : x + width] = image

        box_scale = width / (columns.stop - columns.start), height / (rows.stop - rows.start)
        view = sample.map_boxes(lambda boxes: (boxes - (columns.start, rows.start) * 2) * (box_scale * 2))
        view = view.map_boxes(lambda boxes: _flip_boxes(boxes, (width, height), flips))
        view = view.select_visible((width, height)).clip((width, height))
        return view.map_boxes(lambda boxes: (boxes + (x, y) * 2).astype(np.float32))

    def _crops_around_object(self, sample: Sample, in_mosaic: bool, rng: np.random.Generator) -> bool:
        if sample.class_mask is not None:  # With partial labels, most crops would have no box.
            return True
        return in_mosaic and self.object_crop > 0 and rng.random() < self.object_crop


class Normalizer(nn.Module):
    """Converts uint8 images to the network's input, on their device. `mean` and `std` are RGB from 0 to 1."""

    scale: Tensor
    shift: Tensor

    def __init__(self, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD) -> None:
        super().__init__()
        self.register_buffer("scale", 1 / (255 * torch.tensor(std)), persistent=False)
        self.register_buffer("shift", -torch.tensor(mean) / torch.tensor(std), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """Normalize (N, H, W, 3) uint8 RGB `images` to (N, 3, H, W) float32, in the channels-last memory format."""
        _, height, width, _ = images.shape
        # An operation on whole rows is vectorized, while one on a last axis of 3 is not.
        scale, shift = (factor.to(images.device).repeat(width) for factor in (self.scale, self.shift))
        rows = torch.addcmul(shift, images.flatten(2).to(scale.dtype), scale)
        return rows.view(-1, height, width, 3).permute(0, 3, 1, 2)


def build_augmenter(
    params: dict[str, Any], size: tuple[int, int], mean: Sequence[float], final_params: dict[str, Any] | None = None
) -> Augmenter | None:
    """Return `Augmenter(size, mean, **params)` with `final_params`, or None if those turn every augmentation off."""
    if params | {"object_crop": 0.0} == NO_AUGMENTATION and not final_params:  # That crop needs a mosaic.
        return None
    augmenter = Augmenter(size, mean, **params)
    augmenter.final_params = final_params or {}
    return augmenter


def _join(sample: Sample, image: np.ndarray, parts: Sequence[Sample]) -> Sample:
    """Return `sample` with `image`, and with the ground truth of all `parts`."""
    joined: dict[str, Any] = {name: np.concatenate([vars(part)[name] for part in parts]) for name in _ROW_FIELDS}
    return replace(sample, image=image, **joined)


def _random_crop(side: int, length: float, in_mosaic: bool, rng: np.random.Generator) -> slice:
    """Choose `length` of the `side` pixels along one axis.

    A mosaic's small crop would rarely show the image's borders, so it may start outside and is then moved inside.
    """
    length = max(round(length), 1)
    margin = length if in_mosaic else 0
    start = min(max(int(rng.integers(-margin, side - length + margin + 1)), 0), side - length)
    return slice(start, start + length)


def _shift_onto(crop: slice, start: float, end: float, side: int, rng: np.random.Generator) -> slice:
    """Move `crop` within `side` pixels, so that it shows as much as it can of the span from `start` to `end`."""
    length = crop.stop - crop.start
    low, high = sorted((start, end - length))
    first = min(max(round(rng.uniform(low, high)), 0), side - length)
    return slice(first, first + length)


def _flip_boxes(boxes: np.ndarray, size: tuple[int, int], flips: tuple[bool, bool]) -> np.ndarray:
    return np.where(flips * 2, size * 2 - boxes[:, [2, 3, 0, 1]], boxes)


def _resize_and_flip(image: np.ndarray, size: tuple[int, int], flips: tuple[bool, bool]) -> np.ndarray:
    """torch's antialiased uint8 filter is a vectorized version of Pillow's."""
    tensor = torch.from_numpy(np.array(image))[None].permute(0, 3, 1, 2)
    tensor = F.interpolate(tensor, size[::-1], mode="bilinear", antialias=True)
    result = (tensor.flip(3) if flips[0] else tensor)[0].permute(1, 2, 0).numpy()
    return result[::-1] if flips[1] else result


def _adjust_colors(image: np.ndarray, brightness: float, contrast: float, saturation: float) -> np.ndarray:
    """Apply all three factors as one color matrix."""
    luma = np.array([0.299, 0.587, 0.114])
    mixing = contrast * (saturation * np.eye(3) + (1 - saturation) * luma)
    offset = (1 - contrast) * float(image[::8, ::8].mean((0, 1)) @ luma)
    matrix = brightness * np.column_stack([mixing, np.full(3, offset)])
    return np.asarray(Image.fromarray(np.ascontiguousarray(image)).convert("RGB", tuple(matrix.flat)))
