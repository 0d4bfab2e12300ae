import errno
import os
import pickle
import random
import stat
import zipfile
from dataclasses import replace

import pytest
import torch

from efficientdet.common.device import accelerator
from efficientdet.config.settings import Settings
from efficientdet.errors import InputError
from efficientdet.model.efficientdet import EfficientDet
from efficientdet.model.spec import AnchorSpec, ModelSpec
from efficientdet.weights.checkpoint import FORMAT_VERSION, Checkpoint, load_checkpoint, save_checkpoint
from efficientdet.weights.safe_load import safe_load
from tests.support import TINY_BACKBONE

SPEC = replace(
    ModelSpec.standard(0, ("cat", "犬"), (7, "dog")),
    backbone=TINY_BACKBONE,
    image_size=(96, 64),
    anchors=AnchorSpec(2.0, (1.0, 1.5), ((2.0, 0.5),)),
    white_level=4095,
    score_threshold=0.3,
)


@pytest.fixture(scope="module")
def checkpoint():
    return Checkpoint(SPEC, EfficientDet(SPEC).state_dict(), 12, {"lr": 0.1}, {"images": 96})


@pytest.fixture
def path(checkpoint, tmp_path):
    save_checkpoint(tmp_path / "last.pth", checkpoint)
    return tmp_path / "last.pth"


def test_a_checkpoint_round_trips_and_draws_no_random_numbers(checkpoint, path):
    assert {"format_version", "step", "model"} <= torch.load(path, weights_only=True).keys()
    state = torch.get_rng_state()
    loaded = load_checkpoint(path, Settings(compound_coef=0, backbone=f"{TINY_BACKBONE}.r160_in1k"))
    torch.testing.assert_close(loaded.network().state_dict(), checkpoint.model, atol=0, rtol=0)
    assert (loaded.spec, loaded.step, loaded.settings, loaded.training) == (SPEC, 12, {"lr": 0.1}, {"images": 96})
    assert torch.equal(state, torch.get_rng_state())


def test_a_disk_that_cannot_sync_a_folder_still_takes_a_checkpoint(checkpoint, path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    save_checkpoint(path, replace(checkpoint, step=13))
    assert safe_load(path)["step"] == 13


@pytest.mark.gpu
@pytest.mark.skipif(accelerator() is None, reason="needs an accelerator")
def test_a_checkpoint_from_an_accelerator_opens_without_one(tmp_path):
    on_device = {"weight": torch.ones(3, device=accelerator())}
    save_checkpoint(tmp_path / "last.pth", Checkpoint(SPEC, on_device, training={"stepper": {"weights": on_device}}))
    stored = torch.load(tmp_path / "last.pth", weights_only=True)
    assert stored["model"]["weight"].is_cpu and stored["training"]["stepper"]["weights"]["weight"].is_cpu


@pytest.mark.parametrize(
    "settings", [Settings(compound_coef=1), Settings(model="lite0"), Settings(backbone="resnet18")]
)
def test_another_architecture_is_refused(path, settings):
    with pytest.raises(InputError, match=r"last\.pth (holds a D0|has the backbone test_efficientnet), but"):
        load_checkpoint(path, settings)


@pytest.mark.parametrize("fraction", [0.0001, 0.3, 0.9999])
def test_a_full_disk_is_an_os_error_and_keeps_the_earlier_file(checkpoint, path, fraction):
    resource = pytest.importorskip("resource")
    before = path.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(len(before) * fraction), limits[1]))
    try:
        with pytest.raises(OSError) as error:
            save_checkpoint(path, replace(checkpoint, step=13))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert error.value.errno == errno.EFBIG
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("old_format", [False, True])
def test_a_file_cut_anywhere_is_refused(path, old_format):
    torch.save(torch.load(path), path, _use_new_zipfile_serialization=not old_format)
    data = path.read_bytes()
    for length in [0, 3, 20, len(data) - 1, *random.Random(0).sample(range(len(data)), 6)]:
        path.write_bytes(data[:length])
        with pytest.raises(InputError, match=r"last\.pth: (the checkpoint is damaged|not a checkpoint)"):
            load_checkpoint(path)


def test_no_flipped_bit_changes_what_is_read(tmp_path):
    path = tmp_path / "small.pth"
    contents = {"weights": torch.arange(16.0), "step": 3}
    torch.save(contents, path)
    data = path.read_bytes()
    refused = 0
    for offset in range(len(data)):
        for bit in {4, offset % 8}:
            path.write_bytes(data[:offset] + bytes([data[offset] ^ 1 << bit]) + data[offset + 1 :])
            try:
                torch.testing.assert_close(safe_load(path), contents, atol=0, rtol=0)
            except InputError:
                refused += 1
    assert refused


def test_a_file_saved_without_checksums_loads(checkpoint, tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        save_checkpoint(tmp_path / "quick.pth", checkpoint)
    finally:
        torch.serialization.set_crc32_options(True)
    assert load_checkpoint(tmp_path / "quick.pth").step == 12


def zip_of_images(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("images/1.jpg", "")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "no such file"),
        (lambda path: path.mkdir(), "is a folder"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.write_text("\n<!DOCTYPE html>"), "web page"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (lambda path: path.write_bytes(pickle.dumps({"a": 1})), "not a checkpoint"),
        (zip_of_images, "a zip archive"),
        (lambda path: torch.save(torch.ones(3), path), "not a checkpoint of a known detector"),
        (
            lambda path: torch.save({1: 2, "model": {"fc.weight": torch.ones(3)}}, path),
            "not a checkpoint of a known detector",
        ),
        (lambda path: torch.save(torch.nn.Linear(1, 1), path), "pickled Python object .*Linear"),
        (lambda path: torch.save({"format_version": FORMAT_VERSION + 1}, path), "newer release"),
    ],
)
def test_other_files_are_refused_by_name(tmp_path, make, message):
    make(tmp_path / "x.pth")
    with pytest.raises(InputError, match=rf"x\.pth.*{message}"):
        load_checkpoint(tmp_path / "x.pth")


def test_a_name_too_long_for_the_system_is_refused(tmp_path):
    with pytest.raises(InputError):
        load_checkpoint(tmp_path / ("x" * 300))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda contents: contents.pop("model"), "no usable 'model'"),
        (lambda contents: contents.update(format_version="1"), "no usable 'format_version'"),
        (lambda contents: contents["spec"].pop("anchors"), "describes no network"),
        (lambda contents: contents["spec"].update(model="d40"), "describes no network"),
        (lambda contents: contents["spec"].update(backbone="hf-hub:someone/model"), "not a timm model"),
        (lambda contents: contents["spec"].update(classes=("cat",)), r"class_head.predict.bias is \[4\], not \[2\]"),
        (lambda contents: contents["model"].pop("box_head.predict.bias"), r"missing \(box_head.predict.bias\)"),
    ],
)
def test_an_edited_checkpoint_is_refused(path, edit, message):
    contents = torch.load(path)
    edit(contents)
    torch.save(contents, path)
    with pytest.raises(InputError, match=rf"last\.pth.*{message}"):
        load_checkpoint(path)


@pytest.mark.parametrize("old_format", [False, True])
def test_nothing_in_a_file_is_executed(path, tmp_path, monkeypatch, old_format):
    class CreatesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save(
        {**torch.load(path, weights_only=True), "args": CreatesFolder()},
        path,
        _use_new_zipfile_serialization=not old_format,
    )
    with pytest.raises(InputError, match="could run code"):
        load_checkpoint(path)
    assert not (tmp_path / "ran").exists()
