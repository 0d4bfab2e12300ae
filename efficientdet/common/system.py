"""What this process may really use, a container's limits included."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def _groups(controller: str) -> Iterator[Path]:
    """The folders whose limits bind this process, under cgroups version 1 or 2."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, own = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(own.lstrip("/"))
            yield from (CGROUP_ROOT / controllers / part for part in (relative, *relative.parents))


def _words(file: Path) -> list[str]:
    return file.read_text().split() if os.access(file, os.R_OK) else []


def available_memory() -> int:
    """Bytes."""
    available = psutil.virtual_memory().available
    for group in _groups("memory"):
        for limit_file, use_file in (
            ("memory.max", "memory.current"),
            ("memory.limit_in_bytes", "memory.usage_in_bytes"),
        ):
            limit, used, stat = _words(group / limit_file), _words(group / use_file), _words(group / "memory.stat")
            if limit and used and limit[0].isdigit():
                reclaimable = int(dict(zip(stat[::2], stat[1::2], strict=True)).get("inactive_file", 0))
                available = min(available, int(limit[0]) - int(used[0]) + reclaimable)
    return max(available, 0)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _groups("cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def tune_malloc() -> None:
    """Stop glibc from handing each large tensor back to the kernel: the page faults cost half of a CPU step.

    This affects the whole process, so only our own commands and processes call it, never an import.
    """
    if platform.system() == "Linux" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)  # never trim
