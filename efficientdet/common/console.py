"""What users read while a command runs: notices, progress and tables."""

import logging
import os
import shlex
import shutil
import subprocess
import sys
import time
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

log = logging.getLogger("efficientdet")

SECONDS_BETWEEN_PLAIN_LINES = 15


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warns = record.levelno >= logging.WARNING
        stream = sys.stderr if warns else sys.stdout
        print_line(("Warning: " if warns else "") + record.getMessage(), stream)


def print_line(text: str, stream: TextIO) -> None:
    """Print a line. A run must still reach its next save when its log cannot be written, as when Ctrl-C ends `tee`."""
    try:
        tqdm.write(text, file=stream)
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if stream is not sys.stderr:
            print_line(f"Warning: standard output cannot be written ({error.strerror}), so it is dropped.", sys.stderr)


def setup_logging() -> None:
    """Print the library's notices, unless the program has given its logger a handler of its own."""
    if not log.handlers:
        log.addHandler(_Console())
        log.propagate = False
        if log.level == logging.NOTSET:
            log.setLevel(logging.INFO)


class Progress:
    """A bar on a terminal, and an occasional plain line elsewhere. Silent when notices are."""

    def __init__(self, title: str, total: int | None, unit: str = "images", done: int = 0) -> None:
        self._title, self._total, self._unit = title, total, unit
        self._done = self._done_at_start = done
        self._began = self._last_line = time.monotonic()
        self._bar = None
        if log.isEnabledFor(logging.INFO) and sys.stderr.isatty():
            self._bar = tqdm(
                desc=title, total=total, initial=done, unit=f" {unit}", unit_scale=unit == "bytes",
                leave=False, dynamic_ncols=True, smoothing=0.05,
            )  # fmt: skip

    def advance(self, count: int = 1, note: str = "") -> None:
        self._done += count
        if self._bar is not None:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(count)
        elif (now := time.monotonic()) - self._last_line >= SECONDS_BETWEEN_PLAIN_LINES:
            self._last_line = now
            rate = (self._done - self._done_at_start) / (now - self._began)
            parts = [f"{self._done:,}" + (f"/{self._total:,}" if self._total else ""), f"{rate:,.1f} {self._unit}/s"]
            if self._total and rate:
                parts.append(f"{tqdm.format_interval((self._total - self._done) / rate)} left")
            log.info("%s: %s", self._title, ", ".join(filter(None, [*parts, note])))

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()


def printable(text: str) -> str:
    """Users' text with control characters spelled out, so that it cannot steer a terminal."""
    return "".join(repr(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") else c for c in text)


def format_list(texts: Iterable[str], most: int = 8) -> str:
    """The first few for a message, and how many more there are."""
    every = list(texts)
    more = f" and {len(every) - most:,} more" if len(every) > most else ""
    return printable(", ".join(every[:most])) + more


def _columns(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def format_table(rows: Sequence[Sequence[object]]) -> str:
    """Aligned columns: the first to the left, the rest to the right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(_columns, column)) for column in zip(*cells, strict=True)]
    lines = []
    for first, *rest in cells:
        padded = [" " * (width - _columns(cell)) + cell for cell, width in zip(rest, widths[1:], strict=True)]
        lines.append("  ".join([first + " " * (widths[0] - _columns(first)), *padded]).rstrip())
    return "\n".join(lines)


def format_command(*words: object, program: str = "efficientdet") -> str:
    """A command of this environment that can be pasted into the user's shell, whether or not it is activated."""
    python = Path(sys.executable)
    installed = shutil.which(program, path=python.parent)
    start = [installed] if installed else [str(python), "-m", program]
    if installed and installed == shutil.which(program):
        start = [program]
    elif Path(start[0]).parent.parent.is_relative_to(Path.cwd()):
        start[0] = str(Path(start[0]).relative_to(Path.cwd()))
    texts = [*start, *map(str, words)]
    return subprocess.list2cmdline(texts) if os.name == "nt" else shlex.join(texts)
