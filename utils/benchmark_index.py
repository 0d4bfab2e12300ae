"""Time the index against pycocotools on a synthetic dataset of COCO's size, and on a tenth of it.

    python utils/benchmark_index.py FOLDER [--images 118000] [--write_only]

FOLDER receives the datasets (about 500 MB) and keeps them for the next run. Each figure comes from a fresh process.
The images are links to a few JPEG files, so the times leave out reading 118,000 files from a cold disk.
"""

import argparse
import json
import multiprocessing
import os
import pickle
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image
from pycocotools.coco import COCO

from efficientdet.common.console import format_table
from efficientdet.config.settings import Settings
from efficientdet.data.build import load_coco_annotations, load_dataset

BOXES_PER_IMAGE = 860_000 / 118_000
POINTS_PER_POLYGON = 28  # gives a file of the size of COCO's train2017
LINKS_PER_FILE = 1000


def annotation_file(folder: Path, split: str = "train") -> Path:
    return folder / "annotations" / f"instances_{split}.json"


def write_split(folder: Path, split: str, count: int) -> None:
    rng = np.random.default_rng(0)
    (folder / split).mkdir(parents=True)
    image = Image.fromarray(rng.integers(0, 256, (30, 40, 3), np.uint8)).resize((640, 480))
    names = [f"{number:012}.jpg" for number in range(count)]
    for number, name in enumerate(names):
        if number % LINKS_PER_FILE:
            os.link(folder / split / names[number - number % LINKS_PER_FILE], folder / split / name)
        else:
            image.save(folder / split / name)
    images = [{"id": number, "file_name": name, "width": 640, "height": 480} for number, name in enumerate(names)]
    categories = [{"id": number, "name": f"class {number}"} for number in range(1, 81)]
    polygons = [
        json.dumps([points]) for points in rng.uniform(0, 480, (1000, 2 * POINTS_PER_POLYGON)).round(2).tolist()
    ]
    boxes = rng.uniform(4, 240, (round(count * BOXES_PER_IMAGE), 4)).round(2).tolist()
    annotation_file(folder).parent.mkdir(exist_ok=True)
    with annotation_file(folder, split).open("w") as file:
        file.write(f'{{"images": {json.dumps(images)}, "categories": {json.dumps(categories)}, "annotations": [')
        for number, (box, image_id) in enumerate(zip(boxes, rng.integers(0, count, len(boxes)).tolist(), strict=True)):
            file.write(
                f'{"," if number else ""}{{"segmentation": {polygons[number % 1000]}, "area": {box[2] * box[3] / 2}, '
                f'"iscrowd": 0, "image_id": {image_id}, "bbox": {box}, '
                f'"category_id": {number % 80 + 1}, "id": {number}}}'
            )
        file.write("]}")


def load_with_pycocotools(folder: Path, _: Path) -> Any:
    with redirect_stdout(None):
        return COCO(annotation_file(folder))


def index_file(folder: Path, cache: Path) -> Any:
    return load_coco_annotations(annotation_file(folder), cache)


def index_dataset(folder: Path, cache: Path) -> Any:
    return load_dataset(Settings(data=folder, cache_dir=cache))


def timed(job: Callable[[Path, Path], Any], folder: Path, cache: Path) -> tuple[float, float]:
    """Return the seconds that `job` takes, and the process's peak memory in MB."""
    start = time.perf_counter()
    result = job(folder, cache)  # noqa: F841  (freeing it is not part of the time)
    seconds = time.perf_counter() - start
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def pickled_split(folder: Path, cache: Path) -> bytes:
    return pickle.dumps(index_dataset(folder, cache).splits["train"])


def worker_growth(pickled: bytes) -> float:
    """Return the private (not shared) memory, in MB, that a worker gains by reading every image's annotations."""

    def private() -> int:
        memory = psutil.Process().memory_info()
        return memory.rss - getattr(memory, "shared", 0)

    before = private()
    split = pickle.loads(pickled)
    for image in range(len(split)):
        split.ground_truth(image), split.file_name(image), split.image_id(image)
    return (private() - before) / 1e6


def in_fresh_process(function: Callable[..., Any], *arguments: object) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def measure(folder: Path) -> dict[str, str]:
    results = {"annotation file": f"{annotation_file(folder).stat().st_size / 1e6:.0f} MB"}
    jobs = {
        "pycocotools": load_with_pycocotools,
        "index of the file": index_file,
        "index with the images": index_dataset,
        "the same again": index_dataset,
    }
    with tempfile.TemporaryDirectory() as temporary:
        for name, job in jobs.items():
            cache = Path(temporary) / job.__name__
            results[name] = "{:.2f} s, {:,.0f} MB".format(*in_fresh_process(timed, job, folder, cache))
        results["index on disk"] = f"{sum(file.stat().st_size for file in cache.rglob('*.*')) / 1e6:.1f} MB"
        pickled = in_fresh_process(pickled_split, folder, cache)
        results["sent to a worker"] = f"{len(pickled):,} bytes"
        results["a worker's own copy"] = f"{in_fresh_process(worker_growth, pickled):.1f} MB"
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=118_000)
    parser.add_argument("--write_only", action="store_true", help="write the datasets and stop")
    args = parser.parse_args()
    folders = {count: args.folder / f"{count}-images" for count in (args.images // 10, args.images)}
    for count, folder in folders.items():
        if not annotation_file(folder, "val").exists():
            shutil.rmtree(folder, ignore_errors=True)
            in_fresh_process(write_split, folder, "train", count)
            in_fresh_process(write_split, folder, "val", 10)
    if not args.write_only:
        small, large = map(measure, folders.values())
        header = ["", *(f"{count:,} images" for count in folders)]
        print(format_table([header, *([name, small[name], large[name]] for name in small)]))


if __name__ == "__main__":
    main()
