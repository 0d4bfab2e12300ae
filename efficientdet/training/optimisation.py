"""What turns gradients into weights: the optimiser, the loss scaler and the running average."""

import copy
from typing import Any

import torch
from torch import Tensor

from efficientdet import device as devices
from efficientdet.config.settings import Settings
from efficientdet.model.network import EfficientDet


def make_optimiser(network: EfficientDet, settings: Settings, device: torch.device) -> torch.optim.Optimizer:
    """Each group's `lr_factor` is its share of the schedule's rate. Only kernels decay."""
    groups: dict[tuple[bool, bool], list[Tensor]] = {}
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            groups.setdefault((name.startswith("backbone."), parameter.ndim > 1), []).append(parameter)
    described = [
        {
            "params": parameters,
            "lr_factor": settings.backbone_lr_factor if in_backbone else 1.0,
            "weight_decay": settings.weight_decay if is_kernel else 0.0,
        }
        for (in_backbone, is_kernel), parameters in groups.items()
    ]
    fused = devices.has_fused_optimisers(device) or None
    if settings.optim == "sgd":
        return torch.optim.SGD(described, momentum=0.9, fused=fused)
    # Gradients shrink quickly in a run's first steps, and a long memory of them would hold the later ones back.
    return torch.optim.AdamW(described, betas=(0.9, 0.999 if settings.recipe == "paper" else 0.97), fused=fused)


@torch.no_grad()
def keep_inputs_alive(fusion_weights: list[Tensor]) -> None:
    """A BiFPN weight that fell below 0 would never get a gradient again."""
    if fusion_weights:
        torch._foreach_clamp_min_(fusion_weights, 1e-3)


class LossScaler:
    """Keeps fp16 gradients in range. torch's GradScaler would cost each step a second wait for the device."""

    FIRST_SCALE, STEPS_TO_GROW = 2.0**10, 1000
    LEAST_SCALE = 2.0**-10  # below 1, because the loss is a sum

    def __init__(self, enabled: bool) -> None:
        self.enabled, self.clean_steps = enabled, 0
        self.scale = self.FIRST_SCALE if enabled else 1.0

    def back_off(self) -> bool:
        """Whether an overflow can be put down to the scale, which is then lowered."""
        if not self.enabled or self.scale <= self.LEAST_SCALE:
            return False
        self.scale, self.clean_steps = self.scale / 2, 0
        return True

    def count_clean_step(self) -> None:
        self.clean_steps += self.enabled
        if self.clean_steps == self.STEPS_TO_GROW:
            self.scale, self.clean_steps = self.scale * 2, 0

    def state_dict(self) -> dict[str, Any]:
        return {"enabled": self.enabled, "scale": self.scale, "clean_steps": self.clean_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.enabled and state["enabled"]:
            self.scale, self.clean_steps = state["scale"], state["clean_steps"]


class Average:
    """An exponential moving average of a network, in one fused update. Its memory starts short and grows."""

    def __init__(self, network: EfficientDet, decay: float) -> None:
        self.network, self.decay, self.updates = copy.deepcopy(network).eval().requires_grad_(False), decay, 0
        self._own, self._live = (
            [tensor for tensor in each.state_dict().values() if tensor.is_floating_point()]
            for each in (self.network, network)
        )

    def update(self) -> None:
        self.updates += 1
        decay = min(self.decay, self.updates / (self.updates + 9))
        torch._foreach_lerp_(self._own, self._live, 1 - decay)
