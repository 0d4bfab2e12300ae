"""YAML in which every scalar stays the text that was typed: `no`, `010` and `1e-3` are for the reader to interpret."""

import re
from pathlib import Path
from typing import Any, NoReturn

import yaml

from efficientdet.common.files import read_text
from efficientdet.errors import InputError

MAX_BYTES = 1 << 20
MAX_DEPTH = 20
MAX_ALIASES = 100
MAX_VALUES = 50_000  # counting each alias as all that it stands for

_HARMLESS_TAG = re.compile(r"!|tag:yaml.org,2002:(str|int|float|bool|null|seq|map|python/tuple)")
_NO_BREAK_SPACES = re.compile(r"(?:^|[:,-])[ \xa0]+")  # as pasted from a web page
_QUOTED_WINDOWS_PATH = re.compile(r'(?:[:,-] +|\[)"(?:[A-Za-z]:|\.\.?)\\(?!\\)[^"\n]*"')


def read_yaml(path: Path) -> dict[str, Any]:
    """Nested dicts and lists of text."""
    text = _tidied(read_text(path, MAX_BYTES))
    try:
        documents = _Builder(path, text).documents()
    except yaml.MarkedYAMLError as error:
        raise InputError(f"{path}, {_explained(error, text)}") from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"{path}, line {line}: a control character, which YAML does not allow. Delete it.") from error
    except (ValueError, OverflowError) as error:
        raise InputError(f"{path}: a \\U escape is not a character. Put the text in single quotes.") from error
    if len(documents) > 1:
        raise InputError(f"{path}: holds more than one document. Remove the `---` between them.")
    if not documents or not isinstance(documents[0], dict):
        raise InputError(f"{path}: expected lines of `key: value`, with a space after the colon.")
    return documents[0]


def _tidied(text: str) -> str:
    """Mends what means only one thing: tabs that do not indent, no-break spaces, and "C:\\data" in double quotes."""
    lines = []
    for line in re.split(r"\r\n|\r|\n", text):
        line = _NO_BREAK_SPACES.sub(lambda spaces: spaces[0].replace("\xa0", " "), line)
        content = line.lstrip(" \t")
        indent = line[: len(line) - len(content)] if content[:1] not in ("", "#") else ""
        lines.append(indent + content.replace("\t", " "))
    return _QUOTED_WINDOWS_PATH.sub(lambda path: path[0].replace("\\", "\\\\"), "\n".join(lines))


def _explained(error: yaml.MarkedYAMLError, text: str) -> str:
    problem = error.problem or ""
    began_earlier = error.context_mark and ("flow" in (error.context or "") or "expected ':'" in problem)
    mark = error.context_mark if began_earlier else error.problem_mark
    number = mark.line if mark else 0
    line = "".join(text.split("\n")[number : number + 1])
    if line.lstrip(" ").startswith("\t") or "'\\t'" in problem:
        mend = "YAML does not allow tabs for indenting. Use spaces"
    elif "escape" in problem:
        mend = "a backslash in double quotes is an escape. Put the path in single quotes"
    else:
        mend = f"not valid YAML ({problem}). Check its brackets, quotes and indent, and the space after each colon"
    return f"line {number + 1} ({line.strip()[:60]!r}): {mend}."


class _Builder:
    """Builds from the parser's events, so that a limit stops the work as soon as it is passed."""

    def __init__(self, path: Path, text: str) -> None:
        self._path, self._events = path, yaml.parse(text, yaml.BaseLoader)
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # each with its count of values and its height
        self._values = self._aliases = self._deepest = 0

    def documents(self) -> list[Any]:
        found = [self._value(event, 0) for event in self._events if isinstance(event, yaml.NodeEvent)]
        return [document for document in found if document]

    def _refuse(self, event: Any, cause: str) -> NoReturn:
        raise InputError(f"{self._path}, line {event.start_mark.line + 1}: {cause}.")

    def _count(self, event: Any, values: int, depth: int) -> None:
        self._values, self._deepest = self._values + values, max(self._deepest, depth)
        if self._values > MAX_VALUES:
            self._refuse(event, f"more than the limit of {MAX_VALUES:,} values, with aliases spelled out")
        if depth > MAX_DEPTH:
            self._refuse(event, f"nested deeper than the limit of {MAX_DEPTH}")

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        if event.tag is not None and not _HARMLESS_TAG.fullmatch(event.tag):
            self._refuse(event, f"the tag {event.tag[:60]!r} is not read. Write a plain value")
        values_before, deepest_before, self._deepest = self._values, self._deepest, 0
        self._count(event, 1, depth)
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = event.value
            self._count(event, len(value) // 100, depth)  # or aliases could multiply one long text
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not isinstance(item := next(self._events), yaml.SequenceEndEvent):
                value.append(self._value(item, depth + 1))
        else:
            value = self._mapping(depth + 1)
        if event.anchor is not None:
            self._anchors[event.anchor] = value, self._values - values_before, self._deepest - depth
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _alias(self, event: Any, depth: int) -> Any:
        self._aliases += 1
        if self._aliases > MAX_ALIASES:
            self._refuse(event, f"more than the limit of {MAX_ALIASES} aliases")
        if event.anchor not in self._anchors:
            self._refuse(event, f"*{event.anchor[:60]} refers to nothing above it. If it is a name, put it in quotes")
        value, values, height = self._anchors[event.anchor]
        self._count(event, values, depth + height)
        return value

    def _mapping(self, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key, value = self._value(event, depth), self._value(next(self._events), depth)
            if not isinstance(key, str):
                self._refuse(event, "a key must be a plain name")
            if key == "<<":
                for block in value if isinstance(value, list) else [value]:
                    if not isinstance(block, dict):
                        self._refuse(event, "`<<` merges blocks of keys, such as *defaults")
                    merged = block | merged
            elif own.setdefault(key, value) != value:
                self._refuse(event, f"{key[:60]!r} is given twice, with different values. Keep one")
        return merged | own
