"""Paste a dataset into sheets of 4 x 4 images, and compare training on them with training on the single images.

    python utils/check_tiled_training.py datasets/bccd [--num_epochs 12] [--runs single tiled untiled planned]

It exits with status 1 if `--tile auto` gets less than 90% of the single images' mAP, or needs over twice their steps.
The run `planned` gets no size or tile flag, and the status is 1 too if it does not take tiles.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sample_writer import write_dataset

import efficientdet
from efficientdet.common.console import format_table
from efficientdet.common.system import tune_memory
from efficientdet.data.transforms import Sample
from efficientdet.weights.checkpoint import load_checkpoint

GRID_SIZE = 4
RUNS = ("single", "tiled", "untiled", "planned")


def paste_sheets(dataset: efficientdet.CocoDataset) -> Iterator[Sample]:
    """Yield sheets of the images of `dataset`. Unused space is gray."""
    width, height = dataset.split.sizes.max(0).tolist()
    for start in range(0, len(dataset), GRID_SIZE**2):
        sheet = np.full((GRID_SIZE * height, GRID_SIZE * width, 3), 128, np.uint8)
        samples = [dataset[index] for index in range(len(dataset))[start : start + GRID_SIZE**2]]
        boxes = []
        for position, sample in enumerate(samples):
            left, top = position % GRID_SIZE * width, position // GRID_SIZE * height
            sheet[top : top + sample.size[1], left : left + sample.size[0]] = sample.image
            boxes.append(sample.boxes + np.array([left, top] * 2))
        yield Sample(np.concatenate(boxes), np.concatenate([sample.labels for sample in samples]), image=sheet)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--model", default="lite0")
    parser.add_argument("--backbone")
    parser.add_argument("--pretrained", default="imagenet")
    parser.add_argument("--image_size", default=256)
    parser.add_argument("--num_epochs", type=int, default=12)
    settings = vars(parser.parse_args())
    source = settings.pop("data")
    names = settings.pop("runs")
    tune_memory()
    rows = [("", "tile", "steps", "mAP50-95", "mAP50")]
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        sheets = write_dataset(Path(scratch, "sheets"), source, paste_sheets)
        jobs = {
            "single": {"data": source},
            "tiled": {"data": sheets, "tile": "auto"},
            "untiled": {"data": sheets, "num_epochs": settings["num_epochs"] * GRID_SIZE**2},  # about as many steps
            "planned": {"data": sheets, "image_size": None},
        }
        for name in names:
            run = efficientdet.train(val_interval=10_000, saved_path=scratch, **settings | jobs[name])
            last = run.metrics[-1]
            tile = load_checkpoint(run.last).spec.tile
            results[name] = last | {"tile": tile}
            rows.append((name, tile or "-", last["step"], f"{last['AP']:.3f}", f"{last['AP50']:.3f}"))
    print(format_table(rows))
    if "planned" in results and results["planned"]["tile"] is None:
        return 1
    if not results.keys() >= {"single", "tiled"}:
        return 0
    single = results["single"]
    tiled = results["tiled"]
    return int(tiled["AP"] < 0.9 * single["AP"] or tiled["step"] > 2 * single["step"])


if __name__ == "__main__":
    sys.exit(main())
