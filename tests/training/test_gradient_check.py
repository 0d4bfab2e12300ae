"""Healthy bf16 gradients pass the check. The CPU rounds as a GPU does. tests/simulated_gpu plants the faults."""

import pytest
import torch
from huggingface_hub import try_to_load_from_cache

import efficientdet
from efficientdet import kernels
from efficientdet.common.device import CPU
from efficientdet.model.backbone import pretrained_config
from efficientdet.training import gradient_check
from efficientdet.training.gradient_check import MAX_RELATIVE_ERROR
from tests.model.samples import saturate_gates

pytestmark = pytest.mark.slow


def gate_errors(model, monkeypatch):
    """Return the largest error of all, and the error of each gate."""
    monkeypatch.setattr(gradient_check, "_IMAGE_SIZE", (64, 64))
    with kernels.disabled():
        errors = gradient_check.gradient_errors(model, CPU, "bf16")
    return sorted(errors.values()), [error for name, error in errors.items() if "se.conv_expand (call" in name]


def test_saturated_gates_in_every_block_are_no_fault(monkeypatch):
    torch.manual_seed(0)
    model = efficientdet.create_model(["a", "b"], pretrained="none")
    assert saturate_gates(model.network, 6.5) == 16
    errors, gates = gate_errors(model, monkeypatch)
    assert len(gates) == 16 and max(gates) < MAX_RELATIVE_ERROR / 4 and errors[-3] < MAX_RELATIVE_ERROR / 2

    monkeypatch.setattr(gradient_check, "_GATE_EPSILONS", 0)
    assert min(gate_errors(model, monkeypatch)[1]) > MAX_RELATIVE_ERROR


def test_the_gates_of_the_real_imagenet_backbone_are_no_fault(monkeypatch):
    if not isinstance(
        try_to_load_from_cache(pretrained_config("tf_efficientnet_b0").hf_hub_id, "model.safetensors"), str
    ):
        pytest.skip("needs the ImageNet weights of D0 in the Hugging Face cache")
    torch.manual_seed(0)
    errors, gates = gate_errors(efficientdet.create_model(["a", "b"], pretrained="imagenet"), monkeypatch)
    assert max(gates) < MAX_RELATIVE_ERROR / 4 and errors[-3] < MAX_RELATIVE_ERROR / 2
