"""Annotation and results files for tests, and pycocotools' opinion of them."""

import contextlib
import io
import json

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.support import cli

TWELVE = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    return path


def truth(boxes, classes=("cat", "dog"), image_ids=(1,)):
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


def detections(found):
    return [dict(zip(("image_id", "category_id", "bbox", "score"), each, strict=True)) for each in found]


def run_eval(folder, annotations, results, *flags):
    files = write_json(folder / "truth.json", annotations), write_json(folder / "results.json", results)
    return cli("eval", "--annotations", files[0], "--results", files[1], "--json", *flags)


def metrics_of(outcome):
    assert outcome.returncode == 0, outcome.stderr
    return json.loads(outcome.stdout)


def by_pycocotools(annotations, results, max_detections=100):
    """The twelve numbers and each class's AP, from the files as they are."""
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO(str(annotations))
        coco.dataset.setdefault("info", {})
        scorer = COCOeval(coco, coco.loadRes(str(results)), "bbox")
        scorer.params.maxDets = [1, 10, max_detections]
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    precision = scorer.eval["precision"][..., 0, 2]
    stats = [precision[precision >= 0].mean(), *scorer.stats[1:]]  # its own first number needs a limit of 100
    twelve = {key: None if value < 0 else value for key, value in zip(TWELVE, stats, strict=True)}
    return twelve, [None if value < 0 else value for value in np.mean(precision, axis=(0, 1))]
