"""Tiny training runs."""

import json
import subprocess
import time

import psutil
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from tests.support import COMMAND, TINY_BACKBONE, cli, environment

TINY = {
    "backbone": TINY_BACKBONE,
    "pretrained": "none",
    "image_size": 64,
    "batch_size": 4,
    "num_epochs": 2,
    "device": "cpu",
}


def words(data, output=None, **settings):
    chosen = {"data": data, "output": output, **TINY, **settings}
    return [str(word) for key, value in chosen.items() if value is not None for word in (f"--{key}", value)]


def train(data, output=None, *, status=0, **settings):
    done = cli("train", *words(data, output, **settings))
    assert done.returncode == status, done.stderr
    return done


def start(data, output, **settings):
    """A process that is well into an endless run."""
    command = [*COMMAND, "train", *words(data, output, **{"num_epochs": 10_000, "val_interval": 1, **settings})]
    process = subprocess.Popen(
        command,
        env=environment(OMP_NUM_THREADS="1"),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    wait_until(lambda: (output / "best.pth").exists() or process.poll() is not None)
    assert process.poll() is None, process.stderr.read()
    return process


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def all_end(processes):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(ended, processes)), 30)


def stored(run, name="last.pth"):
    return torch.load(run / name, weights_only=True)


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def curves(folder):
    """Each tag's (step, value) pairs, as TensorBoard's own reader finds them in the files."""
    found = {}
    for file in sorted(folder.rglob("events.out.tfevents.*")):
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                found.setdefault(value.tag, []).append((event.step, value.simple_value))
    return found


def assert_same_weights(first, second):
    torch.testing.assert_close(stored(first)["model"], stored(second)["model"], rtol=0, atol=0)
