"""The subprocess that trains a Ray worker's trials one after another, and the worker's handle to it.

In its own process, away from Ray's threads and signal handlers, a trial is exactly what `train` runs. It saves when it
is stopped, can start one process per device, and can crash alone. The process is reused for the next trial, because
importing torch is slow. The two sides exchange lines of JSON over the subprocess's standard input and output.
"""

import contextlib
import gc
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import IO, Any

from efficientdet.common.console import log, setup_logging
from efficientdet.common.files import make_folder
from efficientdet.common.process import (
    STOP_SIGNALS,
    describe_exit,
    handle_stop_signals,
    python_module_command,
    pythonpath_env,
    take_stdin,
)
from efficientdet.common.system import usable_cores
from efficientdet.errors import DivergedError, EfficientDetError, InputError, Interrupted, ProcessLostError
from efficientdet.training.run.run_folder import lock_folder
from efficientdet.tuning.search_space import without_keys

LOG_FILE = "train.log"
_LOCK_TIMEOUT_SECONDS = 90  # A node that Ray considers dead may keep a trial's folder locked for a while.
# srun or torchrun may have started this node's Ray. With their variables, trials would act as ranks of a single run.
_LAUNCHER_VARIABLES = ("RANK", "SLURM_STEP_NUM_TASKS")

Message = dict[str, Any]


class TrialProcess:
    """Starts the subprocess and controls it.

    Args:
        threads: The number of CPU threads for each device.
        working_folder: The subprocess's working folder, if this node has it.

    Attributes:
        outcome: None while a trial runs. After that, its `status` is finished, failed, unfinished (and saved) or died.
    """

    def __init__(self, threads: int, working_folder: str) -> None:
        self._process = subprocess.Popen(
            python_module_command(__name__),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=without_keys(os.environ, _LAUNCHER_VARIABLES) | {"OMP_NUM_THREADS": str(threads)} | pythonpath_env(),
            cwd=working_folder if Path(working_folder).is_dir() else None,
        )
        self.outcome: Message | None = {}
        self._message_received = threading.Event()
        threading.Thread(target=self._read_replies, daemon=True).start()

    @property
    def is_usable(self) -> bool:
        """Whether the process can run another trial."""
        return self._process.poll() is None and not (self.outcome or {}).get("crashed")

    def start(self, job: Message) -> None:
        """Start a trial. `job` has the run's `settings` and its number of `cpus`."""
        self.outcome = None
        _send(self._process.stdin, job)

    def continue_after(self, epoch: int) -> None:
        """Let the trial continue after the validation of `epoch`. It waits there for this call or for `stop`."""
        _send(self._process.stdin, {"continue_after": epoch})

    def wait(self) -> None:
        """Wait for a validation or the outcome, for at most a quarter of a second."""
        self._message_received.wait(0.25)
        self._message_received.clear()
        code = self._process.poll()
        if self.outcome is None and code is not None:
            self.outcome = {"status": "died", "error": f"Its process {describe_exit(code)}."}

    def stop(self) -> None:
        """Stop the current trial, and wait until it has saved."""
        if self.outcome is None:
            _send(self._process.stdin, {"stop": True})
        while self.outcome is None:
            self.wait()

    def close(self) -> None:
        """End the process."""
        self._process.kill()
        self._process.wait()

    def _read_replies(self) -> None:
        assert self._process.stdout is not None
        for line in self._process.stdout:
            if "status" in (message := json.loads(line)):
                self.outcome = message
            self._message_received.set()


def error_outcome(error: EfficientDetError) -> Message:
    """Return the outcome of a trial that raised `error`.

    Only divergence is permanent. After any other failure, a resume may have more memory, more disk or a missing file.
    """
    if isinstance(error, ProcessLostError):
        return {"status": "died", "error": error.args[0]}  # The rest is advice that does not apply to a trial.
    return {"status": "failed", "error": str(error), "retry": not isinstance(error, DivergedError)}


class _TrialServer:
    """The subprocess's side. The main thread trains, and a second thread reads the commands."""

    def __init__(self) -> None:
        self._commands = take_stdin()
        self._replies = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # Printed text must not get into the replies.
        self._jobs: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._command_received = threading.Condition()
        self._continue_after = 0
        self._stop_requested = self._is_training = False
        handle_stop_signals(self._on_signal)
        if sys.platform != "win32":  # Ray's workers block these signals, and this process inherits that.
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        threading.Thread(target=self._read_commands, daemon=True).start()

    def serve(self) -> None:
        """Run each job, and reply with its outcome."""
        while job := self._jobs.get():
            try:
                try:
                    self._train(job["settings"], job["cpus"])
                finally:
                    self._is_training = False
                outcome: Message = {"status": "finished"}
            except Interrupted:
                log.info("Stopped.")
                outcome = {"status": "unfinished"}
            except EfficientDetError as error:
                log.info("Error: %s", error)
                outcome = error_outcome(error)
            except Exception as error:
                traceback.print_exc()
                outcome = {
                    "status": "failed",
                    "error": f"{type(error).__name__}: {error}",
                    "retry": True,
                    "crashed": True,
                }
            gc.collect()  # This frees the model's device memory before the next trial starts.
            _send(self._replies, outcome)

    def _train(self, settings: dict[str, Any], cpus: int) -> None:
        folder = make_folder(Path(settings["output"]))
        with (folder / LOG_FILE).open("ab") as file:
            for descriptor in (1, 2):
                os.dup2(file.fileno(), descriptor)
        import torch

        from efficientdet.common.device import choose_device
        from efficientdet.config.project import TrainRequest
        from efficientdet.data.dataloader import default_num_workers
        from efficientdet.training.api import run_training

        self._is_training = True
        if self._stop_requested:
            raise Interrupted(signal.SIGTERM)
        _wait_until_unlocked(folder)
        if settings.get("compile"):  # torch limits how many times it recompiles a function.
            torch.compiler.reset()
        processes_on_node = max(1, usable_cores() // cpus) * settings["devices"]
        num_workers = default_num_workers(choose_device(settings["device"]), processes_on_node)
        request = TrainRequest.load(None, {"num_workers": num_workers} | settings)
        run_training(request, [lambda metrics: self._wait_for_scheduler(metrics["epoch"], settings["devices"])])

    def _wait_for_scheduler(self, epoch: int, devices: int) -> None:
        """Block the run after a validation, until it is told to continue or to stop. All of its ranks wait."""
        _send(self._replies, {})
        with self._command_received:
            self._command_received.wait_for(lambda: self._stop_requested or self._continue_after >= epoch)
        # With several devices, an exception would make the launcher kill the ranks. It has already forwarded SIGTERM to
        # them, so they save and exit cleanly after one more step.
        if self._stop_requested and devices == 1:
            raise Interrupted(signal.SIGTERM)

    def _read_commands(self) -> None:
        for message in map(json.loads, self._commands):
            with self._command_received:
                if "settings" in message:
                    self._continue_after = 0
                    self._stop_requested = False
                    self._jobs.put(message)
                elif "continue_after" in message:
                    self._continue_after = message["continue_after"]
                else:
                    self._stop_requested = True
                    signal.raise_signal(signal.SIGTERM)
                self._command_received.notify()
        os._exit(1)  # The pipe closes when the Ray worker dies, however that happens.

    def _on_signal(self, number: int, _: object) -> None:
        """Handle a signal at the start or the end of a run. In between, the run has its own handler, which saves."""
        if self._is_training:
            self._is_training = False
            raise Interrupted(number)


def _send(pipe: IO[bytes] | None, message: Message) -> None:
    assert pipe is not None
    with contextlib.suppress(OSError):  # The other process has died, which the reading side reports.
        pipe.write(json.dumps(message).encode() + b"\n")
        pipe.flush()


def _wait_until_unlocked(folder: Path) -> None:
    """If the folder is still locked after the timeout, the run itself reports that."""
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(InputError), lock_folder(folder):
            return
        time.sleep(1)


if __name__ == "__main__":
    setup_logging()
    for output in (sys.stdout, sys.stderr):
        output.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    _TrialServer().serve()
