"""Loading an untrusted file that `torch.save` wrote: no code is run, and damage is detected."""

import re
import zipfile
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, BinaryIO

import torch

from efficientdet.common.console import printable
from efficientdet.config.model_paths import open_weights
from efficientdet.errors import InputError
from efficientdet.weights.legacy_format import LEGACY_MAGIC, load_legacy_format

_ZIP_MAGIC = b"PK\x03\x04"
_FOLDER_FLAG = 0x10

# effdet pickles its command-line arguments, and its score as a NumPy scalar. They are loaded as `InertObject`.
_PLACEHOLDER_GLOBALS = (
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
)


class InertObject:
    """A placeholder for a pickled object. It only stores the object's attributes, in `state`."""

    state: Any = None

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


def safe_load(path: Path) -> Any:
    """Return the contents of `path`: CPU tensors and plain Python values. Nothing in the file is executed."""
    placeholders: list[Any] = [(InertObject, name) for name in _PLACEHOLDER_GLOBALS]
    # The file is opened only once, because a run may replace it between the check and the load.
    with open_weights(path) as file, torch.serialization.safe_globals(placeholders):
        try:
            if file.read(len(LEGACY_MAGIC)) == LEGACY_MAGIC:
                file.seek(0)
                return load_legacy_format(file, dict.fromkeys((*_PLACEHOLDER_GLOBALS, "_codecs.encode"), InertObject))
            file.seek(0)
            _check_integrity(path, file)
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True, mmap=False)
        except (InputError, MemoryError):
            raise
        except Exception as error:  # A damaged file can raise almost any exception in zipfile, pickle or torch.
            match = re.search(r"GLOBAL (\S+)", str(error))
            if isinstance(error, UnpicklingError) and match:
                raise InputError(
                    f"{path}: holds a pickled Python object ({printable(match[1][:80])}), and opening that could run "
                    "code. If you trust the file, open it in its own project and save only the model's state_dict()."
                ) from error
            raise damaged_error(path, "it is truncated or corrupt") from error


def damaged_error(path: Path, reason: str) -> InputError:
    """Return the error for the damaged checkpoint `path`. `reason` says how the damage was noticed."""
    return InputError(f"{path}: the checkpoint is damaged ({reason}). Copy or download it again, or use another.")


def _check_integrity(path: Path, file: BinaryIO) -> None:
    header = file.read(64)
    if not header.startswith(_ZIP_MAGIC):
        raise InputError(f"{path}: not a checkpoint. {_describe_other_file(header)}")
    with zipfile.ZipFile(file) as archive:
        records = archive.infolist()
        names = {record.filename.rpartition("/")[2] for record in records}
        if "data.pkl" not in names or "constants.pkl" in names:
            kind = "a TorchScript program" if "constants.pkl" in names else "a zip archive"
            raise InputError(f"{path}: {kind}, not a checkpoint. Give a .pth file of weights.")
        # torch.load ignores the checksums, and silently skips a record that is marked as a folder.
        has_skipped_data = any(record.file_size and record.external_attr & _FOLDER_FLAG for record in records)
        has_checksums = any(record.CRC for record in records)  # torch.save can be told to write none.
        if has_skipped_data or (has_checksums and archive.testzip() is not None):
            raise damaged_error(path, "a checksum does not match")


def _describe_other_file(header: bytes) -> str:
    if not header:
        return "It is empty: copy or download it again."
    if header.startswith(b"version https://git-lfs"):
        return "It is a Git LFS pointer: run `git lfs pull`."
    if header.lstrip().startswith(b"<"):
        return "It is a web page: download the file itself."
    return "Give a .pth file written by this project, YAED or effdet."
