"""Telling the kernel's OOM killer from any other sender of SIGKILL, by the kernel's count of its victims."""

import functools
import re

from outlast._system import cgroups
from outlast._system.unpatched import kernel_text

KILLER = "the kernel's OOM killer (SIGKILL), for want of memory"


def kills(root: str = "") -> int:
    """The victims so far in this process's cgroup or, where that keeps no count, on the machine."""
    path = _counter(root)
    return (path and _read_count(path)) or 0


@functools.cache
def _counter(root: str) -> str | None:
    # A group that has no memory controller is counted in the nearest above it that has.
    names = ("memory.events", "memory.oom_control")
    paths = [f"{group}/{name}" for group in cgroups.folders("memory", root) for name in names]
    return next((path for path in [*paths, f"{root}/proc/vmstat"] if _read_count(path) is not None), None)


def _read_count(path: str) -> int | None:
    found = re.search(r"^oom_kill (\d+)", kernel_text(path), re.MULTILINE)
    return int(found[1]) if found else None
