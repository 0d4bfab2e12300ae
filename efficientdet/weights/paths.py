"""Finding and opening the file that a model path names. This does not import torch, so a typo is reported at once."""

import os
from pathlib import Path
from typing import BinaryIO

from efficientdet.errors import InputError

# The checkpoints in a run folder.
LAST = "last.pth"
BEST = "best.pth"

EXPORT_FORMATS = ("onnx", "tflite", "pt2")  # also the suffixes of their files


def resolve_model_path(path: Path, allow_pickle: bool = False) -> Path:
    """Return the readable checkpoint or export that `path` names. A run folder means its best.pth.

    A .pt2 program is refused unless `allow_pickle` is set.
    """
    if os.path.isdir(path):  # noqa: PTH112  (Path.is_dir raises on a long name)
        if os.path.exists(path / LAST) and not os.path.exists(path / BEST):  # noqa: PTH110
            raise InputError(f"{path} has not been validated yet, so it has no {BEST}. Give {path / LAST}.")
        path = path / BEST
    elif export_format(path) == "pt2" and not allow_pickle:
        raise InputError(f"{path}: loading a .pt2 program can run code, so it is not read. Give its checkpoint.")
    open_weights(path).close()
    return path


def export_format(path: Path) -> str:
    """Return the one of `EXPORT_FORMATS` that is the suffix of `path`, or "" for a checkpoint."""
    suffix = path.suffix.lower()[1:]
    return suffix if suffix in EXPORT_FORMATS else ""


def open_weights(path: Path) -> BinaryIO:
    """Open `path` for reading, or raise an InputError that says why it cannot be opened."""
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give a checkpoint, such as {path / BEST}.")
        return path.open("rb")
    except FileNotFoundError:
        raise InputError(f"{path}: there is no such file. Check the path.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from error
