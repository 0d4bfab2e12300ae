"""What a search makes of a trial's errors and of its own. No Ray is started."""

import math
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from efficientdet.config.settings import Settings
from efficientdet.errors import TrainingError
from efficientdet.training.diagnostics import explain_out_of_memory
from efficientdet.training.parallel import launch
from efficientdet.tuning import ray_driver, report
from efficientdet.tuning.ray_trainable import GO
from efficientdet.tuning.resources import TrialResources
from efficientdet.tuning.search_state import SearchState, Trial
from efficientdet.tuning.trial_process import outcome_of


@pytest.mark.parametrize(("code", "words"), [(-15, "was killed by SIGTERM"), (3, "ended with status 3")])
def test_a_trial_that_loses_one_of_its_processes_has_died_and_not_failed(tmp_path, code, words):
    error = launch._read_result(tmp_path, [None, code], 0)
    assert outcome_of(error) == {"status": "died", "error": f"Rank 1 {words}."}


def test_a_trial_that_ran_out_of_memory_is_tried_again_on_a_resume():
    with pytest.raises(TrainingError) as caught, explain_out_of_memory(Settings()):
        raise MemoryError
    assert outcome_of(caught.value) == {"status": "failed", "error": str(caught.value), "retry": True}


@pytest.fixture
def ledger(tmp_path):
    trial = Trial(1, {"lr": 0.1}, scores=[[1, 0.5]])
    return SearchState(tmp_path, {"data": "cells"}, {}, {"lr": [0.1, 0.2]}, {}, True, 2, [trial])


@pytest.mark.parametrize("file", ["search.json", "best.yaml", "trial-001/tensorboard/events.out.tfevents.0.hparams"])
def test_a_file_that_cannot_be_written_stops_the_search_in_order(ledger, file):
    (ledger.folder / file).mkdir(parents=True)
    pause = ray_driver._Pause(ledger, math.inf)
    assert not pause.stop_all() and (ledger.folder / GO).read_bytes()
    ray_driver._Source(ledger, TrialResources(1, 0, 1, {}), pause).suggest("id")
    scribe = ray_driver._Scribe(ledger, pause, ExitStack())
    scribe.on_trial_result(0, [], SimpleNamespace(config={"number": 1}), {"status": "finished"})
    assert isinstance(pause.error, TrainingError) and "cannot be written" in str(pause.error)
    assert pause.stop_all() and not (ledger.folder / GO).read_bytes()


def test_a_plot_that_cannot_be_written(ledger, monkeypatch):
    monkeypatch.setattr(report, "plot_trials", lambda _, path: path.mkdir(parents=True))  # drawing is slow
    (ledger.folder / "trials.png").touch()
    with pytest.raises(TrainingError, match="cannot be written"):
        report.log_summary(ledger)
