"""The page of a pytest ledger."""

import heapq
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from outlast._ledger.history import AttemptRow
from outlast._report.site import INDEX, Site
from outlast._report.suite.runs import FAILING, Cause, Result, Run
from outlast._report.suite.timeline import timeline

_MOST_FAILURES = 500
_MOST_STRIPS = 100
_MOST_RANKED = 15
_HUNGRY = 1 << 20  # bytes; less is the interpreter's own doing


class Past(NamedTuple):
    """Of a test that has failed in some run."""

    test: str
    results: list[Result | None]  # one for each run
    reason: str
    causes: list[Cause]  # the newest first

    def times(self, *states: str) -> int:
        return sum(result is not None and result.state in states for result in self.results)

    @property
    def ran(self) -> int:
        return self.times("passed", "flaky", *FAILING)


class Ranked(NamedTuple):
    last: AttemptRow
    value: float
    median: float  # over the runs
    runs: int


def write(runs: Sequence[Run], site: Site) -> None:
    flaky, failing = set(), set()
    measured: dict[str, list[AttemptRow]] = defaultdict(list)
    for run in runs:
        for test, result in run.results.items():
            if result.state == "flaky":
                flaky.add(test)
            elif result.state in FAILING:
                failing.add(test)
            if result.state not in ("skipped", "cancelled"):
                measured[test].append(result.last)
    last = runs[-1]
    failures = [(test, each) for test, each in last.results.items() if each.state in (*FAILING, "cancelled")]
    values = {
        "name": "pytest",
        "now": time.time(),
        "runs": runs,
        "last": last,
        "failures": failures[:_MOST_FAILURES],
        "more_failures": max(0, len(failures) - _MOST_FAILURES),
        "flaky": _worst(flaky, runs),
        "all_flaky": len(flaky),
        "failing": _worst(failing - flaky, runs) if len(runs) > 1 else [],
        "all_failing": len(failing - flaky),
        "slowest": _ranked(measured, lambda attempt: attempt.seconds, 0),
        "hungriest": _ranked(measured, lambda attempt: attempt.peak, _HUNGRY),
        "timeline": timeline(last.attempts),
    }
    site.page(INDEX, "suite.html", values)


def _worst(tests: set[str], runs: Sequence[Run]) -> list[Past]:
    pasts = (_past(test, runs) for test in sorted(tests))
    return heapq.nlargest(_MOST_STRIPS, pasts, key=lambda past: past.times("flaky", *FAILING))


def _past(test: str, runs: Sequence[Run]) -> Past:
    results = [run.results.get(test) for run in runs]
    reason = next((result.reason for result in reversed(results) if result and result.reason), "")
    causes = dict.fromkeys(run.causes[test] for run in reversed(runs) if test in run.causes)
    return Past(test, results, reason, list(causes))


def _ranked(
    measured: dict[str, list[AttemptRow]], measure: Callable[[AttemptRow], float | None], least: float
) -> list[Ranked]:
    """By each test's latest measurement: the last run may have been of only a few."""
    found = []
    for attempts in measured.values():
        known = [(attempt, value) for attempt in attempts if (value := measure(attempt)) is not None]
        if known and known[-1][1] >= least:
            found.append(known)
    return [
        Ranked(*known[-1], statistics.median(value for _, value in known), len(known))
        for known in heapq.nlargest(_MOST_RANKED, found, key=lambda known: known[-1][1])
    ]
