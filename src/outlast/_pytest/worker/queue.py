"""A worker's queue: which test it runs next, or else why it leaves."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import pytest

from outlast._pytest.ipc import channel
from outlast._pytest.ipc.messages import ExitReason, QueueEmpty, Recycling
from outlast._pytest.ipc.scratch import ATTEMPT, waiting
from outlast._pytest.worker.forwarder import Forwarder
from outlast._pytest.worker.memory import DeviceMeter, MemoryMeter
from outlast._system.unpatched import real

if TYPE_CHECKING:
    from outlast._pytest.worker.stretches import Stretches

_COST_OF_A_SECOND_OPINION = 0.05  # seconds, besides the test's own


class Queue:
    def __init__(
        self,
        session: pytest.Session,
        items: Sequence[pytest.Item | None],
        end: channel.WorkerEnd,
        forwarder: Forwarder,
        recycling: Recycling,
        stretches: "Stretches | None",
    ) -> None:
        self._session, self._items, self._channel, self._row = session, items, end, end.row
        self._forwarder, self._recycling, self._stretches = forwarder, recycling, stretches
        self.exit_reason: ExitReason | None = None
        self.teardown_raised = self.failed_in_group = self.failed_for_good = False
        self._entry = self._count = 0
        self._next: int | None = None
        self._went_on_after_a_failure = False
        self._wasted = 0.0  # seconds, on the failures in a row since then

    def begin(self, memory: MemoryMeter, device: DeviceMeter, start_seconds: float) -> None:
        self._memory, self._device, self._start_seconds = memory, device, start_seconds
        # Without asking: the first tests may still be on their way, and asking would end their lease.
        self._accept(self._channel.wait_and_take())

    def pop(self) -> int:
        """Returns the index of the test that has been chosen."""
        assert self._next is not None
        self._entry, self._next = self._next, None
        return self._entry >> channel.INDEX_SHIFT

    def begin_test(self) -> None:
        self._count += 1
        self.teardown_raised = False

    def note_outcome(self, seconds: float) -> None:
        if not self._forwarder.failed:
            self._wasted = 0
            return
        self.failed_for_good |= bool(self._entry & channel.FAILURE_IS_FINAL)
        if self._may_go_on():
            self._went_on_after_a_failure = True
            self._wasted += seconds + _COST_OF_A_SECOND_OPINION
        elif self._recycling.when != "never":
            self.failed_in_group = True

    def choose_next(self) -> pytest.Item | None:
        if self.exit_reason is None and self._next is None:
            self._forwarder.leave_if_forked()
            self.exit_reason = self._exit_for_outcome() or self._exit_for_limit()
            if self.exit_reason is None:
                self.take()
            if self.exit_reason and self._stretches:
                self._stretches.end_stretch()  # the teardowns that follow serve all its files
        if self.exit_reason or self._next is None:
            return None
        return self._items[self._next >> channel.INDEX_SHIFT]

    def choose_again(self) -> None:
        """A failure may have come after the choice, or a plugin's own protocol may never have asked for one."""
        self.exit_reason = self.exit_reason or self._exit_for_outcome()
        self.choose_next()

    def _exit_for_outcome(self) -> ExitReason | None:
        if (self._forwarder.failed and not self._may_go_on()) or self.teardown_raised or self.failed_in_group:
            # The rest of its group needs the state of this worker, which is replaced after them.
            spared = self._entry & channel.GROUP_GOES_ON and self._row[ATTEMPT] == 1
            if self._entry & channel.FAILURE_ENDS_WORKER or not (spared or self._recycling.when == "never"):
                return ExitReason.FAILURE
        return ExitReason.FINISHED if self._session.shouldfail or self._session.shouldstop else None

    def _may_go_on(self) -> bool:
        """Whether to go on after this test's failure. Failures in a row look like poison, and each has to run again."""
        is_allowed = self._recycling.may_go_on and bool(self._entry & channel.MAY_FOLLOW_FAILURE)
        return is_allowed and self._wasted < self._start_seconds

    def _exit_for_limit(self) -> ExitReason | None:
        when, batch_size, max_rss, *_ = self._recycling
        too_large = self._memory.has_outgrown(max_rss)
        self._forwarder.waited += self._device.sample()
        if when == "always":
            return ExitReason.ALWAYS
        if self._entry & channel.FRESH:
            return ExitReason.FRESH
        if batch_size and self._count >= batch_size:
            return ExitReason.BATCH
        if too_large:
            return ExitReason.MEMORY
        return ExitReason.DEVICE_MEMORY if self._device.is_over_limit() else None

    def take(self) -> None:
        entry = self._channel.take()
        if entry is None:
            asked = real.monotonic()
            with waiting(self._row):
                self._channel.send(QueueEmpty(), urgent=True)
                entry = self._channel.wait_and_take()
            self._forwarder.waited += real.monotonic() - asked
        self._accept(entry)

    def _accept(self, entry: int) -> None:
        if entry == channel.QUIT:
            self.exit_reason = ExitReason.FINISHED
        elif entry & channel.FRESH and self._count:
            self.exit_reason = ExitReason.FRESH
        elif self._must_be_clean(entry):
            self.exit_reason = ExitReason.FAILURE
        elif self._is_for_a_fresh_worker(entry):
            self.exit_reason = ExitReason.NEW_FILE
        else:
            self._next = entry

    def _is_for_a_fresh_worker(self, entry: int) -> bool:
        if self._stretches is None or self._entry & channel.GROUP_GOES_ON:
            return False
        return self._stretches.is_for_a_fresh_worker(self._items[entry >> channel.INDEX_SHIFT])

    def _must_be_clean(self, entry: int) -> bool:
        """Whether this worker has gone on after a failure, or is about to, and that test may not follow one."""
        has_gone_on = self._went_on_after_a_failure or (self._forwarder.failed and self._may_go_on())
        return has_gone_on and not entry & channel.MAY_FOLLOW_FAILURE
