import json
import re
import shutil

import pytest

from efficientdet.errors import InputError
from tests.data import exports as x

DATASET = x.random_dataset(3)
FIRST = DATASET["train"][0]
PART = "<part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>3</xmax><ymax>3</ymax></bndbox></part>"

VOC_SPELLINGS = {
    "a BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: ('<?xml version="1.0" encoding="UTF-16"?>' + text).encode("utf-16"),
    "a declared code page": lambda text: ('<?xml version="1.0" encoding="GB18030"?>' + text).encode("gb18030"),
    "a blank first line": lambda text: '\n<?xml version="1.0"?>\n<!-- a note -->' + text,
    "padded values": lambda text: re.sub(r">([^<\s][^<]*)<", r">\n  \1\n<", text),
    "decimal commas": lambda text: re.sub(r"(\d)\.(\d+</[xy])", r"\1,\2", text),
    "a namespace": lambda text: text.replace("<annotation>", '<annotation xmlns="urn:voc" verified="yes">'),
    "capitals": lambda text: text.replace("annotation>", "Annotation>").replace("xmin>", "XMin>"),
    "no size": lambda text: re.sub("<size>.*</size>", "", text),
    "a size of 0": lambda text: re.sub(r"<(width|height)>\d+", r"<\1>0", text),
    "no filename": lambda text: re.sub("<filename>.*</filename>", "", text),
    "a stale filename": lambda text: re.sub("<filename>.*</filename>", "<filename>old.jpg</filename>", text),
    "a path for a filename": lambda text: text.replace("<filename>", "<filename>C:\\R&D\\"),
    "parts of objects": lambda text: text.replace("<object>", "<object>" + PART),
    "difficult objects": lambda text: text.replace("<difficult>0", "<difficult>1"),
    "CDATA": lambda text: text.replace("猫 &amp; &lt;b&gt;", "<![CDATA[猫 & <b>]]>"),
    "polygons": lambda text: text.replace("min>", "1>").replace("max>", "2>").replace("bndbox", "polygon"),
}  # fmt: skip


def lines_as(form):
    return lambda text: "".join(form(*map(float, line.split())) + "\n" for line in text.splitlines())


YOLO_SPELLINGS = {
    "a BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "tabs and blank lines": lambda text: "\n" + text.replace(" ", " \t").replace("\n", " \n\n"),
    "comments": lambda text: "# class x y w h\n" + text,
    "commas": lambda text: text.replace(" ", ","),
    "commas and spaces": lambda text: text.replace(" ", ", "),
    "decimal commas": lambda text: text.replace(".", ","),
    "semicolons and decimal commas": lambda text: text.replace(".", ",").replace(" ", ";"),
    "scores": lambda text: text.replace("\n", " 0.93\n"),
    "exponents": lines_as(lambda *numbers: " ".join(f"{each:.8e}" for each in numbers)),
    "polygons": lines_as(lambda c, u, v, w, h: f"{c:.0f} {u - w / 2} {v} {u} {v - h / 2} {u + w / 2} {v + h / 2}"),
}


@pytest.mark.parametrize("spelling", VOC_SPELLINGS)
def test_every_voc_spelling_gives_the_same_boxes(tmp_path, spelling):
    assert not x.warnings_of(x.assert_reads(x.voc(tmp_path, DATASET, spell=VOC_SPELLINGS[spelling]), DATASET))


@pytest.mark.parametrize("spelling", YOLO_SPELLINGS)
def test_every_yolo_spelling_gives_the_same_boxes(tmp_path, spelling):
    assert not x.warnings_of(x.assert_reads(x.yolo(tmp_path, DATASET, spell=YOLO_SPELLINGS[spelling]), DATASET))


def test_voc_numbers_its_classes_over_all_splits(tmp_path):
    x.voc(tmp_path, DATASET | {"val": [x.LabeledImage("v.jpg", (40, 40), [("no", 1, 2, 30, 31)])]})
    index = x.opened(tmp_path, "val")
    assert (index.classes, index.category_ids) == (("010", "cat", "no", x.CLASSES[3]), (1, 2, 3, 4))
    assert (index.splits["val"].image_id(0), index.splits["val"].labels.tolist()) == ("v", [2])


def test_vocs_other_lists_do_not_get_in_the_way(tmp_path):
    x.voc(tmp_path, DATASET | x.merged(DATASET, "trainval"))
    x.write(tmp_path / "ImageSets/Main/cat_train.txt", f"{FIRST.stem} -1\n")
    x.write(tmp_path / "ImageSets/Main/test.txt", "")
    x.write(tmp_path / "ImageSets/Segmentation/train.txt", FIRST.stem)
    assert not x.assert_reads(tmp_path, DATASET).problems


def test_voc_trains_on_the_rest_when_only_validation_is_listed(tmp_path):
    (x.voc(tmp_path, DATASET) / "ImageSets/Main/train.txt").unlink()
    x.assert_reads(tmp_path, DATASET)


def test_a_broken_xml_file_is_named_and_its_image_skipped(tmp_path):
    x.write(x.voc(tmp_path, DATASET) / f"Annotations/{FIRST.stem}.xml", x.voc_text(FIRST)[:-30])
    index = x.assert_reads(tmp_path, DATASET | {"train": DATASET["train"][1:]})
    assert f"{FIRST.stem}.xml: not valid XML" in x.records(index, "broken_annotation")[0]


def test_a_comma_that_could_be_a_thousands_separator_is_invalid(tmp_path):
    wide = x.LabeledImage("a.jpg", (1300, 40), [("cat", 1, 2, 30, 31), ("cat", 1100, 2, 1200, 31)])
    index = x.opened(x.voc(tmp_path, {"val": [wide]}, spell=lambda text: text.replace(">1100<", ">1,100<")), "val")
    assert index.splits["val"].boxes.tolist() == [[1, 2, 30, 31]]
    assert x.records(index, "invalid_box") == ["Annotations/a.xml, object 2"]


def test_images_without_xml_are_background_only_when_listed(tmp_path):
    background = DATASET["train"][-1]
    (x.voc(tmp_path, DATASET) / f"Annotations/{background.stem}.xml").unlink()
    x.LabeledImage("new.jpg", (40, 40), []).save(tmp_path / "JPEGImages")
    index = x.assert_reads(tmp_path, DATASET)
    assert x.records(index, "no_annotation") == [background.stem]
    assert x.records(index, "unlabelled_image") == ["JPEGImages/new.jpg"]


def test_cvats_rotated_voc_box_gives_its_bounds(tmp_path):
    rotation = "<attributes><attribute><name>rotation</name><value>270.0</value></attribute></attributes></object>"
    image = x.LabeledImage("a.jpg", (100, 80), [("cat", 30, 30, 70, 50)])
    x.voc(tmp_path, {"val": [image]}, spell=lambda text: text.replace("</object>", rotation))
    assert x.contents(x.opened(tmp_path, "val"), "val") == {"a.jpg": ((100, 80), [("cat", 40, 20, 60, 60)])}


def test_label_files_in_a_folder_of_any_name_are_not_guessed_between(tmp_path):
    x.UNSPLIT_LAYOUTS["makesense, yolo"](tmp_path, DATASET)
    x.write(tmp_path / f"an older export/{FIRST.stem}.txt", "0 0.5 0.5 0.1 0.1")
    with pytest.raises(InputError, match="no annotations were found"):
        x.opened(tmp_path)


def test_bad_yolo_lines_are_named_and_skipped(tmp_path):
    bad = "9 0.5 0.5 0.1 0.1\n0 0.5 0.5\n0 0.5 0.5 0 0.1\n0 nan 0.5 0.1 0.1\n1.5 0.5 0.5 0.1 0.1\n"
    x.write(x.yolo(tmp_path, DATASET) / f"labels/train/{FIRST.stem}.txt", bad + x.yolo_text(FIRST))
    index = x.assert_reads(tmp_path, DATASET)
    lines = {
        p.kind: [r.removeprefix(f"labels/train/{FIRST.stem}.txt, line ") for r in p.records] for p in index.problems
    }
    assert lines == {"unknown_category": ["1", "5"], "invalid_box": ["2", "4"], "empty_box": ["3"]}


def test_yolo_images_without_labels_and_labels_without_images_are_named(tmp_path):
    background = DATASET["train"][-1]
    (x.yolo(tmp_path, DATASET) / f"labels/train/{background.stem}.txt").unlink()
    x.write(tmp_path / "labels/train/gone.txt", "0 0.5 0.5 0.1 0.1")
    x.write(tmp_path / "labels/train/classes.txt", "cat")
    index = x.assert_reads(tmp_path, DATASET)
    assert x.records(index, "no_annotation") == [f"images/train/{background.name}"]
    assert x.records(index, "missing_image") == ["images/train/gone"]


def test_yolo_names_stay_the_text_that_was_typed(tmp_path):
    text = "\ufefftrain: images/train\r\nval: images/val\r\nnames: [on, no, 010, 1e3]\r\ndownload: |\r\n  exit(1)\r\n"
    x.write(x.yolo(tmp_path, DATASET) / "data.yaml", text)
    index = x.opened(tmp_path)
    assert (index.classes, index.category_ids) == (("on", "no", "010", "1e3"), (0, 1, 2, 3))


def test_yolo_keypoints_are_not_taken_for_a_polygon(tmp_path):
    x.yolo(tmp_path, DATASET, spell=lambda text: text.replace("\n", " 0.1 0.1 0.9 0.9\n"), kpt_shape=[2, 2])
    x.assert_reads(tmp_path, DATASET)


def test_yolo_images_may_lie_outside_the_yamls_folder(tmp_path):
    (x.yolo(tmp_path / "store", DATASET, path="../store") / "data.yaml").rename(
        x.write(tmp_path / "set/x", "").with_name("mine.yaml")
    )
    x.assert_reads(tmp_path / "set", DATASET)


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("look like pixels", {"spell": lines_as(lambda c, *box: f"{c} " + " ".join(str(v * 40) for v in box))}),
        ("`names` must be a list", {"names": "cat dog"}),
        ("train names 'night', which does not exist", {"train": ["images/train", "night"]}),
        (r"(?s)no usable box.*no label file", {"labels": ".hidden/{}"}),
    ],
)
def test_an_unusable_yolo_dataset_is_refused_with_its_cause(tmp_path, cause, options):
    with pytest.raises(InputError, match=cause):
        x.opened(x.yolo(tmp_path, DATASET, **options))


@pytest.mark.parametrize(("shift", "first_name"), [(1, 0), (-1, 1)])
def test_class_numbers_that_are_shifted_against_the_names_are_refused(tmp_path, shift, first_name):
    spell = lines_as(lambda c, *box: " ".join(map(str, [int(c) + first_name + shift, *box])))
    x.yolo(tmp_path, DATASET, spell=spell, names=dict(enumerate(x.CLASSES, first_name)))
    with pytest.raises(InputError, match=f"numbered from {first_name + shift}, so every box would be shifted"):
        x.opened(tmp_path)
    x.yolo(tmp_path, DATASET, spell=spell, names=dict(enumerate(x.CLASSES, first_name + shift)))
    x.assert_reads(tmp_path, DATASET)


def test_a_stray_class_number_in_a_split_without_class_0_is_no_shift(tmp_path):
    val = [x.LabeledImage("v.jpg", (40, 40), [("no", 1, 2, 30, 31)])]
    x.write(x.yolo(tmp_path, DATASET | {"val": val}) / "labels/val/v.txt", x.yolo_text(val[0]) + "4 .5 .5 .1 .1")
    assert x.warnings_of(x.assert_reads(tmp_path, {"val": val})) == {"unknown_category"}


@pytest.mark.parametrize("keypoints", ["{u} {v} 2 0 0 0", "{u} {v} 1", "{u} {v} 0.87", "{u} {v} 0 0 {u} {v}"])
def test_yolo_keypoints_are_found_without_kpt_shape(tmp_path, keypoints):
    spell = lines_as(lambda c, u, v, w, h: f"{c} {u} {v} {w} {h} " + keypoints.format(u=u, v=v))
    x.assert_reads(x.yolo(tmp_path, DATASET, spell=spell), DATASET)


def test_rows_that_could_be_keypoints_or_a_polygon_need_the_yaml(tmp_path):
    x.yolo(tmp_path, DATASET, spell=lambda _: "0 0.4 0.5 0.5 0.6 0.2 0.3 0.45 0.7")
    with pytest.raises(InputError, match="keypoints, or polygons"):
        x.opened(tmp_path)
    x.yolo(tmp_path, DATASET, spell=lambda _: "0 0.4 0.5 0.6 0.5 0.6 0.6 0.4 0.6")
    val = x.opened(tmp_path).splits["val"]
    assert (val.boxes[0].reshape(2, 2) / val.sizes[0]).ravel() == pytest.approx([0.4, 0.5, 0.6, 0.6])


@pytest.mark.parametrize(("export", "folder"), [(x.yolo, "images/train"), (x.voc, "JPEGImages"), (x.labelme, "train")])
def test_images_that_share_a_stem_are_named(tmp_path, export, folder):
    x.noise((40, 40)).save(export(tmp_path, DATASET) / folder / f"{FIRST.stem}.bmp")
    (record,) = x.records(x.opened(tmp_path), "shared_stem")
    assert FIRST.name in record and f"{FIRST.stem}.bmp" in record


@pytest.mark.parametrize("val", ["images/vaal", "lists/val.txt", ["images/train", "nowhere"]])
def test_a_validation_path_that_does_not_exist_is_refused(tmp_path, val):
    with pytest.raises(InputError, match=r"val names '.*', which does not exist"):
        x.opened(x.yolo(tmp_path, x.merged(DATASET, "train"), val=val))


def test_roboflows_yaml_names_validation_images_that_it_did_not_export(tmp_path):
    x.yolo(
        tmp_path, x.merged(DATASET, "train"), "{}/images", "{}/labels", train="../train/images", val="../valid/images"
    )
    assert x.records(x.opened(tmp_path), "held_out")


def test_a_comment_in_a_block_scalar_is_valid_yaml(tmp_path):
    file = x.yolo(tmp_path, DATASET) / "data.yaml"
    x.write(file, file.read_text("utf-8") + "\t# note\ndownload: |\n  import a\n  # Fetch\n  for b in a:\n    b()\n")
    x.assert_reads(tmp_path, DATASET)


@pytest.mark.parametrize("labels", ["set/labels/{}", "store/labels/{}"])
@pytest.mark.parametrize("folder", ["config", "set"])
def test_the_labels_of_linked_images_are_next_to_the_link_or_its_target(tmp_path, labels, folder):
    x.yolo(tmp_path, DATASET, "store/images/{}", labels, path=str(tmp_path / "set"))
    (tmp_path / "set/images").mkdir(parents=True)
    for split in DATASET:
        (tmp_path / "set/images" / split).symlink_to(tmp_path / "store/images" / split)
    (tmp_path / "data.yaml").rename(x.write(tmp_path / folder / "data.yaml", ""))
    x.assert_reads(tmp_path / folder, DATASET)


@pytest.mark.parametrize("line", ["{root}/set/images/{name}", "./images/{name}"])
@pytest.mark.parametrize("path", ["{root}/set", "../set", "set"])
def test_image_lists_may_lie_outside_the_yamls_folder(tmp_path, monkeypatch, line, path):
    monkeypatch.chdir(tmp_path)
    x.yolo(tmp_path / "set", DATASET, "images", "labels", path=path.format(root=tmp_path), train="a.txt", val=["b.txt"])
    for file, examples in x.renamed(DATASET, "a.txt", "b.txt").items():
        x.write(tmp_path / "set" / file, "\n".join(line.format(root=tmp_path, name=each.name) for each in examples))
    (tmp_path / "set/data.yaml").rename(x.write(tmp_path / "config/data.yaml", ""))
    x.assert_reads(tmp_path / "config", DATASET)
    x.write(tmp_path / f"set/labels/{FIRST.stem}.txt", "")
    assert x.contents(x.opened(tmp_path / "config"), "train")[FIRST.name][1] == []


def test_difficult_objects_can_be_ignore_regions(tmp_path):
    image = x.LabeledImage("a.jpg", (40, 40), [("cat", 1, 2, 10, 11), ("cat", 20, 20, 30, 31)])
    x.voc(tmp_path, {"val": [image]}, spell=lambda text: text.replace("<difficult>0", "<difficult>1", 1))
    assert x.opened(tmp_path, "val").splits["val"].crowd.tolist() == [False, False]
    val = x.opened(tmp_path, "val", ignore_difficult=True).splits["val"]
    assert (val.crowd.tolist(), val.ground_truth(0)[0].tolist()) == ([True, False], [[20, 20, 30, 31]])


def test_a_named_yaml_uses_only_its_own_folders(tmp_path):
    x.yolo(tmp_path / "other", x.random_dataset(4))
    (x.yolo(tmp_path, x.merged(DATASET, "train"), val=None) / "data.yaml").rename(tmp_path / "mine.yml")
    index = x.opened(tmp_path / "mine.yml")
    assert x.contents(index, "train") | x.contents(index, "val") == x.expected(DATASET["train"] + DATASET["val"])


@pytest.mark.parametrize("kind", ["path", "relative path", "image lists"])
def test_a_copy_that_still_names_the_original_is_read_itself(tmp_path, kind):
    original, copy = x.yolo(tmp_path / "original", DATASET), tmp_path / "copy"
    locations = {"train": "images/train", "val": "images/val"}
    if kind == "image lists":
        for split in DATASET:
            x.write(original / f"{split}.txt", "\n".join(map(str, (original / "images" / split).iterdir())))
        locations = {split: f"{split}.txt" for split in DATASET}
    else:
        locations["path"] = str(original) if kind == "path" else "../original"
    x.write(original / "data.yaml", json.dumps(locations | {"names": x.CLASSES}, ensure_ascii=False))
    assert not x.warnings_of(x.assert_reads(original, DATASET))
    shutil.copytree(original, copy)
    shutil.rmtree(original / "labels")
    index = x.assert_reads(copy, DATASET)
    assert x.records(index, "ambiguous_path")[0].startswith(f"{copy / 'images/train'} is read, not ")
    assert x.warnings_of(index) == {"ambiguous_path"}


@pytest.mark.parametrize("kind", ["path", "absolute entries"])
def test_a_path_to_other_data_is_followed_with_a_warning(tmp_path, kind):
    other = x.yolo(tmp_path / "other", DATASET)
    root = x.yolo(tmp_path / "own", x.random_dataset(4))
    if kind == "path":
        (other / "data.yaml").unlink()
        locations = {"path": str(other), "train": "images/train", "val": "images/val"}
    else:
        locations = {split: str(other / "images" / split) for split in DATASET}
    x.write(root / "data.yaml", json.dumps(locations | {"names": x.CLASSES}, ensure_ascii=False))
    index = x.assert_reads(root, DATASET)
    assert f"{other / 'images/val'} is read, not {root / 'images/val'}" in x.records(index, "ambiguous_path")


def test_a_yaml_may_join_its_own_images_with_those_of_another_dataset(tmp_path):
    x.yolo(tmp_path / "other", DATASET)
    root = x.yolo(tmp_path / "own", x.random_dataset(4), train=["images/train", "../other/images/train"])
    index = x.opened(root)
    assert len(index.splits["train"]) == 16
    assert "ambiguous_path" not in x.warnings_of(index)


def test_a_list_whose_images_only_the_original_has_is_followed_with_a_warning(tmp_path):
    original = x.yolo(tmp_path / "original", DATASET, train="train.txt")
    x.write(original / "train.txt", "\n".join(map(str, (original / "images/train").iterdir())))
    copy = shutil.copytree(original, tmp_path / "copy")
    for image in (copy / "images/train").iterdir():
        image.unlink()
    index = x.assert_reads(copy, DATASET)
    assert x.records(index, "ambiguous_path") == [f"{original / 'images/train'} is read, not {copy / 'images/train'}"]
