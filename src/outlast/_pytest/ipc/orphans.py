"""Finding what a run's tests have started, once it is no longer below the run.

That happens if the main process and the fork server are killed together, or where orphans cannot be adopted.
"""

import contextlib
import fcntl
import functools
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from outlast._system import processes

MARK = "_OUTLAST_SCRATCH"  # a variable of each worker


def claim(scratch: Path) -> int:
    """Returns what to keep open while the run lives. Unlike `flock`, this lock does not pass to a fork."""
    lock = os.open(scratch / "claiming", os.O_RDWR | os.O_CREAT, 0o600)
    with contextlib.suppress(OSError):  # a file system without locks
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        (scratch / "claiming").rename(scratch / f"owner-{os.getpid()}")
    return lock


def find(scratch: Path) -> list[psutil.Process]:
    """A child that only forked shows no variable that was set after its program began, but shares our memory."""
    shared = os.fsencode(scratch / "status")
    return processes.matching(
        lambda process: (
            process.environ().get(MARK) == str(scratch)
            or shared in Path(f"/proc/{process.pid}/maps").read_bytes()
        )
    )


def end_abandoned() -> Iterator[str]:
    """End what this user's killed runs have left, and describe each."""
    temporary = Path(tempfile.gettempdir()).resolve()
    # Not pathlib's glob, which raises if another run removes its folder meanwhile.
    for owner in map(temporary.joinpath, glob.glob("outlast-*/owner-*", root_dir=temporary)):  # noqa: PTH207
        # Closing a file drops this process's own lock on it.
        with contextlib.suppress(OSError):
            if owner.name == f"owner-{os.getpid()}" or owner.parent.lstat().st_uid != os.getuid():
                continue
            with owner.open("r+b") as lock:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                yield from map(processes.describe, find(owner.parent))
                processes.end(functools.partial(find, owner.parent))
                shutil.rmtree(owner.parent)
