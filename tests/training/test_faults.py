"""Each fault is really caused."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

import efficientdet
from efficientdet import TrainingError
from efficientdet.common.process import GracefulStop
from efficientdet.data.transforms import Normalizer
from efficientdet.training.parallel.distributed import World
from efficientdet.training.trainer import Trainer
from tests.support import COMMAND, cli, environment
from tests.training.in_processes import SEVEN, trainer_and_batch
from tests.training.runs import TINY, all_end, assert_same_weights, metrics, start, stored, train, words

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")


def at_calls(monkeypatch, calls, change):
    """Let `change` alter the network's input at these calls, which count from 1."""
    forward = Normalizer.forward
    count = iter(range(1, 10**6))
    monkeypatch.setattr(
        Normalizer, "forward", lambda self, x: change(forward(self, x)) if next(count) in calls else forward(self, x)
    )


@posix
@pytest.mark.parametrize(("name", "call", "step"), [("SIGINT", 2, 2), ("SIGUSR1", 3, 3), ("SIGTERM", 5, 4)])
def test_a_signal_finishes_the_step_and_saves(few_shapes, tmp_path, monkeypatch, name, call, step):
    """The fifth call is in the first validation, which the resumed run repeats."""
    number = getattr(signal, name)
    with monkeypatch.context() as patch:
        at_calls(patch, [call], lambda images: signal.raise_signal(number) or images)
        assert "--resume" in train(few_shapes, tmp_path / "stopped", status=128 + number).stderr
    assert stored(tmp_path / "stopped")["step"] == step
    train(few_shapes, tmp_path / "stopped", resume=True), train(few_shapes, tmp_path / "unbroken")
    assert_same_weights(tmp_path / "stopped", tmp_path / "unbroken")
    assert len(metrics(tmp_path / "stopped")) == 2


@posix
@pytest.mark.slow
def test_a_signal_to_every_process_and_worker_still_saves_and_a_live_folder_is_not_shared(few_shapes, tmp_path):
    process = start(few_shapes, tmp_path, devices=2, num_workers=1)
    try:
        descendants = psutil.Process(process.pid).children(recursive=True)
        refused = train(few_shapes, tmp_path, resume=True, status=2)
    finally:
        for each in (process, *psutil.Process(process.pid).children(recursive=True)):  # as Slurm does
            each.terminate()
    errors = process.communicate(timeout=120)[1]
    assert "in use by a running process" in refused.stderr
    assert process.returncode == 143 and "Traceback" not in errors
    assert f"Saved at step {stored(tmp_path)['step']}." in errors
    assert len(descendants) >= 6
    all_end(descendants)


@posix
@pytest.mark.slow
def test_when_one_process_dies_the_rest_end_and_leave_no_orphans(few_shapes, tmp_path):
    process = start(few_shapes, tmp_path, devices=2, num_workers=1)
    descendants = psutil.Process(process.pid).children(recursive=True)
    next(each for each in psutil.Process(process.pid).children() if each.cmdline()[-1] == "1").kill()
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == 1 and "Rank 1 was killed by SIGKILL" in errors
    all_end(descendants)


@posix
def test_a_second_ctrl_c_leaves_at_once_even_during_a_save(few_shapes, tmp_path, monkeypatch):
    def impatient(descriptor):
        if stopping:
            time.sleep(0.4)
            signal.raise_signal(signal.SIGINT)

    stopping = []
    with monkeypatch.context() as patch:
        at_calls(patch, [3], lambda images: stopping.append(signal.raise_signal(signal.SIGINT)) or images)
        patch.setattr(os, "fsync", impatient)
        train(few_shapes, tmp_path, save_interval=2, status=130)
    assert stored(tmp_path)["step"] == 2 and not list(tmp_path.glob(".*.partial"))
    train(few_shapes, tmp_path, resume=True)


@posix
def test_one_ctrl_c_that_arrives_twice_counts_once():
    before = signal.getsignal(signal.SIGINT)
    with GracefulStop() as stop:
        signal.raise_signal(signal.SIGINT), signal.raise_signal(signal.SIGINT)
    assert stop.signal_number == signal.SIGINT and signal.getsignal(signal.SIGINT) is before


@posix
def test_a_log_that_cannot_be_written_does_not_end_the_run(few_shapes, tmp_path, capsys):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as broken, contextlib.redirect_stdout(broken):
        assert efficientdet.train(data=few_shapes, output=tmp_path, **TINY).finished
    assert "standard output cannot be written" in capsys.readouterr().err


def test_saves_happen_by_the_clock(few_shapes, tmp_path, monkeypatch):
    steps = []
    save = Trainer.save_checkpoint
    monkeypatch.setattr(
        Trainer, "save_checkpoint", lambda trainer: save(trainer) or steps.append(stored(tmp_path)["step"])
    )
    train(few_shapes, tmp_path, num_epochs=1, save_time="0.0001s")
    assert set(steps) == {0, 1, 2, 3, 4}


@posix
def test_a_disk_that_refuses_a_save_leaves_the_previous_checkpoint_intact(few_shapes, tmp_path):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit_file_size(metrics):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))

    try:
        with pytest.raises(TrainingError, match=r"cannot be written.*previous checkpoint is intact"):
            efficientdet.train(data=few_shapes, output=tmp_path, callbacks=[limit_file_size], **TINY)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert stored(tmp_path)["step"] == 4 and not list(tmp_path.glob(".*.partial"))
    train(few_shapes, tmp_path, resume=True)
    assert [line["epoch"] for line in metrics(tmp_path)] == [1, 2]


@posix
@pytest.mark.slow
def test_a_kill_during_a_save_leaves_the_previous_checkpoint_intact(few_shapes, tmp_path):
    process = start(few_shapes, tmp_path, save_interval=1)
    while True:
        while not list(tmp_path.glob(".last.pth.*.partial")):
            assert process.poll() is None
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        if list(tmp_path.glob(".last.pth.*.partial")):
            break
        process.send_signal(signal.SIGCONT)
    process.kill(), process.communicate()
    assert cli("train", "--resume", tmp_path, "--max_time", "0.001s").returncode == 0
    assert not list(tmp_path.glob(".*.partial"))


def test_a_step_that_is_not_finite_is_skipped_and_counted(few_shapes, tmp_path, monkeypatch):
    at_calls(monkeypatch, [2], lambda images: images * torch.nan)
    done = train(few_shapes, tmp_path)
    assert "Step 2 was skipped" in done.stderr and "1 of 8 steps were skipped" in done.stdout
    assert metrics(tmp_path)[-1]["skipped_steps"] == 1
    assert all(tensor.isfinite().all() for tensor in stored(tmp_path)["training"]["stepper"]["weights"].values())


def test_ten_skipped_steps_stop_training_with_the_last_good_checkpoint(few_shapes, tmp_path, monkeypatch):
    at_calls(monkeypatch, range(4, 1000), lambda images: images * torch.inf)
    done = train(few_shapes, tmp_path, num_epochs=20, save_interval=1, status=1)
    assert all(text in done.stderr for text in ("10 steps in a row", ".png", "--lr"))
    assert stored(tmp_path)["step"] == 3


def test_fp16_overflows_lower_the_scale_and_are_not_a_fault():
    trainer, micro_batches = trainer_and_batch(World(), SEVEN[:2], precision="fp16")
    trainer.scaler.scale = 2.0**40
    result = trainer.train_step(micro_batches, 0.1)
    assert result.skipped and result.overflowed and trainer.scaler.scale == 2.0**39
    trainer.scaler.scale = 1.0
    assert not trainer.train_step(micro_batches, 0.1).skipped


def test_running_out_of_device_memory_names_the_flags(few_shapes, tmp_path, monkeypatch):
    at_calls(monkeypatch, [2], lambda images: images.new_empty(2**58))
    assert "ran out of memory. Add --accumulate 2 or --low_memory" in train(few_shapes, tmp_path, status=1).stderr


@pytest.mark.slow
def test_running_out_of_shared_memory_names_the_flags(few_shapes, tmp_path):
    def in_a_small_container(*command):
        script = f"mount -t tmpfs -o size=128k tmpfs /dev/shm && exec {shlex.join(command)}"
        return subprocess.run(
            ["unshare", "-rm", "sh", "-c", script], env=environment(), capture_output=True, text=True, timeout=200
        )

    if sys.platform != "linux" or in_a_small_container("true").returncode:
        pytest.skip("needs a mount namespace, for a small /dev/shm of its own")
    done = in_a_small_container(*COMMAND, "train", *words(few_shapes, tmp_path, num_workers=1, image_size=256))
    assert done.returncode == 1 and "--shm-size" in done.stderr and "Traceback" not in done.stderr
