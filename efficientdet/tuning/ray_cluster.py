"""Starting a private Ray on this machine, or joining a cluster.

Ray reads its environment variables when it is imported, so the functions here set them first and then import it.
"""

import contextlib
import logging
import os
import re
import secrets
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import psutil

from efficientdet.common.process import STOP_SIGNALS
from efficientdet.common.system import usable_cores
from efficientdet.errors import InputError, Interrupted
from efficientdet.tuning import ray_cleanup
from efficientdet.tuning.resources import parse_host_and_port

NODE_OPTIONS: dict[str, Any] = {
    "include_dashboard": False,
    "object_store_memory": 100 * 2**20,  # Only scores pass through the object store.
    "resources": {"TPU": 0},  # Otherwise Ray may ask a cloud's metadata server about TPUs.
}

_RAY_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would upload the current folder, with any datasets.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # A trial's run folder has its own logs.
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # A trial's last result has no score.
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
    "RAY_AIR_NEW_OUTPUT": "0",  # The new output prints a banner at any verbosity.
}
# Despite its name, this works on Linux too. Without it, Ray replaces 127.0.0.1 with the machine's own address, which it
# finds by pointing a socket at a public DNS server, and then listens on every interface.
_LOOPBACK_ENV = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_AUTH_TOKEN = secrets.token_hex(32)  # There is one per process, because Ray reads it only once.
_MAX_TEMP_PATH_BYTES = 20  # Ray puts sockets below this path, and a socket's path is limited to about 100 bytes.
_CONNECT_TIMEOUT_SECONDS = 10
_TRACEBACK = re.compile(r"Traceback \(most recent call last\):\n(?: .*\n)*")  # Ray 2.60 puts one in its messages.


@contextlib.contextmanager
def private_ray(cpus: int | None = None) -> Iterator[str]:
    """Start Ray with `cpus` CPUs (default: all), and yield its address.

    It listens only on loopback, and only this process and its children have its token.
    """
    os.environ.update(_RAY_ENV | _LOOPBACK_ENV | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _AUTH_TOKEN})
    # This is the priority of `train`. At Ray's default of 15, trials get almost no CPU time on a busy machine.
    os.environ.setdefault("RAY_worker_niceness", "0")
    from ray._private import node, ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False  # The program may have imported Ray before _LOOPBACK_ENV was set.
    too_long = os.name == "posix" and len(os.fsencode(tempfile.gettempdir())) > _MAX_TEMP_PATH_BYTES
    folder = tempfile.mkdtemp(prefix="ray-", dir="/tmp" if too_long else None)
    other_processes = set(psutil.Process().children(recursive=True))
    ray_processes: set[psutil.Process] = set()

    def record_ray_processes() -> None:
        ray_processes.update(set(psutil.Process().children(recursive=True)) - other_processes)

    with contextlib.ExitStack() as stack:
        # Even with the dashboard and usage statistics off, this server starts and queries three clouds' metadata
        # addresses. The method is private, so pyproject.toml caps Ray's version. If it is gone, this line raises.
        stack.enter_context(patch.object(node.Node, "start_api_server", lambda *_, **__: None))
        stack.callback(ray_cleanup.clean_up, ray_processes, folder)
        stack.callback(record_ray_processes)
        with _block_stop_signals():
            options = {"num_cpus": cpus or usable_cores(), "_temp_dir": folder, **NODE_OPTIONS}
            context = stack.enter_context(_init_ray("local", **options))
            stack.callback(record_ray_processes)  # This runs before the shutdown, while they are still our descendants.
            record_ray_processes()
            stack.enter_context(ray_cleanup.cleanup_watchdog(ray_processes, folder))
        yield context.address_info["gcs_address"]


@contextlib.contextmanager
def join_cluster(address: str) -> Iterator[None]:
    """Connect to the running Ray cluster at `address`, which is HOST:PORT, or raise InputError."""
    host, port = parse_host_and_port(address)
    try:  # Ray itself would retry for minutes.
        socket.create_connection((host, port), _CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"--address {address}: cannot connect ({error}). Give the address that `ray start --head` printed."
        ) from error
    os.environ.update(_RAY_ENV | (_LOOPBACK_ENV if host in ("127.0.0.1", "localhost", "::1") else {}))
    from ray.exceptions import AuthenticationError

    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_init_ray(address))
        except (ConnectionError, RuntimeError, AuthenticationError) as error:
            reason = _TRACEBACK.sub("", str(error.__cause__ or error)).strip()
            raise InputError(
                f"--address {address}: cannot join this cluster. Run the command on one of its nodes, with the same "
                f"Ray and Python, and the same RAY_AUTH_MODE and token. Ray says: {reason}"
            ) from error
        yield


@contextlib.contextmanager
def _block_stop_signals() -> Iterator[None]:
    """Ray's processes inherit the mask. So they survive a signal to the whole job, and the search can stop cleanly."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, previous_mask)
        yield


@contextlib.contextmanager
def _init_ray(address: str, **options: Any) -> Iterator[Any]:
    """Call `ray.init` and later `ray.shutdown`, and keep this process's own signal handlers."""
    import ray

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        try:
            context = ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        except SystemExit:  # Ray's handler raises this for SIGTERM.
            raise Interrupted(signal.SIGTERM) from None
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        yield context
    finally:
        ray.shutdown()
