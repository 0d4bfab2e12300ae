"""A BiFPN node's upsampling, weighted sum and SiLU in one pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from efficientdet.kernels import call, channels_last


def fuse_and_activate(maps: Sequence[Tensor], weights: Tensor | None) -> Tensor:
    """Two or three maps of one size, except that the last may be smaller."""
    weights = torch.ones(len(maps)) if weights is None else weights.float()
    return _Fuse.apply(weights, *(channels_last(x.to(maps[0].dtype)) for x in maps))


def _slots(maps: Sequence[Tensor]) -> tuple[Tensor, Tensor | None, Tensor]:
    return maps[0], maps[1] if len(maps) == 3 else None, maps[-1]


class _Fuse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, *maps: Tensor) -> Tensor:
        y = torch.empty_like(maps[0])
        call("fusion_forward", y, *y.shape, *maps[-1].shape[2:], *_slots(maps), weights, y)
        ctx.save_for_backward(weights, *maps)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        weights, *maps = ctx.saved_tensors
        grad_weights, *grads = (torch.empty_like(t) for t in (weights, *maps))
        node = (*grad.shape, *maps[-1].shape[2:], *_slots(maps), weights)
        call("fusion_backward", grad, *node, channels_last(grad), *_slots(grads), grad_weights)
        return grad_weights, *grads
