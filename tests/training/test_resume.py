import json
import re
import shutil
import subprocess
import sys

import pytest
import torch

import efficientdet
from efficientdet.config.project import load_settings
from efficientdet.training.run.train_state import TrainState
from efficientdet.weights import pretrained
from efficientdet.weights.download import DownloadError
from tests.support import ROOT, cli, environment
from tests.training.runs import assert_same_weights, curves, metrics, stored, train

pytestmark = pytest.mark.slow

ONE_STEP = "0.001s"  # as a value of --max_time


@pytest.fixture(scope="module")
def uninterrupted(few_shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted")
    train(few_shapes, folder)
    return folder


def resume(*flags, status=0):
    done = cli("train", "--resume", *flags)
    assert done.returncode == status, done.stderr
    return done


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.parametrize("devices", ["1", "2"])
def test_a_run_that_is_killed_at_random_ends_bit_identical(devices):
    command = [sys.executable, ROOT / "utils" / "kill_and_resume.py", "--kills", "2", "--devices", devices]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads(done.stdout)
    assert result["kills"] >= 1 and max(result["resumed_at"]) > 0 and all(result["identical"].values())


def test_max_time_stops_at_any_step_and_a_moved_folder_continues(few_shapes, uninterrupted, tmp_path):
    assert "a new run starts" in train(few_shapes, tmp_path / "0", resume=True, max_time=ONE_STEP).stdout
    for step in range(1, 5):  # the fourth ends an epoch, and leaves its validation to the next start
        assert stored(tmp_path / str(step - 1))["step"] == step
        resume((tmp_path / str(step - 1)).rename(tmp_path / str(step)), "--max_time", ONE_STEP)
    resume(tmp_path / "4" / "last.pth", "-n", 1)
    assert_same_weights(tmp_path / "4", uninterrupted)
    assert curves(tmp_path / "4")["loss/total"] == curves(uninterrupted)["loss/total"]
    assert [line["train_loss"] for line in metrics(tmp_path / "4")] == [
        line["train_loss"] for line in metrics(uninterrupted)
    ]


def test_another_number_of_devices_continues_the_same_training(few_shapes, tmp_path):
    settings = {"precision": "fp32", "optim": "sgd", "lr": 1e-3, "num_epochs": 1, "freeze_bn": True}
    train(few_shapes, tmp_path / "one", **settings), train(few_shapes, tmp_path / "two", **settings, max_time=ONE_STEP)
    resume(tmp_path / "two", "--devices", 2)
    torch.testing.assert_close(
        stored(tmp_path / "two")["model"], stored(tmp_path / "one")["model"], rtol=1e-3, atol=1e-4
    )


def test_a_finished_run_says_so_and_changes_nothing(few_shapes, uninterrupted):
    before = (uninterrupted / "last.pth").read_bytes()
    assert "has finished its 2 epochs" in train(few_shapes, uninterrupted, resume=True).stdout
    assert (uninterrupted / "last.pth").read_bytes() == before


def test_an_early_stop_is_remembered(few_shapes, tmp_path):
    assert "Stopped early" in train(few_shapes, tmp_path, num_epochs=9, es_patience=2, es_min_delta=0.9).stdout
    assert "stopped early, at epoch 3" in resume(tmp_path).stdout


def test_a_changed_stage_keeps_the_folder_and_the_steps_and_warms_up_again(few_shapes, tmp_path):
    common = {"saved_path": tmp_path, "warmup_epochs": 0.5}
    train(few_shapes, head_only=True, num_epochs=1, **common)
    done = train(few_shapes, load_weights="last", head_only=False, num_epochs=3, lr=0.001, batch_size=7, **common)
    assert all(text in done.stdout for text in ("head_only True -> False", "batch_size 4 -> 7", "num_epochs 1 -> 3"))
    (folder,) = (tmp_path / "shapes").iterdir()
    assert [line["step"] for line in metrics(folder)] == [4, 6, 8]
    rates = [rate for _, rate in curves(folder)["train/learning_rate"][4:]]
    assert rates == pytest.approx([0.0005, 0.001, 0.000625, 0.000208], rel=0.01)


def test_an_old_line_of_the_project_does_not_undo_a_flag_but_an_edited_one_counts(few_shapes, tmp_path):
    project = tmp_path / "project.yml"
    project.write_text("num_epochs: 50\nimage_size: 128\nlr: 0.002\n")
    train(few_shapes, tmp_path / "run", project=project, max_time=ONE_STEP)
    again = "-p", project, "--output", tmp_path / "run", "--max_time", ONE_STEP
    assert "new stage" not in resume(*again).stdout
    project.write_text("num_epochs: 50\nimage_size: 128\nlr: 0.003\n")
    assert "A new stage begins: lr 0.002 -> 0.003." in resume(*again).stdout


def test_a_stage_that_follows_an_unvalidated_last_epoch_gets_epochs_of_its_own(few_shapes, tmp_path):
    train(few_shapes, tmp_path, num_epochs=1, batch_size=14, max_time=ONE_STEP)
    resume(tmp_path, "--lr", 0.001, "--max_time", ONE_STEP)
    assert stored(tmp_path)["step"] == 2


def test_a_run_cannot_be_cut_short_before_it_has_best_weights(few_shapes, tmp_path):
    for _ in range(2):  # each does one step, and the second closes the first epoch
        train(few_shapes, tmp_path, num_epochs=9, val_interval=9, batch_size=14, max_time=ONE_STEP, resume=True)
    done = train(few_shapes, tmp_path, num_epochs=1, batch_size=14, resume=True, status=2)
    assert "has not been validated yet. Give --num_epochs 2" in done.stderr


def test_resuming_into_another_folder_copies_the_run(uninterrupted, tmp_path):
    before = (uninterrupted / "last.pth").read_bytes()
    resume(uninterrupted, "--output", tmp_path, "--num_epochs", 3, "--lr", 1e-9)
    assert len(metrics(tmp_path)) == 3 and len(curves(tmp_path)["loss/total"]) == 12 and stored(tmp_path, "best.pth")
    assert (uninterrupted / "last.pth").read_bytes() == before


def test_a_change_of_architecture_is_refused(uninterrupted):
    assert (
        "cannot change these: image_size [64, 64] -> [96, 96]"
        in resume(uninterrupted, "--image_size", 96, status=2).stderr
    )


def test_the_model_size_is_compared_under_either_name(uninterrupted):
    assert "has finished" in resume(uninterrupted, "--model", "D0").stdout
    assert "has finished" in resume(uninterrupted, "-c", 0).stdout
    assert "cannot change these: model d0 -> d1." in resume(uninterrupted, "-c", 1, status=2).stderr


def test_a_lite_run_resumes_and_loads(few_shapes, tmp_path):
    train(few_shapes, tmp_path, model="lite0", backbone=None, num_epochs=1, max_time=ONE_STEP)
    assert "model lite0 -> d0" in resume(tmp_path, "-c", 0, status=2).stderr
    resume(tmp_path)
    assert load_settings(tmp_path / "config.yaml", {})["model"] == "lite0"
    assert len(efficientdet.load(tmp_path, model="lite0", device="cpu").classes) == 3
    with pytest.raises(efficientdet.InputError, match="holds a Lite0, but the settings ask for a D0"):
        efficientdet.load(tmp_path, model="d0")


def test_moved_data_is_accepted_and_changed_data_is_reported(few_shapes, tmp_path):
    train(shutil.copytree(few_shapes, tmp_path / "here"), tmp_path / "run", max_time=ONE_STEP)
    data = (tmp_path / "here").rename(tmp_path / "there")
    assert "has changed" not in resume(tmp_path / "run", "--data", data, "--max_time", ONE_STEP).stderr
    file = data / "annotations" / "instances_train.json"
    coco = json.loads(file.read_text())
    file.write_text(json.dumps(coco | {"annotations": coco["annotations"][1:]}))
    assert "training data has changed" in resume(tmp_path / "run", "--max_time", ONE_STEP).stderr
    for file in (data / "annotations").iterdir():
        file.write_text(file.read_text().replace("circle", "disc"))
    assert "classes have changed" in resume(tmp_path / "run", status=2).stderr


def test_damaged_newer_and_weights_only_checkpoints_are_refused(uninterrupted, tmp_path):
    last = shutil.copytree(uninterrupted, tmp_path / "run") / "last.pth"
    assert "weights only" in resume(last.with_name("best.pth"), status=2).stderr
    torch.save(stored(uninterrupted) | {"format_version": 99}, last)
    assert "newer" in resume(last, status=2).stderr
    last.with_name("last.prev.pth").write_bytes(b"")
    last.write_bytes((uninterrupted / "last.pth").read_bytes()[:-5000])
    assert "damaged" in resume(last, status=2).stderr


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[data.index(b"format_version")] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [lambda file: file.write_bytes(b""), lambda file: file.unlink(), flip_a_bit],
    ids=["empty", "missing", "one bit"],
)
def test_a_damaged_last_checkpoint_resumes_from_the_save_before_it(uninterrupted, tmp_path, damage):
    run = shutil.copytree(uninterrupted, tmp_path / "run")
    damage(run / "last.pth")
    assert "resumes from the save before it, at step 4" in resume(run).stderr
    assert_same_weights(run, uninterrupted)
    torch.testing.assert_close(*(stored(each, "best.pth")["model"] for each in (run, uninterrupted)), rtol=0, atol=0)
    assert all(curves(run)[tag] == curves(uninterrupted)[tag] for tag in ("loss/total", "val/loss"))
    assert [line["val_loss"] for line in metrics(run)] == [line["val_loss"] for line in metrics(uninterrupted)]
    assert stored(run, "last.prev.pth")["step"] == 4


def test_damaged_pending_files_never_replace_healthy_ones(uninterrupted, tmp_path):
    run = shutil.copytree(uninterrupted, tmp_path / "run")
    for name in ("last.new.pth", "best.new.pth"):
        (run / name).write_bytes(b"junk")
    assert "last.new.pth is damaged" in resume(run, "--num_epochs", 3, "--max_time", ONE_STEP).stderr
    assert stored(run)["step"] == 9 and (run / "best.pth").read_bytes() == (uninterrupted / "best.pth").read_bytes()
    assert not list(run.glob("*.new.pth"))


def test_going_back_one_save_also_takes_back_its_best_weights(few_shapes, tmp_path, monkeypatch):
    record = TrainState.record_score
    monkeypatch.setattr(TrainState, "record_score", lambda state, _, delta: record(state, state.epoch, delta))
    run = tmp_path / "run"
    train(few_shapes, run)
    (run / "last.pth").write_bytes(b"damaged")
    resume(run, "--output", tmp_path / "copy", "--max_time", ONE_STEP)
    assert (run / "last.pth").read_bytes() == b"damaged" and stored(run, "best.pth")["step"] == 8
    resume(run, "--max_time", ONE_STEP)
    for each in (run, tmp_path / "copy"):
        assert (stored(each)["step"], stored(each, "best.pth")["step"], len(metrics(each))) == (5, 4, 1)
    assert (run / "last.damaged.pth").read_bytes() == b"damaged"


@pytest.mark.parametrize(
    ("settings", "origin"),
    [({"pretrained": "none"}, "random"), ({"backbone": None}, "ImageNet"), ({"pretrained": "none"}, None)],
    ids=["random", "ImageNet", "as asked"],
)
def test_every_summary_repeats_a_fallback_from_the_pretrained_weights(
    few_shapes, tmp_path, monkeypatch, settings, origin
):
    def refuse(*_, **__):
        raise DownloadError("There is no network.")

    monkeypatch.setattr(pretrained, "download_coco_weights", refuse)
    monkeypatch.setattr(pretrained, "load_imagenet_weights", lambda *_, **__: None)
    settings = {"pretrained": "auto", "batch_size": 14, "num_epochs": 1, "max_time": ONE_STEP} | settings
    summaries = [train(few_shapes, tmp_path, **settings)]
    if origin == "random":  # Release 0.1.0 fell back to random weights, and its runs remember that.
        contents = stored(tmp_path)
        contents["training"]["state"]["hints_given"].append("random_fallback")
        torch.save(contents, tmp_path / "last.pth")
        summaries.clear()
    for done in (*summaries, resume(tmp_path), resume(tmp_path)):
        assert re.findall(r"This run started from (\w+) weights", done.stderr) == ([origin] if origin else [])
