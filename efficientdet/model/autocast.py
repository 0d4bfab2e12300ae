"""Casting all convolution weights for mixed precision at once.

Autocast casts each weight with its own operation, and each gradient with another. A fast GPU is limited by the number
of operations, so this module makes the same casts with one operation for each part of the network.
"""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from efficientdet import kernels


class _CastWeights(threading.local):
    """Each thread has its own copies, as it has its own autocast state."""

    def __init__(self) -> None:
        self.copies: dict[Tensor | None, Tensor] = {}


_cast_weights = _CastWeights()


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Return the dtype of autocast on the device of `x`, or None if it is off."""
    device_type = x.device.type
    enabled = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if enabled else None


def call_with_cast_weights(module: nn.Module, inputs: Tensor | list[Tensor]) -> Any:
    """Return `module(inputs)`. Under autocast, the float32 parameters of its convolutions are cast together first."""
    x = inputs if isinstance(inputs, Tensor) else inputs[0]
    dtype = autocast_dtype(x)
    # A compiler places the casts itself, and the CPU kernels read float32 weights.
    if dtype is None or torch.compiler.is_compiling() or torch.jit.is_tracing() or kernels.supports(x):
        return module(inputs)
    convs = [layer for layer in module.modules() if isinstance(layer, nn.Conv2d)]
    weights = [p for conv in convs for p in (conv.weight, conv.bias) if p is not None and p.dtype == torch.float32]
    previous = _cast_weights.copies
    _cast_weights.copies = dict(zip(weights, _cast_all(weights, dtype), strict=True))
    try:
        return module(inputs)
    finally:
        _cast_weights.copies = previous


def weight_and_bias(conv: nn.Conv2d, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the parameters of `conv` for the input `x`. Inside `call_with_cast_weights`, they are already cast."""
    weight, bias = conv.weight, conv.bias
    if torch.compiler.is_compiling() or not _cast_weights.copies or autocast_dtype(x) is None:
        return weight, bias
    return _cast_weights.copies.get(weight, weight), _cast_weights.copies.get(bias, bias)


def _cast_all(tensors: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    return _CastAll.apply(dtype, *tensors) if tensors else ()


class _CastAll(torch.autograd.Function):
    """Casts tensors that share one dtype. As with `Tensor.to`, a frozen or unused tensor gets no gradient."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
        copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
        torch._foreach_copy_(copies, tensors)
        ctx.source_dtype = tensors[0].dtype
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(c for c, tensor in zip(copies, tensors, strict=True) if not tensor.requires_grad))
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        cast = iter(_cast_all([grad for grad in grads if grad is not None], ctx.source_dtype))
        return None, *(None if grad is None else next(cast) for grad in grads)
