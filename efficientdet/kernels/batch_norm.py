"""The four steps of BatchNorm as CPU kernels. Between the steps, SyncBN can all-reduce the sums."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from efficientdet.kernels import call
from efficientdet.kernels.activation import FUSED_ACTIVATIONS


@dataclass
class KernelBatchNormOps:
    """The steps for one BatchNorm `layer`. The activation `act` is part of each step, and is recomputed, not stored.

    In every method, `x` and `grad` are (N, C, H, W) channels-last CPU tensors, float32 or bfloat16. `stats` is (2, C)
    float32, and holds the mean and 1 / std. `count` is the number of values per channel that `sums` covers.
    """

    layer: Any
    act: nn.Module | None

    def moments(self, x: Tensor) -> Tensor:
        """Return each channel's sum and sum of squares, as (2, C) float64."""
        sums = x.new_empty(2, x.shape[1], dtype=torch.float64)
        call("norm_moments", x, x, x.numel() // x.shape[1], x.shape[1], sums)
        return sums

    def normalize(self, x: Tensor, sums: Tensor | None, count: int, momentum: float) -> tuple[Tensor, Tensor]:
        """Return the output and `stats`, and update the running statistics by `momentum`.

        `sums` comes from `moments`. If it is None, the running statistics are used instead.
        """
        y = torch.empty_like(x)
        stats = x.new_empty(2, x.shape[1], dtype=torch.float32)
        running = self.layer.running_mean, self.layer.running_var
        self._call("norm_forward", x, stats, sums, count, *running, float(momentum), float(self.layer.eps), y)
        return y, stats

    def gradient_sums(self, x: Tensor, grad: Tensor, stats: Tensor) -> Tensor:
        """Return the gradients of the bias and the weight, as (2, C) float32."""
        sums = torch.empty_like(stats)
        self._call("norm_gradient_sums", x, stats, grad, sums)
        return sums

    def input_gradient(self, x: Tensor, grad: Tensor, stats: Tensor, sums: Tensor, count: int) -> Tensor:
        """Return the gradient of `x`. `sums` comes from `gradient_sums`."""
        grad_x = torch.empty_like(x)
        self._call("norm_input_gradient", x, stats, grad, sums, count, grad_x)
        return grad_x

    def _call(self, name: str, x: Tensor, stats: Tensor, *rest: Tensor | int | float | None) -> None:
        channels = x.shape[1]
        act_code = FUSED_ACTIVATIONS.get(type(self.act), 0)
        call(name, x, x, x.numel() // channels, channels, stats, self.layer.weight, self.layer.bias, act_code, *rest)
