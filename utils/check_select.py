"""Measure whether the images that `select` chooses train a better model than random ones.

    python utils/check_select.py datasets/road_signs --flip 0 --work select-runs

For each dataset and seed, a first model is trained on a random tenth of the training images. `select` then chooses as
many from the others, whose labels it cannot see. Two more models are trained from the start, with the same seed: on the
first tenth and the chosen images, and on the first tenth and random images. The last epoch of each is scored on the
dataset's validation split.

Each finished run stays in --work under a hash of its images and settings. So the command continues after a stop.
After a change to `select`, only its own runs are repeated. After a change to training, use a new --work.

--proxies_only stops after the first model. It compares the hidden labels of the chosen and of random images.
"""

import argparse
import json
import shutil
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from sample_writer import write_split

import efficientdet
from efficientdet.common.console import format_table, log
from efficientdet.common.files import write_text
from efficientdet.common.system import tune_memory
from efficientdet.config.settings import Settings
from efficientdet.data.index.array_store import digest
from efficientdet.data.index.build import load_dataset
from efficientdet.data.index.dataset_index import DatasetIndex, Split
from efficientdet.runtime.box_index import paired_ious

NUM_RANDOM_CHOICES = 200  # for the proxies
FEW_BOXES = 5


@dataclass
class Runs:
    """Trains on parts of the training split of `index`, and keeps the runs in `folder`."""

    index: DatasetIndex
    folder: Path
    settings: dict[str, Any]

    def train(self, images: np.ndarray, seed: int) -> dict[str, Any]:
        """Return the checkpoint, the mAP and the CPU seconds of a run on the training `images`."""
        train = self.index.splits["train"]
        subset = train.subset(np.isin(np.arange(len(train)), images))
        folder = self.folder / digest(subset.fingerprint(), seed, sorted(self.settings.items()))[:12]
        if not (folder / "result.json").is_file():
            if folder.exists():  # an unfinished run
                shutil.rmtree(folder)
            write_split(subset, self.index.classes, folder / "data")
            write_split(self.index.splits["val"], self.index.classes, folder / "data")
            start = time.process_time()
            # Only the last epoch is scored, so validating earlier would waste time.
            run = efficientdet.train(
                data=folder / "data", output=folder / "run", val_interval=1000, seed=seed, **self.settings
            )
            result = {"AP": run.metrics[-1]["AP"], "seconds": time.process_time() - start}
            write_text(folder / "result.json", json.dumps(result))
        return json.loads((folder / "result.json").read_text()) | {"weights": folder / "run" / "best.pth"}


def run_select(weights: Path, train: Split, pool: np.ndarray, count: int) -> np.ndarray:
    """Return the `count` images that `select` chooses from `pool`. Both are indices into `train`."""
    index_of = {str(train.path(image)): image for image in pool.tolist()}
    with tempfile.TemporaryDirectory() as output:
        result = efficientdet.select(weights, list(index_of), count=count, output=output, num_workers=0)
    return np.array([index_of[each["file"]] for each in result.to_dict()["selected"]])


def count_missed(weights: Path, index: DatasetIndex, images: np.ndarray) -> np.ndarray:
    """Return, for each training image, how many of its boxes the model misses. Only `images` are counted."""
    train = index.splits["train"]
    missed = np.zeros(len(train), int)
    stream = efficientdet.load(weights).predict_stream(train.path(image) for image in images)
    for image, detections in zip(images, stream, strict=True):
        for box, label in zip(*train.ground_truth(image), strict=True):
            rivals = detections.boxes[[name == index.classes[label] for name in detections.names]]
            missed[image] += not (paired_ious(rivals, np.broadcast_to(box, rivals.shape)) >= 0.5).any()
    return missed


def proxies(train: Split, first: np.ndarray, added: np.ndarray, missed: np.ndarray) -> dict[str, float]:
    """Describe the labels that the images `added` bring to those of the images `first`."""
    owners = train.box_image_indices()
    labels = train.labels[np.isin(owners, np.concatenate([first, added]))]
    counts = np.bincount(labels, minlength=len(train.category_ids))
    return {
        "New boxes": np.isin(owners, added).sum(),
        "New boxes that the first model misses": missed[added].sum(),
        "Classes with a box": (counts > 0).sum(),
        f"Classes with {FEW_BOXES} boxes or more": (counts >= FEW_BOXES).sum(),
    }


def print_proxies(train: Split, first: np.ndarray, pool: np.ndarray, chosen: np.ndarray, missed: np.ndarray) -> None:
    """Compare the images `chosen` from `pool` with many random choices."""
    rng = np.random.default_rng(0)
    choices = [rng.choice(pool, len(chosen), replace=False) for _ in range(NUM_RANDOM_CHOICES)]
    random = [proxies(train, first, choice, missed) for choice in choices]
    rows = [["", "select", "Random: mean", "standard deviation"]]
    for name, value in proxies(train, first, chosen, missed).items():
        values = [each[name] for each in random]
        rows.append([name, f"{value}", f"{np.mean(values):.1f}", f"{np.std(values):.1f}"])
    print(format_table(rows), flush=True)


def check_dataset(runs: Runs, seeds: list[int], share: float, proxies_only: bool) -> None:
    """Run the protocol with each of `seeds`, and print the results. A round labels `share` of the training images."""
    train = runs.index.splits["train"]
    count = round(share * len(train))
    scores = []
    seconds = 0.0
    for seed in seeds:
        order = np.random.default_rng(seed).permutation(len(train))
        first, pool = order[:count], np.sort(order[count:])
        first_run = runs.train(first, seed)
        chosen = run_select(first_run["weights"], train, pool, count)
        print(f"Seed {seed}: {count} images give mAP50-95 {first_run['AP']:.3f}.", flush=True)
        if proxies_only:
            print_proxies(train, first, pool, chosen, count_missed(first_run["weights"], runs.index, pool))
            continue
        random = order[count : count + len(chosen)]
        results = [first_run, *(runs.train(np.concatenate([first, added]), seed) for added in (random, chosen))]
        scores.append([each["AP"] for each in results])
        seconds += sum(each["seconds"] for each in results)
    if scores:
        rows = [["Seed", "First round", "+ random", "+ select", "Gain over random"]]
        for name, (before, random_ap, chosen_ap) in zip([*seeds, "Mean"], [*scores, np.mean(scores, 0)], strict=True):
            rows.append(
                [name, f"{before:.3f}", f"{random_ap:.3f}", f"{chosen_ap:.3f}", f"{chosen_ap - random_ap:+.3f}"]
            )
        print(format_table(rows))
        print(f"Training took {seconds / 60:.1f} CPU minutes.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", type=Path, nargs="+")
    parser.add_argument("--work", type=Path, required=True, help="The folder that keeps the runs.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--share", type=float, default=0.1, help="The share of the images that a round labels.")
    parser.add_argument("--proxies_only", action="store_true")
    parser.add_argument("--model", default="lite0")
    parser.add_argument("--backbone", help="Replaces the model's own.")
    parser.add_argument("--pretrained", default="imagenet")
    parser.add_argument("--image_size", default="128")
    parser.add_argument("--num_epochs", default="24")
    parser.add_argument("--flip")
    args = parser.parse_args()
    keys = ("model", "backbone", "pretrained", "image_size", "num_epochs", "flip")
    settings = {key: getattr(args, key) for key in keys} | {"batch_size": 8, "num_workers": 0}
    tune_memory()
    log.setLevel("ERROR")
    for data in args.datasets:
        print(data, flush=True)
        runs = Runs(load_dataset(Settings(data=data)), args.work, settings)
        check_dataset(runs, args.seeds, args.share, args.proxies_only)


if __name__ == "__main__":
    main()
