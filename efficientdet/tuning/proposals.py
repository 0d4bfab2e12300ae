"""The next trial's values, by Optuna's TPE. They depend on the ledger alone, so a resumed search forgets nothing."""

import warnings
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from efficientdet.tuning.ledger import Trial
from efficientdet.tuning.space import Range, Space, rounded

_DRAWS_FOR_A_NEW_POINT = 2000
# TPE ignores a failed trial, and would come back to values that fail. A pruned one with no score ranks last.
_STATES = {
    "finished": TrialState.COMPLETE,
    "stopped": TrialState.PRUNED,
    "failed": TrialState.PRUNED,
    "unfinished": TrialState.RUNNING,
}


def propose(space: Space, trials: list[Trial], seed: int) -> dict[str, Any] | None:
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
