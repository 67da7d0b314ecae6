"""The files in the run's scratch folder through which the main process and a slot's worker talk.

They are found by path, so a forked worker, a spawned one and one under a wrapper all connect alike.

- `queue`, a pipe of test numbers. Reads are atomic, so the main process takes unstarted tests back by
  reading them itself, however busy or stuck the worker is.
- `reports`, a pipe of messages. The main process reads it in batches, and at once after a write to `wakeup`.
- `status`, shared memory that says what each worker is doing, and still does when it has died.
"""

import array
import contextlib
import mmap
import os
import select
import selectors
import signal
from collections.abc import Iterator, Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any

from outlast._pytest.ipc import pickling

# An entry of the queue is a test's index and two flags.
QUIT, FRESH, FAILURE_ENDS_WORKER, INDEX_SHIFT = -1, 1, 2, 2
QUEUE_SIZE = select.PIPE_BUF // 4 - 1  # with room for a QUIT in the smallest pipe

# Signals that tests are unlikely to use themselves.
DUMP_STACKS, INTERRUPT = (
    (signal.SIGRTMAX - 5, signal.SIGRTMAX - 6)
    if hasattr(signal, "SIGRTMAX")
    else (signal.SIGUSR2, signal.SIGUSR1)
)

# The fields of a slot's row of `status`. The main process writes the last three.
PID, PHASE, INDEX, SINCE, STOPPED, FAILURES, ATTEMPT = _FIELDS = range(7)


class Phase(IntEnum):
    STARTING = 0
    BETWEEN = 1
    SETUP = 2
    CALL = 3
    TEARDOWN = 4
    WAITING = 5  # for its next test, in the midst of a teardown
    OTHERS_TEARDOWN = 6  # of a wide fixture that only earlier tests used


class Scratch:
    """The run's folder, as any of its processes sees it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with (folder / "status").open("r+b") as file:
            self._status = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        self.wakeup = os.open(folder / "wakeup", os.O_RDWR | os.O_NONBLOCK)

    @classmethod
    def create(cls, folder: Path, slots: int) -> "Scratch":
        (folder / "status").write_bytes(bytes(8 * len(_FIELDS) * slots))
        os.mkfifo(folder / "wakeup")
        return cls(folder)

    def row(self, slot: int) -> "memoryview[float]":
        return self._status[slot * len(_FIELDS) : (slot + 1) * len(_FIELDS)]

    def path(self, slot: int, name: str) -> Path:
        return self.folder / f"{slot}.{name}"


class MainEnd:
    """One slot's channel, in the main process. It serves one worker after another."""

    def __init__(self, scratch: Scratch, slot: int) -> None:
        self.row = scratch.row(slot)
        self._scratch, self._slot = scratch, slot
        self._inbox = pickling.Inbox()
        self._queue, self._reports = self._make_pipe("queue"), self._make_pipe("reports")

    def _make_pipe(self, name: str) -> int:
        os.mkfifo(self.path(name))
        return os.open(self.path(name), os.O_RDWR | os.O_NONBLOCK)

    def path(self, name: str) -> Path:
        return self._scratch.path(self._slot, name)

    def clear(self) -> None:
        self.take_back()
        drain(self._reports)
        self._inbox = pickling.Inbox()
        self.row[:] = array.array("d", [0, Phase.STARTING, -1, 0, 0, 0, 1])
        # Removed, not emptied: the last worker's children may still write to them.
        for name in ("stdout", "stderr", "stacks", "wrapper"):
            self.path(name).unlink(missing_ok=True)

    def put(self, entries: Sequence[int]) -> None:
        os.write(self._queue, array.array("i", entries))

    def take_back(self) -> int:
        """Returns how many entries the worker had not taken."""
        return len(drain(self._queue)) // 4

    def receive(self) -> Iterator[Any]:
        return self._inbox.feed(drain(self._reports))

    def close(self) -> None:
        os.close(self._queue)
        os.close(self._reports)


class WorkerEnd:
    def __init__(self, scratch: Scratch, slot: int) -> None:
        self.row = scratch.row(slot)
        self._wakeup = scratch.wakeup
        self._queue = os.open(scratch.path(slot, "queue"), os.O_RDONLY | os.O_NONBLOCK)
        self._reports = os.open(scratch.path(slot, "reports"), os.O_WRONLY)
        self._unread = 0
        self._torn = False
        # Our own references: tests replace things in `os`, and may leave them replaced.
        self._read, self._write, self._selector = os.read, os.write, selectors.DefaultSelector

    def take(self) -> int | None:
        try:
            entry = self._read(self._queue, 4)
        except BlockingIOError:
            return None
        return array.array("i", entry)[0] if entry else QUIT

    def wait_and_take(self) -> int:
        while (entry := self.take()) is None:
            with self._selector() as selector:
                selector.register(self._queue, selectors.EVENT_READ)
                selector.select()
        return entry

    def send(self, message: object, urgent: bool = False) -> None:
        if self._torn:
            return  # an interrupt cut the last message short, so this one could not be read
        data = memoryview(pickling.frame(message))
        self._torn = len(data) > select.PIPE_BUF
        while data:
            written = self._write(self._reports, data[: 4 * select.PIPE_BUF])
            data = data[written:]
            self._unread += written
            # Wake it well before the pipe is full, or the next write would wait for the main process's next round.
            if self._unread >= 4 * select.PIPE_BUF or (urgent and not data):
                self._unread = 0
                with contextlib.suppress(BlockingIOError):
                    self._write(self._wakeup, b".")
        self._torn = False


def drain(pipe: int) -> bytes:
    """All that a pipe holds now, which is at most 16 pages."""
    try:
        return os.read(pipe, 16 * mmap.PAGESIZE)
    except BlockingIOError:
        return b""
