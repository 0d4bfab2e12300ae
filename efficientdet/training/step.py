"""One step of training: passes over a batch, one exchange of sums, one read from the device, one update."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from efficientdet import device as devices
from efficientdet.config.settings import Settings
from efficientdet.data.batches import Batch
from efficientdet.data.transforms import Normalizer
from efficientdet.model.loss import CRITERIA
from efficientdet.model.network import EfficientDet
from efficientdet.model.norm import running_statistics
from efficientdet.model.with_loss import ModelWithLoss
from efficientdet.training.optimisation import Average, LossScaler, keep_inputs_alive, make_optimiser
from efficientdet.training.parallel import SMALL_SHARE, CustomDataParallel, Share
from efficientdet.training.preparation import speed_up_or_slim_down
from efficientdet.training.world import World


class StepResult(NamedTuple):
    """Of the whole batch, and the same in every process."""

    class_loss: float
    box_loss: float
    gradient_norm: float
    boxes: int
    unmatched: int
    skipped: bool  # nothing was changed, because something was not finite
    overflowed: bool  # and the fp16 scale was to blame
    votes: list[bool]  # which of the motions any process raised


class Stepper:
    """Holds all that a step changes. `network` is on `device` and frozen as it should be."""

    def __init__(
        self,
        network: EfficientDet,
        settings: Settings,
        device: torch.device,
        world: World,
        class_counts: Sequence[int] = (),
    ) -> None:
        self.network, self._settings, self._device, self._world = network, settings, device, world
        self.normalizer = Normalizer(network.spec.mean, network.spec.std).to(device)
        self.criterion = CRITERIA[settings.recipe](class_counts or [1] * len(network.spec.classes))
        small_shares = settings.batch_size < SMALL_SHARE * world.size * settings.accumulate
        sync_bn = small_shares if settings.sync_bn is None else settings.sync_bn
        with_loss = ModelWithLoss(network, self.criterion)
        self.model = CustomDataParallel(with_loss, device, sync_bn=sync_bn, seed=settings.seed).train()
        self.average = Average(network, settings.ema_decay or 0.0)
        speed_up_or_slim_down(with_loss, settings, device, world.size)
        self.optimiser = make_optimiser(network, settings, device)
        self.scaler = LossScaler(settings.precision == "fp16")
        self._parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        fusing = settings.recipe == "default" and not settings.head_only
        self._fusion_weights = network.bifpn.fusion_weights() if fusing else []
        self._statistics = running_statistics(network)
        self._clean_statistics = [buffer.clone() for buffer in self._statistics]

    def __call__(
        self, passes: Sequence[tuple[Share, Batch]], step: int, lr: float, motions: Callable[[], list[bool]] = list
    ) -> StepResult:
        """`motions` ride along with the sums, so that processes can agree to stop at no extra cost."""
        torch._foreach_copy_(self._clean_statistics, self._statistics)
        # The true divisor, the whole batch's positives, is known only afterwards. This one just keeps numbers modest.
        factor = self.scaler.scale / (100 * self._settings.batch_size)
        sums = self.backward(passes, step, factor)
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        ballot = torch.tensor(motions(), dtype=sums.dtype).to(
            self._device, non_blocking=devices.pins_memory(self._device)
        )
        agreed = self._world.add_up(torch.cat([sums, ballot]))
        norm = torch.nn.utils.get_total_norm(gradients)
        raw_norm, class_sum, box_sum, positives, unmatched, boxes, *votes = torch.cat([norm[None], agreed]).tolist()

        to_true_gradient = self._world.size / (factor * (positives + 1))
        gradient_norm, finite_loss = raw_norm * to_true_gradient, math.isfinite(class_sum + box_sum)
        skipped = not (finite_loss and math.isfinite(gradient_norm))
        if skipped:
            torch._foreach_copy_(self._statistics, self._clean_statistics)
        else:
            clipping = min(1.0, self._settings.clip_norm / (gradient_norm + 1e-6))
            self._update(gradients, to_true_gradient * clipping, lr)
        self.optimiser.zero_grad()
        return StepResult(
            class_sum / (positives + 1), box_sum / (positives + 1), gradient_norm, int(boxes), int(unmatched),
            skipped, skipped and finite_loss and self.scaler.back_off(), [vote > 0 for vote in votes],
        )  # fmt: skip

    def backward(self, passes: Sequence[tuple[Share, Batch]], step: int, factor: float) -> Tensor:
        """Leaves `factor` times the summed loss's gradient, averaged over processes. Returns this process's sums."""
        sums = []
        for number, (share, batch) in enumerate(passes, 1):
            images, boxes, labels = batch.tensors() if len(batch) else _stand_in(batch.tensors())
            with self.model.no_sync() if number < len(passes) else nullcontext():
                with devices.autocast(self._device, self._settings.precision):
                    losses = self.model._run_share(share, step, self.normalizer(images), boxes, labels)
                ((losses.classification + losses.box) * factor).backward()
            parts = losses.classification, losses.box, losses.positives, losses.unmatched, (labels >= 0).sum()
            sums.append(torch.stack([part.detach().float() for part in parts]))
        return torch.stack(sums).sum(0)

    def _update(self, gradients: list[Tensor], factor: float, lr: float) -> None:
        torch._foreach_mul_(gradients, factor)
        for group in self.optimiser.param_groups:
            group["lr"] = lr * group["lr_factor"]
        self.optimiser.step()
        keep_inputs_alive(self._fusion_weights)
        self.average.update()
        self.scaler.count_clean_step()

    def state_dict(self) -> dict[str, Any]:
        """All but the averaged weights, which are the checkpoint's `model`."""
        return {
            "weights": self.network.state_dict(),
            "optimiser": self.optimiser.state_dict()["state"],
            "scaler": self.scaler.state_dict(),
            "average_updates": self.average.updates,
            "random": devices.random_state(self._device),
        }

    def load_state_dict(self, state: dict[str, Any], averaged: dict[str, Tensor], new_stage: bool) -> None:
        self.network.load_state_dict(state["weights"])
        self.average.network.load_state_dict(averaged)
        self.scaler.load_state_dict(state["scaler"])
        devices.restore_random_state(self._device, state["random"])
        if not new_stage:
            self.average.updates = state["average_updates"]
            # The groups stay as they were just made: how they run depends on this device, not the last one.
            self.optimiser.load_state_dict({**self.optimiser.state_dict(), "state": state["optimiser"]})


def _stand_in(empty: Iterable[Tensor]) -> tuple[Tensor, ...]:
    """A grey image with no boxes."""
    return tuple(t.new_full((1, *t.shape[1:]), fill) for t, fill in zip(empty, (128, 0, -1), strict=True))
