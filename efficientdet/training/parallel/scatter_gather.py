"""Splitting a nested batch between the ranks, and joining their outputs.

The rows of a tensor and the items of a list are the images. Tuples, dicts and dataclasses only give structure.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def _children(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _rebuild(like: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(like, Mapping):
        return parts
    if isinstance(like, tuple | list):
        return type(like)(*parts.values()) if hasattr(like, "_fields") else type(like)(parts.values())
    result = copy.copy(like)
    for name, part in parts.items():
        object.__setattr__(result, name, part)  # The dataclass may be frozen.
    return result


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Return `value` with `function` applied to every tensor in it."""
    if isinstance(value, Tensor):
        return function(value)
    parts = _children(value)
    return (
        value if parts is None else _rebuild(value, {key: map_tensors(function, part) for key, part in parts.items()})
    )


def _is_batched(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, Tensor) and value.ndim > 0)


def batch_size_of(value: Any) -> int | None:
    """Return the length of the first tensor or list in `value`."""
    if _is_batched(value):
        return len(value)
    return next((n for n in map(batch_size_of, (_children(value) or {}).values()) if n is not None), None)


def scatter(value: Any, batch_size: int, rows: slice) -> Any:
    """Select `rows` of every tensor and list in `value` whose length is `batch_size`. The rest is left whole."""
    if _is_batched(value) and len(value) == batch_size:
        return value[rows]
    parts = _children(value)
    return value if parts is None else _rebuild(value, {key: scatter(p, batch_size, rows) for key, p in parts.items()})


def gather(values: Sequence[Any]) -> Any:
    """Join the `values` of all ranks: concatenate tensors and lists, and add scalar tensors."""
    first = values[0]
    if isinstance(first, Tensor):
        return torch.cat(list(values)) if first.ndim else sum(values[1:], first)
    if isinstance(first, list):
        return [item for value in values for item in value]
    parts = _children(first)
    if parts is None:
        return first
    per_rank = [_children(value) or {} for value in values]
    return _rebuild(first, {key: gather([each[key] for each in per_rank]) for key in parts})


def zero_contribution(value: Any) -> Any:
    """Return `value` without its rows and with its scalars zeroed. A backward pass still goes through its graph."""
    if isinstance(value, Tensor) and not value.ndim:
        return value * 0
    if _is_batched(value):
        return value[:0]
    parts = _children(value)
    return value if parts is None else _rebuild(value, {key: zero_contribution(part) for key, part in parts.items()})
