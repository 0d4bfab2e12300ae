import json
import os
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from efficientdet.config.settings import Settings
from efficientdet.data.synthetic import generate_shapes
from efficientdet.errors import InputError
from efficientdet.weights.checkpoint import load_checkpoint, save_checkpoint
from efficientdet.weights.convert.yaed import newest_yaed_checkpoint, parse_epoch_and_step
from tests.weights.other_projects import constant_weights, yaed_shapes


def save_weights(path, weights):
    torch.save(weights, path)
    return path


def max_errors(checkpoint, reference, name):
    expected = reference["expected"](name)
    with torch.no_grad():
        actual = checkpoint.network().eval()(reference["image"]())
    ours = {
        "anchors": actual.anchors.boxes[:, [1, 0, 3, 2]],
        "deltas": actual.deltas[0],
        "scores": actual.logits[0].sigmoid(),
    }
    return {key: (tensor[expected["index"]] - expected[key]).abs().max().item() for key, tensor in ours.items()}


@pytest.fixture(scope="module")
def reference(shared):
    return runpy.run_path(str(shared / "yaed_reference/reference.py"))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "coef", "num_classes"), [("d0", 0, 90), ("d8", 8, 3)])
def test_outputs_are_yaeds_own(reference, tmp_path, name, coef, num_classes):
    checkpoint = load_checkpoint(save_weights(tmp_path / "model.pth", reference["state_dict"](name)))
    (tmp_path / "model.pth").unlink()
    assert (checkpoint.spec.compound_coef, len(checkpoint.spec.classes)) == (coef, num_classes)
    assert max(max_errors(checkpoint, reference, name).values()) < 2e-3


def test_pool_padding_matters_and_survives_our_format(reference, tmp_path):
    save_checkpoint(
        tmp_path / "ours.pth", load_checkpoint(save_weights(tmp_path / "d0.pth", reference["state_dict"]("d0")))
    )
    ours = load_checkpoint(tmp_path / "ours.pth")
    assert max_errors(ours, reference, "d0")["deltas"] < 2e-3
    other_padding = replace(ours, spec=replace(ours.spec, zero_pool_padding=False))
    assert max_errors(other_padding, reference, "d0")["deltas"] > 0.1


@pytest.mark.parametrize(("name", "coef", "num_classes"), [("d0", 0, 90), ("d8", 8, 3)])
def test_the_layouts_made_here_are_yaeds(shared, name, coef, num_classes):
    stored = np.load(shared / f"yaed_reference/{name}.npz")["shapes"]
    assert yaed_shapes(coef, num_classes) == json.loads(stored.tobytes())


@pytest.mark.parametrize("coef", range(9))
def test_every_size_loads(tmp_path, coef):
    spec = load_checkpoint(
        save_weights(tmp_path / f"efficientdet-d{coef}.pth", constant_weights(yaed_shapes(coef, 5)))
    ).spec
    assert (spec.compound_coef, len(spec.classes), spec.zero_pool_padding) == (coef, 5, True)
    assert spec.image_size[0] == (512, 640, 768, 896, 1024, 1280, 1280, 1536, 1536)[coef]
    assert spec.anchors.scale == (5 if coef == 7 else 4)


def test_d6_and_d7_are_told_apart_by_the_flag_then_the_name(tmp_path):
    unnamed = save_weights(tmp_path / "grid7-d7ab01.pth", constant_weights(yaed_shapes(6, 1)))
    with pytest.raises(InputError, match="--model d6 or --model d7"):
        load_checkpoint(unnamed)
    named = unnamed.rename(tmp_path / "efficientdet-d6_3_700.pth")
    assert load_checkpoint(named, Settings(compound_coef=7)).spec.compound_coef == 7
    with pytest.raises(InputError, match="holds a D6 or a D7"):
        load_checkpoint(named, Settings(compound_coef=8))


def test_shapes_take_precedence_over_the_file_name(tmp_path):
    checkpoint = load_checkpoint(
        save_weights(tmp_path / "efficientdet-d3_4_500.pth", constant_weights(yaed_shapes(0, 1)))
    )
    assert (checkpoint.spec.compound_coef, checkpoint.step) == (0, 500)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (Settings(compound_coef=2), r"holds a D0, but the settings ask for a D2\. Give --model d0"),
        (Settings(model="lite0"), "holds a D0, but the settings ask for a Lite0"),
        (Settings(backbone="efficientnet_b0"), "has the backbone tf_efficientnet_b0"),  # same shapes, other padding
        (Settings(anchors_scales=(1.0, 2.0)), r"trained with 9 anchors per cell, but .* make 6"),
    ],
)
def test_settings_that_contradict_the_file_are_refused(yaed_coco_file, settings, message):
    with pytest.raises(InputError, match=message):
        load_checkpoint(yaed_coco_file, settings)


def test_ninety_classes_are_cocos_categories(yaed_coco_file, shared):
    spec = load_checkpoint(yaed_coco_file, Settings(obj_list=("another", "project"))).spec
    categories = json.loads((shared / "datasets/cocoapi_eval/instances_val2014_100.json").read_text())["categories"]
    named = {number: name for number, name in zip(spec.category_ids, spec.classes, strict=True) if name}
    assert named == {each["id"]: each["name"] for each in categories}


def test_the_project_supplies_classes_anchors_and_mean(tmp_path):
    path = save_weights(tmp_path / "birds.pth", constant_weights(yaed_shapes(0, 3, anchors=4)))
    project = Settings(
        obj_list=("owl", "", "wren"),
        anchors_scales=(0.5, 1.0),
        anchors_ratios=((1.0, 1.0), (2.0, 0.5)),
        mean=(0.1, 0.2, 0.3),
    )
    spec = load_checkpoint(path, project).spec
    assert (spec.classes, spec.category_ids, spec.mean) == (project.obj_list, (1, 2, 3), project.mean)
    assert (spec.anchors.scales, spec.anchors.ratios) == (project.anchors_scales, project.anchors_ratios)
    with pytest.raises(InputError, match="give -p the project that trained it"):
        load_checkpoint(path)


def test_without_obj_list_names_come_from_the_dataset_or_are_numbers(tmp_path, logs):
    generate_shapes(tmp_path / "shapes", 2, 2)
    categories = json.loads((tmp_path / "shapes/annotations/instances_val.json").read_text())["categories"]
    path = save_weights(tmp_path / "model.pth", constant_weights(yaed_shapes(0, len(categories))))
    named = load_checkpoint(path, Settings(data=tmp_path / "shapes")).spec.classes
    assert named == tuple(each["name"] for each in sorted(categories, key=lambda each: each["id"]))
    assert "does not name" not in logs.text
    (tmp_path / "empty").mkdir()
    for folder in ("gone", "empty"):
        assert load_checkpoint(path, Settings(data=tmp_path / folder)).spec.classes[:2] == ("class 1", "class 2")
    assert "does not name" in logs.text


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("bifpn.1.conv4_up.bn.weight", None, r"1 missing \(bifpn.1.conv4_up.bn.weight\)"),
        ("regressor.header.pointwise_conv.conv.weight", None, r"missing \(regressor.header.pointwise"),
        ("bifpn.3.p6_w1", torch.ones(2), r"1 unexpected \(bifpn.3.p6_w1\)"),
        ("bifpn.0.p4_w2", torch.ones(2), r"bifpn.0.p4_w2 is \[2\], not \[3\]"),
        ("classifier.header.pointwise_conv.conv.weight", torch.ones(19, 64, 1, 1), r"is \[19, 64, 1, 1\], not \[18,"),
        ("bifpn.0.p6_w1", torch.tensor([1, torch.nan]), "bifpn.0.p6_w1 holds NaN"),
    ],
)
def test_a_mismatch_names_the_tensor(tmp_path, name, value, message):
    weights = {
        key: tensor
        for key, tensor in (constant_weights(yaed_shapes(0, 2)) | {name: value}).items()
        if tensor is not None
    }
    with pytest.raises(InputError, match=message):
        load_checkpoint(save_weights(tmp_path / "model.pth", weights))


def test_the_newest_file_has_the_highest_step(tmp_path):
    assert newest_yaed_checkpoint(tmp_path / "absent") is None
    for age, name in enumerate(["d0_9_900", "d0_10_1000", "d0_2_200", "d0", "d0_99_9999_copy"]):
        (tmp_path / f"efficientdet-{name}.pth").touch()
        os.utime(tmp_path / f"efficientdet-{name}.pth", (age, age))
    newest = newest_yaed_checkpoint(tmp_path)
    assert (newest.name, parse_epoch_and_step(newest)) == ("efficientdet-d0_10_1000.pth", (10, 1000))
    assert parse_epoch_and_step(Path("efficientdet-d0.pth")) is None
