"""Which trials stop early: Tune's ASHA, told about the search's earlier trials and made to spare the first."""

import math
import warnings
from types import SimpleNamespace
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState
from ray.tune.schedulers import ASHAScheduler

from efficientdet.tuning.search_space import Range, Space, rounded
from efficientdet.tuning.search_state import SearchState, Trial


class ResumableASHA(ASHAScheduler):
    """At a quarter of the run and at half of it, a trial goes on only if it is in the better half of those so far."""

    def __init__(self, ledger: SearchState) -> None:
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


_DRAWS_FOR_A_NEW_POINT = 2000
# TPE ignores a failed trial, and would come back to values that fail. A pruned one with no score ranks last.
_STATES = {
    "finished": TrialState.COMPLETE,
    "stopped": TrialState.PRUNED,
    "failed": TrialState.PRUNED,
    "unfinished": TrialState.RUNNING,
}


def suggest_values(space: Space, trials: list[Trial], seed: int) -> dict[str, Any] | None:
    """Values that no trial has had, or None if a space of choices has none left."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    seed = (seed * 1009 + len(trials)) % 2**32
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        # The constant liar keeps a proposal away from the trials that are still running.
        sampler = optuna.samplers.TPESampler(n_startup_trials=max(4, len(space) + 1), constant_liar=True, seed=seed)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        study.add_trials(_as_optuna_sees(trial, space) for trial in trials)
        tried = [trial.values for trial in trials]
        for _ in range(_DRAWS_FOR_A_NEW_POINT):
            drawn = study.ask({key: _distribution(form) for key, form in space.items()}).params
            if (values := {key: _value(form, drawn[key]) for key, form in space.items()}) not in tried:
                return values
            if study.sampler is sampler:
                study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
    return None


def _distribution(form: Range | list[Any]) -> BaseDistribution:
    if isinstance(form, list):  # by place, since a choice may itself be a list
        return CategoricalDistribution(range(len(form)))
    if isinstance(form.low, int):
        return IntDistribution(form.low, int(form.high), form.log)
    return FloatDistribution(form.low, form.high, form.log)


def _value(form: Range | list[Any], drawn: Any) -> Any:
    if isinstance(form, list):
        return form[drawn]
    return drawn if isinstance(drawn, int) or rounded(drawn) not in form else rounded(drawn)


def _as_optuna_sees(trial: Trial, space: Space) -> FrozenTrial:
    inside = {key: form for key, form in space.items() if trial.values[key] in form}  # the default may lie outside
    params = {
        key: form.index(trial.values[key]) if isinstance(form, list) else trial.values[key]
        for key, form in inside.items()
    }
    return optuna.trial.create_trial(
        state=_STATES[trial.status],
        value=trial.ap if trial.status == "finished" else None,
        params=params,
        distributions={key: _distribution(form) for key, form in inside.items()},
        intermediate_values={len(trial.scores): trial.ap or 0.0} if trial.status == "stopped" else {},
    )
