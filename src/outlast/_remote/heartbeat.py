"""The loop that the relay and the supervisor share: waiting for descriptors, and noticing a silence."""

import select
import signal
from collections.abc import Iterable

from outlast._remote.wire import Outbox
from outlast._system.clock import Laps
from outlast._system.processes import STOP_SIGNALS

MOST_UNSENT = 32 << 20  # beyond this, nothing more is read until the reader has caught up


def interval(lost_after: float) -> float:
    return min(lost_after / 8, 1)


class Loop:
    def __init__(self) -> None:
        self.now = 0.0  # seconds, less any time for which this process was suspended
        self.signal: signal.Signals | None = None  # that has told this process to go
        self._laps = Laps()
        for number in STOP_SIGNALS:
            signal.signal(number, self._take_note)

    def _take_note(self, number: int, _: object) -> None:
        self.signal = signal.Signals(number)

    def wait(self, readers: Iterable[int], outboxes: Iterable[Outbox], seconds: float) -> set[int]:
        """Send what can be sent, and wait until there is more to do. Returns the descriptors that are ready."""
        wanted = dict.fromkeys(readers, select.POLLIN)
        for outbox in outboxes:
            outbox.flush()
            if outbox.unsent:
                wanted[outbox.descriptor] = wanted.get(outbox.descriptor, 0) | select.POLLOUT
        poll = select.poll()
        for descriptor, events in wanted.items():
            poll.register(descriptor, events)
        ready = {descriptor for descriptor, _ in poll.poll(seconds * 1000)}
        self.now += self._laps.take(longest=max(2 * seconds, 0.25))
        return ready
