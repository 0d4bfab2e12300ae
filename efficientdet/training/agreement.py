"""Some drivers train well and validate wrongly, and so can fp16. This finds a way that agrees with the CPU."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from efficientdet import device as devices
from efficientdet.data.transforms import Normalizer
from efficientdet.model.anchors import decode_boxes
from efficientdet.model.decoding import candidates
from efficientdet.model.folding import for_inference
from efficientdet.model.network import EfficientDet


class Mode(NamedTuple):
    device: torch.device
    precision: str

    def __str__(self) -> str:
        return f"{self.precision} on {self.device}"


REFERENCE = Mode(devices.CPU, "fp32")

# The root-mean-square error that rounding may cause: a floor, and a share of the values' own spread.
_FLOORS = {"logits": 0.05, "box offsets": 0.02, "boxes": 0.01, "best scores": 0.02}
_SHARE_OF_SPREAD = 0.1


def trusted_mode(wanted: Mode, outputs: Callable[[Mode], dict[str, Tensor]]) -> tuple[Mode, str | None]:
    """The first that agrees of: `wanted`, fp32 on its device, and the CPU. With a notice, unless that is `wanted`."""
    if wanted == REFERENCE:
        return wanted, None
    expected, faults = outputs(REFERENCE), []
    for mode in dict.fromkeys([wanted, Mode(wanted.device, "fp32"), REFERENCE]):
        if mode == REFERENCE or not (wrong := _disagreement(outputs(mode), expected)):
            break
        faults.append(f"{mode} gives other {wrong}")
    return mode, f"Compared with fp32 on the CPU, {' and '.join(faults)}. Validating in {mode}." if faults else None


def _disagreement(found: dict[str, Tensor], expected: dict[str, Tensor]) -> str | None:
    for name, values in expected.items():
        error = (found[name] - values).square().mean().sqrt()
        if values.isfinite().all() and not error <= _FLOORS[name] + _SHARE_OF_SPREAD * values.std():
            return name
    return None


@torch.no_grad()
def network_outputs(network: EfficientDet, images: Tensor, mode: Mode) -> dict[str, Tensor]:
    """All that validation computes on the device, from uint8 images."""
    spec = network.spec
    ready = for_inference(network).to(mode.device)
    with devices.autocast(mode.device, mode.precision):
        predictions = ready(Normalizer(spec.mean, spec.std)(images.to(mode.device)))
    anchors = predictions.anchors.boxes
    sides = (anchors[:, 2:] - anchors[:, :2]).repeat(1, 2)
    found = (
        predictions.logits,
        predictions.deltas,
        (decode_boxes(predictions.deltas, anchors) - anchors) / sides,
        candidates(predictions, spec)[1][:, : spec.max_detections],
    )
    return {name: values.float().cpu() for name, values in zip(_FLOORS, found, strict=True)}
