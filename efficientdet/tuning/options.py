"""The choices that belong to a search and not to a run."""

import re
from dataclasses import dataclass
from typing import Any

from efficientdet.config import values

USUAL_TRIALS, MOST_TRIALS = 16, 1000


@dataclass(frozen=True)
class Options:
    """None leaves the choice to the search."""

    trials: int | None = None
    address: str | None = None
    cpus_per_trial: int | None = None
    gpus_per_trial: float | None = None
    max_concurrent: int | None = None

    def flags(self) -> list[str]:
        """Those that a resumed search needs again."""
        given = {key: value for key, value in vars(self).items() if value is not None and key != "trials"}
        return [word for key, value in given.items() for word in (f"--{key}", str(value))]


def address(value: Any) -> str:
    host_and_port(value)
    return str(value)


def host_and_port(value: Any) -> tuple[str, int]:
    parts = re.fullmatch(r"(?:\[([0-9a-fA-F:]+)\]|([\w.-]{1,253})):(\d{1,5})", str(value), re.ASCII)
    if parts is None or not 0 < int(parts[3]) < 2**16:
        raise ValueError("expected HOST:PORT, as `ray start --head` prints it, with no ray:// or http://")
    return parts[1] or parts[2], int(parts[3])


def gpu_count(value: Any) -> float:
    count = values.number(0, 64)(value)
    if (count > 1 and count != int(count)) or 0 < count < 0.01:
        raise ValueError("expected a whole number, or a share of one GPU such as 0.5")
    return count
