"""Names that a tool has changed. Every format finds the same files, and none guesses between two."""

import base64
import json
from dataclasses import replace
from urllib.parse import quote

import pytest

from efficientdet.data.index.name_matching import match_stems
from tests.data import exports as x

IMAGES = [x.LabeledImage(f"Café gate ({n}).png", (40, 30), [("cat", n, 2, 20, 21)], n) for n in range(3)]
CHANGES = {
    "encoded": quote,
    "uploaded": lambda name: "9f3c01ab-" + name.replace(" ", "_").replace("(", "").replace(")", ""),
    "exported": lambda name: "9f3c01ab__" + quote(name),
    "in ASCII": lambda name: name.replace("é", "e").replace(" ", "-"),
}
EXPORTS = {
    "coco": x.yaed,
    "voc": x.voc,
    "yolo": x.yolo_bare,
    "yolo, lists": lambda root, dataset: x.yolo_lists(root, dataset | {"train": x.random_dataset()["val"][:1]}),
    "labelme": x.labelme,
    "cvat": x.cvat_images,
    "label studio": x.label_studio,
    "createml": x.createml,
    "hugging face": x.hugging_face,
    "csv": x.csv_table,
    "kitti": lambda root, dataset: x.text_labels(root, dataset, "{}/image_2", "{}/label_2", x.KITTI_ROW),
    "dota": x.dota,
}


def export_then_rename(export, root, listed, stored):
    export(root, {"val": listed})
    for before, after in zip(listed, stored, strict=True):
        (file,) = (each for each in root.rglob("*.png") if each.name == before.name)
        file.rename(file.with_name(after.name))


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("export", EXPORTS)
def test_every_format_finds_the_original_files(tmp_path, export, change):
    if export == "label studio" and change in ("uploaded", "exported"):
        change = "in ASCII" if change == "uploaded" else "encoded"  # Its writer adds the prefix.
    changed = [replace(each, name=CHANGES[change](each.name)) for each in IMAGES]
    export_then_rename(EXPORTS[export], tmp_path, changed, IMAGES)
    index = x.opened(tmp_path, "val")
    assert (x.contents(index, "val"), x.warnings_of(index)) == (x.expected(IMAGES), set())


@pytest.mark.parametrize("export", ["coco", "voc", "yolo", "labelme", "dota"])
def test_the_files_may_be_the_ones_that_were_changed(tmp_path, export):
    changed = [replace(each, name=CHANGES["uploaded"](each.name)) for each in IMAGES]
    export_then_rename(EXPORTS[export], tmp_path, IMAGES, changed)
    assert x.contents(x.opened(tmp_path, "val"), "val") == x.expected(changed)


@pytest.mark.parametrize("export", ["coco", "voc", "yolo", "label studio", "csv", "kitti"])
def test_a_name_that_fits_two_files_gives_its_boxes_to_neither(tmp_path, export):
    listed = [replace(IMAGES[0], name="gate_0.png"), *IMAGES[1:]]
    export_then_rename(EXPORTS[export], tmp_path, listed, [replace(IMAGES[0], name="gate (0).png"), *IMAGES[1:]])
    (file,) = tmp_path.rglob("gate (0).png")
    x.noise((40, 30)).save(file.with_name("gate 0.png"))
    index = x.opened(tmp_path, "val")
    assert {name for name, (_, boxes) in x.contents(index, "val").items() if boxes} == {
        each.name for each in IMAGES[1:]
    }
    assert ("missing_image" if export == "yolo" else "ambiguous_image") in x.warnings_of(index)


def test_two_uploads_of_one_name_do_not_share_a_file(tmp_path):
    tasks = x.label_studio_tasks([IMAGES[0], replace(IMAGES[1], name=IMAGES[0].name), IMAGES[2]])
    tasks[1]["data"]["image"] = tasks[1]["data"]["image"].replace("0a1b", "ffff")
    x.per_split(tmp_path, {"val": IMAGES[::2]}, "val.json", "images", lambda _: json.dumps(tasks))
    index = x.opened(tmp_path, "val")
    assert (x.contents(index, "val"), len(x.records(index, "missing_image"))) == (x.expected(IMAGES[2:]), 2)


@pytest.mark.parametrize(
    ("name", "file", "is_match"),
    [
        ("a.jpg.txt", "a.jpg", True),
        ("a%2520b.txt", "a b.jpg", True),
        ("0f8fad5b-d9cb-469f-a165-70867728950e_a.txt", "a.jpg", True),
        ("shot71.txt", "shot7(1).jpg", True),
        ("%E7%8C%AB.txt", "猫.jpg", True),
        ("scans%5Cjune%5Ca.txt", "a.jpg", True),
        ("12-9f3c01ab-a.txt", "a.jpg", True),
        ("77aa01bc-9f3c01ab-a.txt", "a.jpg", True),
        ("a-1-_png.rf.9f3c01ab.txt", "a (1).png", True),
        ("9f3c01ab-a_jpg.rf.77aa.txt", "a.jpg", True),
        ("a_jpg.rf.9f3c01ab.txt", "a_jpg.rf.77aa01bc.jpg", False),
        ("20240101-gate.txt", "20240102-gate.jpg", False),
        ("tile_1_23.txt", "tile_12_3.jpg", False),
        ("猫.txt", "犬.jpg", False),
        ("().txt", "--.jpg", False),
    ],
)
def test_which_changes_keep_a_name_the_same(name, file, is_match):
    assert bool(match_stems([name], [file])) == is_match


def test_a_file_that_has_its_own_name_is_not_given_to_a_similar_one():
    assert match_stems(["a-1.txt", "a_1.txt"], ["a_1.jpg"]) == {"a_1": "a_1"}


def test_no_more_is_removed_from_a_name_than_it_takes_to_find_a_file():
    found = match_stems(["9f3c01ab-ffff0101-a.txt"], ["a.jpg", "ffff0101-a.jpg"])
    assert found == {"9f3c01ab-ffff0101-a": "ffff0101-a"}


def test_augmented_copies_do_not_give_their_boxes_to_the_original():
    assert match_stems(["a_jpg.rf.11.txt", "a_jpg.rf.22.txt"], ["a.jpg"]) == {}


@pytest.mark.parametrize(
    "url",
    [
        lambda name: f"https://files.example/bucket/{quote(name)}?Signature=ab/c.d&Expires=1",
        lambda name: f"https://files.example/o/scans%2F{quote(name)}?alt=media",
        lambda name: f"/data/local-files/?d=scans%5C{quote(name)}",
        lambda name: "/tasks/1/presign/?fileuri=" + base64.urlsafe_b64encode(f"s3://bucket/{name}".encode()).decode(),
    ],
    ids=["signed", "encoded folder", "local storage", "cloud storage"],
)
def test_an_image_may_be_named_by_its_url(tmp_path, url):
    (file,) = x.yaed(tmp_path, {"val": IMAGES}).rglob("*.json")
    document = json.loads(file.read_text(encoding="utf-8"))
    for image in document["images"]:
        image["file_name"] = url(image["file_name"])
    file.write_text(json.dumps(document))
    assert x.contents(x.opened(tmp_path, "val"), "val") == x.expected(IMAGES)
