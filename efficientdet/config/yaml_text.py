"""YAML in which every scalar stays the text that was typed: `no`, `010` and `1e-3` are for the reader to interpret."""

from pathlib import Path
from typing import Any

import yaml

from efficientdet.errors import InputError
from efficientdet.files import read_text


def read_yaml(path: Path) -> dict[str, Any]:
    """Nested dicts and lists of text."""
    try:
        document = yaml.load(read_text(path, 1 << 20), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not valid YAML: {error}") from error
    if not isinstance(document, dict):
        raise InputError(f"{path}: expected lines of `key: value`.")
    return document
