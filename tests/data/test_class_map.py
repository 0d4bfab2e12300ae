import json
from dataclasses import replace

import pytest

from efficientdet.config.project import load_settings, write_project
from efficientdet.errors import InputError
from tests.data import exports as x
from tests.support import cli

CLASSES = ("kitten", "cat", "dog", "toy")
DATASET = x.random_dataset(classes=CLASSES)


def mapped(examples, class_map):
    return [
        replace(each, objects=[(new, *box) for old, *box in each.objects if (new := class_map.get(old, old))])
        for each in examples
    ]


@pytest.mark.parametrize(
    ("class_map", "classes", "ids"),
    [
        ({"dog": "hound"}, ("kitten", "cat", "hound", "toy"), (1, 2, 3, 4)),
        ({"kitten": "cat", "toy": None}, ("cat", "dog"), (2, 3)),
        ({"kitten": "pet", "dog": "pet"}, ("pet", "cat", "toy"), (1, 2, 4)),
        ({"cat": "dog", "dog": "cat"}, ("kitten", "dog", "cat", "toy"), (1, 2, 3, 4)),
    ],
)
def test_classes_are_renamed_merged_dropped_and_swapped(tmp_path, class_map, classes, ids):
    index = x.opened(x.yaed(tmp_path, DATASET, classes=CLASSES), class_map=class_map)
    assert (index.classes, index.category_ids) == (classes, ids)
    for name, examples in DATASET.items():
        assert x.contents(index, name) == x.expected(mapped(examples, class_map))


def test_obj_list_uses_the_new_names_and_dropped_boxes_are_counted(tmp_path):
    x.yaed(tmp_path, DATASET, classes=CLASSES)
    index = x.opened(tmp_path, class_map={"dog": "hound", "toy": None}, obj_list=("hound", "cat"))
    names = [name for examples in DATASET.values() for each in examples for name, *_ in each.objects]
    assert index.classes == ("hound", "cat")
    assert x.records(index, "mapped_class") == [
        "dog is now hound",
        f"toy is dropped, with its {names.count('toy')} boxes",
    ]
    assert any(f"which drops {names.count('kitten')} boxes" in each.message for each in index.problems)


def test_an_unknown_name_is_refused_unless_another_split_has_it(tmp_path):
    x.yaed(tmp_path, {"train": DATASET["train"]}, classes=CLASSES)
    x.yaed(tmp_path, {"val": mapped(DATASET["val"], {"toy": None})}, classes=CLASSES[:3])
    assert x.opened(tmp_path, "val", class_map={"toy": "dog"}).classes == CLASSES[:3]
    with pytest.raises(InputError, match=r"class_map names 'Dog', which is not a class of .*Did you mean 'dog'"):
        x.opened(tmp_path, class_map={"Dog": "cat"})
    with pytest.raises(InputError, match="no usable box that class_map keeps"):
        x.opened(tmp_path, class_map=dict.fromkeys(CLASSES))


def test_the_original_annotations_score_1_as_results_although_merging_makes_duplicates(tmp_path):
    dataset = x.random_dataset(classes=CLASSES)
    dataset["val"][-1].objects.extend([("kitten", 2, 2, 20, 20), ("cat", 2, 2, 20, 20)])
    file = x.yaed(tmp_path / "set", dataset, classes=CLASSES) / "annotations/instances_val.json"
    results = x.write(tmp_path / "results.json", json.dumps(x.as_results(file)))
    for ground_truth in (("--data", tmp_path / "set"), ("--annotations", file)):
        outcome = cli("eval", *ground_truth, "--results", results, "--class_map", "kitten=cat,toy=", "--json")
        metrics = json.loads(outcome.stdout)
        num_cats = sum(name in ("kitten", "cat") for each in dataset["val"] for name, *_ in each.objects)
        assert (metrics["AP"], list(metrics["per_class"])) == (pytest.approx(1), ["cat", "dog"])
        assert metrics["per_class"]["cat"]["boxes"] == num_cats - 1


def test_every_spelling_gives_the_same_map_and_survives_saving(tmp_path):
    expected = {"a b": "no", "010": None, "c": None}
    project = x.write(tmp_path / "p.yml", "class_map:\n  a b: no\n  010:\n  c: null\n")
    write_project(tmp_path / "saved.yml", {"class_map": expected})
    for given in ((project, {}), (tmp_path / "saved.yml", {}), (None, {"class_map": "a b = no, 010=,c=~"})):
        assert load_settings(*given)["class_map"] == expected
    assert load_settings(project, {"class_map": "none"})["class_map"] == {}


@pytest.mark.parametrize("value", ["cat", "=cat", "a=b=c", "a=b,a=c", ["a"], {"a": ["b", "c"]}])
def test_a_malformed_map_is_refused(value):
    with pytest.raises(InputError, match="class_map cannot be"):
        load_settings(None, {"class_map": value})
