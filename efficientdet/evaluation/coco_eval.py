"""COCO evaluation with pycocotools itself. `efficientdet eval` reports these numbers."""

import contextlib
import io

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from efficientdet.data.dataset_index import Split
from efficientdet.evaluation.fast_coco_eval import Curves, box_areas, image_ranks
from efficientdet.evaluation.results import Results, to_xywh


def pycocotools_curves(split: Split, num_classes: int, results: Results, max_detections: int) -> Curves:
    """Compute the precision and recall curves with `COCOeval`.

    Args:
        split: The ground truth.
        num_classes: The number of classes in `split`.
        results: The detections.
        max_detections: The most detections that count for one class in one image.
    """
    results = results.labeled_in(split)
    image_ids = image_ranks(split)
    with contextlib.redirect_stdout(io.StringIO()):
        coco_gt = _to_coco(
            len(split),
            num_classes,
            split.boxes,
            image_id=image_ids[split.box_image_indices()],
            category_id=split.labels,
            area=split.areas,
            iscrowd=split.crowd,
        )
        coco_dt = _to_coco(
            len(split),
            num_classes,
            results.boxes,
            image_id=image_ids[results.image_indices],
            category_id=results.labels,
            area=box_areas(results.boxes),
            score=results.scores,
        )
        coco_eval = COCOeval(coco_gt, coco_dt, "bbox")
        coco_eval.params.maxDets = [1, min(10, max_detections), max_detections]
        coco_eval.evaluate()
        coco_eval.accumulate()
    # `summarize` is not used, because it requires a limit of exactly 100 detections.
    precision, recall = coco_eval.eval["precision"][..., 2], coco_eval.eval["recall"]
    return Curves(np.where(precision < 0, np.nan, precision), np.where(recall < 0, np.nan, recall))


def _to_coco(num_images: int, num_classes: int, boxes: np.ndarray, **columns: np.ndarray) -> COCO:
    # Annotation ids always start at 1, because pycocotools treats a match with annotation 0 as no match.
    columns |= {"id": np.arange(len(boxes)) + 1, "bbox": to_xywh(boxes)}
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image_id} for image_id in range(num_images)],
        "categories": [{"id": label} for label in range(num_classes)],
        "annotations": [dict(zip(columns, row, strict=True)) for row in rows],
    }
    coco.createIndex()
    return coco
