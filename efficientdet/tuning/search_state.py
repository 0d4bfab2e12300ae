"""The state of a search and its trials, stored in search.json. Resuming needs only this and the trials' run folders.

The field names of both classes are the keys of that file.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from efficientdet.common.files import advice_for_write_error, read_text, write_text
from efficientdet.config.settings import Settings
from efficientdet.errors import InputError, TrainingError
from efficientdet.tuning.search_space import SearchSpace, parse_space, without_keys

STATE_FILE = "search.json"
BEST_SETTINGS_FILE = "best.yaml"
_FORMAT_VERSION = 1


@dataclass
class Trial:
    """One training run of a search."""

    number: int  # from 1
    values: dict[str, Any]  # the value of each searched setting
    status: Literal["unfinished", "finished", "stopped", "failed"] = "unfinished"  # "stopped" is by ASHA
    scores: list[list[Any]] = field(default_factory=list)  # [epoch, mAP50-95] for each validation
    error: str | None = None
    retry: bool = False  # whether the failure may be temporary, so that --resume runs the trial again
    nodes: list[str] = field(default_factory=list)  # the node of each start and restart

    @property
    def name(self) -> str:
        """The name of the trial and of its run folder."""
        return f"trial-{self.number:03}"

    @property
    def is_default(self) -> bool:
        """Whether this is the first trial, which has the default values."""
        return self.number == 1

    @property
    def status_text(self) -> str:
        """The status as it is printed."""
        return "stopped early" if self.status == "stopped" else self.status

    @property
    def overrides(self) -> dict[str, Any]:
        """The settings that this trial changes. The first changes none, so it is exactly the run of `train`."""
        return {} if self.is_default else self.values

    @property
    def ap(self) -> float | None:
        """The best mAP50-95 so far, or None before the first validation."""
        return max((ap for _, ap in self.scores), default=None)

    @property
    def epochs(self) -> int:
        """The epoch of the last validation, or 0."""
        return self.scores[-1][0] if self.scores else 0


@dataclass
class SearchState:
    """The settings, the search space and the trials of a search."""

    folder: Path  # not stored
    asked: dict[str, Any]  # the settings that the user gave
    pinned: dict[str, Any]  # settings that were resolved once, so that they are the same in all trials
    block: dict[str, Any]  # the search space, as a `search:` block
    fingerprints: dict[str, str]  # of each split of the dataset
    disk_cache: bool  # whether the decoded images fit on the disk when the search began
    planned: int  # the total number of trials to run
    trials: list[Trial]
    score_caveat: str = ""  # as in TrainState. It is the same for all trials.

    @property
    def space(self) -> SearchSpace:
        """The parsed search space."""
        return parse_space(self.block, str(self.folder / STATE_FILE))

    @property
    def settings(self) -> dict[str, Any]:
        """The settings of every trial, before its own overrides."""
        return without_keys(self.asked | self.pinned, ["search"])

    @property
    def is_finished(self) -> bool:
        """Whether all planned trials have ended."""
        return len(self.trials) >= self.planned and all(trial.status != "unfinished" for trial in self.trials)

    @property
    def best(self) -> Trial | None:
        """The best trial that has a score and has not failed, if there is one."""
        first = self.ranked()[0]
        return None if first.status == "failed" or first.ap is None else first

    def ranked(self) -> list[Trial]:
        """Return the trials, best first. The earlier trial wins a tie, so only a higher score beats the defaults."""
        return sorted(
            self.trials, key=lambda trial: (trial.status == "failed", trial.ap is None, -(trial.ap or 0), trial.number)
        )

    def save(self) -> None:
        """Write search.json."""
        stored = {"format_version": _FORMAT_VERSION, **without_keys(asdict(self), ["folder"])}
        with self.explain_write_errors():
            write_text(self.folder / STATE_FILE, json.dumps(stored) + "\n")

    @classmethod
    def load(cls, folder: Path) -> "SearchState":
        """Read the search.json in `folder`, or raise InputError."""
        file = folder / STATE_FILE
        try:
            stored = json.loads(read_text(file))
            if stored["format_version"] != _FORMAT_VERSION:
                raise InputError(f"{file} is from another version of efficientdet. Resume it with that version.")
            del stored["format_version"]
            return cls(folder, **stored | {"trials": [Trial(**trial) for trial in stored["trials"]]})
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(f"{file} is damaged ({error}). Start a new search with another --output.") from error

    @contextmanager
    def explain_write_errors(self) -> Iterator[None]:
        """Turn an OSError from writing one of the search's own files into a TrainingError."""
        try:
            yield
        except OSError as error:
            raise TrainingError(
                f"{self.folder}: cannot be written ({error.strerror}). {advice_for_write_error(error)}, "
                "then continue with --resume."
            ) from error


def searches_folder(settings: Settings) -> Path:
    """Return the folder of the searches of the project in `settings`."""
    return settings.runs_folder / "searches"


def find_search_to_resume(settings: Settings) -> Path | None:
    """Return the folder of the search that `settings` resume, or None if a new one starts."""
    if isinstance(settings.resume, Path):
        folder = settings.resume.parent if settings.resume.name == STATE_FILE else settings.resume
        if not (folder / STATE_FILE).is_file():
            raise InputError(f"--resume: {folder / STATE_FILE} does not exist. Give the folder of a search.")
        if settings.output is not None and settings.output.resolve() != folder.resolve():
            raise InputError(f"A search resumes in its own folder, {folder}. Remove --output.")
        return folder
    if not settings.resume:
        return None
    root = settings.output or searches_folder(settings)
    folders = [file.parent for file in root.glob(STATE_FILE if settings.output else f"*/{STATE_FILE}")]
    return max(folders, key=lambda folder: (folder / STATE_FILE).stat().st_mtime_ns, default=None)
