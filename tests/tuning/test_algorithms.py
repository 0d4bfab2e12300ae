"""The suggested values and the early stopping of trials. Ray is not started."""

import math
import statistics

import pytest

from efficientdet.tuning.algorithms import ResumableASHA, suggest_values
from efficientdet.tuning.search_space import Range
from efficientdet.tuning.search_state import SearchState, Trial


def test_suggestions_stay_in_the_space_and_converge_to_the_best_values():
    space = {"lr": Range(1e-6, 1.0, log=True), "batch_size": Range(2, 9, log=False), "image_size": [[32, 32], [64, 32]]}
    trials = [Trial(1, {"lr": 5.0, "batch_size": 64, "image_size": [512, 512]}, "finished", [[1, 0.0]])]
    for number in range(2, 41):
        values = suggest_values(space, trials, seed=0)
        assert all(values[key] in domain for key, domain in space.items()) and isinstance(values["batch_size"], int)
        trials.append(Trial(number, values, "finished", [[1, 1 / (1 + abs(math.log10(values["lr"]) + 5))]]))
    distances = [abs(math.log10(trial.values["lr"]) + 5) for trial in trials[-20:]]
    assert statistics.median(distances) < 1  # Random search would give 2.
    assert (
        suggest_values(space, trials, seed=0)
        == suggest_values(space, trials, seed=0)
        != suggest_values(space, trials, seed=1)
    )


@pytest.mark.parametrize("retry", [False, True])
def test_suggestions_avoid_values_that_fail(retry):
    space = {"lr": Range(0.0, 1.0, log=False)}
    trials = []
    for number in range(1, 25):
        values = suggest_values(space, trials, seed=0)
        if values["lr"] > 0.4:  # The score rises up to this limit.
            trials.append(Trial(number, values, "failed", retry=retry))
        else:
            trials.append(Trial(number, values, "finished", [[1, values["lr"]]]))
    assert sum(trial.status == "failed" for trial in trials[-12:]) <= 5


@pytest.mark.parametrize("status", ["unfinished", "finished", "stopped", "failed"])
def test_a_finite_space_is_exhausted_without_repeats(status):
    space = {"optim": ["adamw", "sgd"], "seed": Range(0, 2, log=False)}
    trials = []
    while (values := suggest_values(space, trials, seed=0)) is not None:
        trials.append(Trial(len(trials) + 1, values, status, [[1, 0.5]]))
    assert len({tuple(trial.values.values()) for trial in trials}) == len(trials) == 6


def make_scheduler(epochs, val_interval, *aps):
    """Return the scheduler of a resumed search that has one finished trial for each of `aps`."""
    count = math.ceil(epochs / val_interval)
    trials = [Trial(number, {}, "finished", [[0, ap]] * count) for number, ap in enumerate(aps, 2)]
    return ResumableASHA(
        SearchState(None, {}, {"num_epochs": epochs, "val_interval": val_interval}, {}, {}, True, 9, trials)
    )


@pytest.mark.parametrize(
    ("epochs", "val_interval", "rungs"), [(1, 1, []), (2, 1, [1]), (4, 1, [1, 2]), (6, 1, [2, 4]), (99, 3, [9, 18])]
)
def test_a_weak_trial_is_compared_at_two_rungs_with_the_trials_from_before_a_resume(epochs, val_interval, rungs):
    scheduler = make_scheduler(epochs, val_interval, 0.2, 0.4, 0.6)
    counts = range(1, math.ceil(epochs / val_interval) + 1)
    assert [count for count in counts if scheduler.should_stop(7, count, 0.3)] == rungs
    assert not any(scheduler.should_stop(8, count, 0.5) for count in counts)


def test_the_first_trial_is_never_stopped():
    scheduler = make_scheduler(8, 1, 0.5, 0.6)
    assert not any(scheduler.should_stop(1, count, 0.0) for count in range(1, 9))


def test_a_restarted_trial_is_not_stopped_at_a_rung_that_it_passed():
    scheduler = make_scheduler(8, 1, 0.1, 0.8, 0.9)
    assert not any(scheduler.should_stop(2, count, 0.1) for count in range(1, 9))
