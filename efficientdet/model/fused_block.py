"""EfficientNet's block for inference on the CPU, once its BatchNorms are folded."""

from typing import Any

import torch
from timm.models._efficientnet_blocks import InvertedResidual
from torch import Tensor, nn

from efficientdet.kernels.expansion import expand_and_convolve, packed
from efficientdet.model.layers import Conv, SqueezeExcite


class FusedBlock(InvertedResidual):
    packed_weight: Tensor
    conv_pw: Conv
    conv_dw: Conv
    se: SqueezeExcite

    def forward(self, x: Tensor) -> Tensor:
        padding = self.conv_dw.padding_of(x)
        plain_fp32 = x.dtype == torch.float32 and not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
        if not (plain_fp32 and self.conv_dw.has_kernel_for(x, padding)):
            return super().forward(x)
        wide, means = expand_and_convolve(x, self.packed_weight, self.conv_pw.bias, self.conv_dw, padding)
        narrow = self.conv_pwl(wide.mul_(self.se.gate_of(means)[..., None, None]))
        return narrow.add_(x) if self.has_skip else narrow


def fuse_blocks(folded: nn.Module) -> None:
    block: Any
    for block in folded.modules():
        if _is_plain(block):
            block.__class__ = FusedBlock
            block.packed_weight = packed(block.conv_pw).cpu()  # not a buffer, which exports and GPUs would carry


def _is_plain(block: Any) -> bool:
    """timm's block has many options. The kernel knows EfficientNet's."""
    if type(block) is not InvertedResidual or getattr(block, "conv_s2d", None) is not None:
        return False
    parts = {"conv_pw": Conv, "bn1": nn.SiLU, "conv_dw": Conv, "bn2": nn.SiLU, "se": SqueezeExcite, "bn3": nn.Identity}
    return (
        all(type(getattr(block, name)) is kind for name, kind in parts.items())
        and isinstance(getattr(block, "aa", None), nn.Identity | None)
        and (block.conv_pw.kernel_size, block.conv_pw.groups) == ((1, 1), 1)
    )
