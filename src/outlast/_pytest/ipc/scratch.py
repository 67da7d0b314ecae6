"""The run's scratch folder, and the shared memory in it that says what each worker is doing, even after its death.

Its files are found by path, so a forked worker, a spawned one and one under a wrapper all connect alike.
"""

import contextlib
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path

from outlast._pytest.ipc import orphans
from outlast._system.unpatched import real

# The fields of a slot's row of `status`. The main process writes the last three. LIMIT is a plain run's timeout.
PID, PHASE, INDEX, SINCE, CALL_SINCE, FIRST_USER, DEBUGGED, LIMIT, STOPPED, FAILURES, ATTEMPT = range(11)
# The parent of an MPI rank writes the first three. MEMORY is the worker's own before its test, in bytes.
RANK_PID, RANK_CODE, RANK_EXITED, MEMORY = range(ATTEMPT + 1, ATTEMPT + 5)
# Then memory, in bytes. The main process writes the first two, and the device monitor the rest. SAMPLED is when
# that last looked, below zero if it learned nothing, and 0 where there is no monitor. It outlasts the worker.
CHILDREN, VRAM_LIMIT, VRAM, VRAM_PEAK, VRAM_SHARED, SAMPLED = range(MEMORY + 1, MEMORY + 7)
_FIELDS = range(SAMPLED + 1)
AT_A_PROMPT = 2  # a value of DEBUGGED, which is otherwise true or false
SAMPLE_REQUESTS = "sample"  # a pipe to the device monitor


class Phase(IntEnum):
    STARTING = 0
    BETWEEN = 1
    SETUP = 2
    CALL = 3
    TEARDOWN = 4
    WAITING = 5  # for its next test, in the midst of a teardown
    OTHERS_TEARDOWN = 6  # of a wide fixture that only earlier tests used
    OTHERS_SETUP = 7  # of a wide fixture, for which a plain run charges the test that FIRST_USER names
    FINISHING = 8  # after its last test: hooks and clean-ups
    EXITING = 9  # waiting for threads, and running exit handlers
    HANDING_OVER = 10  # a plain run has found tests that need workers


@contextlib.contextmanager
def waiting(row: "memoryview[float]") -> Iterator[None]:
    """In a worker: keep what it waits for meanwhile from its test's time limit."""
    began, phase, row[PHASE] = real.monotonic(), row[PHASE], Phase.WAITING
    yield
    row[SINCE] += real.monotonic() - began
    row[PHASE] = phase


class Scratch:
    """The run's scratch folder, as any of its processes sees it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with (folder / "status").open("r+b") as file:
            self._status = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        self.wakeup = os.open(folder / "wakeup", os.O_RDWR | os.O_NONBLOCK)
        self._held: dict[str, int] = {}  # what the main process has made, by name
        self._lock: int | None = None

    @classmethod
    def create(cls, slots: int) -> "Scratch":
        folder = Path(tempfile.mkdtemp(prefix="outlast-")).resolve()
        with contextlib.ExitStack() as on_error:
            on_error.callback(shutil.rmtree, folder, ignore_errors=True)
            (folder / "status").write_bytes(bytes(8 * len(_FIELDS) * slots))
            os.mkfifo(folder / "wakeup")
            scratch = cls(folder)
            scratch._held = {"wakeup": scratch.wakeup, "status": os.open(folder / "status", os.O_RDWR)}
            scratch._lock = orphans.claim(folder)
            on_error.pop_all()
        return scratch

    def row(self, slot: int) -> "memoryview[float]":
        return self._status[slot * len(_FIELDS) : (slot + 1) * len(_FIELDS)]

    def path(self, slot: int, name: str) -> Path:
        return self.folder / f"{slot}.{name}"

    def mpi_job(self, number: int) -> Path:
        """The file with the specs of a launcher's ranks. It is there only while their slots are theirs."""
        return self.folder / f"mpi-{number}"

    # In the main process

    def make_pipe(self, name: str) -> int:
        os.mkfifo(self.folder / name)
        self._held[name] = os.open(self.folder / name, os.O_RDWR | os.O_NONBLOCK)
        return self._held[name]

    def make_file(self, name: str, data: bytes) -> None:
        (self.folder / name).write_bytes(data)
        self._held[name] = os.open(self.folder / name, os.O_RDONLY)

    def repair(self) -> None:
        """Make again what a cleaner of temporary files has removed. What we hold open can be reached through /proc."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        if self.folder.lstat().st_uid != os.getuid():
            raise PermissionError(f"{self.folder} was removed, and now belongs to another user")
        for name in self._held.keys() - os.listdir(self.folder):  # noqa: PTH208
            (self.folder / name).symlink_to(f"/proc/{os.getpid()}/fd/{self._held[name]}")

    def remove(self) -> None:
        for descriptor in self._held.values():
            os.close(descriptor)
        shutil.rmtree(self.folder, ignore_errors=True)
        if self._lock is not None:
            os.close(self._lock)
