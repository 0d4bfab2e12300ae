"""One search on a real private Ray, which suffers all that can happen to it. Ray is slow to start: tests share it."""

import json
import os
import shutil
import signal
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
from tests.tuning.watching import Watched, is_loopback

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")]

EPOCHS, WRECKS, DIVERGES = 8, 2.0, 1e30
PROJECT = f"""
data: shapes
num_epochs: {EPOCHS}
batch_size: 2
lr: 1e-4
search:
  lr: [1e-3, {WRECKS}, {DIVERGES}]
"""
OUTPUT = "my [1] sëarch"


def lines(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def stamps(folder, pattern):
    return {file: file.stat().st_mtime_ns for file in folder.glob(pattern)}


@pytest.fixture(scope="module")
def story(few_shapes, trained_run, tmp_path_factory):
    home = tmp_path_factory.mktemp("search")
    shutil.copytree(few_shapes, home / "shapes")
    shutil.copy(trained_run.best, home / "start.pth")
    (home / "project.yml").write_text(PROJECT)
    told = SimpleNamespace(home=home, folder=home / OUTPUT)
    words = ["tune", "-p", "project.yml", "-w", "start.pth", "--output", OUTPUT, "--resume", "--trials", 6]
    words += ["--device", "cpu", "--cpus_per_trial", 1, "--max_concurrent", 1]

    with Watched(*words, cwd=home, RAY_ADDRESS="127.0.0.1:9") as told.killed:
        told.killed.until("trial-001  epoch 2/")
        (trainer,) = told.killed.named("efficientdet.tuning.trial_process")
        trainer.kill()
        told.killed.until("trial-001  carries on")
        told.killed.until("trial-001  epoch 4/")
        told.killed.process.send_signal(signal.SIGSTOP)
        told.killed.note_sockets()
        told.ray_environment = told.killed.named("gcs_server")[0].environ()
        told.api_servers = told.killed.named("dashboard.py")
        told.rival = cli("tune", "--resume", told.folder)
        told.killed.process.kill()
        told.left_by_kill = told.killed.left_after(60)

    with Watched(*words, cwd=home) as told.stopped:
        told.stopped.until("trial-001  epoch 6/")
        os.killpg(told.stopped.process.pid, signal.SIGTERM)  # as Slurm and systemd do: Ray gets it too
        told.stopped_status, told.left_by_signal = told.stopped.finish(), told.stopped.alive()

    images = Path(os.environ["EFFICIENTDET_CACHE"])
    told.cache_before = stamps(images, "images/*/*.shard")
    with Watched(*words, cwd=home) as told.last:
        told.last_status, told.left_at_end = told.last.finish(), told.last.alive()
    told.cache_after = stamps(images, "images/*/*.shard")
    assert told.last_status == 0, told.last.text
    told.document = json.loads(cli("tune", "--resume", told.folder, "--json").stdout)
    told.by_lr = {trial["settings"]["lr"]: trial for trial in told.document["trials"]}
    return told


def test_the_first_trial_has_the_defaults_and_runs_to_the_end_through_three_interruptions(story):
    first = story.by_lr[1e-4]
    assert (first["name"], first["status"], len(first["nodes"])) == ("trial-001", "finished", 4)
    assert [line["epoch"] for line in lines(story.folder / "trial-001")] == list(range(1, EPOCHS + 1))
    log = (story.folder / "trial-001" / "train.log").read_text()
    assert log.count("Resuming") == 3
    assert log.count(f"Epoch 1/{EPOCHS}") == 1


def test_a_weak_trial_stops_early(story):
    weak = story.by_lr[WRECKS]
    assert (weak["status"], weak["epochs"]) in (("stopped", EPOCHS // 4), ("stopped", EPOCHS // 2))
    assert len(lines(story.folder / weak["name"])) == weak["epochs"]


def test_a_diverging_trial_is_recorded_and_the_search_goes_on(story):
    failed = story.by_lr[DIVERGES]
    assert failed["status"] == "failed" and "not finite" in failed["error"]
    assert story.document["trials"][-1] == failed
    assert len(failed["nodes"]) == 1
    assert story.document["finished"]


def test_no_point_is_tried_twice(story):
    assert sorted(trial["settings"]["lr"] for trial in story.document["trials"]) == [1e-4, 1e-3, WRECKS, DIVERGES]
    assert "holds only 4 different trials" in story.last.text


def test_each_trial_is_an_ordinary_run_with_its_own_values(story):
    for lr, trial in story.by_lr.items():
        config = yaml.safe_load((story.folder / trial["name"] / "config.yaml").read_text())
        assert (config["lr"], config["num_epochs"], config["data"]) == (lr, EPOCHS, str(story.home / "shapes"))


def test_later_trials_decode_no_image_again(story):
    assert story.cache_before and story.cache_after == story.cache_before
    assert "cache: disk" in (story.folder / "trial-004" / "train.log").read_text()


def test_it_ends_with_a_ranking_a_plot_and_the_best_weights(story):
    document, text = story.document, story.last.text
    table = text[text.index("\nTrial ") :]
    assert [line.split()[0] for line in table.splitlines()[2:6]] == [trial["name"] for trial in document["trials"]]
    scores = {
        name: max(line["AP"] for line in lines(story.folder / name))
        for name in ("trial-001", story.by_lr[1e-3]["name"])
    }
    assert document["best_ap"] == max(scores.values()) == scores[document["best_trial"]] > 0
    assert f"{OUTPUT}/{document['best_trial']}/best.pth" in table
    with Image.open(story.folder / "trials.png") as plot:
        assert len(plot.getcolors(1 << 20)) > 100
    assert "Traceback" not in story.killed.text + story.stopped.text + text


def test_it_writes_every_released_key_and_file(story):
    assert_released("tune --json", key_paths(story.document))
    assert_released("tune search.json", key_paths(json.loads((story.folder / "search.json").read_text())))
    assert_released("tune files", file_names(story.folder))


def test_best_yaml_trains_the_best_trial_again(story, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # as the trial had
    done = cli("train", "-p", story.folder / "best.yaml", "--output", "again")
    assert done.returncode == 0, done.stderr
    trial, again = lines(story.folder / story.document["best_trial"]), lines(tmp_path / "again")
    assert [(x["AP"], x["train_loss"]) for x in again[: len(trial)]] == [(x["AP"], x["train_loss"]) for x in trial]


def test_tensorboard_lists_the_trials_with_their_hyperparameters(story):
    _, rows = hparams_tab(story.folder)
    assert {name: row["lr"] for name, row in rows.items()} == {
        f"{OUTPUT}/{trial['name']}": lr for lr, trial in story.by_lr.items()
    }
    assert rows[f"{OUTPUT}/trial-001"]["val/AP"] == pytest.approx(lines(story.folder / "trial-001")[-1]["AP"])


def test_the_private_ray_is_on_loopback_with_a_token_and_no_reporting(story):
    assert any(status == psutil.CONN_LISTEN for status, _ in story.killed.addresses)
    assert [ip for _, ip in story.killed.addresses if not is_loopback(ip)] == []
    assert (story.ray_environment["RAY_AUTH_MODE"], story.ray_environment["RAY_USAGE_STATS_ENABLED"]) == ("token", "0")
    assert len(story.ray_environment["RAY_AUTH_TOKEN"]) == 64
    assert story.api_servers == []


def test_no_process_is_left_however_it_ends(story):
    assert len(story.last.seen) > 4
    assert (story.left_by_kill, story.left_by_signal, story.left_at_end) == ([], [], [])


def test_a_signal_exits_with_its_number_and_says_how_to_carry_on(story):
    assert story.stopped_status == 128 + signal.SIGTERM, story.stopped.text
    assert f"tune --resume '{OUTPUT}' --cpus_per_trial 1" in story.stopped.text


def test_a_second_search_cannot_use_the_folder(story):
    assert story.rival.returncode == 2 and "in use" in story.rival.stderr
