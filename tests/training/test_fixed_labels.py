"""The setting `fixes` through the life of a run, and in the commands that read the run's dataset."""

import json
import shutil

import pytest

from efficientdet.config.command_line import format_flags
from efficientdet.evaluation.stored_dataset import with_stored_dataset
from tests.data import exports as x
from tests.data.test_fixes import A, B, fix, pets, save, write_pets
from tests.evaluation.coco_files import metrics_of, write_json
from tests.support import cli
from tests.training.runs import stored, train


def num_scored(*flags):
    return sum(each["boxes"] for each in metrics_of(cli("eval", *flags, "--json"))["per_class"].values())


@pytest.mark.slow
def test_a_run_follows_its_changed_fixes_and_keeps_them_when_it_moves(tmp_path):
    root = write_pets(tmp_path / "old/pets")
    run, file = tmp_path / "old/run", tmp_path / "downloads/fixes.json"
    in_train = fix(root / "train/3.png", "missing_box", A, suggested="cat")
    in_val = fix(root / "val/4.png", "spurious_box", B, "dog")
    train(root, run, num_epochs=1)
    resumed = cli("train", "--resume", run, "--fixes", save(file, in_train), "--num_epochs", 2)
    assert "training data has changed" in resumed.stderr and "scored again" not in resumed.stderr
    assert stored(run, "best.pth")["settings"]["fixes"] == str(file)
    save(file, in_train, in_val)
    assert "best.pth is scored again" in cli("train", "--resume", run, "--num_epochs", 3).stderr
    fingerprints = stored(run)["training"]["data"]

    file.unlink()
    new = shutil.move(tmp_path / "old", tmp_path / "new")
    assert num_scored("-w", new / "run", "--data", new / "pets") == 2
    assert num_scored("-w", new / "run", "--data_path", new, "--fixes", "none") == 3
    resumed = cli("train", "--resume", new / "run", "--data_path", new, "--output", new / "copy", "--num_epochs", 4)
    assert resumed.returncode == 0 and "copy of its fixes" in resumed.stdout
    assert stored(new / "copy")["training"]["data"] == fingerprints


def test_a_checkpoint_lends_its_fixes_only_to_its_own_sources(tmp_path):
    own, other = write_pets(tmp_path / "pets"), write_pets(tmp_path / "other", pets(10))
    file = save(tmp_path / "fixes.json")

    def inherited(**values):
        settings = {"data": str(own), "fixes": str(file)}
        return with_stored_dataset(values, settings, tmp_path / "best.pth", bool(values)).get("fixes")

    assert inherited() == inherited(data=own) == inherited(data=(other, own)) == file
    assert inherited(data=other) is None and inherited(data=own, fixes=()) == ()
    renamed = own.rename(tmp_path / "renamed")
    assert inherited(data=renamed) == file
    file.unlink()  # as on the machine of someone who has only the checkpoint
    assert inherited(data=other) is None
    assert format_flags(fixes=(), unlabeled=(), teacher=()) == "--fixes none --unlabeled none --teacher none"


@pytest.mark.parametrize("flag", ["--data", "--annotations"])
def test_a_results_file_is_scored_on_the_fixed_labels(tmp_path, flag):
    root = write_pets(tmp_path / "pets")
    annotations = root / "annotations/instances_val.json"
    results = write_json(tmp_path / "results.json", x.as_results(annotations))
    file = save(tmp_path / "fixes.json", fix(root / "val/5.png", "missing_box", B, suggested="dog"))
    flags = ["--results", results, flag, root if flag == "--data" else annotations, "--fixes", file]
    assert json.loads(cli("eval", *flags, "--json").stdout)["AR100"] == pytest.approx(0.75)
    shutil.rmtree(root / "val")
    assert "Fixes need the images" in cli("eval", *flags).stderr
