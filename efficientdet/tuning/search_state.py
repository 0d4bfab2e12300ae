"""All that a search has done, in one JSON file. A resumed search needs only this and its trials' folders."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from efficientdet.common.files import read_text, write_text
from efficientdet.errors import InputError, TrainingError
from efficientdet.tuning.search_space import Space, parse_space

STATE_FILE, BEST_SETTINGS, PLOT = "search.json", "best.yaml", "trials.png"
_FORMAT = 1

Status = Literal["unfinished", "finished", "stopped", "failed"]


@dataclass
class Trial:
    number: int  # from 1
    values: dict[str, Any]  # of the settings that are searched
    status: Status = "unfinished"
    scores: list[list[Any]] = field(default_factory=list)  # the epoch and the AP of each validation
    error: str | None = None
    retry: bool = False  # it failed for a reason that may have passed by the next --resume
    nodes: list[str] = field(default_factory=list)  # where it has run

    @property
    def name(self) -> str:
        return f"trial-{self.number:03}"

    @property
    def is_default(self) -> bool:
        return self.number == 1

    @property
    def status_text(self) -> str:
        return "stopped early" if self.status == "stopped" else self.status

    @property
    def changes(self) -> dict[str, Any]:
        """The first trial is given nothing, so that it is the very run that `train` would make."""
        return {} if self.is_default else self.values

    @property
    def ap(self) -> float | None:
        return max((ap for _, ap in self.scores), default=None)


@dataclass
class SearchState:
    folder: Path
    asked: dict[str, Any]  # the user's settings
    pinned: dict[str, Any]  # open choices that were made once, for all trials
    block: dict[str, Any]  # the space, as a `search:` block
    fingerprints: dict[str, str]  # of the data
    disk_cache: bool  # whether the decoded images fitted on the disk
    planned: int
    trials: list[Trial]

    @property
    def space(self) -> Space:
        return parse_space(self.block, str(self.folder / STATE_FILE))

    @property
    def settings(self) -> dict[str, Any]:
        """What every trial has, unless it is searched."""
        return {key: value for key, value in (self.asked | self.pinned).items() if key != "search"}

    @property
    def is_finished(self) -> bool:
        return len(self.trials) >= self.planned and all(trial.status != "unfinished" for trial in self.trials)

    def ranked(self) -> list[Trial]:
        """Best first. The earlier trial wins a tie, so the default is beaten only by a better score."""
        return sorted(self.trials, key=lambda t: (t.status == "failed", t.ap is None, -(t.ap or 0), t.number))

    @property
    def best(self) -> Trial | None:
        first = self.ranked()[0]
        return None if first.status == "failed" or first.ap is None else first

    def save(self) -> None:
        stored = {"format_version": _FORMAT, **asdict(self)}
        del stored["folder"]
        with self.writing():
            write_text(self.folder / STATE_FILE, json.dumps(stored) + "\n")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """For any file of the search's own."""
        try:
            yield
        except OSError as error:
            raise TrainingError(
                f"{self.folder}: cannot be written ({error.strerror}). Free some space, then carry on with --resume."
            ) from error

    @classmethod
    def load(cls, folder: Path) -> "SearchState":
        file = folder / STATE_FILE
        try:
            stored = json.loads(read_text(file))
            if stored["format_version"] != _FORMAT:
                raise InputError(f"{file} is from another version of efficientdet. Resume it with that one.")
            del stored["format_version"]
            return cls(folder, **stored | {"trials": [Trial(**trial) for trial in stored["trials"]]})
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(f"{file} is damaged ({error}). Start a new search with another --output.") from error
