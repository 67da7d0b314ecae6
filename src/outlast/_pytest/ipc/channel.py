"""The files in the run's scratch folder through which the main process and a slot's worker meet.

They are found by path, so a forked worker, a spawned one and one under a wrapper all connect alike.

- `orders`, a pipe of test numbers. Reads are atomic, so the main process takes unstarted tests back by
  reading them itself, however busy or stuck the worker is.
- `reports`, a pipe of messages. The main process reads it in batches, and at once when the `bell` rings.
- `board`, shared memory that says what each worker is doing, and still does when it has died.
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

from outlast._pytest.ipc import messages as wire

# An order is a test's index and two flags.
QUIT, FRESH, FAILURE_ENDS_WORKER, INDEX_SHIFT = -1, 1, 2, 2
MOST_ORDERS = select.PIPE_BUF // 4 - 1  # with room for a QUIT in the smallest pipe

# Signals that tests are unlikely to use themselves.
DUMP_STACKS, INTERRUPT = (
    (signal.SIGRTMAX - 5, signal.SIGRTMAX - 6)
    if hasattr(signal, "SIGRTMAX")
    else (signal.SIGUSR2, signal.SIGUSR1)
)

# The fields of a slot's row on the board. The main process writes the last three.
PID, PHASE, INDEX, SINCE, HALTED, FAILURES, ATTEMPT = _FIELDS = range(7)


class Phase(IntEnum):
    STARTING = 0
    BETWEEN = 1
    SETUP = 2
    CALL = 3
    TEARDOWN = 4
    WAITING = 5  # for an order, in the midst of a teardown
    OTHERS_TEARDOWN = 6  # of a wide fixture that only earlier tests used


class Scratch:
    """The run's folder, as any of its processes sees it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with (folder / "board").open("r+b") as file:
            self._board = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        self.bell = os.open(folder / "bell", os.O_RDWR | os.O_NONBLOCK)

    @classmethod
    def create(cls, folder: Path, slots: int) -> "Scratch":
        (folder / "board").write_bytes(bytes(8 * len(_FIELDS) * slots))
        os.mkfifo(folder / "bell")
        return cls(folder)

    def row(self, slot: int) -> "memoryview[float]":
        return self._board[slot * len(_FIELDS) : (slot + 1) * len(_FIELDS)]

    def path(self, slot: int, name: str) -> Path:
        return self.folder / f"{slot}.{name}"


class MainEnd:
    """One slot's berth, in the main process. It serves one worker after another."""

    def __init__(self, scratch: Scratch, slot: int) -> None:
        self.row = scratch.row(slot)
        self._scratch, self._slot = scratch, slot
        self._inbox = wire.Inbox()
        self._orders, self._reports = self._make_pipe("orders"), self._make_pipe("reports")

    def _make_pipe(self, name: str) -> int:
        os.mkfifo(self.path(name))
        return os.open(self.path(name), os.O_RDWR | os.O_NONBLOCK)

    def path(self, name: str) -> Path:
        return self._scratch.path(self._slot, name)

    def clear(self) -> None:
        self.take_back()
        drain(self._reports)
        self._inbox = wire.Inbox()
        self.row[:] = array.array("d", [0, Phase.STARTING, -1, 0, 0, 0, 1])
        # Removed, not emptied: the last worker's children may still write to them.
        for name in ("stdout", "stderr", "stacks", "wrapper"):
            self.path(name).unlink(missing_ok=True)

    def give(self, orders: Sequence[int]) -> None:
        os.write(self._orders, array.array("i", orders))

    def take_back(self) -> int:
        """Returns how many orders the worker had not taken."""
        return len(drain(self._orders)) // 4

    def receive(self) -> Iterator[Any]:
        return self._inbox.feed(drain(self._reports))

    def close(self) -> None:
        os.close(self._orders)
        os.close(self._reports)


class WorkerEnd:
    def __init__(self, scratch: Scratch, slot: int) -> None:
        self.row = scratch.row(slot)
        self._bell = scratch.bell
        self._orders = os.open(scratch.path(slot, "orders"), os.O_RDONLY | os.O_NONBLOCK)
        self._reports = os.open(scratch.path(slot, "reports"), os.O_WRONLY)
        self._unheard = 0
        self._torn = False
        # Our own references: tests replace things in `os`, and may leave them replaced.
        self._read, self._write, self._selector = os.read, os.write, selectors.DefaultSelector

    def take(self) -> int | None:
        try:
            order = self._read(self._orders, 4)
        except BlockingIOError:
            return None
        return array.array("i", order)[0] if order else QUIT

    def wait_and_take(self) -> int:
        while (order := self.take()) is None:
            with self._selector() as selector:
                selector.register(self._orders, selectors.EVENT_READ)
                selector.select()
        return order

    def send(self, message: object, urgent: bool = False) -> None:
        if self._torn:
            return  # an interrupt cut the last message short, so this one could not be read
        data = memoryview(wire.frame(message))
        self._torn = len(data) > select.PIPE_BUF
        while data:
            written = self._write(self._reports, data[: 4 * select.PIPE_BUF])
            data = data[written:]
            self._unheard += written
            # Ring well before the pipe is full, or the next write would wait for the main process's next round.
            if self._unheard >= 4 * select.PIPE_BUF or (urgent and not data):
                self._unheard = 0
                with contextlib.suppress(BlockingIOError):
                    self._write(self._bell, b".")
        self._torn = False


def drain(pipe: int) -> bytes:
    """All that a pipe holds now, which is at most 16 pages."""
    try:
        return os.read(pipe, 16 * mmap.PAGESIZE)
    except BlockingIOError:
        return b""
