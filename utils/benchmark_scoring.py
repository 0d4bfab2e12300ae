"""Training's scorer beside pycocotools, on a made-up split of the size of COCO's validation set.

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

CLASSES, OBJECTS, DETECTIONS = 80, 7, 100


def main(images: int = 5000) -> None:
    random = np.random.default_rng(0)
    boxes = np.hstack([random.uniform(0, 400, (images * OBJECTS, 2)), random.uniform(8, 200, (images * OBJECTS, 2))])
    document = {
        "images": [{"id": image, "width": 640, "height": 640} for image in range(images)],
        "categories": [{"id": label, "name": f"class {label}"} for label in range(CLASSES)],
        "annotations": [
            {"image_id": row // OBJECTS, "category_id": int(random.integers(CLASSES)), "bbox": box}
            for row, box in enumerate(boxes.tolist())
        ],
    }
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        (file := Path(scratch, "truth.json")).write_text(json.dumps(document))
        index = load_coco_annotations(file, Path(scratch))
        split, count = index.splits["val"], images * DETECTIONS
        owners = np.arange(count) // DETECTIONS
        aimed = split.offsets[owners] + random.integers(OBJECTS, size=count)
        labels = np.where(random.random(count) < 0.6, split.labels[aimed], random.integers(CLASSES, size=count))
        results = Results(owners, split.boxes[aimed] + random.uniform(-4, 4, (count, 4)), random.random(count), labels)

        began = time.process_time()
        ours = compute_coco_scores(split, index.classes, results, DETECTIONS).summary
        between = time.process_time()
        theirs = pycocotools_curves(split, CLASSES, results, DETECTIONS).summary()
        ended = time.process_time()
        print(f"{count:,} detections, CPU time: ours {between - began:.2f} s, pycocotools {ended - between:.1f} s")
        print(f"Largest difference: {max(abs((ours[key] or 0) - (theirs[key] or 0)) for key in ours):.1g}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
