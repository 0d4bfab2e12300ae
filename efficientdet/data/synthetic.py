"""The built-in `shapes` dataset: circles, squares and triangles on random smooth backgrounds."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from efficientdet.common.files import make_folder

CLASSES = ("circle", "square", "triangle")


def generate_shapes(
    folder: Path, train: int = 480, val: int = 96, size: tuple[int, int] = (192, 160), seed: int = 0
) -> Path:
    """Write the dataset in COCO format, and return `folder`.

    Args:
        folder: Where to write it. The folder appears only when it is complete.
        train: The number of training images.
        val: The number of validation images.
        size: The (width, height) of each image.
        seed: The random seed.
    """
    rng = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory(dir=make_folder(folder.parent)) as temporary:
        staging = Path(temporary) / "dataset"
        for name, count in (("train", train), ("val", val)):
            coco = _draw_split(make_folder(staging / name), count, size, rng)
            (make_folder(staging / "annotations") / f"instances_{name}.json").write_text(json.dumps(coco))
        try:
            staging.replace(folder)
        except OSError:
            if not (folder / "annotations").is_dir():  # If it is, another process generated the dataset first.
                raise
    return folder


def _draw_split(folder: Path, count: int, size: tuple[int, int], rng: np.random.Generator) -> dict[str, Any]:
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id in range(1, count + 1):
        image, objects = _draw_image(size, rng)
        image.save(folder / f"{image_id:04}.png", compress_level=1)
        images.append({"id": image_id, "file_name": f"{image_id:04}.png", "width": size[0], "height": size[1]})
        for label, (x, y, side) in objects:
            record = {"image_id": image_id, "category_id": label + 1, "bbox": [x, y, side, side], "area": side * side}
            annotations.append({"id": len(annotations) + 1, **record, "iscrowd": 0})
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(CLASSES)]
    return {"images": images, "annotations": annotations, "categories": categories}


def _draw_image(
    size: tuple[int, int], rng: np.random.Generator
) -> tuple[Image.Image, list[tuple[int, tuple[int, ...]]]]:
    """Return an image and its objects, each as (label, (x, y, side))."""
    image = Image.fromarray(rng.integers(10, 110, (4, 4, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    objects: list[tuple[int, tuple[int, ...]]] = []
    for _ in range(rng.integers(1, 7)):
        side = int(min(size) * rng.uniform(0.16, 0.42))
        label = int(rng.integers(len(CLASSES)))
        x, y = (int(rng.integers(length - side + 1)) for length in size)
        if any(-side < x - ox < other and -side < y - oy < other for _, (ox, oy, other) in objects):
            continue  # Shapes do not overlap.
        right, bottom = x + side - 1, y + side - 1
        color = tuple(rng.integers(120, 256, 3).tolist())
        if CLASSES[label] == "triangle":
            draw.polygon([(x, bottom), (right, bottom), ((x + right) / 2, y)], color)
        else:
            (draw.ellipse if CLASSES[label] == "circle" else draw.rectangle)((x, y, right, bottom), color)
        objects.append((label, (x, y, side)))
    return image, objects
