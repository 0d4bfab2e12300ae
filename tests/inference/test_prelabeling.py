import errno
import json
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image
from pycocotools.coco import COCO

from efficientdet.config.settings import Settings
from efficientdet.data.index.build import load_dataset
from efficientdet.inference.predict import files as predict_files
from efficientdet.weights.checkpoint import load_checkpoint, save_checkpoint
from tests.inference.media import predictions_in, save_rotated, shape_images
from tests.support import cli

OUT = Path("out")
DATASET = OUT / "dataset"


@pytest.fixture
def predict(trained_run, shapes, tmp_path, monkeypatch):
    """Runs `predict` in a folder that has in/a.png, in/b.png and in/c.png."""
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for stem, image in zip("abc", shape_images(shapes, 3), strict=True):
        image.save(f"in/{stem}.png")
    return lambda *arguments: cli("predict", "-w", trained_run.best, "--output", OUT, "--device", "cpu", *arguments)


def content_of(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def image_names(folder=DATASET):
    return {file.name for file in (folder / "images").iterdir()}


@pytest.mark.parametrize("flag", ["--coco", "--yolo"])
def test_the_dataset_has_clean_upright_images_with_the_predicted_boxes(predict, shapes, flag):
    first, second, third = shape_images(shapes, 3)
    Path("in/deep").mkdir()
    first.save("in/deep/a.PNG")
    second.save("in/deep_a.webp", lossless=True)
    third.save("in/a.jpg")
    save_rotated(first, "in/rotated.jpg")
    save_rotated(second, "in/turned.png")
    Image.fromarray(np.zeros((40, 50), np.uint16)).save("in/thermal.tif")
    originals = content_of(Path("in"))
    assert json.loads(predict("in", flag, "--json").stdout)["dataset"] == str(DATASET)
    copied = {
        "a.jpg": "a.jpg",
        "a-2.png": "a.png",
        "b.png": "b.png",
        "c.png": "c.png",
        "deep_a-2.png": "deep/a.PNG",
        "thermal.tif": "thermal.tif",
    }
    converted = {"deep_a.png": "deep_a.webp", "rotated.jpg": "rotated.jpg", "turned.png": "turned.png"}
    assert image_names() == {*copied, *converted}
    for name, source in copied.items():
        assert (DATASET / "images" / name).read_bytes() == originals[source]
        assert not (DATASET / "images" / name).samefile(Path("in", source))
    for name, upright in (("deep_a.png", second), ("rotated.jpg", first), ("turned.png", second)):
        with Image.open(DATASET / "images" / name) as image:
            assert not image.getexif() and np.abs(np.asarray(image, float) - upright).mean() < 10
    assert content_of(Path("in")) == originals

    index = load_dataset(Settings(data=DATASET))
    # Predicted labels are not held out. With no others, the score is on the training images, and says so.
    assert len(index.splits["train"]) == len(image_names())
    assert "no_validation" in [problem.kind for problem in index.problems]
    for split in index.splits.values():
        for i in range(len(split)):
            expected = predictions_in(OUT, file=str(Path("in", (copied | converted)[Path(split.file_name(i)).name])))
            rows = slice(*split.offsets[i : i + 2])
            assert [index.classes[label] for label in split.labels[rows]] == [entry["label"] for entry in expected]
            np.testing.assert_allclose(
                split.boxes[rows], np.reshape([each["box"] for each in expected], (-1, 4)), atol=0.03
            )


def test_the_layout_is_the_one_that_labeling_tools_import(predict, trained_run):
    checkpoint = load_checkpoint(trained_run.best)
    classes = ("", "no: 猫", *checkpoint.spec.classes[2:])
    spec = replace(checkpoint.spec, classes=classes, category_ids=tuple(range(len(classes))))
    save_checkpoint(Path("model.pth"), replace(checkpoint, spec=spec))
    assert predict("in", "--coco", "--yolo", "-w", "model.pth", "--threshold", 0.01).returncode == 0
    coco = COCO(str(DATASET / "annotations/instances_default.json"))
    assert {image["file_name"] for image in coco.imgs.values()} == image_names()
    assert min(coco.cats) > 0 and all(each["segmentation"] == [] for each in coco.anns.values())
    names = (DATASET / "classes.txt").read_text(encoding="utf-8").splitlines()
    assert names == yaml.safe_load((DATASET / "data.yaml").read_bytes())["names"] == list(classes[1:])
    lines = [line.split() for stem in "abc" for line in (DATASET / f"labels/{stem}.txt").read_text().splitlines()]
    assert (
        [names[int(line[0])] for line in lines]
        == [coco.cats[each["category_id"]]["name"] for each in coco.anns.values()]
        != []
    )


def test_an_image_without_detections_is_kept_as_background(predict):
    predict("in", "--coco", "--yolo", "--threshold", 1)
    assert content_of(DATASET / "labels") == {"a.txt": b"", "b.txt": b"", "c.txt": b""}
    assert len(COCO(str(DATASET / "annotations/instances_default.json")).imgs) == 3


def test_a_rerun_replaces_an_unchanged_dataset_and_its_leftovers(predict):
    predict("in", "--coco")
    (OUT / ".dataset.0123abcd.partial/images").mkdir(parents=True)
    assert predict("in/a.png", "--yolo").returncode == 0
    assert image_names() == {"a.png"} and not (DATASET / "annotations").exists() and not list(OUT.glob(".*"))


@pytest.mark.parametrize("file", ["labels/a.txt", "notes.md", ".predicted"])
def test_a_rerun_keeps_a_dataset_that_was_corrected(predict, file):
    predict("in", "--yolo")
    (DATASET / file).write_text("0 0.5 0.5 0.1 0.1\n")
    corrected = content_of(DATASET)
    assert "does not replace" in predict("in", "--yolo").stderr
    assert content_of(DATASET) == corrected and len(image_names(OUT / "dataset-2")) == 3


def test_sources_inside_the_dataset_are_kept(predict):
    predict("in", "--coco")
    before = content_of(DATASET)
    assert predict(DATASET / "images/a.png", "--coco").returncode == 0
    assert predict("in", "--output", DATASET / "images").returncode == 2
    assert content_of(DATASET) == before and image_names(OUT / "dataset-2") == {"a.png"}


@pytest.mark.parametrize("source", ["in", "in/**/*.png"])
def test_a_dataset_beside_the_sources_is_not_labeled_again(predict, source):
    for _ in range(2):
        assert predict(source, "--yolo", "--draw", False, "--output", "in").returncode == 0
        assert image_names(Path("in/dataset")) == {"a.png", "b.png", "c.png"}


def test_annotated_copies_keep_their_place_in_a_folder_called_dataset(predict):
    Path("in/dataset").mkdir()
    Path("in/a.png").rename("in/dataset/a.png")
    assert predict("in", "--coco").returncode == 0
    assert list(content_of(DATASET)) == ["a.png"] and "dataset_a.png" in image_names(OUT / "dataset-2")


def test_a_full_disk_keeps_the_detections_and_the_earlier_dataset(predict, monkeypatch):
    predict("in/a.png", "--coco")
    before = content_of(DATASET)

    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", fail)
    result = predict("in", "--coco", "--threshold", 0.01)
    assert result.returncode == 2 and "No space left on device), but predictions.json is complete" in result.stderr
    assert len({entry["file"] for entry in predictions_in(OUT)}) == 3
    assert content_of(DATASET) == before and not list(OUT.glob(".*"))


def test_a_stop_signal_keeps_the_dataset_so_far(predict, monkeypatch):
    monkeypatch.setattr(predict_files, "_save_image", lambda *_: signal.raise_signal(signal.SIGINT))
    assert predict("in", "--coco").returncode == 128 + signal.SIGINT
    assert image_names() == {"a.png"} and len(COCO(str(DATASET / "annotations/instances_default.json")).imgs) == 1
