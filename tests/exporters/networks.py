"""Untrained networks whose outputs depend on every layer."""

from dataclasses import replace

import torch

from efficientdet.model.batch_norm import batch_norms
from efficientdet.model.efficientdet import EfficientDet
from efficientdet.model.spec import ModelSpec


@torch.no_grad()
def random_network(model, backbone, **changes):
    """Its input of 100x72 gives feature maps with odd sides, and its BatchNorm statistics are those of noise."""
    torch.manual_seed(0)
    spec = replace(ModelSpec.standard(model, "abc"), backbone=backbone, image_size=(100, 72), **changes)
    network = EfficientDet(spec)
    for head in (network.class_head, network.box_head):
        head.predict.weight.normal_(0, 0.03)
    for norm in batch_norms(network):
        norm.weight.uniform_(0.3, 0.7)
        norm.bias.normal_(0.5, 0.2)
        norm.momentum = 0.9
    for weights in network.bifpn.fusion_weights():
        weights.uniform_(0.2, 1)
    network.train()(torch.randn(4, 3, 72, 100))
    return network.eval()
