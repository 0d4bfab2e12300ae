"""A run's folder: finding it, and having it to oneself. Nothing here imports torch."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from efficientdet.config.settings import Settings
from efficientdet.errors import InputError
from efficientdet.files import make_folder, remove_partial_files
from efficientdet.weights.paths import BEST, LAST

CONFIG, METRICS, EVENTS = "config.yaml", "metrics.jsonl", "tensorboard"
_LOCK_SECONDS = 3  # a killed run's workers hold its lock for a moment longer


@dataclass(frozen=True)
class Run:
    """What `train` returns."""

    folder: Path
    finished: bool  # False when `max_time` ended it, and `resume` can carry it on
    step: int
    best_ap: float | None
    metrics: list[dict[str, Any]]  # the lines of metrics.jsonl

    @property
    def best(self) -> Path:
        return self.folder / BEST

    @property
    def last(self) -> Path:
        return self.folder / LAST


def holds_run(folder: Path) -> bool:
    return (folder / LAST).exists() or (folder / BEST).exists()


def newest_run(runs_folder: Path) -> Path | None:
    """The run that was started or resumed most recently."""
    runs = [config.parent for config in runs_folder.glob(f"*/{CONFIG}") if holds_run(config.parent)]
    return max(runs, key=lambda run: ((run / CONFIG).stat().st_mtime_ns, run.name), default=None)


def events_folder(folder: Path, settings: Settings, name: str) -> Path:
    """For TensorBoard. `name` is the one that the run's folder had at first."""
    return folder / EVENTS if settings.log_path is None else settings.log_path / settings.runs_folder.name / name


def new_run_folder(runs_folder: Path) -> Path:
    stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    for number in itertools.count(1):
        folder = make_folder(runs_folder) / (stamp if number == 1 else f"{stamp}_{number}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        except OSError as error:
            raise InputError(f"{runs_folder}: cannot be written ({error.strerror}). Use --output.") from error
        break
    return folder


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """The system drops the lock when its process dies, so a kill leaves nothing to clear by hand."""
    lock = FileLock(make_folder(folder) / ".lock", timeout=_LOCK_SECONDS)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(
            f"{folder} is in use by a run that is still going. Stop it, or use another --output."
        ) from None
    except OSError as error:
        raise InputError(f"{folder}: cannot be written ({error.strerror}). Use another --output.") from error
    try:
        remove_partial_files(folder)
        yield
    finally:
        lock.release()
