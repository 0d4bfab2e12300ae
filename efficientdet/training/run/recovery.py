"""Choosing the files that a run resumes from. They are not last.pth and best.pth after a failed or damaged save."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from efficientdet.common.console import log
from efficientdet.common.files import advice_for_write_error, atomic_write, replace_file
from efficientdet.config.model_paths import BEST, LAST, METRICS, open_weights
from efficientdet.config.moved_sources import APPLIED_FIXES
from efficientdet.data.index.run_splits import SPLITS
from efficientdet.errors import InputError
from efficientdet.training.run.run_folder import CONFIG, EVENTS, LOCK, PENDING, PREVIOUS
from efficientdet.weights.checkpoint import Checkpoint, load_checkpoint
from efficientdet.weights.safe_load import safe_load

DAMAGED = "last.damaged.pth"


@dataclass(frozen=True)
class SavedRun:
    """The newest usable save of a run."""

    checkpoint: Checkpoint
    last: Path  # the file of `checkpoint`
    best: Path  # the file with the best weights up to `checkpoint`, which may not exist

    def restore(self) -> None:
        """Make these files the last.pth and best.pth of their folder, which this process has locked."""
        folder = self.last.parent
        try:
            if self.best.name != BEST:
                replace_file(self.best, folder / BEST)
            (folder / PENDING[BEST]).unlink(missing_ok=True)  # It is damaged, or newer than `checkpoint`.
            if self.last.name == PENDING[LAST]:
                replace_file(self.last, folder / LAST)
            elif self.last.name == PREVIOUS[LAST]:
                if (folder / LAST).exists():
                    replace_file(folder / LAST, folder / DAMAGED)
                _copy_file(self.last, folder / LAST)
        except OSError as error:
            raise InputError(
                f"{folder}: cannot be written ({error.strerror}). {advice_for_write_error(error)}, then resume again."
            ) from error

    def copy_to(self, folder: Path) -> None:
        """Copy the run to `folder`. last.pth is copied last, because its presence makes the folder a run."""
        source = self.last.parent
        files = {name: source / name for name in (CONFIG, METRICS, SPLITS, APPLIED_FIXES)}
        files |= {BEST: self.best, LAST: self.last}
        try:
            if (source / EVENTS).is_dir():
                shutil.copytree(source / EVENTS, folder / EVENTS, dirs_exist_ok=True)
            for name, file in files.items():
                if file.exists():
                    _copy_file(file, folder / name)
        except OSError as error:
            raise InputError(f"{source} cannot be copied to {folder} ({error}).") from error


@contextmanager
def discard_refused_copy(source: Path, folder: Path) -> Iterator[None]:
    """Remove the copy of the run `source` from `folder` if the command is refused, so that it blocks no later one."""
    try:
        yield
    except InputError:
        if not (folder / PREVIOUS[LAST]).exists():  # Otherwise the copy has been trained further.
            events = sorted((source / EVENTS).rglob("*"), reverse=True)
            names = [
                LAST,
                BEST,
                CONFIG,
                METRICS,
                SPLITS,
                APPLIED_FIXES,
                *(str(each.relative_to(source)) for each in events),
                EVENTS,
                LOCK,
            ]
            for path in (*(folder / name for name in names), folder):
                with suppress(OSError):  # It was not copied, or it is a folder that has other files too.
                    if path.is_dir():
                        path.rmdir()
                    else:
                        path.unlink()
        raise


def load_saved_run(file: Path) -> SavedRun:
    """Load the checkpoint `file`. If it is a last.pth that is damaged or missing, load the save before it."""
    folder = file.parent
    pending_best = folder / PENDING[BEST]
    best = pending_best if pending_best.exists() and not _is_damaged(pending_best) else folder / BEST
    if file.name != LAST:
        return SavedRun(load_checkpoint(file), file, folder / BEST)
    pending = folder / PENDING[LAST]
    if pending.exists() and not _is_damaged(pending):
        file = pending
    elif pending.exists():
        log.warning("%s is damaged, so it is not used.", pending)
    previous = folder / PREVIOUS[LAST]
    try:
        return SavedRun(load_checkpoint(file), file, best)
    except InputError:
        # A file of a newer release, or one that we may not read, is not damaged. Going back would lose its progress.
        if not previous.exists() or (file.exists() and not _is_damaged(file)) or _is_damaged(previous):
            raise
    checkpoint = load_checkpoint(previous)
    fault = "damaged" if file.exists() else "missing"
    log.warning("%s is %s. The run resumes from the save before it, at step %d.", file, fault, checkpoint.step)
    # The lost steps may have written a best.pth that this checkpoint's metrics do not know.
    candidates = (best, folder / BEST, folder / PREVIOUS[BEST])
    return SavedRun(checkpoint, previous, next((each for each in candidates if _is_best_of(each, checkpoint)), best))


def _is_damaged(file: Path) -> bool:
    open_weights(file).close()
    try:
        safe_load(file)
    except InputError:
        return True
    return False


def _is_best_of(file: Path, checkpoint: Checkpoint) -> bool:
    if checkpoint.training is None or not file.exists() or _is_damaged(file):
        return False
    state = checkpoint.training["state"]
    return load_checkpoint(file).step in (x["step"] for x in state["history"] if x["epoch"] == state["best_epoch"])


def _copy_file(source: Path, target: Path) -> None:
    with source.open("rb") as original, atomic_write(target) as copy:
        shutil.copyfileobj(original, copy)
