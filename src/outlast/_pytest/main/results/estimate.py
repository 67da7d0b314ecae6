"""How far a run has got, and when it will end."""

import time
from collections.abc import Container, Iterator, Sequence

from outlast._pytest.engine.events import AttemptEnded, Events, Running, StressProgress, WorkerExited
from outlast._pytest.engine.model import UNKNOWN_SECONDS, Test
from outlast._scheduler.model import Outcome
from outlast._system.quantities import counted, format_duration

_TRUST = 5.0  # seconds; the ledger's times weigh as much as so many of this run's


class Estimate:
    """A test that the ledger has timed is expected to take as long again, at the pace that such tests have today.

    The others, which are quick or new, are expected to take as long as those of them that have ended.
    """

    def __init__(self, events: Events, tests: Sequence[Test], timed: Container[str], jobs: int) -> None:
        self.tests, self.done = len(tests), 0
        self.stress: StressProgress | None = None
        self._jobs = jobs
        self._to_do = set(tests)
        self._timed = {test for test in tests if test.key in timed}
        self._longest_last = sorted(self._timed, key=lambda test: test.seconds)
        self._retries: dict[Test, float] = {}
        # Of the tests to do, each weighed by the slots that it takes.
        self._timed_seconds = self._untimed = self._fresh = 0.0
        # Of the tests that have ended, and the workers that have gone.
        self._expected = self._taken = _TRUST
        self._untimed_taken = self._overhead = 0.0
        self._untimed_ended = self._exits = 0
        for test in tests:
            self._count(test, 1)
        events.on(AttemptEnded, self._on_attempt)
        events.on(WorkerExited, self._on_exit)
        events.on(StressProgress, self._on_stress)

    def _slots(self, test: Test) -> int:
        return self._jobs if test.serial else min(test.ranks or 1, self._jobs)

    def _count(self, test: Test, sign: int) -> None:
        slots = sign * self._slots(test)
        if test in self._timed:
            self._timed_seconds += slots * test.seconds
        else:
            self._untimed += slots
        self._fresh += slots * test.fresh

    def _on_attempt(self, event: AttemptEnded) -> None:
        attempt, test = event.attempt, event.attempt.test
        self._retries.pop(test, None)
        if attempt.failed and not event.final:
            self._retries[test] = attempt.seconds
        if test not in self._to_do or attempt.outcome is Outcome.CANCELLED:
            return
        self._to_do.remove(test)
        self._count(test, -1)
        self.done += 1
        if attempt.failed or attempt.reused:
            return  # its time says nothing of today's pace: a failure may have ended early, or at a timeout
        # A wide fixture's set-up says nothing of the tests to come.
        seconds = attempt.seconds - sum(
            spent for _, spent in (attempt.details.fixtures if attempt.details else ())
        )
        if test in self._timed:
            self._expected += test.seconds
            self._taken += seconds
        else:
            self._untimed_ended += 1
            self._untimed_taken += seconds

    def _on_exit(self, event: WorkerExited) -> None:
        self._exits += 1
        self._overhead += event.overhead

    def _on_stress(self, event: StressProgress) -> None:
        self.stress = event

    def _seconds(self, test: Test | None) -> float:
        """How long a test is expected to take. None stands for any that the ledger has not timed."""
        if test is not None and test in self._timed:
            return test.seconds * self._taken / self._expected
        return self._untimed_taken / self._untimed_ended if self._untimed_ended else UNKNOWN_SECONDS

    def progress(self) -> str:
        if self.stress:
            return f"{counted(self.stress.runs, 'run')} done"
        return f"{self.done} of {self.tests} tests done"

    def words(self, running: Sequence[Running]) -> str:
        """Such as "ETA 2m30s". A test that has overrun may take any time, and the estimate is then a lower bound."""
        if self.stress:
            return f"ETA {_rounded(self.stress.seconds_left)}"
        now = time.monotonic()
        in_flight = {
            each.test: now - each.since for each in running if each.test and each.test in self._to_do
        }
        work = self._timed_seconds * self._taken / self._expected + self._untimed * self._seconds(None)
        work += self._fresh * self._overhead / max(self._exits, 1)
        longest = next((self._seconds(test) for test in self._longest() if test not in in_flight), 0.0)
        is_open = not (self._timed or self._untimed_ended)
        for test, spent in in_flight.items():
            expected = self._seconds(test)
            work -= min(spent, expected) * self._slots(test)
            longest = max(longest, expected - spent)
            is_open |= spent > 1.5 * expected + 1
        left = max(work / self._jobs, longest) + sum(self._retries.values())
        if is_open:
            return f"ETA over {_rounded(left)}" if left >= 2 else "ETA unknown"
        # With no ledger, nothing says that the tests to come are like those so far.
        return f"ETA {_rounded(left)}" if self._timed else f"ETA {_rounded(left)} at this pace"

    def _longest(self) -> Iterator[Test]:
        """The timed tests that are still to do, longest first."""
        while self._longest_last and self._longest_last[-1] not in self._to_do:
            self._longest_last.pop()
        return (test for test in reversed(self._longest_last) if test in self._to_do)


def _rounded(seconds: float) -> str:
    return format_duration(max(round(seconds), 1))
