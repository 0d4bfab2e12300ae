"""Splitting and joining batches that are tensors, lists, tuples, dicts and dataclasses inside one another.

A tensor's rows and a list's items are the images. Tuples, dicts and dataclasses are structure.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def _parts(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _rebuilt(like: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(like, Mapping):
        return parts
    if isinstance(like, tuple | list):
        return type(like)(*parts.values()) if hasattr(like, "_fields") else type(like)(parts.values())
    result = copy.copy(like)
    for name, part in parts.items():
        object.__setattr__(result, name, part)  # the dataclass may be frozen
    return result


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    parts = _parts(value)
    return value if parts is None else _rebuilt(value, {key: map_tensors(change, part) for key, part in parts.items()})


def _is_batched(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, Tensor) and value.ndim > 0)


def batch_length(value: Any) -> int | None:
    """The length of the first tensor or list."""
    if _is_batched(value):
        return len(value)
    return next((n for n in map(batch_length, (_parts(value) or {}).values()) if n is not None), None)


def take_rows(value: Any, length: int, rows: slice) -> Any:
    """`rows` of each tensor and list that is `length` long. Anything else is for every process."""
    if _is_batched(value) and len(value) == length:
        return value[rows]
    parts = _parts(value)
    return value if parts is None else _rebuilt(value, {key: take_rows(p, length, rows) for key, p in parts.items()})


def join(values: Sequence[Any]) -> Any:
    """Rows and items are put end to end, and tensors of no dimensions are added up."""
    first = values[0]
    if isinstance(first, Tensor):
        return torch.cat(list(values)) if first.ndim else sum(values[1:], first)
    if isinstance(first, list):
        return [item for value in values for item in value]
    if (parts := _parts(first)) is None:
        return first
    every = [_parts(value) or {} for value in values]
    return _rebuilt(first, {key: join([each[key] for each in every]) for key in parts})


def emptied(value: Any) -> Any:
    """What adds nothing in `join`, and still leads a backward pass through `value`'s graph."""
    if isinstance(value, Tensor) and not value.ndim:
        return value * 0
    if _is_batched(value):
        return value[:0]
    parts = _parts(value)
    return value if parts is None else _rebuilt(value, {key: emptied(part) for key, part in parts.items()})
