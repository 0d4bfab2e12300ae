"""What is particular to KITTI, DOTA, Model Maker's CSV and CVAT's projects of videos. test_layouts.py has the rest."""

import pytest

from efficientdet.errors import InputError
from tests.data import exports as x
from tests.data.test_record_formats import read

DATASET = x.random_dataset(7, (7, 3))


def test_kitti_rows(tmp_path):
    rows = (
        "Van 0.30 2 -1.20 10 20 30 40 1.5 1.6 3.9 -2.1 1.7 20.5 -1.3\n"
        "Lane 2 0 0 0 11 21 31 41 0 0 0 0 0 0 0\n"
        "scored 0 0 0 12 22 32 42 0 0 0 0 0 0 0 0.9\n"
        "DontCare -1 -1 -10 50 60 70 80 -1 -1 -1 -1000 -1000 -1000 -10\n"
        "Van 0 0 0 10 20 30\n"
    )
    index, objects = read(tmp_path, "a.txt", rows)
    assert objects == [[("Lane 2", 11, 21, 31, 41), ("Van", 10, 20, 30, 40), ("scored", 12, 22, 32, 42)]]
    assert (index.layout, index.classes, index.category_ids) == ("KITTI", ("Lane 2", "Van", "scored"), (1, 2, 3))
    val = index.splits["val"]
    assert (val.boxes[val.crowd].tolist(), val.labels[val.crowd].tolist()) == ([[50, 60, 70, 80]] * 3, [0, 1, 2])
    assert x.warnings_of(index) == {"invalid_box"}
    assert x.records(index, "dont_care") == ["val/a.txt, line 4"]
    assert x.records(index, "invalid_box") == ["val/a.txt, line 5 (val/a.png)"]


@pytest.mark.parametrize("row", ["0 0 0 10 20 30 40", "0 0 0 10 20 30 40 0 0 0", "0 0.5 0 10 20 30 40 0 0 0 0 0 0 0"])
def test_kitti_rows_of_2d_converters(tmp_path, row):
    index, objects = read(tmp_path, "a.txt", f"Van {row}")
    assert (index.layout, objects) == ("KITTI", [[("Van", 10, 20, 30, 40)]])


def test_dota_rows(tmp_path):
    rows = "gsd:null\n20 10 30 20 20 30 10 20 small vehicle 1\n50 50 60 50 60 70 50 70 ship\n"
    index, objects = read(tmp_path, "a.txt", rows)
    assert (index.layout, objects) == ("DOTA", [[("ship", 50, 50, 60, 70), ("small vehicle", 10, 10, 30, 30)]])
    assert x.opened(tmp_path, "val", ignore_difficult=True).splits["val"].crowd.tolist() == [True, False]


def test_the_yaml_of_roboflows_dota_export_may_be_given(tmp_path):
    x.assert_reads(x.roboflow_dota(tmp_path, DATASET) / "data.yaml", DATASET)


def test_yolo_labels_that_were_converted_from_dota_are_preferred(tmp_path):
    x.text_labels(x.yolo(tmp_path, DATASET), DATASET, "images/{}", "labels/{}_original", x.DOTA_ROW)
    assert x.assert_reads(tmp_path, DATASET).layout == "YOLO"


@pytest.mark.parametrize("folder", ["{}/labelTxt-v1.5", "{}/labelTxt-v1.5/DOTA-v1.5"])
def test_two_versions_of_dotas_labels_are_reported(tmp_path, folder):
    x.text_labels(x.dota(tmp_path, DATASET), DATASET, "{}/images", folder, x.DOTA_ROW)
    assert len(x.records(x.opened(tmp_path), "several_annotations")) == 10


def test_model_makers_unassigned_rows_are_trained_on(tmp_path):
    x.model_maker(tmp_path, {"train": DATASET["train"][:4], "val": DATASET["val"], "": DATASET["train"][4:]})
    assert x.records(x.assert_reads(tmp_path, DATASET), "unknown_split")


def test_model_makers_sets_may_be_in_files_of_any_name(tmp_path):
    for split, name in (("train", "first.csv"), ("val", "second.csv")):
        (x.model_maker(tmp_path, {split: DATASET[split]}) / "boxes.csv").rename(tmp_path / name)
    x.assert_reads(tmp_path, DATASET)


def test_model_makers_rows_in_pixels_are_refused(tmp_path):
    with pytest.raises(InputError, match="look like pixels"):
        read(tmp_path, "boxes.csv", "VALIDATION,a.png,cat,10,20,,,30,40,,")


VIDEOS = [
    ("Train", 0, 1, DATASET["train"][:3]),
    ("Train", 20, 10, DATASET["train"][3:]),
    ("Validation", 2, 1, DATASET["val"]),
]


def test_a_project_numbers_the_frames_of_its_videos_through(tmp_path):
    frames = x.cvat_video_project(tmp_path, VIDEOS)
    assert frames[3].name == "frame_000023.PNG"
    assert not x.warnings_of(x.assert_reads(tmp_path, {"train": frames[:7], "val": frames[7:]}))


def test_a_video_without_tracks_still_counts_in_the_numbering(tmp_path):
    unlabeled = [x.LabeledImage("", (20, 20), [])] * 2
    frames = x.cvat_video_project(tmp_path, [("Train", 0, 1, unlabeled), *VIDEOS[1:]])
    index = x.assert_reads(tmp_path, {"train": frames[2:6], "val": frames[6:]})
    assert x.records(index, "unlabelled_image") == ["images/Train/frame_000000.PNG", "images/Train/frame_000001.PNG"]


def test_frames_that_were_extracted_into_a_folder_for_each_video(tmp_path):
    x.cvat_video_project(tmp_path / "a", VIDEOS[:2], "clip {task}", numbered_through=False)
    index = x.opened(tmp_path / "a")
    found = x.contents(index, "train") | x.contents(index, "val")
    assert [found[name] for name in sorted(found)] == list(x.expected(DATASET["train"]).values())
    x.cvat_video_project(tmp_path / "b", [VIDEOS[0]] * 2, "folder {task}", numbered_through=False)
    with pytest.raises(InputError, match=r"a frame could be folder 0/frame_000000.PNG or folder 1/"):
        x.opened(tmp_path / "b")
