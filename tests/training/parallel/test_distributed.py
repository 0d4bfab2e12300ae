"""Runs that another launcher starts."""

import json
import os
import socket
import subprocess
import sys

import pytest

from efficientdet.training.parallel.distributed import World, launched_world
from tests.support import COMMAND, ROOT, cli, environment
from tests.training.runs import metrics, words

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_together(commands_and_variables):
    usual = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen(
            command, env=environment(**usual, **own), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )
        for command, own in commands_and_variables
    ]
    outputs = [process.communicate(timeout=400) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    return [out for out, _ in outputs]


def test_two_torchrun_nodes_log_the_ap_that_eval_gives(shapes, trained_run, tmp_path):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master_addr=127.0.0.1",
        f"--master_port={free_port()}",
    ]
    flags = words(shapes, tmp_path, load_weights=trained_run.best, image_size=96, batch_size=23, num_epochs=1)
    first, second = run_together(([*torchrun, f"--node_rank={n}", ROOT / "train.py", *flags], {}) for n in (0, 1))
    assert "2 processes" in first and second == ""
    (line,) = metrics(tmp_path)
    scored = json.loads(cli("eval", "-w", tmp_path / "last.pth", "--json").stdout)
    assert line["AP"] > 0.1
    assert (line["AP"], line["AP50"]) == pytest.approx((scored["AP"], scored["AP50"]), abs=1e-4)


def test_slurm_tasks_train_together_and_agree_to_stop_early(few_shapes, tmp_path):
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [*COMMAND, "train", *words(few_shapes, tmp_path, num_epochs=9, es_patience=1, es_min_delta=0.9), "--json"]
    first, second = run_together((command, step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}) for rank in "01")
    assert [line["epoch"] for line in json.loads(first)["metrics"]] == [1, 2] and second == ""


def test_a_command_in_an_interactive_slurm_shell_does_not_wait_for_the_other_tasks(monkeypatch):
    def world_under(task):
        step = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_PTY_PORT": "40000"}
        return launched_world(step | {"SLURM_TASK_PID": str(task.pid)})

    ours, terminal = os.openpty()
    shell, batch_task = (
        subprocess.Popen(
            ["sh", "-c", f"exec 3<>{device}; echo; read line"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        for device in (os.ttyname(terminal), os.devnull)
    )
    with shell, batch_task:
        shell.stdout.readline(), batch_task.stdout.readline()
        assert world_under(shell) is None
        assert world_under(batch_task) == World(0, 4, 0, 4)  # a second srun, which was typed in that shell
        monkeypatch.setattr(os, "getpgrp", lambda: shell.pid)
        assert world_under(shell) == World(0, 4, 0, 4)  # srun --pty python train.py
    os.close(ours), os.close(terminal)
