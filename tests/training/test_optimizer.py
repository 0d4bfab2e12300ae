"""The fused updates against plain ones."""

import copy

import pytest
import torch

from efficientdet import create_model
from efficientdet.common import device as devices
from efficientdet.config.settings import Settings
from efficientdet.training.optimizer import ModelEMA, build_optimizer
from tests.support import TINY_BACKBONE


@pytest.fixture
def network():
    torch.manual_seed(0)
    made = create_model(["cat"], backbone=TINY_BACKBONE, pretrained="none", image_size=64)
    return made.to(memory_format=torch.channels_last)


@pytest.mark.parametrize("optim", ["adamw", "sgd"])
def test_the_fused_optimizer_steps_as_the_plain_one(network, monkeypatch, optim):
    settings, twin = Settings(optim=optim, backbone_lr_factor=0.25, weight_decay=0.05), copy.deepcopy(network)
    fused = build_optimizer(network, settings, devices.CPU)
    monkeypatch.setattr(devices, "supports_fused_optimizer", lambda _: False)
    plain = build_optimizer(twin, settings, devices.CPU)
    assert fused.defaults["fused"] and not plain.defaults["fused"]
    for _ in range(3):
        for one, other in zip(network.parameters(), twin.parameters(), strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        fused.step()
        plain.step()
    torch.testing.assert_close(network.state_dict(), twin.state_dict())


def test_the_average_covers_weights_and_statistics_with_a_memory_that_grows(network):
    live = {name: value for name, value in network.state_dict().items() if value.is_floating_point()}
    average, expected = ModelEMA(network, 0.2), copy.deepcopy(live)
    for decay in (1 / 10, 2 / 11, 0.2, 0.2):
        for name, value in live.items():
            expected[name] = decay * expected[name] + (1 - decay) * value.normal_()
        average.update()
    found = average.network.state_dict()
    torch.testing.assert_close({name: found[name] for name in live}, expected)
