"""BatchNorm with a built-in activation. It can be frozen, or synchronized across processes (SyncBN) on any device."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from efficientdet import kernels
from efficientdet.kernels.activation import FUSED_ACTIVATIONS
from efficientdet.kernels.batch_norm import KernelBatchNormOps
from efficientdet.model.memory_format import contiguous_if_required


@dataclass(frozen=True)
class SyncBatchInfo:
    """The batch that all processes normalize together."""

    batch_size: int  # summed over all processes
    is_dummy: bool  # This process has no images, and runs a dummy batch only to take part in the all-reduces.


class BatchNorm(nn.BatchNorm2d):
    """`nn.BatchNorm2d` followed by an activation. It is synchronized while `sync_info` is set.

    Args:
        channels: The number of channels.
        act: The activation, if there is one.
        eps: As in `nn.BatchNorm2d`.
        momentum: As in `nn.BatchNorm2d`.
    """

    weight: nn.Parameter
    running_mean: Tensor
    running_var: Tensor
    momentum: float

    def __init__(self, channels: int, act: nn.Module | None = None, eps: float = 1e-3, momentum: float = 0.1) -> None:
        super().__init__(channels, eps, momentum)
        self.act = act or nn.Identity()
        self.frozen = False  # A frozen layer uses its running statistics in training too.
        self.sync_info: SyncBatchInfo | None = None

    def forward(self, x: Tensor) -> Tensor:
        """Normalize and activate the (N, C, H, W) feature map `x`."""
        count = (self.sync_info.batch_size if self.sync_info else x.shape[0]) * x.shape[2] * x.shape[3]
        # A single value has no variance, so it is normalized with the running statistics.
        use_batch_stats = self.training and not self.frozen and count > 1
        on_kernel = kernels.supports(x) and self.running_mean.dtype == torch.float32 and x.shape[1] == self.num_features
        if not on_kernel and not (use_batch_stats and self.sync_info):
            x = contiguous_if_required(x)
            running = self.running_mean, self.running_var
            return self.act(F.batch_norm(x, *running, self.weight, self.bias, use_batch_stats, self.momentum, self.eps))
        if self.sync_info and self._has_cuda_sync_kernels(x):
            return self.act(_CudaSyncBatchNorm.apply(x, self.weight, self.bias, self, self.sync_info.is_dummy))
        fuse_act = on_kernel and type(self.act) in FUSED_ACTIVATIONS
        ops = KernelBatchNormOps(self, self.act if fuse_act else None) if on_kernel else TorchBatchNormOps(self)
        x = _BatchNormFunction.apply(
            x, self.weight, self.bias, ops, count if use_batch_stats else 0, self.momentum, self.sync_info
        )
        return x if fuse_act else self.act(x)

    def _has_cuda_sync_kernels(self, x: Tensor) -> bool:
        # torch.compile fuses the operations of `TorchBatchNormOps`, which it cannot do with those kernels.
        return x.is_cuda and self.running_mean.dtype == torch.float32 and not torch.compiler.is_compiling()


def batch_norms(module: nn.Module) -> list[BatchNorm]:
    """Return the `BatchNorm` layers in `module`."""
    return [layer for layer in module.modules() if isinstance(layer, BatchNorm)]


def running_stats(module: nn.Module) -> list[Tensor]:
    """Return every floating-point buffer of `module`, so that other kinds of normalization are included."""
    return [buffer for buffer in module.buffers() if buffer.is_floating_point()]


@dataclass
class TorchBatchNormOps:
    """The steps of `KernelBatchNormOps` in PyTorch operations, for SyncBN where no fused kernels can run.

    The arguments and shapes are the same, but the activation is never included.
    """

    layer: BatchNorm

    def moments(self, x: Tensor) -> Tensor:
        """Return each channel's sum and sum of squares."""
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        variance, mean = (t.double() for t in torch.var_mean(x, (0, 2, 3), correction=0))
        return torch.stack([mean, variance + mean * mean]) * (x.numel() // x.shape[1])

    def normalize(self, x: Tensor, sums: Tensor | None, count: int, momentum: float) -> tuple[Tensor, Tensor]:
        """Return the output and the batch statistics, and update the running statistics."""
        assert sums is not None
        mean, mean_square = sums / count
        variance = (mean_square - mean * mean).clamp(min=0).to(self.layer.weight)
        mean = mean.to(self.layer.weight)
        self.layer.running_mean.lerp_(mean, momentum)
        self.layer.running_var.lerp_(variance * (count / (count - 1)), momentum)
        y = F.batch_norm(x, mean, variance, self.layer.weight, self.layer.bias, False, 0.0, self.layer.eps)
        return y, torch.stack([mean, (variance + self.layer.eps).rsqrt()])

    def gradient_sums(self, x: Tensor, grad: Tensor, stats: Tensor) -> Tensor:
        """Return the gradients of the bias and the weight."""
        mean, inverse_std = stats
        grad_weight = (x - mean[:, None, None]).mul_(grad).sum((0, 2, 3)) * inverse_std
        return torch.stack([grad.sum((0, 2, 3), dtype=mean.dtype), grad_weight])

    def input_gradient(self, x: Tensor, grad: Tensor, stats: Tensor, sums: Tensor, count: int) -> Tensor:
        """Return the gradient of `x`."""
        mean, inverse_std = stats[..., None, None]
        mean_grad, mean_product = (sums / count)[..., None, None]
        grad_x = (mean - x).mul_(mean_product * inverse_std).add_(grad).sub_(mean_grad)
        return grad_x.mul_(self.layer.weight[:, None, None] * inverse_std).to(x.dtype)


class _BatchNormFunction(torch.autograd.Function):
    """Forward and backward each sum over the pixels, all-reduce the sums, and then make one elementwise pass.

    `count` is the number of values per channel on all processes, or 0 to use the running statistics.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        ops: KernelBatchNormOps | TorchBatchNormOps,
        count: int,
        momentum: float,
        sync_info: SyncBatchInfo | None,
    ) -> Tensor:
        x = kernels.channels_last(x)
        sums = _all_reduce(ops.moments(x), sync_info) if count else None
        y, stats = ops.normalize(x, sums, count, momentum)
        ctx.save_for_backward(x, stats)
        ctx.ops = ops
        ctx.count = count
        ctx.sync_info = sync_info
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, stats = ctx.saved_tensors
        grad = kernels.channels_last(grad)
        local_sums = ctx.ops.gradient_sums(x, grad, stats)
        sums = _all_reduce(local_sums.clone(), ctx.sync_info) if ctx.sync_info and ctx.count else local_sums
        is_dummy = ctx.sync_info and ctx.sync_info.is_dummy
        grad_x = torch.zeros_like(x) if is_dummy else ctx.ops.input_gradient(x, grad, stats, sums, ctx.count)
        return grad_x, local_sums[1], local_sums[0], None, None, None, None


class _CudaSyncBatchNorm(torch.autograd.Function):
    """SyncBN with the fused CUDA kernels of `nn.SyncBatchNorm`.

    That layer itself makes the host wait for the device in every call, to drop the ranks that have no images. Here such
    a rank reports the statistics of its dummy batch with a count of 0. The kernel that merges the statistics accepts
    that from any rank but the first, which gets an image before any other does.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, layer: BatchNorm, is_dummy: bool) -> Tensor:
        x = kernels.channels_last(x)
        channels = x.shape[1]
        mean, inverse_std = torch.batch_norm_stats(x, layer.eps)
        count = mean.new_full((1,), 0 if is_dummy else x.numel() // channels)
        # Each rank fills its own row, so the all-reduce gathers the rows, with NCCL and with gloo.
        table = mean.new_zeros(dist.get_world_size(), 2 * channels + 1)
        torch.cat([mean, inverse_std, count], out=table[dist.get_rank()])
        dist.all_reduce(table)
        means, inverse_stds, counts = table.split([channels, channels, 1], 1)
        counts = counts.flatten().contiguous()
        mean, inverse_std = torch.batch_norm_gather_stats_with_counts(
            x, means, inverse_stds, layer.running_mean, layer.running_var, layer.momentum, layer.eps, counts
        )
        ctx.save_for_backward(x, weight, mean, inverse_std, counts)
        ctx.is_dummy = is_dummy
        return torch.batch_norm_elemt(x, weight, bias, mean, inverse_std, layer.eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_std, counts = ctx.saved_tensors
        arguments = kernels.channels_last(grad), x, mean, inverse_std, weight
        *local_sums, grad_weight, grad_bias = torch.batch_norm_backward_reduce(*arguments, True, True, True)
        sums = torch.stack(local_sums)
        dist.all_reduce(sums.zero_() if ctx.is_dummy else sums)
        if ctx.is_dummy:
            return torch.zeros_like(x), grad_weight, grad_bias, None, None
        grad_x = torch.batch_norm_backward_elemt(*arguments, sums[0], sums[1], counts.int())
        return grad_x, grad_weight, grad_bias, None, None


def _all_reduce(sums: Tensor, sync_info: SyncBatchInfo | None) -> Tensor:
    if sync_info:
        dist.all_reduce(sums.zero_() if sync_info.is_dummy else sums)
    return sums
