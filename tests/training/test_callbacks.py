import os

import pytest

import efficientdet
from tests.training.runs import TINY, metrics, stored

DEVICES = [1, pytest.param(2, marks=pytest.mark.slow)]


@pytest.mark.parametrize("devices", DEVICES)
def test_each_line_reaches_each_callback_once_in_the_calling_process(few_shapes, tmp_path, devices):
    """One callback fails in epoch 2, so this also covers errors and resuming."""
    lines = []
    context = []

    def record(line):
        lines.append(dict(line))
        context.append((os.getpid(), stored(tmp_path)["step"]))
        line.clear()  # This must change neither the next callback's argument nor the run's history.

    def fail_in_epoch_2(line):
        if line["epoch"] == 2:
            raise MemoryError("The tracking server is full.")  # It must not be blamed on the device.

    settings = TINY | {"data": few_shapes, "output": tmp_path, "num_epochs": 3, "devices": devices}
    with pytest.raises(MemoryError, match="tracking server"):
        efficientdet.train(**settings, callbacks=[record, fail_in_epoch_2])
    run = efficientdet.train(**settings, resume=True, callbacks=(record, fail_in_epoch_2))
    assert lines == metrics(tmp_path) == run.metrics
    assert context == [(os.getpid(), step) for step in (4, 8, 12)]


@pytest.mark.parametrize("callbacks", [print, ["print"], "print"])
def test_anything_but_a_list_of_functions_is_refused_before_training(few_shapes, tmp_path, callbacks):
    with pytest.raises(efficientdet.InputError, match="callbacks must be a list of functions"):
        efficientdet.train(data=few_shapes, output=tmp_path / "run", callbacks=callbacks, **TINY)
    assert not (tmp_path / "run").exists()
