"""`select` from the command line and from Python, with a trained model."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

import efficientdet
from efficientdet.data.synthetic import generate_shapes
from efficientdet.selection import output, scan
from efficientdet.weights.checkpoint import load_checkpoint, save_checkpoint
from tests.inference.media import write_video
from tests.support import cli

NUM_NEW = 12


@pytest.fixture(scope="module")
def new_shapes(tmp_path_factory):
    return generate_shapes(tmp_path_factory.mktemp("new") / "shapes", train=NUM_NEW, val=4, size=(96, 80), seed=80)


@pytest.fixture
def pool(new_shapes, tmp_path, monkeypatch):
    """A folder of images that the model has not seen, in the current folder."""
    monkeypatch.chdir(tmp_path)
    Path("pool").mkdir()
    for number, file in enumerate(sorted((new_shapes / "train").iterdir())):
        shutil.copy(file, f"pool/new{number}{file.suffix}")
    return Path("pool")


def select(weights, *arguments):
    result = cli("select", "-w", weights, *arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout), result.stderr


def files_of(document):
    return [each["file"] for each in document["selected"]]


def first_image(folder, number=0):
    return sorted(folder.iterdir())[number]


def test_the_chosen_images_are_labeled_as_predict_labels_them(trained_run, pool):
    document, printed = select(trained_run.best, pool, "--count", 5)
    scores = [each["score"] for each in document["selected"]]
    assert len(set(files_of(document))) == 5 and scores[0] == 1 and scores == sorted(scores, reverse=True)
    assert "Chose 5 of 12 images." in printed and all(each["reason"] in printed for each in document["selected"])
    for each in document["selected"]:
        assert Path(each["image"]).read_bytes() == Path(each["file"]).read_bytes()

    assert cli("predict", "-w", trained_run.best, *files_of(document), "--coco", "--yolo").returncode == 0
    for name in ("predictions.json", "dataset/annotations/instances_default.json", "dataset/data.yaml"):
        assert Path("selected", name).read_text() == Path("predictions", name).read_text()
    assert json.loads(Path("selected/predictions.json").read_text())
    assert len(list(Path("selected/dataset/labels").iterdir())) == 5

    result = efficientdet.select(trained_run, pool, count=5)
    assert result.to_dict() == document and result.selected == document["selected"]
    assert (repr(result), result.dataset) == ("<SelectionResult: 5 of 12 images>", Path("selected/dataset"))


def test_a_second_run_skips_its_own_output_and_keeps_corrections(trained_run, pool):
    first, _ = select(trained_run.best, ".", "--count", 3)
    label_file = first_image(Path("selected/dataset/labels"))
    label_file.write_text("0 0.5 0.5 0.2 0.2\n")
    second, _ = select(trained_run.best, ".", "--count", 3, "--threshold", 1)
    assert files_of(second) == files_of(first) and second["duplicates"] == 0
    assert second["dataset"] == str(Path("selected/dataset-2")) and label_file.read_text() == "0 0.5 0.5 0.2 0.2\n"
    assert json.loads(Path("selected/predictions.json").read_text()) == []


def test_copies_of_any_split_and_damaged_files_are_never_chosen(trained_run, shapes, new_shapes, pool):
    data = Path(shutil.copytree(shapes, "data"))
    shutil.copytree(new_shapes / "val", data / "test")
    shutil.copy(new_shapes / "annotations/instances_val.json", data / "annotations/instances_test.json")
    new_files = sorted(map(str, pool.iterdir()))
    for split in ("train", "val", "test"):
        shutil.copy(first_image(data / split), pool / f"copy_of_{split}.png")
        ImageOps.mirror(Image.open(first_image(data / split, 1))).resize((120, 100)).save(pool / f"like_{split}.png")
    shutil.copy(new_files[0], pool / "twice.png")
    (pool / "cut.png").write_bytes(Path(new_files[1]).read_bytes()[:200])
    (pool / "empty.mp4").touch()
    document, printed = select(trained_run.best, pool, "--data", data)
    assert sorted(files_of(document)) == new_files
    assert (document["labeled_copies"], document["duplicates"], len(document["unreadable"])) == (6, 1, 2)
    assert "only 12 to choose from" in printed and "cut.png" in printed


def test_a_checkpoint_recognizes_its_images_after_its_dataset_is_gone(trained_run, shapes, pool):
    checkpoint = load_checkpoint(trained_run.best)
    save_checkpoint(Path("moved.pth"), replace(checkpoint, settings=checkpoint.settings | {"data": "/no/dataset"}))
    new_files = sorted(map(str, pool.iterdir()))
    for split in ("train", "val"):
        shutil.copy(first_image(shapes / split), pool / f"copy_of_{split}.png")
        Image.open(first_image(shapes / split, 1)).save(pool / f"saved_again_{split}.jpg", quality=95)
    document, printed = select("moved.pth", pool)
    assert sorted(files_of(document)) == new_files
    assert "dataset cannot be read" in printed and "--data" in printed


def test_an_export_chooses_as_its_checkpoint_does(trained_run, exported_onnx, shapes, pool):
    shutil.copy(first_image(shapes / "train"), pool / "copy.png")
    expected, _ = select(trained_run.best, pool, "--count", 3)
    with_data, printed = select(exported_onnx, pool, "--count", 3, "--data", shapes)
    assert files_of(with_data) == files_of(expected) and with_data["labeled_copies"] == 1 and "Warning" not in printed
    alone, printed = select(exported_onnx, pool, "--count", 3)
    assert len(alone["selected"]) == 3 and "may be chosen again" in printed


def test_frames_keep_their_numbers_and_still_frames_count_once(trained_run, pool):
    scenes = [np.asarray(Image.open(file).convert("RGB")) for file in sorted(pool.iterdir())[:3]]
    write_video(Path("clip.mp4"), [scene for scene in scenes for _ in range(4)])
    document, _ = select(trained_run.best, "*.mp4", "--count", 3)
    assert sorted(each["frame"] for each in document["selected"]) == [0, 4, 8] and document["duplicates"] == 9
    for each in document["selected"]:
        assert (each["file"], Path(each["image"]).name) == ("clip.mp4", f"clip_frame_{each['frame']:06}.jpg")
        assert np.abs(np.asarray(Image.open(each["image"]), int) - scenes[each["frame"] // 4]).mean() < 8
    entries = json.loads(Path("selected/predictions.json").read_text())
    assert {(each["file"], each["frame"]) for each in entries} == {("clip.mp4", frame) for frame in (0, 4, 8)}


def test_the_winners_of_each_chunk_compete_with_the_next(trained_run, pool, monkeypatch):
    for level in range(4):
        Image.new("RGB", (96, 80), (100 + level,) * 3).save(f"blank{level}.png")
    offered, winners = [], []

    def choose(candidates, *arguments, choose=scan.choose):
        choices = choose(candidates, *arguments)
        offered.append({each.image for each in candidates})
        winners.append([each.candidate.image for each in choices])
        return choices

    monkeypatch.setattr(scan, "CHUNK_SIZE", 5)
    monkeypatch.setattr(scan, "choose", choose)
    document, _ = select(trained_run.best, pool, "blank*.png", "--count", 5)
    assert list(map(len, offered)) == [6, 10, 10] and set.union(*offered) == set(range(16))
    assert offered[0] & offered[1] == set(winners[0]) and offered[1] & offered[2] == set(winners[1])
    assert len(files_of(document)) == len(winners[2]) == 5


def test_the_contact_sheet_shows_names_as_text(trained_run, pool, monkeypatch):
    monkeypatch.setattr(output, "MAX_FIGURES", 2)
    for file in list(pool.iterdir()):
        file.rename(pool / f"<b>&{file.name}")
    document, _ = select(trained_run.best, pool, "--count", 3)
    page = Path(document["contact_sheet"]).read_text()
    assert page.count("<img") == page.count("&lt;b&gt;&amp;new") == 2 and "<b>" not in page
    assert "shows the first 2" in page and document["selected"][0]["reason"] in page


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["typo"], "typo: there is no such file or folder"),
        (["*.tif"], "no image or video was found"),
        (["pool", "--count", "0"], "--count"),
        (["pool", "--count", "10001"], "--count"),
        (["pool", "--data", "typo"], "typo: there is no such folder"),
        (["pool", "--data_path", "typo"], "typo"),
        (["pool", "--output", "pool/new0.png"], "new0.png"),
    ],
)
def test_bad_input_is_refused(trained_run, pool, arguments, message):
    result = cli("select", "-w", trained_run.best, *arguments)
    assert result.returncode == 2 and message in result.stderr


def test_a_folder_of_labeled_images_is_refused(trained_run, shapes, tmp_path):
    with pytest.raises(efficientdet.InputError, match="copy of a labeled one"):
        efficientdet.select(trained_run, shapes / "val", output=tmp_path)
