"""Replacements for layers of PyTorch and timm, and the functions that put them into a model.

They compute the same results. `FastConv2d` and `SqueezeExcite` move less memory where the CPU kernels can run.
`StochasticDepth`, like `BatchNorm`, can be made independent of how a batch is split across devices.
"""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d, Conv2dSame, DropPath
from torch import Tensor, nn

from efficientdet import kernels
from efficientdet.config.sizes import ModelSize
from efficientdet.kernels.depthwise_conv import depthwise_conv
from efficientdet.kernels.pointwise_conv import MIN_PIXELS, pointwise_conv
from efficientdet.kernels.squeeze_excite import squeeze_excite
from efficientdet.model import depthwise5x5
from efficientdet.model.autocast import weight_and_bias
from efficientdet.model.batch_norm import BatchNorm
from efficientdet.model.timm_internals import TimmSqueezeExcite

# Their backward pass needs their input, so autograd makes a copy of it if they run in place.
INPUT_SAVING_ACTIVATIONS = (nn.SiLU, nn.Hardswish, nn.Mish, nn.ReLU6)


class FastConv2d(nn.Conv2d):
    """`nn.Conv2d` with CPU kernels for depthwise and 1x1 filters. With `pad_same`, it pads as TensorFlow's "same"."""

    pad_same = False

    def forward(self, x: Tensor) -> Tensor:
        """Convolve the (N, C, H, W) feature map `x`."""
        top, bottom, left, right = padding = self.padding_for(x)
        if self.has_depthwise_kernel(x, padding):
            return depthwise_conv(x, self.weight, self.bias, self.stride[0], padding)
        if self._has_pointwise_kernel(x, padding):
            return pointwise_conv(x, self.weight, self.bias)
        if (top, left) != (bottom, right):  # conv2d can only pad both sides equally.
            x = F.pad(x, (left, right, top, bottom))
            top = left = 0
        if depthwise5x5.is_faster_for(self, x):
            return depthwise5x5.convolve(x, self.weight, self.stride[0], (top, left))
        weight, bias = weight_and_bias(self, x)
        if torch.compiler.is_exporting() and (*self.kernel_size, *self.dilation, top, left) == (3, 3, 1, 1, 1, 1):
            # OpenCV 4 reads past the end of a single row or column. Only the filter's center touches it, so keep that.
            top, left = (int(side > 1) for side in x.shape[2:])
            weight = weight[:, :, 1 - top : 2 + top, 1 - left : 2 + left]
        return F.conv2d(x, weight, bias, self.stride, (top, left), self.dilation, self.groups)

    def padding_for(self, x: Tensor) -> tuple[int, int, int, int]:
        """Return the (top, bottom, left, right) padding for the (N, C, H, W) input `x`."""
        return *self._axis_padding(x, 0), *self._axis_padding(x, 1)

    def has_depthwise_kernel(self, x: Tensor, padding: tuple[int, int, int, int]) -> bool:
        """Return whether the depthwise CPU kernel supports this layer, the (N, C, H, W) input `x` and `padding`."""
        top, bottom, left, right = padding
        return (
            self.groups == self.in_channels == self.out_channels
            and self.kernel_size in ((3, 3), (5, 5))
            and self.stride in ((1, 1), (2, 2))
            and self.dilation == (1, 1)
            and kernels.supports(x)
            and max(top, left) < self.kernel_size[0] <= min(x.shape[2] + top + bottom, x.shape[3] + left + right)
        )

    def _has_pointwise_kernel(self, x: Tensor, padding: tuple[int, int, int, int]) -> bool:
        return (
            self.kernel_size == self.stride == (1, 1)
            and self.groups == 1
            and kernels.supports(x)
            and not any(padding)
            and x.dtype == self.weight.dtype == torch.float32
            and not torch.is_autocast_enabled("cpu")
            and x.numel() >= MIN_PIXELS * self.in_channels
        )

    def _axis_padding(self, x: Tensor, axis: int) -> tuple[int, int]:
        if self.pad_same:
            dilated_kernel_size = (self.kernel_size[axis] - 1) * self.dilation[axis] + 1
            return same_padding(x.shape[2 + axis], dilated_kernel_size, self.stride[axis])
        return int(self.padding[axis]), int(self.padding[axis])


class SqueezeExcite(TimmSqueezeExcite):
    """timm's squeeze-and-excitation layer, with a CPU kernel and with a faster backward pass."""

    def forward(self, x: Tensor) -> Tensor:
        """Scale each channel of the (N, C, H, W) feature map `x` by its gate."""
        if kernels.supports(x):
            return squeeze_excite(x, self.compute_gate)
        if not self.training:
            return super().forward(x)
        means = _SpatialMean.apply(x)
        return x * self.gate(self.conv_expand(self.act1(self.conv_reduce(means))))

    def compute_gate(self, means: Tensor) -> Tensor:
        """Return the (N, C) gates for the (N, C) float32 channel `means`."""
        # These matrix products are so small that the overhead of a convolution or a cast would be most of their time.
        with torch.autocast("cpu", enabled=False):
            hidden = self.act1(F.linear(means, _weight_matrix(self.conv_reduce), self.conv_reduce.bias))
            return self.gate(F.linear(hidden, _weight_matrix(self.conv_expand), self.conv_expand.bias))


class _SpatialMean(torch.autograd.Function):
    """The (N, C, 1, 1) mean of a feature map, whose gradient is a broadcast view.

    The gradient of `Tensor.mean` is a whole NCHW tensor, so every earlier layer would also mix two memory formats.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.shape = x.shape
        return x.mean((2, 3), keepdim=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return (grad / (ctx.shape[2] * ctx.shape[3])).expand(ctx.shape)


class StochasticDepth(nn.Module):
    """Drops a residual branch for each image with probability `drop_prob`.

    `CustomDataParallel` sets `random_values`, so that the result does not depend on the number of devices.
    """

    def __init__(self, drop_prob: float) -> None:
        super().__init__()
        self.drop_prob = drop_prob
        self.random_values: Tensor | None = None  # (N,) uniform in [0, 1)

    def forward(self, x: Tensor) -> Tensor:
        """In training, zero the dropped images of the (N, ...) branch output `x`, and scale up the others."""
        if not self.training:
            return x
        uniform = torch.rand(x.shape[0], device=x.device) if self.random_values is None else self.random_values
        scale = (uniform >= self.drop_prob) / (1 - self.drop_prob)
        return x * scale.to(x.dtype).view(-1, *[1] * (x.ndim - 1))


def activation_for(size: ModelSize) -> nn.Module:
    """Return a new activation layer for the BiFPN or the heads of the model `size`."""
    return nn.ReLU6() if size.is_lite else nn.SiLU()


def depthwise3x3(channels: int) -> FastConv2d:
    """Return a 3x3 depthwise convolution of `channels` channels, without a bias."""
    return FastConv2d(channels, channels, 3, padding=1, groups=channels, bias=False)


def same_padding(length: int, kernel_size: int, stride: int) -> tuple[int, int]:
    """Return TensorFlow's "same" padding (before, after), with which `kernel_size` gives ceil(`length` / `stride`)."""
    total = max(kernel_size - (length % stride or stride), 0)
    return total // 2, total - total // 2


def convert_sync_batchnorm(model: nn.Module) -> None:
    """Replace the layers of `model` that depend on the rest of the batch with our `BatchNorm` and `StochasticDepth`."""
    for name, child in model.named_children():
        if isinstance(child, DropPath) and child.drop_prob and child.scale_by_keep:
            setattr(model, name, StochasticDepth(child.drop_prob).train(child.training))
        elif isinstance(child, nn.BatchNorm2d) and type(child) in (nn.BatchNorm2d, BatchNormAct2d):
            setattr(model, name, _convert_batch_norm(child))
        else:
            convert_sync_batchnorm(child)


def convert_fast_layers(model: nn.Module) -> None:
    """Change the class of the layers of `model` to `FastConv2d` and our `SqueezeExcite`, which add no parameters.

    Activations that are slower in place during training stop running in place.
    """
    for module in model.modules():
        if isinstance(module, nn.Conv2d) and type(module) in (nn.Conv2d, Conv2dSame):
            if module.padding_mode == "zeros" and not isinstance(module.padding, str):
                module.pad_same = isinstance(module, Conv2dSame)  # type: ignore[assignment]
                module.__class__ = FastConv2d
        elif type(module) is TimmSqueezeExcite:
            module.__class__ = SqueezeExcite
        elif isinstance(module, INPUT_SAVING_ACTIVATIONS):
            module.inplace = False


def _convert_batch_norm(old: nn.BatchNorm2d) -> nn.BatchNorm2d:
    if not (old.affine and old.track_running_stats) or old.momentum is None:
        return old
    act = None
    if isinstance(old, BatchNormAct2d):
        act = old.act if isinstance(old.drop, nn.Identity) else nn.Sequential(old.drop, old.act)
    new = BatchNorm(old.num_features, act, old.eps, old.momentum).train(old.training)
    for name, tensor in (*old.named_parameters(recurse=False), *old.named_buffers(recurse=False)):
        setattr(new, name, tensor)
    return new


def _weight_matrix(conv: nn.Conv2d) -> Tensor:
    """Flatten in channels-last order, so that the gradient has the same strides as the weight."""
    return conv.weight.permute(0, 2, 3, 1).flatten(1)
