"""Squeeze-and-excite, whose backward pass reads the large map twice where autograd's would go over it eight times."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from efficientdet.kernels import call, channels_last


def squeeze_excite(x: Tensor, gate: Callable[[Tensor], Tensor]) -> Tensor:
    """`x` times `gate` of its means, which are images x channels in fp32."""
    gates: list[Tensor] = []
    same_x, means = _Squeeze.apply(channels_last(x), gates)
    return _Excite.apply(same_x, gate(means).float().contiguous(), gates)


def _pooled(a: Tensor, b: Tensor | None) -> Tensor:
    sums = a.new_empty(a.shape[:2], dtype=torch.float32)
    call("gating_pool", a, len(a), a.shape[2] * a.shape[3], a.shape[1], a, b, sums)
    return sums


def _scaled(x: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
    result = torch.empty_like(x)
    call("gating_scale", x, len(x), x.shape[2] * x.shape[3], x.shape[1], x, scale, shift, result)
    return result


class _Squeeze(torch.autograd.Function):
    """Passes `x` on to `_Excite`, so that both routes of its gradient arrive here and are joined in one pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gates: list[Tensor]) -> tuple[Tensor, Tensor]:
        ctx.gates, ctx.pixels = gates, x.shape[2] * x.shape[3]
        return x.view_as(x), _pooled(x, None).div_(ctx.pixels)

    @staticmethod
    def backward(ctx: Any, ungated_grad: Tensor, grad_means: Tensor) -> tuple[Tensor, None]:
        return _scaled(ungated_grad, ctx.gates[0], (grad_means / ctx.pixels).contiguous()), None


class _Excite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, gates: list[Tensor]) -> Tensor:
        gates.append(gate.detach())
        ctx.save_for_backward(x)
        return _scaled(x, gate, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        grad = channels_last(grad)
        return grad, _pooled(grad, ctx.saved_tensors[0]), None  # `_Squeeze` multiplies `grad` by the gate
