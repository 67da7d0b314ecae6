"""All that a report says of a campaign. The ledger is read at once and let go, so that no writer waits."""

import contextlib
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import digest
from outlast._campaign.state.cell_state import State
from outlast._campaign.state.commits import Commits
from outlast._campaign.state.peers import Slow, slow_nodes
from outlast._campaign.state.status import CellStatus, Measure, Status, count_states
from outlast._ledger.campaign.reader import Reader
from outlast._ledger.campaign.rows import Attempt, Bisection, TestCase, commit_of
from outlast._report.campaign.verdicts import compare_jobs
from outlast._report.marks import MARKS, Mark, outcome_mark

TESTED_RUNS = 10  # of a cell, whose tests are shown
NOISY = 0.1  # the repeats' standard deviation over their mean


def is_noisy(cv: float | None) -> bool:
    return cv is not None and cv > NOISY


@dataclass(eq=False)
class Record:
    """One cell of today's file, and its past."""

    status: CellStatus
    behind: bool  # it passed, but other cells have been on a newer commit since
    attempts: list[Attempt] = field(default_factory=list)  # oldest first, of every definition and commit
    bisections: list[Bisection] = field(default_factory=list)
    tests: dict[int, list[TestCase]] = field(default_factory=dict)  # by attempt, of its latest runs
    slow: list[Slow] = field(default_factory=list)  # its nodes that are slower than their peers

    @property
    def cell(self) -> Cell:
        return self.status.cell

    @cached_property
    def page(self) -> str:
        return f"cells/{digest(self.cell.id)}.html"

    @cached_property
    def mark(self) -> Mark:
        """The mark that shows the cell's state."""
        state, stored = self.status.state, self.status.stored
        if state is State.PASSED and self.behind:
            return Mark("behind", "(✓)", "passed on an older commit")
        if state is State.PASSED and stored.rung > 1:
            return outcome_mark("passed", stored.rung, len(self.cell.spec.ladder))
        return MARKS[state]

    @cached_property
    def note(self) -> str:
        status = self.status
        if status.state is State.PASSED:
            return "; ".join(status.caveats)  # its mark names the rung
        if status.state is State.PENDING and not status.note:
            own = [each for each in self.attempts if each.counts]
            if own and own[-1].fingerprint != status.stored.fingerprint:
                return "its results are of an earlier definition or commit"
        return status.note

    @property
    def commit(self) -> str:
        return commit_of(self.status.stored.revision) or ""

    @property
    def culprits(self) -> set[str]:
        """The first bad commits that bisections have found."""
        return {row.candidates for row in self.bisections if row.outcome == "found"}

    @cached_property
    def metrics(self) -> dict[str, Measure]:
        """The cell's metrics, or none while it lacks repeats, since half of them would look like a result."""
        return self.status.metrics if self.status.is_whole else {}

    def samples(self, name: str, rung: int) -> list[float]:
        """A metric's samples, or none unless they are of this rung."""
        return self.metrics[name].samples if name in self.metrics and self.rung == rung else []

    @cached_property
    def rung(self) -> int:
        return self.status.rung

    @property
    def noisy(self) -> list[str]:
        return [
            name for name, own in self.metrics.items() if is_noisy(own.cv) and self.cell.spec.declares(name)
        ]

    @cached_property
    def failures(self) -> list[Attempt]:
        """Its failures under today's definition, at the commit where it stands."""
        return [
            each
            for each in self.attempts
            if each.final and each.fingerprint == self.status.stored.fingerprint
        ]

    @property
    def is_flaky(self) -> bool:
        return self.status.state is State.PASSED and bool(self.failures)

    @cached_property
    def deciding(self) -> Attempt | None:
        """The attempt that its state rests on."""
        if self.status.state in (State.PENDING, State.BLOCKED, State.RUNNING):
            return None
        wanted = self.status.stored.attempt
        return next((each for each in reversed(self.attempts) if each.id == wanted), None)

    @property
    def seconds(self) -> float | None:
        return self.deciding.seconds if self.deciding else None


class Results:
    def __init__(self, campaign: Campaign) -> None:
        self.campaign = campaign
        with contextlib.closing(Reader.open(campaign.folder.ledger)) as ledger:
            status = Status(campaign, ledger)
            attempts = list(status.attempts())
            # After the attempts, so that these hold whatever a running sweep's attempts refer to.
            self.rows = ledger.cells()
            self.definitions = ledger.definitions()
            self.sweeps = {sweep.id: sweep for sweep in ledger.sweeps()}
            tests = {
                each.cell.id: _latest_tests(status, each) for each in status.cells if each.cell.spec.results
            }
            self.machines = ledger.machines()
            bisections = ledger.bisections()
            self.verdicts = compare_jobs(status)
        self.fingerprints = status.fingerprints
        self.counts = count_states(each for each in status.cells if each.is_shown)

        # Other campaign files in the folder share the ledger.
        ids = {cell.id for cell in campaign.cells}
        shown = {each.cell.id for each in status.cells if each.is_shown}
        own = {sweep.id for sweep in self.sweeps.values() if sweep.file == campaign.file.name}
        self.attempts = [each for each in attempts if each.cell in ids or each.sweep in own]
        self.bisections = [each for each in bisections if each.cell in shown]

        named = [*{each.revision for each in self.attempts}, *(each.candidates for each in self.bisections)]
        self.commits = Commits(campaign, (word for each in named for word in each.split() if "=" not in word))
        self.revision = _newest_revision(self.attempts, status, self.commits) if campaign.spec.source else ""
        self.records = [
            Record(each, behind=each.state is State.PASSED and each.stored.revision != self.revision)
            for each in status.cells
            if each.is_shown
        ]
        self.by_id = {record.cell.id: record for record in self.records}
        self.jobs: dict[str, list[Record]] = defaultdict(list)
        for record in self.records:
            self.jobs[record.cell.job].append(record)
            record.tests = tests.get(record.cell.id, {})
        for attempt in attempts:
            if attempt.cell in self.by_id:
                self.by_id[attempt.cell].attempts.append(attempt)
        for slow in slow_nodes(record.status for record in self.records):
            self.by_id[slow.status.cell.id].slow.append(slow)
        for bisection in self.bisections:
            self.by_id[bisection.cell].bisections.append(bisection)

    def unit_of(self, cell: Cell, attempt: Attempt, name: str) -> str:
        """A metric's unit: today's if the attempt ran today's commands, and otherwise that of its day."""
        if self.is_current(cell, attempt):
            return cell.spec.unit(name)
        metrics = self.definitions[attempt.definition].get("metrics", {})
        unit: str = (metrics.get(name) or metrics.get(name.partition(":")[0], {})).get("unit", "")
        return unit

    def trials(self, cell: Cell) -> list[Attempt]:
        """The results that bisections have had of a cell with today's commands."""
        attempts = self.by_id[cell.id].attempts
        return [each for each in attempts if each.is_trial_result and self.is_current(cell, each)]

    def is_current(self, cell: Cell, attempt: Attempt) -> bool:
        return self.fingerprints.is_current(cell, attempt)


def _latest_tests(status: Status, own: CellStatus) -> dict[int, list[TestCase]]:
    runs = (
        each.id for each in status.ledger.latest_attempts(own.cell.id) if each.counts and each.stage == "run"
    )
    found = {attempt: status.ledger.tests(attempt) for attempt in sorted(islice(runs, TESTED_RUNS))}
    if own.stored.attempt and own.stored.attempt not in found:
        found = {own.stored.attempt: status.tests(own)} | found
    return {attempt: cases for attempt, cases in found.items() if cases}


def _newest_revision(attempts: list[Attempt], status: Status, commits: Commits) -> str:
    """The newest revision that some cell is at. A branch can go back to a commit that it had left."""
    in_use = {each.stored.revision for each in status.cells}
    seen = dict.fromkeys(each.revision for each in attempts if not each.trial and each.revision in in_use)
    at_tip = [each for each in seen if commits.tip and commit_of(each) == commits.tip.hash]
    return next(reversed(at_tip or seen), "")
