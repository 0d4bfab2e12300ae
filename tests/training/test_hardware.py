"""The batch size on several devices."""

import pytest

from efficientdet.training import hardware
from efficientdet.training.parallel.distributed import World
from tests.support import cli
from tests.training.in_processes import resolved
from tests.training.runs import stored, train


@pytest.mark.slow
def test_a_new_run_gets_8_images_per_device_and_keeps_that_batch_size(few_shapes, tmp_path):
    train(few_shapes, tmp_path, batch_size=None, devices=2, max_time="0.001s")
    assert stored(tmp_path)["settings"]["batch_size"] == 16
    for flags, batch_size in ((["--devices", 1], 16), (["--num_epochs", 3], 16), (["--batch_size", 5], 5)):
        done = cli("train", "--resume", tmp_path, "--max_time", "0.001s", *flags)
        assert done.returncode == 0 and stored(tmp_path)["settings"]["batch_size"] == batch_size, done.stderr


@pytest.mark.parametrize(
    ("devices", "settings", "advice"),
    [
        (4, {"batch_size": 8}, "--batch_size 32"),
        (2, {"batch_size": 16, "accumulate": 2}, "--batch_size 32"),
        (4, {"batch_size": 32}, None),
        (1, {"batch_size": 2}, None),
        (4, {"batch_size": 8, "sync_bn": True}, None),
        (4, {"batch_size": 8, "freeze_bn": True}, None),
    ],
)
def test_a_batch_size_that_forces_sync_bn_gets_a_warning(monkeypatch, devices, settings, advice):
    messages = []
    monkeypatch.setattr(hardware.log, "warning", lambda template, *values: messages.append(template % values))
    resolved(world=World(0, devices), precision="fp32", **settings)
    assert [advice in message for message in messages] == ([True] if advice else [])
