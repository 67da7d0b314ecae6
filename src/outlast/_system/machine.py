"""The CPUs and memory that this process may use: the machine's, or less inside a container or a batch job."""

import functools
import math
import os
import re
from pathlib import Path
from typing import NamedTuple

import psutil

from outlast._system import cgroups
from outlast._system.unpatched import kernel_text

_ROOT = Path("/")


class Memory(NamedTuple):
    total: int
    available: int


def usable_cpus(root: Path = _ROOT) -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups(root, "cpu"):
        version_1 = (group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        quota = _words(group / "cpu.max") or [word for path in version_1 for word in _words(path)]
        if len(quota) == 2 and quota[0].isdigit():  # "max" and "-1" mean no quota
            cpus = min(cpus, math.ceil(int(quota[0]) / int(quota[1])))
    return max(cpus, 1)


@functools.cache
def cpu_model() -> str:
    """The CPU's name, from the same lines that Slurm's wrapper reads. Arm and POWER have no `model name`."""
    found = re.search(
        r"^(?:model name|CPU part|cpu)\t+: (.*)", kernel_text("/proc/cpuinfo", 4096), re.MULTILINE
    )
    return " ".join(found[1].split()) if found else ""


def idle_seconds() -> list[float]:
    """How long each CPU on which this process may run has been idle."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    times = psutil.cpu_times(percpu=True)
    return [each.idle for number, each in enumerate(times) if allowed is None or number in allowed]


def memory(root: Path = _ROOT) -> Memory:
    host = psutil.virtual_memory()
    total, available = host.total, host.available
    for group in _cgroups(root, "memory"):
        # Beyond `memory.high` nothing is killed, but the kernel slows the group to a crawl.
        limits = [
            word for name in ("max", "high", "limit_in_bytes") for word in _words(group / f"memory.{name}")
        ]
        if (limit := min(map(int, filter(str.isdigit, limits)), default=host.total)) >= host.total:
            continue
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes") or ["0"]
        words = _words(group / "memory.stat")
        stat = dict(zip(words[::2], words[1::2], strict=False))
        # The page cache counts as used, but the kernel gives it up before it kills anything.
        cache = sum(
            int(stat.get(f"total_{key}", stat.get(key, 0))) for key in ("inactive_file", "active_file")
        )
        total = min(total, limit)
        available = min(available, max(limit - int(used[0]) + cache, 0))
    return Memory(total, available)


@functools.cache
def _cgroups(root: Path, controller: str) -> list[Path]:
    """The folders of this process's cgroup and its ancestors, any of which may set the limit."""
    return [folder for folder in map(Path, cgroups.folders(controller, str(root))) if folder.is_dir()]


def _words(path: Path) -> list[str]:
    return kernel_text(path).split()
