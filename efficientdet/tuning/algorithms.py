"""The search algorithms: Optuna's TPE suggests each trial's values, and Ray Tune's ASHA stops weak trials early."""

import math
import warnings
from types import SimpleNamespace
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState
from ray.tune.schedulers import ASHAScheduler

from efficientdet.config.recipes import round_significant
from efficientdet.tuning.search_space import Domain, SearchSpace
from efficientdet.tuning.search_state import SearchState, Trial

_MAX_SAMPLING_ATTEMPTS = 2000
# TPE ignores a failed trial, so it would suggest values that fail again. A pruned trial with no score ranks last.
_OPTUNA_STATES = {
    "finished": TrialState.COMPLETE,
    "stopped": TrialState.PRUNED,
    "failed": TrialState.PRUNED,
    "unfinished": TrialState.RUNNING,
}


class ResumableASHA(ASHAScheduler):
    """ASHA that knows the trials in `state` from before a resume, and never stops the first trial.

    The rungs are at a quarter and at half of a run. At each rung, a trial continues only if it is in the better half of
    the trials that have reached that rung.
    """

    def __init__(self, state: SearchState) -> None:
        self._total_validations = math.ceil(state.pinned["num_epochs"] / state.pinned["val_interval"])
        first_rung = math.ceil(self._total_validations / 4)
        super().__init__(
            time_attr="validations",
            metric="AP",
            mode="max",
            grace_period=first_rung,
            reduction_factor=2,
            max_t=3 * first_rung,  # With stop_last_trials off, this only limits the number of rungs.
            stop_last_trials=False,
        )
        for trial in state.trials:
            for count in range(1, len(trial.scores) + 1):
                self.should_stop(trial.number, count, max(ap for _, ap in trial.scores[:count]))

    def should_stop(self, trial_number: int, validations: int, best_ap: float) -> bool:
        """Record a result, and return whether to stop its trial. A restarted trial is not stopped at a rung it passed.

        Args:
            trial_number: The trial's number, from 1.
            validations: The number of validations that the trial has done.
            best_ap: The best mAP50-95 of those validations.
        """
        trial: Any = SimpleNamespace(trial_id=trial_number)  # Tune's own ids change when a search is resumed.
        no_controller: Any = None
        super().on_trial_add(no_controller, trial)
        decision = super().on_trial_result(no_controller, trial, {"validations": validations, "AP": best_ap})
        return decision == self.STOP and trial_number > 1 and validations < self._total_validations

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        """Return STOP or CONTINUE for a `result` of Tune's `trial`. `tune_controller` is not used."""
        stop = "AP" in result and self.should_stop(trial.config["number"], result["validations"], result["AP"])
        return self.STOP if stop else self.CONTINUE


def suggest_values(space: SearchSpace, trials: list[Trial], seed: int) -> dict[str, Any] | None:
    """Return values that no trial has had, or None if a finite space has none left.

    Args:
        space: The search space.
        trials: All trials so far, including those that are running.
        seed: The same seed and trials give the same values.
    """
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    seed = (seed * 1009 + len(trials)) % 2**32
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        # `constant_liar` keeps a suggestion away from the trials that are still running.
        sampler = optuna.samplers.TPESampler(n_startup_trials=max(4, len(space) + 1), constant_liar=True, seed=seed)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        study.add_trials(_to_optuna_trial(trial, space) for trial in trials)
        tried = [trial.values for trial in trials]
        for _ in range(_MAX_SAMPLING_ATTEMPTS):
            params = study.ask({key: _to_distribution(domain) for key, domain in space.items()}).params
            if (values := {key: _to_value(domain, params[key]) for key, domain in space.items()}) not in tried:
                return values
            if study.sampler is sampler:  # TPE has repeated a trial, so sample at random from here on.
                study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
    return None


def _to_distribution(domain: Domain) -> BaseDistribution:
    if isinstance(domain, list):  # Optuna samples an index, because a choice may itself be a list.
        return CategoricalDistribution(range(len(domain)))
    if isinstance(domain.low, int):
        return IntDistribution(domain.low, int(domain.high), domain.log)
    return FloatDistribution(domain.low, domain.high, domain.log)


def _to_value(domain: Domain, param: Any) -> Any:
    if isinstance(domain, list):
        return domain[param]
    return param if isinstance(param, int) or round_significant(param) not in domain else round_significant(param)


def _to_optuna_trial(trial: Trial, space: SearchSpace) -> FrozenTrial:
    # The first trial has the default values, which may be outside the space.
    domains = {key: domain for key, domain in space.items() if trial.values[key] in domain}
    params = {
        key: domain.index(trial.values[key]) if isinstance(domain, list) else trial.values[key]
        for key, domain in domains.items()
    }
    return optuna.trial.create_trial(
        state=_OPTUNA_STATES[trial.status],
        value=trial.ap if trial.status == "finished" else None,
        params=params,
        distributions={key: _to_distribution(domain) for key, domain in domains.items()},
        intermediate_values={len(trial.scores): trial.ap or 0.0} if trial.status == "stopped" else {},
    )
