"""The options of `tune` that `train` does not have, and the CPUs and GPUs that each trial gets."""

import math
import re
from dataclasses import dataclass
from typing import Any

from efficientdet.config import parsers
from efficientdet.config.settings import Settings
from efficientdet.errors import InputError

DEFAULT_TRIALS = 16
MAX_TRIALS = 1000
MAX_DEFAULT_CPUS = 8  # for a trial on the CPU. Above this, a second trial makes better use of the cores.


@dataclass(frozen=True)
class SearchOptions:
    """The flags of the same names. None means that the search chooses the value."""

    trials: int | None = None
    address: str | None = None
    cpus_per_trial: int | None = None
    gpus_per_trial: float | None = None
    max_concurrent: int | None = None


@dataclass(frozen=True)
class TrialResources:
    """What each trial gets."""

    cpus: int
    gpus: float
    max_concurrent: int  # the number of trials that run at a time on the current nodes
    device_settings: dict[str, Any]  # `device` and `devices` for the trial's run

    def __str__(self) -> str:
        gpus = f" and {self.gpus:g} {'GPUs' if self.gpus > 1 else 'GPU'}" if self.gpus else ""
        return f"{self.cpus} {'CPUs' if self.cpus > 1 else 'CPU'}{gpus} each, {self.max_concurrent} at a time"


def parse_address(value: Any) -> str:
    """Check `value` for `--address`, and return it as a string."""
    parse_host_and_port(value)
    return str(value)


def parse_host_and_port(value: Any) -> tuple[str, int]:
    """Split `value`, which is HOST:PORT or [IPv6]:PORT, or raise ValueError."""
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:]+)\]|([\w.-]{1,253})):(\d{1,5})", str(value), re.ASCII)
    if match is None or not 0 < int(match[3]) < 2**16:
        raise ValueError("expected HOST:PORT, as `ray start --head` prints it, with no ray:// or http://")
    return match[1] or match[2], int(match[3])


def parse_gpu_count(value: Any) -> float:
    """Parse `value` for `--gpus_per_trial`, or raise ValueError."""
    count = parsers.number(0, 64)(value)
    if (count > 1 and count != int(count)) or 0 < count < 0.01:
        raise ValueError("expected a whole number, or a fraction of one GPU such as 0.5")
    return count


def check_resources(options: SearchOptions, settings: Settings) -> None:
    """Raise InputError if the device `settings` cannot be used in a search, or contradict `options`."""
    if ":" in settings.device:
        raise InputError(
            f"device cannot be {settings.device} in a search, because Ray assigns the GPUs. "
            "Remove it, and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    gpus = options.gpus_per_trial
    if gpus is None:
        return
    if gpus and settings.device_name == "cpu":
        raise InputError(f"--gpus_per_trial is {gpus:g}, but device or num_gpus asks for the CPU. Remove one of them.")
    if not gpus and settings.device not in ("auto", "cpu"):
        raise InputError(f"--gpus_per_trial is 0, but device is {settings.device}. Remove one of them.")
    if gpus and settings.devices not in (None, math.ceil(gpus)):
        raise InputError(f"--gpus_per_trial is {gpus:g}, but devices is {settings.devices}. Remove devices.")


def trial_resources(nodes: list[dict[str, float]], options: SearchOptions, settings: Settings) -> TrialResources:
    """Choose the CPUs and GPUs of each trial.

    Args:
        nodes: Ray's resources of each node. Only `CPU` and `GPU` are used.
        options: The options of the search.
        settings: The settings that all trials have.

    Raises:
        InputError: No node is large enough for a trial.
    """
    sizes = [(node.get("CPU", 0), node.get("GPU", 0)) for node in nodes]
    devices = settings.devices or 1
    gpus = options.gpus_per_trial
    if gpus is None:
        expects_gpus = settings.device == "cuda" or any(node_gpus for _, node_gpus in sizes)
        gpus = devices if expects_gpus and settings.device_name != "cpu" else 0
    if gpus:  # A trial gets the same fraction of a node's CPUs as of its GPUs.
        cpu_limits = [node_cpus * gpus / node_gpus for node_cpus, node_gpus in sizes if node_gpus >= gpus]
    else:
        cpu_limits = [MAX_DEFAULT_CPUS * devices, *(node_cpus for node_cpus, _ in sizes if node_cpus)]
    cpus = options.cpus_per_trial or max(1, int(min(cpu_limits, default=1)))
    capacity = sum(int(min(node_cpus // cpus, _gpu_capacity(node_gpus, gpus))) for node_cpus, node_gpus in sizes)
    if not capacity:
        available = dict.fromkeys(f"{node_cpus:g} CPUs and {node_gpus:g} GPUs" for node_cpus, node_gpus in sizes)
        raise InputError(
            f"A trial needs {cpus} CPUs and {gpus:g} GPUs on one node, but the nodes have {'; '.join(available)}. "
            "Lower --cpus_per_trial or --gpus_per_trial."
        )
    device = "cpu" if options.gpus_per_trial == 0 else settings.device_name
    max_concurrent = min(capacity, options.max_concurrent or capacity)
    return TrialResources(cpus, gpus, max_concurrent, {"device": device, "devices": math.ceil(gpus) or devices})


def _gpu_capacity(node_gpus: float, trial_gpus: float) -> float:
    """The number of trials that fit on a node's GPUs. A fractional GPU cannot be split between two GPUs."""
    if not trial_gpus:
        return math.inf
    return node_gpus // trial_gpus if trial_gpus >= 1 else node_gpus * int(1 / trial_gpus)
