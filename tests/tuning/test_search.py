"""Starting and resuming a search, up to the point at which Ray would start."""

import shutil
from contextlib import ExitStack

import pytest
import yaml

from efficientdet.config.project import TrainRequest
from efficientdet.data.synthetic import generate_shapes
from efficientdet.errors import InputError
from efficientdet.tuning.search import open_search
from efficientdet.tuning.search_state import SearchState, Trial
from tests.support import TINY_BACKBONE, cli


@pytest.fixture
def opened(few_shapes, tmp_path):
    def open_with(project=None, trials=None, **flags):
        usual = {"data": few_shapes, "backbone": TINY_BACKBONE, "pretrained": "none", "image_size": 64}
        with ExitStack() as stack:
            ledger = open_search(
                TrainRequest.load(project, {**usual, "output": tmp_path / "search", **flags}), trials, stack
            )
        ledger.save()
        return ledger

    return open_with


def test_the_usual_space_is_centered_on_the_recipe(opened):
    ledger = opened()
    (first,) = ledger.trials
    assert list(ledger.space) == ["lr", "weight_decay", "augment"]  # from scratch, the backbone's share stays
    assert all(first.values[key] in form for key, form in ledger.space.items())
    assert (ledger.space["lr"].low * ledger.space["lr"].high) ** 0.5 == pytest.approx(first.values["lr"], rel=0.01)
    assert first.changes == {}
    assert SearchState.load(ledger.folder) == ledger


def test_a_flag_fixes_a_setting_and_the_yaml_centers_it(opened, tmp_path):
    (tmp_path / "project.yml").write_text("lr: 0.4\n")
    space = opened(tmp_path / "project.yml", augment="none").space
    assert (list(space), space["lr"].low, space["lr"].high) == (["lr", "weight_decay"], 0.1, 1.6)
    with pytest.raises(InputError, match="Nothing is left to search"):
        opened(lr=1, weight_decay=1, augment="none", output=tmp_path / "other")


def test_a_search_never_overwrites(opened, tmp_path):
    opened()
    with pytest.raises(InputError, match="already holds a search"):
        opened()
    (tmp_path / "best.yaml").write_text("mine")
    with pytest.raises(InputError, match="Choose another --output"):
        opened(output=tmp_path)


def test_resume_alone_takes_the_projects_newest_search(opened, tmp_path):
    place = {"output": None, "saved_path": tmp_path / "logs"}
    first, second = opened(**place, resume=True), opened(**place)
    assert first.folder != second.folder == opened(**place, resume=True).folder


def test_a_resume_may_change_the_hardware_and_the_count_and_follow_moved_data(opened, few_shapes, tmp_path):
    opened(trials=3, devices=2)
    assert opened(resume=True).planned == 3
    moved = shutil.copytree(few_shapes, tmp_path / "moved")
    ledger = opened(resume=True, trials=5, num_gpus=0, data=moved, batch_size=8)
    assert (ledger.planned, ledger.settings["data"], "devices" in ledger.settings) == (5, str(moved), False)


def test_a_resume_refuses_what_would_make_trials_unlike(opened, tmp_path):
    opened(num_epochs=4)
    before = (tmp_path / "search/search.json").read_bytes()
    for change, words in [
        ({"num_epochs": 5}, "num_epochs 4 -> 5"),
        ({"lr": 0.1}, "lr auto -> 0.1"),
        ({"search": {"lr": [1]}}, "the search block"),
        ({"data": generate_shapes(tmp_path / "other", train=5, val=2, size=(64, 64))}, "has changed since"),
    ]:
        with pytest.raises(InputError, match=words):
            opened(resume=True, **change)
    assert (tmp_path / "search/search.json").read_bytes() == before


def test_a_resume_retries_only_the_failures_that_may_have_passed(opened):
    ledger = opened()
    values = ledger.trials[0].values
    ledger.trials += [Trial(2, values, "failed", error="diverged"), Trial(3, values, "failed", error="x", retry=True)]
    ledger.save()
    assert [trial.status for trial in opened(resume=True).trials] == ["unfinished", "failed", "unfinished"]


@pytest.mark.parametrize("text", ["", "[]", '{"format_version": 1}', '{"format_version": 9}'])
def test_a_damaged_ledger(tmp_path, text):
    (tmp_path / "search.json").write_text(text)
    done = cli("tune", "--resume", tmp_path)
    assert done.returncode == 2 and "search.json is" in done.stderr


def test_the_report_of_a_search_that_gained(opened, tmp_path):
    block = {"lr": {"low": 0.1, "high": 1, "log": True}, "backbone": ["$x^$", "模型"], "flip": {"low": 0, "high": 1}}
    block |= {"image_size": [64, "96x64"], "head_only": [True, False]}
    ledger = opened(trials=3, search=block, backbone=None, compound_coef=0, image_size=None)
    values = {"lr": 0.5, "backbone": "$x^$", "flip": 0.25, "image_size": [96, 64], "head_only": True}
    ledger.trials[0].status, ledger.trials[0].scores = "finished", [[1, 0.3], [2, 0.2]]
    ledger.trials += [Trial(2, values, "finished", [[1, 0.1], [2, 0.4]]), Trial(3, values, "failed", [[1, 0.9]], "x")]
    ledger.save()
    done = cli("tune", "--resume", ledger.folder)
    assert "The best is trial-002, with AP 0.400: +0.100 on the defaults' 0.300." in done.stdout
    best = yaml.safe_load((ledger.folder / "best.yaml").read_text())
    assert best.items() >= values.items() and "search" not in best
    assert (ledger.folder / "trials.png").exists()


def test_a_search_in_which_every_trial_failed_exits_1(opened):
    ledger = opened(trials=1)
    ledger.trials[0].status, ledger.trials[0].error = "failed", "It diverged."
    ledger.save()
    done = cli("tune", "--resume", ledger.folder)
    assert done.returncode == 1 and "Every trial failed. The first: It diverged." in done.stderr
    assert not (ledger.folder / "best.yaml").exists()
