"""The backbone: a timm model that gives feature maps at strides 8, 16 and 32."""

import difflib
from typing import Any

import timm
import torch
from torch import Tensor, nn

from efficientdet.errors import InputError
from efficientdet.model.layers import convert_fast_layers, convert_sync_batchnorm
from efficientdet.model.memory_format import contiguous_if_required
from efficientdet.model.spec import ModelSpec

STRIDES = (8, 16, 32)


class Backbone(nn.Module):
    """The timm model that `spec` names, with random weights. `channels` holds the channel count of each output."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        config = pretrained_config(spec.backbone)
        options: dict[str, Any] = {"features_only": True}
        if spec.size.drop_path_rate and "efficientnet" in spec.backbone:
            options["drop_path_rate"] = spec.size.drop_path_rate
        self.fixed_size = config is not None and config.fixed_input_size
        self._probe_size = spec.image_size if self.fixed_size else (64, 64)
        if self.fixed_size:
            options["img_size"] = spec.image_size[::-1]
        problem = f"backbone {spec.backbone!r} does not give features at strides 8, 16 and 32"
        try:
            self.body = timm.create_model(spec.backbone, **options)
        except (RuntimeError, TypeError) as error:
            raise InputError(f"{problem} ({error}). Choose another, such as resnet50.") from error
        feature_info: Any = self.body.feature_info
        index_of_stride = {stride: index for index, stride in enumerate(feature_info.reduction())}
        if not index_of_stride.keys() >= set(STRIDES):
            raise InputError(f"{problem}: it has {feature_info.reduction()}. Choose another, such as resnet50.")
        self.out_indices = [index_of_stride[stride] for stride in STRIDES]
        self.channels: list[int] = [feature_info.channels()[index] for index in self.out_indices]
        self.is_nhwc = getattr(self.body, "output_fmt", None) == "NHWC"
        convert_sync_batchnorm(self.body)
        convert_fast_layers(self.body)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return a (N, C, H / stride, W / stride) feature map of the (N, 3, H, W) `images` for each of `STRIDES`."""
        features = self.body(contiguous_if_required(images))
        return [features[i].permute(0, 3, 1, 2) if self.is_nhwc else features[i] for i in self.out_indices]

    def example_input(self) -> Tensor:
        """Return a small (1, 3, H, W) example input, for finding out how the layers are connected."""
        width, height = self._probe_size
        noise = torch.randn(1, 3, height, width, generator=torch.Generator().manual_seed(0))
        return noise.to(next(self.parameters()), memory_format=torch.channels_last)


def pretrained_config(name: str) -> Any:
    """Return timm's `PretrainedCfg` of the backbone `name`, or None if it has none.

    Only the names in timm's own registry are accepted, so a name can never download code.
    """
    if not timm.is_model(name):
        similar = difflib.get_close_matches(name, timm.list_models(), 1)
        hint = f"Did you mean '{similar[0]}'?" if similar else "timm.list_models() lists the valid names."
        raise InputError(f"backbone {name!r} is not a timm model. {hint}")
    try:
        return timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:
        known = ", ".join(timm.list_pretrained(name.split(".")[0] + ".*")) or "none"
        raise InputError(f"backbone {name!r} has an unknown tag. Known tags: {known}.") from error
