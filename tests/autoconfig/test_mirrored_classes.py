import pytest

from efficientdet.autoconfig import mirrored_classes
from efficientdet.autoconfig.fingerprint import Fingerprint
from efficientdet.autoconfig.planner import make_plan
from efficientdet.config.settings import Settings
from efficientdet.data.index.build import load_dataset
from efficientdet.model.spec import ModelSpec
from tests.data.glyphs import write_glyphs
from tests.support import cli
from tests.training.runs import train


def found(folder, **settings):
    index = load_dataset(Settings(data=folder))
    problems = make_plan(Fingerprint.of(index), Settings(**settings), ModelSpec.standard(0, index.classes)).problems
    return {problem.fix: list(problem.records) for problem in problems}


def test_each_flip_that_is_on_names_the_pairs_that_it_swaps(tmp_path):
    write_glyphs(tmp_path, ["b", "d", "p", "<", ">", "A", "F"])
    assert found(tmp_path) == {"Train with --flip 0.": ["c0 and c1", "c3 and c4"]}
    assert found(tmp_path, flip=0, vertical_flip=0.5) == {"Train with --vertical_flip 0.": ["c0 and c2"]}
    assert found(tmp_path, augment="none") == {}


@pytest.mark.parametrize(
    ("glyphs", "count"),
    [(["F", "4"], 20), (["<", "<"], 20), (["<>", "<>"], 20), (["<>", "bd"], 20), (["<", ">"], 5)],
    ids=["asymmetric", "alike", "mixed up", "both directions", "too few"],
)
def test_other_classes_are_not_reported(tmp_path, glyphs, count):
    assert found(write_glyphs(tmp_path, glyphs, count)) == {}


def test_check_and_train_name_the_flag(tmp_path):
    (data := tmp_path / "data").mkdir()
    write_glyphs(data, ["<", ">"])
    message = "the wrong label (1): c0 and c1. Train with --flip 0."
    assert message in cli("check", "--data", data).stdout
    assert train(data, tmp_path / "a", max_time=0.001).stderr.count(message) == 1
    assert "--flip" not in train(data, tmp_path / "b", max_time=0.001, flip=0).stderr


def test_the_images_are_sampled_once_and_only_if_a_flip_is_on(tmp_path, monkeypatch):
    calls = []
    sample_crops = mirrored_classes.sample_crops
    monkeypatch.setattr(mirrored_classes, "sample_crops", lambda *args: calls.append(args) or sample_crops(*args))
    assert found(write_glyphs(tmp_path, ["<", ">"]), flip=0) == {} and not calls
    assert found(tmp_path) == found(tmp_path) != {} and len(calls) == 1
