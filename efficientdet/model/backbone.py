"""A timm model as the source of features at strides 8, 16 and 32."""

import difflib
from typing import Any

import timm
import torch
from torch import Tensor, nn

from efficientdet.errors import InputError
from efficientdet.model.layers import convert_fast_layers, convert_sync_batchnorm
from efficientdet.model.spec import ModelSpec

STRIDES = (8, 16, 32)


def pretrained_config(name: str) -> Any:
    """timm's record of a backbone's ImageNet weights. Only its own registry counts, so a name never fetches code."""
    if not timm.is_model(name):
        nearest = difflib.get_close_matches(name, timm.list_models(), 1)
        mend = f"Did you mean '{nearest[0]}'?" if nearest else "timm.list_models() has the names."
        raise InputError(f"backbone {name!r} is not a timm model. {mend}")
    try:
        return timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:
        known = ", ".join(timm.list_pretrained(name.split(".")[0] + ".*")) or "none"
        raise InputError(f"backbone {name!r} has an unknown tag. Known: {known}.") from error


class Backbone(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        config = pretrained_config(spec.backbone)
        options: dict[str, Any] = {"features_only": True}
        if spec.size.stochastic_depth and "efficientnet" in spec.backbone:
            options["drop_path_rate"] = spec.size.stochastic_depth
        self.fixed_size = config is not None and config.fixed_input_size
        self._probe_size = spec.image_size if self.fixed_size else (64, 64)
        if self.fixed_size:
            options["img_size"] = spec.image_size[::-1]
        unsuitable = f"backbone {spec.backbone!r} does not give features at strides 8, 16 and 32"
        try:
            self.body = timm.create_model(spec.backbone, **options)
        except (RuntimeError, TypeError) as error:
            raise InputError(f"{unsuitable} ({error}). Choose another, such as resnet50.") from error
        info: Any = self.body.feature_info
        place_of = {stride: place for place, stride in enumerate(info.reduction())}
        if not place_of.keys() >= set(STRIDES):
            raise InputError(f"{unsuitable}: it has {info.reduction()}. Choose another, such as resnet50.")
        self.places = [place_of[stride] for stride in STRIDES]
        self.channels: list[int] = [info.channels()[place] for place in self.places]
        self.channels_come_last = getattr(self.body, "output_fmt", None) == "NHWC"
        convert_sync_batchnorm(self.body)
        convert_fast_layers(self.body)

    def probe(self) -> Tensor:
        """A small input, for finding out how the layers are connected."""
        width, height = self._probe_size
        noise = torch.randn(1, 3, height, width, generator=torch.Generator().manual_seed(0))
        return noise.to(next(self.parameters()), memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> list[Tensor]:
        features = self.body(images)
        return [features[p].permute(0, 3, 1, 2) if self.channels_come_last else features[p] for p in self.places]
