"""Measure how often the intervals of `compare` cover the true mAP and the true difference, in a seeded simulation.

    python utils/check_intervals.py [--images 60] [--trials 400]

Two simulated detectors are scored on a population of images. Their errors are correlated, as those of real models are:
both find the same images and the same classes hard. Each trial compares them on a random sample of those images.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

from efficientdet.data.index.build import load_coco_annotations
from efficientdet.data.index.dataset_index import Split
from efficientdet.evaluation.comparison import compare
from efficientdet.evaluation.evaluator import Predictions
from efficientdet.evaluation.fast_coco_eval import compute_coco_scores
from efficientdet.evaluation.results import Results

POPULATION = 20_000


def write_population(file: Path, num_classes: int, rng: np.random.Generator) -> None:
    """Write a COCO file whose images have 3 boxes on average, and whose classes become rarer as 1 / rank."""
    images = np.repeat(np.arange(POPULATION), rng.geometric(1 / 3, POPULATION))
    frequencies = 1 / np.arange(1, num_classes + 1)
    labels = rng.choice(num_classes, len(images), p=frequencies / frequencies.sum())
    boxes = np.hstack([rng.uniform(0, 800, (len(images), 2)), rng.uniform(20, 200, (len(images), 2))])
    rows = zip(images.tolist(), labels.tolist(), boxes.tolist(), strict=True)
    coco = {
        "images": [{"id": image, "width": 1000, "height": 1000} for image in range(POPULATION)],
        "categories": [{"id": label, "name": str(label)} for label in range(num_classes)],
        "annotations": [{"image_id": image, "category_id": label, "bbox": box} for image, label, box in rows],
    }
    file.write_text(json.dumps(coco))


def simulate_detector(split: Split, difficulty: np.ndarray, skill: float, rng: np.random.Generator) -> Results:
    """Return a noisy detection for each box of `split`, whose `difficulty` is (G,), and a false positive beside it."""
    images = split.box_image_indices()
    quality = skill - difficulty + rng.normal(0, 0.5, len(split))[images] + rng.normal(0, 0.5, len(images))
    sides = np.tile(split.boxes[:, 2:] - split.boxes[:, :2], 2)
    errors = rng.normal(0, 1, sides.shape) * 0.08 * np.exp(-quality / 2)[:, None]
    found = Results(images, split.boxes + sides * errors.clip(-0.45, 0.45), quality, split.labels)
    false = Results(images, split.boxes + 2 * sides, rng.normal(-1.5, 1, len(images)), rng.permutation(split.labels))
    return Results.concatenate([found[quality > -1.5], false])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=60)
    parser.add_argument("--classes", type=int, default=5)
    parser.add_argument("--trials", type=int, default=400)
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        write_population(file := Path(folder, "truth.json"), args.classes, rng)
        index = load_coco_annotations(file, Path(folder))
        split = index.splits["val"]
        difficulty = rng.normal(0, 0.7, len(split))[split.box_image_indices()] + split.labels / args.classes
        models = [
            Predictions(file, split, index.classes, simulate_detector(split, difficulty, skill, rng), 100, {})
            for skill in (0.8, 1.0)
        ]
        true_a, true_b = (compute_coco_scores(split, index.classes, each.results, 100).summary["AP"] for each in models)
        covered = []
        for _ in range(args.trials):
            mask = rng.permutation(len(split)) < args.images
            a, b = compare([each.subset(mask) for each in models], [None, None])["models"]
            cases = ((a["AP_interval"], true_a), (b["difference_interval"], true_b - true_a))
            covered.append([low <= truth <= high for (low, high), truth in cases])
    print(f"The true mAP50-95 is {true_a:.3f} for A and {true_b:.3f} for B.")
    print("The interval covers A's mAP in {:.1%} of the trials, and B - A in {:.1%}.".format(*np.mean(covered, axis=0)))


if __name__ == "__main__":
    main()
