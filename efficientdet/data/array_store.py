"""Files of flat arrays in the index cache. They are memory-mapped, so every process shares one copy."""

import hashlib
import json
import mmap
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from efficientdet.common.files import atomic_write
from efficientdet.errors import InputError

DAYS_KEPT_UNUSED = 30
_ALIGNMENT = 64
_DAY = 86400

Contents = tuple[Mapping[str, np.ndarray], Any]  # arrays, and notes that JSON can hold


class ArrayStore:
    """The arrays, then a JSON table of them, then that table's length. It pickles as its path."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        table = json.loads(memory[-8 - int.from_bytes(memory[-8:], "little") : -8])
        self.notes = table["notes"]
        self.arrays = {
            name: np.frombuffer(memory, dtype, int(np.prod(shape)), start).reshape(shape)
            for name, (dtype, shape, start) in table["arrays"].items()
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayStore, (self.path,)


def digest(*parts: object) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            hasher.update(repr((part.dtype.str, part.shape)).encode())
            hasher.update(part.tobytes())
        else:
            hasher.update(ascii(part).encode())
    return hasher.hexdigest()[:32]


def load_or_create(folder: Path, key: str, make: Callable[[], Contents]) -> ArrayStore:
    """What is stored under `key`. Of several processes that ask at once, one makes it and the others wait."""
    path = folder.absolute() / f"{key}.index"
    if stored := _open(path):
        return stored
    try:
        with FileLock(path.with_suffix(".lock")):
            if stored := _open(path):
                return stored
            _write(path, *make())
        _remove_unused(folder)
        return ArrayStore(path)
    except OSError as error:
        raise InputError(
            f"{folder}: cannot keep an index here ({error.strerror}). Give another --cache_dir."
        ) from error


def _open(path: Path) -> ArrayStore | None:
    try:
        stored = ArrayStore(path)
    except (OSError, ValueError, KeyError, TypeError):
        return None  # absent or damaged: it is made again
    with suppress(OSError):  # the cache may be another user's
        path.touch()
    return stored


def _write(path: Path, arrays: Mapping[str, np.ndarray], notes: Any) -> None:
    places = {}
    with atomic_write(path) as file:
        for name, array in arrays.items():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            places[name] = (array.dtype.str, array.shape, file.tell())
            file.write(array.tobytes())
        table = json.dumps({"arrays": places, "notes": notes}).encode()
        file.write(table + len(table).to_bytes(8, "little"))


def _remove_unused(folder: Path) -> None:
    swept, now = folder / "swept", time.time()
    if swept.exists() and swept.stat().st_mtime > now - _DAY:
        return
    swept.touch()
    for path in folder.iterdir():
        with suppress(OSError):  # another process removed it first, or still has it open
            if path.suffix in (".index", ".lock", ".partial") and path.stat().st_mtime < now - DAYS_KEPT_UNUSED * _DAY:
                path.unlink()
