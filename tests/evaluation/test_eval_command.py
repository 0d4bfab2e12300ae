import json
import shutil
from dataclasses import replace

import pytest
from PIL import Image

from efficientdet.common.device import accelerator
from efficientdet.weights.checkpoint import load_checkpoint, save_checkpoint
from tests.evaluation.scenes import TWELVE, by_pycocotools, metrics_of, write_json
from tests.support import cli

VAL = "annotations/instances_val.json"


def evaluated(*flags):
    return metrics_of(cli("eval", "--json", *flags))


@pytest.fixture(scope="module")
def plain(trained_run, tmp_path_factory):
    """With no dataset named, so on the one that it was trained on."""
    output = tmp_path_factory.mktemp("eval")
    return evaluated("-w", trained_run.best, "--output", output), output


@pytest.fixture
def edited(shapes, tmp_path):
    """A copy of the validation split, with changed annotations."""

    def edited(change):
        annotations = json.loads((shapes / VAL).read_text())
        change(annotations)
        shutil.copytree(shapes / "val", tmp_path / "set/val")
        write_json(tmp_path / "set" / VAL, annotations)
        return tmp_path / "set"

    return edited


@pytest.fixture
def trained_with(trained_run, tmp_path):
    """The model, as if `obj_list` had given it these classes."""

    def trained_with(*classes):
        checkpoint = load_checkpoint(trained_run.best)
        spec, settings = replace(checkpoint.spec, classes=classes), checkpoint.settings | {"obj_list": list(classes)}
        save_checkpoint(tmp_path / "other.pth", replace(checkpoint, spec=spec, settings=settings))
        return tmp_path / "other.pth"

    return trained_with


def test_it_agrees_with_training_and_with_pycocotools_on_its_own_file(plain, trained_run, shapes):
    metrics, output = plain
    assert metrics["AP50"] > 0.5
    assert metrics["AP"] == pytest.approx(trained_run.best_ap, abs=0.02)  # validation may have run in bf16
    assert metrics == json.loads((output / "metrics.json").read_text())
    twelve, _ = by_pycocotools(shapes / VAL, output / "detections.json")
    assert {key: metrics[key] for key in TWELVE} == pytest.approx(twelve, abs=1e-12)
    assert evaluated("--results", output / "detections.json", "--data", shapes) == metrics
    assert "data:image/jpeg" in (output / "report.html").read_text(encoding="utf-8")


def test_batches_threads_and_the_way_the_data_is_named_change_nothing(plain, trained_run, shapes):
    metrics = evaluated("-w", trained_run.folder, "--annotations", shapes / VAL, "--batch_size", 5, "-n", 2)
    assert metrics["AP"] == pytest.approx(plain[0]["AP"], abs=1e-4)


def test_the_newest_run_and_the_flags_of_yaed(trained_run, shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "projects").mkdir()
    (tmp_path / "projects/mine.yml").write_text(
        f"data: '{shapes}'\nproject_name: mine\nprecision: bf16\nimage_size: 64"
    )
    assert "holds no run" in cli("eval", "-p", "mine").stderr
    shutil.copytree(trained_run.folder, tmp_path / "logs/mine/first")
    flags = "-p mine -c 0 --nms_threshold 0.5 --cuda True --device 0 --float16 False --override True --json"
    outcome = cli("eval", *flags.split())
    expected = evaluated("-w", trained_run.best, "--nms_threshold", 0.5)["AP"]
    assert metrics_of(outcome)["AP"] == pytest.approx(expected, abs=1e-3)
    assert ("CPU is used" in outcome.stderr) == (accelerator() != "cuda")


def test_data_path_says_where_the_models_own_dataset_has_moved(trained_run, tmp_path):
    outcome = cli("eval", "-w", trained_run.best, "--data_path", tmp_path)
    assert outcome.returncode == 2 and f"{tmp_path / 'shapes'}: there is no such folder" in outcome.stderr


def test_override_false_scores_the_detections_that_are_there(trained_run, tmp_path):
    write_json(tmp_path / "detections.json", [])
    assert evaluated("-w", trained_run.best, "--output", tmp_path, "--override", "False")["AP"] == 0
    assert evaluated("-w", trained_run.best, "--output", tmp_path)["AP"] > 0


def test_limits_and_precision_take_effect(plain, trained_run):
    one = evaluated("-w", trained_run.best, "--max_detections", 1)
    assert (one["max_detections"], one["detections"]) == (1, one["images"])
    assert evaluated("-w", trained_run.best, "--nms_threshold", 1)["AP50"] < plain[0]["AP50"] - 0.1
    reduced = evaluated("-w", trained_run.best, "--precision", "bf16")
    assert reduced["AP"] == pytest.approx(plain[0]["AP"], abs=0.03) and reduced["best_f1"] != plain[0]["best_f1"]


def test_classes_are_matched_by_name_and_written_in_the_datasets_ids(plain, trained_run, edited, tmp_path):
    def renumber(annotations):
        ids = {1: 50, 2: 0, 3: 7}
        for category in annotations["categories"]:
            category["id"] = ids[category["id"]]
        for each in annotations["annotations"]:
            each["category_id"] = ids[each["category_id"]]

    metrics = evaluated("-w", trained_run.best, "--data", edited(renumber), "--output", tmp_path / "out")
    assert metrics["per_class"] == plain[0]["per_class"]
    assert {each["category_id"] for each in json.loads((tmp_path / "out/detections.json").read_text())} == {0, 7, 50}


def test_a_class_that_the_model_lacks_scores_zero_with_a_warning(trained_run, edited):
    folder = edited(lambda annotations: annotations["categories"][0].update(name="ring"))
    outcome = cli("eval", "-w", trained_run.best, "--data", folder, "--json")
    assert metrics_of(outcome)["per_class"]["ring"]["AP"] == 0
    assert "'ring'" in outcome.stderr and "'circle'" in outcome.stderr


def test_a_dataset_of_other_classes_is_refused(trained_run, edited):
    folder = edited(lambda annotations: [each.update(name=f"x{each['id']}") for each in annotations["categories"]])
    outcome = cli("eval", "-w", trained_run.best, "--data", folder)
    assert outcome.returncode == 2 and "'circle'" in outcome.stderr and "'x1'" in outcome.stderr


def test_classes_that_obj_list_renamed_or_left_out(plain, trained_with, shapes):
    expected = plain[0]["per_class"]
    renamed = evaluated("-w", trained_with("round", "square", "pointed"), "--data", shapes)["per_class"]
    assert renamed == dict(zip(("round", "square", "pointed"), expected.values(), strict=True))
    chosen = evaluated("-w", trained_with("", "square", "triangle"), "--data", shapes)["per_class"]
    assert list(chosen) == ["square", "triangle"]
    assert chosen["triangle"]["AP"] == pytest.approx(expected["triangle"]["AP"], abs=0.01)


def test_tiles_recover_a_mosaic_of_sixteen_images(trained_run, shapes, tmp_path):
    annotations = json.loads((shapes / VAL).read_text())
    annotations["images"] = annotations["images"][:16]
    annotations["annotations"] = [each for each in annotations["annotations"] if each["image_id"] <= 16]
    shutil.copytree(shapes / "val", tmp_path / "single/val")
    write_json(tmp_path / "single" / VAL, annotations)
    mosaic = Image.new("RGB", (4 * 96, 4 * 80))
    corners = {number + 1: (96 * (number % 4), 80 * (number // 4)) for number in range(16)}
    for image in annotations["images"]:
        mosaic.paste(Image.open(shapes / "val" / image["file_name"]), corners[image["id"]])
    for each in annotations["annotations"]:
        (x, y, *sides), (left, top) = each["bbox"], corners[each["image_id"]]
        each.update(image_id=1, bbox=[x + left, y + top, *sides])
    write_json(tmp_path / "mosaic" / VAL, annotations | {"images": [{"id": 1, "file_name": "all.png"}]})
    (tmp_path / "mosaic/val").mkdir()
    mosaic.save(tmp_path / "mosaic/val/all.png")

    def ap50(name, *flags):
        return evaluated("-w", trained_run.best, "--data", tmp_path / name, *flags)["AP50"]

    assert ap50("mosaic", "--tile", 96) >= 0.9 * ap50("single") > 2 * ap50("mosaic")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "Nothing to score"),
        (["-w", "nowhere.pth"], "nowhere.pth"),
        (["-w", "nowhere.onnx"], "nowhere.onnx: there is no such file"),
        (["-w", "model.onnx"], "No dataset"),
        (["-w", "a.pth", "--results", "b.json"], "cannot be used together"),
        (["--results", "b.json"], "No dataset"),
        (["-w", "a.pth", "--tile", "3"], "--tile"),
    ],
)
def test_bad_flags_get_one_message(flags, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.onnx").touch()
    outcome = cli("eval", *flags)
    assert outcome.returncode == 2 and words in outcome.stderr
