"""Ending a command cleanly on SIGTERM and SIGHUP, so that it leaves no temporary files."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from efficientdet.errors import Interrupted

_SIGNALS = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name))
_CLEANUP_SECONDS = 2.0  # A closed terminal sends SIGHUP twice, and the second must not interrupt the cleanup.


class _Terminated(BaseException):
    """Like KeyboardInterrupt, it passes through `except Exception`. Its argument is the signal number."""


@contextmanager
def unwind_on_termination() -> Iterator[None]:
    """Make SIGTERM and SIGHUP unwind the `with` block as Ctrl-C does, and then raise Interrupted.

    A signal that is already handled or ignored, as under `nohup`, stays so. `GracefulStop` takes over inside its block.
    """
    pid = os.getpid()
    quiet_until = 0.0

    def handle(number: int, _: FrameType | None) -> None:
        nonlocal quiet_until
        if os.getpid() != pid:  # A forked worker has inherited this handler, and must not clean up for its parent.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif time.monotonic() >= quiet_until:
            quiet_until = time.monotonic() + _CLEANUP_SECONDS
            raise _Terminated(number)

    with ExitStack() as stack:
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, handle))
        try:
            yield
        except _Terminated as error:
            raise Interrupted(error.args[0]) from None
