"""Which file a model's path means. Nothing here imports torch, so that a slip is refused at once."""

import os
from pathlib import Path
from typing import BinaryIO

from efficientdet.errors import InputError

LAST, BEST = "last.pth", "best.pth"  # in a run's folder


def model_file(path: Path) -> Path:
    """The readable checkpoint or .onnx file that `path` names. A run's folder stands for its best weights."""
    if os.path.isdir(path):  # noqa: PTH112  (Path.is_dir raises on a long name)
        if os.path.exists(path / LAST) and not os.path.exists(path / BEST):  # noqa: PTH110
            raise InputError(f"{path} has not been validated yet, so it has no {BEST}. Give {path / LAST}.")
        path = path / BEST
    elif path.suffix.lower() == ".pt2":
        raise InputError(f"{path}: loading a .pt2 program can run code, so it is not read. Give its checkpoint.")
    open_weights(path).close()
    return path


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def open_weights(path: Path) -> BinaryIO:
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a checkpoint, such as {path / BEST}.")
        return path.open("rb")
    except FileNotFoundError:
        raise InputError(f"{path}: there is no such file. Check the path.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from error
