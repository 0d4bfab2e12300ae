import shutil

import pytest

from efficientdet.config.settings import Settings
from efficientdet.data.index.build import load_dataset
from tests.support import cli


@pytest.fixture
def predict(trained_run, few_shapes, tmp_path):
    def predict(flag, output=tmp_path / "out"):
        assert cli("predict", "-w", trained_run.best, few_shapes / "train", flag, "--output", output).returncode == 0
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
