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
from efficientdet.common.console import format_table
from efficientdet.common.device import CPU
from efficientdet.common.system import tune_malloc
from efficientdet.config.recipes import AUGMENTATION_PRESETS
from efficientdet.data.dataloader import BatchLoader, sequential_requests
from efficientdet.data.synthetic import generate_shapes

COUNT, SIZE, TURNS = 16, (4000, 3000), 5


def write_photographs(folder: Path) -> None:
    """Drawn shapes, enlarged and given grain, so that the files are of a camera's size."""
    generate_shapes(folder, COUNT, 1, (400, 300))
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
    dataset = CocoDataset(
        folder, augmenter=Augmenter(512, **AUGMENTATION_PRESETS["light"] | changes), resizer=Resizer(512)
    )
    dataset.image_cache.fill(cache, folder.parent)
    requests = [
        request._replace(epoch=epoch) for epoch in range(epochs) for request in sequential_requests(range(COUNT), 8)
    ]
    with BatchLoader(dataset, CPU, workers=1) as loader:
        batches = loader.batches(requests)
        next(batches)
        began = time.perf_counter()
        return sum(map(len, batches)) / (time.perf_counter() - began)


def main() -> None:
    tune_malloc()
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
    print(format_table([("images/s", "median", "slowest", "fastest"), *rows]))


if __name__ == "__main__":
    main()
