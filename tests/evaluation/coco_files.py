"""Annotation and results files for tests, and the metrics that pycocotools gives them."""

import contextlib
import io
import json

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.support import cli

COCO_METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    return path


def ground_truth(boxes, classes=("cat", "dog"), image_ids=(1,)):
    """`boxes` are (image id, category id, xywh), with any further keys in a dict after them."""
    return {
        "info": {},
        "images": [{"id": each, "file_name": f"{each}.png", "width": 1000, "height": 1000} for each in image_ids],
        "categories": [{"id": number, "name": name} for number, name in enumerate(classes, 1)],
        "annotations": [
            {"id": number, "image_id": image, "category_id": category, "bbox": box, "area": box[2] * box[3]}
            | {"iscrowd": 0}
            | dict(*more)
            for number, (image, category, box, *more) in enumerate(boxes, 1)
        ],
    }


def detections(rows):
    return [dict(zip(("image_id", "category_id", "bbox", "score"), row, strict=True)) for row in rows]


def run_eval(folder, annotations, results, *flags):
    files = write_json(folder / "truth.json", annotations), write_json(folder / "results.json", results)
    return cli("eval", "--annotations", files[0], "--results", files[1], "--json", *flags)


def metrics_of(outcome):
    assert outcome.returncode == 0, outcome.stderr
    return json.loads(outcome.stdout)


def run_pycocotools(annotations, results, max_detections=100):
    """Return the finished `COCOeval` of the unmodified files."""
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO(str(annotations))
        coco.dataset.setdefault("info", {})
        coco_eval = COCOeval(coco, coco.loadRes(str(results)), "bbox")
        coco_eval.params.maxDets = [1, min(10, max_detections), max_detections]
        coco_eval.evaluate()
        coco_eval.accumulate()
        coco_eval.summarize()
    return coco_eval


def pycocotools_metrics(annotations, results, max_detections=100):
    """Return the twelve COCO metrics and the AP of each class."""
    coco_eval = run_pycocotools(annotations, results, max_detections)
    precision = coco_eval.eval["precision"][..., 0, 2]
    stats = [precision[precision >= 0].mean(), *coco_eval.stats[1:]]  # Its own AP needs a limit of 100.
    summary = {key: None if value < 0 else value for key, value in zip(COCO_METRICS, stats, strict=True)}
    return summary, [None if value < 0 else value for value in np.mean(precision, axis=(0, 1))]
