"""3x3 and 5x5 depthwise convolutions of stride 1 or 2, with asymmetric padding and without a padded copy."""

from typing import Any

import torch
from torch import Tensor

from efficientdet.kernels import call, channels_last


def depthwise_conv(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: tuple[int, ...]) -> Tensor:
    """Return the (N, C, H', W') depthwise convolution of `x`, in its dtype.

    Args:
        x: (N, C, H, W) float32 or bfloat16.
        weight: (C, 1, 3, 3) or (C, 1, 5, 5).
        bias: (C,), if there is one.
        stride: 1 or 2.
        padding: (top, bottom, left, right). Each is less than the kernel size.
    """
    return _DepthwiseConv.apply(x, weight.float(), None if bias is None else bias.float(), stride, padding)


def geometry_and_output(
    x: Tensor, weight: Tensor, stride: int, padding: tuple[int, ...]
) -> tuple[tuple[int, ...], Tensor]:
    """Return the C++ `GEOMETRY` arguments and an empty output tensor, for the arguments of `depthwise_conv`."""
    batch, _, in_h, in_w = x.shape
    channels, _, kernel_size, _ = weight.shape
    top, bottom, left, right = padding
    out_h = (in_h + top + bottom - kernel_size) // stride + 1
    out_w = (in_w + left + right - kernel_size) // stride + 1
    y = torch.empty(batch, channels, out_h, out_w, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
    return (batch, channels, in_h, in_w, out_h, out_w, top, left, kernel_size, stride), y


class _DepthwiseConv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: tuple[int, ...]
    ) -> Tensor:
        x = channels_last(x)
        weight = weight.contiguous()
        if x.shape[1] != len(weight):
            raise ValueError(f"expected {len(weight)} channels, not {x.shape[1]}")
        ctx.geometry, y = geometry_and_output(x, weight, stride, padding)
        call("depthwise_forward", x, *ctx.geometry, x, weight, bias, y)
        ctx.save_for_backward(x, weight)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad = channels_last(grad)
        grad_x = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = torch.empty_like(x)
            call("depthwise_input_gradient", x, *ctx.geometry, grad, weight, grad_x)
        if ctx.needs_input_grad[1]:
            grad_weight = torch.empty_like(weight)
            call("depthwise_weight_gradient", x, *ctx.geometry, x, grad, grad_weight)
        if ctx.needs_input_grad[2]:
            grad_bias = grad.sum((0, 2, 3), dtype=torch.float32)
        return grad_x, grad_weight, grad_bias, None, None
