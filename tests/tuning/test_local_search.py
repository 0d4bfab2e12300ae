"""One search on a real private Ray, with every kind of interruption. The tests share it, because Ray starts slowly."""

import json
import os
import shutil
import signal
import socket
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import yaml
from PIL import Image

from tests.release.snapshot import assert_released, file_names, key_paths
from tests.support import cli
from tests.tuning.hparams_tab import hparams_tab
from tests.tuning.monitored_command import MonitoredCommand, is_loopback

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")]

EPOCHS = 8
BAD_LR = 2.0
DIVERGING_LR = 1e30
PROJECT = f"""
data: shapes
num_epochs: {EPOCHS}
batch_size: 2
lr: 1e-4
search:
  lr: [1e-3, {BAD_LR}, {DIVERGING_LR}]
"""
OUTPUT = "my [1] sëarch"


def read_metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def modification_times(folder, pattern):
    return {file: file.stat().st_mtime_ns for file in folder.glob(pattern)}


@pytest.fixture(scope="module")
def scenario(few_shapes, trained_run, tmp_path_factory):
    """Kill a trial, kill the search, stop it with a signal, and let it finish. Return what was observed."""
    home = tmp_path_factory.mktemp("search")
    shutil.copytree(few_shapes, home / "shapes")
    shutil.copy(trained_run.best, home / "start.pth")
    (home / "project.yml").write_text(PROJECT)
    observed = SimpleNamespace(home=home, folder=home / OUTPUT)
    args = ["tune", "-p", "project.yml", "-w", "start.pth", "--output", OUTPUT, "--resume", "--trials", 6]
    args += ["--device", "cpu", "--cpus_per_trial", 1, "--max_concurrent", 1]

    # The search must ignore RAY_ADDRESS, which names a port of ours where nothing listens.
    closed = socket.socket()
    closed.bind(("127.0.0.1", 0))
    with (
        closed,
        MonitoredCommand(*args, cwd=home, RAY_ADDRESS=f"127.0.0.1:{closed.getsockname()[1]}") as observed.killed,
    ):
        observed.killed.read_until("trial-001  epoch 2/")
        (trainer,) = observed.killed.find_processes("efficientdet.tuning.trial_process")
        trainer.kill()
        observed.killed.read_until("trial-001  resumes")
        observed.killed.read_until("trial-001  epoch 4/")
        observed.killed.process.send_signal(signal.SIGSTOP)
        observed.killed.record_sockets()
        observed.ray_environment = observed.killed.find_processes("gcs_server")[0].environ()
        observed.api_servers = observed.killed.find_processes("dashboard.py")
        observed.second_search = cli("tune", "--resume", observed.folder)
        observed.killed.process.kill()
        observed.left_by_kill = observed.killed.alive_after(60)

    with MonitoredCommand(*args, cwd=home) as observed.stopped:
        observed.stopped.read_until("trial-001  epoch 6/")
        os.killpg(observed.stopped.process.pid, signal.SIGHUP)  # As from a shell or from Slurm, Ray gets it too.
        observed.stopped_status = observed.stopped.finish()
        observed.left_by_signal = observed.stopped.alive()

    cache = Path(os.environ["EFFICIENTDET_CACHE"])
    observed.cache_before = modification_times(cache, "images/*/*.shard")
    with MonitoredCommand(*args, cwd=home) as observed.last:
        observed.last_status = observed.last.finish()
        observed.left_at_end = observed.last.alive()
    observed.cache_after = modification_times(cache, "images/*/*.shard")
    assert observed.last_status == 0, observed.last.text
    observed.document = json.loads(cli("tune", "--resume", observed.folder, "--json").stdout)
    observed.by_lr = {trial["settings"]["lr"]: trial for trial in observed.document["trials"]}
    return observed


def test_the_first_trial_has_the_defaults_and_runs_to_the_end_through_three_interruptions(scenario):
    first = scenario.by_lr[1e-4]
    assert (first["name"], first["status"], len(first["nodes"])) == ("trial-001", "finished", 4)
    assert [line["epoch"] for line in read_metrics(scenario.folder / "trial-001")] == list(range(1, EPOCHS + 1))
    log = (scenario.folder / "trial-001" / "train.log").read_text()
    assert log.count("Resuming") == 3
    assert log.count(f"Epoch 1/{EPOCHS}") == 1


def test_a_weak_trial_stops_early(scenario):
    weak = scenario.by_lr[BAD_LR]
    assert (weak["status"], weak["epochs"]) in (("stopped", EPOCHS // 4), ("stopped", EPOCHS // 2))
    assert len(read_metrics(scenario.folder / weak["name"])) == weak["epochs"]


def test_a_diverging_trial_is_recorded_and_the_search_continues(scenario):
    failed = scenario.by_lr[DIVERGING_LR]
    assert failed["status"] == "failed" and "not finite" in failed["error"]
    assert scenario.document["trials"][-1] == failed
    assert len(failed["nodes"]) == 1
    assert scenario.document["finished"]


def test_no_values_are_tried_twice(scenario):
    assert sorted(trial["settings"]["lr"] for trial in scenario.document["trials"]) == [
        1e-4,
        1e-3,
        BAD_LR,
        DIVERGING_LR,
    ]
    assert "has only 4 different trials" in scenario.last.text


def test_each_trial_is_an_ordinary_run_with_its_own_values(scenario):
    for lr, trial in scenario.by_lr.items():
        config = yaml.safe_load((scenario.folder / trial["name"] / "config.yaml").read_text())
        assert (config["lr"], config["num_epochs"], config["data"]) == (lr, EPOCHS, str(scenario.home / "shapes"))


def test_later_trials_decode_no_image_again(scenario):
    assert scenario.cache_before and scenario.cache_after == scenario.cache_before
    assert "cache: disk" in (scenario.folder / "trial-004" / "train.log").read_text()


def test_it_ends_with_a_ranking_a_plot_and_the_best_weights(scenario):
    document = scenario.document
    text = scenario.last.text
    table = text[text.index("\nTrial ") :]
    assert [line.split()[0] for line in table.splitlines()[2:6]] == [trial["name"] for trial in document["trials"]]
    scores = {
        name: max(line["AP"] for line in read_metrics(scenario.folder / name))
        for name in ("trial-001", scenario.by_lr[1e-3]["name"])
    }
    assert document["best_ap"] == max(scores.values()) == scores[document["best_trial"]] > 0
    assert f"{OUTPUT}/{document['best_trial']}/best.pth" in table
    with Image.open(scenario.folder / "trials.png") as plot:
        assert len(plot.getcolors(1 << 20)) > 100
    assert "Traceback" not in scenario.killed.text + scenario.stopped.text + text


def test_it_writes_every_released_key_and_file(scenario):
    assert_released("tune --json", key_paths(scenario.document))
    assert_released("tune search.json", key_paths(json.loads((scenario.folder / "search.json").read_text())))
    assert_released("tune files", file_names(scenario.folder))


def test_best_yaml_trains_the_best_trial_again(scenario, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # The trial had one thread.
    result = cli("train", "-p", scenario.folder / "best.yaml", "--output", "again")
    assert result.returncode == 0, result.stderr
    trial, again = read_metrics(scenario.folder / scenario.document["best_trial"]), read_metrics(tmp_path / "again")
    assert [(x["AP"], x["train_loss"]) for x in again[: len(trial)]] == [(x["AP"], x["train_loss"]) for x in trial]


def test_tensorboard_lists_the_trials_with_their_hyperparameters(scenario):
    _, rows = hparams_tab(scenario.folder)
    assert {name: row["lr"] for name, row in rows.items()} == {
        f"{OUTPUT}/{trial['name']}": lr for lr, trial in scenario.by_lr.items()
    }
    assert rows[f"{OUTPUT}/trial-001"]["val/AP"] == pytest.approx(read_metrics(scenario.folder / "trial-001")[-1]["AP"])


def test_the_private_ray_is_on_loopback_with_a_token_and_no_reporting(scenario):
    assert any(status == psutil.CONN_LISTEN for status, _ in scenario.killed.addresses)
    assert [ip for _, ip in scenario.killed.addresses if not is_loopback(ip)] == []
    assert (scenario.ray_environment["RAY_AUTH_MODE"], scenario.ray_environment["RAY_USAGE_STATS_ENABLED"]) == (
        "token",
        "0",
    )
    assert len(scenario.ray_environment["RAY_AUTH_TOKEN"]) == 64
    assert scenario.api_servers == []


def test_no_process_is_left_however_it_ends(scenario):
    assert len(scenario.last.seen) > 4
    assert (scenario.left_by_kill, scenario.left_by_signal, scenario.left_at_end) == ([], [], [])


def test_a_signal_exits_with_its_number_and_says_how_to_resume(scenario):
    assert scenario.stopped_status == 128 + signal.SIGHUP, scenario.stopped.text
    assert f"tune --resume '{OUTPUT}' --cpus_per_trial 1" in scenario.stopped.text


def test_a_second_search_cannot_use_the_folder(scenario):
    assert scenario.second_search.returncode == 2 and "in use" in scenario.second_search.stderr
