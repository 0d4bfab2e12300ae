"""Reading YAML safely. Every scalar stays a string, so the caller decides what `no`, `010` and `1e-3` mean."""

import re
from pathlib import Path
from typing import Any, NoReturn

import yaml

from efficientdet.common.files import read_text
from efficientdet.errors import InputError

MAX_BYTES = 1 << 20
MAX_DEPTH = 20
MAX_ALIASES = 100
MAX_VALUES = 50_000  # after expanding aliases

_HARMLESS_TAG = re.compile(r"!|tag:yaml.org,2002:(str|int|float|bool|null|seq|map|python/tuple)")
_TAB = re.compile(r"(^ *\t[ \t]*)(?=[^\s#])|\t", re.MULTILINE)  # The group is an indentation.
# It looks like the space that separates tokens, but YAML makes it part of an unquoted value.
_NO_BREAK_SEPARATOR = re.compile(r"(?:^-?|:)\xa0")
_QUOTED_WINDOWS_PATH = re.compile(r'(?:[:,-] +|\[)"(?:[A-Za-z]:|\.\.?)\\(?!\\)[^"\r\n]*"')


def read_yaml(path: Path) -> dict[str, Any]:
    """Read the YAML mapping in `path` as nested dicts and lists of strings. Raise InputError if it is invalid."""
    return parse_yaml(read_text(path, MAX_BYTES), path)


def parse_yaml(text: str, path: Path) -> dict[str, Any]:
    """Do what `read_yaml` does, for `text` that comes from the file `path`."""
    text = _TAB.sub(lambda tab: tab[1] or " ", text)  # YAML allows a tab between tokens, but PyYAML does not.
    text = _QUOTED_WINDOWS_PATH.sub(lambda path: path[0].replace("\\", "\\\\"), text)
    try:
        documents = [document for document in yaml.load_all(text, _LimitedLoader) if document]
    except InputError as error:
        raise InputError(f"{path}, {error}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # The last two come from an invalid \U escape.
        cause = str(error).replace('in "<unicode string>", ', "").replace("\xa0", "<no-break space>")
        raise InputError(
            f"{path}: not valid YAML. Indent with spaces, put a space after each colon, and put a Windows path in "
            f"single quotes.\n{cause}"
        ) from error
    if len(documents) > 1:
        raise InputError(f"{path}: contains more than one document. Remove the `---` between them.")
    if not documents or not isinstance(documents[0], dict):
        raise InputError(f"{path}: expected lines of `key: value`, with a space after the colon.")
    return documents[0]


class _LimitedLoader(yaml.BaseLoader):
    """PyYAML's loader of plain text, with limits, merge keys (`<<`) and a check for duplicate keys.

    The limits are checked while the nodes are composed, so that a huge or malicious file is rejected early.
    """

    _depth = _num_values = _num_aliases = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            self._check_alias(event)
        elif event.tag is not None and not _HARMLESS_TAG.fullmatch(event.tag):
            _fail(event, f"the tag {event.tag[:60]!r} is not supported. Write a plain value")
        else:
            self._count(event, getattr(event, "value", ""), self._depth)
            self.anchors.pop(event.anchor, None)  # YAML allows an anchor to be redefined, but PyYAML does not.
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_scalar(self, node: Any) -> Any:
        if node.style is None and _NO_BREAK_SEPARATOR.search(node.value):
            _fail(node, "a no-break space, as in text from a web page. Replace it with a space")
        return super().construct_scalar(node)

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        explicit: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key, value = self.construct_object(key_node), self.construct_object(value_node)
            if not isinstance(key, str):
                _fail(key_node, "a key must be a plain name")
            if key == "<<":
                for block in value if isinstance(value, list) else [value]:
                    if not isinstance(block, dict):
                        _fail(key_node, "`<<` can only merge mappings, such as *defaults")
                    merged = block | merged
            elif explicit.setdefault(key, value) != value:
                _fail(key_node, f"{key[:60]!r} is given twice, with different values. Keep one")
        return merged | explicit

    def _check_alias(self, event: Any) -> None:
        self._num_aliases += 1
        if self._num_aliases > MAX_ALIASES:
            _fail(event, f"more than the limit of {MAX_ALIASES} aliases")
        node = self.anchors.get(event.anchor)
        if node is None or node.end_mark is None:  # A node that has not ended yet would contain itself.
            _fail(event, f"*{event.anchor[:60]} refers to nothing above it. If it is a name, put it in quotes")
        self._count(event, node.value, self._depth)

    def _count(self, event: Any, content: str | list[Any], depth: int) -> None:
        """Count a node and its descendants. `content` is its text, its child nodes, or its (key, value) node pairs."""
        # A long text counts as many values. Otherwise, aliases could multiply it.
        self._num_values += 1 + (len(content) // 100 if isinstance(content, str) else 0)
        if self._num_values > MAX_VALUES:
            _fail(event, f"more than the limit of {MAX_VALUES:,} values, after expanding aliases")
        if depth > MAX_DEPTH:
            _fail(event, f"nested deeper than the limit of {MAX_DEPTH}")
        if isinstance(content, list):
            for item in content:
                for child in item if isinstance(item, tuple) else [item]:
                    self._count(event, child.value, depth + 1)


def _fail(event_or_node: Any, cause: str) -> NoReturn:
    raise InputError(f"line {event_or_node.start_mark.line + 1}: {cause}.")
