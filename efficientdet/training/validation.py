"""Scoring during training. Processes share the images, and each image is scored once."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from efficientdet import device as devices
from efficientdet.console import Progress, log
from efficientdet.data.batches import Batch
from efficientdet.data.dataset import CocoDataset
from efficientdet.data.loader import Loader, in_order
from efficientdet.data.transforms import Normalizer
from efficientdet.drawing import truth_beside_predictions
from efficientdet.evaluation.results import Results
from efficientdet.evaluation.scoring import Scores, score
from efficientdet.inference.pipeline import USUAL_THRESHOLD
from efficientdet.model.decoding import postprocess
from efficientdet.model.folding import for_inference
from efficientdet.model.loss import Criterion
from efficientdet.model.network import EfficientDet
from efficientdet.model.norm import running_statistics
from efficientdet.model.with_loss import measure
from efficientdet.training.agreement import Mode, network_outputs, trusted_mode
from efficientdet.training.world import World

PICTURES = 4


@dataclass(frozen=True)
class Validation:
    scores: Scores
    loss: float
    detections: int
    pictures: list[Image.Image]


class Validator:
    def __init__(
        self, dataset: CocoDataset, loader: Loader, criterion: Criterion, batch_size: int, mode: Mode, world: World
    ) -> None:
        self._dataset, self._loader, self._criterion, self._world = dataset, loader, criterion, world
        self._requests = in_order(range(len(dataset))[world.rank :: world.size], batch_size)
        self._mode, self._mode_is_checked = mode, False

    def __call__(self, network: EfficientDet, stopping: Callable[[], bool]) -> Validation | None:
        """None, in every process, if one of them was asked to stop."""
        self._world.copy_from_main(running_statistics(network))
        self._check_mode(network)
        own, shown = self._detect(network, stopping)
        parts = [part for part in self._world.collect(own) if part is not None]
        if len(parts) < self._world.size:
            return None
        results = Results.concatenate([part[0] for part in parts])
        loss, positives = np.sum([part[1] for part in parts], axis=0)
        split, spec = self._dataset.split, network.spec
        scores = self._world.from_main(lambda: score(split, spec.classes, results, spec.max_detections))
        pictures = [picture for each in shown for picture in draw(*each, spec.classes, scores.threshold)]
        return Validation(scores, float(loss / (positives + 1)), len(results), pictures[:PICTURES])

    def _check_mode(self, network: EfficientDet) -> None:
        if self._mode_is_checked:
            return
        images = self._dataset.collate([self._dataset[index] for index in range(min(2, len(self._dataset)))]).images
        self._mode, notice = trusted_mode(self._mode, partial(network_outputs, network, images))
        self._mode_is_checked = True
        for each in dict.fromkeys(filter(None, self._world.collect(notice))):
            log.warning("%s", each)

    @torch.no_grad()
    def _detect(
        self, network: EfficientDet, stopping: Callable[[], bool]
    ) -> tuple[tuple[Results, np.ndarray] | None, list[tuple[Batch, list[dict[str, Tensor]]]]]:
        (device, precision), spec, resizer = self._mode, network.spec, self._dataset.resizer
        assert resizer is not None
        ready, normalizer = for_inference(network).to(device), Normalizer(spec.mean, spec.std).to(device)
        parts, sums = [], torch.zeros(2, device=device)
        shown: list[tuple[Batch, list[dict[str, Tensor]]]] = []
        with Progress("Validating", sum(len(request.indices) for request in self._requests)) as progress:
            for batch in self._loader.batches(self._requests):
                if stopping():
                    return None, []
                images, boxes, labels = batch.to(device).tensors()
                with devices.autocast(device, precision):
                    predictions = ready(normalizer(images))
                losses = measure(self._criterion, predictions, boxes, labels)
                sums += torch.stack([losses.classification + losses.box, losses.positives.float()])
                found = postprocess(predictions, spec)
                if self._world.is_main and sum(len(each) for each, _ in shown) < PICTURES:
                    shown.append((batch.to("cpu"), found))
                sizes = self._dataset.split.sizes[batch.indices]
                restored = [
                    f | {"boxes": resizer.to_original(f["boxes"], s)} for f, s in zip(found, sizes, strict=True)
                ]
                parts.append(Results.from_images(batch.indices, restored))
                progress.advance(len(batch))
        return (Results.concatenate(parts), sums.cpu().numpy()), shown


def draw(
    batch: Batch, found: list[dict[str, Tensor]], classes: tuple[str, ...], threshold: float | None
) -> list[Image.Image]:
    """The first images of a batch on the CPU, each with its truth beside its detections."""
    pictures = []
    for pixels, boxes, labels, each in list(zip(*batch.tensors(), found, strict=True))[:PICTURES]:
        real, sure = labels >= 0, each["scores"] >= (threshold or USUAL_THRESHOLD)
        truth = boxes[real].numpy(), labels[real].numpy()
        detected_boxes, detected_labels, scores = (each[key][sure].numpy() for key in ("boxes", "labels", "scores"))
        pictures.append(
            truth_beside_predictions(pixels.numpy(), *truth, detected_boxes, detected_labels, scores, classes)
        )
    return pictures
