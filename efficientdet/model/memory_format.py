"""The memory format of feature maps and convolution weights on each type of device."""

import torch
from torch import Tensor

# On MPS, the backward passes of BatchNorm and of pooling crash or give wrong gradients for channels-last inputs, in
# torch 2.13 and earlier. See https://github.com/pytorch/pytorch/issues/175189 and 175190.
CONTIGUOUS_DEVICE_TYPES = ("mps",)


def memory_format_for(device: torch.device) -> torch.memory_format:
    """Return channels-last, which is faster, unless it is broken on `device`."""
    return torch.contiguous_format if device.type in CONTIGUOUS_DEVICE_TYPES else torch.channels_last


def contiguous_if_required(x: Tensor) -> Tensor:
    """Return the (N, C, H, W) tensor `x`, made contiguous if channels-last is broken on its device."""
    return x.contiguous() if x.device.type in CONTIGUOUS_DEVICE_TYPES else x
