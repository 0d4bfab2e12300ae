"""The progress of a run. last.pth stores the fields of `TrainState` and `RunningMetrics` under these names."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class StepResult(NamedTuple):
    """The result of a training step. It covers the whole batch, and is the same on every rank."""

    class_loss: float
    box_loss: float
    gradient_norm: float  # before clipping
    boxes: int
    unmatched: int  # boxes that were assigned no anchor
    skipped: bool  # the loss or the gradient was not finite, so nothing was updated
    overflowed: bool  # the step was skipped because the fp16 loss scale was too high
    stop_reason: int  # a signal's number or OUT_OF_TIME if any rank wants to stop, else 0


@dataclass
class RunningMetrics:
    """Sums over the steps since the last validation."""

    steps: int = 0
    loss: float = 0.0
    images: int = 0
    seconds: float = 0.0
    boxes: int = 0
    unmatched: int = 0


@dataclass
class TrainState:
    """The counters, the best score and the early stopping state of a run."""

    step: int = 0
    epoch: int = 0  # completed epochs, including their validation
    images_used: int = 0  # in the current epoch
    stage_start: float = 0.0  # in epochs
    seconds: float = 0.0  # of training, without validation
    best_ap: float | None = None
    best_epoch: int | None = None
    ap_to_beat: float | None = None  # for early stopping: it changes only on a gain of more than es_min_delta
    validations_without_gain: int = 0
    score_threshold: float | None = None
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    tally: RunningMetrics = field(default_factory=RunningMetrics)
    history: list[dict[str, Any]] = field(default_factory=list)  # the lines of metrics.jsonl
    hints_given: list[str] = field(default_factory=list)  # the names of the warnings that were shown

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "TrainState":
        """Rebuild the state from `stored`, the result of `dataclasses.asdict`."""
        return cls(**{**stored, "tally": RunningMetrics(**stored["tally"])})

    def record_step(self, result: StepResult, num_images: int, seconds: float) -> None:
        """Count a step on `num_images` images that took `seconds` and gave `result`."""
        self.step += 1
        self.images_used += num_images
        self.seconds += seconds
        self.tally.images += num_images
        self.tally.seconds += seconds
        self.tally.boxes += result.boxes
        self.tally.unmatched += result.unmatched
        if result.skipped:
            self.skipped_steps += 1
            self.skipped_in_a_row += 1
        else:
            self.skipped_in_a_row = 0
            self.tally.steps += 1
            self.tally.loss = self.tally.loss + result.class_loss + result.box_loss

    def next_epoch(self) -> None:
        """Mark the current epoch as complete."""
        self.epoch += 1
        self.images_used = 0

    def record_score(self, ap: float, min_delta: float) -> bool:
        """Count a validation with the mAP `ap`, and return whether it is the best so far.

        For early stopping, only a gain of more than `min_delta` counts.
        """
        self.validations_without_gain += 1
        if self.ap_to_beat is None or ap > self.ap_to_beat + min_delta:
            self.ap_to_beat = ap
            self.validations_without_gain = 0
        if is_best := self.best_ap is None or ap > self.best_ap:
            self.best_ap, self.best_epoch = ap, self.epoch
        return is_best

    def out_of_patience(self, patience: int) -> bool:
        """Return whether early stopping ends the run. A `patience` of 0 never does."""
        return 0 < patience <= self.validations_without_gain

    def is_finished(self, num_epochs: int, patience: int) -> bool:
        """Return whether the run has done its `num_epochs`, or has run out of `patience`."""
        return self.epoch >= num_epochs or self.out_of_patience(patience)

    def epochs_done(self, num_images: int) -> float:
        """Return the position in the run, in epochs of `num_images` images."""
        return self.epoch + min(self.images_used / num_images, 1.0)

    def start_stage(self, num_images: int) -> None:
        """Restart the schedule and early stopping at the current position. An epoch has `num_images` images."""
        self.stage_start = self.epochs_done(num_images)
        self.ap_to_beat = None
        self.validations_without_gain = self.skipped_in_a_row = 0
