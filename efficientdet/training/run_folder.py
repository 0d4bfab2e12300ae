"""Finding, creating and locking run folders. This module does not import torch."""

import itertools
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from efficientdet.common.console import format_command
from efficientdet.common.files import make_folder, remove_partial_files
from efficientdet.config.settings import Settings
from efficientdet.errors import InputError, TrainingError
from efficientdet.weights.paths import BEST, LAST

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
EVENTS = "tensorboard"
_LOCK_SECONDS = 3  # The workers of a killed run hold its lock for a moment longer.


@dataclass(frozen=True)
class Run:
    """The result of `train`."""

    folder: Path
    finished: bool  # False if `max_time` ended it, in which case `resume` continues it
    step: int
    best_ap: float | None  # the best validation mAP50-95
    metrics: list[dict[str, Any]]  # the lines of metrics.jsonl

    @property
    def best(self) -> Path:
        """The checkpoint with the best validation mAP."""
        return self.folder / BEST

    @property
    def last(self) -> Path:
        """The latest checkpoint, which also holds the state for resuming."""
        return self.folder / LAST


def contains_run(folder: Path) -> bool:
    """Return whether `folder` holds a checkpoint of a run."""
    return (folder / LAST).exists() or (folder / BEST).exists()


def check_no_run_in(folder: Path) -> None:
    """Raise InputError if a new run in `folder` would overwrite an old one."""
    if contains_run(folder):
        command = format_command("train", "--resume", folder)
        fix = f"Resume it with `{command}`" if (folder / LAST).exists() else f"Move its {BEST}"
        raise InputError(f"{folder} already holds a run. {fix}, or choose another --output.")


def newest_run(runs_folder: Path) -> Path | None:
    """Return the run in `runs_folder` that was started or resumed most recently."""
    runs = [config.parent for config in runs_folder.glob(f"*/{CONFIG}") if contains_run(config.parent)]
    return max(runs, key=lambda run: ((run / CONFIG).stat().st_mtime_ns, run.name), default=None)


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
        lock = FileLock(make_folder(folder) / ".lock", timeout=_LOCK_SECONDS).acquire()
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
        raise TrainingError(
            f"{folder}: cannot be written ({error.strerror}). The previous checkpoint is intact. "
            "Free some disk space, then add --resume."
        ) from error
