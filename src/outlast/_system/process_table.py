"""Who is below whom, and how much memory they add, cheaply enough to ask ten times a second. Linux only.

Only a process that is new since the last look is read. `stat` and `statm` take no lock that a process stuck in a
driver could hold, as `smaps` does.
"""

import enum
import mmap
from collections import defaultdict

from outlast._system.unpatched import kernel_text, real

# Among the fields of `stat` that follow the name
_STATE, _PARENT, _FLAGS, _MINOR_FAULTS, _MAJOR_FAULTS, _THREADS = 0, 1, 6, 7, 9, 17
_EXITING = 0x4 | 0x200  # PF_EXITING and PF_DUMPCORE
_FORKED_WITHOUT_EXEC = 0x40
_ONE_READ = 1024  # bytes


class Life(enum.Enum):
    RUNNING = enum.auto()
    EXITING = enum.auto()
    ENDED = enum.auto()


class ProcessTable:
    def __init__(self) -> None:
        self._listing: list[str] = []
        self._parents: dict[int, int] = {}
        self._children: dict[int, list[int]] = {}
        self._inherited: dict[int, int] = {}  # by a fork, in bytes

    def refresh(self) -> None:
        try:
            listing = real.listdir("/proc")
        except OSError:
            return
        if listing == self._listing:
            return
        self._listing, known, self._parents = listing, self._parents, {}
        self._children = defaultdict(list)
        for pid in map(int, filter(str.isdigit, listing)):
            parent = self._parents[pid] = known[pid] if pid in known else _stat(pid, _PARENT)
            self._children[parent].append(pid)
        self._inherited = {pid: size for pid, size in self._inherited.items() if pid in self._parents}

    def __contains__(self, pid: object) -> bool:
        return pid in self._parents

    def below(self, pid: int) -> list[int]:
        found = list(self._children.get(pid, ()))
        for each in found:
            # A number that is used again could close a circle.
            found += (child for child in self._children.get(each, ()) if child != pid)
        return found

    def memory_below(self, pid: int) -> dict[int, int]:
        """Each descendant's private memory. Of a fork, only what it has beyond its parent's counts."""
        sizes = {}
        for child in self.below(pid):
            # In this order, since a program that is just being started has its parent's size until the exec.
            forked, size = _stat(child, _FLAGS) & _FORKED_WITHOUT_EXEC, private_memory(child)
            if forked:
                if child not in self._inherited:
                    self._inherited[child] = min(size, private_memory(self._parents[child]))
                size -= self._inherited[child]
            sizes[child] = max(size, 0)
        return sizes


def _stat_fields(pid: int) -> list[str]:
    return kernel_text(f"/proc/{pid}/stat", _ONE_READ).rpartition(")")[2].split()


def _stat(pid: int, field: int) -> int:
    fields = _stat_fields(pid)
    return int(fields[field]) if fields else 0


def stage_of_life(pid: int) -> Life:
    fields = _stat_fields(pid)
    # A zombie's other threads may still be ending.
    if not fields or (fields[_STATE] in "ZX" and fields[_THREADS] == "1"):
        return Life.ENDED
    return Life.EXITING if int(fields[_FLAGS]) & _EXITING else Life.RUNNING


def page_faults(pid: int) -> int:
    return _stat(pid, _MINOR_FAULTS) + _stat(pid, _MAJOR_FAULTS)


def resident_memory(pid: int) -> int:
    pages = kernel_text(f"/proc/{pid}/statm", _ONE_READ).split()
    return int(pages[1]) * mmap.PAGESIZE if pages else 0


def private_memory(pid: int) -> int:
    pages = kernel_text(f"/proc/{pid}/statm", _ONE_READ).split()
    return (int(pages[1]) - int(pages[2])) * mmap.PAGESIZE if pages else 0
