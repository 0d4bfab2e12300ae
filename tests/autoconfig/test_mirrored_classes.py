import json

import numpy as np
import pytest

from efficientdet.autoconfig import mirrored_classes
from efficientdet.autoconfig.box_crops import BoxCrops, sample_crops
from efficientdet.autoconfig.fingerprint import Fingerprint
from efficientdet.autoconfig.planner import make_plan
from efficientdet.config.settings import Settings
from efficientdet.data.index.build import load_dataset
from efficientdet.model.spec import ModelSpec
from tests.data import exports as x
from tests.data.glyphs import write_glyphs
from tests.support import cli
from tests.training.runs import assert_same_weights, stored, train


@pytest.fixture(scope="module")
def arrows(tmp_path_factory):
    return write_glyphs(tmp_path_factory.mktemp("arrows"), ["<", ">"])


def plan_for(folder, **settings):
    index = load_dataset(Settings(data=folder))
    return make_plan(Fingerprint.of(index), Settings(**settings), ModelSpec.standard(0, index.classes))


def flip_for(folder, **settings):
    return plan_for(folder, **settings).decisions["flip"].value


def warnings_for(folder, **settings):
    problems = plan_for(folder, **settings).problems
    return {problem.fix: list(problem.records) for problem in problems if problem.kind == "mirrored_classes"}


def test_a_flip_that_was_asked_for_stays_and_names_the_pairs_that_it_swaps(tmp_path):
    write_glyphs(tmp_path, ["b", "d", "p", "<", ">", "A", "F"])
    for settings in ({"flip": 0.5}, {"recipe": "paper"}):
        assert flip_for(tmp_path, **settings) == 0.5
        assert warnings_for(tmp_path, **settings) == {"Train with --flip 0.": ["c0 and c1", "c3 and c4"]}
    assert warnings_for(tmp_path, vertical_flip=0.5) == {"Train with --vertical_flip 0.": ["c0 and c2"]}
    assert (flip_for(tmp_path), flip_for(tmp_path, augment="strong"), warnings_for(tmp_path)) == (0, 0, {})


@pytest.mark.parametrize(
    ("glyphs", "count"),
    [
        (["F", "4"], 20),
        (["F", "O", "A", "H", "X"], 20),
        (["<", "<"], 20),
        (["<>", "<>"], 20),
        (["<>", "bd"], 20),
        (["<", ">"], 5),
    ],
    ids=["two asymmetric", "one of many", "alike", "mixed up", "both directions", "too few"],
)
def test_other_classes_keep_the_flip(tmp_path, glyphs, count):
    assert flip_for(write_glyphs(tmp_path, glyphs, count)) == 0.5


def test_text_is_not_flipped(tmp_path):
    decision = plan_for(write_glyphs(tmp_path, list("234679"))).decisions["flip"]
    assert decision.value == 0 and "as text does" in decision.reason


def test_a_pair_is_found_although_both_have_the_same_slash(arrows):
    crops = sample_crops(load_dataset(Settings(data=arrows)).splits["train"], None)
    rows, columns = np.indices(crops.pixels.shape[1:3])
    crops.pixels[:, np.abs(rows - columns) < 2] = 255
    assert mirrored_classes.flip_effects(crops, 2).swapped == [[0, 1]]


def test_objects_that_face_one_way_in_a_single_image_are_no_evidence(arrows):
    pixels, labels, _ = sample_crops(load_dataset(Settings(data=arrows)).splits["train"], None)
    assert mirrored_classes.flip_effects(BoxCrops(pixels, labels, images=labels), 2).swapped == []


def test_a_rare_class_is_sampled_among_frequent_ones_and_from_all_its_images(tmp_path):
    images = [
        x.LabeledImage(f"{n}.png", (32, 16), [("rare" if n < 9 else "common", k, 0, k + 9, 9) for k in (0, 20)], n)
        for n in range(400)
    ]
    data = x.yaed(tmp_path, {"train": images[:-1], "val": images[-1:]}, classes=["rare", "common"])
    index = load_dataset(Settings(data=data))
    crops = sample_crops(index.splits["train"], None)
    assert [len(set(crops.images[crops.labels == label])) for label in (0, 1)] == [9, 40]


def test_a_run_without_a_flag_is_the_run_with_flip_0_in_every_stage(arrows, tmp_path):
    plan = json.loads(cli("check", "--data", arrows, "--json").stdout)["plan"]
    done = train(arrows, tmp_path / "planned", num_epochs=1)
    assert "(c0 and c1). --flip 0.5 overrides this" in plan["flip"]["reason"] and plan["flip"]["reason"] in done.stdout
    train(arrows, tmp_path / "given", num_epochs=1, flip=0)
    assert_same_weights(tmp_path / "planned", tmp_path / "given")
    for flags in (["--num_epochs", 2], ["--augment", "strong", "--num_epochs", 3]):
        assert cli("train", "--resume", tmp_path / "planned", *flags, "--max_time", 0.001).returncode == 0
        assert stored(tmp_path / "planned")["settings"]["flip"] == 0
    with_tta = cli("eval", "-w", tmp_path / "given", "--tta", "--output", tmp_path / "tta")
    assert "--tta is ignored" in with_tta.stderr
    assert cli("eval", "-w", tmp_path / "given", "--output", tmp_path / "plain").returncode == 0
    assert (tmp_path / "tta/detections.json").read_text() == (tmp_path / "plain/detections.json").read_text()


def test_a_run_that_began_with_flips_keeps_them_in_a_new_stage(arrows, tmp_path, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("efficientdet.autoconfig.planner.describe_flip_harm", lambda *args: None)
        train(arrows, tmp_path, num_epochs=1)
    assert cli("train", "--resume", tmp_path, "--num_epochs", 2, "--max_time", 0.001).returncode == 0
    assert stored(tmp_path)["settings"]["flip"] == 0.5


def test_the_images_are_sampled_once_and_only_if_a_flip_is_on(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(mirrored_classes, "sample_crops", lambda *args: calls.append(args) or sample_crops(*args))
    assert flip_for(write_glyphs(tmp_path, ["<", ">"]), flip=0) == 0 and not calls
    assert flip_for(tmp_path) == flip_for(tmp_path) == 0 and len(calls) == 1


@pytest.mark.parametrize("name", ["road_signs", "bccd", "aquarium", "hit_uav", "pothole"])
def test_of_the_real_datasets_only_the_road_signs_lose_the_flip(shared, name):
    assert flip_for(shared / "datasets" / name) == (0 if name == "road_signs" else 0.5)
