"""Measure what --unlabeled and --teacher gain. Each finished run is kept in --work, and is not trained again.

    python utils/check_pseudo_labels.py unlabeled datasets/pothole --unrelated datasets/bccd/train --work DIR
    python utils/check_pseudo_labels.py teacher datasets/aquarium --work DIR

`unlabeled` keeps the labels of a random tenth of the training images. Its runs:

    labeled     on that tenth alone
    unlabeled   with the other training images as --unlabeled
    all         on all labels, for a tenth of the epochs, which is about as many steps as `labeled`
    longer      on that tenth alone, for as many steps as `unlabeled`
    unrelated   with the images of --unrelated as --unlabeled

`teacher` uses all labels. Its runs:

    teacher     a D0, unless --teacher names a checkpoint
    alone       the student without a teacher
    taught      the student with --teacher
    longer      the student without a teacher, for as many steps as `taught`

The last epoch of each run is scored on the dataset's validation split. Times are CPU seconds.
"""

import argparse
import json
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np
from sample_writer import write_split

import efficientdet
from efficientdet.common.console import format_table
from efficientdet.common.system import tune_memory
from efficientdet.config.recipes import PSEUDO_LABELED_PER_LABELED
from efficientdet.config.settings import Settings
from efficientdet.data.index.array_store import digest
from efficientdet.data.index.build import load_dataset

LABELED_FRACTION = 0.1


def keep_a_tenth(data: Path, seed: int, work: Path) -> tuple[Path, Path]:
    """Return a dataset with a random tenth of the training images of `data`, and a folder with the others."""
    folder = work / f"{data.resolve().name}-tenth-{seed}"
    if not (folder / "labeled" / "annotations" / "instances_val.json").exists():
        index = load_dataset(Settings(data=data))
        train = index.splits["train"]
        is_labeled = np.random.default_rng(seed).permutation(len(train)) < round(LABELED_FRACTION * len(train))
        (folder / "unlabeled").mkdir(parents=True, exist_ok=True)
        for image in np.flatnonzero(~is_labeled).tolist():
            shutil.copy(train.path(image), folder / "unlabeled")
        write_split(train.subset(is_labeled), index.classes, folder / "labeled")
        write_split(index.splits["val"], index.classes, folder / "labeled")
    return folder / "labeled", folder / "unlabeled"


def train_once(work: Path, name: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the last line of metrics.jsonl of a run with `settings`, with its CPU time and its last.pth."""
    folder = work / f"{name}-{digest(sorted(settings.items()))[:8]}"
    result = folder / "result.json"
    if not result.exists():
        shutil.rmtree(folder, ignore_errors=True)  # The time of an interrupted run is not known.
        start = time.process_time()
        # Only the last epoch is scored, so validating earlier would waste time.
        run = efficientdet.train(output=folder, val_interval=10_000, num_workers=0, **settings)
        result.write_text(json.dumps(run.metrics[-1] | {"cpu": time.process_time() - start, "last": str(run.last)}))
    return json.loads(result.read_text())


def unlabeled_runs(args: argparse.Namespace, settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the settings of each run of the protocol `unlabeled`."""
    labeled, unlabeled = keep_a_tenth(args.data, args.seed, args.work)
    epochs = args.num_epochs or 48
    tenth = settings | {"data": labeled, "image_size": args.image_size or 192, "num_epochs": epochs}
    runs = {
        "labeled": tenth,
        "unlabeled": tenth | {"unlabeled": unlabeled},
        "all": tenth | {"data": args.data, "num_epochs": round(epochs * LABELED_FRACTION)},
        "longer": tenth | {"num_epochs": round(epochs * (1 + PSEUDO_LABELED_PER_LABELED))},
    }
    return runs | ({"unrelated": tenth | {"unlabeled": args.unrelated}} if args.unrelated else {})


def teacher_runs(args: argparse.Namespace, settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the settings of each run of the protocol `teacher`. The teacher is trained first, if there is none."""
    epochs = args.num_epochs or 12
    alone = settings | {"data": args.data, "image_size": args.image_size or 256, "num_epochs": epochs}
    larger = alone | {"model": "d0", "image_size": 384, "num_epochs": 2 * epochs}
    teacher = args.teacher or Path(train_once(args.work, "teacher", larger)["last"])
    runs = {
        "alone": alone,
        "taught": alone | {"teacher": teacher},
        "longer": alone | {"num_epochs": round(epochs * (1 + PSEUDO_LABELED_PER_LABELED))},
    }
    return runs if args.teacher else {"teacher": larger} | runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("protocol", choices=("unlabeled", "teacher"))
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True, help="The folder for the datasets and the runs.")
    parser.add_argument("--runs", nargs="+", help="The default is all of the protocol.")
    parser.add_argument("--unrelated", type=Path)
    parser.add_argument("--teacher", type=Path)
    parser.add_argument("--model", default="lite0")
    parser.add_argument("--pretrained", default="imagenet")
    parser.add_argument("--image_size", type=int, help="The default is 192, and 256 for `teacher`.")
    parser.add_argument("--num_epochs", type=int, help="The default is 48, and 12 for `teacher`.")
    parser.add_argument("--flip", type=float)
    parser.add_argument("--seed", type=int, default=0, help="It chooses the tenth, and seeds training.")
    args = parser.parse_args()
    tune_memory()
    settings = {key: getattr(args, key) for key in ("model", "pretrained", "flip", "seed")}
    runs = (unlabeled_runs if args.protocol == "unlabeled" else teacher_runs)(args, settings)
    if unknown := set(args.runs or ()) - runs.keys():
        parser.error(f"There is no run {', '.join(unknown)}. Choose from {', '.join(runs)}.")
    results = {name: train_once(args.work, name, runs[name]) for name in args.runs or runs}
    rows = [[name, f"{each['AP']:.3f}", f"{each['AP50']:.3f}", f"{each['cpu']:.0f}"] for name, each in results.items()]
    print(format_table([["", "mAP50-95", "mAP50", "CPU seconds"], *rows]))
    if results.keys() >= {"labeled", "unlabeled", "all"}:
        labeled, unlabeled, full = (results[name] for name in ("labeled", "unlabeled", "all"))
        share = (unlabeled["AP"] - labeled["AP"]) / (full["AP"] - labeled["AP"])
        print(
            f"--unlabeled recovers {share:.0%} of the gap, in {unlabeled['cpu'] / labeled['cpu']:.1f} times the time."
        )


if __name__ == "__main__":
    main()
