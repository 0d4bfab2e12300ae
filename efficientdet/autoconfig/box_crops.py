"""Sampling small crops of each class's boxes, in a time that does not grow with the dataset."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from efficientdet.data.images.levels import Levels
from efficientdet.data.index.dataset_index import Split

CROP_SIDE = 32
MIN_CROPS = 8  # A class with fewer boxes is left out.
_MAX_CROPS = 40  # of a class
_MAX_CLASSES = 300  # The most frequent ones are sampled.
_MAX_IMAGES = 3000
_MAX_PIXELS = 400e6  # that are decoded, which takes a few seconds
_DRAFT_COST = 1 / 8  # of its pixels, for a JPEG that is decoded at the smallest scale
_MIN_BOX_SIDE = 6  # in original pixels


class BoxCrops(NamedTuple):
    """N boxes, each resized to a square."""

    pixels: np.ndarray  # (N, CROP_SIDE, CROP_SIDE, 3) uint8
    labels: np.ndarray  # (N,)
    images: np.ndarray  # (N,) the index of each crop's image in the split


def sample_crops(split: Split, levels: Levels | None) -> BoxCrops:
    """Return crops of `split` at these `levels`, if it has several classes. Each class comes from many images."""
    crops = []
    rows: list[int] = []
    pixels = 0.0
    for image_index, box_idx in _choose_boxes(split):
        size = split.sizes[image_index]
        boxes = split.boxes[box_idx]
        width, height = np.ceil(size * min(CROP_SIDE / (boxes[:, 2:] - boxes[:, :2]).min(), 1)).astype(int).tolist()
        image = split.read(image_index, levels, (width, height))
        for left, top, right, bottom in (boxes * np.tile(image.shape[1::-1] / size, 2)).round().astype(int):
            crop = Image.fromarray(image[top:bottom, left:right])
            crops.append(np.asarray(crop.resize((CROP_SIDE, CROP_SIDE), Image.Resampling.BILINEAR)))
        rows += box_idx
        pixels += max(image.size / 3, _DRAFT_COST * size.prod(dtype=float))
        if pixels > _MAX_PIXELS:
            break
    stacked = np.array(crops, np.uint8).reshape(-1, CROP_SIDE, CROP_SIDE, 3)
    return BoxCrops(stacked, split.labels[rows], split.box_image_indices()[rows])


def _choose_boxes(split: Split) -> Iterator[tuple[int, list[int]]]:
    """Yield images with some of their boxes. Each is a random image of the class that has the fewest crops so far."""
    usable = ~split.crowd & ((split.boxes[:, 2:] - split.boxes[:, :2]).min(1) >= _MIN_BOX_SIDE)
    counts = np.bincount(split.labels[usable], minlength=len(split.category_ids))
    classes = [label for label in np.argsort(-counts, kind="stable")[:_MAX_CLASSES] if counts[label] >= MIN_CROPS]
    if len(classes) < 2:
        return
    rng = np.random.default_rng(0)
    box_images = split.box_image_indices()
    unread = {label: rng.permutation(np.unique(box_images[usable & (split.labels == label)])) for label in classes}
    # A class gives one box per image, unless it has few images or there is time for only a few.
    affordable = _MAX_PIXELS / split.sizes.prod(1, dtype=float).mean()
    per_image = {label: np.ceil(_MAX_CROPS / min(len(images), affordable)) for label, images in unread.items()}
    taken = dict.fromkeys(classes, 0)
    for _ in range(_MAX_IMAGES):
        wanted = [label for label in classes if taken[label] < _MAX_CROPS and len(unread[label])]
        if not wanted:
            return
        image_index = int(unread[min(wanted, key=taken.__getitem__)][0])
        rows = rng.permutation(np.arange(*split.offsets[image_index : image_index + 2]))
        rows = rows[usable[rows]]
        chosen: list[int] = []
        for label in np.intersect1d(split.labels[rows], wanted):
            own = rows[split.labels[rows] == label][: int(min(per_image[label], _MAX_CROPS - taken[label]))]
            chosen += own.tolist()
            taken[label] += len(own)
            unread[label] = unread[label][unread[label] != image_index]
        yield image_index, chosen
