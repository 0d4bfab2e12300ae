"""BatchNorm with its activation: alone or synchronized over processes, on any device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from efficientdet import kernels
from efficientdet.kernels.batch_norm import FUSED_ACTIVATIONS, KernelBatchNormOps


@dataclass(frozen=True)
class SyncBatchInfo:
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
        self.sync_info: SyncBatchInfo | None = None

    def forward(self, x: Tensor) -> Tensor:
        together = self.sync_info
        values = (together.images if together else x.shape[0]) * x.shape[2] * x.shape[3]
        # A single value has no variance, so the running statistics stand in.
        learning = self.training and not self.frozen and values > 1
        momentum = self.momentum if self.tracking else 0.0
        native = kernels.supports(x) and self.running_mean.dtype == torch.float32 and x.shape[1] == self.num_features
        if not native and not (learning and together):
            x = F.batch_norm(
                x, self.running_mean, self.running_var, self.weight, self.bias, learning, momentum, self.eps
            )
            return self.act(x)
        fused = native and type(self.act) in FUSED_ACTIVATIONS
        steps = KernelBatchNormOps(self, self.act if fused else None) if native else TorchBatchNormOps(self)
        x = _Normalize.apply(x, self.weight, self.bias, steps, values if learning else 0, momentum, together)
        return x if fused else self.act(x)


class _Normalize(torch.autograd.Function):
    """Each direction is a sum over pixels and then one pass. Processes add up their sums in between."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, steps: KernelBatchNormOps | TorchBatchNormOps,
        values: int, momentum: float, together: SyncBatchInfo | None,
    ) -> Tensor:  # fmt: skip
        x = kernels.channels_last(x)
        sums = _added_up(steps.moments(x), together) if values else None
        y, statistics = steps.normalize(x, sums, values, momentum)
        ctx.save_for_backward(x, statistics)
        ctx.steps, ctx.values, ctx.together = steps, values, together
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, statistics), together = ctx.saved_tensors, ctx.together
        grad = kernels.channels_last(grad)
        own = ctx.steps.gradient_sums(x, grad, statistics)
        sums = _added_up(own.clone(), together) if together and ctx.values else own
        if together and together.idle:
            grad_x = torch.zeros_like(x)
        else:
            grad_x = ctx.steps.input_gradient(x, grad, statistics, sums, ctx.values)
        return grad_x, own[1], own[0], None, None, None, None


def _added_up(sums: Tensor, together: SyncBatchInfo | None) -> Tensor:
    if together:
        dist.all_reduce(sums.zero_() if together.idle else sums)
    return sums


def running_stats(module: nn.Module) -> list[Tensor]:
    """Every floating-point buffer, so that other kinds of normalization are covered too."""
    return [buffer for buffer in module.buffers() if buffer.is_floating_point()]


def batch_norms(module: nn.Module) -> list[BatchNorm]:
    return [each for each in module.modules() if isinstance(each, BatchNorm)]


class TorchBatchNormOps:
    """For synchronized training where no kernel applies."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def moments(self, x: Tensor) -> Tensor:
        variance, mean = (t.double() for t in torch.var_mean(_wide(x), (0, 2, 3), correction=0))
        return torch.stack([mean, variance + mean * mean]) * (x.numel() // x.shape[1])

    def normalize(self, x: Tensor, sums: Tensor | None, values: int, momentum: float) -> tuple[Tensor, Tensor]:
        assert sums is not None
        layer = self.layer
        mean, mean_square = sums / values
        mean, variance = mean.to(layer.weight), (mean_square - mean * mean).clamp(min=0).to(layer.weight)
        layer.running_mean.lerp_(mean, momentum)
        layer.running_var.lerp_(variance * (values / (values - 1)), momentum)
        y = F.batch_norm(x, mean, variance, layer.weight, layer.bias, False, 0.0, layer.eps)
        return y, torch.stack([mean, (variance + layer.eps).rsqrt()])

    def gradient_sums(self, x: Tensor, grad: Tensor, statistics: Tensor) -> Tensor:
        mean, inverse_std = statistics
        products = (x - mean[:, None, None]).mul_(grad).sum((0, 2, 3)) * inverse_std
        return torch.stack([grad.sum((0, 2, 3), dtype=mean.dtype), products])

    def input_gradient(self, x: Tensor, grad: Tensor, statistics: Tensor, sums: Tensor, values: int) -> Tensor:
        (mean, inverse_std), (mean_grad, mean_product) = statistics[..., None, None], (sums / values)[..., None, None]
        result = (mean - x).mul_(mean_product * inverse_std).add_(grad).sub_(mean_grad)
        return result.mul_(self.layer.weight[:, None, None] * inverse_std).to(x.dtype)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
