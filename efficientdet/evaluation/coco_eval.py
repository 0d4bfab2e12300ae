"""Scoring by pycocotools itself, whose numbers `eval` reports."""

import contextlib
import io
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from efficientdet.data.index import Split
from efficientdet.evaluation.fast_coco_eval import Curves, box_areas, image_ranks
from efficientdet.evaluation.results import Results, to_xywh


def pycocotools_curves(split: Split, class_count: int, results: Results, max_detections: int) -> Curves:
    ids = image_ranks(split)
    with contextlib.redirect_stdout(io.StringIO()):
        truth = _coco(
            len(split), class_count, split.boxes,
            image_id=ids[split.box_image_indices()], category_id=split.labels, area=split.areas, iscrowd=split.crowd,
        )  # fmt: skip
        found = _coco(
            len(split), class_count, results.boxes,
            image_id=ids[results.images], category_id=results.labels, area=box_areas(results.boxes),
            score=results.scores,
        )  # fmt: skip
        scorer = COCOeval(truth, found, "bbox")
        scorer.params.maxDets = [1, min(10, max_detections), max_detections]
        scorer.evaluate()
        scorer.accumulate()
    # `summarize` is not used, because it looks for a limit of exactly 100.
    precision, recall = scorer.eval["precision"][..., 2], scorer.eval["recall"]
    return Curves(np.where(precision < 0, np.nan, precision), np.where(recall < 0, np.nan, recall))


def _coco(image_count: int, class_count: int, boxes: np.ndarray, **columns: np.ndarray) -> Any:
    # Ids start at 1 whatever the dataset's were: pycocotools reads a match with annotation 0 as no match.
    columns |= {"id": np.arange(len(boxes)) + 1, "bbox": to_xywh(boxes)}
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(image_count)],
        "categories": [{"id": label} for label in range(class_count)],
        "annotations": [dict(zip(columns, row, strict=True)) for row in rows],
    }
    coco.createIndex()
    return coco
