"""Finding and ending what a run's tests have started.

It is no longer below the run if the main process and the fork server are killed together, or where orphans
cannot be adopted.
"""

import contextlib
import fcntl
import functools
import glob
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Container, Iterator
from pathlib import Path

import psutil

from outlast._system import processes

MARK = "_OUTLAST_SCRATCH"  # a variable of each worker
_TIME_TO_FOLLOW = 2.5  # seconds; PyTorch's manager of shared memory waits for two after its last client


class PatientTermination:
    """Ends processes, but first lets those leave by themselves that may be about to. Never blocks.

    A helper such as Python's resource tracker learns of its parent's end through a pipe, and then cleans up after it.
    """

    def __init__(
        self,
        find: Callable[[], list[psutil.Process]],
        grace: float,
        workers: Container[int | None] = (),
        on_signal: Callable[[psutil.Process], object] | None = None,
    ) -> None:
        """`workers` are ended at once, and so is everything if there is no `grace`."""
        self._find, self._grace, self._on_signal = find, grace, on_signal
        self._helpers = [each for each in find() if grace and each.pid not in workers and _has_own_pipe(each)]
        self._wait_until = time.monotonic() + _TIME_TO_FOLLOW
        self._terminate()

    def _terminate(self) -> None:
        def find() -> list[psutil.Process]:
            return [each for each in self._find() if each not in self._helpers]

        if self._on_signal:
            for process in find():
                self._on_signal(process)
        self._termination = processes.Termination(find, self._grace, patience=5)

    @property
    def given_up(self) -> bool:
        return self._termination.given_up and not self._helpers

    def hurry(self) -> None:
        self._wait_until = self._grace = 0
        self._termination.hurry()

    def poll(self) -> bool:
        """Returns whether all have gone."""
        others_gone = self._termination.poll() or self._termination.given_up
        if self._helpers and others_gone:
            if time.monotonic() < self._wait_until and any(map(processes.is_alive, self._helpers)):
                return False
            self._helpers = []
            self._terminate()
        return not self._helpers and self._termination.poll()

    def wait(self) -> list[psutil.Process]:
        """Block until all have gone or cannot be ended. Returns the survivors."""
        while not self.poll() and not self.given_up:
            time.sleep(0.005)
        return self._termination.alive


def _has_own_pipe(process: psutil.Process) -> bool:
    """Whether it holds a pipe that this process does not, as it does the run's standard streams."""
    return bool(_pipes(process.pid) - _pipes(os.getpid()))


def _pipes(pid: int) -> set[str]:
    found = set()
    with contextlib.suppress(OSError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                found.add(str(descriptor.readlink()))
    return {name for name in found if name.startswith("pipe:")}


def claim(scratch: Path) -> int:
    """Mark the scratch folder as a live run's, until the returned descriptor is closed. No fork inherits this lock."""
    lock = os.open(scratch / "claiming", os.O_RDWR | os.O_CREAT, 0o600)
    with contextlib.suppress(OSError):  # a file system without locks
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        (scratch / "claiming").rename(scratch / f"owner-{os.getpid()}")
    return lock


def is_abandoned(scratch: Path) -> bool:
    """Whether the run's main process is known to have gone."""
    for owner in scratch.glob("owner-*"):
        with contextlib.suppress(OSError), owner.open("r+b") as lock:
            os.lockf(lock.fileno(), os.F_TEST, 0)
            return True
    return False


def find(scratch: Path) -> list[psutil.Process]:
    """The processes that came from a run's workers.

    One that only forked shows no new variable, but shares our memory.
    """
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
