"""Where a run stands."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Tally:
    """Sums since the last validation."""

    steps: int = 0
    loss: float = 0.0
    images: int = 0
    seconds: float = 0.0
    boxes: int = 0
    unmatched: int = 0


@dataclass
class State:
    step: int = 0
    epoch: int = 0  # those that are complete, their validation included
    images_used: int = 0  # of the present epoch
    stage_start: float = 0.0  # in epochs
    seconds: float = 0.0  # of training alone
    best_ap: float | None = None
    best_epoch: int | None = None
    ap_to_beat: float | None = None  # for early stopping: it moves only by more than es_min_delta
    validations_without_gain: int = 0
    score_threshold: float | None = None
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    tally: Tally = field(default_factory=Tally)
    history: list[dict[str, Any]] = field(default_factory=list)  # the lines of metrics.jsonl
    hints_given: list[str] = field(default_factory=list)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "State":
        return cls(**{**stored, "tally": Tally(**stored["tally"])})

    def out_of_patience(self, patience: int) -> bool:
        return 0 < patience <= self.validations_without_gain

    def note_score(self, ap: float, min_delta: float) -> bool:
        """Whether it is the best so far."""
        if self.ap_to_beat is None or ap > self.ap_to_beat + min_delta:
            self.ap_to_beat, self.validations_without_gain = ap, 0
        else:
            self.validations_without_gain += 1
        if self.best_ap is not None and ap <= self.best_ap:
            return False
        self.best_ap, self.best_epoch = ap, self.epoch
        return True

    def epochs_done(self, images: int) -> float:
        return self.epoch + min(self.images_used / images, 1.0)

    def start_stage(self, images: int) -> None:
        self.stage_start = self.epochs_done(images)
        self.ap_to_beat, self.validations_without_gain, self.skipped_in_a_row = None, 0, 0
