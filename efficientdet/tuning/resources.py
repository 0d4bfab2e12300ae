"""The choices that belong to a search and not to a run."""

import math
import re
from dataclasses import dataclass
from typing import Any

from efficientdet.config import parsers
from efficientdet.config.settings import Settings
from efficientdet.errors import InputError

DEFAULT_TRIALS, MAX_TRIALS = 16, 1000


@dataclass(frozen=True)
class SearchOptions:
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
    count = parsers.number(0, 64)(value)
    if (count > 1 and count != int(count)) or 0 < count < 0.01:
        raise ValueError("expected a whole number, or a share of one GPU such as 0.5")
    return count


MAX_DEFAULT_CPUS = 8  # for a trial on the CPU; beyond this, a second trial makes better use of the cores

Node = dict[str, float]  # Ray's resources, of which CPU and GPU matter


@dataclass(frozen=True)
class TrialResources:
    cpus: int
    gpus: float
    at_once: int  # on the nodes that there are now
    settings: dict[str, Any]  # the devices, as a trial is told them

    def __str__(self) -> str:
        gpus = f" and {self.gpus:g} GPU{'s' * (self.gpus > 1)}" if self.gpus else ""
        return f"{self.cpus} CPU{'s' * (self.cpus > 1)}{gpus} each, {self.at_once} at a time"


def check_resources(options: SearchOptions, settings: Settings) -> None:
    if ":" in settings.device:
        raise InputError(
            f"device cannot be {settings.device} in a search, where Ray hands out the GPUs. "
            "Leave it out, and limit them with CUDA_VISIBLE_DEVICES."
        )
    if (gpus := options.gpus_per_trial) is None:
        return
    if gpus and _wants_cpu(settings):
        raise InputError(f"--gpus_per_trial is {gpus:g}, but device or num_gpus asks for the CPU. Leave one out.")
    if not gpus and settings.device not in ("auto", "cpu"):
        raise InputError(f"--gpus_per_trial is 0, but device is {settings.device}. Leave one out.")
    if gpus and settings.devices not in (None, math.ceil(gpus)):
        raise InputError(f"--gpus_per_trial is {gpus:g}, but devices is {settings.devices}. Leave devices out.")


def _wants_cpu(settings: Settings) -> bool:
    return settings.device == "cpu" or (settings.num_gpus == 0 and settings.device == "auto")


def trial_resources(nodes: list[Node], options: SearchOptions, settings: Settings) -> TrialResources:
    """Raises InputError if no node has room for a trial."""
    sizes = [(node.get("CPU", 0), node.get("GPU", 0)) for node in nodes]
    has_gpus, gpus = any(gpus for _, gpus in sizes), options.gpus_per_trial
    if gpus is None:
        gpus = (settings.devices or 1) if (has_gpus or settings.device == "cuda") and not _wants_cpu(settings) else 0
    if gpus:
        usual = min((cores * gpus / cards for cores, cards in sizes if cards >= gpus), default=1)
    else:
        usual = min([MAX_DEFAULT_CPUS * (settings.devices or 1), *(cores for cores, _ in sizes if cores)])
    cpus = options.cpus_per_trial or max(1, int(usual))
    room = sum(int(min(cores // cpus, _trials_on(cards, gpus))) for cores, cards in sizes)
    if not room:
        has = "; ".join(dict.fromkeys(f"{cores:g} CPUs and {cards:g} GPUs" for cores, cards in sizes))
        raise InputError(
            f"A trial needs {cpus} CPUs and {gpus:g} GPUs on one node, and the nodes have {has}. "
            "Lower --cpus_per_trial or --gpus_per_trial."
        )
    on_cpu = _wants_cpu(settings) or options.gpus_per_trial == 0
    devices = {"device": "cpu" if on_cpu else settings.device, "devices": math.ceil(gpus) or settings.devices or 1}
    return TrialResources(cpus, gpus, min(room, options.max_concurrent or room), devices)


def _trials_on(cards: float, gpus: float) -> float:
    if not gpus:
        return math.inf
    return cards // gpus if gpus >= 1 else cards * int(1 / gpus)  # a share cannot span two cards
