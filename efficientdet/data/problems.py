"""What was mended, left out or noticed in a dataset."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from efficientdet.common.console import printable

MAX_RECORDS = 1000  # kept of each problem; its count covers them all

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Problem:
    kind: str  # a stable name, for programs
    severity: Severity
    file: str
    message: str  # what was found, and what was done about it
    mend: str
    count: int = 1
    records: tuple[str, ...] = ()

    def describe(self, records: int) -> str:
        """One line, which names at most that many records."""
        text = f"{self.file}: {self.message}" if self.file else self.message
        if self.records:
            shown = self.records[:records]
            more = f"; and {self.count - len(shown):,} more" if self.count > len(shown) else ""
            text += f" ({self.count:,}): {'; '.join(shown)}{more}"
        return printable(f"{text}. {self.mend}".strip())


class Problems(list[Problem]):
    """Gathers the problems of one file."""

    def __init__(self, file: str) -> None:
        super().__init__()
        self.file = file

    def add(
        self, kind: str, message: str, records: Iterable[str], mend: str = "", severity: Severity = "warning"
    ) -> None:
        """Adds nothing when there are no records."""
        remaining = iter(records)
        if kept := tuple(islice(remaining, MAX_RECORDS)):
            self.append(Problem(kind, severity, self.file, message, mend, len(kept) + sum(1 for _ in remaining), kept))
