"""Preparing a network for training: its loss, freezing layers, --low_memory and --compile."""

import math
from typing import Any

import torch

from efficientdet.common import device as devices
from efficientdet.common.console import log
from efficientdet.config.resolved_settings import ResolvedSettings
from efficientdet.data.dataloader import BatchLoader, sequential_requests
from efficientdet.data.dataset import CocoDataset
from efficientdet.data.transforms import Normalizer
from efficientdet.model.activation_checkpoint import apply_activation_checkpointing
from efficientdet.model.batch_norm import batch_norms
from efficientdet.model.efficientdet import EfficientDet, ModelWithLoss
from efficientdet.model.ignore import IgnoreRules
from efficientdet.model.loss import CRITERIA, Criterion

_IGNORE_RULES_OF_0_1 = {"regions": False, "whole_classes": True}  # That release did not store them.


def build_criterion(settings: ResolvedSettings, dataset: CocoDataset, saved: dict[str, Any]) -> Criterion:
    """Return the loss of `settings` for `dataset`. A run that is resumed from the state `saved` keeps its own."""
    loss = CRITERIA[settings.recipe.loss]
    rules = IgnoreRules(**saved.get("ignore_rules", _IGNORE_RULES_OF_0_1)) if saved else loss.ignore_rules
    counts = dataset.split.class_counts().tolist()
    if dataset.balances_classes and not rules.whole_classes:  # Weights would favor the rare classes a second time.
        counts = [min(count, 1) for count in counts]
    criterion = loss(counts)
    criterion.ignore_rules = rules
    criterion.anchors_per_box = settings.anchors_per_box
    return criterion


def freeze(network: EfficientDet, settings: ResolvedSettings) -> None:
    """Apply `head_only` and `freeze_bn` of `settings` to `network`."""
    for part in (network.backbone, network.bifpn, network.class_head, network.box_head):
        frozen = settings.head_only and part in (network.backbone, network.bifpn)
        part.requires_grad_(not frozen)
        for norm in batch_norms(part):
            norm.frozen = frozen or settings.freeze_bn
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
