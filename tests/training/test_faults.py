"""Each fault is really caused."""

import contextlib
import json
import os
import select
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import efficientdet
from efficientdet import TrainingError
from efficientdet.common import files
from efficientdet.common.process import GracefulStop
from efficientdet.data.transforms import Normalizer
from efficientdet.training.parallel.distributed import World
from efficientdet.training.trainer import Trainer
from tests.support import COMMAND, cli, environment
from tests.training.in_processes import SEVEN, step_and_batch
from tests.training.runs import TINY, all_end, assert_same_weights, curves, metrics, start, stored, train, words

pytestmark = pytest.mark.slow

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")


def at_calls(monkeypatch, calls, change):
    """Let `change` alter the network's input at these calls, which count from 1."""
    forward = Normalizer.forward
    count = iter(range(1, 10**6))
    monkeypatch.setattr(
        Normalizer, "forward", lambda self, x: change(forward(self, x)) if next(count) in calls else forward(self, x)
    )


@posix
@pytest.mark.parametrize(
    ("name", "call", "step"), [("SIGINT", 2, 2), ("SIGUSR1", 3, 3), ("SIGTERM", 5, 4), ("SIGHUP", 1, 1)]
)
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
    assert len(descendants) >= 4  # two ranks, each with a loader worker
    all_end(descendants)


@posix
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
def test_a_closed_pipe_does_not_end_the_run(few_shapes, tmp_path, capsys):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as broken, contextlib.redirect_stdout(broken):
        assert efficientdet.train(data=few_shapes, output=tmp_path, **TINY).finished
    assert "standard output" not in capsys.readouterr().err  # The reader, such as `head`, left on purpose.


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_log_that_cannot_be_written_does_not_end_the_run(few_shapes, tmp_path, capsys):
    with Path("/dev/full").open("w") as full, contextlib.redirect_stdout(full):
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
        with pytest.raises(
            TrainingError, match=r"cannot be written.*previous checkpoint is intact.*limit on file sizes"
        ):
            efficientdet.train(data=few_shapes, output=tmp_path, callbacks=[limit_file_size], **TINY)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert stored(tmp_path)["step"] == 4 and not list(tmp_path.glob(".*.partial"))
    train(few_shapes, tmp_path, resume=True)
    assert [line["epoch"] for line in metrics(tmp_path)] == [1, 2]


@posix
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
    train_step, micro_batches = step_and_batch(World(), SEVEN[:2], precision="fp16")
    train_step.scaler.scale = 2.0**28
    result = train_step.run(micro_batches, 0.1)
    assert not result.skipped and train_step.ema.updates == 1 and train_step.scaler.scale < 2.0**28


def test_running_out_of_device_memory_names_the_flags(few_shapes, tmp_path, monkeypatch):
    at_calls(monkeypatch, [2], lambda images: images.new_empty(2**58))
    assert "ran out of memory. Add --accumulate 2 or --low_memory" in train(few_shapes, tmp_path, status=1).stderr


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


@posix
@pytest.mark.parametrize("devices", [1, 2])
def test_a_run_whose_terminal_closes_saves_and_exits(few_shapes, tmp_path, devices):
    """The kernel sends SIGHUP, and every later write to the terminal fails with EIO."""
    ours, terminal = os.openpty()
    flags = words(few_shapes, tmp_path, num_epochs=10_000, val_interval=1, devices=devices, num_workers=1)
    process = subprocess.Popen(
        ["sh", "-c", f'exec "$@" <>{os.ttyname(terminal)} >&0 2>&0', "sh", *COMMAND, "train", *flags],
        env=environment(OMP_NUM_THREADS="1"),
        start_new_session=True,
    )
    try:
        while not (tmp_path / "best.pth").exists():
            assert process.poll() is None
            if select.select([ours], [], [], 0.05)[0]:
                os.read(ours, 1 << 16)
        descendants = psutil.Process(process.pid).children(recursive=True)
        os.close(terminal), os.close(ours)
        os.killpg(process.pid, signal.SIGHUP)  # A shell passes it on to every process of its jobs.
        assert process.wait(120) == 128 + signal.SIGHUP
    finally:
        process.kill()
    assert stored(tmp_path)["step"] == curves(tmp_path)["loss/total"][-1][0]
    all_end(descendants)


@posix
def test_under_nohup_a_hangup_does_not_stop_the_run(few_shapes, tmp_path, monkeypatch):
    hangups = []
    at_calls(monkeypatch, [2], lambda images: hangups.append(signal.raise_signal(signal.SIGHUP)) or images)
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        train(few_shapes, tmp_path, num_epochs=1)
    finally:
        handler = signal.signal(signal.SIGHUP, previous)
    assert len(hangups) == 1 and handler == signal.SIG_IGN
    assert [line["step"] for line in metrics(tmp_path)] == [4] and stored(tmp_path, "best.pth")["step"] == 4


@posix
def test_a_renamed_run_folder_is_followed(few_shapes, tmp_path, monkeypatch):
    old, new = tmp_path / "old", tmp_path / "new"
    at_calls(monkeypatch, [2], lambda images: old.rename(new) and images)
    done = train(few_shapes, old)
    assert "was renamed" in done.stderr and f"Best weights: {new}" in done.stdout and not old.exists()
    assert stored(new)["step"] == len(curves(new)["loss/total"]) == 8 and len(metrics(new)) == 2
    assert stored(new)["training"]["board"]["lengths"]


@posix
def test_a_run_whose_folder_is_deleted_is_saved_again_and_stops(few_shapes, tmp_path):
    run = tmp_path / "run"
    with pytest.raises(TrainingError, match=r"was deleted.*saved there at step 5\. To resume"):
        efficientdet.train(
            data=few_shapes, output=run, save_interval=1, callbacks=[lambda _: shutil.rmtree(run)], **TINY
        )
    assert "best.pth is missing" in train(few_shapes, run, resume=True).stderr
    assert len(metrics(run)) == 2 and stored(run, "best.pth")["step"] == 8


@posix
def test_a_run_folder_that_is_moved_to_another_disk_and_linked_back_is_still_the_same_run(few_shapes, tmp_path):
    run = tmp_path / "run"

    def move(metrics):
        if metrics["epoch"] == 1:
            shutil.copytree(run, tmp_path / "other disk")
            shutil.rmtree(run)
            run.symlink_to(tmp_path / "other disk")

    assert efficientdet.train(data=few_shapes, output=run, callbacks=[move], **TINY).finished
    assert stored(tmp_path / "other disk")["step"] == 8


@posix
def test_a_deleted_run_does_not_overwrite_another_run_that_took_its_path(few_shapes, tmp_path):
    run = tmp_path / "run"

    def replace_folder(metrics):
        shutil.rmtree(run)
        run.mkdir()
        (run / "last.pth").write_bytes(b"another run")

    with pytest.raises(TrainingError, match="was deleted"):
        efficientdet.train(data=few_shapes, output=run, save_interval=1, callbacks=[replace_folder], **TINY)
    (rescued,) = set(tmp_path.iterdir()) - {run}
    assert (run / "last.pth").read_bytes() == b"another run" and stored(rescued)["step"] == 5


def test_files_that_windows_cannot_replace_do_not_end_the_run(few_shapes, tmp_path, monkeypatch):
    def replace_as_on_windows(source, target):
        if target.name in ("last.pth", "best.pth", "metrics.jsonl") and target.exists():
            error = PermissionError(13, "Access is denied")
            error.winerror = 5
            raise error
        return replace(source, target)

    replace = Path.replace
    (tmp_path / "run").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_as_on_windows)
        patch.setattr(files, "IN_USE_SECONDS", 0)
        at_calls(patch, [1], lambda images: (tmp_path / "run" / "best.pth").touch() or images)
        done = train(few_shapes, tmp_path / "run")
        assert "last.pth is open in another program" in done.stderr and "disk space" not in done.stderr
        assert "Close that program" in train(few_shapes, tmp_path / "run", resume=True, status=2).stderr
    assert "has finished its 2 epochs" in train(few_shapes, tmp_path / "run", resume=True).stdout
    assert stored(tmp_path / "run")["step"] == 8 and stored(tmp_path / "run", "best.pth")["step"] >= 4
    assert len(metrics(tmp_path / "run")) == 2 and not list(tmp_path.glob("run/*.new.pth"))


WITH_EACH_CACHE = """
import json, sys
from tests.support import cli
print(json.dumps([cli("train", *flags) for flags in json.loads(sys.argv[1])]))
"""


@posix
def test_a_cache_that_belongs_to_another_user(few_shapes, tmp_path):
    unprivileged = ["unshare", "--user"] if os.geteuid() == 0 else []  # There, permissions apply to root too.
    if unprivileged and (sys.platform != "linux" or subprocess.run([*unprivileged, "true"]).returncode):
        pytest.skip("needs a user namespace, or a user other than root")
    filled, empty, hidden = (tmp_path / name for name in ("filled", "empty", "hidden"))
    train(few_shapes, tmp_path / "first", cache_dir=filled, max_time="0.001s")
    (filled / "weights").mkdir(), (empty / "index").mkdir(parents=True), hidden.mkdir(0)
    for path in (*filled.rglob("*"), *empty.rglob("*")):
        path.chmod(0o555)
    cases = [
        {"cache_dir": filled},
        {"cache_dir": filled, "cache": "disk"},
        {"cache_dir": filled, "backbone": None, "pretrained": "coco"},
        {"cache_dir": empty},
        {"cache_dir": hidden},
    ]
    flags = [words(few_shapes, tmp_path / str(i), max_time="0.001s", **case) for i, case in enumerate(cases)]
    command = [*unprivileged, sys.executable, "-c", WITH_EACH_CACHE, json.dumps(flags)]
    try:
        auto, disk, weights, *indexes = json.loads(subprocess.check_output(command, env=environment()))
    finally:
        for path in (hidden, *filled.rglob("*"), *empty.rglob("*")):
            path.chmod(0o755)
    assert auto[0] == 0 and "cache: ram" in auto[1]
    assert weights[0] == 2 and str(filled / "weights") in weights[2] and "Permission denied" in weights[2]
    for status, _, errors in (disk, *indexes):
        assert status == 2 and "belongs to another user" in errors and "--cache_dir" in errors
