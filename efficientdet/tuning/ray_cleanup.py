"""Clearing a private Ray away. Its agents outlive both `ray.shutdown` and a kill of the process that started them."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Collection, Iterator

import psutil

from efficientdet.common.process import python_module_command, pythonpath_env


def clean_up(processes: Collection[psutil.Process], folder: str) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=3)
    shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def cleanup_watchdog(processes: Collection[psutil.Process], folder: str) -> Iterator[None]:
    """A process that calls `clear` if this one is killed within the block."""
    command = python_module_command(__name__, folder, *(process.pid for process in processes))
    environment = os.environ | pythonpath_env()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env=environment) as janitor:
        try:
            yield
        finally:
            janitor.kill()


if __name__ == "__main__":
    watched = []
    for pid in sys.argv[2:]:
        with contextlib.suppress(psutil.NoSuchProcess):
            watched.append(psutil.Process(int(pid)))  # made now, it will not mistake a later process with this id
    sys.stdin.read()  # the pipe closes when the parent dies, however it dies
    clean_up(watched, sys.argv[1])
