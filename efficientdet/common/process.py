"""Handling stop signals, and starting and watching child processes."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, BinaryIO

# Slurm sends SIGUSR1 shortly before a job reaches its time limit. SIGHUP means that the terminal has closed.
STOP_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP") if hasattr(signal, name)
)
_DEBOUNCE_SECONDS = 0.3  # One Ctrl-C can arrive twice: from the terminal, and forwarded by a launcher.
# `python -m` would search the working directory first, which may hold another project's `efficientdet` or `utils`.
_RUN_MODULE = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from efficientdet.common.system import tune_memory; tune_memory(); "
    "import runpy; runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


class GracefulStop:
    """Delays stop signals, so that the work can be saved first.

    Inside the `with` block, the first stop signal only sets `signal_number` and calls `on_signal` with that number.
    A second Ctrl-C raises KeyboardInterrupt.
    """

    def __init__(self, on_signal: Callable[[int], None] = lambda _: None) -> None:
        self.signal_number = 0
        self._on_signal = on_signal
        self._first_signal_time = 0.0
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> "GracefulStop":
        if threading.current_thread() is threading.main_thread():  # Only the main thread can handle signals.
            self._previous_handlers = handle_stop_signals(self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if not self.signal_number:
            self.signal_number = number
            self._first_signal_time = time.monotonic()
            self._on_signal(number)
        elif number == signal.SIGINT and time.monotonic() - self._first_signal_time > _DEBOUNCE_SECONDS:
            raise KeyboardInterrupt


def handle_stop_signals(handler: Callable[[int, FrameType | None], object]) -> dict[int, Any]:
    """Install `handler` for the stop signals, and return their previous handlers. `nohup` keeps SIGHUP ignored."""
    return {
        number: signal.signal(number, handler)
        for number in STOP_SIGNALS
        if not (number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN)
    }


def take_stdin() -> BinaryIO:
    """Return the pipe from the parent process, and make the null device the standard input instead.

    On Windows, a pending read of a pipe blocks every other use of it. Python and NumPy's libraries query the standard
    input when they load, so imports and child processes would hang while a thread waits on it (cpython#78961).
    """
    pipe = os.fdopen(os.dup(0), "rb")  # Child processes do not inherit a duplicate.
    with Path(os.devnull).open("rb") as devnull:
        os.dup2(devnull.fileno(), 0)
    return pipe


def exit_when(wait: Callable[[], object]) -> None:
    """Call `wait` in a background thread, and end this process immediately when it returns."""

    def watch() -> None:
        wait()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def ignore_stop_signals() -> None:
    """Make a worker process ignore stop signals, and exit when its parent does.

    A signal often goes to the whole process group, and the parent needs its workers until it has saved.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if (parent := multiprocessing.parent_process()) is not None:
        exit_when(parent.join)


def python_module_command(module: str, *arguments: object) -> list[str]:
    """Return a command that runs `module` with `arguments`, like `python -m`. It needs `pythonpath_env()`."""
    return [sys.executable, "-c", _RUN_MODULE, module, *map(str, arguments)]


def pythonpath_env() -> dict[str, str]:
    """Return the environment variable that lets a child process import the same packages as this process."""
    return {"PYTHONPATH": os.pathsep.join([*filter(None, sys.path), str(Path(__file__).parents[2])])}


def describe_exit(code: int) -> str:
    """Describe the return `code` of a process, as in `was killed by SIGKILL`."""
    return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with status {code}"
