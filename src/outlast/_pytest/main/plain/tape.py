"""What a plain run has reported, in a file that outlives it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from outlast._pytest.engine.model import Attempt, Test
from outlast._pytest.engine.workers.proxy import WorkerProxy
from outlast._pytest.ipc import pickling
from outlast._pytest.ipc.channel import MainEnd
from outlast._pytest.ipc.messages import Exited, ExitReason, Recycling, WorkerSpec
from outlast._pytest.ipc.scratch import INDEX, Scratch
from outlast._system.unpatched import real


class Tape(MainEnd):
    """Stands in for both ends of a worker's channel. Each test's key goes before its messages."""

    def __init__(self, scratch: Scratch) -> None:
        self.row, self._scratch, self._slot = scratch.row(0), scratch, 0
        self._file = real.open(self.path("tape"), os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        self._unread: list[Any] = []

    def name_test(self, key: str) -> None:
        real.write(self._file, pickling.frame(key))

    def send(self, message: object, urgent: bool = False) -> None:
        real.write(self._file, pickling.frame(message))
        self._unread.append(message)

    def rewind(self) -> list[str]:
        """Have `receive` yield every message from the start. Returns the keys."""
        messages = list(pickling.Inbox().feed(real.pread(self._file, real.fstat(self._file).st_size, 0)))
        self._unread = [message for message in messages if not isinstance(message, str)]
        return [message for message in messages if isinstance(message, str)]

    def receive(self) -> Iterator[Any]:
        messages, self._unread = self._unread, []
        return iter(messages)

    def put(self, entries: Sequence[int]) -> None:
        """Do nothing, since a plain run has no queue."""

    def take_back(self) -> int:
        return 0


def reader_of(tape: Tape, max_output: int) -> WorkerProxy:
    """Make the proxy that turns the tape's messages into attempts at the tests in its queue."""
    never = Recycling("never")
    spec = WorkerSpec(
        1, 0, never, max_output, temp=None, environment={}, worker_input={}, command=[], run_began=0
    )
    return WorkerProxy(spec, tape, epoch=real.time() - real.monotonic())


class CutShort(NamedTuple):
    """A plain run that has not got to its end, for the process that takes over."""

    tape: Tape
    code: int  # as in `subprocess`
    timeout: float  # the limit that its last test ran over, or 0
    signals: list[int]  # that the user has sent

    def attempts(self, tests: Mapping[str, Test], max_output: int) -> tuple[list[Attempt], list[str]]:
        """Returns the attempts, and the keys of any tests that this process has not collected."""
        keys = self.tape.rewind()
        if missing := [key for key in keys if key not in tests]:
            return [], missing
        reader = reader_of(self.tape, max_output)
        reader.queue.extend(tests[key] for key in keys)
        attempts = [event for event in reader.receive() if isinstance(event, Attempt)]
        if reader.queue:
            # This process may have put the tests in another order.
            self.tape.row[INDEX] = reader.queue[0].index
            if self.timeout:
                reader.abort(ExitReason.TIMEOUT, self.timeout)
            reader.exit = Exited(1, self.code)
            attempts += filter(None, [reader.cut_short(stopped=bool(self.signals))])
        return attempts, []
