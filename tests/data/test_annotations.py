"""COCO JSON as tools really write it."""

import json
import math

import numpy as np
import pytest
from pycocotools import mask as masks

from efficientdet.data.formats.coco_segmentation import segmentation_to_box
from efficientdet.data.index.build import load_coco_annotations
from efficientdet.errors import InputError
from tests.data import exports as x
from tests.support import cli

DATASET = x.random_dataset()


def each(key, **changes):
    """A spelling that changes every entry of one list. Each change is a function of the old value, or `...` to drop."""

    def spell(document, _):
        for entry in document[key]:
            for name, change in changes.items():
                entry.pop(name, None) if change is ... else entry.update({name: change(entry.get(name))})

    return spell


def together(*spellings):
    return lambda document, split: [spell(document, split) for spell in spellings][-1]


def categories_numbered(number):
    return together(each("categories", id=number), each("annotations", category_id=number))


def saved_as(encoding, **options):
    return lambda document, _: (
        json.dumps(document, ensure_ascii=False, **options).replace("\n", "\r\n").encode(encoding)
    )


def reversed_in_val(document, split):
    if split == "val":
        categories_numbered(lambda old: 10 - old)(document, split)


def one_category_a_box(document, _):
    names = {category["id"]: category["name"] for category in document["categories"]}
    document["categories"] = [{"id": a["id"], "name": names[a["category_id"]]} for a in document["annotations"]]
    for annotation in document["annotations"]:
        annotation["category_id"] = annotation["id"]


def nothing(_):
    return None


SPELLINGS = {
    "categories from 0": categories_numbered(lambda old: old - 1),
    "categories with gaps": categories_numbered(lambda old: old * 7),
    "large category ids": categories_numbered(lambda old: old + 2**70),
    "category ids as text": categories_numbered(lambda old: f"c{old}"),
    "splits numbered differently": reversed_in_val,
    "lists in another order": lambda d, _: [d[key].reverse() for key in ("images", "annotations", "categories")],
    "categories listed twice": lambda d, _: d["categories"].extend(d["categories"]),
    "a category for each box": one_category_a_box,
    "images listed twice": lambda d, _: d["images"].extend(d["images"]),
    "image ids as names": together(each("images", id="im-{}".format), each("annotations", image_id="im-{}".format)),
    "ids as text in annotations": each("annotations", image_id=str, category_id=str, id=str),
    "ids as text in the lists": together(each("images", id="{:03}".format), each("categories", id=str)),
    "ids as floats": each("annotations", image_id=float, category_id=float),
    "numbers as text": together(
        each("annotations", bbox=lambda box: list(map(str, box)), area=str, iscrowd=str),
        each("images", width=str, height="{:.1f}".format),
    ),
    "a box as text": each("annotations", bbox=str),
    "annotation ids of 0": each("annotations", id=lambda _: 0),
    "annotation ids past 2^32": each("annotations", id=lambda old: old + 2**40),
    "the least there can be": together(
        each("annotations", area=..., iscrowd=..., id=..., segmentation=...), each("images", width=..., height=...),
        each("categories", supercategory=...), lambda d, _: [d.pop("info"), d.pop("licenses")],
    ),
    "nulls": together(
        each("annotations", area=nothing, iscrowd=nothing, segmentation=nothing),
        each("categories", supercategory=nothing),
        each("images", width=nothing, height=nothing), lambda d, _: d.update(info=None, licenses=None),
    ),
    "sizes of 0": each("images", width=lambda _: 0, height=lambda _: 0),
    "boolean iscrowd": each("annotations", iscrowd=bool),
    "polygons only": each("annotations", bbox=...),
    "polygons and empty boxes": each("annotations", bbox=lambda _: [], segmentation=lambda old: old[0]),
    "padded names": each("categories", name=" {} ".format),
    "no-break spaces and NULs": each("categories", name=lambda old: old.replace(" ", "\xa0") + "\0"),
    "backslashes": each("images", file_name=".\\images\\{}".format),
    "a folder prefix": each("images", file_name="../old/place/{}".format),
    "a Windows path": each("images", file_name="C:\\Users\\José\\My set\\{}".format),
    "a Unix path": each("images", file_name="/home/them/set/{}".format),
    "a URL": each("images", file_name=lambda old: "/data/local-files/?d=" + old.replace(" ", "%20")),
    "another letter case": each("images", file_name=str.swapcase),
    "decomposed accents": each("images", file_name=lambda old: old.replace("é", "e\u0301")),
    "another extension": each("images", file_name=lambda old: old[:-3] + "tif"),
    "a BOM and CRLF": saved_as("utf-8-sig", indent=2),
    "UTF-16": saved_as("utf-16", indent="\t"),
    "UTF-16 without a mark": saved_as("utf-16-le"),
}  # fmt: skip


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_boxes(tmp_path, spelling):
    dataset = x.random_dataset(len(spelling))
    index = x.assert_reads(x.yaed(tmp_path, dataset, SPELLINGS[spelling]), dataset)
    assert index.classes == x.CLASSES
    assert not x.warnings_of(index)
    for split in index.splits.values():
        assert not split.crowd.any()
        assert split.areas == pytest.approx((split.boxes[:, 2:] - split.boxes[:, :2]).prod(1))


def test_ids_come_back_as_the_lists_gave_them(tmp_path):
    spell = together(reversed_in_val, each("images", id="{:03}".format))
    index = x.opened(x.yaed(tmp_path, DATASET, spell))
    val = index.splits["val"]
    assert (index.category_ids, val.category_ids) == ((1, 2, 3, 4), (9, 8, 7, 6))
    assert [val.image_id(image) for image in range(4)] == ["001", "002", "003", "004"]
    assert val.find_images([2, "2", "002", 2.0, 99, None, [2]]).tolist() == [1, 1, 1, 1, -2, -2, -2]


def test_only_an_empty_parent_category_is_skipped(tmp_path):
    def spell(document, _):
        document["categories"][0]["supercategory"] = "animals"
        document["categories"][1]["supercategory"] = "cat"
        document["categories"] += [
            {"id": 0, "name": "animals", "supercategory": "none"},
            {"id": 9, "name": "unseen", "supercategory": "none"},
            {"id": -1, "name": "cat", "supercategory": "none"},
        ]

    index = x.assert_reads(x.yaed(tmp_path, DATASET, spell), DATASET)
    assert (index.classes, index.category_ids) == ((*x.CLASSES, "unseen"), (1, 2, 3, 4, 9))
    assert x.records(index, "parent_category") == ["animals"]


def test_a_background_category_is_skipped_unless_it_has_boxes(tmp_path):
    index = x.opened(x.yaed(tmp_path / "labelme", DATASET, classes=("_background_", *x.CLASSES), first_id=0))
    assert (index.classes, index.category_ids) == (x.CLASSES, (1, 2, 3, 4))
    assert x.records(index, "background_category") == ["_background_"]
    names = ("background", "cat")
    assert x.opened(x.yaed(tmp_path / "used", x.random_dataset(classes=names), classes=names)).classes == names


def test_cvats_rotated_boxes_give_their_bounds(tmp_path):
    turns = iter([90, math.degrees(math.atan2(3, 4)), 180, 0.0])
    images = [x.LabeledImage(f"{n}.png", (100, 80), [("cat", 30, 30, 70, 50)]) for n in range(4)]
    x.yaed(tmp_path, {"val": images}, each("annotations", attributes=lambda _: {"rotation": next(turns)}))
    index = x.opened(tmp_path, "val")
    assert index.splits["val"].boxes.round(6).tolist() == [[40, 20, 60, 60], [28, 20, 72, 60], *[[30, 30, 70, 50]] * 2]
    assert len(x.records(index, "turned_box")) == 2
    results = x.as_results(tmp_path / "annotations/instances_val.json")
    assert score(tmp_path, results, "--data", tmp_path)["AP"] == pytest.approx(1)


def test_a_name_in_only_one_split_is_reported(tmp_path):
    def spell(document, split):
        document["categories"][0]["name"] = {"train": "cat", "val": "Cat"}[split]

    index = x.opened(x.yaed(tmp_path, DATASET, spell))
    assert x.records(index, "unshared_class") == ["cat (only in train)", "Cat (only in val)"]
    assert index.classes == (*x.CLASSES, "Cat")
    assert [split.category_ids for split in index.splits.values()] == [(1, 2, 3, 4, 5), (5, 2, 3, 4, 1)]


def test_classes_are_named_by_their_ids_when_there_are_no_categories(tmp_path):
    index = x.opened(x.yaed(tmp_path, DATASET, lambda d, _: d.pop("categories")))
    assert index.classes == ("1", "2", "3", "4")


def test_boxes_without_a_category_belong_to_the_only_one(tmp_path):
    dataset = x.random_dataset(classes=["cat"])
    x.assert_reads(x.yaed(tmp_path, dataset, each("annotations", category_id=...), classes=["cat"]), dataset)


FAULTS = {  # annotation id: what differs from a good box on a 100 x 80 image
    1: {},
    2: {"bbox": [-5, 60, 20, 30], "area": 600},
    3: {"bbox": [10, 10, 0, 5]},
    4: {"bbox": [30, 30, -5, 5]},
    5: {"bbox": [math.nan, 1, 2, 3]},
    6: {},
    7: {"image_id": 77},
    8: {"category_id": 77},
    9: {"bbox": [200, 10, 5, 5]},
    10: {"bbox": [50, 20, 10, 10], "area": 5000},
    11: {"bbox": [60, 40, 30, 30], "area": 700, "iscrowd": True},
    12: {"bbox": [-9, 60, 24, 40]},
    13: {"category_id": 2},
    14: {"image_id": 2},
}


@pytest.fixture
def faulty(tmp_path):
    def spell(document, _):
        good = {"image_id": 1, "category_id": 1, "bbox": [10, 10, 20, 20], "area": 123}
        document["annotations"] = [good | {"id": number} | fault for number, fault in FAULTS.items()]

    images = [x.LabeledImage("a.png", (100, 80), []), x.LabeledImage("lost.png", (100, 80), [])]
    x.yaed(tmp_path, {"val": images}, spell)
    (tmp_path / "val/lost.png").unlink()
    return tmp_path


def test_faulty_boxes_are_fixed_or_skipped_and_reported(faulty):
    index = x.opened(faulty, "val")
    val = index.splits["val"]
    assert val.boxes.tolist() == [
        [10, 10, 30, 30],
        [0, 60, 15, 80],
        [50, 20, 60, 30],
        [60, 40, 90, 70],
        [10, 10, 30, 30],
    ]
    assert val.areas.tolist() == [123, 300, 100, 700, 123]
    assert val.ground_truth(0)[1].tolist() == [0, 0, 0, 1]  # the crowd is not an object
    named = {p.kind: [int(record.split()[1]) for record in p.records] for p in index.problems if "ann" in p.records[0]}
    assert named == {
        "clipped_box": [2],
        "empty_box": [3, 4],
        "invalid_box": [5],
        "duplicate_box": [6, 12],
        "unknown_image": [7],
        "unknown_category": [8],
        "outside_box": [9],
        "large_area": [10],
        "crowd_region": [11],
    }


def score(tmp_path, results, *words):
    file = x.write(tmp_path / "scoring/results.json", json.dumps(results))
    outcome = cli("eval", "--results", file, *words, "--json")
    assert outcome.returncode == 0, outcome.stderr
    return json.loads(outcome.stdout)


def test_faulty_ground_truth_fed_back_scores_one(faulty):
    results = x.as_results(faulty / "annotations/instances_val.json")
    assert score(faulty, results, "--data", faulty)["AP"] == pytest.approx(1)


def test_a_detection_in_a_crowd_is_ignored_and_any_other_counts(faulty):
    results = x.as_results(faulty / "annotations/instances_val.json")
    extra = {"image_id": 1, "category_id": 1, "score": 1.0}
    assert score(faulty, [*results, extra | {"bbox": [62, 42, 9, 9]}], "--data", faulty)["AP"] == pytest.approx(1)
    for box in ([2, 40, 9, 9], [10, 10, 20, 20]):
        assert score(faulty, [*results, extra | {"bbox": box}], "--data", faulty)["AP"] < 0.99


@pytest.mark.parametrize("spelling", [name for name in SPELLINGS if "ids" in name or "categor" in name])
def test_ground_truth_fed_back_scores_one_whatever_the_ids(tmp_path, spelling):
    file = x.yaed(tmp_path, {"val": DATASET["val"]}, SPELLINGS[spelling]) / "annotations/instances_val.json"
    assert score(tmp_path, x.as_results(file), "--annotations", file)["AP"] == pytest.approx(1)


def test_no_detections_score_zero(faulty):
    assert score(faulty, [], "--data", faulty)["AP"] == 0


def test_an_image_of_150_objects_keeps_them_all_and_scores_one(tmp_path):
    objects = [("cat", 10 * i, 10 * j, 10 * i + 8, 10 * j + 8) for i in range(15) for j in range(10)]
    x.yaed(tmp_path, {"val": [x.LabeledImage("full.png", (150, 100), objects)]})
    assert len(x.opened(tmp_path, "val").splits["val"].ground_truth(0)[0]) == 150
    results = x.as_results(tmp_path / "annotations/instances_val.json")
    assert score(tmp_path, results, "--data", tmp_path, "--max_detections", 300)["AP"] == pytest.approx(1)
    assert score(tmp_path, results, "--data", tmp_path)["AP"] == pytest.approx(100 / 150, abs=0.01)


@pytest.mark.parametrize("seed", range(20))
def test_a_masks_box_is_the_one_that_pycocotools_finds(seed):
    rng = np.random.default_rng(seed)
    mask = np.zeros(rng.integers(20, 300, 2), np.uint8, order="F")
    for top, left, height, width in rng.integers(0, 20, (3, 4)):
        mask[top : top + height * 9 + 1, left : left + width + 1] = 1
    encoded = masks.encode(mask)
    left, top, width, height = masks.toBbox(encoded)
    edges = np.flatnonzero(np.diff(mask.ravel("F"), prepend=0, append=2))
    for counts in (encoded["counts"].decode(), np.diff(edges, prepend=0).tolist()):
        assert segmentation_to_box({"size": list(mask.shape), "counts": counts}) == [
            left,
            top,
            left + width,
            top + height,
        ]


def boxes_as(form):
    def spell(document, _):
        sizes = {image["id"]: (image["width"], image["height"]) for image in document["images"]}
        for annotation in document["annotations"]:
            annotation["bbox"] = form(*annotation["bbox"], *sizes[annotation["image_id"]])

    return spell


def text_changed(change):
    return lambda document, _: change(json.dumps(document)).encode()


REFUSED = {
    "look like corners": boxes_as(lambda x, y, w, h, *_: [x, y, x + w, y + h]),
    "look like fractions": boxes_as(lambda x, y, w, h, width, height: [x / width, y / height, w / width, h / height]),
    r"look like \[center x": boxes_as(lambda x, y, w, h, width, height: [width * 0.75, y + h / 2, width * 0.5, h]),
    "no `categories`, and its annotations have no `category_id`": together(
        each("annotations", category_id=...), lambda d, _: d.pop("categories")
    ),
    r"line 1, column \d+: the JSON is cut off": text_changed(lambda text: text[: len(text) // 2]),
    "line 1, column 2: not valid JSON": text_changed(lambda text: text.replace('"', "'")),
    "(?i)trailing comma|a comma before a closing bracket": text_changed(lambda text: text[:-1] + ",}"),
    "a results file": lambda d, _: json.dumps([{"image_id": 1, "bbox": [1, 1, 2, 2], "score": 1}]).encode(),
    "no usable box": lambda d, _: d["annotations"].clear(),
    r"(?s)no usable box.*zero or negative size": each("annotations", bbox=lambda _: [5, 5, 0, 0]),
    r"(?s)no usable box.*most boxes are crowds": each("annotations", iscrowd=lambda _: 1),
    "lists no `images`": lambda d, _: d["images"].clear(),
    "image id 1 is given to both": each("images", id=lambda _: 1),
    "category id 1 is given to both 'cat' and 'no'": each("categories", id=lambda _: 1),
    "image number 1 needs an `id`": each("images", id=...),
    "`annotations` must be a list": lambda d, _: d.update(annotations={"a": 1}),
    "line 1: not UTF-8": lambda *_: '{"images": ["café"]}'.encode("cp1252"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_an_unusable_file_is_refused_with_its_cause(tmp_path, cause):
    x.yaed(tmp_path, DATASET, REFUSED[cause])
    with pytest.raises(InputError, match=cause) as refusal:
        x.opened(tmp_path)
    assert "instances_train.json" in str(refusal.value)


def test_large_objects_that_could_be_corners_are_read_with_a_warning(tmp_path):
    images = [x.LabeledImage(f"{n}.png", (64, 64), [("cat", n, 2, 40 + n, 50)]) for n in range(12)]
    index = x.opened(x.yaed(tmp_path, {"val": images}), "val")
    assert x.contents(index, "val") == x.expected(images)
    assert x.warnings_of(index) == {"maybe_corners"}


def test_close_ups_that_reach_the_edges_are_not_taken_for_corners(tmp_path):
    images = [x.LabeledImage(f"{n}.png", (64, 64), [("cat", n, 12 - n, 52 + n, 64 - n)]) for n in range(12)]
    assert x.warnings_of(x.opened(x.yaed(tmp_path, {"val": images}), "val")) == set()


def test_annotations_open_without_images_or_sizes(tmp_path):
    document = x.coco_document(DATASET["val"])
    each("images", width=..., height=..., file_name=...)(document, "val")
    val = load_coco_annotations(x.write(tmp_path / "truth.json", json.dumps(document))).splits["val"]
    assert val.boxes.tolist() == [list(box) for image in DATASET["val"] for _, *box in image.objects]


def test_obj_list_picks_classes_by_name(tmp_path):
    index = x.opened(x.yaed(tmp_path, DATASET), obj_list=("010", "", "cat"))
    assert (index.classes, index.category_ids) == (("010", "cat"), (3, 1))
    kept = [x.LabeledImage(p.name, p.size, [o for o in p.objects if o[0] in index.classes]) for p in DATASET["train"]]
    assert x.contents(index, "train") == x.expected(kept)
    assert index.splits["val"].find_labels([1, 2, 3, 5]).tolist() == [1, -1, 0, -2]


def test_obj_list_renames_classes_whose_ids_are_its_positions(tmp_path):
    x.yaed(tmp_path, DATASET, categories_numbered(lambda old: old + (old > 2)))
    index = x.opened(tmp_path, obj_list=("cat", "b", "", "c", "d"))
    assert (index.classes, index.category_ids) == (("cat", "b", "c", "d"), (1, 2, 4, 5))
    assert x.records(index, "renamed_class")[0] == "no is now b"


@pytest.mark.parametrize("names", [("caat",), ("no", "caat", "010", x.CLASSES[3])])
def test_a_typo_in_obj_list_is_refused(tmp_path, names):
    with pytest.raises(InputError, match=r"obj_list names 'caat'.*Did you mean 'cat'"):
        x.opened(x.yaed(tmp_path, DATASET), obj_list=names)
