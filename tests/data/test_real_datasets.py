"""Whole commands on whole datasets."""

import json
import math

import pytest

from efficientdet.config.settings import Settings
from efficientdet.data.index.build import load_dataset
from tests.data import exports as x
from tests.support import TINY_BACKBONE, cli

TINY = ("--backbone", TINY_BACKBONE, "--pretrained", "none", "--image_size", 64, "--num_epochs", 1, "-n", 0)
REAL = {  # classes, then images and boxes of train and of val
    "bccd": (3, 205, 2804, 87, 1137),
    "aquarium": (7, 448, 3324, 127, 909),
    "hit_uav": (5, 240, 2428, 60, 607),
}


def succeeded(*words):
    outcome = cli(*words)
    assert outcome.returncode == 0, outcome.stderr
    return outcome


def last_metrics(run):
    return json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])


@pytest.mark.parametrize("name", REAL)
def test_check_counts_what_training_uses(shared, name):
    summary = json.loads(succeeded("check", "--data", shared / "datasets" / name, "--json").stdout)
    counts = [split[key] for split in summary["splits"].values() for key in ("images", "boxes")]
    assert (len(summary["classes"]), *counts) == REAL[name]
    assert "similar_picture" in {problem["kind"] for problem in summary["problems"]}


@pytest.mark.parametrize("name", REAL)
def test_ground_truth_fed_back_scores_one(shared, tmp_path, name):
    folder = shared / "datasets" / name
    (file,) = (file for file in folder.glob("*/*.json") if "val" in str(file.relative_to(folder)))
    results = x.write(tmp_path / "results.json", json.dumps(x.as_results(file)))
    for truth in (("--data", folder), ("--annotations", file)):
        assert json.loads(succeeded("eval", "--results", results, *truth, "--json").stdout)["AP"] == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_a_folder_is_all_that_training_needs(shared, tmp_path, name):
    succeeded("train", "--data", shared / "datasets" / name, *TINY, "--batch_size", 64, "--output", tmp_path / "run")
    assert math.isfinite(last_metrics(tmp_path / "run")["train_loss"])


@pytest.mark.slow
def test_background_images_and_whole_batches_of_them_are_trained_on(tmp_path):
    dataset = x.random_dataset(0, (2, 2))
    dataset["train"] += [x.LabeledImage(f"empty{number}.png", (40, 40), [], number) for number in range(6)]
    succeeded(
        "train", "--data", x.yaed(tmp_path / "set", dataset), *TINY, "--batch_size", 2, "--output", tmp_path / "run"
    )
    metrics = last_metrics(tmp_path / "run")
    assert metrics["step"] == 4 and math.isfinite(metrics["train_loss"])


@pytest.mark.slow
def test_every_command_leaves_a_small_read_only_dataset_as_it_was(tmp_path):
    root = tmp_path / "set"
    x.UNSPLIT_LAYOUTS["yolo"](root, x.random_dataset())

    def state():
        paths = [root, *root.rglob("*")]
        return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}

    before = state()
    for path in before:
        path.chmod(0o555)
    try:
        succeeded("check", "--data", root, "--output", tmp_path / "check")
        words = ("--batch_size", 32, "--cache", "disk", "--output", tmp_path / "run")
        trained = succeeded("train", "--data", root, *TINY, *words)
        succeeded("eval", "-w", tmp_path / "run/last.pth", "--data", root, "--output", tmp_path / "eval")
        succeeded("predict", "-w", tmp_path / "run/last.pth", root / "images", "--output", tmp_path / "predict")
    finally:
        for path in before:
            path.chmod(0o755)
    assert state() == before
    assert trained.stdout.count("2 of the 12 images are held out") == 1
    assert "fewer than 10 boxes" in trained.stderr
    held_out = load_dataset(Settings(data=root)).splits["val"]
    scored = json.loads((tmp_path / "eval/metrics.json").read_text())["per_class"]
    assert sum(each["boxes"] for each in scored.values()) == len(held_out.boxes)
