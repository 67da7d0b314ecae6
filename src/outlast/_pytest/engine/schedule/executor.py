"""What the controller needs of whatever runs its leases."""

from collections.abc import Iterator
from enum import IntEnum
from typing import Protocol

from outlast._pytest.engine.events import Running, WorkerEvent
from outlast._pytest.engine.model import Attempt, Test
from outlast._scheduler.model import Added, Lease, Released, Returned, Withdrawn


class Stop(IntEnum):
    """How hard a run is stopping. It only ever escalates."""

    NONE = 0
    FINISH = 1  # no test starts, and those in flight finish
    INTERRUPT = 2  # they get a moment to tear down, as in plain pytest after Ctrl-C
    KILL = 3


# `Added` and `Withdrawn` are an agent's, whose tests come and go as the main process deals them.
ExecutorEvent = Attempt | Returned[Test] | Released[Test] | WorkerEvent | Added[Test] | Withdrawn


class Executor(Protocol):
    """Each test of a lease comes back exactly once: as an `Attempt`, or in `Returned` or `Released`."""

    def start(self, lease: Lease[Test]) -> None: ...

    def recall(self, lease: Lease[Test], everything: bool) -> None: ...

    def stop(self, how: Stop) -> None: ...

    def poll(self) -> Iterator[ExecutorEvent]:
        """Wait a moment at most, and yield what has happened. The other methods may be called meanwhile."""

    def running(self) -> list[Running]: ...

    @property
    def busy(self) -> bool:
        """Whether it has a lease, a worker or something to say."""
