"""The checkpoints of rwightman's efficientdet-pytorch (effdet): their tensors' names, and the flags beside them."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from efficientdet.config.settings import parse_settings
from efficientdet.model.sizes import ModelSize
from efficientdet.weights.safe_load import InertObject

_HEADS = {"class_head": "class_net", "box_head": "box_net"}
_LAYERS = {"depthwise": "conv_dw", "pointwise": "conv_pw", "predict": "conv_pw", "conv": "conv", "norm": "bn"}
_LEVEL_FIRST_NORM = re.compile(r"(\w+_net\.bn_rep)\.(\d+)\.(\d+)\.(\w+)")
_ADVPROP_NAME = re.compile(r"efficientdet_d\d_ap(?![a-z0-9])")
_ADVPROP_COLOR = (0.5, 0.5, 0.5)


def usual_name(name: str) -> str:
    """Readied for TorchScript, the heads index their norms by level first, and leave out `bn`."""
    found = _LEVEL_FIRST_NORM.fullmatch(name)
    return f"{found[1]}.{found[3]}.{found[2]}.bn.{found[4]}" if found else name


def is_unused(name: str, size: ModelSize) -> bool:
    """A "bench" keeps its anchors beside the network."""
    return name == "anchors.boxes"


def model_name(contents: Mapping[str, Any]) -> str:
    """What training recorded, such as tf_efficientdet_d7."""
    name = contents.get("arch")
    return name if isinstance(name, str) else ""


def preprocessing(path: Path, contents: Mapping[str, Any]) -> dict[str, Any]:
    """`mean` and `std`, where they are known not to be ImageNet's."""
    advprop = _ADVPROP_NAME.search(f"{model_name(contents)} {path.name}")
    colors: dict[str, Any] = {"mean": _ADVPROP_COLOR, "std": _ADVPROP_COLOR} if advprop else {}
    flags = contents.get("args")
    if isinstance(flags, InertObject) and isinstance(flags.state, dict):
        for key in ("mean", "std"):
            if isinstance(given := flags.state.get(key), list | tuple):
                colors[key] = given * 3 if len(given) == 1 else given
    return parse_settings(colors, str(path))


def their_names(ours: Sequence[str], size: ModelSize) -> list[str]:
    return [_their_name(name, size.levels - 1) for name in ours]


def _their_name(name: str, nodes_down: int) -> str:
    """A cell has one list of nodes: down the pyramid, then up. A lateral belongs to the node that it feeds."""
    match name.split("."):
        case ["backbone", "body", *rest]:
            return ".".join(["backbone", *rest])
        case ["bifpn", "laterals", place, layer, tensor]:
            node = nodes_down - 1 - int(place)
            return f"fpn.cell.0.fnode.{node}.combine.resample.{place}.conv.{_LAYERS[layer]}.{tensor}"
        case ["bifpn", "skip_laterals", place, layer, tensor]:
            node = nodes_down + int(place)
            return f"fpn.cell.0.fnode.{node}.combine.resample.{int(place) + 1}.conv.{_LAYERS[layer]}.{tensor}"
        case ["bifpn", "p6_lateral", layer, tensor]:
            return f"fpn.resample.3.conv.{_LAYERS[layer]}.{tensor}"
        case ["bifpn", "cells", cell, path, place, *rest]:
            node = int(place) + (nodes_down if path == "bottom_up" else 0)
            part = "combine.edge_weights" if rest == ["fusion"] else f"after_combine.conv.{_LAYERS[rest[0]]}.{rest[1]}"
            return f"fpn.cell.{cell}.fnode.{node}.{part}"
        case [head, "layers", depth, "norms", place, tensor]:
            return f"{_HEADS[head]}.bn_rep.{depth}.{place}.bn.{tensor}"
        case [head, "layers", depth, layer, tensor]:
            return f"{_HEADS[head]}.conv_rep.{depth}.{_LAYERS[layer]}.{tensor}"
        case [head, layer, tensor]:
            return f"{_HEADS[head]}.predict.{_LAYERS[layer]}.{tensor}"
    raise ValueError(f"{name} is not a tensor of a standard EfficientDet")
