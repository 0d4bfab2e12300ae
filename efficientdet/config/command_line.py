"""Building the commands that the program prints. Each one must run when it is pasted into a shell."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from efficientdet.config import parsers
from efficientdet.config.settings import parse_settings
from efficientdet.errors import InputError

_SHORT_FLAGS = {"weights": "-w", "project": "-p"}
_RESERVED_PATHS = ("true", "false", "last", "none", "null")  # As values of flags, these words are no paths.


def format_command(command: str, *paths: Path, **flags: Any) -> str:
    """Return `efficientdet command` with the positional `paths` and the `flags`, quoted for this system's shell.

    A flag's value is as its parser returns it, and None leaves the flag out.
    """
    return _quote([*_program("efficientdet"), command, *map(_path_text, paths), *_flag_words(flags)])


def format_flags(**flags: Any) -> str:
    """Return only the `flags` of a command, as `format_command` writes them."""
    return _quote(list(_flag_words(flags)))


def tensorboard_command(folder: Path) -> str:
    """Return the command that shows the events in `folder`."""
    return _quote([*_program("tensorboard"), "--logdir", _path_text(folder)])


def _flag_words(flags: dict[str, Any]) -> Iterator[str]:
    for name, value in flags.items():
        flag = _SHORT_FLAGS.get(name, f"--{name}")
        values = value if isinstance(value, tuple) and value and isinstance(value[0], Path) else [value]  # as --data
        for text in (_value_text(name, each) for each in values if each is not None):
            yield from [f"{flag}={text}"] if text.startswith("-") else [flag, text]  # A class may be called "-1".


def _value_text(name: str, value: Any) -> str:
    if isinstance(value, Path):
        return _path_text(value)
    if name in ("fixes", "unlabeled", "teacher"):
        return "none"
    if name == "class_map":
        return _names_text(name, value, ",".join(f"{old}={new or ''}" for old, new in value.items()) or "none")
    if name == "obj_list":
        return _names_text(name, value, ",".join(value))
    if name == "image_size" and isinstance(value, tuple):
        return "{}x{}".format(*value)
    if name in ("time_budget", "save_time") and value:
        return parsers.format_duration(value)
    if isinstance(value, tuple):
        return json.dumps(value, separators=(",", ":"))
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _names_text(name: str, value: Any, short_form: str) -> str:
    """The `short_form` cannot hold every name, such as one with a comma. JSON can."""
    with suppress(InputError):
        if short_form.isprintable() and parse_settings({name: short_form}).get(name) == value:
            return short_form
    text = json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else json.dumps(value)


def _path_text(path: Path) -> str:
    text = str(path)
    is_ambiguous = text.startswith(("-", "~")) or text.strip().lower() in _RESERVED_PATHS
    return str(path.absolute()) if is_ambiguous else text


def _program(name: str) -> list[str]:
    """The words that start the program, even if the virtual environment is not active."""
    python = Path(sys.executable)
    executable = shutil.which(name, path=python.parent)
    if executable and executable == shutil.which(name):
        return [name]
    path = Path(executable or python)
    if path.parent.parent.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return [str(path)] if executable else [str(path), "-m", name]


def _quote(words: list[str]) -> str:
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
