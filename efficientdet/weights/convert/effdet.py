"""The checkpoints of rwightman's efficientdet-pytorch (effdet): their state-dict keys and their metadata."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from efficientdet.config.settings import parse_settings
from efficientdet.config.sizes import ModelSize
from efficientdet.weights.safe_load import InertObject

_HEADS = {"class_head": "class_net", "box_head": "box_net"}
_LAYERS = {"depthwise": "conv_dw", "pointwise": "conv_pw", "predict": "conv_pw", "conv": "conv", "norm": "bn"}
_LEVEL_FIRST_NORM = re.compile(r"(\w+_net\.bn_rep)\.(\d+)\.(\d+)\.(\w+)")
_ADVPROP_NAME = re.compile(r"efficientdet_d\d_ap(?![a-z0-9])")
_ADVPROP_MEAN_STD = (0.5, 0.5, 0.5)


def normalize_key(key: str) -> str:
    """Return the standard form of `key`. Heads prepared for TorchScript index norms by level first, and omit `bn`."""
    match = _LEVEL_FIRST_NORM.fullmatch(key)
    return f"{match[1]}.{match[3]}.{match[2]}.bn.{match[4]}" if match else key


def is_unused(key: str, size: ModelSize) -> bool:
    """Return whether `key` can be ignored, for any model `size`. effdet's `DetBench` wrappers store their anchors."""
    return key == "anchors.boxes"


def model_name(contents: Mapping[str, Any]) -> str:
    """Return the model name in a checkpoint's `contents`, such as "tf_efficientdet_d7", or "" if there is none."""
    name = contents.get("arch")
    return name if isinstance(name, str) else ""


def preprocessing(path: Path, contents: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `mean` and `std` settings, if the file name of `path` or the file's `contents` show custom ones."""
    advprop = _ADVPROP_NAME.search(f"{model_name(contents)} {path.name}")
    normalization: dict[str, Any] = {"mean": _ADVPROP_MEAN_STD, "std": _ADVPROP_MEAN_STD} if advprop else {}
    args = contents.get("args")
    if isinstance(args, InertObject) and isinstance(args.state, dict):
        for key in ("mean", "std"):
            values = args.state.get(key)
            if isinstance(values, list | tuple):
                normalization[key] = values * 3 if len(values) == 1 else values
    return parse_settings(normalization, str(path))


def to_their_keys(our_keys: Sequence[str], size: ModelSize) -> list[str]:
    """Return effdet's key for each of `our_keys`, which belong to a network of `size`."""
    return [_to_effdet_key(key, size.num_levels - 1) for key in our_keys]


def _to_effdet_key(key: str, num_top_down: int) -> str:
    """effdet lists a layer's top-down nodes and then its bottom-up nodes. A lateral belongs to the node it feeds."""
    match key.split("."):
        case ["backbone", "body", *rest]:
            return ".".join(["backbone", *rest])
        case ["bifpn", "laterals", index, layer, tensor]:
            node = num_top_down - 1 - int(index)
            return f"fpn.cell.0.fnode.{node}.combine.resample.{index}.conv.{_LAYERS[layer]}.{tensor}"
        case ["bifpn", "skip_laterals", index, layer, tensor]:
            node = num_top_down + int(index)
            return f"fpn.cell.0.fnode.{node}.combine.resample.{int(index) + 1}.conv.{_LAYERS[layer]}.{tensor}"
        case ["bifpn", "p6_lateral", layer, tensor]:
            return f"fpn.resample.3.conv.{_LAYERS[layer]}.{tensor}"
        case ["bifpn", "cells", cell, direction, index, *rest]:
            node = int(index) + (num_top_down if direction == "bottom_up" else 0)
            part = "combine.edge_weights" if rest == ["fusion"] else f"after_combine.conv.{_LAYERS[rest[0]]}.{rest[1]}"
            return f"fpn.cell.{cell}.fnode.{node}.{part}"
        case [head, "layers", depth, "norms", index, tensor]:
            return f"{_HEADS[head]}.bn_rep.{depth}.{index}.bn.{tensor}"
        case [head, "layers", depth, layer, tensor]:
            return f"{_HEADS[head]}.conv_rep.{depth}.{_LAYERS[layer]}.{tensor}"
        case [head, layer, tensor]:
            return f"{_HEADS[head]}.predict.{_LAYERS[layer]}.{tensor}"
    raise ValueError(f"{key} is not a tensor of a standard EfficientDet")
