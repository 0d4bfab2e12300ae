"""Console output: the logger, progress bars, and the formatting of lists and tables."""

import errno
import logging
import os
import sys
import threading
import time
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stderr, redirect_stdout
from functools import cache
from typing import Any, TextIO, cast

from tqdm import tqdm

log = logging.getLogger("efficientdet")

PROGRESS_LOG_INTERVAL = 15  # between progress lines, when standard error is not a terminal


class _ProgressBar(tqdm):
    """tqdm without its multiprocessing lock, which Python reports as a leaked semaphore after a stop by signal."""


_ProgressBar.set_lock(threading.RLock())


def print_line(text: str, stream: TextIO) -> None:
    """Print `text` to `stream` without disturbing a progress bar.

    A write error is not raised, because a run must still reach its next save, for example after Ctrl-C has ended `tee`.
    """
    try:
        _ProgressBar.write(text, file=stream)
        stream.flush()
    except OSError as error:
        _discard_output(stream, error)


@contextmanager
def tolerate_closed_streams() -> Iterator[None]:
    """Inside the `with` block, `print` does not raise, so a command still writes its files after `head` has exited."""
    with ExitStack() as stack:
        for redirect, stream in ((redirect_stderr, sys.stderr), (redirect_stdout, sys.stdout)):
            if stream is not None:  # It is None if the process was started with it closed.
                tolerant = _TolerantStream(stream)
                stack.enter_context(redirect(cast(TextIO, tolerant)))
                stack.callback(tolerant.flush)  # Otherwise Python flushes it at exit, and reports the error there.
        yield


def stdout_error() -> OSError | None:
    """Return the error, such as a full disk, that lost output inside `tolerate_closed_streams`. `head` causes none."""
    if not isinstance(sys.stdout, _TolerantStream):
        return None
    sys.stdout.flush()
    return None if sys.stdout.error is None or _is_closed_pipe(sys.stdout.error) else sys.stdout.error


@cache
def warn_once(message: str) -> None:
    """Log the warning `message`, unless this process has done so already."""
    log.warning("%s", message)


def setup_logging() -> None:
    """Print the library's log messages, unless the program has added its own handler to the `efficientdet` logger."""
    if not log.handlers:
        log.addHandler(_ConsoleHandler())
        log.propagate = False
        if log.level == logging.NOTSET:
            log.setLevel(logging.INFO)


class Progress(AbstractContextManager["Progress"]):
    """A progress bar on a terminal, and an occasional log line elsewhere. It is silent if INFO logging is off.

    Args:
        title: The text in front of the bar.
        total: The number of items, or None if it is unknown.
        unit: What is counted, in the plural.
        done: The number of items that are already done.
        delay: The seconds before the bar appears, so that quick work does not make it flicker.
    """

    def __init__(self, title: str, total: int | None, unit: str = "images", done: int = 0, delay: float = 0) -> None:
        self._title = title
        self._total = total
        self._unit = unit
        self._done = self._done_at_start = done
        self._start_time = self._last_log_time = time.monotonic()
        self._bar = None
        if log.isEnabledFor(logging.INFO) and sys.stderr.isatty():
            self._bar = _ProgressBar(
                desc=title,
                total=total,
                initial=done,
                unit=f" {unit}",
                unit_scale=unit == "bytes",
                leave=False,
                dynamic_ncols=True,
                smoothing=0.05,
                delay=delay,
            )

    def advance(self, count: int = 1, note: str = "") -> None:
        """Record that `count` more items are done, and show `note` after the bar."""
        self._done += count
        now = time.monotonic()
        if self._bar is not None:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(count)
        elif now - self._last_log_time >= PROGRESS_LOG_INTERVAL:
            self._last_log_time = now
            rate = (self._done - self._done_at_start) / (now - self._start_time)
            parts = [f"{self._done:,}" + (f"/{self._total:,}" if self._total else ""), f"{rate:,.1f} {self._unit}/s"]
            if self._total and rate:
                parts.append(f"{tqdm.format_interval((self._total - self._done) / rate)} left")
            log.info("%s: %s", self._title, ", ".join(filter(None, [*parts, note])))

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()


def printable(text: str) -> str:
    """Return `text` with control characters escaped, so that names from users' files cannot control the terminal."""
    return "".join(repr(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") else c for c in text)


def format_count(count: float, noun: str, plural: str = "") -> str:
    """Return text such as `1 step` or `1,200 steps`. `plural` is for a `noun` that does not just add an s."""
    number = f"{count:g}" if isinstance(count, float) else f"{count:,}"
    return f"{number} {noun if number == '1' else plural or noun + 's'}"


def format_list(texts: Iterable[str], max_items: int = 8) -> str:
    """Join the first `max_items` of `texts` with commas, and say how many more there are."""
    items = list(texts)
    suffix = f" and {len(items) - max_items:,} more" if len(items) > max_items else ""
    return printable(", ".join(items[:max_items])) + suffix


def format_table(rows: Sequence[Sequence[object]]) -> str:
    """Format `rows` as a text table. The first column is left-aligned, and the others are right-aligned."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(_display_width, column)) for column in zip(*cells, strict=True)]
    lines = []
    for first, *rest in cells:
        padded = [" " * (width - _display_width(cell)) + cell for cell, width in zip(rest, widths[1:], strict=True)]
        lines.append("  ".join([first + " " * (widths[0] - _display_width(first)), *padded]).rstrip())
    return "\n".join(lines)


class _ConsoleHandler(logging.Handler):
    """Sends warnings and errors to standard error, and other messages to standard output."""

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        stream = sys.stderr if is_warning else sys.stdout
        print_line(("Warning: " if is_warning else "") + record.getMessage(), stream)


class _TolerantStream:
    """A text stream that discards its output from the first write error on."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.error: OSError | None = None

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _attempt(self, method: Callable[..., object], *args: str) -> None:
        try:
            method(*args)
        except OSError as error:
            self.error = error
            _discard_output(cast(TextIO, self), error)


def _discard_output(stream: TextIO, error: OSError) -> None:
    """Point `stream` at the null device. A closed pipe needs no warning, because its reader wanted no more."""
    with open(os.devnull, "wb") as null:  # noqa: PTH123
        os.dup2(null.fileno(), stream.fileno())
    if stream is not sys.stderr and not _is_closed_pipe(error):
        print_line(f"Warning: standard output cannot be written ({error.strerror}) and is discarded.", sys.stderr)


def _is_closed_pipe(error: OSError) -> bool:
    return isinstance(error, BrokenPipeError) or (os.name == "nt" and error.errno == errno.EINVAL)


def _display_width(text: str) -> int:
    """The terminal columns that `text` takes: two for a wide character, and none for a combining one."""
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)
