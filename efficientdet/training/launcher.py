"""Starting a process for each device of this machine, and ending them together. Each of them runs this module."""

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
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from efficientdet.allocator import keep_freed_memory
from efficientdet.children import how_it_ended, import_path, module_command
from efficientdet.console import log, show_messages
from efficientdet.errors import EfficientDetError, Interrupted, ProcessLostError, TrainingError
from efficientdet.machine import usable_cores
from efficientdet.signals import StopRequest, exit_after
from efficientdet.training.world import TIMEOUT, World, join

T = TypeVar("T")

LOOPBACK = "127.0.0.1"


def launch(count: int, device_name: str, work: Callable[[World], T], sharing: int = 0) -> T:
    """Run the picklable `work` in `count` processes. Returns the main one's result, or raises the first failure.

    Each gets the cores of one in `sharing`, which is `count` unless it is given.
    """
    children: list[subprocess.Popen[bytes]] = []

    def pass_on(number: int) -> None:
        for child in children if os.name == "posix" else ():  # a Windows console tells every process itself
            child.send_signal(number)

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="efficientdet-")))
        # Listening before anyone is told the port means that no one else can take it. No other machine can reach it.
        listener = socket.create_server((LOOPBACK, 0))
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach(), use_libuv=False
        )
        (folder / "job").write_bytes(pickle.dumps((count, device_name, store.port, log.getEffectiveLevel(), work)))
        stop = stack.enter_context(StopRequest(pass_on))
        stack.callback(_end, children)
        environment = _environment(sharing or count)
        for rank in range(count):
            command = module_command(__name__, folder, rank)
            output = 2 if sys.stdout is sys.stderr else None  # as under --json
            # In a session of its own, a child hears of Ctrl-C once, from here, and not from the terminal too.
            children.append(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, env=environment, start_new_session=True)
            )
        while not any(codes := [child.poll() for child in children]) and None in codes:
            time.sleep(0.05)
        outcome = _outcome(folder, codes, stop.signal_number)
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def _environment(count: int) -> dict[str, str]:
    usual = {"OMP_NUM_THREADS": str(max(1, usable_cores() // count))}
    if interface := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
        usual["GLOO_SOCKET_IFNAME"] = interface
    return {**usual, **os.environ, **import_path()}


def _end(children: list[subprocess.Popen[bytes]]) -> None:
    for child in children:
        child.kill()
    for child in children:
        child.communicate()


def _outcome(folder: Path, codes: list[int | None], signal_number: int) -> Any:
    if not any(codes):
        return pickle.loads((folder / "0.outcome").read_bytes())
    # The others fail too when their partner goes. A silent death, or else the earliest error, is the cause.
    for rank, code in enumerate(codes):
        if code and not (folder / f"{rank}.outcome").exists():
            if signal_number:
                return Interrupted(signal_number)
            hint = "If memory ran out, try --low_memory or --accumulate 2. " if code == -9 else ""
            return ProcessLostError(
                f"Process {rank} {how_it_ended(code)}.", f"{hint}--resume carries on from the last save."
            )
    return pickle.loads(min(folder.glob("*.outcome"), key=lambda file: file.stat().st_mtime_ns).read_bytes())


def _serve(folder: Path, rank: int) -> int:
    lifeline = os.dup(0)  # closes when the launcher dies, however it dies
    exit_after(lambda: os.read(lifeline, 1))
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    keep_freed_memory()
    count, device_name, port, level, work = pickle.loads((folder / "job").read_bytes())
    log.setLevel(level if rank == 0 else logging.ERROR)
    show_messages()
    world, status = World(rank, count, rank, count), 1
    try:
        join(world, world.device(device_name), dist.TCPStore(LOOPBACK, port, timeout=TIMEOUT, use_libuv=False))
        outcome, status = work(world), 0
    except KeyboardInterrupt:
        outcome = Interrupted(signal.SIGINT)
    except EfficientDetError as error:
        outcome, status = error, 0 if isinstance(error, Interrupted) else 1
    except Exception:
        outcome = TrainingError(f"Process {rank} failed:\n{traceback.format_exc()}")
    (folder / f"{rank}.partial").write_bytes(pickle.dumps(outcome))
    (folder / f"{rank}.partial").replace(folder / f"{rank}.outcome")
    if status == 0:
        dist.destroy_process_group()
    return status


if __name__ == "__main__":
    exit_status = _serve(Path(sys.argv[1]), int(sys.argv[2]))
    sys.stdout.flush()
    os._exit(exit_status)  # an orderly exit could wait for partners that are gone
