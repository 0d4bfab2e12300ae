"""The checkpoints of Yet-Another-EfficientDet-Pytorch (YAED): their state-dict keys and their file names."""

import re
from collections.abc import Sequence
from pathlib import Path

from efficientdet.config.sizes import ModelSize

_FILE_NAME = re.compile(r"efficientdet-d\d_(\d+)_(\d+)\.pth")
_HEADS = {"class_head": "classifier", "box_head": "regressor"}
_SEPARABLE = {"depthwise": "depthwise_conv.conv", "pointwise": "pointwise_conv.conv", "norm": "bn"}
_LATERAL = {"conv": "0.conv", "norm": "1"}
_STEM = {"conv_stem": "_conv_stem.conv", "bn1": "_bn0"}
_ANY_BLOCK = {"conv_dw": "_depthwise_conv.conv", "conv_reduce": "_se_reduce.conv", "conv_expand": "_se_expand.conv"}
_FIRST_STAGE_BLOCK = _ANY_BLOCK | {"bn1": "_bn1", "conv_pw": "_project_conv.conv", "bn2": "_bn2"}
_EXPANDING_BLOCK = _ANY_BLOCK | {
    "conv_pw": "_expand_conv.conv",
    "bn1": "_bn0",
    "bn2": "_bn1",
    "conv_pwl": "_project_conv.conv",
    "bn3": "_bn2",
}


def parse_epoch_and_step(path: Path) -> tuple[int, int] | None:
    """Return the epoch, counted from 0, and the step in YAED's file name `path`, or None for any other name."""
    match = _FILE_NAME.fullmatch(path.name)
    return (int(match[1]), int(match[2])) if match else None


def newest_yaed_checkpoint(folder: Path) -> Path | None:
    """Return the YAED checkpoint in `folder` with the highest step. Copying changes dates, so they only break ties."""
    candidates = [
        (epoch_and_step[1], file.stat().st_mtime, file)
        for file in folder.glob("efficientdet-d*.pth")
        if (epoch_and_step := parse_epoch_and_step(file)) and file.is_file()
    ]
    return max(candidates)[2] if candidates else None


def is_unused(key: str, size: ModelSize) -> bool:
    """Return whether `key` can be ignored. YAED stores fusion weights even for a `size` that does not use them."""
    return not size.weighted_fusion and re.fullmatch(r"bifpn\.\d+\.p\d_w[12]", key) is not None


def to_their_keys(our_keys: Sequence[str], size: ModelSize) -> list[str]:
    """Return YAED's key for each of `our_keys`, which are in the state-dict order of a network of `size`."""
    blocks = dict.fromkeys(tuple(key.split(".")[3:5]) for key in our_keys if key.startswith("backbone.body.blocks."))
    flat_index = {block: index for index, block in enumerate(blocks)}
    return [_to_yaed_key(key, size, flat_index) for key in our_keys]


def _to_yaed_key(key: str, size: ModelSize, flat_index: dict[tuple[str, ...], int]) -> str:
    match key.split("."):
        case ["backbone", "body", "blocks", stage, block, *_, layer, tensor]:
            layers = _FIRST_STAGE_BLOCK if stage == "0" else _EXPANDING_BLOCK
            return f"backbone_net.model._blocks.{flat_index[stage, block]}.{layers[layer]}.{tensor}"
        case ["backbone", "body", layer, tensor]:
            return f"backbone_net.model.{_STEM[layer]}.{tensor}"
        case ["bifpn", "laterals", index, layer, tensor]:
            return f"bifpn.0.p{int(index) + 3}_down_channel.{_LATERAL[layer]}.{tensor}"
        case ["bifpn", "skip_laterals", index, layer, tensor]:
            return f"bifpn.0.p{int(index) + 4}_down_channel_2.{_LATERAL[layer]}.{tensor}"
        case ["bifpn", "p6_lateral", layer, tensor]:
            return f"bifpn.0.p5_to_p6.{_LATERAL[layer]}.{tensor}"
        case ["bifpn", "cells", cell, direction, index, *rest]:
            # YAED names a node after how its input is resampled, so a top-down node is called "up".
            top_down = direction == "top_down"
            level = size.num_levels + 1 - int(index) if top_down else 4 + int(index)
            if rest == ["fusion"]:
                return f"bifpn.{cell}.p{level}_w{1 if top_down else 2}"
            return f"bifpn.{cell}.conv{level}_{'up' if top_down else 'down'}.{_SEPARABLE[rest[0]]}.{rest[1]}"
        case [head, "layers", depth, "norms", index, tensor]:
            return f"{_HEADS[head]}.bn_list.{index}.{depth}.{tensor}"
        case [head, "layers", depth, layer, tensor]:
            return f"{_HEADS[head]}.conv_list.{depth}.{_SEPARABLE[layer]}.{tensor}"
        case [head, layer, tensor]:
            return f"{_HEADS[head]}.header.{_SEPARABLE['pointwise' if layer == 'predict' else layer]}.{tensor}"
    raise ValueError(f"{key} is not a tensor of a standard EfficientDet")
