"""The index cache, and how a split reaches other processes."""

import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from efficientdet.data.index.dataset_index import Split
from efficientdet.errors import InputError
from tests.data import exports as x
from tests.support import environment

DATASET = x.random_dataset()


def inodes(cache):
    return {file.name: file.stat().st_ino for file in cache.rglob("*.index")}


@pytest.mark.parametrize("layout", [x.yaed, x.UNSPLIT_LAYOUTS["cvat"]])
def test_a_split_pickles_as_its_path(tmp_path, layout):
    layout(tmp_path, x.random_dataset(0, (120, 4)))
    train = x.opened(tmp_path, obj_list=("no", "cat")).splits["train"]
    assert len(pickle.dumps(train)) < 1000 < train.boxes.nbytes
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(Split.fingerprint, [train]) == train.fingerprint()
        assert np.array_equal(pool.apply(Split.read, [train, 3, None]), train.read(3, None))
    moved = replace(train, boxes=train.boxes + 1)
    assert np.array_equal(pickle.loads(pickle.dumps(moved)).boxes, moved.boxes)


def test_the_index_is_made_once_with_its_problems(tmp_path):
    root = x.yaed(tmp_path / "set", DATASET)
    (root / "train" / DATASET["train"][1].name).unlink()
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: x.opened(root, cache_dir=tmp_path / "cache"), range(4))
    made = inodes(tmp_path / "cache")
    again = x.opened(root, cache_dir=tmp_path / "cache")
    assert (len(made), inodes(tmp_path / "cache")) == (2, made)
    assert x.warnings_of(again) == {"missing_image"}
    assert all(index.problems == first.problems for index in (again, *others))


def test_the_index_notices_every_change(tmp_path):
    file = x.yaed(tmp_path, DATASET) / "annotations/instances_train.json"
    image = DATASET["train"][0]
    x.opened(tmp_path)
    status = file.stat()
    file.write_bytes(file.read_bytes().replace(b'"cat"', b'"dog"'))
    assert x.opened(tmp_path).classes[0] == "dog"
    assert file.stat().st_size == status.st_size
    (tmp_path / "train" / image.name).unlink()
    assert len(x.opened(tmp_path).splits["train"]) == 7
    replace(image, size=(200, 111)).save(tmp_path / "train")
    assert x.opened(tmp_path).splits["train"].sizes[0].tolist() == [200, 111]


def test_the_index_notices_a_changed_yolo_label(tmp_path):
    x.assert_reads(x.yolo(tmp_path, DATASET), DATASET)
    first, *rest = DATASET["val"]
    first = replace(first, objects=first.objects[:1])
    x.write(tmp_path / f"labels/val/{first.stem}.txt", x.yolo_text(first))
    x.assert_reads(tmp_path, {"val": [first, *rest]})


@pytest.mark.parametrize("pattern", ["*.index", "*.boxes.npy"])
@pytest.mark.parametrize("length", [0, 100, -20])
def test_a_damaged_index_is_rebuilt(tmp_path, length, pattern):
    root = x.yaed(tmp_path / "set", DATASET)
    cache = tmp_path / "cache"
    x.opened(root, cache_dir=cache)
    for file in cache.rglob(pattern):
        x.write(cut := file.with_suffix(".cut"), "").write_bytes(file.read_bytes()[:length])
        cut.replace(file)
    x.assert_reads(root, DATASET, cache_dir=cache)


def test_indexes_that_no_one_uses_are_removed(tmp_path):
    cache = tmp_path / "cache"
    x.opened(x.yaed(tmp_path / "old", DATASET), cache_dir=cache)
    abandoned = inodes(cache).keys()
    x.opened(x.yaed(tmp_path / "used", DATASET), cache_dir=cache)
    (cache / "index" / "from_release.index").write_bytes(bytes(100))
    for file in cache.rglob("*"):
        os.utime(file, (time.time() - 40 * 86400,) * 2)
    x.opened(tmp_path / "used", cache_dir=cache)
    x.opened(x.yaed(tmp_path / "new", DATASET), cache_dir=cache)
    assert (len(inodes(cache)), inodes(cache).keys() & abandoned) == (4, set())
    assert {file.name.split(".")[0] + ".index" for file in cache.rglob("*.npy")} == inodes(cache).keys()


def test_a_cache_folder_that_cannot_be_made_is_explained(tmp_path):
    with pytest.raises(InputError, match="cannot create this folder"):
        x.opened(x.yaed(tmp_path / "set", DATASET), cache_dir=x.write(tmp_path / "file", ""))


def test_the_fingerprint_follows_the_boxes_and_not_the_folder(tmp_path):
    before = x.opened(x.yaed(tmp_path / "a", DATASET)).splits["train"].fingerprint()
    shutil.move(tmp_path / "a", tmp_path / "b")
    assert x.opened(tmp_path / "b").splits["train"].fingerprint() == before
    x.edit_json(tmp_path / "b/annotations/instances_train.json", lambda document: document["annotations"].pop())
    assert x.opened(tmp_path / "b").splits["train"].fingerprint() != before


def test_checking_a_dataset_does_not_import_torch(tmp_path):
    code = "import sys; from efficientdet.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run(
        [sys.executable, "-c", code, "check", "--data", x.yaed(tmp_path, DATASET)], env=environment(), check=True
    )
