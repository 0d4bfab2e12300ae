"""From the source tree, with pytest and the dependencies: python -m pytest tests/training/test_gpu.py"""

import json

import pytest

from efficientdet.common import device as devices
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


@pytest.mark.parametrize("flag", ["compile", "low_memory"])
def test_the_fast_and_the_frugal_paths_learn(shapes, tmp_path, flag):
    train(shapes, tmp_path, **LEARNING, **{flag: True})
    assert metrics(tmp_path)[-1]["AP50"] > 0.3


@pytest.mark.skipif(devices.accelerator_count() < 2, reason="needs two GPUs")
def test_two_gpus_learn(shapes, tmp_path):
    train(shapes, tmp_path, devices=2, **LEARNING)
    assert metrics(tmp_path)[-1]["AP50"] > 0.3
