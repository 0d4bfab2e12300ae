import pytest

from efficientdet.common.files import read_text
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
