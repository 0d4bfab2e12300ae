"""A faster backward pass for 5x5 depthwise convolutions on x86 CPUs, for when our kernels cannot run.

oneDNN has a fast weight gradient only for depthwise filters up to 3 columns wide. So the gradient of a 5x5 filter is
put together from those of two overlapping 5x3 filters.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from efficientdet import kernels


def is_faster_for(conv: nn.Conv2d, x: Tensor) -> bool:
    """Return whether `convolve` should run the layer `conv` on the (N, C, H, W) input `x`."""
    return (
        conv.kernel_size == (5, 5)
        and not torch.compiler.is_compiling()
        and x.is_cpu
        and torch.is_grad_enabled()
        and conv.weight.requires_grad
        and conv.groups == conv.in_channels == conv.out_channels
        and conv.stride in ((1, 1), (2, 2))
        and conv.dilation == (1, 1)
        and conv.bias is None
        and x.dtype == torch.float32
        and not (torch.is_autocast_enabled("cpu") or torch.jit.is_tracing())
        and kernels.has_supported_cpu()
    )


def convolve(x: Tensor, weight: Tensor, stride: int, padding: tuple[int, int]) -> Tensor:
    """Return the (N, C, H', W') depthwise convolution of `x`.

    Args:
        x: (N, C, H, W) float32.
        weight: (C, 1, 5, 5).
        stride: 1 or 2.
        padding: The number of rows and of columns on each side.
    """
    return _Depthwise5x5.apply(x, weight, stride, padding)


class _Depthwise5x5(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int, padding: tuple[int, int]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride = stride
        ctx.padding = padding
        return F.conv2d(x, weight, None, stride, padding, 1, len(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows, columns = ctx.padding

        def gradients(grad: Tensor, x: Tensor, weight: Tensor, columns: int, wanted: list[bool]) -> list[Tensor]:
            options = [ctx.stride] * 2, [rows, columns], [1, 1], False, [0, 0], len(weight)
            return torch.ops.aten.convolution_backward(grad, x, weight, None, *options, [*wanted, False])

        grad_x = gradients(grad, x, weight, columns, [True, False])[0] if ctx.needs_input_grad[0] else None
        # A 5x3 filter has more output columns. Zeros after or before `grad` select the left or the right 5x3 filter.
        padded = F.pad(x, (columns, columns)) if columns else x
        extra = 2 // ctx.stride
        left, right = (
            gradients(F.pad(grad, zeros), padded, weight[..., :3], 0, [False, True])[1]
            for zeros in ((0, extra), (extra, 0))
        )
        return grad_x, torch.cat([left, right[..., 1:]], 3), None, None
