"""Results over time: a column for each commit or, without a source, for each sweep or round."""

from collections.abc import Sequence
from typing import NamedTuple

from outlast._campaign.config.cells import Cell, Group
from outlast._campaign.state.cell_state import usual_rung
from outlast._campaign.state.history import results as concluding
from outlast._ledger.campaign.rows import Attempt, Fault, Stage
from outlast._report.campaign.periods import Period, Periods
from outlast._report.campaign.results import Record, Results
from outlast._report.marks import MARKS, Mark, outcome_mark
from outlast._system.grouping import grouped_by


class Entry(NamedTuple):
    """What became of one cell in one period."""

    period: Period
    mark: Mark
    attempt: Attempt  # the one that says most
    stale: bool
    passes: Sequence[Attempt] = ()  # of the last definition that it had then
    failures: int = 0
    complete: bool = False  # at some point it had all its repeats
    samples: Sequence[Attempt] = ()  # its passes or, if a bound failed it, that set of repeats
    need: Record | None = None  # whose failure kept it from running, and whose attempt this is

    @property
    def failed(self) -> bool:
        return bool(self.attempt.final) and not self.need

    @property
    def passed(self) -> bool:
        return self.complete and not self.failed

    @property
    def story(self) -> str:
        words = self.mark.words
        if self.need:
            words += f": needs {self.need.cell.id}"
        elif self.stale and not self.passed:
            words += " under an earlier definition"
        if self.failures and self.failures + len(self.passes) > 1:
            words += f" ({len(self.passes)} passed, {self.failures} failed)"
        return f"{self.period.kind} {self.period.name[:10]}: {words}"


class History:
    def __init__(self, results: Results) -> None:
        self.results = results
        self._periods = Periods(results)
        self.entries = {record: self._entries(record) for record in results.records}
        self._add_broken_needs()
        self.dropped = results.commits.off_the_branch({period.name for period in self.commits})

    @property
    def commits(self) -> list[Period]:
        return [period for period in self._periods.all if period.kind == "commit"]

    def periods(self, records: Sequence[Record]) -> list[Period]:
        """The periods in which any of these cells ran, the oldest first."""
        found = {entry.period for record in records for entry in self.entries[record]}
        return sorted(found, key=lambda period: period.index)

    def period_of(self, attempt: int) -> Period | None:
        return self._periods.of_attempt.get(attempt)

    def place_of(self, attempt: int) -> int:
        """The number of an attempt's column."""
        period = self.period_of(attempt)
        return period.index if period else 0

    def rung(self, record: Record) -> int:
        """The rung of a cell's latest samples. Other rungs do different work, so their values are not set beside it."""
        measured = [entry for entry in self.entries[record] if entry.samples]
        current = [entry for entry in measured if not entry.stale] or measured
        return usual_rung([run.rung for run in current[-1].samples]) if current else 1

    def last_pass_and_first_failure(self, record: Record) -> tuple[Entry | None, Entry] | None:
        """For a cell whose last result is a failure, its last pass if it had one, and the failure after that."""
        entries = self.entries[record]
        if not (found := _last_pass_and_first_failure(entries)) or entries[-1].period.name in self.dropped:
            return found
        # A reset to a commit at which all had passed leaves no attempt, but what it dropped is not to blame.
        kept = _last_pass_and_first_failure(
            [entry for entry in entries if entry.period.name not in self.dropped]
        )
        return found if kept is None or (kept[1] is found[1] and kept[0] is None) else kept

    def _entries(self, record: Record) -> list[Entry]:
        counting = [attempt for attempt in record.attempts if attempt.counts]
        by_period = grouped_by(counting, lambda attempt: self._periods.of_attempt[attempt.id])
        entries = [self._entry(record.cell, period, attempts) for period, attempts in by_period.items()]
        entries.sort(key=lambda entry: entry.period.index)
        revision = record.status.stored.revision
        standing = next((each for each in reversed(entries) if each.period.key == revision), None)
        if standing and standing is not entries[-1]:
            period = self._periods.of_revision(revision, entries[-1].period)
            if period is not standing.period:
                entries.append(standing._replace(period=period))
        return entries

    def _add_broken_needs(self) -> None:
        by_id, broken = self.results.by_id, dict[Group, dict[Period, Entry]]()
        for cell in self.results.campaign.needs_first:
            if not (record := by_id.get(cell.id)) or not cell.needs:
                continue
            entries = {entry.period: entry for entry in self.entries[record]}
            for group in cell.needs:
                if group not in broken:
                    needs = (by_id[each.id] for each in group.cells if each.id in by_id)
                    broken[group] = {
                        entry.period: _of_dependant(entry, need)
                        for need in needs
                        for entry in self.entries[need]
                        if entry.failed or entry.need
                    }
                entries = broken[group] | entries
            self.entries[record] = sorted(entries.values(), key=lambda entry: entry.period.index)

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
            return Entry(period, MARKS["skipped"], last, stale, failures=len(failures))
        if failures and not since:
            decisive = failures[-1]
            mark = attempt_mark(cell, decisive)
            if decisive.stage == Stage.BUILD and decisive.outcome != "lost":
                mark = MARKS["unbuilt"]
        elif not complete:
            decisive, mark = last, MARKS["running" if last.outcome == "running" else "unfinished"]
        elif stale:
            decisive, mark = passes[-1], MARKS["stale"]
        elif failures:
            decisive, mark = passes[-1], MARKS["flaky"]
        else:
            decisive = max(reversed(passes), key=lambda each: each.rung)
            mark = attempt_mark(cell, decisive)
        samples = [each for each in passes if each.id > broken] if complete and not decisive.final else []
        if decisive.final and decisive.fault == Fault.BOUNDS:
            samples = list(
                {each.repeat: each for each in own if each.is_sample and each.id <= decisive.id}.values()
            )
        return Entry(
            period,
            mark,
            decisive,
            stale,
            passes=passes,
            failures=len(failures),
            complete=complete,
            samples=samples,
        )


def _last_pass_and_first_failure(entries: list[Entry]) -> tuple[Entry | None, Entry] | None:
    first = None
    for entry in reversed(entries):
        if entry.passed:
            return (entry, first) if first else None
        if entry.failed:
            first = entry
            if entry.complete:
                return entry, entry
    return (None, first) if first else None


def _of_dependant(entry: Entry, need: Record) -> Entry:
    mark = MARKS["unbuilt" if entry.attempt.stage == Stage.BUILD else "blocked"]
    return Entry(entry.period, mark, entry.attempt, entry.stale, need=entry.need or need)


def attempt_mark(cell: Cell, attempt: Attempt) -> Mark:
    return outcome_mark(
        attempt.outcome, attempt.rung, len(cell.spec.ladder) if attempt.stage == Stage.RUN else 0
    )
