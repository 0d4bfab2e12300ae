import itertools
import json
import shutil
import time
from types import SimpleNamespace

import pytest
import torch
from efficientdet.data.presets import augmenter_for, mosaic_share
from efficientdet.training.beginning import begin
from efficientdet.training.recipe import norm_momentum, resolve
from efficientdet.training.schedule import Schedule
from efficientdet.training.step import Stepper

import efficientdet
from efficientdet.config.settings import OPTIONS, Settings, parse_settings, serialize_settings
from efficientdet.data.dataset import CocoDataset
from efficientdet.training import loop
from efficientdet.training.diagnostics import hints
from efficientdet.training.parallel.comm import World
from efficientdet.training.resume import ResumePlan
from efficientdet.training.train_state import RunningMetrics, TrainState
from tests.data import exports as x
from tests.support import TINY_BACKBONE
from tests.training.in_processes import prepared
from tests.training.runs import stored, train


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_every_size_of_run_gets_complete_and_valid_settings(recipe):
    grid = itertools.product([1, 200, 118_000], [1, 2, 8, 256], [None, 1, 1000], ["none", "imagenet", "detector"])
    for images, batch_size, epochs, origin in grid:
        chosen = resolve(Settings(recipe=recipe, batch_size=batch_size, num_epochs=epochs), images, origin)
        assert Settings(**parse_settings(serialize_settings(vars(chosen)))).lr == chosen.lr > 0
        assert all(getattr(chosen, key) is not None for key, option in OPTIONS.items() if option.group == "Training")
        assert chosen.warmup_epochs < chosen.num_epochs and 0.01 <= norm_momentum(chosen, images) <= 0.25


def test_the_default_recipe_adapts():
    def chosen(images=1000, origin="imagenet", **settings):
        return resolve(Settings(**settings), images, origin)

    assert chosen(100).num_epochs > chosen(10_000).num_epochs < chosen(10_000, "none").num_epochs
    assert chosen(batch_size=2).lr < chosen().lr < chosen(batch_size=32).lr
    assert chosen(origin="detector").lr < chosen().lr and chosen(num_epochs=300).lr < chosen(num_epochs=5).lr
    assert chosen(origin="none").backbone_lr_factor == chosen().backbone_lr_factor == 0.25
    assert chosen(num_epochs=5).ema_decay < chosen(num_epochs=300).ema_decay
    assert (chosen(num_epochs=5).augment, chosen(num_epochs=300).augment) == ("light", "light")


def test_what_the_user_sets_stays():
    chosen = resolve(Settings(lr=0.5, augment="strong", flip=0.0, ema_decay=0.0), 100, "none")
    assert (chosen.lr, chosen.flip, chosen.ema_decay) == (0.5, 0, 0) and chosen.mosaic > 0


def test_an_epoch_sees_each_image_once_and_mosaic_ends_before_the_run():
    schedule = Schedule(resolve(Settings(num_epochs=20, batch_size=4), 10, "none"), 10, World())
    first, second, last = ([*schedule.steps(epoch, 0)] for epoch in (0, 1, 19))
    assert sorted(i for step in first for i in step.indices) == list(range(10))
    assert first[0].indices != second[0].indices and list(schedule.steps(1, 4)) == second[1:]
    assert first[0].mosaic and not last[0].mosaic


@pytest.mark.parametrize(("recipe", "shares"), [("default", [0.5, 1, 1, 0.5, 0]), ("paper", [0.5, 0.9, 0.65, 0.21, 0])])
def test_the_learning_rate_over_a_run(recipe, shares):
    schedule = Schedule(Settings(recipe=recipe, lr=2.0, num_epochs=100, warmup_epochs=2), 10, World())
    assert [schedule.learning_rate(epoch) / 2 for epoch in (1, 20, 40, 70, 100)] == pytest.approx(shares, abs=0.01)


@pytest.mark.parametrize(
    ("large", "given", "chance"), [(0, {}, 1), (3, {}, 0.7), (10, {}, 0), (10, {"mosaic": 0.4}, 0.4)]
)
def test_mosaic_follows_the_share_of_boxes_that_would_fit_in_one(tmp_path, large, given, chance):
    pictures = [x.Picture(f"{n}.png", (100, 50), [("cat", 30, 20, 90 if n < large else 60, 30)]) for n in range(10)]
    index = x.opened(x.yaed(tmp_path, {"train": pictures, "val": pictures[:1]}))
    settings = Settings(backbone=TINY_BACKBONE, pretrained="none", image_size=(64, 64), **given)
    assert begin(ResumePlan(settings, {}, {}), index).settings.mosaic == chance
    assert augmenter_for(settings, index.splits["train"], (64, 64), (0, 0, 0)).mosaic == chance  # as `check` shows it


def test_boxes_as_tall_as_a_strip_do_not_suit_a_mosaic(tmp_path):
    strips = [x.Picture("0.png", (256, 64), [("cat", 100, 8, 130, 58)])]
    assert mosaic_share(x.opened(x.yaed(tmp_path, {"val": strips}), "val").splits["val"], (256, 64)) == 0


@pytest.mark.parametrize(("recipe", "passes_through"), [("default", True), ("paper", False)])
@torch.no_grad()
def test_a_new_pyramid_passes_features_on_by_the_default_recipe_alone(recipe, passes_through):
    torch.manual_seed(0)
    network = efficientdet.create_model(["cat"], backbone=TINY_BACKBONE, pretrained="none", recipe=recipe).network
    features = [
        torch.randn(2, count, side, side) for count, side in zip(network.backbone.channels, (32, 16, 8), strict=True)
    ]
    entering, levels = network.bifpn.laterals[0](features[0]), network.bifpn(features)
    for layer in network.class_head.layers:
        levels = layer(levels)
    likeness = torch.cosine_similarity(entering.flatten(), levels[0].flatten(), dim=0)
    assert likeness > 0.25 if passes_through else abs(likeness) < 0.1


def test_a_fusion_weight_that_falls_below_zero_goes_on_learning():
    stepper, passes = prepared(World(), [2, 1])
    weights = stepper.network.bifpn.fusion_weights()[0]
    weights.data[1] = -0.01
    stepper(passes, 0, 0.0)
    stepper.backward(passes, 1, 1.0)
    assert weights.grad[1] != 0


def signs(aps, val_losses, tally=None, detections=1):
    lines = [
        {"epoch": epoch, "AP": ap, "AP50": ap, "train_loss": 1 / epoch, "val_loss": loss}
        for epoch, (ap, loss) in enumerate(zip(aps, val_losses, strict=True), 1)
    ]
    return dict(hints(TrainState(history=lines, tally=tally or RunningMetrics()), Settings(), 0.5, detections))


def test_each_sign_of_trouble_names_a_next_step_and_a_healthy_run_has_none():
    assert signs([0.0, 0.2, 0.4, 0.39, 0.41], [5, 4, 3, 3.1, 3]) == {}
    assert "efficientdet check" in signs([0.0, 0.001, 0.0], [3, 2, 1])["no_ap"]
    assert "--augment strong" in signs([0.2, 0.5, 0.44, 0.43, 0.4], [3, 2, 2.2, 2.4, 2.6])["overfitting"]
    assert "--image_size" in signs([], [], RunningMetrics(boxes=100, unmatched=30))["unmatched"]
    assert "--lr" in signs([], [], detections=0)["nothing"]


@pytest.mark.parametrize(("step_seconds", "warnings"), [(10, 1), (100, 0)])
def test_waiting_for_data_is_told_once_and_before_the_epoch_ends(
    few_shapes, tmp_path, monkeypatch, step_seconds, warnings
):
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now, monotonic=time.monotonic, time=time.time)

    def taking(seconds, function):
        def slow(*args):
            clock.now += seconds
            return function(*args)

        return slow

    monkeypatch.setattr(loop, "time", clock)
    monkeypatch.setattr(CocoDataset, "sample", taking(5, CocoDataset.sample))
    monkeypatch.setattr(Stepper, "__call__", taking(step_seconds, Stepper.__call__))
    said = train(few_shapes, tmp_path, num_epochs=1, num_workers=0).stderr
    before_validation = said.partition("Epoch 1/1")[0]
    assert said.count("Training waits for data") == before_validation.count("--num_workers (now 0)") == warnings


def test_a_run_speaks_of_crowds_of_specks_and_of_sided_classes(few_shapes, tmp_path):
    data = shutil.copytree(few_shapes, tmp_path / "data")
    for file in (data / "annotations").iterdir():
        coco = json.loads(file.read_text().replace("circle", "left hand").replace("square", "right hand"))
        specks = [{"image_id": 1, "category_id": 1, "bbox": [n % 20, n // 20, 1, 1]} for n in range(150)]
        file.write_text(json.dumps(coco | {"annotations": coco["annotations"] + specks}))
    done = train(data, tmp_path / "run")
    assert done.stderr.count("get no anchor") == 1 and "--flip 0" in done.stderr and "too small" in done.stderr
    spec = stored(tmp_path / "run")["spec"]
    assert "Anchors fitted" in done.stdout and spec["anchors"]["scale"] < 4 and spec["max_detections"] == 300
