"""What is tried next, what is stopped, and what a trial is given. No Ray is started."""

import math
import statistics

import pytest

from efficientdet.config.settings import Settings
from efficientdet.errors import InputError
from efficientdet.tuning.algorithms import ResumableASHA, suggest_values
from efficientdet.tuning.resources import SearchOptions, trial_resources
from efficientdet.tuning.search_space import Range
from efficientdet.tuning.search_state import SearchState, Trial


def test_proposals_stay_in_the_space_and_home_in_on_the_best_values():
    space = {"lr": Range(1e-6, 1.0, log=True), "batch_size": Range(2, 9, log=False), "image_size": [[32, 32], [64, 32]]}
    trials = [Trial(1, {"lr": 5.0, "batch_size": 64, "image_size": [512, 512]}, "finished", [[1, 0.0]])]
    for number in range(2, 41):
        values = suggest_values(space, trials, seed=0)
        assert all(values[key] in form for key, form in space.items()) and isinstance(values["batch_size"], int)
        trials.append(Trial(number, values, "finished", [[1, 1 / (1 + abs(math.log10(values["lr"]) + 5))]]))
    misses = [abs(math.log10(trial.values["lr"]) + 5) for trial in trials[-20:]]
    assert statistics.median(misses) < 1  # at random it would be 2
    assert (
        suggest_values(space, trials, seed=0)
        == suggest_values(space, trials, seed=0)
        != suggest_values(space, trials, seed=1)
    )


@pytest.mark.parametrize("retry", [False, True])
def test_proposals_keep_away_from_values_that_fail(retry):
    space, trials = {"lr": Range(0.0, 1.0, log=False)}, []
    for number in range(1, 25):
        values = suggest_values(space, trials, seed=0)
        if values["lr"] > 0.4:  # the score rises up to the edge
            trials.append(Trial(number, values, "failed", retry=retry))
        else:
            trials.append(Trial(number, values, "finished", [[1, values["lr"]]]))
    assert sum(trial.status == "failed" for trial in trials[-12:]) <= 5


@pytest.mark.parametrize("status", ["unfinished", "finished", "stopped", "failed"])
def test_a_space_of_choices_is_used_up_without_repeats(status):
    space, trials = {"optim": ["adamw", "sgd"], "seed": Range(0, 2, log=False)}, []
    while (values := suggest_values(space, trials, seed=0)) is not None:
        trials.append(Trial(len(trials) + 1, values, status, [[1, 0.5]]))
    assert len({tuple(trial.values.values()) for trial in trials}) == len(trials) == 6


def halving(epochs, val_interval, *aps):
    count = math.ceil(epochs / val_interval)
    trials = [Trial(number, {}, "finished", [[0, ap]] * count) for number, ap in enumerate(aps, 2)]
    return ResumableASHA(
        SearchState(None, {}, {"num_epochs": epochs, "val_interval": val_interval}, {}, {}, True, 9, trials)
    )


@pytest.mark.parametrize(
    ("epochs", "val_interval", "rungs"), [(1, 1, []), (2, 1, [1]), (4, 1, [1, 2]), (6, 1, [2, 4]), (99, 3, [9, 18])]
)
def test_a_weak_trial_is_judged_at_two_rungs_against_those_before_a_resume(epochs, val_interval, rungs):
    judge, counts = halving(epochs, val_interval, 0.2, 0.4, 0.6), range(1, math.ceil(epochs / val_interval) + 1)
    assert [count for count in counts if judge.stops(7, count, 0.3)] == rungs
    assert not any(judge.stops(8, count, 0.5) for count in counts)


def test_the_first_trial_is_never_stopped():
    judge = halving(8, 1, 0.5, 0.6)
    assert not any(judge.stops(1, count, 0.0) for count in range(1, 9))


def test_a_restarted_trial_is_not_judged_again():
    judge = halving(8, 1, 0.1, 0.8, 0.9)
    assert not any(judge.stops(2, count, 0.1) for count in range(1, 9))


GPU_NODES = [{"CPU": 0}, {"CPU": 32, "GPU": 4}, {"CPU": 16, "GPU": 1}]


@pytest.mark.parametrize(
    ("nodes", "options", "settings", "expected"),
    [
        ([{"CPU": 2}], {}, {}, (2, 0, 1, "auto", 1)),
        ([{"CPU": 32}], {}, {"num_gpus": 4}, (8, 0, 4, "auto", 1)),
        ([{"CPU": 32}], {"cpus_per_trial": 1, "max_concurrent": 3}, {"devices": 2}, (1, 0, 3, "auto", 2)),
        (GPU_NODES, {}, {}, (8, 1, 5, "auto", 1)),
        (GPU_NODES, {"gpus_per_trial": 0.4}, {}, (3, 0.4, 10, "auto", 1)),
        (GPU_NODES, {"gpus_per_trial": 2}, {}, (16, 2, 2, "auto", 2)),
        (GPU_NODES, {}, {"devices": 4}, (32, 4, 1, "auto", 4)),
        (GPU_NODES, {"gpus_per_trial": 0}, {}, (8, 0, 6, "cpu", 1)),
        (GPU_NODES, {}, {"num_gpus": 0}, (8, 0, 6, "cpu", 1)),
    ],
)
def test_a_trials_share(nodes, options, settings, expected):
    share = trial_resources(nodes, SearchOptions(**options), Settings(**settings))
    assert (share.cpus, share.gpus, share.at_once, *share.settings.values()) == expected


@pytest.mark.parametrize(
    ("options", "settings"), [({"cpus_per_trial": 3}, {}), ({"gpus_per_trial": 1}, {}), ({}, {"device": "cuda"})]
)
def test_a_trial_that_fits_on_no_node_is_refused(options, settings):
    with pytest.raises(InputError, match="the nodes have 2 CPUs and 0 GPUs"):
        trial_resources([{"CPU": 2}, {"CPU": 2}], SearchOptions(**options), Settings(**settings))
