import errno
import os
from pathlib import Path

import pytest

from efficientdet.common.files import keep_old_version, read_text, write_text
from efficientdet.errors import InputError


@pytest.mark.parametrize("bom", ["", "\ufeff"], ids=["no BOM", "BOM"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", ["", "0", "names: [猫, é]\n"])
def test_text_is_read_in_every_unicode_encoding(tmp_path, text, encoding, bom):
    (file := tmp_path / "a.txt").write_bytes((bom + text).encode(encoding))
    assert read_text(file) == text


@pytest.mark.parametrize("bom", [b"", b"\xef\xbb\xbf"], ids=["no BOM", "BOM"])
def test_another_encoding_is_reported_with_its_line(tmp_path, bom):
    (file := tmp_path / "a.txt").write_bytes(bom + "cat\nélan\n".encode("latin-1"))
    with pytest.raises(InputError, match=r"a\.txt, line 2: not UTF-8 text\. Save it as UTF-8"):
        read_text(file)


def test_a_write_waits_for_a_file_that_windows_reports_as_open(tmp_path, monkeypatch):
    def replace_when_closed(source, target):
        if codes:
            error = PermissionError(errno.EACCES, "Access is denied")
            error.winerror = codes.pop()
            raise error
        return replace(source, target)

    codes = [5, 32]
    replace = Path.replace
    monkeypatch.setattr(Path, "replace", replace_when_closed)
    write_text(tmp_path / "a", "new")
    assert not codes and [file.read_text() for file in tmp_path.iterdir()] == ["new"]


@pytest.mark.parametrize("hard_links", [True, False])
def test_the_old_version_is_kept_only_after_a_successful_write(tmp_path, monkeypatch, hard_links):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    file, backup = tmp_path / "file", tmp_path / "backup"
    for text in "123":
        with keep_old_version(file, backup):
            assert text == "1" or file.exists()
            write_text(file, text)
    with pytest.raises(OSError), keep_old_version(file, backup):
        refuse()
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"file": "3", "backup": "2"}
