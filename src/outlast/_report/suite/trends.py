"""What several runs say of a test: whether it is flaky, newly failing, slower or larger."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise, takewhile
from typing import NamedTuple

from outlast._analysis.changes import level_starts
from outlast._ledger.history import STEADY, AttemptRow, Cause
from outlast._report.suite.runs import FAILED_AT_FIRST, FAILING, Result, Run, Runs

LEAST_BYTES = 10_000_000  # less is mostly the interpreter's own doing
_LEAST_SECONDS = 0.1
_FACTOR, _FACTOR_OF_ONE_RUN = 1.5, 3.0

Measure = Callable[[AttemptRow], float | None]


class Past:
    """One test's results, oldest first, in the runs that neither skipped nor interrupted it."""

    def __init__(self, test: str, results: list[tuple[Run, Result]]) -> None:
        self.test, self.results = test, results
        self.failures = [(run, result) for run, result in results if result.state in FAILED_AT_FIRST]

    @property
    def rate(self) -> float:
        return len(self.failures) / len(self.results)

    @cached_property
    def is_flaky(self) -> bool:
        """Whether it has passed on a retry, or recovered more than once. A single recovery may be a fix."""
        recoveries = sum(
            before.state in FAILED_AT_FIRST and after.state == "passed"
            for own in self.by_ledger()
            for (_, before), (_, after) in pairwise(own)
        )
        return recoveries > 1 or any(result.state == "flaky" for _, result in self.failures)

    @property
    def reason(self) -> str:
        return self.failures[-1][1].reason if self.failures else ""

    @property
    def causes(self) -> list[Cause]:
        """The distinct causes that diagnoses have found, the newest first."""
        found = (run.causes[self.test] for run, _ in reversed(self.failures) if self.test in run.causes)
        return list({cause[:2]: cause for cause in found}.values())

    @property
    def streak(self) -> int | None:
        """The runs in a row that a quarantined test has passed, on the machine where that is fewest."""
        streaks = (own[-1][1].last.streak for own in self.by_ledger())
        return min((each for each in streaks if each is not None), default=None)

    @property
    def is_steady(self) -> bool:
        return (self.streak or 0) >= STEADY

    def by_ledger(self) -> list[list[tuple[Run, Result]]]:
        found = defaultdict(list)
        for run, result in self.results:
            found[run.ledger].append((run, result))
        return list(found.values())


class Standing(NamedTuple):
    """A failure in a latest run."""

    past: Past
    run: Run
    result: Result
    since: Run  # the first of the failing runs in a row
    last_pass: Run | None

    @property
    def is_new(self) -> bool:
        return self.since is self.run and not self.past.is_flaky

    @property
    def age(self) -> str:
        if self.since is not self.run:
            return f"known: failing since run {self.since.name}"
        if self.past.is_flaky:
            return "known: flaky"
        return f"new: passed in run {self.last_pass.name}" if self.last_pass else "new"


class Growth(NamedTuple):
    test: str
    old: float  # the medians on either side
    new: float
    since: Run
    runs: int  # since then


class Trends:
    def __init__(self, runs: Runs) -> None:
        by_test: dict[str, list[tuple[Run, Result]]] = defaultdict(list)
        for run in runs.all:
            for test, result in run.results.items():
                if result.state not in ("skipped", "cancelled"):
                    by_test[test].append((run, result))
        self.pasts = {test: Past(test, results) for test, results in by_test.items()}
        troubled = [past for past in self.pasts.values() if past.failures]
        troubled.sort(key=lambda past: (-past.rate, -len(past.failures), past.test))
        self.troubled = troubled
        self.flaky = [past for past in troubled if past.is_flaky]
        self.quarantined = [past for past in self.pasts.values() if past.streak is not None]
        self.failing = [
            _standing(self.pasts[test], run, result)
            for run in runs.latest
            for test, result in run.results.items()
            if result.state in FAILING
        ]
        self.slower = self._grown(lambda attempt: attempt.seconds, _LEAST_SECONDS)
        self.larger = self._grown(lambda attempt: attempt.peak, LEAST_BYTES)

    def _grown(self, measure: Measure, least: float) -> list[Growth]:
        found = (each for past in self.pasts.values() for each in _growth(past, measure, least))
        return sorted(found, key=lambda each: each.old - each.new)


def _standing(past: Past, run: Run, result: Result) -> Standing:
    earlier = [each for each in past.results if each[0].row.started < run.row.started][::-1]
    streak = list(takewhile(lambda each: each[1].state in (*FAILING, "quarantined"), earlier))
    last_pass = earlier[len(streak)][0] if len(earlier) > len(streak) else None
    return Standing(past, run, result, streak[-1][0] if streak else run, last_pass)


def _growth(past: Past, measure: Measure, least: float) -> Iterator[Growth]:
    """A step up that has lasted, among the test's passes. Each ledger is taken alone, since machines differ."""
    for own in past.by_ledger():
        if (measure(own[-1][1].last) or 0) < least:
            continue
        measured = ((run, measure(result.last)) for run, result in own if result.last.outcome == "passed")
        passes = {run: value for run, value in measured if value is not None}
        runs, values = list(passes), list(passes.values())
        for split in level_starts([[value] for value in values], _FACTOR - 1):
            before, after = values[:split], values[split:]
            factor = _FACTOR if min(len(before), len(after)) > 1 else _FACTOR_OF_ONE_RUN
            old = statistics.median(before)
            if min(after) >= max(factor * old, old + least, *before[-3:]):
                yield Growth(past.test, old, statistics.median(after), runs[split], len(after))
                break
