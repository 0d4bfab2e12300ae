"""Folders that only look like splits, exports side by side, and files that lie deeper than expected."""

import shutil
from dataclasses import replace

import pytest

from efficientdet.data.formats import open_path
from efficientdet.data.formats.split_folders import find_split_folders
from efficientdet.data.index.file_listing import FileListing
from efficientdet.errors import InputError
from tests.data import exports as x
from tests.data.test_voc_and_yolo import lines_as

DATASET = x.random_dataset(5, (6, 3))
VEHICLES = ("ferry", "train", "truck")
BY_CLASS = {
    name: [x.LabeledImage(f"{name} {n}.png", (40, 30), [(name, n, 2, 20, 21)], n) for n in range(3)]
    for name in VEHICLES
}


def all_contents(index):
    return x.contents(index, "train") | x.contents(index, "val")


def yolo_by_class(root, dataset):
    for name, examples in dataset.items():
        x.save_all(examples, root / name)
        for example in examples:
            x.write(root / name / f"{example.stem}.txt", x.yolo_text(example, VEHICLES))
    x.write(root / "classes.txt", "\n".join(VEHICLES))


@pytest.mark.parametrize(
    "export",
    [
        lambda r, d: x.voc(r, d, "{}", "{}", None),
        lambda r, d: x.write_coco(r, d, "{}/_annotations.coco.json", "{}", classes=VEHICLES),
        lambda r, d: x.text_labels(r, d, "{}/images", "{}/labels", x.KITTI_ROW),
        x.labelme,
        x.csv_table,
        x.createml,
        yolo_by_class,
    ],
)
def test_a_folder_for_each_class_is_one_set_even_if_a_class_is_train(tmp_path, export):
    export(tmp_path, BY_CLASS)
    index = x.opened(tmp_path)
    assert all_contents(index) == x.expected([each for examples in BY_CLASS.values() for each in examples])


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        ("", {"Farm-train": "train", "Farm-test-dev": "test", "dev": "val"}),
        ("", {"train_cars_train": "train", "train_cars_val": "val"}),
        ("", {"train_station": None, "test_track": None, "airport": None, "harbor": None}),
        ("", {"test_export/a": None, "test_export/b": None}),
        ("", {"test_export/train": "train", "test_export/val": "val"}),
        ("", {"train": "train", "holdout": None, "raw": None}),
        ("", {"site1": None, "site2": None, "val_site3": "val"}),
        ("", {"training/train": "train", "training/val": "val", "testing": "test"}),
        ("", {"train/day": "train", "val/day": "val", "val/train_station": "val"}),
        ("", {"train_station": None, "airport": None}),
        ("", {"freight_train": None, "bus": None, "tram": None}),
        ("", {"farm_train": "train", "holdout": None}),
        ("", {"farm_train": "train", "farm_extra": None}),
        ("test-tube", {"test_tubes": None, "beakers": None}),
        ("", {"dev_board": None, "sensor": None}),
        ("", {"valid": None, "invalid": None}),
        ("bus train", {"bus": None, "train": None}),
        ("bus train", {"train": "train", "val": "val", "extra": None}),
        ("bus train", {"train/bus": "train", "train/train": "train", "val/bus": "val", "val/train": "val"}),
        ("bus train", {"bus/train": "train", "bus/val": "val", "train/train": "train", "train/val": "val"}),
        ("cat dog", {"cat": None, "dog": None, "val": "val"}),
        ("beaker test-tube", {"train/beaker": "train", "train/Test tube": "train", "val/beaker": "val"}),
    ],
)
def test_a_folders_split_depends_on_its_neighbors(tmp_path, classes, expected):
    assert find_split_folders(FileListing(tmp_path), expected, classes.split) == expected


@pytest.mark.parametrize(
    "export", [lambda r, d: x.yolo_bare(r, d, "{}/images", "{}/labels"), x.yaed], ids=["folders", "files"]
)
def test_the_dev_part_of_a_test_set_is_not_validated_on(tmp_path, export):
    export(tmp_path, x.renamed(DATASET, "Farm-train", "Farm-test-dev"))
    index = x.opened(tmp_path, "train", "val", "test")
    assert x.contents(index, "test") == x.expected(DATASET["val"])
    assert all_contents(index) == x.expected(DATASET["train"])
    assert {each.split for each in open_path(tmp_path, legacy_splits=True)[1]} == {"train", "val"}


@pytest.mark.parametrize("export", ["coco", "cvat xml", "csv"])
def test_exports_side_by_side_are_one_set_and_keep_their_own_images(tmp_path, export):
    tasks = x.as_frames(x.renamed(DATASET, "north", "south"))
    if export == "coco":  # Each numbers its classes in its own way.
        for task, classes in zip(tasks, (x.CLASSES, x.CLASSES[::-1]), strict=True):
            own = {task: tasks[task]}
            x.write_coco(tmp_path, own, "{}/annotations/instances_default.json", "{}/images", classes=classes)
    else:
        (x.cvat_images if export == "cvat xml" else x.csv_table)(tmp_path, tasks)
    next((tmp_path / "south").rglob("frame_000001.PNG")).unlink()
    index = x.opened(tmp_path)
    found = []
    for split in index.splits.values():
        for image in range(len(split)):
            labels = sorted(index.classes[label] for label in split.ground_truth(image)[1])
            found.append((split.file_name(image).split("/")[0], split.path(image).name, labels))
    wanted = [(task, each.name, sorted(box[0] for box in each.objects)) for task in tasks for each in tasks[task]]
    assert sorted(found) == [each for each in wanted if each[:2] != ("south", "frame_000001.PNG")]
    assert len({split.image_id(image) for split in index.splits.values() for image in range(len(split))}) == 8
    south = next(each.file for each in open_path(tmp_path)[1] if each.file.startswith("south"))
    chosen = x.assert_reads(tmp_path, {"train": tasks["north"], "val": tasks["south"][::2]}, val_set=south)
    assert x.records(chosen, "missing_image") == ["frame_000001.PNG"]


@pytest.mark.parametrize("export", [x.roboflow, x.voc])
def test_exports_that_have_splits_are_joined_split_by_split(tmp_path, export):
    second = {split: [replace(each, name=f"b {each.name}") for each in DATASET[split]] for split in DATASET}
    export(tmp_path / "a", DATASET), export(tmp_path / "b", second)
    x.assert_reads(tmp_path, {split: DATASET[split] + second[split] for split in DATASET})


def test_a_split_that_only_one_word_suggests_is_reported(tmp_path):
    listing = FileListing(tmp_path)
    assert find_split_folders(listing, ["day", "test_night"], list) == {"day": None, "test_night": "test"}
    assert [each.records for each in listing.problems] == [("test_night is test",)]


def test_yolo_exports_side_by_side_keep_their_own_class_numbers(tmp_path):
    second = {split: [replace(each, name=f"b {each.name}") for each in DATASET[split]] for split in DATASET}
    last = len(x.CLASSES) - 1
    backward = lines_as(lambda c, *box: " ".join(map(str, [last - int(c), *box])))
    x.yolo(tmp_path / "a", DATASET)
    x.yolo(tmp_path / "b", second, spell=backward, names=list(x.CLASSES[::-1]))
    x.write(tmp_path / "a/classes.txt", "\n".join(x.CLASSES))
    x.assert_reads(tmp_path, {split: DATASET[split] + second[split] for split in DATASET})
    x.write(tmp_path / "b/classes.txt", "\n".join(x.CLASSES))
    with pytest.raises(InputError, match=r"b/data\.yaml and b/classes\.txt list different classes"):
        x.opened(tmp_path)


def test_darknet_exports_side_by_side_are_one_set(tmp_path):
    for task, examples in x.renamed(DATASET, "north", "south").items():
        x.darknet(tmp_path / task, {"train": examples, "val": []})
        x.write(tmp_path / task / "obj.data", "train = data/train.txt\nnames = data/obj.names")
    assert all_contents(x.opened(tmp_path)) == x.expected(x.merged(DATASET)["default"])


def test_two_versions_of_the_labels_of_the_same_images_are_not_joined(tmp_path):
    x.write_coco(tmp_path, {"v1": DATASET["train"], "v2": DATASET["train"]}, "{}/result.json", "images")
    with pytest.raises(InputError, match=r"could be 'v1'.* or 'v2'"):
        x.opened(tmp_path)


@pytest.mark.parametrize("has_preview", [False, True])
@pytest.mark.parametrize("file", ["gt/tables/all.csv", "gt/2024/coco/all.json"])
def test_a_named_file_finds_the_images_several_levels_up(tmp_path, file, has_preview):
    root = tmp_path / "set"
    if file.endswith(".csv"):
        x.per_split(root, x.merged(DATASET), file, "photos", lambda each: x.csv_text(each, x.TENSORFLOW_COLUMNS))
    else:
        x.write_coco(root, x.merged(DATASET), file, "photos")
    if has_preview:
        x.noise((9, 9)).save((root / file).with_name("preview.png"))
    assert all_contents(x.opened(root / file)) == x.expected(x.merged(DATASET)["default"])
    shutil.move(root / "photos", x.write(tmp_path / "another dataset/notes.txt", "").parent)
    with pytest.raises(InputError, match="cannot be used"):
        x.opened(root / file)


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        ("images/{}", "labels/{}/export"),
        ("images/{}/camera", "labels/{}"),
        ("images/images/{}", "labels/labels/{}"),
        ("images/{}", "yolo/{}"),
    ],
)
def test_yolo_labels_may_be_nested_differently_than_their_images(tmp_path, images, labels):
    frames = x.as_frames(DATASET)
    folder = images.removesuffix("/camera")
    x.yolo(tmp_path, frames, images, labels, train=folder.format("train"), val=folder.format("val"))
    assert not x.warnings_of(x.assert_reads(tmp_path, frames))


def test_a_label_file_is_not_given_to_a_namesake_in_a_sibling_folder(tmp_path):
    first, *others = DATASET["train"]
    x.yolo_bare(tmp_path, {"train/b": others, "train/a": [first], "val": DATASET["val"]})
    (tmp_path / "images/train/a" / first.name).rename(tmp_path / "images/train/b" / first.name)
    x.LabeledImage("z.png", (9, 9), []).save(tmp_path / "images/train/a")
    index = x.opened(tmp_path)
    assert x.contents(index, "train")[first.name][1] == []


def test_one_table_is_split_by_the_folders_in_its_paths(tmp_path):
    nested = [replace(each, name=f"{split}/images/{each.name}") for split in DATASET for each in DATASET[split]]
    x.per_split(tmp_path, {"": nested}, "all.csv", "", lambda each: x.csv_text(each, x.TENSORFLOW_COLUMNS))
    x.assert_reads(tmp_path, DATASET)


def test_folders_past_the_depth_limit_are_named(tmp_path):
    x.labelme(tmp_path, DATASET | {"train" + "/a" * 12: DATASET["val"]})
    (record,) = x.records(x.assert_reads(tmp_path, DATASET), "skipped_folder")
    assert record.endswith("/a is deeper than the limit of 12 levels")
