"""Layers that give torch's and timm's results, with less memory traffic where the CPU kernels apply."""

import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d, Conv2dSame, DropPath
from timm.models._efficientnet_blocks import SqueezeExcite as TimmSqueezeExcite
from torch import Tensor, nn

from efficientdet import kernels
from efficientdet.kernels.depthwise_conv import depthwise_conv
from efficientdet.kernels.squeeze_excite import squeeze_excite
from efficientdet.model.batch_norm import BatchNorm


def same_padding(side: int, kernel: int, stride: int) -> tuple[int, int]:
    """TensorFlow's padding before and after: the output has ceil(side / stride) places."""
    total = max(kernel - (side % stride or stride), 0)
    return total // 2, total - total // 2


class Conv(nn.Conv2d):
    """A convolution, with TensorFlow's "same" padding if `same` is set."""

    same = False

    def forward(self, x: Tensor) -> Tensor:
        top, bottom, left, right = padding = self.padding_of(x)
        if self.has_kernel_for(x, padding):
            return depthwise_conv(x, self.weight, self.bias, self.stride[0], padding)
        if (top, left) != (bottom, right):
            x, top, left = F.pad(x, (left, right, top, bottom)), 0, 0
        return F.conv2d(x, self.weight, self.bias, self.stride, (top, left), self.dilation, self.groups)

    def padding_of(self, x: Tensor) -> tuple[int, int, int, int]:
        """Top, bottom, left and right."""
        return *self._padding(x, 0), *self._padding(x, 1)

    def _padding(self, x: Tensor, axis: int) -> tuple[int, int]:
        if self.same:
            reach = (self.kernel_size[axis] - 1) * self.dilation[axis] + 1
            return same_padding(x.shape[2 + axis], reach, self.stride[axis])
        return int(self.padding[axis]), int(self.padding[axis])

    def has_kernel_for(self, x: Tensor, padding: tuple[int, int, int, int]) -> bool:
        top, bottom, left, right = padding
        return (
            self.groups == self.in_channels == self.out_channels
            and self.kernel_size in ((3, 3), (5, 5))
            and self.stride in ((1, 1), (2, 2))
            and self.dilation == (1, 1)
            and kernels.supports(x)
            and max(top, left) < self.kernel_size[0] <= min(x.shape[2] + top + bottom, x.shape[3] + left + right)
        )


def depthwise3x3(channels: int) -> Conv:
    return Conv(channels, channels, 3, padding=1, groups=channels, bias=False)


class SqueezeExcite(TimmSqueezeExcite):
    def forward(self, x: Tensor) -> Tensor:
        if kernels.supports(x):
            return squeeze_excite(x, self.gate_of)
        if not self.training:
            return super().forward(x)
        # The gradient of a mean over NCHW is laid out as NCHW, and every layer before it would work across layouts.
        means = x.permute(0, 2, 3, 1).mean((1, 2), keepdim=True).permute(0, 3, 1, 2)
        return x * self.gate(self.conv_expand(self.act1(self.conv_reduce(means))))

    def gate_of(self, means: Tensor) -> Tensor:
        # These products are tiny: a convolution's or a cast's fixed cost would be most of their time.
        with torch.autocast("cpu", enabled=False):
            hidden = self.act1(F.linear(means, _as_matrix(self.conv_reduce), self.conv_reduce.bias))
            return self.gate(F.linear(hidden, _as_matrix(self.conv_expand), self.conv_expand.bias))


def _as_matrix(conv: nn.Conv2d) -> Tensor:
    """By way of channels-last, so that the gradient comes back with the weight's own strides."""
    return conv.weight.permute(0, 2, 3, 1).flatten(1)


class StochasticDepth(nn.Module):
    """Drops a residual branch for some images. `CustomDataParallel` supplies `draws`, so that devices do not matter."""

    def __init__(self, drop_prob: float) -> None:
        super().__init__()
        self.drop_prob = drop_prob
        self.random_values: Tensor | None = None  # one uniform number an image

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        draws = torch.rand(x.shape[0], device=x.device) if self.random_values is None else self.random_values
        scale = (draws >= self.drop_prob) / (1 - self.drop_prob)
        return x * scale.to(x.dtype).view(-1, *[1] * (x.ndim - 1))


def convert_sync_batchnorm(model: nn.Module) -> None:
    """Take over the layers whose result depends on the rest of the batch: BatchNorm and stochastic depth."""
    for name, child in model.named_children():
        if isinstance(child, DropPath) and child.drop_prob and child.scale_by_keep:
            setattr(model, name, StochasticDepth(child.drop_prob).train(child.training))
        elif isinstance(child, nn.BatchNorm2d) and type(child) in (nn.BatchNorm2d, BatchNormAct2d):
            setattr(model, name, _batch_norm(child))
        else:
            convert_sync_batchnorm(child)


def _batch_norm(old: nn.BatchNorm2d) -> nn.BatchNorm2d:
    if not (old.affine and old.track_running_stats) or old.momentum is None:
        return old
    act = None
    if isinstance(old, BatchNormAct2d):
        act = old.act if isinstance(old.drop, nn.Identity) else nn.Sequential(old.drop, old.act)
    new = BatchNorm(old.num_features, act, old.eps, old.momentum).train(old.training)
    for name, tensor in (*old.named_parameters(recurse=False), *old.named_buffers(recurse=False)):
        setattr(new, name, tensor)
    return new


def convert_fast_layers(model: nn.Module) -> None:
    """Give convolutions and squeeze-excite blocks the forward passes of their subclasses, which add no state."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d) and type(module) in (nn.Conv2d, Conv2dSame):
            if module.padding_mode == "zeros" and not isinstance(module.padding, str):
                module.same = isinstance(module, Conv2dSame)  # type: ignore[assignment]
                module.__class__ = Conv
        elif type(module) is TimmSqueezeExcite:
            module.__class__ = SqueezeExcite
