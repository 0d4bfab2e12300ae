"""Training with --unlabeled and --teacher."""

import copy
import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

import efficientdet
from efficientdet.config.settings import Settings
from efficientdet.data.synthetic import generate_shapes
from efficientdet.training.run.run_dataset import load_for_new_run
from efficientdet.training.semi_supervised import pseudo_labels
from efficientdet.training.semi_supervised.guard import MAX_MARGIN
from efficientdet.training.semi_supervised.labeler import PseudoLabeler
from efficientdet.training.semi_supervised.teacher import Teacher
from efficientdet.weights.checkpoint import load_checkpoint, save_checkpoint
from tests.support import cli, environment
from tests.training.runs import TINY, assert_same_weights, curves, metrics, stored, train, words

pytestmark = pytest.mark.slow

# A real SIGKILL, when the sixth step would be saved. The fifth is in the middle of a round.
KILLED_RUN = """
import os, signal, sys
from efficientdet.cli import main
from efficientdet.training.trainer import Trainer

save = Trainer.save_checkpoint
Trainer.save_checkpoint = lambda self: os.kill(os.getpid(), signal.SIGKILL) if self.state.step == 6 else save(self)
main(sys.argv[1:])
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Seven labeled images, so an epoch has 16 items and 2 steps."""
    folder = generate_shapes(tmp_path_factory.mktemp("labeled") / "shapes", train=7, val=9, size=(96, 80), seed=1)
    (folder / "test").mkdir()
    Image.effect_mandelbrot((96, 80), (-2, -1, 1, 1), 50).save(folder / "test" / "t.png")
    coco = json.loads((folder / "annotations" / "instances_val.json").read_text())
    coco |= {"images": [{"id": 1, "file_name": "t.png"}], "annotations": coco["annotations"][:1]}
    (folder / "annotations" / "instances_test.json").write_text(json.dumps(coco))
    return folder


@pytest.fixture(scope="module")
def unlabeled(tmp_path_factory):
    """A dataset whose 12 training images are used without their labels."""
    return generate_shapes(tmp_path_factory.mktemp("unlabeled") / "shapes", train=12, val=1, size=(96, 80), seed=2)


@pytest.fixture(scope="module")
def settings(trained_run, unlabeled):
    """The model is trained already, so that it can teach. Rounds begin at steps 2, 4 and 6."""
    values = {"image_size": 96, "batch_size": 8, "num_epochs": 4, "val_interval": 4, "precision": "fp32"}
    values |= {"optim": "sgd", "lr": 1e-3, "freeze_bn": True}
    return values | {"load_weights": trained_run.best, "unlabeled": unlabeled / "train"}


@pytest.fixture(scope="module")
def uninterrupted(data, settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted")
    train(data, folder, **settings)
    return folder


def train_until(epoch, data, output, **settings):
    def stop(line):
        if line["epoch"] == epoch:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        efficientdet.train(data=data, output=output, callbacks=[stop], **TINY | settings | {"val_interval": 1})


def saved_labels(run, pool="unlabeled"):
    return stored(run)["training"]["pseudo_labeler"]["labels"][pool]


def precision_of(labels, dataset):
    """The fraction of the pseudo-labels that match a box of their class in the training split of `dataset`."""
    truth = json.loads((dataset / "annotations" / "instances_train.json").read_text())["annotations"]
    corners = torch.tensor([[x, y, x + w, y + h] for x, y, w, h in (each["bbox"] for each in truth)])
    keys = torch.tensor([[each["image_id"] - 1, each["category_id"] - 1] for each in truth])
    is_same = (torch.stack([labels["image_indices"], labels["labels"]], 1)[:, None] == keys).all(2)
    is_right = (box_iou(labels["boxes"], corners) * is_same).amax(1) > 0.5
    return is_right[~labels["is_uncertain"]].double().mean().item()


def test_the_ema_labels_the_images_after_the_burn_in(uninterrupted, unlabeled):
    assert precision_of(saved_labels(uninterrupted), unlabeled) > 0.6
    tags = curves(uninterrupted)
    assert [step for step, count in tags["pseudo_labels_by_class/circle"] if count] == [2, 4, 6]
    assert "pseudo_label_pictures/0" in tags
    assert [(line["epoch"], line["step"]) for line in metrics(uninterrupted)] == [(4, 8)]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_run_ends_bit_identical(data, settings, uninterrupted, tmp_path):
    command = [sys.executable, "-c", KILLED_RUN, "train", *words(data, tmp_path, **settings, save_interval=1)]
    assert subprocess.run(command, env=environment(), capture_output=True).returncode == -signal.SIGKILL
    assert stored(tmp_path)["step"] == 5
    done = cli("train", "--resume", tmp_path, "--num_workers", 1)
    assert done.returncode == 0, done.stderr
    assert_same_weights(tmp_path, uninterrupted)
    for tag in ("loss/total", "pseudo_labels/boxes"):
        assert curves(tmp_path)[tag] == curves(uninterrupted)[tag]


def test_two_devices_learn_what_one_does(data, settings, uninterrupted, tmp_path):
    train(data, tmp_path, **settings, devices=2)
    torch.testing.assert_close(saved_labels(tmp_path), saved_labels(uninterrupted), rtol=0, atol=0.01)
    torch.testing.assert_close(stored(tmp_path)["model"], stored(uninterrupted)["model"], rtol=1e-3, atol=1e-4)


def test_copies_of_scored_images_are_left_out_and_a_run_without_others_goes_on(data, settings, tmp_path):
    (tmp_path / "new").mkdir()
    Image.open(data / "val" / "0003.png").resize((192, 160)).save(tmp_path / "new" / "copy.jpg")
    (tmp_path / "new" / "damaged.jpg").write_text("not an image")
    flags = words(data, tmp_path / "run", **settings | {"unlabeled": tmp_path / "new", "num_epochs": 1})
    done = cli("train", *flags, "--unlabeled", data / "t*" / "*.png")
    assert done.returncode == 0, done.stderr
    assert "Unlabeled: 0 images" in done.stderr and "test images: 2; training images: 7" in done.stderr
    assert "damaged.jpg" in done.stderr


def test_a_run_that_pseudo_labels_make_worse_goes_back_and_continues_without(data, settings, tmp_path, monkeypatch):
    label = pseudo_labels.label_unlabeled

    def wrong_labels(*arguments):
        labels = label(*arguments)
        return replace(labels, boxes=np.add(labels.boxes, (-8, -8, 8, 8)), labels=np.zeros_like(labels.labels))

    start_round = PseudoLabeler.start_round
    weights = []  # of the student and its EMA, after each round has begun

    def recorded_round(self, progress, epochs, networks, *others):
        start_round(self, progress, epochs, networks, *others)
        weights.append([copy.deepcopy(network.state_dict()) for network in networks])

    monkeypatch.setattr(pseudo_labels, "label_unlabeled", wrong_labels)
    monkeypatch.setattr(PseudoLabeler, "start_round", recorded_round)
    done = train(data, tmp_path, **settings | {"num_epochs": 8, "val_interval": 8, "optim": "adamw", "lr": 3e-3})
    assert "continues with the labels alone" in done.stderr
    aps = [ap for _, ap in curves(tmp_path)["pseudo_labels/student_AP"]]
    assert len(aps) == len(weights) and aps[-1] < max(aps) - 0.03
    best_ema = weights[np.argmax(aps)][1]
    torch.testing.assert_close(weights[-1], [best_ema, best_ema], rtol=0, atol=0)
    assert stored(tmp_path)["training"]["pseudo_labeler"]["labels"] == {}


def test_a_mostly_empty_pool_teaches_background_and_is_drawn_rarely_even_if_the_model_later_finds_objects(
    data, settings, tmp_path, monkeypatch
):
    detect = Teacher.detect
    shares = []
    box_counts = []

    def in_one_image_at_first(self, cache, *others):
        found = detect(self, cache, *others)
        return found[found.image_indices == 0] if cache.split.name == "unlabeled" and not shares else found

    start_round = PseudoLabeler.start_round

    def recorded_round(self, *arguments):
        start_round(self, *arguments)
        shares.extend(part.share for part in self.student_set.parts)
        box_counts.extend(np.diff(part.dataset.split.offsets) for part in self.student_set.parts)

    monkeypatch.setattr(Teacher, "detect", in_one_image_at_first)
    monkeypatch.setattr(PseudoLabeler, "start_round", recorded_round)
    assert train(data, tmp_path, **settings).stderr.count("drawn 17% as often") == 1
    assert len(saved_labels(tmp_path)["image_indices"].unique()) > 6
    assert shares == pytest.approx([2 / 12] * 3)
    assert (box_counts[0] > 0).tolist() == [True] + [False] * 11


def test_the_images_of_the_pool_and_of_a_teacher_do_not_validate_a_later_run(
    unlabeled, uninterrupted, trained_run, tmp_path
):
    labeled_now = shutil.copytree(unlabeled, tmp_path / "pool")
    (labeled_now / "annotations" / "instances_val.json").unlink()
    shutil.rmtree(labeled_now / "val")

    def num_held_out(**weights):
        return 12 - len(load_for_new_run(Settings(data=labeled_now, **weights)).splits["train"])

    assert num_held_out(load_weights=trained_run.best) > 0
    assert num_held_out(load_weights=uninterrupted / "best.pth") == 0
    assert num_held_out(load_weights=trained_run.best, teacher=uninterrupted / "best.pth") == 0
    chosen = efficientdet.select(uninterrupted, labeled_now / "train", count=3, output=tmp_path / "selected")
    assert len(chosen.selected) == 3  # They still need labels.


def test_a_run_goes_on_exactly_after_its_teacher_and_its_pool_have_moved(data, unlabeled, trained_run, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    shutil.copytree(unlabeled / "train", old / "pool")
    shutil.copy(trained_run.best, old / "teacher.pth")
    values = {"teacher": old / "teacher.pth", "unlabeled": old / "pool", "batch_size": 8, "val_interval": 1}
    train(data, tmp_path / "whole", **values)
    train_until(1, data, tmp_path / "parts", **values)
    old.rename(new)
    (new / "project.yml").write_text("teacher: teacher.pth\nunlabeled: pool\n")
    done = cli("train", "-p", new / "project.yml", "--resume", tmp_path / "parts")
    assert done.returncode == 0, done.stderr
    assert_same_weights(tmp_path / "parts", tmp_path / "whole")

    shutil.rmtree(new)
    efficientdet.train(resume=tmp_path / "parts", teacher="none", unlabeled="none", num_epochs=3)
    assert [line["step"] for line in metrics(tmp_path / "parts")] == [2, 4, 5]


def test_another_teacher_in_place_of_the_old_one_is_scored_again(data, trained_run, tmp_path):
    file = shutil.copy(trained_run.best, tmp_path / "teacher.pth")
    train_until(1, data, tmp_path / "run", teacher=file, batch_size=8)
    old_labels = saved_labels(tmp_path / "run", "labeled")
    teacher = load_checkpoint(file)
    wrong_names = (*teacher.spec.classes[1:], teacher.spec.classes[0])
    save_checkpoint(file, replace(teacher, spec=replace(teacher.spec, classes=wrong_names)))
    done = cli("train", "--resume", tmp_path / "run")
    assert "teacher has changed" in done.stderr
    assert stored(tmp_path / "run")["training"]["pseudo_labeler"]["round"]["fixed_score"]["ap50"] < 0.5
    assert not torch.equal(saved_labels(tmp_path / "run", "labeled")["boxes"], old_labels["boxes"])


def test_the_validation_images_of_the_starting_weights_are_left_out(data, shapes, settings, tmp_path):
    done = train(data, tmp_path, **settings | {"unlabeled": shapes / "val", "num_epochs": 1})
    assert "Unlabeled: 0 images" in done.stderr


def test_pseudo_labeled_images_count_as_trained_on_after_they_have_validated(unlabeled, uninterrupted):
    index = load_for_new_run(Settings(data=unlabeled))
    pool = index.splits["train"]
    history = load_checkpoint(uninterrupted / "best.pth").splits
    history = history.after_training_on(replace(index, splits={"train": index.splits["val"], "val": pool}))
    assert np.all(history.find_images(pool))


def test_fewer_validation_labels_on_resume_do_not_count_as_a_fall(data, settings, tmp_path):
    data = shutil.copytree(data, tmp_path / "data")
    train_until(2, data, tmp_path / "run", **settings | {"num_epochs": 6})
    file = data / "annotations" / "instances_val.json"
    coco = json.loads(file.read_text())
    file.write_text(json.dumps(coco | {"annotations": coco["annotations"][::2]}))
    done = cli("train", "--resume", tmp_path / "run")
    aps = [ap for _, ap in curves(tmp_path / "run")["pseudo_labels/student_AP"]]
    assert max(aps[-2:]) < aps[0] - MAX_MARGIN
    assert done.returncode == 0 and "labels alone" not in done.stderr


def test_a_teacher_may_have_another_input_and_other_classes(data, unlabeled, trained_run, tmp_path):
    teacher = load_checkpoint(trained_run.best)
    save_checkpoint(tmp_path / "t.pth", replace(teacher, spec=replace(teacher.spec, classes=("Circle", "square", "x"))))
    student = {"obj_list": "triangle,square,circle", "anchor_scale": 2, "batch_size": 8, "num_epochs": 1}
    done = train(data, tmp_path / "run", teacher=tmp_path / "t.pth", unlabeled=unlabeled / "train", **student)
    assert "used until the student is better" in done.stdout and "teach them: 'triangle'" in done.stderr
    names = stored(tmp_path / "run")["spec"]["classes"]
    original = torch.tensor([teacher.spec.classes.index(name) for name in names])
    labels = saved_labels(tmp_path / "run")
    assert {names[label] for label in labels["labels"]} == {"circle", "square"}
    assert precision_of(labels | {"labels": original[labels["labels"]]}, unlabeled) > 0.6
    labels = saved_labels(tmp_path / "run", "labeled")
    assert precision_of(labels | {"labels": original[labels["labels"]]}, data) == 1

    save_checkpoint(tmp_path / "t.pth", replace(teacher, spec=replace(teacher.spec, classes=("a", "b", "c"))))
    assert "none of the dataset's classes" in train(data, tmp_path / "no", teacher=tmp_path / "t.pth", status=2).stderr


def test_two_devices_get_the_labels_from_a_teacher_that_one_does(data, unlabeled, trained_run, tmp_path):
    values = {"teacher": trained_run.folder, "unlabeled": unlabeled / "train", "batch_size": 8, "num_epochs": 1}
    for devices in (1, 2):
        train(data, tmp_path / str(devices), **values, devices=devices)
    for pool in ("labeled", "unlabeled"):
        one, two = (saved_labels(tmp_path / name, pool) for name in "12")
        assert len(one["boxes"])
        torch.testing.assert_close(two, one, rtol=0, atol=0.01)


def test_a_teacher_that_is_no_better_is_reported_at_the_start_and_not_used(data, settings, trained_run, tmp_path):
    done = train(data, tmp_path, **settings | {"unlabeled": None, "teacher": trained_run.best, "max_time": "0.001s"})
    assert "no larger than the student" in done.stderr and "no better than the student" in done.stderr
    assert stored(tmp_path)["training"]["pseudo_labeler"]["labels"] == {}


def test_tiles_partial_labels_and_a_time_budget_work_together(data, unlabeled, settings, tmp_path):
    sheet = np.hstack([np.asarray(Image.open(unlabeled / "train" / f"{number:04}.png")) for number in range(1, 5)])
    Image.fromarray(sheet).save(tmp_path / "sheet.png")
    circles = generate_shapes(tmp_path / "circles", train=2, val=1, size=(96, 80), seed=3)
    for file in (circles / "annotations").iterdir():
        coco = json.loads(file.read_text())
        coco["annotations"] = [each | {"category_id": 1} for each in coco["annotations"]]
        file.write_text(json.dumps(coco | {"categories": coco["categories"][:1]}))
    values = settings | {"unlabeled": tmp_path / "sheet.png", "tile": 96, "time_budget": "1h", "num_epochs": 2}
    done = cli("train", *words(data, tmp_path / "run", **values), "--data", circles)
    assert done.returncode == 0, done.stderr
    boxes = saved_labels(tmp_path / "run")["boxes"]
    assert boxes[:, 0].max() > 2 * 96 and (boxes[:, 2:] - boxes[:, :2]).median() < 40
