"""The upsampling, weighted sum and activation of a BiFPN node in one pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from efficientdet.kernels import call, channels_last
from efficientdet.kernels.activation import BLOCK_ACTIVATIONS


def fuse_and_activate(inputs: Sequence[Tensor], weights: Sequence[Tensor] | None, act: nn.Module) -> Tensor:
    """Return the activation of the weighted sum of `inputs`, with the shape and dtype of the first.

    Args:
        inputs: Two or three (N, C, H, W) feature maps. The last may be smaller, and is then upsampled.
        weights: One scalar per input, or None for a plain sum.
        act: The activation, of a type in `BLOCK_ACTIVATIONS`.
    """
    stacked = torch.ones(len(inputs)) if weights is None else torch.stack(list(weights)).float()
    act_code = BLOCK_ACTIVATIONS[type(act)]
    return _FuseAndActivate.apply(act_code, stacked, *(channels_last(x.to(inputs[0].dtype)) for x in inputs))


def _as_three(inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor | None, Tensor]:
    """The kernel always takes three tensors. The middle one may be null."""
    return inputs[0], inputs[1] if len(inputs) == 3 else None, inputs[-1]


class _FuseAndActivate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, act_code: int, weights: Tensor, *inputs: Tensor) -> Tensor:
        y = torch.empty_like(inputs[0])
        call("fusion_forward", y, *y.shape, *inputs[-1].shape[2:], *_as_three(inputs), weights, act_code, y)
        ctx.save_for_backward(weights, *inputs)
        ctx.act_code = act_code
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weights, *inputs = ctx.saved_tensors
        grad_weights, *grads = (torch.empty_like(t) for t in (weights, *inputs))
        node = (*grad.shape, *inputs[-1].shape[2:], *_as_three(inputs), weights, ctx.act_code)
        call("fusion_backward", grad, *node, channels_last(grad), *_as_three(grads), grad_weights)
        return None, grad_weights, *grads
