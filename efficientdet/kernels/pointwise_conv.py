"""1x1 convolutions in fp32, as matrix products that read the feature map in place."""

from typing import Any

import torch
from torch import Tensor

from efficientdet.kernels import call, channels_last

MIN_PIXELS = 64  # With fewer in the batch, packing the weight takes most of the time.


def pointwise_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return the (N, C', H, W) channels-last convolution of `x`, with stride 1, no padding and one group.

    Args:
        x: (N, C, H, W) float32.
        weight: (C', C, 1, 1) float32.
        bias: (C',) float32, if there is one.
    """
    return _PointwiseConv.apply(x, weight, bias)


class _PointwiseConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x = channels_last(x)
        weight = weight.contiguous()
        batch, in_channels, height, width = x.shape
        if in_channels != weight.shape[1]:
            raise ValueError(f"expected {weight.shape[1]} channels, not {in_channels}")
        shape = batch, len(weight), height, width
        y = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
        ctx.sizes = batch * height * width, in_channels, len(weight)
        call("pointwise_forward", x, *ctx.sizes, x, weight, bias, y)
        ctx.save_for_backward(x, weight)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad = channels_last(grad)
        pixels, _, out_channels = ctx.sizes
        grad_x = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = torch.empty_like(x)
            call("pointwise_input_gradient", x, *ctx.sizes, grad, weight, grad_x)
        if ctx.needs_input_grad[1]:
            grad_weight = torch.empty_like(weight)
            call("pointwise_weight_gradient", x, *ctx.sizes, x, grad, grad_weight)
        if ctx.needs_input_grad[2]:  # The kernel of squeeze-and-excitation also sums over the pixels.
            grad_bias = x.new_empty(out_channels)
            call("gating_pool", x, 1, pixels, out_channels, grad, None, grad_bias)
        return grad_x, grad_weight, grad_bias
