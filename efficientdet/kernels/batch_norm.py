"""BatchNorm's four steps, as kernels and as tensor operations for other devices.

`moments` gives each channel's sum and sum of squares. `normalize` turns those over `values` pixels into the output and
the statistics (mean and 1 / std); without them it uses the running statistics. `gradient_sums` gives the gradients of
the bias and the weight, from which `input_gradient` follows.
"""

from typing import Any

import torch
from torch import Tensor, nn

from efficientdet.kernels import call

FUSED_ACTIVATIONS: dict[type, int] = {nn.Identity: 0, nn.SiLU: 1, nn.ReLU: 2}


class KernelBatchNormOps:
    """For channels-last CPU tensors. The activation is part of each pass, and is recomputed instead of stored."""

    def __init__(self, layer: Any, act: nn.Module | None) -> None:
        self.layer, self.act = layer, FUSED_ACTIVATIONS.get(type(act), 0)

    def _call(self, name: str, x: Tensor, statistics: Tensor, *rest: Tensor | int | float | None) -> None:
        channels, layer = x.shape[1], self.layer
        call(name, x, x, x.numel() // channels, channels, statistics, layer.weight, layer.bias, self.act, *rest)

    def moments(self, x: Tensor) -> Tensor:
        sums = x.new_empty(2, x.shape[1], dtype=torch.float64)
        call("norm_moments", x, x, x.numel() // x.shape[1], x.shape[1], sums)
        return sums

    def normalize(self, x: Tensor, sums: Tensor | None, values: int, momentum: float) -> tuple[Tensor, Tensor]:
        y, statistics = torch.empty_like(x), x.new_empty(2, x.shape[1], dtype=torch.float32)
        running = self.layer.running_mean, self.layer.running_var
        self._call("norm_forward", x, statistics, sums, values, *running, float(momentum), float(self.layer.eps), y)
        return y, statistics

    def gradient_sums(self, x: Tensor, grad: Tensor, statistics: Tensor) -> Tensor:
        sums = torch.empty_like(statistics)
        self._call("norm_gradient_sums", x, statistics, grad, sums)
        return sums

    def input_gradient(self, x: Tensor, grad: Tensor, statistics: Tensor, sums: Tensor, values: int) -> Tensor:
        result = torch.empty_like(x)
        self._call("norm_input_gradient", x, statistics, grad, sums, values, result)
        return result
