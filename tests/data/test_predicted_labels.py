"""Labels that are still as `predict` wrote them never validate."""

import shutil

import pytest

from efficientdet.config.settings import Settings
from efficientdet.data.index.predicted_labels import find_predicted
from efficientdet.data.index.source import DataSource
from tests.data import exports as x
from tests.support import cli

CORRECTED = 10


@pytest.fixture(scope="module", params=["--coco", "--yolo"])
def written(request, trained_run, few_shapes, tmp_path_factory):
    output = tmp_path_factory.mktemp("predicted")
    words = "-w", trained_run.best, few_shapes / "train", "--threshold", 0.05, "--draw", False, "--output", output
    assert cli("predict", *words, request.param).returncode == 0
    return output


@pytest.fixture(params=["this release", "release 0.1", "release 0.1, moved"])
def dataset(request, written, tmp_path):
    """That release wrote the same files, apart from the record of its detections."""
    folder = shutil.copytree(written, tmp_path / "out") / "dataset"
    if request.param != "this release":
        (folder / ".predicted.json").unlink()
    return folder.rename(tmp_path / "moved") if "moved" in request.param else folder


def correct(folder):
    """Resize one box in each of the first images, as a script or a labeling tool would. Return their names."""
    names = sorted(path.name for path in (folder / "images").iterdir())[:CORRECTED]

    def edit(document):
        for image in document["images"]:
            if image["file_name"] in names:
                next(each for each in document["annotations"] if each["image_id"] == image["id"])["bbox"][2] /= 2

    if (folder / "annotations").exists():
        x.edit_json(folder / "annotations/instances_default.json", edit)
    for file in sorted(folder.glob("labels/*"))[:CORRECTED]:
        file.write_text("\n".join(["0 0.5 0.5 0.25 0.25", *file.read_text().splitlines()[1:]]))
    return names


def test_only_corrected_images_validate(dataset, shapes):
    before = x.opened((shapes, dataset))
    assert [int(split.images_of_source(1).sum()) for split in before.splits.values()] == [14, 0]
    corrected = correct(dataset)
    index = x.opened(dataset)
    assert len(x.records(index, "predicted_labels")) == 14 - CORRECTED
    assert len(index.splits["val"]) == CORRECTED // 5 and x.contents(index, "val").keys() < set(corrected)


def test_the_detections_of_a_later_run_do_not_make_labels_look_corrected(written, tmp_path):
    output = shutil.copytree(written, tmp_path / "out", copy_function=shutil.copyfile)
    (output / "dataset/.predicted.json").unlink()
    (output / "predictions.json").write_text("[]")
    assert find_predicted(DataSource(output, Settings()).index("train", True)).all()


def test_deleting_a_box_is_a_correction(written, tmp_path):
    folder = shutil.copytree(written / "dataset", tmp_path / "data")
    if (folder / "annotations").exists():
        x.edit_json(folder / "annotations/instances_default.json", lambda document: document["annotations"].pop(0))
    for file in sorted(folder.glob("labels/*"))[:1]:
        file.write_text(file.read_text().partition("\n")[2])
    assert find_predicted(DataSource(folder, Settings()).index("train", True)).tolist() == [False] + [True] * 13


def test_predicted_labels_leave_a_validation_split_of_the_user(written, few_shapes, tmp_path):
    folder = shutil.copytree(written / "dataset", tmp_path / "data")
    if (folder / "annotations").exists():
        (folder / "annotations/instances_default.json").rename(folder / "annotations/instances_val.json")
    else:
        (folder / "data.yaml").write_text((folder / "data.yaml").read_text() + "val: images\n")
    assert not x.opened((few_shapes, folder)).splits["val"].images_of_source(1).any()


def test_a_score_in_the_labels_of_another_tool_means_nothing(tmp_path):
    def with_scores(document, _):
        for annotation in document["annotations"]:
            annotation["score"] = 1.0

    assert not x.records(x.opened(x.yaed(tmp_path, x.random_dataset(), with_scores)), "predicted_labels")
