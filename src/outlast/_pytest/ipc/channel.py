"""How the main process and a slot's worker talk.

- `queue`, a pipe of test numbers. Reads are atomic, so the main process takes unstarted tests back by
  reading them itself, however busy or stuck the worker is.
- `reports`, a pipe of messages. The main process reads it in batches, and at once after a write to `wakeup`.
"""

import array
import contextlib
import mmap
import os
import select
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from outlast._pytest.ipc import pickling
from outlast._pytest.ipc.messages import WorkerSpec
from outlast._pytest.ipc.scratch import ATTEMPT, INDEX, PHASE, SAMPLED, Phase, Scratch
from outlast._system.unpatched import readable, real

# An entry of the queue is a test's index and these flags.
FRESH = 1  # it has a worker to itself
FAILURE_ENDS_WORKER = 2  # whatever --outlast-recycle says
GROUP_GOES_ON = 4  # after it, in the same worker
FAILURE_IS_FINAL = 8  # it has no retry and no quarantine, so its failure fails the run
MAY_FOLLOW_FAILURE = 16  # in a worker that goes on after one
INDEX_SHIFT = 5
QUIT = -1
QUEUE_SIZE = select.PIPE_BUF // 4 - 1  # with room for a QUIT in the smallest pipe

# Signals that tests are unlikely to use themselves.
DUMP_STACKS, INTERRUPT = (
    (signal.SIGRTMAX - 5, signal.SIGRTMAX - 6)
    if hasattr(signal, "SIGRTMAX")
    else (signal.SIGUSR2, signal.SIGUSR1)
)
TIME_TO_DUMP = 0.15  # seconds
_FILES = ("stdout", "stderr", "log", "stacks", "evidence", "wrapper", "launcher", "start", "closing")


class MainEnd:
    """One slot's channel, in the main process. It serves one worker after another."""

    def __init__(self, scratch: Scratch, slot: int) -> None:
        self.row = scratch.row(slot)
        self._scratch, self._slot = scratch, slot
        self._inbox = pickling.Inbox()
        self._queue, self._reports = scratch.make_pipe(f"{slot}.queue"), scratch.make_pipe(f"{slot}.reports")

    def path(self, name: str) -> Path:
        return self._scratch.path(self._slot, name)

    def clear(self) -> None:
        self.take_back()
        drain(self._reports)
        self._inbox = pickling.Inbox()
        self.row[:SAMPLED] = array.array("d", [0] * SAMPLED)
        self.row[PHASE], self.row[INDEX], self.row[ATTEMPT] = Phase.STARTING, -1, 1
        # Removed, not emptied: the last worker's children may still write to them.
        for name in _FILES:
            self.path(name).unlink(missing_ok=True)

    def put(self, entries: Sequence[int]) -> None:
        real.write(self._queue, array.array("i", entries))

    def take_back(self) -> int:
        """Empty the queue. Returns how many entries the worker had not taken."""
        return len(drain(self._queue)) // 4

    def receive(self) -> Iterator[Any]:
        return self._inbox.feed(drain(self._reports))


class WorkerEnd:
    def __init__(self, scratch: Scratch, slot: int) -> None:
        self.row = scratch.row(slot)
        self._wakeup = scratch.wakeup
        self._queue = real.open(scratch.path(slot, "queue"), os.O_RDONLY | os.O_NONBLOCK)
        self._reports = real.open(scratch.path(slot, "reports"), os.O_WRONLY)
        self._unread = 0
        self._torn = False

    def take(self) -> int | None:
        try:
            entry = real.read(self._queue, 4)
        except BlockingIOError:
            return None
        return array.array("i", entry)[0] if entry else QUIT

    def wait_and_take(self) -> int:
        while (entry := self.take()) is None:
            readable([self._queue])
        return entry

    def send(self, message: object, urgent: bool = False) -> None:
        if self._torn:
            return  # an interrupt cut the last message short, so this one could not be read
        data = memoryview(pickling.frame(message))
        self._torn = len(data) > select.PIPE_BUF
        while data:
            written = real.write(self._reports, data[: 4 * select.PIPE_BUF])
            data = data[written:]
            self._unread += written
            # Wake it well before the pipe is full, or the next write would wait for the main process's next round.
            if self._unread >= 4 * select.PIPE_BUF or (urgent and not data):
                self.wake()
        self._torn = False

    def wake(self) -> None:
        """Have the main process read what has been sent."""
        self._unread = 0
        with contextlib.suppress(BlockingIOError):
            real.write(self._wakeup, b".")


def hand_over(scratch: Scratch, spare: WorkerSpec, spec: WorkerSpec) -> None:
    """Leave a spare the spec of the worker that it is to become."""
    draft = scratch.path(spare.slot, "handover")
    draft.write_bytes(pickling.pack(spec))
    draft.rename(scratch.path(spare.slot, f"handover-{spare.number}"))


def wait_as_spare(scratch: Scratch, spare: WorkerSpec) -> WorkerSpec:
    """Return the spec that is handed over or, if the spare is told to quit, its own."""
    file = scratch.path(spare.slot, f"handover-{spare.number}")
    queue = real.open(scratch.path(spare.slot, "queue"), os.O_RDONLY | os.O_NONBLOCK)
    # Not for ever: the queue is emptied for the next spare.
    while not (real.access(file, os.F_OK) or readable([queue], 0.05)):
        pass
    real.close(queue)
    with contextlib.suppress(FileNotFoundError), real.FileIO(file) as handed:
        spare = pickling.unpack(handed.readall())
    return spare


def drain(pipe: int) -> bytes:
    """All that a pipe holds now, which is at most 16 pages."""
    try:
        return real.read(pipe, 16 * mmap.PAGESIZE)
    except BlockingIOError:
        return b""
