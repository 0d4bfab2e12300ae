"""Measure how many planted label errors `check -w` finds, with a model that was trained on those errors.

    python utils/check_label_errors.py drawn --image_size 128
    python utils/check_label_errors.py datasets/aquarium --keep DIR    # a second run reuses the model in DIR

`drawn` generates 600 training images with 10 shapes. A fraction of the training labels is corrupted, equally by
kind. An error counts as found if a suspect of its image has an IoU of 0.5 with it, and is among twice as many top
suspects as there are errors. The suspects of all splits compete for those places.
"""

import argparse
import contextlib
import io
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torchvision.ops import box_iou

import efficientdet
from efficientdet import cli
from efficientdet.common.console import format_table, log
from efficientdet.common.system import tune_memory
from efficientdet.config.settings import Settings
from efficientdet.data.index.build import load_dataset
from efficientdet.data.index.dataset_index import Split

KINDS = ("wrong_class", "missing_box", "misplaced_box", "spurious_box")
MISPLACED_IOU = (0.2, 0.5)  # of a misplaced box with the true one
MAX_SPURIOUS_IOU = 0.1  # of a spurious box with any true one
DRAWN_SIDE = 128
# The number of corners, the first one's angle in degrees, and the radius of every second corner.
SHAPES = {
    "circle": (40, 0, 1),
    "square": (4, 45, 1),
    "diamond": (4, 0, 1),
    "up": (3, -90, 1),
    "down": (3, 90, 1),
    "hexagon": (6, 0, 1),
    "star": (10, -90, 0.45),
    "sparkle": (8, 0, 0.35),
    "cross": (8, 45, 0.35),
    "gear": (20, 0, 0.7),
}

Record = dict[str, Any]  # file, label, box (xyxy) and crowd


def write_split(folder: Path, name: str, sizes: dict[str, list[int]], records: list[Record], classes: tuple) -> None:
    """Write the annotation file of the split `name`. `sizes` has the width and height of each image file."""
    ids = {file: number for number, file in enumerate(sizes)}
    coco = {
        "images": [{"id": ids[file], "file_name": file, "width": w, "height": h} for file, (w, h) in sizes.items()],
        "categories": [{"id": label, "name": each} for label, each in enumerate(classes)],
        "annotations": [
            {"id": number, "image_id": ids[each["file"]], "category_id": each["label"], "iscrowd": int(each["crowd"])}
            | {"bbox": [*each["box"][:2], *np.subtract(each["box"][2:], each["box"][:2]).tolist()]}
            for number, each in enumerate(records, 1)
        ],
    }
    (folder / "annotations").mkdir(exist_ok=True)
    (folder / "annotations" / f"instances_{name}.json").write_text(json.dumps(coco))


def max_iou(box: list[float], others: list[list[float]]) -> float:
    """Return the highest IoU of the xyxy `box` with one of `others`."""
    return float(box_iou(torch.tensor([box]), torch.tensor(others)).max()) if others else 0.0


def draw_dataset(folder: Path) -> Path:
    """Write shapes of random colors and sizes on random backgrounds to `folder`, and return it."""
    rng = np.random.default_rng(0)
    for name, count in (("train", 600), ("val", 100)):
        (folder / name).mkdir(parents=True)
        records: list[Record] = []
        for number in range(count):
            image = Image.fromarray(rng.integers(0, 110, (5, 5, 3), np.uint8)).resize((DRAWN_SIDE, DRAWN_SIDE))
            boxes: list[list[float]] = []
            for label in rng.integers(len(SHAPES), size=rng.integers(3, 9)).tolist():
                corners, first_angle, inner_radius = list(SHAPES.values())[label]
                angles = np.radians(first_angle + np.arange(corners) * 360 / corners)
                radii = rng.uniform(11, 22) * np.resize([1, inner_radius], corners)
                points = np.stack([np.cos(angles), np.sin(angles)], 1) * radii[:, None]
                points += rng.uniform(radii[0], DRAWN_SIDE - radii[0], 2)
                box = [*points.min(0).tolist(), *points.max(0).tolist()]
                if max_iou(box, boxes) < 0.05:
                    ImageDraw.Draw(image).polygon(points.ravel().tolist(), tuple(rng.integers(120, 256, 3).tolist()))
                    boxes.append(box)
                    records.append({"file": f"{number}.png", "label": label, "box": box, "crowd": False})
            image.save(folder / name / f"{number}.png")
        write_split(folder, name, {f"{n}.png": [DRAWN_SIDE] * 2 for n in range(count)}, records, tuple(SHAPES))
    return folder


def misplace(box: list[float], image_size: list[int], rng: np.random.Generator) -> list[float]:
    """Shift and stretch the xyxy `box` within the image, until its IoU with the original is in `MISPLACED_IOU`."""
    size = np.subtract(box[2:], box[:2])
    while True:
        moved = np.add(box, np.tile(size, 2) * (np.tile(rng.uniform(-0.6, 0.6, 2), 2) + rng.uniform(-0.15, 0.15, 4)))
        moved = moved.clip(0, image_size * 2).tolist()
        if MISPLACED_IOU[0] <= max_iou(moved, [box]) < MISPLACED_IOU[1]:
            return moved


def corrupt(
    records: list[Record], sizes: dict[str, list[int]], num_classes: int, fraction: float, rng: np.random.Generator
) -> tuple[list[Record], list[Record]]:
    """Return a corrupted copy of `records`, and the errors. Each error is the record that is wrong, with its `kind`."""
    kinds = KINDS if num_classes > 1 else KINDS[1:]
    candidates = [row for row, each in enumerate(records) if not each["crowd"]]
    corrupted: list[Record | None] = list(records)
    errors = []
    for number, row in enumerate(rng.permutation(candidates)[: round(fraction * len(candidates))].tolist()):
        kind = kinds[number % len(kinds)]
        record = records[row]
        if kind == "missing_box":
            corrupted[row] = None
        elif kind == "wrong_class":
            label = (record["label"] + int(rng.integers(1, num_classes))) % num_classes
            corrupted[row] = record = record | {"label": label}
        elif kind == "misplaced_box":
            corrupted[row] = record = record | {"box": misplace(record["box"], sizes[record["file"]], rng)}
        else:
            record = spurious_copy(record, records, sizes, rng)
            corrupted.append(record)
        errors.append(record | {"kind": kind})
    return [each for each in corrupted if each is not None], errors


def spurious_copy(
    record: Record, records: list[Record], sizes: dict[str, list[int]], rng: np.random.Generator
) -> Record:
    """Return a box with the class and the size of `record`, on the background of a random image."""
    while True:
        file = str(rng.choice(list(sizes)))
        size = np.minimum(np.subtract(record["box"][2:], record["box"][:2]), sizes[file])
        corner = rng.uniform(0, sizes[file] - size)
        box = [*corner.tolist(), *(corner + size).tolist()]
        if max_iou(box, [each["box"] for each in records if each["file"] == file]) < MAX_SPURIOUS_IOU:
            return record | {"file": file, "box": box}


def copy_split(split: Split, folder: Path) -> tuple[dict[str, list[int]], list[Record]]:
    """Copy the images of `split` to `folder`. Return the size of each new file, and the labels."""
    folder.mkdir(parents=True)
    files = [f"{image}{split.path(image).suffix}" for image in range(len(split))]
    for image, file in enumerate(files):
        shutil.copy(split.path(image), folder / file)
    columns = (each.tolist() for each in (split.box_image_indices(), split.labels, split.boxes, split.crowd))
    records = [
        {"file": files[image], "label": label, "box": box, "crowd": crowd}
        for image, label, box, crowd in zip(*columns, strict=True)
    ]
    return dict(zip(files, split.sizes.tolist(), strict=True)), records


def write_corrupted(data: Path, folder: Path, fraction: float, seed: int) -> list[Record]:
    """Write a copy of the dataset `data` to `folder`, with errors in its training labels. Return the errors."""
    index = load_dataset(Settings(data=data))
    write_split(folder, "val", *copy_split(index.splits["val"], folder / "val"), index.classes)
    sizes, records = copy_split(index.splits["train"], folder / "train")
    records, errors = corrupt(records, sizes, len(index.classes), fraction, np.random.default_rng(seed))
    write_split(folder, "train", sizes, records, index.classes)
    return errors


def print_results(errors: list[Record], suspects: list[dict[str, Any]]) -> None:
    """Print how many of the `errors` of each kind are among the top `suspects`, and how many got the right kind."""
    top = suspects[: 2 * len(errors)]
    counts = {kind: np.zeros(3, int) for kind in KINDS}
    for error in errors:
        in_image = [each for each in top if each["file"] == f"train/{error['file']}"]
        kinds = [each["kind"] for each in in_image if max_iou(each["box"], [error["box"]]) >= 0.5]
        counts[error["kind"]] += 1, bool(kinds), error["kind"] in kinds
    total = sum(counts.values())
    rows = [[kind, *row] for kind, row in (counts | {"all": total}).items()]
    print(format_table([["", "planted", "found", "with the right kind"], *rows]))
    print(f"{total[1] / total[0]:.0%} of the errors are among the top {len(top)} of {len(suspects)} suspects.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="A dataset, or `drawn`.")
    parser.add_argument("--keep", type=Path, help="Keep the corrupted dataset and the run in this folder.")
    parser.add_argument("--fraction", type=float, default=0.03)
    parser.add_argument("--seed", type=int, default=0, help="The seed of the errors and of training.")
    parser.add_argument("--model", default="lite0")
    parser.add_argument("--pretrained", default="imagenet")
    parser.add_argument("--image_size", default=256)
    parser.add_argument("--num_epochs", default=12)
    args = parser.parse_args()
    settings = {key: getattr(args, key) for key in ("seed", "model", "pretrained", "image_size", "num_epochs")}
    tune_memory()
    log.setLevel("ERROR")
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        if not (folder / "errors.json").exists():
            data = draw_dataset(Path(scratch) / "drawn") if args.data == "drawn" else Path(args.data)
            errors = write_corrupted(data, folder / "data", args.fraction, args.seed)
            (folder / "errors.json").write_text(json.dumps(errors))
        run = efficientdet.train(data=folder / "data", output=folder / "run", resume=True, val_interval=3, **settings)
        print(f"The model has a validation mAP50-95 of {run.best_ap:.3f}.", flush=True)
        with contextlib.redirect_stdout(io.StringIO()) as output:
            status = cli.main(["check", "--data", str(folder / "data"), "-w", str(run.best), "--json"])
        if status:
            raise SystemExit(status)
        print_results(json.loads((folder / "errors.json").read_text()), json.loads(output.getvalue())["suspects"])


if __name__ == "__main__":
    main()
