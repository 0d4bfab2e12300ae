"""Starting one process per device on this machine, for `--devices`. Each of those processes runs this module."""

import json
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from efficientdet.common.console import log, setup_logging
from efficientdet.common.process import (
    GracefulStop,
    describe_exit,
    exit_when,
    python_module_command,
    pythonpath_env,
    take_stdin,
)
from efficientdet.common.system import usable_cores
from efficientdet.errors import EfficientDetError, Interrupted, ProcessLostError, TrainingError
from efficientdet.training.parallel.distributed import TIMEOUT, World, init_process_group

T = TypeVar("T")

LOOPBACK = "127.0.0.1"
# Some Windows builds of torch lack libuv. From torch 2.16 it is the only backend, and the option causes a warning.
_STORE_OPTIONS: dict[str, Any] = {"use_libuv": False} if torch.__version__ < "2.16" else {}
_POLL_SECONDS = 0.05
_MESSAGE_KEY = "efficientdet/callback"  # in the store, while the launcher's callbacks have yet to handle its value


def launch(
    num_processes: int,
    device_name: str,
    worker: Callable[..., T],
    share_cores_with: int = 0,
    callbacks: Sequence[Callable[[Any], object]] = (),
) -> T:
    """Run `worker(world)` in new processes. Return rank 0's result, or raise the first failure of any rank.

    Args:
        num_processes: The number of ranks.
        device_name: The kind of device, or the first one to use.
        worker: A function that can be pickled.
        share_cores_with: The number of processes that the cores are divided between. 0 means `num_processes`.
        callbacks: Functions that stay in this process. If there are any, `worker` gets a `callbacks` argument, whose
            one function passes a JSON value to them and waits until they return.
    """
    children: list[subprocess.Popen[bytes]] = []

    def forward_signal(number: int) -> None:
        for child in children if os.name == "posix" else ():  # A Windows console signals every process itself.
            child.send_signal(number)

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="efficientdet-")))
        # The socket is open before any rank knows its port, so no other program can take that port.
        listener = socket.create_server((LOOPBACK, 0))
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach(), **_STORE_OPTIONS
        )
        job = num_processes, device_name, store.port, log.getEffectiveLevel(), worker, bool(callbacks)
        (folder / "job").write_bytes(pickle.dumps(job))
        stop = stack.enter_context(GracefulStop(forward_signal))
        stack.callback(_kill, children)
        for rank in range(num_processes):
            child = subprocess.Popen(
                python_module_command(__name__, folder, rank),
                stdin=subprocess.PIPE,
                stdout=2 if sys.stdout is sys.stderr else None,  # as under --json
                env=_environment(share_cores_with or num_processes),
                start_new_session=True,  # Ctrl-C reaches it once, from here, and not from the terminal too.
            )
            children.append(child)
        if stop.signal_number:  # It arrived before every child existed.
            forward_signal(stop.signal_number)
        while True:
            codes = [child.poll() for child in children]
            if any(codes) or None not in codes:
                break
            if callbacks and store.check([_MESSAGE_KEY]):
                for callback in callbacks:
                    callback(json.loads(store.get(_MESSAGE_KEY)))
                store.delete_key(_MESSAGE_KEY)
            time.sleep(_POLL_SECONDS)
        result = _read_result(folder, codes, stop.signal_number)
    if isinstance(result, BaseException):
        raise result
    return result


def _environment(num_processes: int) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": str(max(1, usable_cores() // num_processes))}
    if interface := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
        defaults["GLOO_SOCKET_IFNAME"] = interface
    # In an interactive Slurm shell, the ranks are ours and not the tasks of its step.
    inherited = {name: value for name, value in os.environ.items() if name != "SLURM_STEP_NUM_TASKS"}
    return {**defaults, **inherited, **pythonpath_env()}


def _kill(children: list[subprocess.Popen[bytes]]) -> None:
    for child in children:
        child.kill()
    for child in children:
        child.communicate()


def _read_result(folder: Path, codes: list[int | None], signal_number: int) -> Any:
    if not any(codes):
        return pickle.loads((folder / "0.result").read_bytes())
    # When one rank fails, the others fail too. The cause is a rank that died silently, or else the earliest error.
    for rank, code in enumerate(codes):
        if code and not (folder / f"{rank}.result").exists():
            if signal_number:
                return Interrupted(signal_number)
            hint = "If memory ran out, try --low_memory or --accumulate 2. " if code == -9 else ""
            return ProcessLostError(
                f"Rank {rank} {describe_exit(code)}.", f"{hint}--resume continues from the last save."
            )
    return pickle.loads(min(folder.glob("*.result"), key=lambda file: file.stat().st_mtime_ns).read_bytes())


def _call_launcher(store: dist.Store, message: Any) -> None:
    store.set(_MESSAGE_KEY, json.dumps(message))
    while store.check([_MESSAGE_KEY]):
        time.sleep(_POLL_SECONDS)


def _run_rank(folder: Path, rank: int) -> int:
    exit_when(take_stdin().read)  # The pipe closes when the launcher dies, however that happens.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    world_size, device_name, port, log_level, worker, has_callbacks = pickle.loads((folder / "job").read_bytes())
    log.setLevel(log_level if rank == 0 else logging.ERROR)
    setup_logging()
    world = World(rank, world_size, rank, world_size)
    try:
        store = dist.TCPStore(LOOPBACK, port, timeout=TIMEOUT, **_STORE_OPTIONS)
        init_process_group(world, world.device(device_name), store)
        result = worker(world, callbacks=[partial(_call_launcher, store)]) if has_callbacks else worker(world)
        status = 0
    except KeyboardInterrupt:
        result, status = Interrupted(signal.SIGINT), 1
    except EfficientDetError as error:
        result, status = error, 0 if isinstance(error, Interrupted) else 1
    except Exception:
        result, status = TrainingError(f"Rank {rank} failed:\n{traceback.format_exc()}"), 1
    (folder / f"{rank}.partial").write_bytes(pickle.dumps(result))
    (folder / f"{rank}.partial").replace(folder / f"{rank}.result")
    if status == 0:
        dist.destroy_process_group()
    return status


if __name__ == "__main__":
    exit_status = _run_rank(Path(sys.argv[1]), int(sys.argv[2]))
    sys.stdout.flush()
    os._exit(exit_status)  # A normal exit could wait for ranks that have died.
