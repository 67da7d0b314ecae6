"""The tests of a cell's JUnit files, over its latest runs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from outlast._ledger.campaign.rows import Attempt, TestCase
from outlast._report.campaign.results import Record

MOST_TESTS = 2000  # on a page


class TestRow(NamedTuple):
    title: str
    cases: list[TestCase | None]  # one for each run

    @property
    def last(self) -> TestCase:
        return next(case for case in reversed(self.cases) if case)


class TestTable(NamedTuple):
    runs: list[Attempt]
    rows: list[TestRow]
    left_out: int


def titled(cases: Sequence[TestCase]) -> Iterator[tuple[str, TestCase]]:
    """Gives each test a title. Equal names are numbered, or a CI server would show only one of them."""
    seen: Counter[str] = Counter()
    for case in cases:
        seen[case.title] += 1
        yield case.title if seen[case.title] == 1 else f"{case.title} ({seen[case.title]})", case


def test_table(record: Record) -> TestTable | None:
    """A cell's tests over its latest runs. The failing ones come first, then those that have failed."""
    if not (runs := [attempt for attempt in record.attempts if attempt.id in record.tests]):
        return None
    by_run = [dict(titled(record.tests[run.id])) for run in runs]
    titles = dict.fromkeys(title for cases in reversed(by_run) for title in cases)
    rows = [TestRow(title, [cases.get(title) for cases in by_run]) for title in titles]
    rows.sort(key=lambda row: [not case or case.outcome != "failed" for case in reversed(row.cases)])
    return TestTable(runs, rows[:MOST_TESTS], max(0, len(rows) - MOST_TESTS))
