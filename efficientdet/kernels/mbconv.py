"""The expansion and the depthwise convolution of an MBConv block in one pass, for fp32 inference."""

import torch.nn.functional as F
from torch import Tensor, nn

from efficientdet.kernels import call, channels_last
from efficientdet.kernels.activation import BLOCK_ACTIVATIONS
from efficientdet.kernels.depthwise_conv import geometry_and_output

_GROUP = 48  # the channels that are computed together, as in mbconv.cpp


def pack_weight(expand: nn.Conv2d) -> Tensor:
    """Return the weight of the 1x1 convolution `expand` as (groups, in_channels, 48), padded with 0."""
    rows = F.pad(expand.weight.flatten(1), (0, 0, 0, -expand.out_channels % _GROUP))
    return rows.unflatten(0, (-1, _GROUP)).transpose(1, 2).contiguous()


def expand_and_convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, depthwise: nn.Conv2d, padding: tuple[int, ...], act: nn.Module
) -> tuple[Tensor, Tensor]:
    """Apply a 1x1 convolution and a depthwise convolution, each followed by an activation.

    Args:
        x: (N, in_channels, H, W) float32.
        weight: The weight of the 1x1 convolution, from `pack_weight`.
        bias: The (C,) bias of the 1x1 convolution.
        depthwise: The depthwise convolution.
        padding: Its (top, bottom, left, right) padding.
        act: The activation, of a type in `BLOCK_ACTIVATIONS`.

    Returns:
        The (N, C, H', W') float32 output, and its (N, C) channel means for squeeze-and-excitation.
    """
    if x.shape[1] != weight.shape[1]:
        raise ValueError(f"expected {weight.shape[1]} channels, not {x.shape[1]}")
    geometry, y = geometry_and_output(x, depthwise.weight, depthwise.stride[0], padding)
    sums = y.new_empty(y.shape[:2])
    call(
        "expansion_forward",
        x,
        *geometry,
        channels_last(x),
        x.shape[1],
        weight,
        bias,
        depthwise.weight.contiguous(),
        depthwise.bias,
        BLOCK_ACTIVATIONS[type(act)],
        y,
        sums,
    )
    return y, sums.div_(y.shape[2] * y.shape[3])
