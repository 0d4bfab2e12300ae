"""A run keeps its split while its dataset grows or moves, and says when its score is not one for new images."""

import json
import os
import shutil

import pytest
import torch

from efficientdet.config.settings import Settings
from efficientdet.data.index.array_store import digest
from efficientdet.training.run.run_dataset import load_for_new_run
from tests.data import exports as x
from tests.data.test_hold_out import names_in, pan, photo, write_set
from tests.support import cli
from tests.training import runs

# With these names, hashing each one holds out other images among 20 than among 10.
GROWN = sorted((f"p{n}" for n in range(20)), key=digest)


def photos(stems):
    return {f"{stem}.png": photo(int(stem[1:])) for stem in stems}


def splits_of(folder):
    return {name: set(files) for name, files in json.loads((folder / "splits.json").read_text()).items()}


def train(*words, status=0):
    result = cli("train", *words)
    assert result.returncode == status, result.stderr
    return result


def scored(*words):
    return json.loads(cli("eval", *words, "--json").stdout)


@pytest.fixture
def first_round(tmp_path):
    data = write_set(tmp_path / "data", photos(GROWN[:10]))
    write_set(data, photos(["p50"]), "test")
    runs.train(data, tmp_path / "run", num_epochs=1)
    return data, tmp_path / "run"


def grow(data):
    kept = list((data / "train").iterdir())
    write_set(data, photos(GROWN))
    for file in kept:
        os.utime(file, (0, 0))


def test_a_grown_dataset_validates_on_nothing_that_was_trained_on(first_round, tmp_path):
    data, run = first_round
    first = splits_of(run)
    assert [len(files) for files in first.values()] == [8, 2, 1]
    weights = shutil.copy(run / "best.pth", tmp_path / "elsewhere.pth")
    grow(data)
    assert scored("-w", weights)["images"] == scored("-w", weights, "--data", data)["images"] == 2
    runs.train(data, tmp_path / "second", num_epochs=1, load_weights=weights)
    resumed = train("--resume", run, "--num_epochs", 2)
    assert "best.pth is scored again" in resumed.stderr
    for later in map(splits_of, (run, tmp_path / "second")):
        assert len(later["val"]) == 4 and later["val"] > first["val"] and not later["val"] & first["train"]
    assert json.loads(cli("compare", weights, tmp_path / "second", "--json").stdout)["images"] == 2


def test_a_checkpoint_of_the_first_release_keeps_its_split_too(first_round, tmp_path):
    data, run = first_round
    contents = torch.load(run / "best.pth", weights_only=True)
    del contents["splits"]
    torch.save(contents, weights := tmp_path / "old.pth")
    os.utime(weights, (1, 1))
    grow(data)
    runs.train(data, tmp_path / "second", num_epochs=1, load_weights=weights)
    assert splits_of(tmp_path / "second")["val"] == {f"train/{stem}.png" for stem in GROWN[:2]}


@pytest.mark.parametrize("num_images", [10, 20])
def test_that_split_survives_a_copy_that_changes_the_times_of_files(first_round, tmp_path, num_images):
    data, run = first_round
    shutil.rmtree(data)
    write_set(data, photos(GROWN[:num_images]))
    for name in ("best.pth", "last.pth"):
        contents = torch.load(run / name, weights_only=True)
        del contents["splits"]
        torch.save(contents, run / name)
        os.utime(run / name, (1, 1))
    for stem in GROWN[:2] if num_images == 10 else ():
        os.utime(data / f"train/{stem}.png", (0, 0))
    index = load_for_new_run(Settings(data=data, load_weights=run / "best.pth"))
    assert set(names_in(index, "val")) == {f"{stem}.png" for stem in GROWN[:2]}


def test_the_old_best_is_scored_again_on_changed_validation_data(trained_run, shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    x.edit_json(data / "annotations/instances_val.json", lambda document: document["annotations"].pop())
    x.edit_json(data / "annotations/instances_train.json", keep_eight_images)
    expected = scored("-w", trained_run.best, "--data", data)["AP"]
    words = "--data", data, "--output", tmp_path / "run", "--num_epochs", 11, "--lr", 1, "--ema_decay", 0, "--json"
    result = json.loads(train("--resume", trained_run.folder, *words).stdout)
    assert runs.metrics(tmp_path / "run")[-1]["AP"] < expected - 0.05
    assert result["best_ap"] == pytest.approx(expected, abs=0.01)
    assert scored("-w", tmp_path / "run")["AP"] == pytest.approx(expected)


def keep_eight_images(document):
    del document["images"][8:]
    ids = {image["id"] for image in document["images"]}
    document["annotations"] = [each for each in document["annotations"] if each["image_id"] in ids]


@pytest.mark.parametrize(("step", "words"), [(2, "near-copies in training"), (1, "measured on the training images")])
def test_the_line_with_the_final_score_says_why_it_is_too_high(tmp_path, step, words):
    frames = [(f"{n}.png", frame) for n, frame in enumerate(pan(0, 8))]
    write_set(tmp_path / "data", dict(frames[::step]))
    write_set(tmp_path / "data", dict(frames[step - 1 :: step]), "val")
    trained = runs.train(tmp_path / "data", tmp_path / "run", num_epochs=1)
    evaluated = cli("eval", "-w", tmp_path / "run")
    for result, start in ((trained, "Best mAP50-95"), (evaluated, "mAP50-95 is")):
        (line,) = (line for line in (result.stdout + result.stderr).splitlines() if line.startswith(start))
        assert words in line


def test_a_clean_split_has_no_caveat(trained_run):
    assert scored("-w", trained_run.best)["caveat"] == ""


def test_sources_with_equal_names_can_move_and_change_their_order(tmp_path):
    sites = [
        x.yaed(tmp_path / f"old/site{n}/export", x.random_dataset(n, (3, 2), [name]), classes=[name])
        for n, name in enumerate(("cat", "dog", "owl"))
    ]
    train(*runs.words(sites[0], tmp_path / "run", num_epochs=1, train_only=sites[2]), "--data", sites[1])
    new = (tmp_path / "old").rename(tmp_path / "new")
    assert scored("-w", tmp_path / "run", "--data_path", new)["images"] == 4
    flat = tmp_path / "flat"
    shutil.copytree(new / "site0/export", flat / "export")
    assert "would both be" in cli("eval", "-w", tmp_path / "run", "--data_path", flat).stderr

    refused = train("--resume", tmp_path / "run", "--output", tmp_path / "copy", "--num_epochs", 2, status=2)
    assert "no such folder" in refused.stderr and not (tmp_path / "copy").exists()
    words = [word for n in (2, 1, 0) for word in ("--data", new / f"site{n}/export")]
    resumed = train("--resume", tmp_path / "run", "--output", tmp_path / "copy", "--num_epochs", 2, *words)
    assert "has changed" not in resumed.stderr
    assert scored("-w", tmp_path / "copy")["images"] == 4
