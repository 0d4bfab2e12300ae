import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from efficientdet import Augmenter, CocoDataset, Resizer
from efficientdet.config.project import load_settings
from efficientdet.config.settings import Settings
from efficientdet.data.dataloader import BatchLoader, sequential_requests
from efficientdet.errors import InputError
from efficientdet.evaluation.fast_coco_eval import compute_coco_scores
from efficientdet.evaluation.results import read_results
from tests.data import exports as x
from tests.support import cli

DAY_CLASSES, NIGHT_CLASSES = ("cat", "dog"), ("owl", "cat")
DAY = x.random_dataset(1, classes=DAY_CLASSES)
NIGHT = x.random_dataset(2, classes=NIGHT_CLASSES)


@pytest.fixture
def sources(tmp_path):
    return x.yaed(tmp_path / "day", DAY, classes=DAY_CLASSES), x.yaed(tmp_path / "night", NIGHT, classes=NIGHT_CLASSES)


def flags(sources):
    return [word for source in sources for word in ("--data", source)]


def contents_of_source(index, name, number):
    split = index.splits[name]
    return x.contents(replace(index, splits={name: split.subset(split.images_of_source(number))}), name)


def masked(index, split="val"):
    sources = index.splits[split].sources
    return [[index.classes[label] for label in source.unlisted if source.is_masked] for source in sources]


def test_any_mix_of_formats_and_files_is_matched_by_name(tmp_path):
    datasets = [DAY, NIGHT, x.random_dataset(3)]
    zipped = shutil.make_archive(tmp_path / "day", "zip", x.yaed(tmp_path / "unzipped", DAY, classes=DAY_CLASSES))
    paths = tmp_path / zipped, x.voc(tmp_path / "night", NIGHT), x.yolo(tmp_path / "dusk", datasets[2]) / "data.yaml"
    index = x.opened(paths)
    assert index.classes == ("cat", "dog", "owl", *x.CLASSES[1:])
    assert index.category_ids[:2] == (1, 2) and len(set(index.category_ids)) == 6
    assert [source.name for source in index.splits["val"].sources] == ["day", "night", "dusk"]
    for name, split in index.splits.items():
        assert all(split.read(i, None).shape[1::-1] == tuple(split.sizes[i]) for i in range(len(split)))
        for number, dataset in enumerate(datasets):
            assert contents_of_source(index, name, number) == x.expected(dataset[name])


def test_sources_with_the_same_names_and_ids_stay_distinct(tmp_path):
    paths = tuple(x.yaed(tmp_path / year / "export", DAY, classes=DAY_CLASSES) for year in ("2023", "2024"))
    val = x.opened(paths).splits["val"]
    assert [val.image_id(i) for i in range(8)] == [f"{year}/export:{n}" for year in (2023, 2024) for n in (1, 2, 3, 4)]
    assert len({val.file_name(i) for i in range(8)}) == 8
    assert val.class_masks() is None


def test_adding_a_source_moves_no_image_between_the_splits(tmp_path, sources):
    unsplit = x.yaed(tmp_path / "unsplit", x.merged(x.random_dataset(4, (20, 9)), "train"))
    alone = x.opened(unsplit)
    for paths in ((unsplit, sources[0]), (*sources, unsplit)):
        index = x.opened(paths)
        for name in ("train", "val"):
            assert contents_of_source(index, name, paths.index(unsplit)) == x.contents(alone, name)
    assert x.opened(paths, "val").splits["val"].fingerprint() == index.splits["val"].fingerprint()


def test_a_source_that_is_given_twice_is_one_source(sources):
    twice = Settings(**load_settings(None, {"data": [sources[0], sources[0] / "train/.."]}))
    assert twice.resolved_data == sources[0]
    assert x.opened(twice.data).splits["val"].image_id(0) == 1


def test_the_fingerprint_survives_a_move_and_notices_the_mask(tmp_path, sources):
    before = x.opened(sources).splits["train"].fingerprint()
    moved = tuple(source.rename(tmp_path / f"moved {source.name}") for source in sources)
    assert x.opened(moved).splits["train"].fingerprint() == before
    assert x.opened(moved, partial_labels=False).splits["train"].fingerprint() != before


def test_a_source_may_supply_only_backgrounds_or_only_one_split(tmp_path, sources):
    empty = x.yaed(tmp_path / "empty", {"train": [DAY["train"][-1]]}, classes=DAY_CLASSES)
    only_val = x.yaed(tmp_path / "more", {"val": NIGHT["val"]}, classes=NIGHT_CLASSES)
    only_test = x.yaed(tmp_path / "exam", {"test": NIGHT["val"]}, classes=NIGHT_CLASSES)
    paths = (sources[0], empty, only_val, only_test)
    index = x.opened(paths)
    assert [len(split) for split in index.splits.values()] == [8 + 1, 4 + 4]
    assert [each.file for each in index.problems if each.kind == "unused_source"] == [str(only_test)]
    test = x.opened(paths, "test")
    assert (len(test.splits["test"]), masked(test, "test")[3]) == (4, ["dog"])
    with pytest.raises(InputError, match=r"There is no test split in .*day or .*night"):
        x.opened(sources, "test")


def test_a_set_name_applies_to_the_sources_that_have_it(tmp_path, sources):
    odd = x.yaed(tmp_path / "odd", x.renamed(NIGHT, "first", "second"), classes=NIGHT_CLASSES)
    index = x.opened((sources[0], odd), train_set="first", val_set="second")
    assert [len(split) for split in index.splits.values()] == [16, 8]
    with pytest.raises(InputError, match="no set named 'frist'"):
        x.opened((sources[0], odd), train_set="frist", val_set="second")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [["owl"], ["dog"]]),
        ({"partial_labels": False}, [[], []]),
        ({"class_map": {"owl": "dog"}}, [[], []]),
        ({"class_map": {"owl": None}}, [[], ["dog"]]),
        ({"obj_list": ("owl", "cat")}, [["owl"], []]),
    ],
)
def test_the_mask_follows_the_final_classes(sources, settings, expected):
    index = x.opened(sources, **settings)
    assert masked(index, "train") == masked(index, "val") == expected
    assert x.records(index, "masked_class") == [name for names in expected for name in names]


def test_a_source_labels_what_either_of_its_splits_lists(tmp_path, sources):
    cats_only = [replace(each, objects=[box for box in each.objects if box[0] == "cat"]) for each in NIGHT["val"]]
    x.yaed(sources[1], {"val": cats_only}, classes=("cat",))
    assert masked(x.opened(sources, "val")) == [["owl"], ["dog"]]


def test_roboflows_parent_category_is_not_a_labeled_class(tmp_path):
    things = x.yaed(tmp_path / "b", x.random_dataset(classes=("things",)), classes=("things",))
    assert masked(x.opened((x.roboflow(tmp_path / "a", x.random_dataset()), things)))[0] == ["things"]


def test_doubtful_class_lists_are_reported(tmp_path, sources):
    classes = ("Dogs", "bat")
    other = x.yaed(tmp_path / "other", x.random_dataset(5, classes=classes[:1]), classes=classes)
    index = x.opened((sources[0], other))
    assert x.records(index, "similar_class") == ["dog (in day) and Dogs (in other)"]
    assert x.records(index, "empty_class") == ["bat"]
    assert x.records(x.opened(sources, class_map={"dog": "cat"}), "incomplete_merge") == ["cat lacks dog"]


def test_a_mosaic_shows_only_images_with_its_own_mask(tmp_path):
    paths = []
    for name, label in (("a", "cat"), ("b", "dog"), ("c", "cat")):
        images = [x.LabeledImage(f"{n}.png", (64, 64), [(label, 0, 0, 64, 64)]) for n in range(3)]
        paths.append(x.yaed(tmp_path / name, {"train": images, "val": images}, classes=(label,)))
        for image in images:
            Image.new("RGB", (64, 64), {"a": "red", "b": "lime", "c": "blue"}[name]).save(
                paths[-1] / "train" / image.name
            )
    dataset = CocoDataset(paths, augmenter=Augmenter(64, (0, 0, 0), mosaic=1))
    seen = {(True, False): set(), (False, True): set()}
    for epoch in range(4):
        for index in (0, 1, 3, 4):
            sample = dataset.sample(index, epoch)
            seen[tuple(sample.class_mask)].update(np.flatnonzero(sample.image.max((0, 1))))
    assert seen == {(True, False): {0, 2}, (False, True): {1}}


def test_a_masked_mosaic_seeks_the_few_labeled_objects(tmp_path):
    empty = [x.LabeledImage(f"{n}.png", (64, 64), []) for n in range(5)]
    images = [*empty, x.LabeledImage("cat.png", (64, 64), [("cat", 28, 28, 36, 36)])]
    cats = x.yaed(tmp_path / "cats", {"train": images, "val": images}, classes=("cat",))
    no_dogs = x.yaed(tmp_path / "dogs", {"train": empty, "val": empty}, classes=("dog",))
    dataset = CocoDataset([cats, no_dogs], augmenter=Augmenter(64, (0, 0, 0), mosaic=1))
    counts = [len(dataset.sample(index, epoch).boxes) for epoch in range(3) for index in range(len(dataset))]
    assert sorted(counts) == [0] * 15 + [3] * 15 + [4] * 3


@pytest.mark.parametrize("workers", [0, 1])
def test_the_mask_reaches_the_batch(sources, workers):
    with BatchLoader(CocoDataset(sources, resizer=Resizer(33)), torch.device("cpu"), workers) as loader:
        (batch,) = loader.batches(sequential_requests(range(7, 10), 3))
    assert batch.class_mask.tolist() == [[True, True, False], [True, False, True], [True, False, True]]
    assert CocoDataset(sources[0])[0].class_mask is None


def test_scores_equal_those_of_pycocotools_on_the_images_that_label_each_class(tmp_path, sources):
    rng = np.random.default_rng(0)
    index = x.opened(sources, "val")
    ids = dict(zip(index.classes, index.category_ids, strict=True))
    images = {
        f"{name}:{n}": each
        for name, dataset in (("day", DAY), ("night", NIGHT))
        for n, each in enumerate(dataset["val"], 1)
    }
    truth = [
        {"image_id": key, "category_id": ids[name], "bbox": [x1, y1, x2 - x1, y2 - y1], "area": 1, "iscrowd": 0}
        for key, image in images.items()
        for name, x1, y1, x2, y2 in image.objects
    ]
    detections = [
        box | {"category_id": each, "bbox": (box["bbox"] + rng.uniform(0, 1, 4)).tolist(), "score": rng.random()}
        for box in truth
        for each in ids.values()
    ]
    file = x.write(tmp_path / "results.json", json.dumps(detections))
    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": key} for key in images],
        "categories": [{"id": each} for each in ids.values()],
        "annotations": [box | {"id": number} for number, box in enumerate(truth, 1)],
    }
    coco.createIndex()

    def oracle(results, name, prefix=""):
        evaluation = COCOeval(coco, coco.loadRes(str(results)), "bbox")
        evaluation.params.catIds = [ids[name]]
        evaluation.params.imgIds = [key for key in images if key.startswith(prefix)]
        evaluation.evaluate()
        evaluation.accumulate()
        return pytest.approx(evaluation.eval["precision"][..., 0, -1].mean())

    def evaluate(results, *words):
        return json.loads(cli("eval", *flags(sources), "--results", results, *words, "--json").stdout)

    metrics = evaluate(file, "--output", tmp_path / "out")
    naive = evaluate(file, "--partial_labels", "False")
    val = index.splits["val"]
    validation = compute_coco_scores(val, index.classes, read_results(file, val), 100)
    for name, prefix in (("cat", ""), ("dog", "day"), ("owl", "night")):
        assert metrics["per_class"][name]["AP"] == oracle(file, name, prefix)
        assert validation.per_class[name]["AP"] == oracle(file, name, prefix)
        assert metrics["per_class"][name]["AP"] == oracle(tmp_path / "out/detections.json", name)
        assert naive["per_class"][name]["AP"] == oracle(file, name)
    assert metrics["AP"] > naive["AP"]
    assert metrics["detections"] == 2 * len(truth)
    assert metrics["confusion"]["matrix"][1][2] == metrics["confusion"]["matrix"][2][1] == 0
    assert evaluate(tmp_path / "out/detections.json")["errors"] == metrics["errors"]
