"""The class and box heads."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from efficientdet.model.anchors import Anchors, get_anchors
from efficientdet.model.batch_norm import BatchNorm
from efficientdet.model.layers import depthwise3x3
from efficientdet.model.sizes import ModelSize
from efficientdet.model.spec import AnchorSpec

CLASS_PRIOR_BIAS = -math.log(99)  # every anchor starts at a score of 0.01


class SharedLayer(nn.Module):
    """One separable convolution for all levels, with a BatchNorm for each."""

    def __init__(self, size: ModelSize) -> None:
        super().__init__()
        self.depthwise = depthwise3x3(size.width)
        self.pointwise = nn.Conv2d(size.width, size.width, 1)
        self.norms = nn.ModuleList(BatchNorm(size.width, nn.SiLU()) for _ in range(size.levels))

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        return [norm(self.pointwise(self.depthwise(x))) for norm, x in zip(self.norms, levels, strict=True)]


class Head(nn.Module):
    def __init__(self, size: ModelSize, anchors_per_cell: int, outputs: int, *, std: float, bias: float) -> None:
        """`std` and `bias` start the last layer, whose channel is anchor x `outputs` + output."""
        super().__init__()
        self.outputs = outputs
        self.layers = nn.ModuleList(SharedLayer(size) for _ in range(size.head_convs))
        self.depthwise = depthwise3x3(size.width)
        self.predict = nn.Conv2d(size.width, anchors_per_cell * outputs, 1)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                last = module is self.predict
                nn.init.normal_(module.weight, std=std if last else module.weight[0].numel() ** -0.5)
                if module.bias is not None:
                    nn.init.constant_(module.bias, bias if last else 0.0)

    def forward(self, levels: list[Tensor]) -> Tensor:
        """Images x anchors x outputs."""
        for layer in self.layers:
            levels = layer(levels)
        # Joining the levels before the last layer makes it one product, whose wide result needs no copy.
        cells = torch.cat([self.depthwise(x).permute(0, 2, 3, 1).flatten(1, 2) for x in levels], 1)
        predicted = self.predict(cells.unsqueeze(1).permute(0, 3, 1, 2))
        return predicted.permute(0, 2, 3, 1).reshape(cells.shape[0], -1, self.outputs)


class HeadOutputs(NamedTuple):
    logits: Tensor  # images x anchors x classes
    deltas: Tensor  # images x anchors x (ty, tx, th, tw)
    anchor_spec: AnchorSpec
    input_size: tuple[int, int]  # width, height
    grids: tuple[tuple[int, int], ...]  # each level's columns and rows

    @property
    def anchors(self) -> Anchors:
        return get_anchors(self.anchor_spec, self.input_size, self.grids, self.logits.device)
