import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from efficientdet import Augmenter, CocoDataset, InputError, Resizer
from efficientdet.common import system
from efficientdet.data.dataloader import BatchLoader, sequential_requests
from efficientdet.data.images import image_cache
from efficientdet.data.index.dataset_index import Split
from tests.support import environment


@pytest.fixture
def folder(few_shapes, tmp_path):
    return shutil.copytree(few_shapes, tmp_path / "data")


@pytest.fixture
def decoded(monkeypatch):
    """The images that are read from their files."""
    seen = []
    read = Split.read
    monkeypatch.setattr(Split, "read", lambda split, image, *rest: seen.append(image) or read(split, image, *rest))
    monkeypatch.setattr(image_cache, "SHARD_BYTES", 30_000)
    return seen


def cached_dataset(folder, mode, size=40):
    dataset = CocoDataset(folder, augmenter=Augmenter(size, mosaic=0.5), resizer=Resizer(size))
    return dataset, dataset.image_cache.fill(mode, folder.parent / "cache")


def all_batches(dataset, workers=0):
    with BatchLoader(dataset, torch.device("cpu"), workers) as loader:
        return [batch.tensors() for batch in loader.batches(sequential_requests(range(len(dataset)), 4))]


@pytest.mark.parametrize("mode", ["ram", "disk"])
def test_the_mode_never_changes_the_result_and_decodes_once(folder, mode, decoded):
    expected = all_batches(cached_dataset(folder, "none")[0])
    decoded.clear()
    dataset, used_mode = cached_dataset(folder, mode)
    assert used_mode == mode
    for each, workers in (
        (dataset, 0),
        (dataset, 2),
        (pickle.loads(pickle.dumps(dataset)), 0),
        (cached_dataset(folder, mode)[0], 0),
    ):
        torch.testing.assert_close(all_batches(each, workers), expected, rtol=0, atol=0)
    assert sorted(decoded) == list(range(14))


def test_downscaling_leaves_room_for_scale_jitter_and_never_enlarges(folder):
    assert cached_dataset(folder, "none", 40)[0].image_cache[0].shape == (47, 56, 3)
    assert cached_dataset(folder, "none", 400)[0].image_cache[0].shape == (80, 96, 3)


@pytest.mark.slow
def test_another_process_and_its_spawned_workers_use_the_same_memory_with_no_main_guard(folder):
    dataset, _ = cached_dataset(folder, "ram")
    script = folder.parent / "script.py"
    script.write_text(f"""
import multiprocessing, pathlib
from efficientdet.data.index.dataset_index import Split
from tests.data.test_image_cache import all_batches, cached_dataset
multiprocessing.set_start_method("spawn")
Split.read = None
print(int(all_batches(cached_dataset(pathlib.Path({str(folder)!r}), "ram")[0], workers=1)[0]['images'].sum()))
""")
    done = subprocess.run([sys.executable, script], env=environment(), capture_output=True, text=True, timeout=200)
    assert done.stdout.split() == [str(int(all_batches(dataset)[0]["images"].sum()))], done.stderr


def test_disk_rebuilds_only_the_shard_of_a_changed_image(folder, decoded):
    cached_dataset(folder, "disk")
    before = set((folder.parent / "cache").rglob("*.shard"))
    Image.new("RGB", (96, 80), (1, 2, 3)).save(folder / "train" / "0001.png")
    decoded.clear()
    assert (cached_dataset(folder, "disk")[0].image_cache[0] == (1, 2, 3)).all()
    after = set((folder.parent / "cache").rglob("*.shard"))
    assert sorted(decoded) == [0, 1, 2, 3] and len(before) == len(after) == 4 and len(before & after) == 3
    assert cached_dataset(folder, "disk", 32)[0].image_cache[0].shape == (37, 45, 3)


def test_a_run_outlives_the_loss_of_its_shards(folder):
    dataset, _ = cached_dataset(folder, "disk")
    shutil.rmtree(folder.parent / "cache")
    assert np.array_equal(dataset.image_cache[3], cached_dataset(folder, "none")[0].image_cache[3])


def test_an_interrupted_build_keeps_its_finished_shards(folder, decoded, monkeypatch):
    read = Split.read

    def interrupted(split, image, *rest):
        if image == 9:
            raise KeyboardInterrupt
        return read(split, image, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Split, "read", interrupted)
        cached_dataset(folder, "disk")
    decoded.clear()
    dataset, _ = cached_dataset(folder, "disk")
    assert min(decoded) == 8
    assert np.array_equal(dataset.image_cache[9], cached_dataset(folder, "none")[0].image_cache[9])


@pytest.mark.parametrize(("line", "subfolder", "limit", "use"), [
    ("0::/job", "job", "memory.max", "memory.current"),
    ("0::/job/step", "", "memory.max", "memory.current"),
    ("4:memory:/job", "memory/job", "memory.limit_in_bytes", "memory.usage_in_bytes"),
])  # fmt: skip
def test_auto_respects_a_containers_limit(folder, tmp_path, monkeypatch, line, subfolder, limit, use):
    group = tmp_path / "cgroup" / subfolder
    group.mkdir(parents=True)
    (group / limit).write_text("1000000\n")
    (group / use).write_text("950000\n")
    (tmp_path / "own").write_text(line + "\n")
    assert cached_dataset(folder, "auto", 50)[1] == "ram"
    monkeypatch.setattr(system, "CGROUP_ROOT", tmp_path / "cgroup")
    monkeypatch.setattr(system, "PROC_CGROUP_FILE", tmp_path / "own")
    assert system.available_memory() == 50_000
    with pytest.raises(InputError, match="Use --cache disk"):
        cached_dataset(folder, "ram")
    assert cached_dataset(folder, "auto")[1] == "disk"


def test_an_image_that_breaks_in_a_worker_is_reported_without_a_traceback(folder):
    dataset, _ = cached_dataset(folder, "none")
    (folder / "train" / "0003.png").write_bytes(b"no longer an image")
    with pytest.raises(InputError, match=r"0003\.png") as caught:
        all_batches(dataset, workers=1)
    assert "Traceback" not in str(caught.value)


def test_the_ram_cache_works_in_a_python_without_memfd_create(folder, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    dataset, used_mode = cached_dataset(folder, "ram")
    assert used_mode == "ram"
    assert np.array_equal(dataset.image_cache[3], cached_dataset(folder, "none")[0].image_cache[3])


def test_reusing_the_disk_cache_resolves_no_path_per_image(folder, monkeypatch):
    """That took most of the time before the first step of a resumed run on a large dataset."""
    dataset, _ = cached_dataset(folder, "disk")
    resolved = []
    resolve = Path.resolve
    monkeypatch.setattr(Path, "resolve", lambda path, *args: resolved.append(path) or resolve(path, *args))
    dataset.image_cache.fill("disk", folder.parent / "cache")
    assert len(resolved) < len(dataset) / 4
