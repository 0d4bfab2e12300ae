"""Squeeze-and-excitation. Its backward pass reads the feature map twice, while autograd's would need eight passes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from efficientdet.kernels import call, channels_last


def squeeze_excite(x: Tensor, gate: Callable[[Tensor], Tensor]) -> Tensor:
    """Scale the channels of the (N, C, H, W) tensor `x`. `gate` maps its (N, C) float32 means to the (N, C) scales."""
    saved_gate: list[Tensor] = []  # `_Excite.forward` puts the gate here for `_Squeeze.backward`.
    x, means = _Squeeze.apply(channels_last(x), saved_gate)
    return _Excite.apply(x, gate(means).float().contiguous(), saved_gate)


def _sum_pixels(a: Tensor, b: Tensor | None) -> Tensor:
    """Return the (N, C) float32 sums over the pixels of `a`, or of `a * b`."""
    sums = a.new_empty(a.shape[:2], dtype=torch.float32)
    call("gating_pool", a, len(a), a.shape[2] * a.shape[3], a.shape[1], a, b, sums)
    return sums


def _scale_channels(x: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
    """Return `x * scale + shift`, where `scale` and `shift` are (N, C) float32."""
    result = torch.empty_like(x)
    call("gating_scale", x, len(x), x.shape[2] * x.shape[3], x.shape[1], x, scale, shift, result)
    return result


class _Squeeze(torch.autograd.Function):
    """Also passes `x` on to `_Excite`, so that both parts of its gradient arrive here and are added in one pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, saved_gate: list[Tensor]) -> tuple[Tensor, Tensor]:
        ctx.saved_gate = saved_gate
        return x.view_as(x), _sum_pixels(x, None).div_(x.shape[2:].numel())

    @staticmethod
    def backward(ctx: Any, ungated_grad: Tensor, grad_means: Tensor) -> tuple[Tensor, None]:
        grad_per_pixel = (grad_means / ungated_grad.shape[2:].numel()).contiguous()
        return _scale_channels(ungated_grad, ctx.saved_gate[0], grad_per_pixel), None


class _Excite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, saved_gate: list[Tensor]) -> Tensor:
        saved_gate.append(gate.detach())
        ctx.save_for_backward(x)
        return _scale_channels(x, gate, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        grad = channels_last(grad)
        return grad, _sum_pixels(grad, ctx.saved_tensors[0]), None  # `_Squeeze` multiplies `grad` by the gate.
