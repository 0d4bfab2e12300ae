"""Setting a network up for a run: what is frozen, recomputed and compiled."""

from collections.abc import Iterable

import torch
from torch import Tensor

from efficientdet import device as devices
from efficientdet.config.settings import Settings
from efficientdet.console import log
from efficientdet.model.network import EfficientDet
from efficientdet.model.norm import batch_norms
from efficientdet.model.recompute import recompute_activations
from efficientdet.model.with_loss import ModelWithLoss


def freeze(network: EfficientDet, settings: Settings, momentum: float) -> None:
    for part in (network.backbone, network.bifpn, network.class_head, network.box_head):
        fixed = settings.head_only and part in (network.backbone, network.bifpn)
        part.requires_grad_(not fixed)
        for norm in batch_norms(part):
            norm.frozen, norm.momentum = fixed or bool(settings.freeze_bn), momentum
    if not settings.head_only and network.spec.backbone != network.spec.size.backbone:
        _freeze_unused(network)


def _freeze_unused(network: EfficientDet) -> None:
    """Some of timm's models keep layers that no feature depends on, and DDP would wait for their gradients."""
    parameters = list(network.backbone.parameters())
    features = network.backbone.eval()(network.backbone.probe())
    reached = torch.autograd.grad([x.sum() for x in features], parameters, allow_unused=True)
    for parameter, gradient in zip(parameters, reached, strict=True):
        parameter.requires_grad_(gradient is not None)
    network.backbone.train(network.training)


@torch.no_grad()
def calibrate_new_norms(network: EfficientDet, batches: Iterable[Tensor]) -> None:
    """Measure the statistics of frozen BatchNorms that have never seen data: as they are, they normalise nothing."""
    new = [n for n in batch_norms(network) if n.frozen and not n.running_mean.any() and n.running_var.eq(1).all()]
    if not new:
        return
    momentum = new[0].momentum
    network.eval()
    for count, images in enumerate(batches, 1):
        for norm in new:
            norm.training, norm.frozen, norm.momentum = True, False, 1 / count
        network(images)
    for norm in new:
        norm.frozen, norm.momentum = True, momentum
    network.train()


def speed_up_or_slim_down(model: ModelWithLoss, settings: Settings, device: torch.device, processes: int) -> None:
    if settings.low_memory:
        recompute_activations(model.network)
    if not (settings.compile and _can_compile(device)):
        return
    model.criterion.compile()
    if settings.low_memory or device.type == "cpu":  # where the network would take many minutes, and lose its kernels
        log.info("On a CPU or with --low_memory, --compile covers the loss only.")
        return
    # A CUDA graph reuses its output memory, which a second pass or an exchange between processes would still need.
    captured = devices.has_graph_capture(device) and settings.accumulate == 1 and processes == 1
    model.network.compile(dynamic=False, mode="reduce-overhead" if captured else None)


def _can_compile(device: torch.device) -> bool:
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except RuntimeError as error:
        log.warning("--compile is off, because torch cannot compile here: %s", str(error).strip().splitlines()[0])
        return False
    return True
