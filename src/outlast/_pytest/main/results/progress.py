"""Names tests that run long and estimates the end, ever less often, so that a log of days stays short."""

import time

from outlast._pytest.engine.events import Events, Notice, Tick
from outlast._pytest.engine.model import Test
from outlast._pytest.main.results.estimate import Estimate
from outlast._system.quantities import format_duration

_LOOK_EVERY = 0.25  # seconds
_LONGEST_SILENCE = 600.0


class Progress:
    def __init__(self, events: Events, after: float, estimate: Estimate) -> None:
        self._emit, self._after, self._estimate = events.emit, after, estimate
        self._start = self._looked = time.monotonic()
        self._next_estimate = after
        self._next_naming: dict[tuple[int, Test | None], float] = {}  # by worker and test
        events.on(Tick, self._look)

    def _look(self, tick: Tick) -> None:
        if (now := time.monotonic()) - self._looked < _LOOK_EVERY:
            return
        self._looked, running, estimate = now, tick.running(), self._estimate
        for each in running:
            key = each.worker if each.rank is None else 0, each.test  # a test's ranks are named as one
            if (seconds := now - each.since) >= self._next_naming.get(key, self._after):
                self._next_naming[key] = later(seconds)
                what = each.test.item.nodeid if each.test else "a spawned worker's collection"
                self._emit(Notice(f"{what} has been running for {format_duration(int(seconds) or seconds)}"))
        is_under_way = estimate.stress or 0 < estimate.done < estimate.tests
        if (elapsed := now - self._start) >= self._next_estimate and is_under_way:
            self._next_estimate = later(elapsed)
            self._emit(Notice(f"{estimate.progress()}; {estimate.words(running)}", routine=True))


def later(seconds: float) -> float:
    """When to speak again of something that was last spoken of after so many seconds."""
    return seconds + min(seconds, _LONGEST_SILENCE)
