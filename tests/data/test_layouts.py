import json
import shutil

import pytest

from efficientdet.config.settings import Settings
from efficientdet.data.index.build import load_coco_annotations, load_dataset
from efficientdet.errors import InputError
from tests.data import exports as x

DATASET = x.random_dataset()


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("layout", x.SPLIT_LAYOUTS)
def test_every_layout_gives_the_same_boxes(tmp_path, layout, seed):
    dataset = x.random_dataset(seed)
    x.SPLIT_LAYOUTS[layout](tmp_path, dataset)
    index = x.assert_reads(tmp_path, dataset)
    assert sorted(index.classes) == sorted(x.CLASSES)
    assert not x.warnings_of(index)
    assert x.contents(x.opened(tmp_path, "val"), "val") == x.expected(dataset["val"])


def test_video_tracks_give_the_same_boxes(tmp_path):
    assert not x.warnings_of(x.assert_reads(x.cvat_video(tmp_path, DATASET), x.as_frames(DATASET)))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_every_unsplit_layout_holds_out_the_same_fifth(tmp_path, seed):
    dataset = x.random_dataset(seed, (11, 4))
    held_out = []
    for number, export in enumerate(x.UNSPLIT_LAYOUTS.values()):
        export(root := tmp_path / str(number), dataset)
        index = x.opened(root, seed=number)
        train, val = x.contents(index, "train"), x.contents(index, "val")
        assert train | val == x.expected(dataset["train"] + dataset["val"])
        assert (len(train), len(val)) == (12, 3)
        assert len(x.records(index, "held_out")) == 3
        scored = load_dataset(Settings(data=root), ["val"], with_images=False)
        assert scored.splits["val"].ids.tolist() == index.splits["val"].ids.tolist()
        held_out.append(val)
    assert all(val == held_out[0] for val in held_out)


@pytest.mark.parametrize("val_set", [None, "val"])
def test_an_empty_validation_set_is_named_and_ignored(tmp_path, val_set):
    x.yaed(tmp_path, DATASET | {"val": []})
    index = x.opened(tmp_path, val_set=val_set)
    assert x.records(index, "empty_split") == ["annotations/instances_val.json"]
    assert x.contents(index, "train") | x.contents(index, "val") == x.expected(DATASET["train"])
    assert x.contents(x.opened(tmp_path, "train", val_set=val_set), "train") == x.contents(index, "train")


def test_a_validation_set_that_has_lost_its_images_is_not_ignored(tmp_path):
    x.edit_json(x.yaed(tmp_path / "coco", DATASET) / "annotations/instances_val.json", lambda d: d["images"].clear())
    with pytest.raises(InputError, match="lists no `images`"):
        x.opened(tmp_path / "coco")
    for image in (x.yolo(tmp_path / "yolo", DATASET) / "images/val").iterdir():
        image.unlink()
    with pytest.raises(InputError, match="4 of its 4 images cannot be used"):
        x.opened(tmp_path / "yolo")


def test_a_lost_image_moves_no_other_between_the_splits(tmp_path):
    x.UNSPLIT_LAYOUTS["fiftyone"](tmp_path, x.random_dataset(0, (20, 10)))
    before = x.opened(tmp_path)
    before.splits["val"].path(0).unlink()
    assert x.contents(x.opened(tmp_path), "train") == x.contents(before, "train")


def test_augmented_copies_of_an_image_are_held_out_together(tmp_path):
    copies = [
        x.LabeledImage(f"p{n}_jpg.rf.{c}a.jpg", (40, 40), [("cat", 1, 1, 9, 9)]) for n in range(10) for c in range(3)
    ]
    index = x.opened(x.yaed(tmp_path, {"train": copies}))
    train, val = ({name.split(".")[0] for name in x.contents(index, split)} for split in ("train", "val"))
    assert (len(train), len(val), train & val) == (8, 2, set())


def test_one_labeled_image_trains_with_a_warning(tmp_path):
    index = x.opened(x.yaed(tmp_path, {"train": DATASET["train"][:1]}))
    assert [len(split) for split in index.splits.values()] == [1, 1]
    assert x.warnings_of(index) == {"no_validation"}


def test_the_test_split_is_never_validated_on(tmp_path):
    index = x.opened(x.yaed(tmp_path, x.renamed(DATASET, "train", "test")), "train", "val", "test")
    assert x.contents(index, "test") == x.expected(DATASET["val"])
    assert x.contents(index, "train") | x.contents(index, "val") == x.expected(DATASET["train"])


def test_a_test_folder_that_yolo_validates_on_is_not_the_test_split_too(tmp_path):
    x.yolo(tmp_path, x.renamed(DATASET, "train", "test"), val="images/test")
    index = load_dataset(Settings(data=tmp_path), optional=["test"])
    assert list(index.splits) == ["train", "val"]
    assert x.contents(index, "val") == x.expected(DATASET["val"])


def test_sets_are_chosen_by_name(tmp_path):
    x.yaed(tmp_path, x.renamed(DATASET, "monday", "tuesday"))
    with pytest.raises(InputError, match=r"could be 'monday'.* or 'tuesday'.*--train_set"):
        x.opened(tmp_path)
    x.assert_reads(tmp_path, DATASET, train_set="monday", val_set="Tuesday")
    x.assert_reads(tmp_path, DATASET, val_set="tuesday")
    assert len(x.opened(tmp_path, "tuesday").splits["tuesday"]) == 4
    with pytest.raises(InputError, match=r"no set named 'friday'. It has 'monday'"):
        x.opened(tmp_path, train_set="monday", val_set="friday")


def test_scoring_needs_only_the_validation_split(tmp_path):
    x.yaed(tmp_path, x.renamed(DATASET, "train2017", "val2017"))
    shutil.rmtree(tmp_path / "train2017")
    x.write(tmp_path / "annotations/captions_val2017.json", '{"images": [], "annotations": []}')
    assert len(x.opened(tmp_path, "val", train_set="train2017", val_set="val2017").splits["val"]) == 4
    (tmp_path / "annotations/instances_train2017.json").unlink()
    assert len(x.opened(tmp_path, "val").splits["val"]) == 4
    with pytest.raises(InputError, match=r"no train split. It has 'val2017'"):
        x.opened(tmp_path)


@pytest.mark.parametrize("layout", ["yaed", "roboflow", "fiftyone", "via", "coco, one image folder"])
def test_a_damaged_validation_file_is_not_ignored(tmp_path, layout):
    x.SPLIT_LAYOUTS[layout](tmp_path, DATASET)
    (file,) = (file for file in tmp_path.rglob("*.json") if "val" in str(file.relative_to(tmp_path)))
    file.write_bytes(b"")
    with pytest.raises(InputError, match="the file is empty"):
        x.opened(tmp_path)


def test_what_archives_and_other_programs_leave_behind_is_ignored(tmp_path):
    x.roboflow(tmp_path, DATASET)
    for junk in ("__MACOSX/train/_annotations.coco.json", "train/._annotations.coco.json", "README.roboflow.txt"):
        x.write(tmp_path / junk, "\0\5\26\7")
    x.write(tmp_path / "notes.json", '{"categories": [{"id": 0, "name": "cat"}], "info": {}}')
    x.write(tmp_path / "val_results.json", json.dumps(x.as_results(tmp_path / "valid/_annotations.coco.json")))
    (tmp_path / "train/again").symlink_to(tmp_path, target_is_directory=True)
    (tmp_path / "gone.jpg").symlink_to(tmp_path / "nothing")
    assert not x.warnings_of(x.assert_reads(tmp_path, DATASET))


@pytest.mark.parametrize("layout", ["yaed", "roboflow", "fiftyone", "cvat"])
def test_one_annotation_file_finds_the_images_near_it(tmp_path, layout):
    x.SPLIT_LAYOUTS[layout](tmp_path, DATASET)
    (file,) = (file for file in tmp_path.rglob("*.json") if "val" in str(file.relative_to(tmp_path)).lower())
    index = load_coco_annotations(file, with_images=True)
    assert x.contents(index, "val") == x.expected(DATASET["val"])
    assert index.splits["val"].path(0).is_file()


def test_another_format_is_not_called_invalid_coco(tmp_path):
    with pytest.raises(InputError, match=r"only COCO JSON. Give this file to --data"):
        load_coco_annotations(x.csv_table(tmp_path, DATASET) / "val/_annotations.csv")


def test_folders_that_hold_no_dataset_are_explained(tmp_path):
    with pytest.raises(InputError, match="nothing: there is no such folder"):
        x.opened(tmp_path / "nothing")
    with pytest.raises(InputError, match="export it again with its images"):
        x.opened(x.write(tmp_path / "obj_train_data/a.txt", "0 0.5 0.5 0.1 0.1").parent)
    x.save_all(DATASET["val"], tmp_path)
    with pytest.raises(InputError, match="no annotations were found beside its 4 images"):
        x.opened(tmp_path)
    with pytest.raises(InputError, match="not a zip file"):
        x.opened(x.write(tmp_path / "export.zip", "PK"))


@pytest.mark.parametrize("name", ["valid", "test"])
@pytest.mark.parametrize("export", [x.csv_table, x.createml, x.hugging_face])
def test_the_named_file_of_a_split_is_scored_whole_and_not_trained_on(tmp_path, export, name):
    export(tmp_path, x.renamed(DATASET, "train", name))
    (file,) = (file for file in (tmp_path / name).iterdir() if file.suffix in (".csv", ".json", ".jsonl"))
    assert len(x.opened(file, "val").splits["val"]) == 4
    with pytest.raises(InputError, match="there is no train split"):
        x.opened(file)
    both = x.opened((tmp_path / "train" / file.name, file))
    assert set(both.splits["train"].source_indices.tolist()) == {0}


def test_scoring_an_unsplit_file_says_how_to_score_all_of_it(tmp_path):
    x.csv_table(tmp_path, {"test": DATASET["train"]})  # With no other split beside it, the name means nothing.
    index = x.opened(file := tmp_path / "test/_annotations.csv", "val")
    assert x.contents(index, "val") == x.contents(x.opened(file), "val")
    assert any("--split '_annotations.csv'" in problem.fix for problem in index.problems)
    assert len(x.opened(file, file.name).splits[file.name]) == 8


def test_training_on_the_folder_of_a_validation_split_is_reported(tmp_path):
    x.csv_table(tmp_path, DATASET)
    assert x.records(x.opened((tmp_path / "train", tmp_path / "val")), "trains_on_split") == [str(tmp_path / "val")]
