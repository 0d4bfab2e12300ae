"""Measure how much of the mAP that naive merging loses is recovered by masking partial labels.

    python utils/check_partial_labels.py datasets/aquarium

The images of the dataset are divided at random between two sources. The classes are ranked by their number of boxes and
given to the sources in turn, and each source keeps only the boxes of its own classes. Three models are trained: on the
full labels, on both sources with --partial_labels False, and on both sources with masking. The last epoch of each is
scored on the dataset's own, fully labeled validation split.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

import efficientdet
from efficientdet.common.console import format_table, log
from efficientdet.common.system import tune_memory
from efficientdet.config.settings import Settings
from efficientdet.data.index.build import load_dataset
from efficientdet.data.index.dataset_index import DatasetIndex
from efficientdet.evaluation.results import to_xywh

NUM_SOURCES = 2
RUNS = ("full", "naive", "masked")


def write_source(index: DatasetIndex, number: int, labels: list[int], folder: Path) -> Path:
    """Write source `number`'s share of the images of `index` to `folder`, with only the classes `labels`."""
    (folder / "annotations").mkdir(parents=True)
    for name, whole in index.splits.items():
        split = whole.subset(np.random.default_rng(0).permutation(len(whole)) % NUM_SOURCES == number)
        (folder / name).mkdir()
        images = []
        for image, (width, height) in enumerate(split.sizes.tolist()):
            file = shutil.copy(split.path(image), folder / name / f"{image}{split.path(image).suffix}")
            images.append({"id": image, "file_name": Path(file).name, "width": width, "height": height})
        columns = (split.box_image_indices(), split.labels, to_xywh(split.boxes), split.crowd)
        annotations = [
            {"id": row, "image_id": image, "category_id": label, "bbox": box, "iscrowd": int(crowd)}
            for row, (image, label, box, crowd) in enumerate(zip(*(each.tolist() for each in columns), strict=True), 1)
            if label in labels
        ]
        categories = [{"id": label, "name": index.classes[label]} for label in labels]
        coco = {"images": images, "annotations": annotations, "categories": categories}
        (folder / "annotations" / f"instances_{name}.json").write_text(json.dumps(coco))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="lite0")
    parser.add_argument("--backbone", help="Replaces the model's own.")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--pretrained", default="imagenet")
    parser.add_argument("--image_size", default=192)
    parser.add_argument("--batch_size", default=8)
    parser.add_argument("--num_epochs", default=12)
    parser.add_argument("--seed", default=0, help="The seed of training. It does not change the sources.")
    settings = vars(parser.parse_args())
    data = settings.pop("data")
    names = settings.pop("runs")
    tune_memory()
    log.setLevel("ERROR")
    index = load_dataset(Settings(data=data))
    ranked = np.argsort(-index.splits["train"].class_counts(), kind="stable").tolist()
    scores = {}
    with tempfile.TemporaryDirectory() as scratch:
        sources = []
        for number in range(NUM_SOURCES):
            labels = ranked[number::NUM_SOURCES]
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
    rows = [[name, *(f"{metrics[key]:.3f}" for key in ("AP", "AP50", "AR100"))] for name, metrics in scores.items()]
    print(format_table([["", "mAP50-95", "mAP50", "AR100"], *rows]))
    if len(scores) < len(RUNS):
        return
    full, naive, masked = (scores[name]["AP"] for name in RUNS)
    if full > naive:
        print(f"Masking recovers {(masked - naive) / (full - naive):.0%} of the mAP50-95 that naive merging loses.")
    else:
        print("Naive merging loses nothing here.")


if __name__ == "__main__":
    main()
