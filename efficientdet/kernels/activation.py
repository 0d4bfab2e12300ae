"""The activations that the kernels apply in the same pass as their own work."""

from torch import nn

FUSED_ACTIVATIONS: dict[type, int] = {nn.Identity: 0, nn.SiLU: 1, nn.ReLU: 2, nn.ReLU6: 3}  # the codes of activation.h
# The kernels for BiFPN nodes and MBConv blocks are compiled only for those of EfficientDet and EfficientDet-Lite.
BLOCK_ACTIVATIONS: dict[type, int] = {act: FUSED_ACTIVATIONS[act] for act in (nn.SiLU, nn.ReLU6)}
