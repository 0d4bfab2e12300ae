"""BatchNorm with its activation: alone or synchronised over processes, on any device."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from efficientdet import kernels
from efficientdet.kernels.norm import FUSED_ACTIVATIONS, NativeNorm, TensorNorm


@dataclass(frozen=True)
class Synchronised:
    """The pass that all processes are making together."""

    images: int  # over all processes
    idle: bool  # this process has none of them, and runs a stand-in to take part in the exchanges


class BatchNorm(nn.BatchNorm2d):
    weight: nn.Parameter
    running_mean: Tensor
    running_var: Tensor
    momentum: float

    def __init__(self, channels: int, act: nn.Module | None = None, eps: float = 1e-3, momentum: float = 0.1) -> None:
        super().__init__(channels, eps, momentum)
        self.act = act or nn.Identity()
        self.frozen = False  # keeps to its running statistics in training too
        self.tracking = True  # off while activations are recomputed, so that a batch counts once
        self.synchronised: Synchronised | None = None

    def forward(self, x: Tensor) -> Tensor:
        together = self.synchronised
        values = (together.images if together else x.shape[0]) * x.shape[2] * x.shape[3]
        # A single value has no variance, so the running statistics stand in.
        learning = self.training and not self.frozen and values > 1
        momentum = self.momentum if self.tracking else 0.0
        native = kernels.apply_to(x) and self.running_mean.dtype == torch.float32 and x.shape[1] == self.num_features
        if not native and not (learning and together):
            x = F.batch_norm(
                x, self.running_mean, self.running_var, self.weight, self.bias, learning, momentum, self.eps
            )
            return self.act(x)
        fused = native and type(self.act) in FUSED_ACTIVATIONS
        steps = NativeNorm(self, self.act if fused else None) if native else TensorNorm(self)
        x = _Normalise.apply(x, self.weight, self.bias, steps, values if learning else 0, momentum, together)
        return x if fused else self.act(x)


class _Normalise(torch.autograd.Function):
    """Each direction is a sum over pixels and then one pass. Processes add up their sums in between."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, steps: NativeNorm | TensorNorm,
        values: int, momentum: float, together: Synchronised | None,
    ) -> Tensor:  # fmt: skip
        x = kernels.pixels_last(x)
        sums = _added_up(steps.moments(x), together) if values else None
        y, statistics = steps.normalise(x, sums, values, momentum)
        ctx.save_for_backward(x, statistics)
        ctx.steps, ctx.values, ctx.together = steps, values, together
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, statistics), together = ctx.saved_tensors, ctx.together
        grad = kernels.pixels_last(grad)
        own = ctx.steps.gradient_sums(x, grad, statistics)
        sums = _added_up(own.clone(), together) if together and ctx.values else own
        if together and together.idle:
            grad_x = torch.zeros_like(x)
        else:
            grad_x = ctx.steps.input_gradient(x, grad, statistics, sums, ctx.values)
        return grad_x, own[1], own[0], None, None, None, None


def _added_up(sums: Tensor, together: Synchronised | None) -> Tensor:
    if together:
        dist.all_reduce(sums.zero_() if together.idle else sums)
    return sums


def running_statistics(module: nn.Module) -> list[Tensor]:
    """Every floating-point buffer, so that other kinds of normalisation are covered too."""
    return [buffer for buffer in module.buffers() if buffer.is_floating_point()]


def batch_norms(module: nn.Module) -> list[BatchNorm]:
    return [each for each in module.modules() if isinstance(each, BatchNorm)]
