"""--outlast-stress: running the tests round after round, until one fails or the limit is reached.

The scheduler gets a copy of a test for each run. The results get one attempt for each test: its first failure, as soon
as that happens, or else its first pass, at the end.
"""

import dataclasses
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from outlast._pytest.engine import events as ev
from outlast._pytest.engine.model import Attempt, Test
from outlast._pytest.engine.settings import StressLimit
from outlast._scheduler.lanes import blocks
from outlast._scheduler.model import Outcome, Unit


class Stress:
    def __init__(
        self,
        units: Sequence[Unit[Test]],
        limit: StressLimit,
        jobs: int,
        most_failures: int,
        emit: Callable[[object], None],
    ) -> None:
        self._limit, self._jobs, self._most_failures, self._emit = limit, jobs, most_failures, emit
        self._began, self._tests = time.monotonic(), len(units)
        self._originals: dict[Test, Test] = {}  # of the copies that have yet to end
        self._last_of_block: set[Test] = set()
        self._repeats: set[Test] = set()  # the copies of later rounds
        self._kept: dict[Test, Attempt] = {}
        self._runs: Counter[Test] = Counter()
        self._failures: Counter[Test] = Counter()
        self._ended = self._all_failures = 0
        self._places = itertools.count()  # in the scheduler's order
        self._queue = self._rounds(list(blocks(units)))
        for unit in units:
            unit.payload.quarantined = False  # such a test is the likeliest to be stressed

    def is_repeat(self, copy: Test) -> bool:
        return copy in self._repeats

    def more(self) -> list[Unit[Test]]:
        """The units to add now, which are just enough to fill the slots."""
        room = 0 if self._all_failures >= self._most_failures else self._jobs - len(self._last_of_block)
        return [unit for block in itertools.islice(self._queue, room) for unit in block]

    def _rounds(self, all_blocks: list[list[Unit[Test]]]) -> Iterator[list[Unit[Test]]]:
        for number in itertools.count():
            for block in all_blocks:
                # Whatever the limit, every test runs once.
                if number and (number >= self._limit.runs or self._elapsed >= self._limit.seconds):
                    return
                yield self._copy(block, number)
            all_blocks = [block for block in all_blocks if not all(map(self._only_skips, block))]
            if not all_blocks:
                return

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._began

    def _only_skips(self, unit: Unit[Test]) -> bool:
        return unit.payload in self._kept and not self._runs[unit.payload]

    def _copy(self, block: list[Unit[Test]], round_number: int) -> list[Unit[Test]]:
        copies = []
        for unit in block:
            group = None if unit.group is None else (unit.group, round_number)
            copy = dataclasses.replace(unit.payload, group=group, retries=0)
            self._originals[copy] = unit.payload
            if round_number:
                self._repeats.add(copy)
            copies.append(
                dataclasses.replace(unit, payload=copy, rank=next(self._places), group=group, retries=0)
            )
        self._last_of_block.add(copies[-1].payload)
        return copies

    def emit(self, event: object) -> None:
        """Take one of the controller's events."""
        if isinstance(event, ev.AttemptEnded):
            self._note(event.attempt)
        elif not isinstance(event, ev.TestSettled):
            self._all_failures += isinstance(event, ev.ErrorOutsideTests)
            self._emit(event)

    def _note(self, attempt: Attempt) -> None:
        self._last_of_block.discard(attempt.test)
        self._repeats.discard(attempt.test)
        test = attempt.test = self._originals.pop(attempt.test)
        self._ended += 1
        if attempt.failed or (attempt.outcome is Outcome.PASSED and not attempt.skipped):
            self._runs[test] += 1
        if attempt.failed:
            self._all_failures += 1
            self._failures[test] += 1
            if self._failures[test] == 1:
                self._settle(attempt)
        elif test not in self._kept or (self._runs[test] == 1 and self._kept[test].result != "passed"):
            self._kept[test] = attempt
        by_runs = self._elapsed * (self._limit.runs * self._tests / self._ended - 1)
        left = max(min(by_runs, self._limit.seconds - self._elapsed), 0)
        self._emit(ev.StressProgress(self._ended, self._all_failures, left))

    def _settle(self, attempt: Attempt) -> None:
        self._emit(ev.AttemptEnded(attempt, final=attempt.outcome is not Outcome.CANCELLED))
        self._emit(ev.TestSettled(attempt.test))

    def finish(self) -> None:
        for test, attempt in self._kept.items():
            if not self._failures[test]:
                self._settle(attempt)
        for test, runs in self._runs.items():
            self._emit(ev.Stressed(test, runs, self._failures[test]))
