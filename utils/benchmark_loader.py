"""Measure the data loader on 12-megapixel JPEGs, at input size 512 with light augmentation, on one thread.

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
from efficientdet.common.system import tune_memory
from efficientdet.config.recipes import AUGMENTATION_PRESETS
from efficientdet.data.dataloader import BatchLoader, sequential_requests
from efficientdet.data.synthetic import generate_shapes

NUM_IMAGES = 16
IMAGE_SIZE = (4000, 3000)
REPEATS = 5


def write_photographs(folder: Path) -> None:
    """Write the shapes dataset, enlarged and with noise, so that the files are as large as a camera's."""
    generate_shapes(folder, NUM_IMAGES, 1, (400, 300))
    noise = np.random.default_rng(0).integers(-6, 7, (*IMAGE_SIZE[::-1], 3), np.int16)
    file = folder / "annotations" / "instances_train.json"
    coco = json.loads(file.read_text())
    for image in coco["images"]:
        path = folder / "train" / image["file_name"]
        pixels = np.asarray(Image.open(path).resize(IMAGE_SIZE)) + noise
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path.with_suffix(".jpg"), quality=92)
        image |= {"file_name": path.with_suffix(".jpg").name, "width": IMAGE_SIZE[0], "height": IMAGE_SIZE[1]}
    for annotation in coco["annotations"]:
        annotation["bbox"] = [10 * value for value in annotation["bbox"]]
    file.write_text(json.dumps(coco))


def decoding_throughput(folder: Path) -> float:
    start = time.perf_counter()
    for file in (folder / "train").glob("*.jpg"):
        Image.open(file).load()
    return NUM_IMAGES / (time.perf_counter() - start)


def loader_throughput(folder: Path, cache: str, epochs: int, **overrides: float) -> float:
    dataset = CocoDataset(
        folder, augmenter=Augmenter(512, **AUGMENTATION_PRESETS["light"] | overrides), resizer=Resizer(512)
    )
    dataset.image_cache.fill(cache, folder.parent)
    requests = [
        request._replace(epoch=epoch)
        for epoch in range(epochs)
        for request in sequential_requests(range(NUM_IMAGES), 8)
    ]
    with BatchLoader(dataset, CPU, workers=1) as loader:
        batches = loader.batches(requests)
        next(batches)
        start = time.perf_counter()
        return sum(map(len, batches)) / (time.perf_counter() - start)


def main() -> None:
    tune_memory()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary:
        write_photographs(folder := Path(temporary) / "photographs")
        cases = {
            "full-size decoding only": lambda: decoding_throughput(folder),
            "--cache none": lambda: loader_throughput(folder, "none", 2),
            "--cache ram": lambda: loader_throughput(folder, "ram", 60),
            "--cache disk": lambda: loader_throughput(folder, "disk", 60),
            "--cache ram --mosaic 0": lambda: loader_throughput(folder, "ram", 60, mosaic=0),
        }
        repeats = [[measure() for measure in cases.values()] for _ in range(REPEATS)]
    rows = [
        (name, *(f"{summary(throughputs):.1f}" for summary in (statistics.median, min, max)))
        for name, *throughputs in zip(cases, *repeats, strict=True)
    ]
    print(format_table([("images/s", "median", "slowest", "fastest"), *rows]))


if __name__ == "__main__":
    main()
