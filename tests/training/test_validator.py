"""Validation on a device that is made to give wrong results."""

import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from efficientdet import CocoDataset, Resizer
from efficientdet.training.validator import REFERENCE, ValidationMode, choose_validation_mode, network_outputs
from efficientdet.weights.checkpoint import load_checkpoint
from tests.support import cli
from tests.training.runs import metrics, train

GPU = torch.device("cuda", 0)


class FaultyDriver(TorchDispatchMode):
    """One operation is wrong, in inference only."""

    def __init__(self, operation, damage, dtype):
        super().__init__()
        self.operation, self.damage, self.dtype = operation, damage, dtype

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        wrong = function.overloadpacket is self.operation and result.dtype == self.dtype and not torch.is_grad_enabled()
        return self.damage(result) if wrong else result


@pytest.mark.parametrize(("operation", "damage", "what"), [
    (torch.ops.aten.convolution, lambda x: x * 0.7, "logits"),
    (torch.ops.aten.convolution, lambda x: x * torch.nan, "logits"),
    (torch.ops.aten.exp, lambda x: x * 2, "boxes"),
    (torch.ops.aten.sigmoid, lambda x: x * 0.2 if x.shape[1] > 1000 else x, "best scores"),
])  # fmt: skip
def test_a_device_that_is_wrong_in_every_precision_gives_way_to_the_cpu(trained_run, shapes, operation, damage, what):
    network = load_checkpoint(trained_run.best).network()
    images = CocoDataset.collate([CocoDataset(shapes, "val", resizer=Resizer(96))[0]]).images

    def outputs(mode):
        if mode == REFERENCE:
            return network_outputs(network, images, mode)
        with FaultyDriver(operation, damage, torch.float32):
            return network_outputs(network, images, REFERENCE)

    mode, warning = choose_validation_mode(ValidationMode(GPU, "fp16"), outputs)
    assert mode == REFERENCE and f"fp32 on cuda:0 gives different {what}" in warning
    healthy = ValidationMode(REFERENCE.device, "bf16")
    assert choose_validation_mode(healthy, lambda mode: network_outputs(network, images, mode)) == (healthy, None)


@pytest.mark.slow
def test_a_run_says_so_and_logs_the_true_ap(trained_run, shapes, tmp_path):
    with FaultyDriver(torch.ops.aten.convolution, torch.zeros_like, torch.bfloat16):
        done = train(
            shapes,
            tmp_path,
            load_weights=trained_run.best,
            image_size=96,
            precision="bf16",
            num_epochs=1,
            batch_size=32,
        )
    assert "bf16 on cpu gives different logits. Validating in fp32 on cpu." in done.stderr
    true_ap = json.loads(cli("eval", "-w", tmp_path / "last.pth", "--json").stdout)["AP"]
    assert true_ap > 0.1 and metrics(tmp_path)[0]["AP"] == pytest.approx(true_ap, abs=1e-4)
