"""Stopping when asked, at a moment when the work can be saved."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

# SIGUSR1 is Slurm's warning that a job's time is nearly up.
STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name))
_ECHO_SECONDS = 0.3  # one Ctrl-C can arrive twice: from the terminal, and passed on by a launcher


class GracefulStop:
    """Within a `with` block, a stop signal only sets `signal_number`. A second Ctrl-C raises KeyboardInterrupt."""

    def __init__(self, on_signal: Callable[[int], None] | None = None) -> None:
        self.signal_number = 0
        self._on_signal, self._first_at = on_signal, 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "GracefulStop":
        if threading.current_thread() is threading.main_thread():  # no other thread can take signals
            self._previous = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if not self.signal_number:
            self.signal_number, self._first_at = number, time.monotonic()
            if self._on_signal:
                self._on_signal(number)
        elif number == signal.SIGINT and time.monotonic() - self._first_at > _ECHO_SECONDS:
            raise KeyboardInterrupt


def exit_when(wait: Callable[[], object]) -> None:
    """End this process at once when `wait` returns."""

    def watch() -> None:
        wait()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def ignore_stop_signals() -> None:
    """For a helper process: outlive a signal to the whole group, so that the parent can save, but never the parent."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if (parent := multiprocessing.parent_process()) is not None:
        exit_when(parent.join)


# `python -m` would look in the working folder first, where another project's `efficientdet` or `utils` may lie.
_RUN = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "import runpy; runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def python_module_command(module: str, *arguments: object) -> list[str]:
    """Run it with `pythonpath_env` in its environment."""
    return [sys.executable, "-c", _RUN, module, *map(str, arguments)]


def pythonpath_env() -> dict[str, str]:
    return {"PYTHONPATH": os.pathsep.join([*filter(None, sys.path), str(Path(__file__).parents[2])])}


def describe_exit(code: int) -> str:
    return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with status {code}"
