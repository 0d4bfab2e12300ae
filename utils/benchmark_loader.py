"""The loader on 12-megapixel JPEGs, at 512 pixels with light augmentation, on one thread.

python utils/benchmark_loader.py
"""

import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from efficientdet import Augmenter, CocoDataset, Resizer
from efficientdet.allocator import keep_freed_memory
from efficientdet.console import table
from efficientdet.data.loader import Loader, in_order
from efficientdet.data.presets import PRESETS
from efficientdet.data.shapes import draw_shapes
from efficientdet.device import CPU

COUNT, SIZE, TURNS = 16, (4000, 3000), 5


def write_photographs(folder: Path) -> None:
    """Drawn shapes, enlarged and given grain, so that the files are of a camera's size."""
    draw_shapes(folder, COUNT, 1, (400, 300))
    grain = np.random.default_rng(0).integers(-6, 7, (*SIZE[::-1], 3), np.int16)
    file = folder / "annotations" / "instances_train.json"
    coco = json.loads(file.read_text())
    for image in coco["images"]:
        drawn = folder / "train" / image["file_name"]
        pixels = np.asarray(Image.open(drawn).resize(SIZE)) + grain
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(drawn.with_suffix(".jpg"), quality=92)
        image |= {"file_name": drawn.with_suffix(".jpg").name, "width": SIZE[0], "height": SIZE[1]}
    for annotation in coco["annotations"]:
        annotation["bbox"] = [10 * value for value in annotation["bbox"]]
    file.write_text(json.dumps(coco))


def decoding_rate(folder: Path) -> float:
    began = time.perf_counter()
    for file in (folder / "train").glob("*.jpg"):
        Image.open(file).load()
    return COUNT / (time.perf_counter() - began)


def loader_rate(folder: Path, cache: str, epochs: int, **changes: float) -> float:
    dataset = CocoDataset(folder, augmenter=Augmenter(512, **PRESETS["light"] | changes), resizer=Resizer(512))
    dataset.pixels.keep(cache, folder.parent)
    requests = [request._replace(epoch=epoch) for epoch in range(epochs) for request in in_order(range(COUNT), 8)]
    with Loader(dataset, CPU, workers=1) as loader:
        batches = loader.batches(requests)
        next(batches)
        began = time.perf_counter()
        return sum(map(len, batches)) / (time.perf_counter() - began)


def main() -> None:
    keep_freed_memory()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        write_photographs(folder := Path(scratch) / "photographs")
        ways = {
            "decoding each in full, and nothing else": lambda: decoding_rate(folder),
            "--cache none": lambda: loader_rate(folder, "none", 2),
            "--cache ram": lambda: loader_rate(folder, "ram", 60),
            "--cache disk": lambda: loader_rate(folder, "disk", 60),
            "--cache ram --mosaic 0": lambda: loader_rate(folder, "ram", 60, mosaic=0),
        }
        turns = [[measure() for measure in ways.values()] for _ in range(TURNS)]
    rows = [
        (name, *(f"{summary(rates):.1f}" for summary in (statistics.median, min, max)))
        for name, *rates in zip(ways, *turns, strict=True)
    ]
    print(table([("images/s", "median", "slowest", "fastest"), *rows]))


if __name__ == "__main__":
    main()
