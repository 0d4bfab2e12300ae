"""Reading text in any Unicode encoding, writing files atomically, and finding the cache folder."""

import errno
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from efficientdet.errors import InputError


def read_text(path: Path, max_bytes: int | None = None) -> str:
    """Return the text of `path`: UTF-8, UTF-16 or UTF-32, with or without a byte order mark (BOM).

    Raises:
        InputError: The file cannot be read or decoded, or is larger than `max_bytes`.
    """
    try:
        with path.open("rb") as file:
            raw = file.read(-1 if max_bytes is None else max_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from error
    if max_bytes is not None and len(raw) > max_bytes:
        raise InputError(f"{path}: larger than the limit of {max_bytes:,} bytes. Is it the right file?")
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not {error.encoding.upper()} text. Save it as UTF-8.") from error


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` once it is fully on disk. A failure leaves `path` unchanged."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":  # The rename survives a power failure only after the folder is synced.
        _sync_folder(path.parent)


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    """Turn an OSError inside the `with` block into an InputError about `path`, which comes from `--output`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror or error}). Choose another --output.") from error


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with atomic_write(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))


def remove_partial_files(folder: Path) -> None:
    """Delete the files that a killed `atomic_write` left in `folder`. No other process may be writing there."""
    for partial in folder.glob(".*.partial"):
        partial.unlink()


def make_folder(folder: Path) -> Path:
    """Create `folder` and its parents if necessary, and return it. Raise InputError if that fails."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: cannot create this folder ({error.strerror}). Choose another.") from error
    return folder


def default_cache_dir() -> Path:
    """Return $EFFICIENTDET_CACHE, or `efficientdet` in the user's cache folder."""
    home = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or Path.home() / ".cache"
    return Path(os.environ.get("EFFICIENTDET_CACHE") or Path(home) / "efficientdet")


def cache_folder(cache_dir: Path | None, kind: str) -> Path:
    """Create and return the subfolder `kind` of `cache_dir`, or of the default cache folder."""
    return make_folder((cache_dir or default_cache_dir()) / kind)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)
