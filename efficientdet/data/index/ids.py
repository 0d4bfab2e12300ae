"""Image and category ids. Labeling tools write the same id as a number in one place and as a string in another."""

import re
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

import numpy as np

Id = int | str

# In place of an index or a label: the annotations have this id but it is not used, or they do not have it.
EXCLUDED, UNKNOWN = -1, -2
_INTEGER = re.compile(r"([+-]?\d{1,100})(?:\.0*)?")


def as_id(value: object) -> Id | None:
    """Convert a JSON `value` to an id, or return None if it cannot be one."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else str(value)
    return value if isinstance(value, int | str) and not isinstance(value, bool) else None


def lookup_ids(table: Iterable[tuple[Id, int]], ids: Sequence[object]) -> np.ndarray:
    """Return the (len(ids),) int64 values of `ids` in the (id, value) pairs of `table`, or UNKNOWN.

    If there is no exact match, "3" and "03" match 3.
    """
    exact: dict[Any, int] = dict(table)
    try:
        values = np.fromiter(map(exact.get, ids, repeat(UNKNOWN)), np.int64, len(ids))
    except TypeError:  # An id is a JSON list or object.
        return lookup_ids(exact.items(), [as_id(each) for each in ids])
    if (values == UNKNOWN).any():
        normalized: dict[Id | None, int] = {}
        for key, value in exact.items():
            if normalized.setdefault(_normalize_id(key), value) != value:
                normalized[_normalize_id(key)] = UNKNOWN
        for i in np.flatnonzero(values == UNKNOWN).tolist():
            values[i] = normalized.get(_normalize_id(as_id(ids[i])), UNKNOWN)
    return values


def pack_texts(texts: Iterable[str]) -> np.ndarray:
    """Return `texts` as an array of UTF-8 byte strings, which can be memory-mapped."""
    return np.array([text.encode("utf-8", "surrogatepass") for text in texts], np.bytes_)


def unpack_text(packed: bytes) -> str:
    """Decode `packed`, one element of the result of `pack_texts`."""
    return packed.decode("utf-8", "surrogatepass")


def pack_ids(ids: Iterable[Id]) -> np.ndarray:
    """Return `ids` as an array of byte strings. String ids are quoted, so that their type is kept."""
    return pack_texts(f"'{each}'" if isinstance(each, str) else str(each) for each in ids)


def unpack_id(packed: bytes) -> Id:
    """Decode `packed`, one element of the result of `pack_ids`."""
    return unpack_text(packed)[1:-1] if packed.startswith(b"'") else int(packed)


def _normalize_id(value: Id | None) -> Id | None:
    if not isinstance(value, str):
        return value
    match = _INTEGER.fullmatch(value.strip())
    return int(match[1]) if match else value.strip()
