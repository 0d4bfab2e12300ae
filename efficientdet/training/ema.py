"""The exponential moving average of the weights, which validation and the checkpoints use."""

import copy
from typing import Any

import torch

from efficientdet.model.efficientdet import EfficientDet


class ModelEMA:
    """An exponential moving average (EMA) of the weights and BatchNorm statistics of `network`.

    The decay starts low and rises to `decay`, so that the random initial weights are soon forgotten.
    """

    def __init__(self, network: EfficientDet, decay: float = 0.9998) -> None:
        self.network = copy.deepcopy(network).eval().requires_grad_(False)
        self.decay = decay
        self.updates = 0
        self._ema_tensors, self._model_tensors = (
            [tensor for tensor in each.state_dict().values() if tensor.is_floating_point()]
            for each in (self.network, network)
        )

    def update(self) -> None:
        """Move the average toward the current weights."""
        self.updates += 1
        decay = min(self.decay, self.updates / (self.updates + 9))
        torch._foreach_lerp_(self._ema_tensors, self._model_tensors, 1 - decay)

    def state_dict(self) -> dict[str, Any]:
        """Return the state that last.pth stores, apart from the weights. They are the checkpoint's model."""
        return {"average_updates": self.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore `state`."""
        self.updates = state["average_updates"]
