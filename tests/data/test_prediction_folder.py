import json
import shutil

import pytest

from efficientdet.config.settings import Settings
from efficientdet.data.index.build import load_dataset
from efficientdet.errors import InputError
from tests.support import cli


@pytest.fixture
def predict(trained_run, few_shapes, tmp_path):
    def predict(flags, output=tmp_path / "out"):
        done = cli("predict", "-w", trained_run.best, few_shapes / "train", *flags.split(), "--output", output)
        assert done.returncode == 0
        return output

    return predict


def files_of(folder):
    splits = load_dataset(Settings(data=folder)).splits.values()
    return [folder / split.path(index) for split in splits for index in range(len(split))]


@pytest.mark.parametrize("flag", ["--coco", "--yolo"])
def test_the_output_folder_means_its_clean_images(predict, few_shapes, flag):
    files = files_of(predict(flag))
    assert {file.read_bytes() for file in files} == {file.read_bytes() for file in (few_shapes / "train").iterdir()}


@pytest.mark.parametrize("command", ["check", "train"])
def test_an_output_folder_of_the_release_is_refused(predict, command):
    output = predict("--coco")
    shutil.rmtree(output / "dataset")
    result = cli(command, "--data", output)
    assert result.returncode == 2 and "have boxes drawn on them" in result.stderr


def test_the_user_chooses_among_several_datasets(predict):
    (predict("--coco") / "dataset/notes.md").touch()
    result = cli("check", "--data", predict("--coco"))
    assert result.returncode == 2 and "dataset-2" in result.stderr


def test_an_output_folder_inside_a_dataset_is_ignored(predict, tmp_path):
    data = shutil.copytree(predict("--yolo") / "dataset", tmp_path / "data")
    before = files_of(data)
    predict("--coco", data / "predictions")
    assert files_of(data) == before


def test_a_score_on_nothing_but_predicted_labels_says_so(predict, trained_run):
    printed = cli("eval", "-w", trained_run.best, "--data", predict("--coco")).stdout
    (line,) = (line for line in printed.splitlines() if line.startswith("mAP50-95 is"))
    assert "labels that `predict` wrote" in line


def correct_coco(dataset):
    file = dataset / "annotations/instances_default.json"
    coco = json.loads(file.read_text())
    file.write_text(json.dumps(coco | {"annotations": [coco["annotations"][0] | {"bbox": [24, 20, 48, 40]}]}))


def correct_yolo(dataset):
    for number, file in enumerate(sorted((dataset / "labels").iterdir())):
        file.write_text("" if number else "0 0.5 0.5 0.5 0.5\n")


def correct_as_voc(dataset):
    image = min((dataset / "images").iterdir())
    box = "<bndbox><xmin>24</xmin><ymin>20</ymin><xmax>72</xmax><ymax>60</ymax></bndbox>"
    text = f"<annotation><filename>{image.name}</filename><object><name>circle</name>{box}</object></annotation>"
    image.with_suffix(".xml").write_text(text)


def boxes_of(path):
    return load_dataset(Settings(data=path), required=("train",)).splits["train"].boxes


@pytest.mark.parametrize("correct", [correct_coco, correct_yolo, correct_as_voc])
def test_the_format_that_was_corrected_is_read_also_from_a_copy(predict, tmp_path, correct):
    dataset = shutil.copytree(predict("--coco --yolo") / "dataset", tmp_path / "copy", copy_function=shutil.copy)
    for file in (dataset / "labels").iterdir():
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert len(boxes_of(dataset)) > 1
    correct(dataset)
    assert boxes_of(dataset).flatten().tolist() == pytest.approx([24, 20, 72, 60], abs=1)


def test_the_user_chooses_between_two_corrected_formats(predict):
    dataset = predict("--coco --yolo") / "dataset"
    correct_coco(dataset)
    correct_yolo(dataset)
    with pytest.raises(InputError, match="changed in several formats"):
        boxes_of(dataset)
    assert len(boxes_of(dataset / "data.yaml")) == len(boxes_of(dataset / "annotations/instances_default.json")) == 1
