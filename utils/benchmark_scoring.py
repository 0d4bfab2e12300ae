"""Compare the speed and the results of fast_coco_eval and pycocotools, on a random split the size of COCO val2017.

python utils/benchmark_scoring.py [IMAGES]
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from efficientdet.data.build import load_coco_annotations
from efficientdet.evaluation.coco_eval import pycocotools_curves
from efficientdet.evaluation.fast_coco_eval import compute_coco_scores
from efficientdet.evaluation.results import Results

NUM_CLASSES = 80
NUM_OBJECTS = 7  # per image
NUM_DETECTIONS = 100  # per image


def main(images: int = 5000) -> None:
    """Run the comparison on this many `images`."""
    rng = np.random.default_rng(0)
    boxes = np.hstack([rng.uniform(0, 400, (images * NUM_OBJECTS, 2)), rng.uniform(8, 200, (images * NUM_OBJECTS, 2))])
    document = {
        "images": [{"id": image, "width": 640, "height": 640} for image in range(images)],
        "categories": [{"id": label, "name": f"class {label}"} for label in range(NUM_CLASSES)],
        "annotations": [
            {"image_id": row // NUM_OBJECTS, "category_id": int(rng.integers(NUM_CLASSES)), "bbox": box}
            for row, box in enumerate(boxes.tolist())
        ],
    }
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        (file := Path(folder, "truth.json")).write_text(json.dumps(document))
        index = load_coco_annotations(file, Path(folder))
        split = index.splits["val"]
        count = images * NUM_DETECTIONS
        image_indices = np.arange(count) // NUM_DETECTIONS
        gt_idx = split.offsets[image_indices] + rng.integers(NUM_OBJECTS, size=count)
        labels = np.where(rng.random(count) < 0.6, split.labels[gt_idx], rng.integers(NUM_CLASSES, size=count))
        results = Results(
            image_indices, split.boxes[gt_idx] + rng.uniform(-4, 4, (count, 4)), rng.random(count), labels
        )

        start = time.process_time()
        ours = compute_coco_scores(split, index.classes, results, NUM_DETECTIONS).summary
        middle = time.process_time()
        theirs = pycocotools_curves(split, NUM_CLASSES, results, NUM_DETECTIONS).summary()
        end = time.process_time()
        print(f"{count:,} detections, CPU time: ours {middle - start:.2f} s, pycocotools {end - middle:.1f} s")
        print(f"Largest difference: {max(abs((ours[key] or 0) - (theirs[key] or 0)) for key in ours):.1g}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
