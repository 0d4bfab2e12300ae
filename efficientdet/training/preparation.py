"""Setting a network up for a run: what is frozen, recomputed and compiled."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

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
    if not settings.compile:
        return
    compiled: list[nn.Module] = [model.criterion]
    if settings.low_memory:
        log.info("With --low_memory, --compile covers the loss only.")
    elif device.type == "cpu":
        compiled += model.network.bifpn.cells  # they share one graph; the whole network would take many minutes
    else:
        # A CUDA graph reuses its output memory, which a second pass or an exchange between processes would still need.
        captured = devices.has_graph_capture(device) and settings.accumulate == 1 and processes == 1
        model.network.compile(dynamic=False, mode="reduce-overhead" if captured else None)
    for module in compiled:
        module.compile()
    # With no compiler at hand, torch then says so and runs the plain code.
    torch._dynamo.config.suppress_errors = True
