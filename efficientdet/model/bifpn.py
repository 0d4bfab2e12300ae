"""The bidirectional feature pyramid."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from efficientdet import kernels
from efficientdet.kernels.bifpn_fusion import fuse_and_activate
from efficientdet.model.batch_norm import BatchNorm
from efficientdet.model.layers import depthwise3x3, same_padding
from efficientdet.model.sizes import ModelSize


class Lateral(nn.Module):
    """Brings a backbone feature to the pyramid's width."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, width, 1)
        self.norm = BatchNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x))


class Pool(nn.Module):
    """Halves a map with a 3x3 maximum and "same" padding."""

    def __init__(self, zero_padding: bool) -> None:
        super().__init__()
        self.fill = 0.0 if zero_padding else -math.inf

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = same_padding(x.shape[2], 3, 2), same_padding(x.shape[3], 3, 2)
        return F.max_pool2d(F.pad(x, (*columns, *rows), value=self.fill), 3, 2)


class Node(nn.Module):
    """Fuses maps into one of the first's size, then applies SiLU and a separable convolution."""

    def __init__(self, inputs: int, width: int, weighted: bool) -> None:
        super().__init__()
        self.fusion = nn.Parameter(torch.ones(inputs)) if weighted else None
        self.depthwise = depthwise3x3(width)
        self.pointwise = nn.Conv2d(width, width, 1)
        self.norm = BatchNorm(width)

    def forward(self, *maps: Tensor) -> Tensor:
        weights = None
        if self.fusion is not None:
            weights = self.fusion.relu()
            weights = weights / (weights.sum() + 1e-4)
        fused = fuse_and_activate(maps, weights) if kernels.supports(maps[0]) else _fuse_and_activate(maps, weights)
        return self.norm(self.pointwise(self.depthwise(fused)))


def _fuse_and_activate(maps: Sequence[Tensor], weights: Tensor | None) -> Tensor:
    size, terms = maps[0].shape[2:], []
    for place, x in enumerate(maps):
        x = x if weights is None else x * weights[place]  # before upsampling, where the map is small
        terms.append(x if x.shape[2:] == size else F.interpolate(x, size, mode="nearest").to(x.dtype))
    return F.silu(sum(terms[1:], terms[0]))


class Cell(nn.Module):
    """One pass down the pyramid and one back up. Both lists of nodes are in the order in which they run."""

    def __init__(self, size: ModelSize, pool: Pool) -> None:
        super().__init__()
        self.pool = pool
        self.top_down = nn.ModuleList(Node(2, size.width, size.weighted_fusion) for _ in range(size.levels - 1))
        inputs = [3] * (size.levels - 2) + [2]
        self.bottom_up = nn.ModuleList(Node(count, size.width, size.weighted_fusion) for count in inputs)

    def forward(self, levels: list[Tensor], skips: list[Tensor]) -> list[Tensor]:
        """`skips` feed the bottom-up nodes. They differ from `levels` in the first cell only."""
        down = [levels[-1]]
        for node, level in zip(self.top_down, levels[-2::-1], strict=True):
            down.insert(0, node(level, down[0]))
        up = [down[0]]
        for place, node in enumerate(self.bottom_up, 1):
            middle = [down[place]] if place < len(levels) - 1 else []
            up.append(node(skips[place], *middle, self.pool(up[-1])))
        return up


class BiFPN(nn.Module):
    def __init__(self, channels: Sequence[int], size: ModelSize, zero_pool_padding: bool) -> None:
        super().__init__()
        self.levels = size.levels
        self.pool = Pool(zero_pool_padding)
        self.laterals = nn.ModuleList(Lateral(count, size.width) for count in channels)
        self.skip_laterals = nn.ModuleList(Lateral(count, size.width) for count in channels[1:])
        self.p6_lateral = Lateral(channels[-1], size.width)
        self.cells = nn.ModuleList(Cell(size, self.pool) for _ in range(size.cells))
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                _glorot(module)

    def fusion_weights(self) -> list[Tensor]:
        return [node.fusion for node in self.modules() if isinstance(node, Node) and node.fusion is not None]

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        levels = [lateral(x) for lateral, x in zip(self.laterals, features, strict=True)]
        levels.append(self.pool(self.p6_lateral(features[-1])))
        while len(levels) < self.levels:
            levels.append(self.pool(levels[-1]))
        second = [lateral(x) for lateral, x in zip(self.skip_laterals, features[1:], strict=True)]
        skips = [levels[0], *second, *levels[3:]]
        for cell in self.cells:
            levels = skips = cell(levels, skips)
        return levels


def _glorot(conv: nn.Conv2d) -> None:
    """As torch's xavier_uniform_, except that a depthwise filter's fan-out is its own taps only."""
    taps = conv.kernel_size[0] * conv.kernel_size[1]
    limit = math.sqrt(6 * conv.groups / (taps * (conv.in_channels + conv.out_channels)))
    nn.init.uniform_(conv.weight, -limit, limit)
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)
