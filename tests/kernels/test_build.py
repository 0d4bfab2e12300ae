"""Building and loading the library. One tiny source file replaces the kernels, so that each build is quick."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from efficientdet import kernels
from efficientdet.kernels import build
from efficientdet.model.activation_checkpoint import apply_activation_checkpointing
from efficientdet.model.fuse import fuse_for_inference
from tests.model.samples import random_images, random_network

pytestmark = pytest.mark.skipif(platform.system() != "Linux" or not shutil.which("g++"), reason="needs Linux and g++")

NOBODY = 65534


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The folder of the compiled library, which does not exist yet."""
    (tmp_path / "answer.cpp").write_text('extern "C" int answer() { return 42; }')
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    monkeypatch.setenv("EFFICIENTDET_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.delenv("EFFICIENTDET_KERNELS", raising=False)
    kernels._library.cache_clear()
    yield tmp_path / "cache" / "kernels"
    kernels._library.cache_clear()


@pytest.mark.parametrize("damage", ["truncated", "zeroed", "empty", "no checksum"])
def test_a_damaged_library_is_rebuilt(damage, folder, monkeypatch, caplog):
    # A process loads each path only once, so the first library is built without being loaded.
    with monkeypatch.context() as patch:
        patch.setattr("ctypes.CDLL", lambda path: None)
        build.load_library()
    (library,) = folder.glob("*.so")
    content = library.read_bytes()
    library.write_bytes({"zeroed": content[:999].ljust(len(content), b"\0"), "empty": b""}.get(damage, content[:5000]))
    if damage == "no checksum":
        library.with_suffix(".sha256").unlink()
    assert kernels._library().answer() == 42 and not caplog.text


def test_an_intact_library_is_not_built_again(monkeypatch):
    build.load_library()
    monkeypatch.delattr(subprocess, "run")
    assert build.load_library().answer() == 42


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ('g++ "', "is not a valid command"),
        ("g++ \\", "is not a valid command"),
        ("''", "was not found"),
        ("g++ --no-such-flag", "no-such-flag"),
        ("true", "it wrote no library"),
        (f"{sys.executable} -Sc \"import os; os.write(2, b'\\xff'); os._exit(1)\"", "failed"),
    ],
)
def test_a_bad_compiler_command_gives_one_warning(command, message, folder, monkeypatch, caplog):
    monkeypatch.setenv("CXX", command)
    assert not kernels.available() and not kernels.available()
    (warning,) = caplog.messages
    assert message in warning and "CXX" in warning
    assert not list(folder.glob("*.partial"))


def test_a_blank_compiler_command_means_the_default(monkeypatch):
    monkeypatch.setenv("CXX", "  ")
    assert kernels.available()


@pytest.mark.parametrize("mode", [0o555, 0o000], ids=["read-only", "unreadable"])
def test_a_folder_without_permission_gives_one_warning(mode, monkeypatch, caplog):
    user = os.geteuid()
    with tempfile.TemporaryDirectory() as cache:  # Other users cannot enter pytest's temporary folders.
        Path(cache).chmod(0o755)
        Path(cache, "kernels").mkdir(mode)
        monkeypatch.setattr(build, "SOURCES", Path(cache))
        monkeypatch.setenv("EFFICIENTDET_CACHE", cache)
        os.seteuid(user or NOBODY)  # Root can write everywhere.
        try:
            assert not kernels.available()
        finally:
            os.seteuid(user)
    (warning,) = caplog.messages
    assert "Permission denied" in warning and "EFFICIENTDET_CACHE" in warning and "g++" not in warning


def test_a_file_in_place_of_the_folder_gives_one_warning(folder, caplog):
    folder.parent.touch()
    assert not kernels.available()
    (warning,) = caplog.messages
    assert "EFFICIENTDET_CACHE" in warning


@pytest.mark.parametrize("instruction_set", ["DEFAULT", "NO AVX", "SVE256", "VSX"])
def test_other_instruction_sets_neither_compile_nor_warn(instruction_set, folder, monkeypatch, caplog):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instruction_set)
    assert not kernels.available() and not folder.exists() and not caplog.text


def test_preparing_a_network_for_another_device_neither_compiles_nor_warns(monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    network = random_network()
    fuse_for_inference(network)
    apply_activation_checkpointing(network)
    with kernels.disabled():
        network(random_images(2, (96, 64))).logits.sum().backward()
    assert not caplog.text
    network(random_images(2, (96, 64)))
    assert "no-such-compiler was not found" in caplog.text
