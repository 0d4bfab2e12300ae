"""Finding, creating and locking run folders. This module does not import torch."""

import itertools
import os
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from efficientdet.common.files import advice_for_write_error, make_folder, remove_partial_files
from efficientdet.config.command_line import format_command
from efficientdet.config.model_paths import BEST, LAST
from efficientdet.config.settings import Settings
from efficientdet.errors import InputError, TrainingError

CONFIG = "config.yaml"
EVENTS = "tensorboard"
LOCK = ".lock"
PREVIOUS = {LAST: "last.prev.pth", BEST: "best.prev.pth"}  # the save before, in case last.pth gets damaged
PENDING = {LAST: "last.new.pth", BEST: "best.new.pth"}  # the newest save, while Windows cannot replace the open file
_LOCK_SECONDS = 3  # The workers of a killed run hold its lock for a moment longer.


@dataclass(frozen=True)
class Run:
    """The result of `train`.

    Attributes:
        folder: The run folder.
        finished: False if `max_time` ended it, in which case `resume` continues it.
        step: The number of optimizer steps.
        best_ap: The best validation mAP50-95.
        metrics: The lines of metrics.jsonl.
    """

    folder: Path
    finished: bool
    step: int
    best_ap: float | None
    metrics: list[dict[str, Any]] = field(repr=False)

    def __fspath__(self) -> str:
        """A run can stand for its folder, as in `efficientdet.evaluate(run)`."""
        return str(self.folder)

    @property
    def best(self) -> Path:
        """The checkpoint with the best validation mAP."""
        return self.folder / BEST

    @property
    def last(self) -> Path:
        """The latest checkpoint, which also holds the state for resuming."""
        return self.folder / LAST


class TrackedFolder:
    """The folder at `path`, which is found again if it is renamed or moved within its file system.

    Windows needs no tracking, because it refuses to rename a folder with an open file, such as our lock.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY) if os.name == "posix" else None
        if self._descriptor is not None:
            weakref.finalize(self, os.close, self._descriptor)

    def locate(self) -> bool:
        """Update `path`, and return whether the folder still exists."""
        if self._descriptor is None:
            return self.path.is_dir()
        for find in (lambda _: self.path, _path_of_descriptor):
            with suppress(OSError):  # Nothing is at that path.
                path = find(self._descriptor)
                if os.path.samestat(path.stat(), os.fstat(self._descriptor)):
                    self.path = path
                    return True
        return False


def can_resume(folder: Path) -> bool:
    """Return whether `folder` holds last.pth, or the save before it."""
    return (folder / LAST).is_file() or (folder / PREVIOUS[LAST]).is_file()


def contains_run(folder: Path) -> bool:
    """Return whether `folder` holds a checkpoint of a run."""
    return can_resume(folder) or (folder / BEST).exists()


def check_no_run_in(folder: Path) -> None:
    """Raise InputError if a new run in `folder` would overwrite an old one."""
    if contains_run(folder):
        command = format_command("train", resume=folder)
        fix = f"Resume it with `{command}`" if can_resume(folder) else f"Move its {BEST}"
        raise InputError(f"{folder} already holds a run. {fix}, or choose another --output.")


def newest_run(runs_folder: Path) -> Path | None:
    """Return the run in `runs_folder` that was started or resumed most recently."""
    runs = [config.parent for config in runs_folder.glob(f"*/{CONFIG}") if contains_run(config.parent)]
    return max(runs, key=lambda run: ((run / CONFIG).stat().st_mtime_ns, run.name), default=None)


def find_checkpoint(settings: Settings) -> Path | None:
    """Return the checkpoint that `settings` resume, or None if their `output` or their project has none."""
    if isinstance(settings.resume, Path):
        file = settings.resume / LAST if settings.resume.is_dir() else settings.resume
        if not (can_resume(file.parent) if file.name == LAST else file.is_file()):
            raise InputError(f"--resume: {file} does not exist. Give a run folder or its {LAST}.")
        return file
    folder = settings.output or newest_run(settings.runs_folder)
    return folder / LAST if folder is not None and can_resume(folder) else None


def events_folder(folder: Path, settings: Settings, name: str) -> Path:
    """Return TensorBoard's folder for the run in `folder`. Under `settings.log_path`, it is called `name`."""
    return folder / EVENTS if settings.log_path is None else settings.log_path / settings.runs_folder.name / name


def create_run_folder(settings: Settings, stack: ExitStack) -> Path:
    """Create the folder that `settings` choose for a new run, and lock it until `stack` closes."""
    folder = settings.output or new_run_folder(settings.runs_folder)
    stack.enter_context(lock_folder(folder))
    check_no_run_in(folder)  # Another run may have used it while this one was starting.
    return folder


def new_run_folder(runs_folder: Path) -> Path:
    """Create a folder in `runs_folder` that is named after the current time."""
    timestamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    for number in itertools.count(1):
        folder = make_folder(runs_folder) / (timestamp if number == 1 else f"{timestamp}_{number}")
        try:
            folder.mkdir()
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise InputError(f"{runs_folder}: cannot be written ({error.strerror}). Use --output.") from error
    return folder


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Keep other runs out of `folder`. The operating system releases the lock if this process is killed."""
    try:
        lock = FileLock(make_folder(folder) / LOCK, timeout=_LOCK_SECONDS).acquire()
    except Timeout:
        raise InputError(f"{folder} is in use by a running process. Stop it, or use another --output.") from None
    except OSError as error:
        raise InputError(f"{folder}: cannot be written ({error.strerror}). Use another --output.") from error
    with lock:
        remove_partial_files(folder)
        yield


@contextmanager
def explain_write_errors(folder: Path) -> Iterator[None]:
    """Turn a failure to write in `folder` during a run into a TrainingError that says how to continue."""
    try:
        yield
    except OSError as error:
        intact = "" if isinstance(error, FileNotFoundError) else "The previous checkpoint is intact. "
        raise TrainingError(
            f"{folder}: cannot be written ({error.strerror}). {intact}"
            f"{advice_for_write_error(error)}, then add --resume."
        ) from error


def _path_of_descriptor(descriptor: int) -> Path:
    if sys.platform == "darwin":
        import fcntl

        return Path(os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")))
    return Path(f"/proc/self/fd/{descriptor}").readlink()
