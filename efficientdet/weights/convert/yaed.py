"""The checkpoints of Yet-Another-EfficientDet-Pytorch (YAED): their tensors' names, and their files'."""

import re
from collections.abc import Sequence
from pathlib import Path

from efficientdet.model.sizes import ModelSize

_PROGRESS = re.compile(r"efficientdet-d\d_(\d+)_(\d+)\.pth")
_HEADS = {"class_head": "classifier", "box_head": "regressor"}
_SEPARABLE = {"depthwise": "depthwise_conv.conv", "pointwise": "pointwise_conv.conv", "norm": "bn"}
_LATERAL = {"conv": "0.conv", "norm": "1"}
_STEM = {"conv_stem": "_conv_stem.conv", "bn1": "_bn0"}
_ANY_BLOCK = {"conv_dw": "_depthwise_conv.conv", "conv_reduce": "_se_reduce.conv", "conv_expand": "_se_expand.conv"}
_FIRST_STAGE_BLOCK = _ANY_BLOCK | {"bn1": "_bn1", "conv_pw": "_project_conv.conv", "bn2": "_bn2"}
_EXPANDING_BLOCK = _ANY_BLOCK | {
    "conv_pw": "_expand_conv.conv", "bn1": "_bn0", "bn2": "_bn1", "conv_pwl": "_project_conv.conv", "bn3": "_bn2",
}  # fmt: skip


def parse_epoch_and_step(path: Path) -> tuple[int, int] | None:
    """The epoch, counted from 0, and the step at which YAED's training saved a file."""
    found = _PROGRESS.fullmatch(path.name)
    return (int(found[1]), int(found[2])) if found else None


def newest_yaed_checkpoint(folder: Path) -> Path | None:
    """Of YAED's own files in a project's log folder, the one with the highest step. Copying changes their dates."""
    saved = [
        (progress[1], file.stat().st_mtime, file)
        for file in folder.glob("efficientdet-d*.pth")
        if (progress := parse_epoch_and_step(file)) and file.is_file()
    ]
    return max(saved)[2] if saved else None


def is_unused(name: str, size: ModelSize) -> bool:
    """YAED stores fusion weights for the sizes that only add."""
    return not size.weighted_fusion and re.fullmatch(r"bifpn\.\d+\.p\d_w[12]", name) is not None


def their_names(ours: Sequence[str], size: ModelSize) -> list[str]:
    """YAED's name for each of a network's tensors, which are given in order."""
    blocks = dict.fromkeys(tuple(name.split(".")[3:5]) for name in ours if name.startswith("backbone.body.blocks."))
    flat_index = {block: place for place, block in enumerate(blocks)}
    return [_their_name(name, size, flat_index) for name in ours]


def _their_name(name: str, size: ModelSize, flat_index: dict[tuple[str, ...], int]) -> str:
    match name.split("."):
        case ["backbone", "body", "blocks", stage, block, *_, layer, tensor]:
            layers = _FIRST_STAGE_BLOCK if stage == "0" else _EXPANDING_BLOCK
            return f"backbone_net.model._blocks.{flat_index[stage, block]}.{layers[layer]}.{tensor}"
        case ["backbone", "body", layer, tensor]:
            return f"backbone_net.model.{_STEM[layer]}.{tensor}"
        case ["bifpn", "laterals", place, layer, tensor]:
            return f"bifpn.0.p{int(place) + 3}_down_channel.{_LATERAL[layer]}.{tensor}"
        case ["bifpn", "skip_laterals", place, layer, tensor]:
            return f"bifpn.0.p{int(place) + 4}_down_channel_2.{_LATERAL[layer]}.{tensor}"
        case ["bifpn", "p6_lateral", layer, tensor]:
            return f"bifpn.0.p5_to_p6.{_LATERAL[layer]}.{tensor}"
        case ["bifpn", "cells", cell, path, place, *rest]:
            # YAED names a node for how its input is resampled: "up" on the way down the pyramid.
            down = path == "top_down"
            level = size.levels + 1 - int(place) if down else 4 + int(place)
            if rest == ["fusion"]:
                return f"bifpn.{cell}.p{level}_w{1 if down else 2}"
            return f"bifpn.{cell}.conv{level}_{'up' if down else 'down'}.{_SEPARABLE[rest[0]]}.{rest[1]}"
        case [head, "layers", depth, "norms", place, tensor]:
            return f"{_HEADS[head]}.bn_list.{place}.{depth}.{tensor}"
        case [head, "layers", depth, layer, tensor]:
            return f"{_HEADS[head]}.conv_list.{depth}.{_SEPARABLE[layer]}.{tensor}"
        case [head, layer, tensor]:
            return f"{_HEADS[head]}.header.{_SEPARABLE['pointwise' if layer == 'predict' else layer]}.{tensor}"
    raise ValueError(f"{name} is not a tensor of a standard EfficientDet")
