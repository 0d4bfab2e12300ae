"""The wide half of an inverted residual block in one pass, for inference in fp32."""

import torch.nn.functional as F
from torch import Tensor, nn

from efficientdet.kernels import call, channels_last
from efficientdet.kernels.depthwise_conv import geometry_and_result

_LANES = 16


def packed(expand: nn.Conv2d) -> Tensor:
    """A 1x1 convolution's weight, in the order in which the kernel reads it."""
    rows = F.pad(expand.weight.flatten(1), (0, 0, 0, -expand.out_channels % _LANES))
    return rows.unflatten(0, (-1, _LANES)).transpose(1, 2).contiguous()


def expand_and_convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, depthwise: nn.Conv2d, padding: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """SiLU of `depthwise` of SiLU of a 1x1 convolution, whose `weight` is `packed`; and the means of its channels."""
    if x.shape[1] != weight.shape[1]:
        raise ValueError(f"expected {weight.shape[1]} channels, not {x.shape[1]}")
    x, taps = channels_last(x), depthwise.weight.contiguous()
    geometry, y = geometry_and_result(x, taps, depthwise.stride[0], padding)
    sums = y.new_empty(y.shape[:2])
    call("expansion_forward", x, *geometry, x, x.shape[1], weight, bias, taps, depthwise.bias, y, sums)
    return y, sums.div_(y.shape[2] * y.shape[3])
