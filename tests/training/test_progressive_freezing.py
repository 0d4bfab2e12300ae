"""Progressive freezing."""

import copy

import pytest
import torch

import efficientdet
from efficientdet import kernels
from efficientdet.training.parallel.distributed import World
from efficientdet.training.progressive_freezing import ProgressiveFreezer, applies_to
from tests.model.samples import random_images, random_network
from tests.training.in_processes import SIZE, resolved, step_and_batch
from tests.training.runs import TINY, assert_same_weights, metrics, stored, train


def test_it_is_the_default_only_for_a_pretrained_efficientnet_that_is_trained():
    network = random_network()
    assert applies_to(network, resolved(origin="imagenet")) and applies_to(network, resolved(origin="detector"))
    assert not applies_to(network, resolved(origin="none"))
    for settings in ({"recipe": "paper"}, {"head_only": True}, {"compile": True}):
        assert not applies_to(network, resolved(origin="imagenet", **settings))
    assert not applies_to(random_network(backbone="test_resnet"), resolved(origin="imagenet"))


@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize(("progress", "num_frozen"), [(0.29, 0), (0.3, 1), (0.6, 2)])
def test_the_frozen_feature_maps_are_those_of_inference_and_the_others_learn(progress, num_frozen, low_memory):
    train_step, micro_batches = step_and_batch(World(), [2, 1], low_memory=low_memory)
    train_step.run(micro_batches, 0.01)
    images = random_images(2, SIZE)
    reference = random_network(size=SIZE).eval()
    reference.load_state_dict(copy.deepcopy(train_step.network.state_dict()))
    before = reference.backbone(images)

    ProgressiveFreezer(train_step.model).update(progress)
    train_step.run(micro_batches, 0.01)
    reference.load_state_dict(train_step.network.state_dict())
    unchanged = [torch.equal(old, new) for old, new in zip(before, reference.backbone(images), strict=True)]
    assert unchanged == [level < num_frozen for level in range(3)]
    in_training = train_step.network.backbone(images)
    torch.testing.assert_close(in_training[:num_frozen], before[:num_frozen], rtol=1e-3, atol=1e-4)


@pytest.mark.skipif(not kernels.has_supported_cpu(), reason="needs a CPU with AVX2")
def test_in_bf16_on_a_cpu_only_the_output_of_the_frozen_layers_is_rounded():
    train_step, _ = step_and_batch(World(), [2, 1])
    ProgressiveFreezer(train_step.model).update(0.3)
    images = random_images(2, SIZE)
    exact = train_step.network.backbone(images)[0]
    with torch.autocast("cpu", torch.bfloat16):
        mixed = train_step.network.backbone(images)[0]
    torch.testing.assert_close(mixed, exact.bfloat16(), rtol=0, atol=0)


def test_a_run_in_bf16_announces_its_phases_and_trains_through_them(few_shapes, tmp_path):
    done = train(few_shapes, tmp_path, progressive_freezing=True, num_epochs=1, precision="bf16")
    assert "frozen: the backbone's early layers, from 30% of the run" in done.stdout
    assert [(line["step"], line["skipped_steps"]) for line in metrics(tmp_path)] == [(4, 0)]


@pytest.mark.slow
def test_two_devices_resume_bit_identically_between_the_phases(few_shapes, tmp_path):
    # Without SyncBatchNorm, the ranks have different statistics until a layer is frozen.
    settings = TINY | {"progressive_freezing": True, "num_epochs": 5, "devices": 2, "sync_bn": False}

    def stop_in_epoch_2(line):
        if line["epoch"] == 2:
            raise InterruptedError

    efficientdet.train(data=few_shapes, output=tmp_path / "whole", **settings)
    with pytest.raises(InterruptedError):
        efficientdet.train(data=few_shapes, output=tmp_path / "parts", callbacks=[stop_in_epoch_2], **settings)
    at_40_percent = stored(tmp_path / "parts")["training"]["stepper"]["weights"]
    efficientdet.train(resume=tmp_path / "parts")
    assert_same_weights(tmp_path / "parts", tmp_path / "whole")
    at_the_end = stored(tmp_path / "whole")["training"]["stepper"]["weights"]
    keys = "backbone.body.conv_stem.weight", "backbone.body.bn1.running_mean", "class_head.predict.weight"
    assert [torch.equal(at_40_percent[key], at_the_end[key]) for key in keys] == [True, True, False]
