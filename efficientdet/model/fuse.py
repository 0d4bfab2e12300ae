"""A network made ready for inference."""

import copy
from collections import Counter
from typing import Any

import torch
from timm.models._efficientnet_blocks import InvertedResidual
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from efficientdet.kernels.mbconv import expand_and_convolve, packed
from efficientdet.model.batch_norm import BatchNorm
from efficientdet.model.efficientdet import EfficientDet
from efficientdet.model.layers import Conv, SqueezeExcite


@torch.no_grad()
def fuse_for_inference(network: EfficientDet) -> EfficientDet:
    """A frozen copy in which each BatchNorm that follows a convolution of its own is folded into that convolution."""
    folded = _frozen_copy(network)
    probe = folded.backbone.probe()
    expected, pairs = _run_and_pair(folded, probe)
    for conv, name in pairs:
        norm: Any = folded.get_submodule(name)
        weight, conv.bias = fuse_conv_bn_weights(
            conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        conv.weight.data = weight.data.contiguous(memory_format=torch.channels_last)
        folded.set_submodule(name, norm.act)
    fuse_blocks(folded.requires_grad_(False))
    # An unusual backbone may also read a convolution's result before its BatchNorm; then folding is wrong.
    features = folded.backbone(probe)
    agree = all((a - b).abs().max() <= 1e-2 * b.abs().max() for a, b in zip(features, expected, strict=True))
    return folded if agree else _frozen_copy(network)


def _frozen_copy(network: EfficientDet) -> EfficientDet:
    return copy.deepcopy(network).eval().requires_grad_(False)


def _run_and_pair(network: EfficientDet, probe: Tensor) -> tuple[list[Tensor], list[tuple[nn.Conv2d, str]]]:
    """The backbone's features, and each convolution that is called once, with the name of its BatchNorm."""
    names = {module: name for name, module in network.named_modules()}
    calls: Counter[nn.Module] = Counter()
    latest: list[Any] = [None, None]
    pairs = []

    def watch(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        calls[module] += 1
        if isinstance(module, nn.Conv2d):
            latest[:] = module, output
        elif inputs[0] is latest[1]:
            pairs.append((latest[0], module))

    hooks = [module.register_forward_hook(watch) for module in names if isinstance(module, nn.Conv2d | BatchNorm)]
    features = network.backbone(probe)
    network.bifpn(features)  # the heads share each convolution among several BatchNorms, so they stay as they are
    for hook in hooks:
        hook.remove()
    return features, [(conv, names[norm]) for conv, norm in pairs if calls[conv] == calls[norm] == 1]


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
