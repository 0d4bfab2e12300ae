"""Problems that were found in a dataset, with what was done about them and how to fix them."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any, Literal

from efficientdet.common.console import printable

MAX_RECORDS = 1000  # stored for each problem; its `count` includes the rest

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Problem:
    """One kind of problem in one file."""

    kind: str  # a stable name, for programs
    severity: Severity
    file: str
    message: str  # what was found, and what was done about it
    fix: str  # what the user can do
    count: int = 1
    records: tuple[str, ...] = ()  # the affected images, boxes or classes

    def describe(self, max_records: int) -> str:
        """Return one line of text, which names at most `max_records` records."""
        text = f"{self.file}: {self.message}" if self.file else self.message
        if self.records:
            shown = self.records[:max_records]
            more = f"; and {self.count - len(shown):,} more" if self.count > len(shown) else ""
            text += f" ({self.count:,}): {'; '.join(shown)}{more}"
        return printable(f"{text}. {self.fix}".strip())

    def to_json(self) -> dict[str, Any]:
        """Return the problem as `check --json` prints it. The published key of `fix` is `mend`."""
        return {"mend" if key == "fix" else key: value for key, value in asdict(self).items()}


class ProblemList(list[Problem]):
    """Collects the problems of `file`."""

    def __init__(self, file: str) -> None:
        self.file = file

    def add(
        self, kind: str, message: str, records: Iterable[str], fix: str = "", severity: Severity = "warning"
    ) -> None:
        """Append a problem, unless `records` is empty. The arguments are the fields of `Problem`."""
        remaining = iter(records)
        if kept := tuple(islice(remaining, MAX_RECORDS)):
            self.append(Problem(kind, severity, self.file, message, fix, len(kept) + sum(1 for _ in remaining), kept))


def join_problems(problems: Iterable[Problem]) -> list[Problem]:
    """Return `problems`, with those that differ only in their records and files as one."""
    groups: dict[tuple[str, str], list[Problem]] = {}
    for problem in dict.fromkeys(problems):
        groups.setdefault((problem.kind, problem.message), []).append(problem)
    return [
        replace(
            group[0],
            count=sum(each.count for each in group),
            records=tuple(islice((record for each in group for record in each.records), MAX_RECORDS)),
        )
        for group in groups.values()
    ]
