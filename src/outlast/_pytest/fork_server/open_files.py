"""What the suite opens while it is imported. A fork would share it between all workers."""

import contextlib
import fcntl
import os
import stat
import sys
from pathlib import Path

from outlast._system.unpatched import real

_DESCRIPTORS = "/proc/self/fd"
_UNUSED_IN_WORKERS = (".coverage", ".testmondata")  # their adapters see to that


class OpenFiles:
    def __init__(self) -> None:
        self._inherited = {_identity(status) for _, status in _open_now()}
        self._opened_by: dict[tuple[int, int], str] = {}

    def look(self, place: str) -> None:
        """Blame `place` for whatever is new since the last look."""
        for _, status in _open_now():
            self._opened_by.setdefault(_identity(status), place)

    def _the_suites(self) -> list[tuple[int, os.stat_result]]:
        """Less those that are only written, which is safer through one shared offset."""
        return [
            (descriptor, status)
            for descriptor, status in _open_now()
            if _identity(status) in self._opened_by.keys() - self._inherited
            and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
        ]

    def connection(self) -> str | None:
        """One that two processes cannot both use."""
        for descriptor, status in self._the_suites():
            target = Path(_DESCRIPTORS, str(descriptor)).readlink().name
            if stat.S_ISSOCK(status.st_mode):
                what = "a socket"
            elif stat.S_ISFIFO(status.st_mode):
                what = "a pipe"
            elif target.startswith("anon_inode:[eventpoll"):
                what = "an event loop"
            elif (
                stat.S_ISREG(status.st_mode)
                and _is_database(descriptor)
                and not target.startswith(_UNUSED_IN_WORKERS)
            ):
                what = f"the database {target}"
            else:
                continue
            return f"{what} was opened by {self._opened_by[_identity(status)]}"
        return None

    def offsets(self) -> dict[int, int]:
        found = {}
        for descriptor, status in self._the_suites():
            if stat.S_ISREG(status.st_mode):
                with contextlib.suppress(OSError):
                    found[descriptor] = real.lseek(descriptor, 0, os.SEEK_CUR)
        return found


def _open_now() -> list[tuple[int, os.stat_result]]:
    found = []
    for descriptor in map(int, os.listdir(_DESCRIPTORS)) if sys.platform == "linux" else ():  # noqa: PTH208
        with contextlib.suppress(OSError):  # the listing's own
            found.append((descriptor, real.fstat(descriptor)))
    return found


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _is_database(descriptor: int) -> bool:
    try:
        return real.pread(descriptor, 16, 0) == b"SQLite format 3\0"
    except OSError:
        return False
