"""The network: backbone, BiFPN and heads."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from efficientdet.model.anchors import Anchors, anchors_for
from efficientdet.model.backbone import Backbone
from efficientdet.model.bifpn import BiFPN
from efficientdet.model.heads import CLASS_PRIOR_BIAS, Head
from efficientdet.model.spec import AnchorSpec, ModelSpec


class Predictions(NamedTuple):
    logits: Tensor  # images x anchors x classes
    deltas: Tensor  # images x anchors x (ty, tx, th, tw)
    anchor_spec: AnchorSpec
    canvas: tuple[int, int]  # width, height
    grids: tuple[tuple[int, int], ...]  # each level's columns and rows

    @property
    def anchors(self) -> Anchors:
        return anchors_for(self.anchor_spec, self.canvas, self.grids, self.logits.device)


class EfficientDet(nn.Module):
    """Takes normalised images, N x 3 x H x W, of any size."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.backbone = Backbone(spec)
        self.bifpn = BiFPN(self.backbone.channels, spec.size, spec.zero_pool_padding)
        self.class_head = Head(spec.size, spec.anchors.per_cell, len(spec.classes), std=0.01, bias=CLASS_PRIOR_BIAS)
        self.box_head = Head(spec.size, spec.anchors.per_cell, 4, std=0.0, bias=0.0)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Predictions:
        levels = self.bifpn(self.backbone(images))
        return Predictions(
            self.class_head(levels),
            self.box_head(levels),
            self.spec.anchors,
            (images.shape[3], images.shape[2]),
            tuple((x.shape[3], x.shape[2]) for x in levels),
        )
