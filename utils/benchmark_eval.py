"""Measure the CPU time (user + system) and the peak memory of `eval --results` with a report, and of `compare`.

    python utils/benchmark_eval.py [--keep DIR]

Each case is a dataset with images, and a results file in which about 80% of the objects are detected. The other
detections are near an object with a random class, or anywhere. It needs Linux.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from efficientdet.common.console import format_table

NUM_RUNS = 3  # The cases alternate, and the median counts. The first run also indexes the dataset.


class Case(NamedTuple):
    images: int
    classes: int
    boxes: int  # per image
    detections: int  # per image
    image_side: int
    box_sides: tuple[int, int]


CASES = {
    "trivial": Case(2, 2, 3, 5, 320, (20, 120)),
    "crowded": Case(2, 1, 5000, 10_000, 2000, (10, 30)),
    "1,200 classes": Case(5000, 1200, 7, 20, 320, (20, 120)),
    "1,200 classes, 100 detections": Case(5000, 1200, 7, 100, 320, (20, 120)),
}


def write_dataset(case: Case, folder: Path) -> None:
    """Write the images and the annotations of `case` to `folder`, with the results files a.json and b.json."""
    rng = np.random.default_rng(0)
    (folder / "val").mkdir(parents=True)
    (folder / "annotations").mkdir()
    noise = Image.fromarray(rng.integers(0, 256, (160, 160, 3), np.uint8)).resize((case.image_side,) * 2)
    noise.save(folder / "val/0.jpg")
    for image in range(1, case.images):
        os.link(folder / "val/0.jpg", folder / f"val/{image}.jpg")

    def random_boxes(count: int) -> np.ndarray:
        corners = rng.uniform(0, case.image_side - case.box_sides[1], (count, 2))
        return np.hstack([corners, rng.uniform(*case.box_sides, (count, 2))])

    def records(per_image: int, **columns: np.ndarray) -> list[dict]:
        rows = enumerate(zip(*(column.tolist() for column in columns.values()), strict=True))
        return [{"image_id": number // per_image, **dict(zip(columns, row, strict=True))} for number, row in rows]

    boxes = random_boxes(case.images * case.boxes).round(2)
    labels = rng.integers(case.classes, size=len(boxes))
    coco = {
        "images": [{"id": image, "file_name": f"{image}.jpg"} for image in range(case.images)],
        "categories": [{"id": label, "name": f"class {label}"} for label in range(case.classes)],
        "annotations": records(case.boxes, category_id=labels, bbox=boxes),
    }
    (folder / "annotations/instances_val.json").write_text(json.dumps(coco))
    images, ranks = np.divmod(np.arange(case.images * case.detections), case.detections)
    gt_idx = images * case.boxes + ranks % case.boxes
    for name in ("a", "b"):
        is_correct = (ranks < case.boxes) & (rng.random(len(ranks)) < 0.8)
        near = boxes[gt_idx] + rng.normal(0, 0.05, (len(ranks), 4)) * np.tile(boxes[gt_idx, 2:], 2)
        results = records(
            case.detections,
            category_id=np.where(is_correct, labels[gt_idx], rng.integers(case.classes, size=len(ranks))),
            bbox=np.where((is_correct | (rng.random(len(ranks)) < 0.5))[:, None], near, random_boxes(len(ranks))),
            score=np.where(is_correct, rng.beta(4, 2, len(ranks)), rng.beta(1, 5, len(ranks))),
        )
        (folder / f"{name}.json").write_text(json.dumps(results))


def measure(*args: object) -> tuple[float, float]:
    """Run the efficientdet command `args`, and return its CPU seconds and its peak RSS in MB."""
    process = subprocess.Popen([sys.executable, "-m", "efficientdet", *map(str, args)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{args} failed.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def measure_case(case: Case, folder: Path, report: Path) -> list[float]:
    """Return the seconds and the MB of `eval`, the MB of its page, and the seconds of `compare`."""
    flags = ["--data", folder, "--cache_dir", folder.parent / "cache", "--max_detections", max(100, case.detections)]
    usage = measure("eval", "--results", folder / "a.json", "--output", report, *flags)
    compare_seconds, _ = measure("compare", folder / "a.json", folder / "b.json", *flags)
    return [*usage, (report / "report.html").stat().st_size / 1e6, compare_seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--keep", type=Path, help="Keep the datasets and the reports in this folder.")
    parser.add_argument("--generate", action="store_true", help="Only generate the datasets, in --keep.")
    args = parser.parse_args()
    if args.generate:
        for number, case in enumerate(CASES.values()):
            if not (args.keep / str(number)).exists():
                write_dataset(case, args.keep / str(number))
        return
    with tempfile.TemporaryDirectory() as scratch:
        root = args.keep or Path(scratch)
        # A child inherits the peak RSS of its parent, so this process must stay small.
        subprocess.run([sys.executable, __file__, "--generate", "--keep", root], check=True)
        runs = [
            [
                measure_case(case, root / str(number), root / f"report{number}")
                for number, case in enumerate(CASES.values())
            ]
            for _ in range(NUM_RUNS)
        ]
    medians = np.median(runs, axis=0)
    rows = [
        [name, f"{seconds:.1f}", f"{seconds / medians[0, 0]:.1f}", f"{memory:.0f}", f"{page:.1f}", f"{compare:.1f}"]
        for name, (seconds, memory, page, compare) in zip(CASES, medians, strict=True)
    ]
    print(format_table([["", "eval s", "times trivial", "eval MB", "page MB", "compare s"], *rows]))


if __name__ == "__main__":
    main()
