"""The process that trains a Ray worker's trials, one after another, and the worker's handle on it.

Apart from Ray's threads and signal handlers, a trial is just what `train` runs. It saves when it is stopped, may start
a process for each device, and can crash alone. The process is kept between trials, since importing torch is slow.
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
from efficientdet.common.process import STOP_SIGNALS, describe_exit, python_module_command, pythonpath_env
from efficientdet.common.system import tune_malloc, usable_cores
from efficientdet.errors import DivergedError, EfficientDetError, InputError, Interrupted, ProcessLostError
from efficientdet.training.run_folder import lock_folder
from efficientdet.tuning.search_space import without

LOG = "train.log"
_SECONDS_FOR_LOCK = 90  # a node that Ray has given up on may take a while to notice
# With these from the launcher that started a node's Ray, its trials would take the other nodes' for parts of one run.
_OF_A_LAUNCHER = ("RANK", "SLURM_STEP_NUM_TASKS")

Message = dict[str, Any]


def _send(pipe: IO[bytes], message: Message) -> None:
    with contextlib.suppress(OSError):  # the other end has died, which its reader will report
        pipe.write(json.dumps(message).encode() + b"\n")
        pipe.flush()


class TrialProcess:
    """`outcome` is None while a trial runs. Then its `status` is finished, failed, unfinished (saved) or died."""

    def __init__(self, threads: int, working_folder: str) -> None:
        environment = without(os.environ, _OF_A_LAUNCHER)
        environment |= {"OMP_NUM_THREADS": str(threads), **pythonpath_env()}
        self._process = subprocess.Popen(
            python_module_command(__name__), stdin=subprocess.PIPE, stdout=subprocess.PIPE,
            env=environment, cwd=working_folder if Path(working_folder).is_dir() else None,
        )  # fmt: skip
        self.outcome: Message | None = {}
        self._news = threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self._process.stdout is not None
        for line in self._process.stdout:
            if "status" in (message := json.loads(line)):
                self.outcome = message
            self._news.set()

    def _tell(self, **message: Any) -> None:
        assert self._process.stdin is not None
        _send(self._process.stdin, message)

    @property
    def is_usable(self) -> bool:
        return self._process.poll() is None and not (self.outcome or {}).get("crashed")

    def start(self, settings: dict[str, Any], cpus: int) -> None:
        self.outcome = None
        self._tell(settings=settings, cpus=cpus)

    def pass_epoch(self, epoch: int) -> None:
        """A run waits after each validation until it is let past."""
        self._tell(passed=epoch)

    def wait(self, seconds: float) -> None:
        """Until a validation or the outcome, at most."""
        self._news.wait(seconds)
        self._news.clear()
        if self.outcome is None and (code := self._process.poll()) is not None:
            self.outcome = {"status": "died", "error": f"Its process {describe_exit(code)}."}

    def stop(self) -> None:
        """Returns once the trial has saved."""
        if self.outcome is None:
            self._tell(stop=True)
        while self.outcome is None:
            self.wait(0.25)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


class _Server:
    def __init__(self) -> None:
        self._orders, self._answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._jobs: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._told = threading.Condition()
        self._passed, self._stop_wanted, self._busy = 0, False, False
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_signal)
        if sys.platform != "win32":  # Ray's workers have them blocked
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        for message in map(json.loads, self._orders):
            with self._told:
                if "settings" in message:
                    self._passed, self._stop_wanted = 0, False
                    self._jobs.put(message)
                elif "passed" in message:
                    self._passed = message["passed"]
                else:
                    self._stop_wanted = True
                    signal.raise_signal(signal.SIGTERM)
                self._told.notify()
        os._exit(1)  # the pipe closes when the worker dies, however it dies

    def _on_signal(self, number: int, _: object) -> None:
        """For a run's start and end. While it trains, it has a handler of its own, which saves."""
        if self._busy:
            self._busy = False
            raise Interrupted(number)

    def _on_validation(self, line: dict[str, Any]) -> None:
        _send(self._answers, {})
        with self._told:
            self._told.wait_for(lambda: self._stop_wanted or self._passed >= line["epoch"])
        if self._stop_wanted:
            raise Interrupted(signal.SIGTERM)

    def serve(self) -> None:
        while job := self._jobs.get():
            try:
                try:
                    self._train(job["settings"], job["cpus"])
                finally:
                    self._busy = False
                outcome: Message = {"status": "finished"}
            except Interrupted:
                log.info("Stopped.")
                outcome = {"status": "unfinished"}
            except EfficientDetError as error:
                log.info("Error: %s", error)
                outcome = outcome_of(error)
            except Exception as error:
                traceback.print_exc()
                summary = f"{type(error).__name__}: {error}"
                outcome = {"status": "failed", "error": summary, "retry": True, "crashed": True}
            gc.collect()  # or the next trial's model would meet this one on the device
            _send(self._answers, outcome)

    def _train(self, settings: dict[str, Any], cpus: int) -> None:
        folder = make_folder(Path(settings["output"]))
        with (folder / LOG).open("ab") as file:
            for stream in (1, 2):
                os.dup2(file.fileno(), stream)
        import torch

        from efficientdet.common.device import choose_device
        from efficientdet.config.project import TrainRequest
        from efficientdet.data.dataloader import default_num_workers
        from efficientdet.training.api import run_training

        self._busy = True
        if self._stop_wanted:
            raise Interrupted(signal.SIGTERM)
        _wait_until_free(folder)
        if settings.get("compile"):  # torch compiles a function only so many times
            torch.compiler.reset()
        sharing = max(1, usable_cores() // cpus) * settings["devices"]
        workers = default_num_workers(choose_device(settings["device"]), sharing)
        run_training(TrainRequest.load(None, {"num_workers": workers} | settings), [self._on_validation])


def outcome_of(error: EfficientDetError) -> Message:
    """Only divergence is for good: a resume may have more memory, more disk or a file that was missing."""
    if isinstance(error, ProcessLostError):
        return {"status": "died", "error": error.args[0]}  # its advice is not for a trial
    return {"status": "failed", "error": str(error), "retry": not isinstance(error, DivergedError)}


def _wait_until_free(folder: Path) -> None:
    deadline = time.monotonic() + _SECONDS_FOR_LOCK
    while time.monotonic() < deadline:
        with contextlib.suppress(InputError), lock_folder(folder):  # if it lasts, the run itself reports it
            return
        time.sleep(1)


if __name__ == "__main__":
    tune_malloc()
    setup_logging()
    for output in (sys.stdout, sys.stderr):
        output.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    _Server().serve()
