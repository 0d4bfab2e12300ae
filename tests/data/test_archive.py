import json
import os
import shutil
import signal
import stat
import struct
import subprocess
import sys
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from efficientdet.data.index import archive
from efficientdet.data.index.problems import ProblemList
from efficientdet.errors import InputError
from tests.data import exports as x
from tests.support import cli, environment

DATASET = x.random_dataset()


def make_zip(path, entries, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as file:
        for name, content in entries.items():
            file.writestr(name, content)
    return path


def unpack(path, problems=None):
    cache = path.parent / "cache"
    cache.mkdir(exist_ok=True)
    return archive.unpack_zip(path, cache, ProblemList("") if problems is None else problems)


def files_in(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def assert_refused(path, message):
    with pytest.raises(InputError, match=message):
        unpack(path)
    assert [file for file in (path.parent / "cache").iterdir() if file.suffix != ".lock"] == []


def patch_record(path, signature, offset, layout, *values):
    data = bytearray(path.read_bytes())
    struct.pack_into(layout, data, data.rindex(signature) + offset, *values)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("export", [x.roboflow, x.voc, x.yolo])
@pytest.mark.parametrize("top_folder", [False, True])
def test_a_zip_is_the_same_dataset_as_its_folder(tmp_path, export, top_folder):
    folder = export(tmp_path / "my test export", DATASET)
    where = (tmp_path, folder.name) if top_folder else (folder,)
    zipped = x.opened(Path(shutil.make_archive(tmp_path / "export", "zip", *where)))
    plain = x.opened(folder)
    assert (zipped.classes, zipped.category_ids) == (plain.classes, plain.category_ids)
    for name, split in zipped.splits.items():
        assert x.contents(zipped, name) == x.expected(DATASET[name])
        assert split.fingerprint() == plain.splits[name].fingerprint()


def test_macos_clutter_and_links_are_left_out(tmp_path):
    link = zipfile.ZipInfo("set/link")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    entries = {"set/": "", "set/a.txt": "a", "set\\sub\\b.txt": "b", link: "..", ".DS_Store": "", "set/._a.txt": ""}
    problems = ProblemList("")
    folder = unpack(make_zip(tmp_path / "a.zip", entries | {"__MACOSX/set/._a.txt": ""}), problems)
    assert files_in(folder) == {"a.txt": b"a", "sub/b.txt": b"b"}
    assert [(each.kind, each.records) for each in problems] == [("archive_link", ("set/link",))]


def test_a_top_folder_that_names_a_split_stays(tmp_path):
    assert list(files_in(unpack(make_zip(tmp_path / "a.zip", {"valid/a.txt": "a"})))) == ["valid/a.txt"]


@pytest.mark.parametrize(
    ("stored", "has_unicode_field", "expected"),
    [
        ("猫.jpg".encode(), False, "猫.jpg"),
        ("猫.jpg".encode("gbk"), True, "猫.jpg"),
        (b"caf\x82.jpg", False, "café.jpg"),
    ],
)
def test_names_without_the_utf8_flag(tmp_path, stored, has_unicode_field, expected):
    info = zipfile.ZipInfo("Q" * len(stored))
    if has_unicode_field:
        field = struct.pack("<BL", 1, zlib.crc32(stored)) + expected.encode()
        info.extra = struct.pack("<HH", 0x7075, len(field)) + field
    path = make_zip(tmp_path / "a.zip", {info: "a"})
    path.write_bytes(path.read_bytes().replace(info.filename.encode(), stored))
    problems = ProblemList("")
    assert list(files_in(unpack(path, problems))) == [expected]
    assert bool(problems) == (expected == "café.jpg")


@pytest.mark.parametrize("name", ["../out.txt", "a/../../../out.txt", "..\\..\\out.txt"])
def test_an_entry_cannot_leave_the_folder(tmp_path, name):
    assert_refused(make_zip(tmp_path / "a.zip", {"fine.txt": "", name: "out"}), "points outside")
    assert not list(tmp_path.rglob("out.txt"))


def test_an_absolute_path_stays_inside_the_folder(tmp_path):
    folder = unpack(make_zip(tmp_path / "a.zip", {"a.txt": "", str(tmp_path / "out.txt"): "out"}))
    assert [file.is_relative_to(folder) for file in tmp_path.rglob("out.txt")] == [True]


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"MAX_ENTRIES": 3}, "limit of 3 files and folders"),
        ({"MAX_ENTRIES": 7}, "limit of 7 files and folders"),  # Only the folders exceed it.
        ({"MAX_UNPACKED_BYTES": 399_999}, "limit of 399,999 bytes when unpacked"),
        ({"ANY_RATIO_BYTES": 1000}, "100 times its own size"),
        ({"MAX_DIRECTORY_BYTES": 100}, "limit of 100 bytes in its list of files"),
        ({"MAX_PATH_PARTS": 1}, "limit of 1 levels"),
    ],
)
def test_limits(tmp_path, monkeypatch, limits, message):
    path = make_zip(tmp_path / "a.zip", {f"{number}/a.txt": bytes(100_000) for number in range(4)})
    patch_record(path, b"PK\x05\x06", 8, "<HH", 1, 1)  # The header claims that there is one entry.
    for name, value in limits.items():
        monkeypatch.setattr(archive, name, value)
    assert_refused(path, message)


@pytest.mark.parametrize(
    ("offset", "layout", "value", "message"),
    [
        (24, "<L", 10, "damaged one .Bad CRC"),  # The entry is larger than it claims.
        (24, "<L", 200_000, "shorter than its declared size"),
        (24, "<L", 4_000_000_000, "100 times its own size"),
        (42, "<L", 4_000_000, "damaged one"),
        (8, "<H", 1, "is encrypted"),
    ],
)
def test_false_headers_and_encryption(tmp_path, offset, layout, value, message):
    path = make_zip(tmp_path / "a.zip", {"first.txt": "a", "a.txt": bytes(100_000)})
    assert_refused(patch_record(path, b"PK\x01\x02", offset, layout, value), message)


def test_archives_that_cannot_be_used(tmp_path):
    path = tmp_path / "a.zip"
    assert_refused(make_zip(path, {}), "holds no files")
    assert_refused(make_zip(path, {"a": "a"}, zipfile.ZIP_BZIP2), "another method than deflate")
    for names in (("a", "a/b"), ("a/b", "a"), ("a", "a/b/c")):
        assert_refused(make_zip(path, dict.fromkeys(names, "")), "entry 'a.*' clashes with another.*Rename one")
    assert_refused(make_zip(path, {"a" * 300: ""}), "cannot be unpacked")
    path.write_bytes(make_zip(path, {"a": "a"}).read_bytes()[:-30])
    assert_refused(path, "Download or export it again")
    with pytest.raises(InputError, match=r"only \.zip archives are read"):
        x.opened(x.write(tmp_path / "a.tar.gz", "a"))


def test_any_changed_byte_gives_the_same_contents_or_a_message(tmp_path):
    original = make_zip(tmp_path / "a.zip", {"a.txt": "a" * 50, "é/b.txt": "b"}).read_bytes()
    rng = np.random.default_rng(0)
    for position in range(len(original)):
        data = bytearray(original)
        data[position] ^= int(rng.integers(1, 256))
        (tmp_path / "a.zip").write_bytes(data)
        try:
            assert set(files_in(unpack(tmp_path / "a.zip")).values()) <= {b"a" * 50, b"b"}
        except InputError as error:
            assert "a.zip" in str(error)


def test_it_is_unpacked_once_and_again_if_it_changed_or_the_copy_is_damaged(tmp_path, monkeypatch):
    writes = []
    write_members = archive._write_members
    monkeypatch.setattr(archive, "_write_members", lambda *args: writes.append(write_members(*args)))
    path = make_zip(tmp_path / "a.zip", {f"{number}.txt": "old" for number in range(50)})
    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(unpack, [path] * 4))
    assert (len(writes), len(files_in(folder))) == (1, 50)
    (folder / "7.txt").write_text("")
    assert files_in(unpack(path))["7.txt"] == b"old"
    os.utime(folder, (0, 0))
    assert files_in(unpack(make_zip(path, {"7.txt": "new"}))) == {"7.txt": b"new"}
    assert not folder.exists(), "an archive that has long been unused is removed"


KILLED_WHILE_UNPACKING = """
import os, signal, sys
from pathlib import Path
from efficientdet.data.index import archive
from efficientdet.data.index import problems
archive.Progress.advance = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
archive.unpack_zip(Path(sys.argv[1]), Path(sys.argv[2]), problems.ProblemList(""))
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_killed_process_leaves_nothing_that_is_used(tmp_path):
    path = make_zip(tmp_path / "a.zip", {"a.txt": "a", "b.txt": "b"})
    (tmp_path / "cache").mkdir()
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_UNPACKING, path, tmp_path / "cache"], env=environment())
    assert killed.returncode == -signal.SIGKILL and list(tmp_path.glob("cache/*.partial/a.txt"))
    assert files_in(unpack(path)) == {"a.txt": b"a", "b.txt": b"b"}
    assert not list(tmp_path.glob("cache/*.partial"))


def test_check_takes_a_zip(tmp_path):
    path = shutil.make_archive(tmp_path / "export", "zip", x.roboflow(tmp_path / "set", DATASET))
    assert json.loads(cli("check", "--data", path, "--json").stdout)["splits"]["train"]["images"] == 8


def test_the_drawn_images_of_predict_are_not_read_from_a_zip_or_through_their_annotation_file(tmp_path):
    folder = x.write_coco(tmp_path / "out", x.merged(DATASET), "annotations.coco.json", "")
    x.write(folder / "predictions.json", "[]")
    for path in (folder / "annotations.coco.json", Path(shutil.make_archive(tmp_path / "out", "zip", folder))):
        with pytest.raises(InputError, match="boxes drawn on them"):
            x.opened(path)
