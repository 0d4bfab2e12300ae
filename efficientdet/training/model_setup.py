"""Preparing a network for training: fitting it to the dataset, freezing layers, --low_memory and --compile."""

import math
from dataclasses import replace

import torch

from efficientdet.autoconfig.autoanchor import with_fitted_anchors
from efficientdet.autoconfig.input_size import with_fitted_input
from efficientdet.autoconfig.label_overlap import has_one_label_per_object
from efficientdet.common import device as devices
from efficientdet.common.console import log
from efficientdet.config.parsers import AUTO
from efficientdet.config.recipes import RECIPES
from efficientdet.config.resolved_settings import ResolvedSettings
from efficientdet.config.settings import Settings
from efficientdet.data.dataloader import BatchLoader, sequential_requests
from efficientdet.data.dataset import CocoDataset
from efficientdet.data.index.dataset_index import DatasetIndex, Split
from efficientdet.data.tiled_dataset import max_boxes_per_window
from efficientdet.data.transforms import Normalizer
from efficientdet.model.activation_checkpoint import apply_activation_checkpointing
from efficientdet.model.backbone import pretrained_config
from efficientdet.model.batch_norm import batch_norms
from efficientdet.model.efficientdet import EfficientDet, ModelWithLoss
from efficientdet.model.spec import ModelSpec

NMS_THRESHOLD_WITH_VOTING = 0.6


def fit_spec_to_dataset(spec: ModelSpec, settings: Settings, index: DatasetIndex) -> ModelSpec:
    """Adapt a new run's `spec` to the dataset `index`, wherever `settings` leave the choice open."""
    spec = fit_input(spec, settings, index.splits["train"])
    fitted = with_fitted_anchors(spec, settings, index.splits["train"].box_sizes_at(spec.image_size, spec.tile))
    if (anchors := fitted.anchors) != spec.anchors:
        ratios = ", ".join(f"{width:g}x{height:g}" for width, height in anchors.ratios)
        log.info(
            "Anchors fitted to the boxes: scale %g (was %g), ratios %s.", anchors.scale, spec.anchors.scale, ratios
        )
    max_objects = max(max_boxes_per_window(split, spec.tile) for split in index.splits.values())
    if settings.max_detections is None and max_objects > fitted.max_detections:
        fitted = replace(fitted, max_detections=100 * math.ceil(1.5 * max_objects / 100))
        part = "A tile" if spec.tile else "An image"
        log.info("%s has %d objects, so max_detections is %d.", part, max_objects, fitted.max_detections)
    voting = RECIPES[settings.recipe].box_voting
    nms_threshold = NMS_THRESHOLD_WITH_VOTING if voting and settings.nms_threshold is None else fitted.nms_threshold
    agnostic_nms = has_one_label_per_object(index.splits["train"], nms_threshold)
    fitted = fitted.with_levels(index.levels)
    return replace(fitted, box_voting=voting, nms_threshold=nms_threshold, agnostic_nms=agnostic_nms)


def fit_input(spec: ModelSpec, settings: Settings, train: Split) -> ModelSpec:
    """Return `spec` with what the values `auto` in `settings` mean for the split `train`."""
    config = pretrained_config(spec.backbone)
    if settings.image_size == AUTO and config is not None and config.fixed_input_size:
        log.info("The backbone %s has a fixed input size, so --image_size auto does not change it.", spec.backbone)
        settings = replace(settings, image_size=spec.image_size)
    fitted = with_fitted_input(spec, settings, train)
    if settings.tile == AUTO and fitted.tile is None:
        log.info("--tile auto uses no tiles, because they would not show the objects much larger than whole images do.")
    return fitted


def freeze(network: EfficientDet, settings: ResolvedSettings) -> None:
    """Apply `head_only`, `freeze_bn` and the BatchNorm momentum of `settings` to `network`."""
    for part in (network.backbone, network.bifpn, network.class_head, network.box_head):
        frozen = settings.head_only and part in (network.backbone, network.bifpn)
        part.requires_grad_(not frozen)
        for norm in batch_norms(part):
            norm.frozen = frozen or settings.freeze_bn
            norm.momentum = settings.bn_momentum
    if not settings.head_only and network.spec.backbone != network.spec.size.backbone:
        _freeze_unused_parameters(network)


def _freeze_unused_parameters(network: EfficientDet) -> None:
    """Some timm models have layers that no feature map depends on, and DDP would wait for their gradients."""
    parameters = list(network.backbone.parameters())
    features = network.backbone.eval()(network.backbone.example_input())
    gradients = torch.autograd.grad([x.sum() for x in features], parameters, allow_unused=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.requires_grad_(gradient is not None)
    network.backbone.train(network.training)


@torch.no_grad()
def calibrate_frozen_batch_norms(
    network: EfficientDet, dataset: CocoDataset, normalizer: Normalizer, settings: ResolvedSettings
) -> None:
    """Estimate the statistics of frozen BatchNorm layers that have never seen data, and so would not normalize.

    Every rank uses the same 32 images at most, so the result does not depend on the number of ranks.

    Args:
        network: The network, on its device and after `freeze`.
        dataset: The training set.
        normalizer: Converts the images to the network's input.
        settings: The settings of the run.
    """
    new = [n for n in batch_norms(network) if n.frozen and not n.running_mean.any() and n.running_var.eq(1).all()]
    if not new:
        return
    indices = range(0, len(dataset), math.ceil(len(dataset) / 32))
    requests = sequential_requests(indices, min(max(settings.batch_size, 2), 8))
    network.eval()
    for count, batch in enumerate(BatchLoader(dataset, torch.device(settings.device)).batches(requests), 1):
        for norm in new:
            norm.train().frozen = False
            norm.momentum = 1 / count  # a cumulative average
        network(normalizer(batch.images))
    for norm in new:
        norm.frozen = True
        norm.momentum = settings.bn_momentum
    network.train()


def apply_memory_and_compile_settings(model: ModelWithLoss, settings: ResolvedSettings, world_size: int) -> None:
    """Apply `low_memory` and `compile` of `settings` to `model`, which is one of `world_size` replicas."""
    device = torch.device(settings.device)
    if settings.low_memory:
        apply_activation_checkpointing(model.network)
    if not (settings.compile and _can_compile(device)):
        return
    model.criterion.compile()
    # On a CPU, the network would take many minutes to compile, and would lose our kernels.
    if settings.low_memory or device.type == "cpu":
        log.info("On a CPU or with --low_memory, --compile covers the loss only.")
        return
    # A CUDA graph overwrites its outputs, which gradient accumulation and DDP would still need.
    cuda_graphs = devices.supports_cuda_graphs(device) and settings.accumulate == 1 and world_size == 1
    model.network.compile(dynamic=False, mode="reduce-overhead" if cuda_graphs else None)


def _can_compile(device: torch.device) -> bool:
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except RuntimeError as error:
        log.warning("--compile is off, because torch cannot compile here: %s", str(error).strip().splitlines()[0])
        return False
    return True
