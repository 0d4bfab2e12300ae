"""Starting a private Ray or joining a cluster. Ray reads its environment when imported, so that is done only here."""

import contextlib
import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import psutil

from efficientdet.common.process import STOP_SIGNALS
from efficientdet.common.system import usable_cores
from efficientdet.errors import InputError, Interrupted
from efficientdet.tuning import ray_cleanup
from efficientdet.tuning.resources import host_and_port

_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would upload the current folder, datasets and all
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # a trial's run folder has its own records
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # a trial's last report has no score
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
    "RAY_AIR_NEW_OUTPUT": "0",  # the new one prints a banner at any verbosity
}
# Despite its name this works on Linux too. Without it, Ray swaps 127.0.0.1 for the machine's own address, which it
# finds by pointing a socket at a public DNS server, and then listens on every interface.
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_TOKEN = secrets.token_hex(32)  # one for the process, since Ray reads it once
_LONGEST_TEMP_PATH = 20  # Ray puts sockets below it, and their paths are limited to about 100 bytes
_SECONDS_TO_ANSWER = 10

NODE_OPTIONS: dict[str, Any] = {
    "include_dashboard": False,
    "object_store_memory": 100 * 2**20,  # only scores pass through it
    "resources": {"TPU": 0},  # or Ray may ask a cloud's metadata server about them
}


@contextlib.contextmanager
def private_ray(cpus: int | None = None) -> Iterator[str]:
    """A Ray on loopback that only this process and its children have the token for. Gives its address."""
    os.environ.update(_ALWAYS | _ON_LOOPBACK | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _TOKEN})
    os.environ.setdefault("RAY_worker_niceness", "0")  # as for `train`; at Ray's 15, a busy machine starves the trials
    from ray._private import node, ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False  # in case the program had imported Ray already
    # With the dashboard and usage reports both off, this server still starts, and queries three clouds' metadata.
    start_api_server, node.Node.start_api_server = node.Node.start_api_server, lambda *_, **__: None  # type: ignore
    too_long = os.name == "posix" and len(os.fsencode(tempfile.gettempdir())) > _LONGEST_TEMP_PATH
    folder = tempfile.mkdtemp(prefix="ray-", dir="/tmp" if too_long else None)
    earlier = set(psutil.Process().children(recursive=True))
    started: set[psutil.Process] = set()

    def note_started() -> None:
        started.update(set(psutil.Process().children(recursive=True)) - earlier)

    with contextlib.ExitStack() as stack:
        stack.callback(setattr, node.Node, "start_api_server", start_api_server)
        stack.callback(ray_cleanup.clean_up, started, folder)
        stack.callback(note_started)
        with _stop_signals_blocked():
            options = {"num_cpus": cpus or usable_cores(), "_temp_dir": folder, **NODE_OPTIONS}
            context = stack.enter_context(_connected("local", **options))
            stack.callback(note_started)  # while they are still our descendants
            note_started()
            stack.enter_context(ray_cleanup.cleanup_watchdog(started, folder))
        yield context.address_info["gcs_address"]


@contextlib.contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Ray's processes inherit this, so they outlive a signal to the whole job, and the search can end in order."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def joined_cluster(address: str) -> Iterator[None]:
    host, port = host_and_port(address)
    try:  # Ray would try for minutes
        socket.create_connection((host, port), _SECONDS_TO_ANSWER).close()
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"--address {address}: nothing answers there ({error}). Give the address that `ray start --head` printed."
        ) from error
    os.environ.update(_ALWAYS | (_ON_LOOPBACK if host in ("127.0.0.1", "localhost", "::1") else {}))
    from ray.exceptions import AuthenticationError

    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_connected(address))
        except (ConnectionError, RuntimeError, AuthenticationError) as error:
            raise InputError(
                f"--address {address}: cannot join this cluster. Run the command on one of its nodes, with the same "
                f"Ray and Python, and the same RAY_AUTH_MODE and token. Ray says: {error.__cause__ or error}"
            ) from error
        yield


@contextlib.contextmanager
def _connected(address: str, **options: Any) -> Iterator[Any]:
    import ray

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        try:
            context = ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        except SystemExit:  # what Ray's own handler makes of the signal
            raise Interrupted(signal.SIGTERM) from None
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        yield context
    finally:
        ray.shutdown()
