"""The files of the index cache: NumPy arrays that are memory-mapped, so that all processes share one copy."""

import hashlib
import json
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from efficientdet.common.files import atomic_write, cache_error, write_text

MAX_UNUSED_DAYS = 30
_SECONDS_PER_DAY = 86400

StoreContents = tuple[Mapping[str, np.ndarray], Any]  # named arrays, and metadata that JSON can hold


class ArrayStore:
    """One cache entry, opened from `path`. It pickles as that path.

    `KEY.index` is a JSON file with the metadata and the names of the arrays. Each array is in `KEY.NAME.npy`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        names, self.metadata = json.loads(path.read_bytes())
        self.arrays = {name: np.asarray(np.load(_array_file(path, name), mmap_mode="r")) for name in names}

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayStore, (self.path,)


def digest(*parts: object) -> str:
    """Return a hash of `parts`, which are arrays or objects with a stable repr."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            hasher.update(repr((part.dtype.str, part.shape)).encode())
            hasher.update(part.tobytes())
        else:
            hasher.update(ascii(part).encode())
    return hasher.hexdigest()[:32]


def load_or_create(folder: Path, key: str, create: Callable[[], StoreContents]) -> ArrayStore:
    """Open the entry `key` in `folder`. If it is missing or damaged, one process calls `create` and the others wait."""
    path = folder.absolute() / f"{key}.index"
    if store := _try_open(path):
        return store
    try:
        with FileLock(path.with_suffix(".lock")):
            if store := _try_open(path):
                return store
            _write(path, *create())
        _remove_unused(folder)
        return ArrayStore(path)
    except OSError as error:
        raise cache_error(folder, "cannot write the dataset index here", error) from error


def _array_file(path: Path, name: str) -> Path:
    return path.with_suffix(f".{name}.npy")


def _try_open(path: Path) -> ArrayStore | None:
    try:
        store = ArrayStore(path)
    except (OSError, EOFError, ValueError, TypeError):  # It is missing or damaged.
        return None
    with suppress(OSError):  # The cache may belong to another user.
        for file in (path, *(_array_file(path, name) for name in store.arrays)):
            file.touch()
    return store


def _write(path: Path, arrays: Mapping[str, np.ndarray], metadata: Any) -> None:
    for name, array in arrays.items():
        with atomic_write(_array_file(path, name)) as file:
            np.save(file, array)
    write_text(path, json.dumps([list(arrays), metadata]))  # This comes last, because it makes the entry visible.


def _remove_unused(folder: Path) -> None:
    """Delete the entries that nothing has opened for MAX_UNUSED_DAYS. This runs at most once per day."""
    marker = folder / "swept"
    if marker.exists() and age_in_days(marker) < 1:
        return
    try:
        marker.touch()
    except PermissionError:  # In a shared cache, the user who created the marker does the cleaning.
        return
    for path in folder.iterdir():
        with suppress(OSError):  # Another process removed it first, or still has it open.
            if path.suffix in (".index", ".npy", ".lock", ".partial") and age_in_days(path) > MAX_UNUSED_DAYS:
                path.unlink()


def age_in_days(path: Path) -> float:
    """Return the time since `path` was last written or touched."""
    return (time.time() - path.stat().st_mtime) / _SECONDS_PER_DAY
