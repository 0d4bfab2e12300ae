"""Finding and opening the file that a model path names. This does not import torch, so a typo is reported at once."""

import os
import re
from pathlib import Path
from typing import BinaryIO

from efficientdet.config.export_formats import EXPORT_FORMATS
from efficientdet.errors import InputError

# The checkpoints in a run folder.
LAST = "last.pth"
BEST = "best.pth"
METRICS = "metrics.jsonl"  # its log of validations
BUNDLE_SCRIPT = "detector.py"


def resolve_model_path(path: Path, allow_pickle: bool = False) -> Path:
    """Return the readable checkpoint or export that `path` names. A run means its best.pth, and a bundle its model.

    An export that can run code, such as a .pt2 program, is refused unless `allow_pickle` is set.
    """
    if os.path.isdir(path):  # noqa: PTH112  (Path.is_dir raises on a long name)
        path = _model_of_folder(path)
    if can_run_code(path) and not allow_pickle:
        raise InputError(
            f"{path}: loading a {path.suffix} program can run code, so it is not read. Give its checkpoint."
        )
    open_weights(path).close()
    return path


def best_of_run(path: Path) -> Path:
    """Return the best.pth of the run folder `path`. Any other path is returned as it is."""
    return path / BEST if os.path.exists(path / BEST) else path  # noqa: PTH110


def _model_of_folder(folder: Path) -> Path:
    if (best := best_of_run(folder)) != folder:
        return best
    if os.path.exists(folder / LAST):  # noqa: PTH110
        raise InputError(f"{folder} has not been validated yet, so it has no {BEST}. Give {folder / LAST}.")
    return bundled_model(folder) or folder / BEST


def bundled_model(folder: Path) -> Path | None:
    """Return the model that the detector.py in `folder` runs, or None if `folder` is not a bundle."""
    if not os.path.isfile(folder / BUNDLE_SCRIPT):  # noqa: PTH113  (Path.is_file raises on a long name)
        return None
    with open_weights(folder / BUNDLE_SCRIPT) as file:
        match = re.search(rb'^MODEL_FILE = "([\w.-]+)"', file.read(), re.MULTILINE)
    return folder / match[1].decode() if match else None


def export_format(path: Path) -> str:
    """Return the one of `EXPORT_FORMATS` that is the suffix of `path`, or "" for a checkpoint."""
    suffix = path.suffix.lower()[1:]
    return suffix if suffix in EXPORT_FORMATS else ""


def can_run_code(path: Path) -> bool:
    """Return whether `path` is an export that can run any code when it is loaded."""
    return bool(export_format(path)) and EXPORT_FORMATS[export_format(path)].can_run_code


def open_weights(path: Path) -> BinaryIO:
    """Open `path` for reading, or raise an InputError that says why it cannot be opened."""
    try:
        if path.is_dir():
            example = path / (LAST if (path / LAST).exists() else BEST)
            raise InputError(f"{path} is a folder. Give a checkpoint, such as {example}.")
        return path.open("rb")
    except FileNotFoundError:
        raise InputError(f"{path}: there is no such file. Check the path.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from error
