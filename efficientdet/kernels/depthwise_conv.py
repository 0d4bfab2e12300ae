"""3x3 and 5x5 depthwise convolutions of stride 1 or 2, with uneven padding and no padded copy."""

from typing import Any

import torch
from torch import Tensor

from efficientdet.kernels import call, channels_last


def depthwise_conv(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: tuple[int, ...]) -> Tensor:
    """`padding` is top, bottom, left, right, each less than the kernel's side."""
    return _Depthwise.apply(x, weight.float(), None if bias is None else bias.float(), stride, padding)


def geometry_and_result(
    x: Tensor, weight: Tensor, stride: int, padding: tuple[int, ...]
) -> tuple[tuple[int, ...], Tensor]:
    """A kernel's GEOMETRY arguments, and an empty map for its result."""
    (images, _, height, width), (channels, _, kernel, _), (top, bottom, left, right) = x.shape, weight.shape, padding
    rows, columns = (height + top + bottom - kernel) // stride + 1, (width + left + right - kernel) // stride + 1
    y = torch.empty(images, channels, rows, columns, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
    return (images, channels, height, width, rows, columns, top, left, kernel, stride), y


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: tuple[int, ...]
    ) -> Tensor:
        x, weight = channels_last(x), weight.contiguous()
        if x.shape[1] != len(weight):
            raise ValueError(f"expected {len(weight)} channels, not {x.shape[1]}")
        ctx.geometry, y = geometry_and_result(x, weight, stride, padding)
        call("depthwise_forward", x, *ctx.geometry, x, weight, bias, y)
        ctx.save_for_backward(x, weight)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), grad = ctx.saved_tensors, channels_last(grad)
        grad_x = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            call("depthwise_input_gradient", x, *ctx.geometry, grad, weight, grad_x := torch.empty_like(x))
        if ctx.needs_input_grad[1]:
            call("depthwise_weight_gradient", x, *ctx.geometry, x, grad, grad_weight := torch.empty_like(weight))
        if ctx.needs_input_grad[2]:
            grad_bias = grad.sum((0, 2, 3), dtype=torch.float32)
        return grad_x, grad_weight, grad_bias, None, None
