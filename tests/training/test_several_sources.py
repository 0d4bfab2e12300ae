"""Training on several sources, files and partial labels, and what later commands remember of them."""

import json
import os
import shutil
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import pytest
import torch
import yaml

import efficientdet
from efficientdet.common.ground_truth import GroundTruth
from efficientdet.config.project import TrainRequest
from efficientdet.data.dataset import CocoDataset
from efficientdet.data.transforms import Augmenter
from efficientdet.model.efficientdet import compute_losses
from efficientdet.model.ignore import IgnoreRules
from efficientdet.model.loss import CRITERIA
from efficientdet.training.model_setup import build_criterion
from efficientdet.tuning.search import open_search
from tests.data import exports as x
from tests.model.samples import random_boxes, random_images, random_network
from tests.support import cli
from tests.training import runs
from tests.training.in_processes import resolved


@pytest.fixture
def sources(tmp_path):
    """A folder that labels cats and kittens, and a zip that labels owls."""
    day = x.yaed(tmp_path / "data/day", x.random_dataset(1, classes=("cat", "kitten")), classes=("cat", "kitten"))
    shutil.make_archive(tmp_path / "data/night", "zip", x.voc(tmp_path / "voc", x.random_dataset(2, classes=("owl",))))
    return [day, tmp_path / "data/night.zip"]


def evaluate(*words):
    outcome = cli("eval", *words, "--json")
    assert outcome.returncode == 0, outcome.stderr
    return json.loads(outcome.stdout) | {"advice": None}  # It names paths, and differs for a results file.


@pytest.mark.parametrize("loss", CRITERIA)
@pytest.mark.parametrize("kernels", ["0", "1"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_first_releases_masked_loss_is_that_of_a_model_without_the_class(loss, kernels, dtype):
    outputs = random_network()(random_images(2, (96, 64)))
    logits = (outputs.logits.detach() + 3 * torch.randn(outputs.logits.shape)).to(dtype).requires_grad_()
    boxes, labels = random_boxes([3, 2], (96, 64), classes=2)
    labels[1, :2] += 1  # The second image lacks class 0, which its padding refers to.
    criterion = CRITERIA[loss]([1, 1, 1])
    criterion.ignore_rules = IgnoreRules(whole_classes=True)
    mask = torch.tensor([[True, True, False], [False, True, True]])
    with mock.patch.dict(os.environ, {"EFFICIENTDET_KERNELS": kernels}):
        ground_truth = GroundTruth(boxes, labels, mask)
        actual = compute_losses(criterion, outputs._replace(logits=logits), ground_truth).classification
        expected = sum(
            compute_losses(
                criterion,
                outputs._replace(logits=logits[i : i + 1, :, i : i + 2], deltas=outputs.deltas[i : i + 1]),
                GroundTruth(boxes[i : i + 1], (labels[i : i + 1] - i).clamp(min=-1)),
            ).classification
            for i in range(2)
        )
        gradient, expected_gradient = (torch.autograd.grad(each, logits)[0] for each in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
    torch.testing.assert_close(gradient, expected_gradient)
    assert torch.equal(gradient.any(1), mask)


@pytest.mark.slow
def test_a_run_keeps_its_sources_and_its_class_map(tmp_path, sources):
    words = runs.words(None, saved_path=tmp_path / "logs", mosaic=1, num_epochs=1, class_map="kitten=cat")
    outcome = cli("train", "--data", sources[0], "--data", sources[1], *words)
    assert outcome.returncode == 0 and "16 training images" in outcome.stdout, outcome.stderr
    assert "night.zip: classes that this source does not list are masked" in outcome.stdout
    (run,) = (tmp_path / "logs/day+night").iterdir()
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert (config["data"], config["class_map"]) == (list(map(str, sources)), {"kitten": "cat"})

    metrics = evaluate("-w", run, "--output", tmp_path / "report")
    assert (metrics["images"], list(metrics["per_class"])) == (8, ["cat", "owl"])
    detections = json.loads((tmp_path / "report/detections.json").read_text())
    assert {(each["image_id"].split(":")[0], each["category_id"]) for each in detections} <= {("day", 1), ("night", 2)}
    unknown = {"detections": None, "images_with_detections": None}  # The file has no masked detections.
    from_file = metrics | {"masked_classes": {name: each | unknown for name, each in metrics["masked_classes"].items()}}
    assert evaluate("-p", run / "config.yaml", "--results", tmp_path / "report/detections.json") == from_file
    assert list(evaluate("-w", run, "--data", sources[0])["per_class"]) == ["cat"]
    assert list(evaluate("-w", run, "--data", sources[1])["per_class"]) == ["owl"]  # It has no kittens.
    assert list(evaluate("-w", run, "--data", sources[0], "--class_map", "none")["per_class"]) == ["cat", "kitten"]
    assert "class_map names 'kiten'" in cli("eval", "-w", run, "--class_map", "kiten=cat").stderr

    moved = (tmp_path / "data").rename(tmp_path / "moved")
    assert evaluate("-w", run, "--data_path", moved) == metrics
    resumed = cli("train", "--resume", run, "--data", moved / "day", "--data", moved / "night.zip", "--num_epochs", 2)
    assert resumed.returncode == 0 and "has changed" not in resumed.stderr, resumed.stderr
    assert [line["epoch"] for line in runs.metrics(run)] == [1, 2]


def test_a_file_works_like_a_folder(tmp_path):
    file = x.yolo(tmp_path / "data/pets", x.random_dataset()) / "data.yaml"
    runs.train(file, saved_path=tmp_path / "logs", num_epochs=1)
    runs.train(file, saved_path=tmp_path / "logs", resume=True)
    (run,) = (tmp_path / "logs/pets").iterdir()
    assert (runs.stored(run)["settings"]["data"], len(runs.metrics(run))) == (str(file), 2)
    metrics = evaluate("--data", file, "--saved_path", tmp_path / "logs")
    assert evaluate("-w", run, "--data_path", (tmp_path / "data").rename(tmp_path / "moved")) == metrics


@pytest.mark.parametrize("partial_labels", [None, False])
def test_training_leaves_a_class_alone_that_no_training_image_labels(tmp_path, sources, partial_labels):
    owls = x.yaed(tmp_path / "owls", {"val": x.random_dataset(classes=("owl",))["val"]}, classes=("owl",))
    settings = runs.TINY | {"num_epochs": 1, "accumulate": 2, "mosaic": 1, "ema_decay": 0}
    run = efficientdet.train(
        data=[sources[0], owls], output=tmp_path / "run", partial_labels=partial_labels, **settings
    )
    bias = runs.stored(run.folder)["model"]["class_head.predict.bias"].view(-1, 3)
    is_unchanged = (bias == torch.tensor(1 / 99).double().log().float()).all(0)
    assert is_unchanged.tolist() == [False, False, partial_labels is None]


def test_a_search_takes_several_sources(tmp_path, sources):
    project = x.write(tmp_path / "pets.yml", "data: [data/day, data/night.zip]\nclass_map: {kitten: cat}\n")
    request = TrainRequest.load(project, runs.TINY | {"output": tmp_path / "search"})
    for values in (request.values, request.values | {"resume": True}):
        with ExitStack() as stack:
            state = open_search(replace(request, values=values), 2, stack)
            state.save()
        assert (state.settings["data"], state.settings["class_map"]) == (list(map(str, sources)), {"kitten": "cat"})


def test_a_run_of_the_first_release_resumes_with_whole_classes_masked(tmp_path, sources):
    def rules_after_one_step(*words):
        assert cli("train", *words, "--max_time", "0.001s").returncode == 0
        return runs.stored(run)["training"]["ignore_rules"]

    run = tmp_path / "run"
    words = "--data", sources[0], "--data", sources[1], *runs.words(None, run)
    assert rules_after_one_step(*words) == {"regions": True, "whole_classes": False}
    checkpoint = runs.stored(run)
    del checkpoint["training"]["ignore_rules"]
    torch.save(checkpoint, run / "last.pth")
    for _ in range(2):
        assert rules_after_one_step("--resume", run) == {"regions": False, "whole_classes": True}


@pytest.mark.parametrize(
    ("num_sources", "mosaic", "saved", "is_weighted"),
    [(2, 1, {}, False), (2, 0, {}, True), (1, 1, {}, True), (2, 1, {"state": "of the first release"}, True)],
)
def test_rare_classes_get_either_more_mosaics_or_a_higher_weight(sources, num_sources, mosaic, saved, is_weighted):
    dataset = CocoDataset(sources[:num_sources], augmenter=Augmenter(64, mosaic=mosaic))
    weights = build_criterion(resolved(precision="fp32"), dataset, saved).class_weights
    counts = dataset.split.class_counts()
    assert (weights[counts.argmin()] > weights[counts.argmax()]) == is_weighted
