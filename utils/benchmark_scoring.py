"""Compare the speed and the results of fast_coco_eval and pycocotools, on a random split the size of COCO val2017.

python utils/benchmark_scoring.py [IMAGES]
"""

import contextlib
import io
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from efficientdet.data.index.build import load_coco_annotations
from efficientdet.evaluation.fast_coco_eval import compute_coco_scores
from efficientdet.evaluation.results import Results, write_results

NUM_CLASSES = 80
NUM_OBJECTS = 7  # per image
NUM_DETECTIONS = 100  # per image


def main(images: int = 5000) -> None:
    """Run the comparison on this many `images`."""
    rng = np.random.default_rng(0)
    boxes = np.hstack([rng.uniform(0, 400, (images * NUM_OBJECTS, 2)), rng.uniform(8, 200, (images * NUM_OBJECTS, 2))])
    document = {
        "info": {},
        "images": [{"id": image, "width": 640, "height": 640} for image in range(images)],
        "categories": [{"id": label, "name": f"class {label}"} for label in range(NUM_CLASSES)],
        "annotations": [
            {"image_id": row // NUM_OBJECTS, "category_id": int(rng.integers(NUM_CLASSES)), "bbox": box}
            | {"id": row + 1, "area": box[2] * box[3], "iscrowd": 0}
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

        write_results(results_file := Path(folder, "results.json"), split, results)
        with contextlib.redirect_stdout(io.StringIO()):
            coco = COCO(str(file))
            coco_eval = COCOeval(coco, coco.loadRes(str(results_file)), "bbox")
            start = time.process_time()
            ours = compute_coco_scores(split, index.classes, results, NUM_DETECTIONS).summary
            middle = time.process_time()
            coco_eval.evaluate()
            coco_eval.accumulate()
            coco_eval.summarize()
            end = time.process_time()
        print(f"{count:,} detections, CPU time: ours {middle - start:.2f} s, pycocotools {end - middle:.1f} s")
        differences = [abs(a - b) for a, b in zip(ours.values(), coco_eval.stats, strict=True) if a is not None]
        print(f"Largest difference: {max(differences):.1g}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
