"""Parsing JSON with clear errors, and taking values from a document whose structure cannot be trusted."""

import json
from pathlib import Path
from typing import Any

from efficientdet.data.formats.raw_annotations import parse_number
from efficientdet.errors import InputError

JsonObject = dict[str, Any]


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    """Parse `text`, which starts at line `first_line` of the file `path`. Raise InputError if it is invalid."""
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        position = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise InputError(f"{path}, {position}: {_describe_syntax_error(error)}. Export it again.") from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}: the JSON is nested too deeply, or has a number that is too long.") from error


def as_objects(value: Any, path: Path, what: str) -> list[JsonObject]:
    """Return the objects in the list `value`, which is `what` in the file `path`. Null counts as an empty list."""
    entries = value or []
    if not isinstance(entries, list):
        raise InputError(f"{path}: {what} must be a list. Export the dataset again.")
    for position, entry in enumerate(entries, 1):
        if not isinstance(entry, dict) and entry is not None:
            raise InputError(f"{path}: entry {position} of {what} is {entry!r:.60}, not a JSON object.")
    return [entry for entry in entries if entry]


def as_object(value: Any) -> JsonObject:
    """Return `value` if it is a JSON object, and otherwise an empty one."""
    return value if isinstance(value, dict) else {}


def first_value(entry: JsonObject, *keys: str) -> Any:
    """Return the value of the first of `keys` that is in `entry` and not null."""
    return next((entry[key] for key in keys if entry.get(key) is not None), None)


def numbers_of(entry: Any, *keys: str) -> list[float]:
    """Return the numbers under `keys` in the JSON object `entry`, with NaN for each that is missing."""
    return [parse_number(as_object(entry).get(key)) for key in keys]


def flatten_numbers(value: Any, depth: int = 3) -> list[float]:
    """Return the numbers in `value`, a list nested at most `depth` deep, with NaN for anything else."""
    if isinstance(value, list) and depth:
        return [number for item in value for number in flatten_numbers(item, depth - 1)]
    return [parse_number(value)]


def _describe_syntax_error(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].strip()
    if not before and not after:
        return "the file is empty"
    if error.msg.startswith("Unterminated") or (len(after) < 8 and not after.endswith(("}", "]"))):
        return "the JSON is cut off"
    if before.endswith(",") and after.startswith(("}", "]")):
        return "not valid JSON (a comma before a closing bracket)"
    return f"not valid JSON ({error.msg}, at {after[:20]!r})"
