"""Which trials stop early: Tune's ASHA, told about the search's earlier trials and made to spare the first."""

import math
from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler

from efficientdet.tuning.ledger import Ledger


class Halving(ASHAScheduler):
    """At a quarter of the run and at half of it, a trial goes on only if it is in the better half of those so far."""

    def __init__(self, ledger: Ledger) -> None:
        self._validations = math.ceil(ledger.pinned["num_epochs"] / ledger.pinned["val_interval"])
        first_rung = math.ceil(self._validations / 4)
        super().__init__(
            time_attr="validations", metric="AP", mode="max", grace_period=first_rung, reduction_factor=2,
            max_t=3 * first_rung, stop_last_trials=False,  # max_t only bounds the rungs
        )  # fmt: skip
        for trial in ledger.trials:
            for count in range(1, len(trial.scores) + 1):
                self.stops(trial.number, count, max(ap for _, ap in trial.scores[:count]))

    def stops(self, number: int, validations: int, best_ap: float) -> bool:
        """A trial that is started again is not judged again where it has passed."""
        known: Any = SimpleNamespace(trial_id=number)  # Tune's own ids do not last beyond one command
        no_controller: Any = None
        super().on_trial_add(no_controller, known)
        decision = super().on_trial_result(no_controller, known, {"validations": validations, "AP": best_ap})
        return decision == self.STOP and number > 1 and validations < self._validations

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        stops = "AP" in result and self.stops(trial.config["number"], result["validations"], result["AP"])
        return self.STOP if stops else self.CONTINUE
