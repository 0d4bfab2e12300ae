"""The learning rate schedule: a linear warm-up, multiplied by a decay to 0."""

import math
from dataclasses import dataclass

from efficientdet.config.resolved_settings import ResolvedSettings
from efficientdet.training.run.train_state import BudgetState

# Each takes the learning rate after warm-up, and the progress through the stage from 0 to 1.
LR_DECAYS = {
    "linear": lambda lr, progress: lr * min((1 - progress) / 0.6, 1.0),  # constant for 40% of the stage
    "cosine": lambda lr, progress: lr * (1 + math.cos(math.pi * progress)) / 2,
}


@dataclass(frozen=True)
class LRScheduler:
    """It has no state to save: the learning rate is a function of the position in the run."""

    settings: ResolvedSettings
    stage_start: float = 0.0  # in epochs
    budget: BudgetState | None = None  # With a time budget, the progress comes from here.

    def progress(self, epochs_done: float) -> float:
        """Return the fraction of the stage that is complete after `epochs_done` epochs of the run."""
        if self.budget is not None:
            return self.budget.progress
        length = self.settings.num_epochs - self.stage_start
        return min(max((epochs_done - self.stage_start) / length, 0.0), 1.0) if length > 0 else 1.0

    def get_lr(self, epochs_done: float) -> float:
        """Return the learning rate after `epochs_done` epochs of the run, which may be a fraction."""
        warmup_epochs = self.settings.warmup_epochs
        warmup = min(max(epochs_done - self.stage_start, 0.0) / warmup_epochs, 1.0) if warmup_epochs else 1.0
        return LR_DECAYS[self.settings.recipe.lr_schedule](self.settings.lr * warmup, self.progress(epochs_done))
