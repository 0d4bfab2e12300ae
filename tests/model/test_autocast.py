"""Casting the weights together, compared with autocast's own casts."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from efficientdet import kernels
from efficientdet.model.activation_checkpoint import apply_activation_checkpointing
from efficientdet.model.autocast import call_with_cast_weights
from efficientdet.model.layers import FastConv2d
from tests.model.samples import OperationLog, random_images, random_network


@pytest.fixture(autouse=True)
def without_kernels():
    with kernels.disabled():
        yield


def step(network):
    """Return the outputs and the gradients of a step in bf16, and its operations."""
    with OperationLog() as log:
        with torch.autocast("cpu", torch.bfloat16):
            outputs = network(random_images(2, (64, 64)))
        (outputs.logits.float().square().sum() + outputs.deltas.float().square().sum()).backward()
    return (outputs.logits, outputs.deltas, [parameter.grad for parameter in network.parameters()]), log


@pytest.mark.parametrize("mode", ["plain", "partly frozen", "low memory"])
def test_the_results_are_those_of_autocast(mode, monkeypatch):
    network = random_network()
    if mode == "partly frozen":
        network.backbone.requires_grad_(False)
        network.bifpn.cells[1].requires_grad_(False)
    reference = copy.deepcopy(network)
    if mode == "low memory":
        apply_activation_checkpointing(network)
    actual, log = step(network)
    monkeypatch.setattr("efficientdet.model.efficientdet.call_with_cast_weights", lambda module, x: module(x))
    expected, reference_log = step(reference)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    if mode != "low memory":
        assert log.count("_to_copy") < 20 and reference_log.count("_to_copy") > 200
    wanted_gradients = [
        [args[-1] for name, args in each.calls if name == "convolution_backward"] for each in (log, reference_log)
    ]
    assert wanted_gradients[0] == wanted_gradients[1]


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.pruned = prune.identity(FastConv2d(3, 3, 1), "weight")  # A hook computes its weight in each call.
        self.in_fp32 = FastConv2d(3, 3, 1)
        self.unused = FastConv2d(3, 3, 1)

    def forward(self, x):
        x = self.pruned(x)
        with torch.autocast("cpu", enabled=False):
            return self.in_fp32(x.float())


def test_unusual_layers_behave_as_under_autocast():
    module = Unusual()
    module.pruned.weight_mask = torch.zeros(3, 3, 1, 1)
    x = random_images(1, (4, 4))
    with torch.autocast("cpu", torch.bfloat16):
        actual = call_with_cast_weights(module, x)
        torch.testing.assert_close(actual, module(x), rtol=0, atol=0)
    actual.sum().backward()
    assert module.unused.weight.grad is None and module.pruned.bias.grad is not None


def test_no_copy_outlives_a_failed_call():
    conv = FastConv2d(3, 3, 1, bias=False)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        with pytest.raises(RuntimeError, match="channels"):
            call_with_cast_weights(conv, torch.ones(1, 5, 2, 2))
        nn.init.zeros_(conv.weight)
        assert not conv(torch.ones(1, 3, 2, 2)).any()
