"""Results over time: a column for each commit or, without a source, for each sweep or round."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from outlast._campaign.config.cells import Cell
from outlast._campaign.state.history import results as concluding
from outlast._ledger.campaign.rows import Attempt, Fault, Stage, commits_of
from outlast._report.campaign.results import Record, Results
from outlast._report.marks import MARKS, Mark, outcome_mark
from outlast._report.text import moment


@dataclass(eq=False)
class Period:
    index: int  # in the order in which the ledger met them
    kind: str  # commit, round or sweep
    name: str  # a full hash, or a number
    label: str
    title: str


class Entry(NamedTuple):
    """What became of one cell in one period."""

    period: Period
    mark: Mark
    attempt: Attempt  # the one that says most
    passes: list[Attempt]  # of the last definition that it had then
    failures: int
    complete: bool  # at some point it had all its repeats
    stale: bool
    samples: list[Attempt]  # its passes or, if a bound failed it, that set of repeats

    @property
    def failed(self) -> bool:
        return bool(self.attempt.final)

    @property
    def passed(self) -> bool:
        return self.complete and not self.failed

    @property
    def story(self) -> str:
        words = self.mark.words
        if self.stale and not self.passed:
            words += " under an earlier definition"
        if self.failures and self.failures + len(self.passes) > 1:
            words += f" ({len(self.passes)} passed, {self.failures} failed)"
        return f"{self.period.kind} {self.period.name[:7]}: {words}"


class History:
    def __init__(self, results: Results) -> None:
        self.results = results
        self._periods: dict[tuple[str, str], Period] = {}
        for attempt in results.attempts:
            if attempt.counts and (key := _key(attempt)) not in self._periods:
                self._periods[key] = _period(len(self._periods), *key, attempt.started)
        self.entries = {record: self._entries(record) for record in results.records}

    def periods(self, records: Sequence[Record]) -> list[Period]:
        """Those in which any of these cells ran."""
        found = {entry.period for record in records for entry in self.entries[record]}
        return sorted(found, key=lambda period: period.index)

    def turn(self, record: Record) -> tuple[Entry | None, Entry] | None:
        """Of a cell whose last result is a failure: its last pass if it had one, and the failure after that."""
        first = None
        for entry in reversed(self.entries[record]):
            if entry.passed:
                return (entry, first) if first else None
            if entry.failed:
                first = entry
                if entry.complete:
                    return entry, entry
        return (None, first) if first else None

    def _entries(self, record: Record) -> list[Entry]:
        by_period: dict[Period, list[Attempt]] = defaultdict(list)
        for attempt in record.attempts:
            if attempt.counts:
                by_period[self._periods[_key(attempt)]].append(attempt)
        entries = [self._entry(record.cell, period, attempts) for period, attempts in by_period.items()]
        return sorted(entries, key=lambda entry: entry.period.index)

    def _entry(self, cell: Cell, period: Period, attempts: list[Attempt]) -> Entry:
        last = attempts[-1]
        stale = not self.results.is_current(cell, last)
        own = [each for each in attempts if each.fingerprint == last.fingerprint]
        concluded = list(concluding(cell, own))
        passes = [each for each in concluded if not each.final]
        failures = [each for each in concluded if each.final]
        since = [each for each in passes if not failures or each.id > failures[-1].id]
        broken = max(
            (each.id for each in failures if each.fault == Fault.BOUNDS and each.id < (passes or own)[-1].id),
            default=0,
        )
        # The ledger does not say how many repeats were wanted then.
        complete = any(stale or each.repeat >= cell.spec.passes_wanted for each in passes)
        if last.outcome == "skipped":
            return Entry(period, MARKS["skipped"], last, [], len(failures), False, stale, [])
        if failures and not since:
            telling = failures[-1]
            mark = attempt_mark(cell, telling)
            if telling.stage == Stage.BUILD and cell.spec.run and telling.outcome != "lost":
                mark = MARKS["unbuilt"]
        elif not complete:
            telling, mark = last, MARKS["running" if last.outcome == "running" else "unfinished"]
        elif stale:
            telling, mark = passes[-1], MARKS["stale"]
        elif failures:
            telling, mark = passes[-1], MARKS["flaky"]
        else:
            telling = max(reversed(passes), key=lambda each: each.rung)
            mark = attempt_mark(cell, telling)
        samples = [each for each in passes if each.id > broken] if complete and not telling.final else []
        if telling.final and telling.fault == Fault.BOUNDS:
            samples = list(
                {each.repeat: each for each in own if each.is_sample and each.id <= telling.id}.values()
            )
        return Entry(period, mark, telling, passes, len(failures), complete, stale, samples)


def attempt_mark(cell: Cell, attempt: Attempt) -> Mark:
    return outcome_mark(attempt.outcome, attempt.rung, len(cell.spec.ladder) * (attempt.stage == Stage.RUN))


def _key(attempt: Attempt) -> tuple[str, str]:
    if attempt.revision:
        return "commit", attempt.revision
    return ("round", str(attempt.round)) if attempt.round else ("sweep", str(attempt.sweep))


def _period(index: int, kind: str, key: str, started: float) -> Period:
    when = f"first run {moment(started)} UTC"
    if kind != "commit":
        return Period(index, kind, key, f"{kind} {key}", f"{kind} {key}, {when}")
    commits = commits_of(key)
    own = commits.pop("")
    companions = "".join(f", {name} {commit[:10]}" for name, commit in commits.items())
    return Period(index, kind, own, own[:7], f"{own}{companions}, {when}")
