"""Image and category ids, which tools write as numbers in one place and as text in another."""

import re
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

import numpy as np

Id = int | str

EXCLUDED, UNKNOWN = -1, -2
_WHOLE_NUMBER = re.compile(r"([+-]?\d{1,100})(?:\.0*)?")


def as_id(value: object) -> Id | None:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, float):
        return str(value)
    return value if isinstance(value, int | str) and not isinstance(value, bool) else None


def _loosely(value: Id | None) -> Id | None:
    if not isinstance(value, str):
        return value
    number = _WHOLE_NUMBER.fullmatch(value.strip())
    return int(number[1]) if number else value.strip()


def lookup_ids(known: Iterable[tuple[Id, int]], wanted: Sequence[object]) -> np.ndarray:
    """The number that `known` gives each wanted id, or UNKNOWN. Failing an exact match, "3" and "03" match 3."""
    exact: dict[Any, int] = dict(known)
    try:
        found = np.fromiter(map(exact.get, wanted, repeat(UNKNOWN)), np.int64, len(wanted))
    except TypeError:  # a list or an object in the place of an id
        return lookup_ids(exact.items(), [as_id(each) for each in wanted])
    if (found == UNKNOWN).any():
        loose: dict[Id | None, int] = {}
        for key, number in exact.items():
            if loose.setdefault(_loosely(key), number) != number:
                loose[_loosely(key)] = UNKNOWN
        for place in np.flatnonzero(found == UNKNOWN).tolist():
            found[place] = loose.get(_loosely(as_id(wanted[place])), UNKNOWN)
    return found


def pack_texts(texts: Iterable[str]) -> np.ndarray:
    return np.array([text.encode("utf-8", "surrogatepass") for text in texts], np.bytes_)


def unpack_text(packed: bytes) -> str:
    return packed.decode("utf-8", "surrogatepass")


def pack_ids(ids: Iterable[Id]) -> np.ndarray:
    return pack_texts(f"'{each}'" if isinstance(each, str) else str(each) for each in ids)


def unpack_id(packed: bytes) -> Id:
    return unpack_text(packed)[1:-1] if packed.startswith(b"'") else int(packed)
