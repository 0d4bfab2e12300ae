"""The tests that need a real GPU. `make gpu-check` runs them."""

import json

import pytest
import torch

from efficientdet.common import device as devices
from efficientdet.model.efficientdet import EfficientDet
from tests.support import cli
from tests.training.runs import metrics, stored, train

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(devices.accelerator() is None, reason="needs a GPU")]

LEARNING = {"device": "auto", "image_size": 96, "batch_size": 8, "num_epochs": 10, "val_interval": 5}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_each_precision_learns_and_validates_as_the_cpu_does(shapes, tmp_path, precision):
    done = train(shapes, tmp_path, precision=precision, **LEARNING)
    line = metrics(tmp_path)[-1]
    on_cpu = json.loads(cli("eval", "-w", tmp_path / "last.pth", "--device", "cpu", "--json").stdout)
    assert line["AP50"] > 0.3 and line["AP"] == pytest.approx(on_cpu["AP"], abs=0.02)
    assert "Compared with fp32 on the CPU" not in done.stderr


def test_a_run_resumes_with_its_scaler_and_moves_between_gpu_and_cpu(few_shapes, tmp_path):
    train(few_shapes, tmp_path, device="auto", precision="fp16", max_time="0.001s")
    assert stored(tmp_path)["training"]["stepper"]["scaler"]["enabled"]
    for flags in (
        ["--max_time", "0.001s"],
        ["--device", "cpu", "--precision", "fp32", "--max_time", "0.001s"],
        ["--device", "auto"],
    ):
        assert cli("train", "--resume", tmp_path, *flags).returncode == 0
    assert [line["step"] for line in metrics(tmp_path)] == [4, 8]


def test_low_memory_learns(shapes, tmp_path):
    train(shapes, tmp_path, **LEARNING, low_memory=True)
    assert metrics(tmp_path)[-1]["AP50"] > 0.3


def test_the_compiled_network_learns(shapes, tmp_path, monkeypatch):
    forward = EfficientDet.forward
    eager_calls = []

    def watched_forward(network, images):
        if not torch.compiler.is_compiling() and network._compiled_call_impl is not None:
            eager_calls.append(len(images))
        return forward(network, images)

    monkeypatch.setattr(EfficientDet, "forward", watched_forward)
    graphs = torch._dynamo.utils.counters["stats"]
    graphs.clear()
    done = train(shapes, tmp_path, **LEARNING, compile=True)
    # The three graphs are the probe for a compiler, the network and the loss.
    assert "--compile is off" not in done.stderr and graphs["unique_graphs"] >= 3 and not eager_calls
    assert metrics(tmp_path)[-1]["AP50"] > 0.3


@pytest.mark.skipif(devices.accelerator_count() < 2, reason="needs two GPUs")
def test_two_gpus_learn(shapes, tmp_path):
    train(shapes, tmp_path, devices=2, **LEARNING)
    assert metrics(tmp_path)[-1]["AP50"] > 0.3
