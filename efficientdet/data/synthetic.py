"""The built-in dataset: circles, squares and triangles on mottled backgrounds."""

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
    """Write the dataset in COCO's layout. The folder appears only once it is complete."""
    rng = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory(dir=make_folder(folder.parent)) as scratch:
        draft = Path(scratch) / "draft"
        for name, count in (("train", train), ("val", val)):
            coco = _draw_split(make_folder(draft / name), count, size, rng)
            (make_folder(draft / "annotations") / f"instances_{name}.json").write_text(json.dumps(coco))
        try:
            draft.replace(folder)
        except OSError:
            if not (folder / "annotations").is_dir():  # else another process drew it first
                raise
    return folder


def _draw_split(folder: Path, count: int, size: tuple[int, int], rng: np.random.Generator) -> dict[str, Any]:
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for number in range(1, count + 1):
        picture, objects = _draw_picture(size, rng)
        picture.save(folder / f"{number:04}.png", compress_level=1)
        images.append({"id": number, "file_name": f"{number:04}.png", "width": size[0], "height": size[1]})
        for label, (x, y, side) in objects:
            record = {"image_id": number, "category_id": label + 1, "bbox": [x, y, side, side], "area": side * side}
            annotations.append({"id": len(annotations) + 1, **record, "iscrowd": 0})
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(CLASSES)]
    return {"images": images, "annotations": annotations, "categories": categories}


def _draw_picture(
    size: tuple[int, int], rng: np.random.Generator
) -> tuple[Image.Image, list[tuple[int, tuple[int, ...]]]]:
    picture = Image.fromarray(rng.integers(10, 110, (4, 4, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(picture)
    objects: list[tuple[int, tuple[int, ...]]] = []
    for _ in range(rng.integers(1, 7)):
        side, label = int(min(size) * rng.uniform(0.16, 0.42)), int(rng.integers(len(CLASSES)))
        x, y = (int(rng.integers(length - side + 1)) for length in size)
        if any(-side < x - ox < other and -side < y - oy < other for _, (ox, oy, other) in objects):
            continue
        right, bottom, color = x + side - 1, y + side - 1, tuple(rng.integers(120, 256, 3).tolist())
        if CLASSES[label] == "triangle":
            pen.polygon([(x, bottom), (right, bottom), ((x + right) / 2, y)], color)
        else:
            (pen.ellipse if CLASSES[label] == "circle" else pen.rectangle)((x, y, right, bottom), color)
        objects.append((label, (x, y, side)))
    return picture, objects
