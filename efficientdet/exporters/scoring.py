"""Scoring a reduced-precision export beside its checkpoint, and refusing one that has clearly lost accuracy."""

from typing import Any, NamedTuple

import numpy as np

from efficientdet.common.console import log
from efficientdet.data.index.dataset_index import Split
from efficientdet.errors import EfficientDetError
from efficientdet.evaluation import bootstrap
from efficientdet.evaluation.eval_loop import inference_on_dataset
from efficientdet.evaluation.fast_coco_eval import accumulate, match
from efficientdet.evaluation.report.diagnosis import MAX_EXPORT_LOSS
from efficientdet.evaluation.results import Results
from efficientdet.exporters.dataset import ExportDataset
from efficientdet.exporters.options import ExportOptions
from efficientdet.inference.backends import Backend
from efficientdet.inference.latency import measure_latency
from efficientdet.inference.pipeline import Pipeline, default_threshold

# Agreement counts every box that has moved, also one that fits its object no worse. So it falls faster than mAP does.
MIN_AGREEMENT = 0.8
_LATENCY_STEPS = 10


class _Run(NamedTuple):
    """What a model has done on the scored images."""

    results: Results
    max_detections: int
    cost: dict[str, float]


def score_export(
    dataset: ExportDataset, checkpoint: tuple[Backend, int], export: tuple[Backend, int]
) -> dict[str, Any]:
    """Run the `checkpoint` and the `export`, each a backend and its size in bytes, on the scored images of `dataset`.

    Returns:
        Keys of `export --json`, or nothing if there is no ground truth. "checkpoint" and "export" have the measurements
        of each. With labels, these include the mAP, and "loss" is its difference. Without, "agreement" is the export's
        mAP50-95 with the checkpoint's detections as the ground truth. Both come with a 95% interval or None.
    """
    split = dataset.mapping.split
    if not len(split):
        log.warning("The export is not scored, because there are too few images to hold one out. Add more.")
        return {}
    before = _run(dataset, *checkpoint)
    if not dataset.has_labels:
        found = before.results[before.results.scores >= default_threshold(checkpoint[0])]
        split = split.with_boxes(found.image_indices, found.boxes, found.labels)
        if not len(split.boxes):
            log.warning(
                "The export is not scored, because the checkpoint detects nothing in the %s held-out images. "
                "Calibration needs images that show its objects.",
                f"{len(split):,}",
            )
            return {}
    after = _run(dataset, *export)
    counts = bootstrap.draw_resamples(split)
    num_images = int(np.count_nonzero(split.boxes_per_image()))
    scores, resampled = _score(split, after, counts)
    if not dataset.has_labels:
        return {
            "checkpoint": before.cost,
            "export": after.cost,
            "agreement": scores["AP"],
            "agreement_interval": bootstrap.confidence_interval(scores["AP"], resampled, num_images),
        }
    baseline, resampled_baseline = _score(split, before, counts)
    loss = baseline["AP"] - scores["AP"]
    return {
        "checkpoint": baseline | before.cost,
        "export": scores | after.cost,
        "loss": loss,
        "loss_interval": bootstrap.confidence_interval(loss, resampled_baseline - resampled, num_images, lowest=-1.0),
        "caveat": dataset.caveat or None,
    }


def check_loss(comparison: dict[str, Any], options: ExportOptions) -> None:
    """Warn if the `comparison` from `score_export` is past its limit. If its whole interval is, raise an error instead.

    `options` may accept the loss.
    """
    if comparison.get("loss", 0) > MAX_EXPORT_LOSS:
        interval = comparison["loss_interval"]
        is_clear = interval is not None and interval[0] > MAX_EXPORT_LOSS
        problem = (
            f"The export has lost {with_interval(comparison['loss'], interval)} of the checkpoint's mAP50-95 of "
            f"{comparison['checkpoint']['AP']:.3f}. The limit is {MAX_EXPORT_LOSS}"
        )
    elif comparison.get("agreement", 1) < MIN_AGREEMENT:
        interval = comparison["agreement_interval"]
        is_clear = interval is not None and interval[1] < MIN_AGREEMENT
        problem = (
            f"The export's agreement with the checkpoint is only {with_interval(comparison['agreement'], interval)}. "
            f"The limit is {MIN_AGREEMENT}"
        )
    else:
        return
    advice = "Use --precision fp32"
    if options.precision == "int8":
        advice += ", or train a Lite model with its default backbone, which is designed for int8"
    if not is_clear:
        log.warning("%s, but these images are too few to be sure. Check it on more, or use --precision fp32.", problem)
    elif options.accept_loss:
        log.warning("%s.", problem)
    else:
        raise EfficientDetError(f"{problem}, so it was not written. {advice}. To write it anyway, add --accept_loss.")


def with_interval(value: float, interval: bootstrap.Interval | None) -> str:
    """Return `value` as text, with its `interval` if it has one."""
    return f"{value:.3f}" + (" (95% interval {:.3f} to {:.3f})".format(*interval) if interval else "")


def _run(dataset: ExportDataset, backend: Backend, num_bytes: int) -> _Run:
    batch_size = backend.batch_size or 1
    pipeline = Pipeline(backend, batch_size=batch_size, num_workers=dataset.num_workers)
    split = dataset.mapping.split
    results = inference_on_dataset(pipeline, dataset.mapping)
    image = split.read(0, dataset.spec.levels)[: dataset.spec.tile, : dataset.spec.tile]
    latency = measure_latency(backend, image, _LATENCY_STEPS, batch_size)  # per image or tile, from pixels to boxes
    cost = {"megabytes": num_bytes / 1e6, "milliseconds": latency.total_ms}
    return _Run(results, pipeline.max_detections(split.sizes), cost)


def _score(split: Split, run: _Run, counts: np.ndarray) -> tuple[dict[str, float], np.ndarray]:
    """Return AP and AP50 on the whole `split`, and the (S,) AP in each resample of `counts`."""
    matches = match(split, len(split.category_ids), run.results, run.max_detections)
    summary = accumulate(matches).summary()
    resampled = bootstrap.mean_over_classes(bootstrap.resampled_aps(split, matches, counts))
    return {key: summary[key] or 0.0 for key in ("AP", "AP50")}, resampled
