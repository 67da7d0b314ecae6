"""The pages of pytest runs: the overview, and one for each test that has failed."""

import heapq
import json
import statistics
import time
from collections.abc import Iterable
from typing import NamedTuple

from outlast._campaign.config.fingerprints import digest
from outlast._report.site import INDEX, Site
from outlast._report.suite.problems import problems
from outlast._report.suite.runs import Run, Runs
from outlast._report.suite.timeline import timeline
from outlast._report.suite.trends import LEAST_BYTES, Measure, Past, Trends
from outlast._report.text import shortened
from outlast._system.text import visible, without_colours

_MOST_PAGES = 2000
_MOST_PROBLEMS = 100
_MOST_NAMED = 1000  # failures on the overview, besides a few of each problem
_MOST_STRIPS = 100
_MOST_RANKED = 15
_MOST_TIMELINES = 8
_MOST_LISTED = 2000  # attempts, below all the timelines
_FAILING_RUNS = 5  # on a test's page


class Ranked(NamedTuple):
    test: str
    run: Run
    value: float
    median: float  # over the runs
    runs: int


def write(runs: Runs, site: Site) -> None:
    trends = Trends(runs)
    found = problems(trends.failing)
    # One test of each problem comes before the second of any.
    in_turns = sorted((place, each.past.test) for one in found for place, each in enumerate(one.failures))
    tests = dict.fromkeys([*(test for _, test in in_turns), *(past.test for past in trends.troubled)])
    pages = {test: f"tests/{digest(test)}.html" for test in list(tests)[:_MOST_PAGES]}
    standings = {each.past.test: each for each in trends.failing}
    lasts = {
        test: (run, result) for run in runs.all if not run.is_rerun for test, result in run.results.items()
    }
    again = {test: (run, result) for _, test, run, result in runs.again}
    common = {"name": "pytest", "now": time.time(), "runs": runs, "pages": pages, "again": again}
    for test, page in pages.items():
        past, standing = trends.pasts[test], standings.get(test)
        last = (standing.run, standing.result) if standing else lasts.get(test, past.results[-1])
        own = {"past": past, "standing": standing, "last": last, "shown": past.failures[::-1][:_FAILING_RUNS]}
        site.page(page, "test.html", common | own)
    flaky = {past.test for past in trends.flaky}
    _write_list(runs, pages, flaky, site)
    told = {*standings, *flaky, *(past.test for past in trends.quarantined)}
    others = [past for past in trends.troubled if past.test not in told]
    states = {test: result.state for run in runs.latest for test, result in run.results.items()}
    listed = _MOST_LISTED // min(len(runs.latest), _MOST_TIMELINES)
    values = {
        "trends": trends,
        "states": states | {test: f"{states.get(test, '')} flaky" for test in flaky},
        "problems": found[:_MOST_PROBLEMS],
        "more_problems": max(0, len(found) - _MOST_PROBLEMS),
        "most_named": max(5, _MOST_NAMED // max(1, len(found))),
        "most_strips": _MOST_STRIPS,
        "most_ranked": _MOST_RANKED,
        "in_flight": [
            test for run in runs.latest for test, each in run.results.items() if each.state == "cancelled"
        ],
        "others": others,
        "slowest": _ranked(trends.pasts.values(), lambda attempt: attempt.seconds, 0),
        "hungriest": _ranked(trends.pasts.values(), lambda attempt: attempt.peak, LEAST_BYTES),
        "timelines": [(run, timeline(run.attempts, listed)) for run in runs.latest[:_MOST_TIMELINES]],
    }
    site.page(INDEX, "suite.html", common | values)


def _write_list(runs: Runs, pages: dict[str, str], flaky: set[str], site: Site) -> None:
    """Writes the list of all tests as a script, since a page opened from a file may fetch nothing else."""
    rows = []
    for run in runs.latest:
        for test, result in run.results.items():
            row = [
                visible(shortened(test, 300)),
                result.state,
                round(result.last.seconds, 3),
                pages.get(test, ""),
            ]
            notes = ["flaky in other runs"] if test in flaky and result.state != "flaky" else []
            if note := "; ".join(filter(None, [without_colours(result.reason), result.manner, *notes])):
                row.append(visible(note))
            rows.append(row)
    site.write("tests.js", f"takeTests({json.dumps(rows, separators=(',', ':'))});")


def _ranked(pasts: Iterable[Past], measure: Measure, least: float) -> list[Ranked]:
    """The tests with the largest measure, by each one's latest value: the last run may have had only a few."""
    found = []
    for past in pasts:
        known = [(run, value) for run, result in past.results if (value := measure(result.last)) is not None]
        if known and known[-1][1] >= least:
            found.append((past.test, known))
    return [
        Ranked(test, *known[-1], statistics.median(value for _, value in known), len(known))
        for test, known in heapq.nlargest(_MOST_RANKED, found, key=lambda each: each[1][-1][1])
    ]
