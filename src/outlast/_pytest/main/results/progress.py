"""Names tests that run long and estimates the end, ever less often, so that a log of days stays short."""

import time
from collections.abc import Sequence

from outlast._pytest.engine.events import AttemptEnded, Events, Notice, Tick
from outlast._pytest.engine.model import Test
from outlast._scheduler.model import Outcome
from outlast._system.quantities import format_duration

_LOOK_EVERY = 0.25  # seconds
_LONGEST_SILENCE = 600.0


class Progress:
    def __init__(self, events: Events, after: float, tests: Sequence[Test]) -> None:
        self._emit, self._after = events.emit, after
        self._tests, self._expected = len(tests), sum(test.seconds for test in tests)
        self._done, self._expected_done = 0, 0.0
        self._start = self._looked = time.monotonic()
        self._next_estimate = after
        self._next_naming: dict[tuple[int, Test | None], float] = {}  # by worker and test
        events.on(AttemptEnded, self._count)
        events.on(Tick, self._look)

    def _count(self, event: AttemptEnded) -> None:
        if event.attempt.number == 1 and event.attempt.outcome is not Outcome.CANCELLED:
            self._done += 1
            self._expected_done += event.attempt.test.seconds

    def _look(self, tick: Tick) -> None:
        if (now := time.monotonic()) - self._looked < _LOOK_EVERY:
            return
        self._looked = now
        for worker, test, since in tick.running():
            if (seconds := now - since) >= self._next_naming.get((worker, test), self._after):
                self._next_naming[worker, test] = _later(seconds)
                what = test.item.nodeid if test else "a spawned worker's collection"
                self._emit(Notice(f"{what} has been running for {format_duration(int(seconds) or seconds)}"))
        if (elapsed := now - self._start) >= self._next_estimate and 0 < self._done < self._tests:
            self._next_estimate = _later(elapsed)
            left = format_duration(max(round(elapsed * (self._expected / self._expected_done - 1)), 1))
            self._emit(Notice(f"{self._done} of {self._tests} tests done; ETA {left}", routine=True))


def _later(seconds: float) -> float:
    return seconds + min(seconds, _LONGEST_SILENCE)
