"""Starting weights with which a new BiFPN and new heads learn sooner."""

import torch
from torch import nn

from efficientdet.model.bifpn import Node
from efficientdet.model.heads import Head, SharedLayer
from efficientdet.model.network import EfficientDet

NOISE = 0.1  # of a filter's norm
OTHER_INPUTS = 0.25  # a node's weight for them, beside 1 for its own level


@torch.no_grad()
def start_near_identity(network: EfficientDet) -> None:
    """Let the backbone's features reach the predictions from the first step.

    Dozens of convolutions lie between the two, with no residual connection, and random ones scramble what passes.
    """
    for module in network.modules():
        if isinstance(module, Node | SharedLayer | Head):
            _with_noise(module.depthwise)[:, 0, 1, 1] += 1
        if isinstance(module, Node | SharedLayer):
            _with_noise(module.pointwise)[:, :, 0, 0].diagonal().add_(1)
        if isinstance(module, Node) and module.fusion is not None:
            module.fusion[1:] = OTHER_INPUTS


def _with_noise(conv: nn.Conv2d) -> torch.Tensor:
    return conv.weight.normal_(0, NOISE * conv.weight[0].numel() ** -0.5)
