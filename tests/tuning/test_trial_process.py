"""The process that trains trials, driven as a Ray worker drives it. Ray is not started."""

import os
import time

import pytest

from efficientdet.tuning.trial_process import LOG_FILE, TrialProcess
from tests.support import TINY_BACKBONE

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")]


def count_validations(folder):
    file = folder / "metrics.jsonl"
    return len(file.read_text().splitlines()) if file.exists() else 0


def wait_for_validations(process, folder, count):
    deadline = time.monotonic() + 600
    while count_validations(folder) < count:
        assert process.outcome is None and time.monotonic() < deadline, (folder / LOG_FILE).read_text()
        process.wait()


@pytest.mark.parametrize("devices", [1, 2])
def test_a_trial_waits_after_each_validation_and_can_be_stopped_there(few_shapes, tmp_path, devices):
    settings = {"data": str(few_shapes), "backbone": TINY_BACKBONE, "pretrained": "none", "image_size": 64}
    settings |= {"device": "cpu", "devices": devices, "num_epochs": 9999, "val_interval": 1, "output": str(tmp_path)}
    process = TrialProcess(1, str(tmp_path))
    try:
        process.start({"settings": settings | {"resume": True}, "cpus": devices})
        wait_for_validations(process, tmp_path, 1)
        process.continue_after(1)
        wait_for_validations(process, tmp_path, 2)
        time.sleep(3)
        assert count_validations(tmp_path) == 2
        process.stop()
        assert process.outcome == {"status": "unfinished"} and process.is_usable
    finally:
        process.close()
    assert count_validations(tmp_path) == 2
    assert (tmp_path / "last.pth").exists()
    assert (tmp_path / LOG_FILE).read_text().endswith("Stopped.\n")
