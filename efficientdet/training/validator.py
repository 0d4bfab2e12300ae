"""Validation during training. The ranks divide the images between them, and each image is scored once."""

import copy
import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from efficientdet import kernels
from efficientdet.common import device as devices
from efficientdet.common.console import Progress, log
from efficientdet.common.drawing import draw_gt_and_predictions
from efficientdet.config.resolved_settings import ResolvedSettings
from efficientdet.data.collate import Batch
from efficientdet.data.dataloader import BatchLoader, sequential_requests
from efficientdet.data.transforms import Normalizer, Resizer
from efficientdet.evaluation.fast_coco_eval import CocoScores, compute_coco_scores
from efficientdet.evaluation.results import Results
from efficientdet.inference.pipeline import DEFAULT_THRESHOLD
from efficientdet.model.anchors import decode_boxes
from efficientdet.model.batch_norm import running_stats
from efficientdet.model.efficientdet import EfficientDet, compute_losses
from efficientdet.model.fuse import fuse_for_inference
from efficientdet.model.loss import Criterion
from efficientdet.model.postprocess import postprocess, select_detections, topk_candidates
from efficientdet.model.spec import ModelSpec
from efficientdet.training.parallel.distributed import World
from efficientdet.training.tiled_validation import ValidationSet

NUM_LOGGED_IMAGES = 4
# The RMS error that rounding may cause in each output is its tolerance here, plus 10% of its standard deviation.
_TOLERANCES = {"logits": 0.05, "box offsets": 0.02, "boxes": 0.01, "best scores": 0.02, "NMS results": 0.1}

BatchDetections = list[dict[str, Tensor]]  # as `postprocess` returns them


class ValidationMode(NamedTuple):
    """The device and the precision that validation runs in."""

    device: torch.device
    precision: str

    def __str__(self) -> str:
        return f"{self.precision} on {self.device}"


REFERENCE = ValidationMode(devices.CPU, "fp32")


class ValidationResult(NamedTuple):
    """The result of a validation over all ranks."""

    scores: CocoScores
    loss: float
    num_detections: int
    images: list[Image.Image]  # for TensorBoard, on rank 0


@dataclass
class Validator:
    """Computes the mAP and the loss of a network on `dataset`, whose batches come from `loader`."""

    dataset: ValidationSet
    loader: BatchLoader
    criterion: Criterion
    settings: ResolvedSettings
    world: World
    _mode: ValidationMode | None = None  # chosen in the first validation

    def validate(self, network: EfficientDet, should_stop: Callable[[], bool]) -> ValidationResult | None:
        """Score `network`. Every rank returns None if `should_stop()` becomes true on any of them."""
        self.world.broadcast_tensors(running_stats(network))
        with nullcontext() if self.settings.device == "cpu" else kernels.disabled():  # A GPU run needs no compiler.
            self._mode = self._mode or self._choose_mode(network)
            local, samples = self._run_inference(network, self._mode, should_stop)
        parts = [part for part in self.world.all_gather(local) if part is not None]
        if len(parts) < self.world.size:
            return None
        results = Results.concatenate([part[0] for part in parts])
        loss, positives = np.sum([part[1] for part in parts], axis=0)
        spec = network.spec
        max_detections = spec.max_detections * self.dataset.max_tiles
        scores = self.world.broadcast_from_main(
            lambda: compute_coco_scores(self.dataset.split, spec.classes, results, max_detections)
        )
        images = [image for sample in samples for image in draw_batch(*sample, spec.classes, scores.threshold)]
        return ValidationResult(scores, float(loss / (positives + 1)), len(results), images[:NUM_LOGGED_IMAGES])

    def _choose_mode(self, network: EfficientDet) -> ValidationMode:
        images = self.dataset.collate([self.dataset[index] for index in range(min(2, len(self.dataset)))]).images
        wanted = ValidationMode(torch.device(self.settings.device), self.settings.val_precision)
        mode, warning = choose_validation_mode(wanted, partial(network_outputs, network, images))
        for message in dict.fromkeys(filter(None, self.world.all_gather(warning))):
            log.warning("%s", message)
        return mode

    @torch.no_grad()
    def _run_inference(
        self, network: EfficientDet, mode: ValidationMode, should_stop: Callable[[], bool]
    ) -> tuple[tuple[Results, np.ndarray] | None, list[tuple[Batch, BatchDetections]]]:
        """This rank's detections with its sums of (loss, positive anchors), and the first batches for drawing."""
        spec = network.spec
        fused = _fuse_on(mode.device, network)
        criterion = self.criterion
        if mode.device != torch.device(self.settings.device):  # Training still needs its buffers on the device.
            criterion = copy.deepcopy(criterion).to(mode.device)
        normalizer = Normalizer(spec.mean, spec.std).to(mode.device)
        resizer = Resizer(spec.image_size, spec.mean)
        image_indices = range(len(self.dataset.split))[self.world.rank :: self.world.size]
        indices = self.dataset.windows_of(image_indices)
        batch_size = math.ceil(self.settings.batch_size / (self.world.size * self.settings.accumulate))
        sums = torch.zeros(2, device=mode.device)
        results = []
        samples: list[tuple[Batch, BatchDetections]] = []
        with Progress("Validating", len(indices)) as progress:
            for batch in self.loader.batches(sequential_requests(indices, batch_size)):
                if should_stop():
                    return None, []
                on_device = batch.to(mode.device)
                with devices.autocast(*mode):
                    outputs = fused(normalizer(on_device.images))
                losses = compute_losses(criterion, outputs, on_device)
                sums += torch.stack([losses.sum(), losses.positives.float()])
                detections = postprocess(outputs, spec)
                if self.world.is_main and len(samples) * batch_size < NUM_LOGGED_IMAGES:
                    samples.append((batch.to("cpu"), detections))
                in_original_pixels = [
                    each | {"boxes": resizer.to_original(each["boxes"], size)}
                    for each, size in zip(detections, self.dataset.window_sizes[batch.indices], strict=True)
                ]
                results.append(Results.from_images(batch.indices, in_original_pixels))
                progress.advance(len(batch))
        merged = self.dataset.merge(Results.concatenate(results), image_indices, spec.nms_threshold)
        return (merged, sums.cpu().numpy()), samples


def choose_validation_mode(
    wanted: ValidationMode, outputs: Callable[[ValidationMode], dict[str, Tensor]]
) -> tuple[ValidationMode, str | None]:
    """Find a mode that agrees with fp32 on the CPU. Some drivers train correctly but give wrong results in inference.

    Args:
        wanted: The mode to try first. The fallbacks are fp32 on the same device, and then the CPU.
        outputs: Runs the network in a mode, like `network_outputs`.

    Returns:
        The mode, and a warning if it is not `wanted`.
    """
    if wanted == REFERENCE:
        return wanted, None
    expected = outputs(REFERENCE)
    failures = []
    for mode in dict.fromkeys([wanted, ValidationMode(wanted.device, "fp32"), REFERENCE]):
        if mode == REFERENCE or not (name := _first_mismatch(outputs(mode), expected)):
            break
        failures.append(f"{mode} gives different {name}")
    return mode, f"Compared with fp32 on the CPU, {' and '.join(failures)}. Validating in {mode}." if failures else None


def _fuse_on(device: torch.device, network: EfficientDet) -> EfficientDet:
    """Fusing computes new weights, so a fallback must not leave it to the device that it distrusts."""
    is_there = next(network.parameters()).device == device
    return fuse_for_inference(network if is_there else copy.deepcopy(network).to(device))


def _first_mismatch(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> str | None:
    for name, values in expected.items():
        error = (actual[name] - values).square().mean().sqrt()
        if values.isfinite().all() and not error <= _TOLERANCES[name] + 0.1 * values.std():
            return name
    return None


@torch.no_grad()
def network_outputs(network: EfficientDet, images: Tensor, mode: ValidationMode) -> dict[str, Tensor]:
    """Run `network` on `images` (N, H, W, 3) uint8 in `mode`, and return everything computed there as CPU float32."""
    spec = network.spec
    fused = _fuse_on(mode.device, network)
    with devices.autocast(*mode):
        outputs = fused(Normalizer(spec.mean, spec.std)(images.to(mode.device)))
    anchors = outputs.anchors.boxes
    anchor_sizes = (anchors[:, 2:] - anchors[:, :2]).repeat(1, 2)
    boxes, scores, labels = topk_candidates(outputs, spec)
    tensors = (
        outputs.logits,
        outputs.deltas,
        (decode_boxes(outputs.deltas, anchors) - anchors) / anchor_sizes,
        scores[:, : spec.max_detections],
        _nms_error(boxes, scores, labels, spec),
    )
    return {name: tensor.float().cpu() for name, tensor in zip(_TOLERANCES, tensors, strict=True)}


def _nms_error(boxes: Tensor, scores: Tensor, labels: Tensor, spec: ModelSpec) -> Tensor:
    """(N, 5) relative errors of the device's NMS and box voting, in each image's sums of coordinates and scores.

    Both devices get the same candidates, because each would break the many ties between bf16 scores differently.
    """

    def totals(device: torch.device) -> Tensor:
        detections = select_detections(boxes.to(device), scores.to(device), labels.to(device), spec)
        return torch.stack([torch.cat([each["boxes"], each["scores"][:, None]], 1).sum(0) for each in detections])

    expected = totals(devices.CPU)
    return (totals(boxes.device) - expected) / (expected + 1)


def draw_batch(
    batch: Batch, detections: BatchDetections, classes: tuple[str, ...], threshold: float | None
) -> list[Image.Image]:
    """Draw the ground truth beside the detections, for the first images of a batch.

    Args:
        batch: A batch on the CPU. Labels of -1 are padding.
        detections: For each image, `boxes` (K, 4) xyxy in input pixels, `scores` (K,) and `labels` (K,).
        classes: The name of each label.
        threshold: The lowest score that is drawn, or None for the default.
    """
    drawn = []
    rows = zip(batch.images, batch.boxes, batch.labels, detections, strict=True)
    for image, gt_boxes, gt_labels, each in list(rows)[:NUM_LOGGED_IMAGES]:
        keep = each["scores"] >= (threshold or DEFAULT_THRESHOLD)
        boxes, labels, scores = (each[key][keep].numpy() for key in ("boxes", "labels", "scores"))
        ground_truth = gt_boxes[gt_labels >= 0].numpy(), gt_labels[gt_labels >= 0].numpy()
        drawn.append(draw_gt_and_predictions(image.numpy(), *ground_truth, boxes, labels, scores, classes))
    return drawn
