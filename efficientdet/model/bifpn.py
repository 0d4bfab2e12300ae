"""The bidirectional feature pyramid network (BiFPN). Feature maps are (N, C, H, W), listed from fine to coarse."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from efficientdet import kernels
from efficientdet.config.sizes import ModelSize
from efficientdet.kernels.bifpn_fusion import fuse_and_activate
from efficientdet.model.autocast import autocast_dtype
from efficientdet.model.batch_norm import BatchNorm
from efficientdet.model.layers import FastConv2d, activation_for, depthwise3x3, same_padding


class BiFPN(nn.Module):
    """Turns the backbone's three feature maps into the pyramid levels P3 to P7, or to P8 for D7x.

    Args:
        in_channels: The channel count of each backbone feature map.
        size: Gives the number of channels, layers and levels.
        zero_pool_padding: Whether max pooling pads with 0 instead of -inf.
    """

    def __init__(self, in_channels: Sequence[int], size: ModelSize, zero_pool_padding: bool) -> None:
        super().__init__()
        self.num_levels = size.num_levels
        self.pool = MaxPoolSame(zero_pool_padding)
        self.laterals = nn.ModuleList(_lateral_conv(channels, size.fpn_channels) for channels in in_channels)
        self.skip_laterals = nn.ModuleList(_lateral_conv(channels, size.fpn_channels) for channels in in_channels[1:])
        self.p6_lateral = _lateral_conv(in_channels[-1], size.fpn_channels)
        self.cells = nn.ModuleList(BiFPNLayer(size, self.pool) for _ in range(size.fpn_layers))
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                _xavier_init(module)

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        """Return a (N, fpn_channels, H, W) feature map for each level, given the backbone's `features`."""
        levels = [lateral(x) for lateral, x in zip(self.laterals, features, strict=True)]
        levels.append(self.pool(self.p6_lateral(features[-1])))
        while len(levels) < self.num_levels:
            levels.append(self.pool(levels[-1]))
        p4_p5_skips = [lateral(x) for lateral, x in zip(self.skip_laterals, features[1:], strict=True)]
        skips = [levels[0], *p4_p5_skips, *levels[3:]]
        for layer in self.cells:
            levels = skips = layer(levels, skips)
        return levels

    def fusion_weights(self) -> list[Tensor]:
        """Return the (2,) or (3,) fusion weights of every node. The list is empty for the sizes that only add."""
        return [node.fusion for node in self.modules() if isinstance(node, FusionNode) and node.fusion is not None]


class BiFPNLayer(nn.Module):
    """One top-down path and one bottom-up path, which downsamples with `pool`. Nodes are listed in running order."""

    def __init__(self, size: ModelSize, pool: nn.Module) -> None:
        super().__init__()
        self.pool = pool
        self.top_down = nn.ModuleList(
            FusionNode(2, size.fpn_channels, size.weighted_fusion, activation_for(size))
            for _ in range(size.num_levels - 1)
        )
        input_counts = [3] * (size.num_levels - 2) + [2]
        self.bottom_up = nn.ModuleList(
            FusionNode(num_inputs, size.fpn_channels, size.weighted_fusion, activation_for(size))
            for num_inputs in input_counts
        )

    def forward(self, levels: list[Tensor], skips: list[Tensor]) -> list[Tensor]:
        """Return the new `levels`. `skips` feed the bottom-up nodes, and differ from `levels` in the first layer."""
        weights = iter(normalize_fusion_weights([*self.top_down, *self.bottom_up], levels[0]))
        top_down = [levels[-1]]
        for node, x in zip(self.top_down, levels[-2::-1], strict=True):
            top_down.insert(0, node([x, top_down[0]], next(weights)))
        outputs = [top_down[0]]
        for level, node in enumerate(self.bottom_up, 1):
            intermediate = [top_down[level]] if level < len(levels) - 1 else []
            outputs.append(node([skips[level], *intermediate, self.pool(outputs[-1])], next(weights)))
        return outputs


class FusionNode(nn.Module):
    """Adds `num_inputs` feature maps of `channels` channels, then applies `act` and a separable convolution.

    If `weighted` is set, the sum has learned weights (the paper's fast normalized fusion).
    """

    def __init__(self, num_inputs: int, channels: int, weighted: bool, act: nn.Module) -> None:
        super().__init__()
        self.fusion = nn.Parameter(torch.ones(num_inputs)) if weighted else None
        self.act = act
        self.depthwise = depthwise3x3(channels)
        self.pointwise = FastConv2d(channels, channels, 1)
        self.norm = BatchNorm(channels)

    def forward(self, inputs: Sequence[Tensor], weights: Sequence[Tensor] | None) -> Tensor:
        """Fuse `inputs` into a feature map with the shape of the first. The last one is upsampled if it is smaller.

        `weights` are this node's, from `normalize_fusion_weights`.
        """
        fuse = fuse_and_activate if kernels.supports(inputs[0]) else _torch_fuse_and_activate
        return self.norm(self.pointwise(self.depthwise(fuse(inputs, weights, self.act))))


class MaxPoolSame(nn.Module):
    """3x3 max pooling with stride 2 and TensorFlow's "same" padding. It pads with -inf, or with 0 if `zero_padding`."""

    def __init__(self, zero_padding: bool) -> None:
        super().__init__()
        # ONNX Runtime 1.23 folds a padding of exactly 0 into MaxPool, which then ignores it (onnxruntime#24737).
        self.pad_value = 1e-30 if zero_padding else -math.inf

    def forward(self, x: Tensor) -> Tensor:
        """Map `x` from (N, C, H, W) to (N, C, ceil(H / 2), ceil(W / 2))."""
        if self.training and self.pad_value == -math.inf:
            # This needs no padded copy. Exports keep the explicit padding, which every runtime supports.
            return F.max_pool2d(x, 3, 2, padding=(x.shape[2] % 2, x.shape[3] % 2), ceil_mode=True)
        padding = (*same_padding(x.shape[3], 3, 2), *same_padding(x.shape[2], 3, 2))
        return F.max_pool2d(F.pad(x, padding, value=self.pad_value), 3, 2)


def normalize_fusion_weights(nodes: Sequence[Any], x: Tensor) -> Sequence[Sequence[Tensor] | None]:
    """Return the scalar weights of each `FusionNode` in `nodes`, which add up to 1, or None if the nodes only add.

    All nodes are normalized together, because on a GPU even the smallest operation costs a kernel launch.

    Args:
        nodes: The nodes.
        x: One of the feature maps that they fuse.
    """
    if nodes[0].fusion is None:
        return [None] * len(nodes)
    zero = nodes[0].fusion.detach()[:1] * 0  # Unlike `new_zeros`, this lets the ONNX exporter fold the weights.
    padded = [part for node in nodes for part in [node.fusion] + [zero] * (3 - len(node.fusion))]
    weights = torch.cat(padded).view(-1, 3).relu()
    weights = weights / (weights.sum(1, keepdim=True) + 1e-4)
    # Without this cast, the gradient of each weight would get its own. The CPU kernel reads float32 weights.
    scalars = (weights if kernels.supports(x) else weights.to(x.dtype)).flatten().unbind()
    return [scalars[3 * row : 3 * row + len(node.fusion)] for row, node in enumerate(nodes)]


def _lateral_conv(in_channels: int, out_channels: int) -> nn.Module:
    """A 1x1 convolution and a BatchNorm, from a backbone's `in_channels` to the pyramid's `out_channels`."""
    return nn.Sequential(OrderedDict(conv=FastConv2d(in_channels, out_channels, 1), norm=BatchNorm(out_channels)))


def _torch_fuse_and_activate(inputs: Sequence[Tensor], weights: Sequence[Tensor] | None, act: nn.Module) -> Tensor:
    size = inputs[0].shape[2:]
    terms = []
    for index, x in enumerate(inputs):
        x = x if weights is None else x * weights[index]  # This is cheaper before upsampling.
        terms.append(x if x.shape[2:] == size else _upsample(x, size))
    return act(sum(terms[1:], terms[0]))


def _upsample(x: Tensor, size: Sequence[int]) -> Tensor:
    # On CUDA, autocast would convert to float32 first, although this only copies values.
    with torch.autocast(x.device.type, enabled=False) if autocast_dtype(x) else nullcontext():
        return F.interpolate(x, size, mode="nearest")


def _xavier_init(conv: nn.Conv2d) -> None:
    """Like `nn.init.xavier_uniform_`, except that the fan-out of a depthwise filter is only its own kernel."""
    kernel_area = conv.kernel_size[0] * conv.kernel_size[1]
    bound = math.sqrt(6 * conv.groups / (kernel_area * (conv.in_channels + conv.out_channels)))
    nn.init.uniform_(conv.weight, -bound, bound)
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)
