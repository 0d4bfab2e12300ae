"""Progressive freezing: the early layers of the backbone stop training part of the way through a stage.

They work on the largest feature maps, and have the least to learn. They must still adapt at first: frozen from the
start, they lose accuracy on images that are unlike ImageNet's.
"""

from functools import partial

import torch
from timm.models import EfficientNetFeatures
from torch import Tensor, nn

from efficientdet import kernels
from efficientdet.config.resolved_settings import ResolvedSettings
from efficientdet.model.autocast import autocast_dtype
from efficientdet.model.efficientdet import EfficientDet
from efficientdet.model.fuse import fuse_for_inference
from efficientdet.training.parallel.data_parallel import CustomDataParallel
from efficientdet.weights.state_dict import empty_network

# In progress through the stage: the layers up to the backbone's output at stride 8, and up to that at stride 16.
FREEZE_AT = (0.3, 0.6)


def applies_to(network: EfficientDet, settings: ResolvedSettings) -> bool:
    """Return whether `settings` ask for progressive freezing, and `network` trains a backbone that supports it."""
    is_supported = isinstance(network.backbone.body, EfficientNetFeatures)
    return settings.progressive_freezing and is_supported and not settings.head_only


class ProgressiveFreezer:
    """Freezes the first stages of the backbone in `model`. They then run as in inference, with folded BatchNorm.

    It has no state to save: what is frozen depends only on the progress, and frozen weights no longer change.
    """

    def __init__(self, model: CustomDataParallel) -> None:
        self._model = model
        self._num_frozen_outputs = 0

    def update(self, progress: float) -> None:
        """Freeze what is due at `progress` through the stage. Every rank must call this before each step."""
        num_outputs = sum(progress >= start for start in FREEZE_AT)
        if num_outputs <= self._num_frozen_outputs:
            return
        self._num_frozen_outputs = num_outputs
        network = self._model.network
        layers = _layers_before(network, num_outputs)
        self._model.freeze(layers)
        plain = empty_network(network.spec)  # A deep copy would include the replaced and the compiled forward methods.
        plain.load_state_dict(network.state_dict())
        fused = fuse_for_inference(plain).to(self._model.device)
        for layer, copy in zip(layers, _layers_before(fused, num_outputs), strict=True):
            # Replacing the layer would change the keys of the state dict. Replacing `forward` does not.
            layer.forward = partial(_run_frozen, copy, layer is layers[-1])  # type: ignore[method-assign]


def _run_frozen(layer: nn.Module, is_last: bool, x: Tensor) -> Tensor:
    """On a CPU, the fused fp32 kernels are faster than bf16, whose expanded feature maps go through memory."""
    dtype = autocast_dtype(x)
    if dtype is None or not kernels.supports(x):
        return layer(x)
    with torch.autocast("cpu", enabled=False):
        y = layer(x.float())
    return y.to(dtype) if is_last else y


def _layers_before(network: EfficientDet, num_outputs: int) -> list[nn.Module]:
    """The stem and the stages that compute the first `num_outputs` feature maps of the backbone."""
    body = network.backbone.body
    assert isinstance(body, EfficientNetFeatures)
    num_stages = body.feature_info.get("stage", network.backbone.out_indices[num_outputs - 1])
    return [body.conv_stem, body.bn1, *body.blocks[:num_stages]]
