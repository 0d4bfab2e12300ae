"""Opening a file that `torch.save` wrote, without trusting it."""

import re
import zipfile
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, BinaryIO

import torch

from efficientdet.common.console import printable
from efficientdet.errors import InputError
from efficientdet.weights.paths import open_weights

_ZIP_START = b"PK\x03\x04"
_OLD_FORMAT_START = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"  # the only format before torch 1.6
_FOLDER_FLAG = 0x10


class InertObject:
    """Stands in for a pickled object, and only keeps its attributes."""

    state: Any = None

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


# effdet pickles its flags, and its score as a NumPy number.
_STAND_INS: list[Any] = [
    (InertObject, name)
    for name in ("argparse.Namespace", "numpy.dtype", "numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")
]


def safe_load(path: Path) -> Any:
    """The file's tensors and plain values. Nothing in it is executed."""
    # Opened once, as a run may replace the file between the check and the load.
    with open_weights(path) as file, torch.serialization.safe_globals(_STAND_INS):
        try:
            _verify(path, file)
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True, mmap=False)
        except (InputError, MemoryError):
            raise
        except Exception as error:  # damage surfaces as almost any exception of zipfile, pickle or torch
            if isinstance(error, UnpicklingError) and (needed := re.search(r"GLOBAL (\S+)", str(error))):
                raise InputError(
                    f"{path}: holds a pickled Python object ({printable(needed[1][:80])}), and opening that could run "
                    "code. If you trust the file, open it in its own project and save only the model's state_dict()."
                ) from error
            raise damaged_error(path, "it is cut off or garbled") from error


def damaged_error(path: Path, sign: str) -> InputError:
    return InputError(f"{path}: the checkpoint is damaged ({sign}). Copy or download it again, or use another.")


def _verify(path: Path, file: BinaryIO) -> None:
    start = file.read(64)
    if start.startswith(_OLD_FORMAT_START):
        return
    if not start.startswith(_ZIP_START):
        raise InputError(f"{path}: not a checkpoint. {_what_instead(start)}")
    with zipfile.ZipFile(file) as archive:
        records = archive.infolist()
        names = {record.filename.rpartition("/")[2] for record in records}
        if "data.pkl" not in names or "constants.pkl" in names:
            kind = "a TorchScript program" if "constants.pkl" in names else "a zip archive"
            raise InputError(f"{path}: {kind}, not a checkpoint. Name a .pth file of weights.")
        # torch reads neither the checksums nor a record that is marked as a folder, and reports neither.
        hidden = any(record.file_size and record.external_attr & _FOLDER_FLAG for record in records)
        has_checksums = any(record.CRC for record in records)  # torch can be told to write none
        if hidden or (has_checksums and archive.testzip() is not None):
            raise damaged_error(path, "a checksum does not match")


def _what_instead(start: bytes) -> str:
    if not start:
        return "It is empty: copy or download it again."
    if start.startswith(b"version https://git-lfs"):
        return "It is a Git LFS pointer: run `git lfs pull`."
    if start.lstrip().startswith(b"<"):
        return "It is a web page: download the file itself."
    return "Name a .pth file written by this project, YAED or effdet."
