"""Running a teacher, which is the EMA model or a fixed checkpoint. The ranks divide the images between them."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from efficientdet.common.console import Progress
from efficientdet.config.resolved_settings import ResolvedSettings
from efficientdet.evaluation.eval_loop import scored_columns
from efficientdet.evaluation.fast_coco_eval import compute_coco_scores
from efficientdet.evaluation.results import Results
from efficientdet.inference.crop_cache import CropCache
from efficientdet.inference.pipeline import Pipeline
from efficientdet.inference.torch_backend import TorchBackend
from efficientdet.inference.tta import FlipTTABackend
from efficientdet.model.efficientdet import EfficientDet
from efficientdet.training.parallel.distributed import World
from efficientdet.weights.state_dict import match_classes

MAX_VALIDATION_IMAGES = 500
_MIN_VALIDATION_SCORE = 0.05  # Lower scores add much time to NMS, and little to the mAP.


class StopRequested(Exception):
    """A signal has reached one of the ranks. Every rank raises this at the same point."""


class TeacherScore(NamedTuple):
    """How good a teacher is on the validation images."""

    class_aps: list[float | None]  # the mAP50-95 of each of the student's classes; None if it has no box
    ap50: float
    threshold: float | None  # the score threshold with the best F1
    detection_rate: float  # the fraction of the images with a detection that reaches it, counting at least one image

    def mean_ap(self, classes: np.ndarray | None = None) -> float:
        """Return the mAP50-95 over the labels that the (K,) bool `classes` selects. None selects all."""
        aps = [ap for label, ap in enumerate(self.class_aps) if ap is not None and (classes is None or classes[label])]
        return float(np.mean(aps)) if aps else 0.0


class Teacher:
    """Detects objects in whole images without augmentation, at its own input size and with its own tiles.

    Args:
        network: The teacher's weights. They are copied.
        classes: The student's class names. Detections have the student's labels.
        mirrors: Whether the outputs for an image and for its mirror image are averaged.
        settings: The settings of the run.
        world: This process's rank among all processes.
    """

    def __init__(
        self, network: EfficientDet, classes: tuple[str, ...], mirrors: bool, settings: ResolvedSettings, world: World
    ) -> None:
        self.spec = network.spec
        self._classes = classes
        self._world = world
        matches = match_classes(classes, self.spec.classes)
        self._labels = np.full(len(self.spec.classes), -1)
        self._labels[list(matches.values())] = list(matches)
        self.known_classes = np.isin(np.arange(len(classes)), self._labels)  # (K,) bool
        backend_type = FlipTTABackend if mirrors else TorchBackend
        self._pipeline = Pipeline(
            backend_type(network, torch.device(settings.device), settings.val_precision),
            batch_size=math.ceil(settings.batch_size / (world.size * settings.accumulate)),
            num_workers=settings.num_workers,
        )

    def detect(
        self, cache: CropCache, images: np.ndarray, min_score: float, should_stop: Callable[[], bool]
    ) -> Results:
        """Return the detections from `min_score` in the `images` of `cache`, on every rank.

        Raises:
            StopRequested: `should_stop()` has become true on one of the ranks.
        """
        pipeline = replace(self._pipeline, threshold=min_score)
        own = images[self._world.rank :: self._world.size].tolist()
        sizes = cache.split.sizes.astype(np.int64)
        crops = pipeline.prefetch(cache.crops, own, lambda index: 3 * int(sizes[index].prod()))
        per_image = []
        with Progress("Pseudo-labeling", len(own), delay=1) as progress:
            for _, _, detections in pipeline.detect_crops(zip(own, crops, strict=True)):
                if should_stop():
                    break
                detections = detections._replace(labels=self._labels[detections.labels])
                per_image.append(scored_columns(detections.select(detections.labels >= 0), self.spec))
                progress.advance()
        parts = self._world.all_gather(Results.from_images(own, per_image) if len(per_image) == len(own) else None)
        if any(part is None for part in parts):
            raise StopRequested
        return Results.concatenate([part for part in parts if part is not None])

    def score(self, cache: CropCache, should_stop: Callable[[], bool]) -> TeacherScore:
        """Score the teacher on evenly spaced images of the validation split in `cache`. See `detect` for the rest."""
        split = cache.split
        images = np.arange(0, len(split), math.ceil(len(split) / MAX_VALIDATION_IMAGES))
        results = self.detect(cache, images, _MIN_VALIDATION_SCORE, should_stop)
        results = replace(results, image_indices=np.searchsorted(images, results.image_indices))
        split = split.subset(np.isin(np.arange(len(split)), images))
        split = split.select_boxes(self.known_classes[split.labels])
        max_detections = self._pipeline.max_detections(split.sizes)
        scores = self._world.broadcast_from_main(
            lambda: compute_coco_scores(split, self._classes, results, max_detections)
        )
        class_aps = [scores.per_class[name]["AP"] for name in self._classes]
        num_detected = len(np.unique(results.image_indices[results.scores >= (scores.threshold or 0)]))
        rate = max(num_detected, 1) / len(images)
        return TeacherScore(class_aps, scores.summary["AP50"] or 0.0, scores.threshold, rate)
