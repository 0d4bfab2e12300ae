"""BatchNorm's four steps, as kernels and as tensor operations for other devices.

`moments` gives each channel's sum and sum of squares. `normalise` turns those over `values` pixels into the output and
the statistics (mean and 1 / std); without them it uses the running statistics. `gradient_sums` gives the gradients of
the bias and the weight, from which `input_gradient` follows.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from efficientdet.kernels import call

FUSED_ACTIVATIONS: dict[type, int] = {nn.Identity: 0, nn.SiLU: 1, nn.ReLU: 2}


class NativeNorm:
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

    def normalise(self, x: Tensor, sums: Tensor | None, values: int, momentum: float) -> tuple[Tensor, Tensor]:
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


class TensorNorm:
    """For synchronised training where no kernel applies."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def moments(self, x: Tensor) -> Tensor:
        variance, mean = (t.double() for t in torch.var_mean(_wide(x), (0, 2, 3), correction=0))
        return torch.stack([mean, variance + mean * mean]) * (x.numel() // x.shape[1])

    def normalise(self, x: Tensor, sums: Tensor | None, values: int, momentum: float) -> tuple[Tensor, Tensor]:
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
