"""The dataset of a reduced-precision export: its calibration images, and its mAP beside the checkpoint's."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from efficientdet.common.console import Progress
from efficientdet.config.settings import Settings
from efficientdet.data.index.build import load_dataset
from efficientdet.data.index.dataset_index import DatasetIndex
from efficientdet.data.transforms import Resizer
from efficientdet.evaluation.eval_loop import ClassMapping, inference_on_dataset, map_classes
from efficientdet.evaluation.metrics import evaluate
from efficientdet.evaluation.stored_dataset import names_dataset, with_stored_dataset
from efficientdet.inference.backends import Backend
from efficientdet.inference.latency import measure_latency
from efficientdet.inference.pipeline import Pipeline
from efficientdet.inference.tiling import random_tiles
from efficientdet.model.spec import ModelSpec
from efficientdet.weights.checkpoint import Checkpoint

NUM_CALIBRATION_IMAGES = 128
_LATENCY_STEPS = 10


class Measurement(NamedTuple):
    """How one model does on the validation split. The fields are keys of `export --json`."""

    AP: float
    AP50: float
    megabytes: float
    milliseconds: float  # per image or tile on the CPU, from pixels to boxes


@dataclass(frozen=True, eq=False)
class ExportDataset:
    """The training and the validation split for the model `spec`."""

    spec: ModelSpec
    index: DatasetIndex
    mapping: ClassMapping  # from the model's classes to the validation split

    @classmethod
    def load(cls, values: dict[str, Any], checkpoint: Checkpoint, weights: Path) -> "ExportDataset":
        """Load the dataset that the settings `values` name, or else the one that trained `checkpoint` at `weights`."""
        strict_class_map = "class_map" in values  # The checkpoint's may name classes that other data lacks.
        values = with_stored_dataset(values, checkpoint.settings, weights, names_dataset(values))
        index = load_dataset(Settings(**values), strict_class_map=strict_class_map)
        had_obj_list = bool(checkpoint.settings.get("obj_list"))
        return cls(
            checkpoint.spec, index, map_classes(checkpoint.spec, index.splits["val"], index.classes, had_obj_list)
        )

    def calibration_batches(self, image_size: tuple[int, int]) -> Iterator[torch.Tensor]:
        """Yield random training images or tiles, letterboxed to `image_size`, each as a (1, H, W, 3) uint8 tensor."""
        split = self.index.splits["train"]
        resizer = Resizer(image_size, self.spec.mean)
        rng = np.random.default_rng(0)
        indices = rng.permutation(len(split))[:NUM_CALIBRATION_IMAGES].tolist()
        with Progress("Calibrating", len(indices)) as progress:
            for index in indices:
                image = split.read(index, self.spec.levels)
                for tile in random_tiles(image, self.spec.tile, NUM_CALIBRATION_IMAGES // len(indices), rng):
                    yield torch.from_numpy(resizer.letterbox(tile))[None]
                progress.advance()

    def measure(self, backend: Backend, num_bytes: int, agnostic_nms: bool) -> Measurement:
        """Score and time `backend`, whose model has `num_bytes`. `agnostic_nms` is on if the export has it built in."""
        batch_size = backend.batch_size or 1
        pipeline = Pipeline(backend, batch_size=batch_size, agnostic_nms=agnostic_nms)
        split = self.mapping.split
        results = inference_on_dataset(pipeline, self.mapping)
        metrics = evaluate(split, self.mapping.classes, results, pipeline.max_detections(split.sizes)).metrics
        image = split.read(0, self.spec.levels)[: self.spec.tile, : self.spec.tile]
        latency = measure_latency(backend, image, _LATENCY_STEPS, batch_size)
        return Measurement(metrics["AP"] or 0.0, metrics["AP50"] or 0.0, num_bytes / 1e6, latency.total_ms)
