"""Measure how much of the mAP that naive merging loses is recovered by masking partial labels.

    python utils/check_partial_labels.py datasets/aquarium

The images of the dataset are divided at random between two sources. The classes are ranked by their number of boxes and
given to the sources in turn, and each source keeps only the boxes of its own classes. Three models are trained: on the
full labels, on both sources with --partial_labels False, and on both sources with masking. The last epoch of each is
scored on the dataset's own, fully labeled validation split.

`--runs masked filled` trains a further model, for which the masked one fills in the classes that each source lacks.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from sample_writer import write_split

import efficientdet
from efficientdet.common.console import format_table, log
from efficientdet.common.system import tune_memory
from efficientdet.config.settings import Settings
from efficientdet.data.index.build import load_dataset
from efficientdet.data.index.dataset_index import DatasetIndex, Split

NUM_SOURCES = 2
RUNS = ("full", "naive", "masked")


def source_numbers(split: Split) -> np.ndarray:
    """Return the source that each image of `split` belongs to."""
    return np.random.default_rng(0).permutation(len(split)) % NUM_SOURCES


def write_source(index: DatasetIndex, number: int, labels: list[int], folder: Path) -> Path:
    """Write source `number`'s share of the images of `index` to `folder`, with only the classes `labels`."""
    for split in index.splits.values():
        write_split(split.subset(source_numbers(split) == number), index.classes, folder, labels)
    return folder


def write_filled(index: DatasetIndex, source_labels: list[list[int]], teacher: Path, folder: Path) -> Path:
    """Write one dataset to `folder`, in which `teacher` labels the classes that an image's source lacks."""
    train = index.splits["train"]
    stream = efficientdet.load(teacher).predict_stream(train.path(image) for image in range(len(train)))
    rows = []
    for image, (number, detections) in enumerate(zip(source_numbers(train), stream, strict=True)):
        own = source_labels[number]
        found = zip(detections.boxes, map(index.classes.index, detections.names), strict=True)
        rows += [(image, box, label) for box, label in zip(*train.ground_truth(image), strict=True) if label in own]
        rows += [(image, box, label) for box, label in found if label not in own]
    images, boxes, labels = (np.array(column) for column in zip(*rows, strict=True))
    write_split(train.with_boxes(images, boxes, labels, np.zeros(len(rows), bool)), index.classes, folder)
    write_split(index.splits["val"], index.classes, folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="lite0")
    parser.add_argument("--backbone", help="Replaces the model's own.")
    parser.add_argument("--runs", nargs="+", choices=(*RUNS, "filled"), default=RUNS)
    parser.add_argument("--pretrained", default="imagenet")
    parser.add_argument("--image_size", default=192)
    parser.add_argument("--batch_size", default=8)
    parser.add_argument("--num_epochs", default=12)
    parser.add_argument("--seed", default=0, help="The seed of training. It does not change the sources.")
    settings = vars(parser.parse_args())
    data = settings.pop("data")
    names = settings.pop("runs")
    if "filled" in names and "masked" not in names[: names.index("filled")]:
        parser.error("The run `filled` needs `masked` before it.")
    tune_memory()
    log.setLevel("ERROR")
    index = load_dataset(Settings(data=data))
    ranked = np.argsort(-index.splits["train"].class_counts(), kind="stable").tolist()
    source_labels = [ranked[number::NUM_SOURCES] for number in range(NUM_SOURCES)]
    scores = {}
    with tempfile.TemporaryDirectory() as scratch:
        sources = []
        for number, labels in enumerate(source_labels):
            sources.append(write_source(index, number, labels, Path(scratch) / f"source{number + 1}"))
            print(f"Source {number + 1} labels {', '.join(index.classes[label] for label in labels)}.")
        runs = {
            "full": {"data": data},
            "naive": {"data": sources, "partial_labels": False},
            "masked": {"data": sources},
        }
        for name in names:
            # Only the last epoch is scored, so validating earlier would waste time.
            run = efficientdet.train(output=Path(scratch) / name, val_interval=1000, **runs[name], **settings)
            scores[name] = efficientdet.evaluate(run.last, data=data).to_dict()
            print(f"{name}: mAP50-95 {scores[name]['AP']:.3f}", flush=True)
            if name == "masked" and "filled" in names:
                runs["filled"] = {"data": write_filled(index, source_labels, run.last, Path(scratch) / "filled_data")}
    rows = [[name, *(f"{metrics[key]:.3f}" for key in ("AP", "AP50", "AR100"))] for name, metrics in scores.items()]
    print(format_table([["", "mAP50-95", "mAP50", "AR100"], *rows]))
    if not scores.keys() >= set(RUNS):
        return
    full, naive, masked = (scores[name]["AP"] for name in RUNS)
    if full > naive:
        print(f"Masking recovers {(masked - naive) / (full - naive):.0%} of the mAP50-95 that naive merging loses.")
    else:
        print("Naive merging loses nothing here.")


if __name__ == "__main__":
    main()
