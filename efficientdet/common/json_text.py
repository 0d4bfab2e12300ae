"""Formatting JSON documents for people and for programs."""

import json


def format_json(value: object, indent: str = "") -> str:
    """Return `value` as indented JSON, with each list of numbers on one line. Later lines start with `indent`.

    With a line for every number, the confusion matrix of a thousand classes would take seconds and many megabytes.
    """
    inner = indent + "  "
    if isinstance(value, dict) and value:
        items = [f"{inner}{json.dumps(str(key))}: {format_json(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(items) + f"\n{indent}}}"
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
        return "[\n" + ",\n".join(inner + format_json(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value)
