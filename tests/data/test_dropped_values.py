"""No reader drops or guesses a value without a word: it reads the value, or says what it left out."""

import json

import numpy as np
import pycocotools.mask
import pytest

from efficientdet.data.formats import open_path
from efficientdet.data.index.problems import ProblemList
from efficientdet.errors import InputError
from tests.data import exports as x
from tests.data.test_record_formats import BLANK, read
from tests.data.test_voc_and_yolo import lines_as

DATASET = x.random_dataset(6, (8, 6))
REGION = {"x": 5, "y": 20, "width": 10, "height": 30, "original_width": 200, "original_height": 100}
BOX = (10, 20, 30, 50)  # of REGION, in BLANK


def with_polygon(scale):
    def row(c, u, v, w, h):
        angles = np.linspace(0, 2 * np.pi, 4 * (1 + int(u * 1e6) % 3), endpoint=False)
        points = np.column_stack([u + scale * w / 2 * np.cos(angles), v + scale * h / 2 * np.sin(angles)])
        return " ".join(map(str, [int(c), u, v, w, h, *points.ravel()]))

    return lines_as(row)


@pytest.mark.parametrize(
    "spell",
    [
        with_polygon(1),
        with_polygon(0.7),
        lambda text: text.replace("\n", " 0.91\n"),
        lambda text: text.replace("\n", " 0.91 17\n"),
        lambda text: text.replace("\n", " 0.3 0.6\n"),
        lambda text: text.replace("\n", " parked left\n"),
        lines_as(lambda c, *box: " ".join(map(str, [int(c), 12, *box]))),
        lines_as(lambda c, *box: " ".join(map(str, [int(c), 0.97, *box]))),
        lines_as(lambda c, u, v, w, h: f"{c} {u - w / 2} {v} {u} {v - h / 2} {u + w / 2} {v + h / 2} 0.8"),
    ],
    ids=["polygon", "smaller polygon", "score", "score and id", "two", "words", "id first", "score first", "segment"],
)
def test_further_values_in_a_yolo_row_leave_the_box_right_and_are_reported(tmp_path, spell):
    index = x.assert_reads(x.yolo(tmp_path, DATASET, spell=spell), DATASET)
    assert len(x.records(index, "extra_values")) == sum(len(each.objects) for each in x.merged(DATASET)["default"])
    assert not x.warnings_of(index)


def test_an_angle_in_a_yolo_row_is_a_warning(tmp_path):
    index = x.opened(x.yolo(tmp_path, DATASET, spell=lambda text: text.replace("\n", " 1.31\n")))
    assert x.warnings_of(index) == {"extra_values"}


@pytest.mark.parametrize("other", ["classes.txt", "labels/train/classes.txt", "obj.names"])
def test_a_class_list_that_contradicts_the_yaml_is_refused_until_one_is_chosen(tmp_path, other):
    x.write(x.yolo(tmp_path, DATASET) / other, "\n".join(x.CLASSES[::-1]))
    with pytest.raises(InputError, match=f"data.yaml and {other} list different classes"):
        x.opened(tmp_path)
    x.assert_reads(tmp_path / "data.yaml", DATASET)
    assert x.opened(tmp_path / other).classes == x.CLASSES[::-1]


def test_other_disagreements_about_yolos_classes(tmp_path):
    x.write(x.yolo(tmp_path / "a", DATASET, nc=5) / "classes.txt", "Katze\nnein")
    assert x.warnings_of(x.assert_reads(tmp_path / "a", DATASET)) == {"other_class_list", "class_count"}
    x.write(x.darknet(tmp_path / "b", DATASET) / "obj/classes.txt", "\n".join(x.CLASSES[::-1]))
    with pytest.raises(InputError, match=r"obj.names and obj/classes.txt list different classes"):
        x.opened(tmp_path / "b")


@pytest.mark.parametrize("file", ["", "obj.data", "obj.names", "train.txt"])
def test_darknets_data_file_chooses_the_class_list(tmp_path, file):
    x.write(x.darknet(tmp_path, x.random_dataset(6)) / "pets.names", "dog\nfox")
    lists = "train = data/train.txt\rvalid = data/valid.txt\r"
    x.write(tmp_path / "obj.data", f"classes = 4\n{lists}names = data/obj.names")
    index = x.opened(tmp_path / file, "train")
    assert (index.classes, index.category_ids) == (x.CLASSES, (0, 1, 2, 3))


@pytest.mark.parametrize(("valid", "missing"), [("train.txt", []), ("gone.txt", ["valid = gone.txt"])])
def test_darknet_without_a_validation_list_of_its_own_holds_images_out(tmp_path, valid, missing):
    x.write(x.darknet(tmp_path, DATASET) / "obj.data", f"train = train.txt\nvalid = {valid}\nnames = obj.names")
    index = x.opened(tmp_path)
    assert x.contents(index, "train") | x.contents(index, "val") == x.expected(DATASET["train"])
    assert x.records(index, "missing_list") == missing


@pytest.mark.parametrize(("common", "rare"), [("no", "cat"), ("cat", "no"), ("cat", "cat")])
def test_splits_that_seem_to_number_their_classes_differently_are_reported(tmp_path, common, rare):
    def images(count, common, rare):
        return [
            x.LabeledImage(f"{n}.png", (16, 16), [(common if n % 8 else rare, 1, 1, 9, 9)], n) for n in range(count)
        ]

    val = images(20, common, rare)
    index = x.opened(x.yolo(tmp_path, {"train": images(48, "cat", "no"), "val": val}))
    assert [record.split()[0] for record in x.records(index, "class_shares")] == (
        ["cat", "no"] if common == "no" else []
    )


@pytest.mark.parametrize(("attributes", "num_objects"), [({"occluded": False}, 3), (None, 2)])
def test_cvats_masks_are_objects_but_cocos_crowds_are_not(tmp_path, attributes, num_objects):
    mask = np.zeros((100, 200), np.uint8, order="F")
    mask[20:50, 10:30] = 1
    rle = pycocotools.mask.encode(mask)
    image = x.LabeledImage("a.png", (200, 100), [("cat", *BOX), ("cat", 1, 1, 5, 5), ("cat", 6, 6, 9, 9)])
    document = x.coco_document([image])
    segmentation = rle | {"counts": rle["counts"].decode()}
    document["annotations"][0] |= {"iscrowd": 1, "segmentation": segmentation, "attributes": attributes}
    index, (objects,) = read(tmp_path, "instances_val.json", document)
    assert len(objects) == num_objects
    assert x.records(index, "mask_as_crowd" if attributes else "crowd_region") == ["annotation 1 (a.png)"]
    (as_before,) = open_path(tmp_path, legacy_splits=True)[1]
    assert as_before.read(ProblemList("")).crowd.tolist() == [True, False, False]


def test_keys_that_change_what_a_coco_box_means(tmp_path):
    document = x.coco_document([x.LabeledImage("a.png", (200, 100), [("cat", *BOX)])])
    document["annotations"][0] |= {"bbox": list(BOX), "bbox_mode": 0, "ignore": 1, "angle": 0}
    index, objects = read(tmp_path, "instances_val.json", document)
    assert objects == [[("cat", *BOX)]]
    assert [each.message.split("`")[1] for each in index.problems if each.kind == "unused_value"] == ["ignore"]


def test_voc_objects_of_other_tools(tmp_path):
    box = "<bndbox><xmin>{}</xmin><ymin>20</ymin><xmax>30</xmax><ymax>50</ymax></bndbox>"
    rotated = "<robndbox><cx>50</cx><cy>50</cy><w>40</w><h>20</h><angle>1.570796</angle></robndbox>"
    objects = (
        f"<object><name>two</name>{box.format(1)}{box.format(2)}</object>"
        f"<object><name>turned</name>{rotated}</object>"
        f"<object><name>gone</name><deleted>1</deleted>{box.format(3)}</object>"
    )
    _, found = read(tmp_path, "a.xml", f"<annotation>{objects}</annotation>")
    assert found == [[("turned", 40, 30, 60, 70), ("two", 1, 20, 30, 50), ("two", 2, 20, 30, 50)]]


def test_voc_files_that_no_list_names_are_reported(tmp_path):
    x.voc(x.voc(tmp_path, DATASET), {"": [BLANK]}, lists=None)
    assert x.records(x.assert_reads(tmp_path, DATASET), "unlisted_file") == ["Annotations/a.xml"]


def minimal_task(**controls):
    return [{"image": "a.png", "annotation_id": 1, **controls}]


def full_task(*values, data=None):
    results = [{"id": "r", "from_name": "c", "value": REGION | value} for value in values]
    return [{"data": data or {"image": "a.png"}, "annotations": [{"result": results}]}]


@pytest.mark.parametrize(
    ("tasks", "name", "reported"),
    [
        (minimal_task(shape=[REGION], kind=[REGION | {"labels": ["seal"]}], text=["7"]), "seal", {}),
        (minimal_task(kind=[REGION | {"labels": ["seal"]}], shape=[REGION]), "seal", {}),
        (full_task({}, {"choices": ["seal"]}), "seal", {}),
        (full_task({}, {"taxonomy": [["animal", "seal"]]}), "seal", {}),
        (full_task({"choices": ["wet"]}, {"rectanglelabels": ["seal"]}), "seal", {"unused_value": ["wet on seal"]}),
        (full_task({"labels": ["seal"]}, {"labels": ["pup"]}), "seal", {"unused_value": ["pup on seal"]}),
        (
            minimal_task(shape=[REGION], kind="seal"),
            "object",
            {"no_categories": ["task 1, region 1 (the task has shape, kind)"]},
        ),
    ],
)
def test_a_label_studio_class_may_be_in_another_control(tmp_path, tasks, name, reported):
    index, objects = read(tmp_path, "export.json", tasks)
    assert objects == [[(name, *BOX)]]
    assert {each.kind: list(each.records) for each in index.problems} == reported


def test_label_studio_regions_stay_on_their_own_image(tmp_path):
    (task,) = full_task({"labels": ["seal"]}, data={"image": "a.png", "thermal": "b.png"})
    first = task["annotations"][0]["result"][0]
    first["to_name"] = "thermal"
    images = [BLANK, x.LabeledImage("b.png", (200, 100), [])]
    assert list(x.contents(read(tmp_path, "export.json", [task], images)[0], "val")) == ["b.png"]
    task["annotations"][0]["result"].append(first | {"id": "s", "to_name": "left"})
    with pytest.raises(InputError, match="its data names 2 images"):
        read(tmp_path, "export.json", [task], images)


CVAT_BOX = '<box label="a" xtl="1" ytl="2" xbr="9" ybr="9"><attribute name="species">seal</attribute></box>'


@pytest.mark.parametrize(
    ("file", "content", "kind", "records"),
    [
        ("a.csv", "file,class,x1,y1,x2,y2,Angle (deg)\na.png,a,1,2,9,9,30", "unused_angle", ["Angle (deg)"]),
        ("b.csv", "file,class,species,x1,y1,x2,y2,score\na.png,a,b,1,2,9,9,1", "unused_value", ["species", "score"]),
        ("b.csv", "file,class,x1,y1,x2,y2,split\na.png,a,1,2,9,9,fold 1", "unknown_split", ["fold 1"]),
        ("b.csv", "file,class,x1,y1,x2,y2\na.png,a,1,2,9,9\na.png,b", "no_box", ["line 3 (b)"]),
        ("b.csv", "a.png,a,0.1,0.1,,,0.2,0.2,,\nb.pgn,a,0.1,0.1,,,0.2,0.2,,", "skipped_row", ["line 2"]),
        ("b.csv", "file,class,x1,y1,x2,y2\na.png,Owl,1,2,9,9\na.png,owl.,2,2,9,9", "similar_class", ["Owl and owl."]),
        ("b.xml", x.cvat_text(f'<image name="a.png">{CVAT_BOX}</image>'), "unused_value", ["the attribute species"]),
        (
            "metadata.jsonl",
            json.dumps({"file_name": "a.png", "objects": {"bbox": [[1, 2, 3, 4]], "category": [1], "label": ["b"]}}),
            "unused_value",
            ["label"],
        ),
    ],
)
def test_what_is_left_out_is_named(tmp_path, file, content, kind, records):
    assert x.records(read(tmp_path, file, content)[0], kind) == records


def label_studio_notes(names):
    categories = [{"id": number, "name": name} for number, name in enumerate(names)]
    return json.dumps({"categories": categories, "info": {"contributor": "Label Studio"}})


@pytest.mark.parametrize("file", ["notes.json", "second.yaml"])
def test_label_studios_notes_and_other_yamls_are_class_lists_too(tmp_path, file):
    def write(names):
        x.write(tmp_path / file, label_studio_notes(names) if file == "notes.json" else json.dumps({"names": names}))

    x.yolo(tmp_path, DATASET)
    write(x.CLASSES)
    x.assert_reads(tmp_path, DATASET)
    write(x.CLASSES[::-1])
    with pytest.raises(InputError, match=f"data.yaml and {file} list different classes"):
        x.opened(tmp_path)
    x.assert_reads(tmp_path / "data.yaml", DATASET)
    assert open_path(tmp_path, legacy_splits=True)[1]


def test_the_yamls_of_other_datasets_and_programs_are_not_class_lists(tmp_path):
    x.write(x.yolo(tmp_path, DATASET) / "code/pets.yaml", json.dumps({"names": ["fox", *x.CLASSES]}))
    x.write(tmp_path / "code/team.yaml", "names: nobody")
    x.assert_reads(tmp_path, DATASET)


@pytest.mark.parametrize("given", ["", "notes.json"])
def test_label_studios_notes_name_the_classes(tmp_path, given):
    (x.yolo(tmp_path, DATASET) / "data.yaml").unlink()
    x.write(tmp_path / "notes.json", label_studio_notes(x.CLASSES))
    x.assert_reads(tmp_path / given, DATASET)


@pytest.mark.parametrize(("file", "suffix"), [("obj.data", ".list"), ("cfg/coco.data", ".txt")])
def test_darknets_data_file_as_people_edit_it(tmp_path, file, suffix):
    x.darknet(tmp_path, DATASET)
    for old, new in (("train", "first"), ("valid", "second")):
        (tmp_path / f"{old}.txt").rename(tmp_path / f"{new}{suffix}")
    x.write(tmp_path / "cfg/voc.data", "classes= 20\ntrain = /voc/train.txt\nnames = data/voc.names")
    x.write(tmp_path / "voc.names", "kite")
    x.write(tmp_path / file, f"classes= 4\ntrain = first{suffix}\nvalid = second{suffix}  # May\nnames = obj.names")
    x.assert_reads(tmp_path, DATASET)


def test_cvats_attributes_are_reported_in_coco_and_voc(tmp_path):
    (file,) = x.yaed(tmp_path / "coco", {"val": DATASET["val"]}).rglob("*.json")
    document = json.loads(file.read_text(encoding="utf-8"))
    document["annotations"][0]["attributes"] = {"occluded": False, "breed": "manx"}
    file.write_text(json.dumps(document))
    attributes = "".join(f"<attribute><name>{name}</name></attribute>" for name in ("track_id", "breed"))
    for file in x.voc(tmp_path / "voc", {"val": DATASET["val"]}).rglob("*.xml"):
        file.write_bytes(
            file.read_bytes().replace(b"</object>", f"<attributes>{attributes}</attributes></object>".encode())
        )
    for folder in ("coco", "voc"):
        assert "breed" in x.records(x.opened(tmp_path / folder, "val"), "unused_value")
