import dataclasses
import itertools
import types
import typing

import pytest
import torch

import efficientdet
from efficientdet.config.recipes import RECIPES, apply_recipe
from efficientdet.config.resolved_settings import ResolvedSettings
from efficientdet.config.settings import Settings, parse_settings, serialize_settings
from efficientdet.training.run.resume import ResumePlan, prepare_start
from tests.data import exports
from tests.support import TINY_BACKBONE
from tests.training.in_processes import resolved

RUNS = list(itertools.product([1, 200, 118_000], [1, 2, 8, 256], [None, 1, 1000], ["none", "imagenet", "detector"]))


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_size_of_run_gets_complete_and_usable_settings(recipe):
    for num_images, batch_size, num_epochs, origin in RUNS:
        settings = resolved(num_images, origin, recipe=recipe, batch_size=batch_size, num_epochs=num_epochs)
        assert None not in vars(settings).values()
        assert settings.lr > 0 and settings.warmup_epochs < settings.num_epochs >= settings.val_interval
        assert 0 < settings.bn_momentum < 1 and 0 <= settings.ema_decay < 1


def test_no_resolved_setting_is_optional():
    assert [f.name for f in dataclasses.fields(ResolvedSettings) if types.NoneType in typing.get_args(f.type)] == []


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_stored_config_is_not_changed_by_the_recipe_even_for_other_data(recipe):
    for num_images, batch_size, num_epochs, origin in RUNS:
        config = apply_recipe(Settings(recipe=recipe, batch_size=batch_size, num_epochs=num_epochs), num_images, origin)
        stored = serialize_settings(config)
        assert serialize_settings(apply_recipe(Settings(**parse_settings(stored)), 77, "none", 0.5, 0.3)) == stored


def test_the_default_recipe_adapts_to_the_run():
    def chosen(num_images=1000, origin="imagenet", **settings):
        return resolved(num_images, origin, **settings)

    assert chosen(100).num_epochs > chosen(10_000).num_epochs < chosen(10_000, "none").num_epochs
    assert chosen(batch_size=2).lr < chosen().lr < chosen(batch_size=32).lr
    assert chosen(origin="detector").lr == pytest.approx(chosen().lr / 2, rel=0.01)
    assert chosen(200, "detector", num_epochs=3).warmup_epochs == chosen(200, num_epochs=3).warmup_epochs / 5
    assert chosen(num_epochs=300).lr < chosen(num_epochs=5).lr
    assert chosen(num_epochs=5).ema_decay < chosen(num_epochs=300).ema_decay
    assert chosen(num_epochs=5).bn_momentum > chosen(num_epochs=300).bn_momentum


def test_the_users_values_are_kept_even_when_they_are_zero():
    settings = resolved(lr=0.5, augment="strong", flip=0.0, ema_decay=0.0)
    assert (settings.lr, settings.augmentation["flip"], settings.ema_decay) == (0.5, 0, 0)
    assert settings.augmentation["mosaic"] > 0


@pytest.mark.parametrize(
    ("num_large", "flags", "probability"), [(0, {}, 1), (3, {}, 0.7), (10, {}, 0), (10, {"mosaic": 0.4}, 0.4)]
)
def test_the_mosaic_probability_is_the_fraction_of_boxes_that_fit_in_one(tmp_path, num_large, flags, probability):
    boxes = [("cat", 30, 20, 90 if number < num_large else 60, 30) for number in range(10)]
    images = [exports.LabeledImage(f"{number}.png", (100, 50), [box]) for number, box in enumerate(boxes)]
    index = exports.opened(exports.yaed(tmp_path, {"train": images, "val": images[:1]}))
    settings = Settings(backbone=TINY_BACKBONE, pretrained="none", image_size=(64, 64), **flags)
    assert prepare_start(ResumePlan(settings, {}, {}), index).config["mosaic"] == probability


def test_boxes_as_tall_as_a_wide_image_do_not_fit_in_a_mosaic(tmp_path):
    images = [exports.LabeledImage("0.png", (256, 64), [("cat", 100, 8, 130, 58)])]
    assert exports.opened(exports.yaed(tmp_path, {"val": images}), "val").splits["val"].mosaic_fraction((256, 64)) == 0


@pytest.mark.parametrize(("recipe", "near_identity"), [("default", True), ("paper", False)])
@torch.no_grad()
def test_only_the_default_recipe_initializes_the_bifpn_near_the_identity(recipe, near_identity):
    torch.manual_seed(0)
    network = efficientdet.create_model(["cat"], backbone=TINY_BACKBONE, pretrained="none", recipe=recipe).network
    features = [
        torch.randn(2, count, side, side) for count, side in zip(network.backbone.channels, (32, 16, 8), strict=True)
    ]
    levels = network.bifpn(features)
    for layer in network.class_head.layers:
        levels = layer(levels)
    similarity = torch.cosine_similarity(network.bifpn.laterals[0](features[0]).flatten(), levels[0].flatten(), dim=0)
    assert similarity > 0.25 if near_identity else abs(similarity) < 0.1
