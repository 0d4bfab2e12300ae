"""Removing a private Ray's processes and files. Ray's agents survive `ray.shutdown` and the death of their parent."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Collection, Iterator

import psutil

from efficientdet.common.process import ignore_stop_signals, python_module_command, pythonpath_env, take_stdin


def clean_up(processes: Collection[psutil.Process], folder: str) -> None:
    """Kill `processes` and delete `folder`."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=3)
    shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def cleanup_watchdog(processes: Collection[psutil.Process], folder: str) -> Iterator[None]:
    """Run a process that calls `clean_up(processes, folder)` if this process is killed inside the `with` block."""
    command = python_module_command(__name__, folder, *(process.pid for process in processes))
    environment = os.environ | pythonpath_env()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env=environment) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


if __name__ == "__main__":
    ignore_stop_signals()  # A Windows console sends Ctrl-C to every process, and has no signal mask to inherit.
    # The handles are created now, so that psutil can tell these processes from later ones that reuse their ids.
    ray_processes = []
    for pid in sys.argv[2:]:
        with contextlib.suppress(psutil.NoSuchProcess):
            ray_processes.append(psutil.Process(int(pid)))
    take_stdin().read()  # The pipe closes when the parent dies, however that happens.
    clean_up(ray_processes, sys.argv[1])
