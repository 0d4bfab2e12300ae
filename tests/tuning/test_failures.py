"""How a search handles a trial's errors and its own. Ray is not started."""

import math
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from efficientdet.config.settings import Settings
from efficientdet.errors import TrainingError
from efficientdet.training.diagnostics import explain_out_of_memory
from efficientdet.training.parallel import spawn
from efficientdet.tuning import ray_driver, report
from efficientdet.tuning.ray_trainable import KEEP_RUNNING_FILE
from efficientdet.tuning.resources import TrialResources
from efficientdet.tuning.search_state import SearchState, Trial
from efficientdet.tuning.trial_process import error_outcome


@pytest.mark.parametrize(("code", "message"), [(-15, "was killed by SIGTERM"), (3, "ended with status 3")])
def test_a_trial_that_loses_one_of_its_processes_has_died_and_not_failed(tmp_path, code, message):
    error = spawn._read_result(tmp_path, [None, code], 0)
    assert error_outcome(error) == {"status": "died", "error": f"Rank 1 {message}."}


def test_a_trial_that_ran_out_of_memory_is_retried_on_resume():
    with pytest.raises(TrainingError) as caught, explain_out_of_memory(Settings()):
        raise MemoryError
    assert error_outcome(caught.value) == {"status": "failed", "error": str(caught.value), "retry": True}


@pytest.fixture
def state(tmp_path):
    trial = Trial(1, {"lr": 0.1}, scores=[[1, 0.5]])
    return SearchState(tmp_path, {"data": "cells"}, {}, {"lr": [0.1, 0.2]}, {}, True, 2, [trial])


@pytest.mark.parametrize("file", ["search.json", "best.yaml", "trial-001/tensorboard/events.out.tfevents.0.hparams"])
def test_a_file_that_cannot_be_written_stops_the_search_cleanly(state, file):
    (state.folder / file).mkdir(parents=True)
    stopper = ray_driver._GracefulStopper(state, math.inf)
    assert not stopper.stop_all() and (state.folder / KEEP_RUNNING_FILE).read_bytes()
    ray_driver._ResumableSearcher(state, TrialResources(1, 0, 1, {}), stopper).suggest("id")
    callback = ray_driver._StateCallback(state, stopper, ExitStack())
    callback.on_trial_result(0, [], SimpleNamespace(config={"number": 1}), {"status": "finished"})
    assert isinstance(stopper.error, TrainingError) and "cannot be written" in str(stopper.error)
    assert stopper.stop_all() and not (state.folder / KEEP_RUNNING_FILE).read_bytes()


def test_a_plot_that_cannot_be_written(state, monkeypatch):
    monkeypatch.setattr(report, "plot_trials", lambda _, path: path.mkdir(parents=True))  # Real plotting is slow.
    (state.folder / "trials.png").touch()
    with pytest.raises(TrainingError, match="cannot be written"):
        report.log_summary(state)


def test_a_renamed_search_folder_stops_the_search_and_is_not_called_a_full_disk(state, tmp_path):
    state.folder = tmp_path / "search"
    state.folder.mkdir()
    stopper = ray_driver._GracefulStopper(state, math.inf)
    state.folder.rename(tmp_path / "renamed")
    with stopper.defer_errors():
        state.save()
    assert stopper.stop_all() and "moved, renamed or deleted" in str(stopper.error)
