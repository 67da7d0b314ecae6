"""The runs in a pytest ledger, and what became of each test in each."""

import contextlib
import os
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from outlast._ledger.history import FILE_NAME, AttemptRow, History, RunRow
from outlast._system.errors import BadInput
from outlast._system.quantities import counted

STATES = ("passed", "flaky", "failed", "crashed", "timeout", "skipped", "cancelled", "quarantined")
FAILING = ("failed", "crashed", "timeout")

FAILED_AT_FIRST = (*FAILING, "flaky", "quarantined")


def state_of(attempt: AttemptRow) -> str:
    """How one attempt ended, in the words that results use."""
    return "crashed" if attempt.outcome == "lost" else attempt.outcome


class Result(NamedTuple):
    """What became of one test in one run."""

    state: str
    attempts: list[AttemptRow]  # the last is the one that counts

    @property
    def last(self) -> AttemptRow:
        return self.attempts[-1]

    @property
    def reason(self) -> str:
        return next((each.reason for each in reversed(self.attempts) if each.reason), "")


class Run:
    def __init__(self, row: RunRow, history: History, ledger: str) -> None:
        """`ledger` is the name of the run's ledger, or empty if only one is being read."""
        self.row, self.ledger = row, ledger
        self.name = f"{row.id} of {ledger}" if ledger else str(row.id)
        self.attempts, self.causes = history.attempts(row.id), history.causes(row.id)
        self.failures, self.errors = history.failures(row.id), history.errors(row.id)
        by_test: dict[str, list[AttemptRow]] = {}
        for attempt in self.attempts:
            # A resumed run begins again with a test that had not settled.
            if attempt.result:
                by_test[attempt.test] = [*by_test.get(attempt.test, ())[: attempt.number - 1], attempt]
        self.results = {test: Result(str(own[-1].result), own) for test, own in by_test.items()}
        states = Counter(result.state for result in self.results.values())
        self.not_run = max(0, row.tests - len(self.results))
        self.counts = {state: states[state] for state in STATES} | {"not run": self.not_run}

    @property
    def failed(self) -> bool:
        return self.row.exit_status != 0

    @property
    def troubles(self) -> list[str]:
        """What went wrong besides the results of its tests. A run that failed has one of these or a failing test."""
        found = []
        if self.row.exit_status is None:
            found.append("The run is still going, or was killed.")
        elif not self.row.whole:
            found.append("The run was interrupted.")
        if self.not_run:
            found.append(f"No result for {counted(self.not_run, 'test')}.")
        if self.row.errors:
            where = ", ".join([*self.errors][:5]) or "see pytest's output"
            found.append(f"{counted(self.row.errors, 'error')} outside any test: {where}.")
        if self.failed and not found and not any(self.counts[state] for state in FAILING):
            found.append(f"pytest exited with status {self.row.exit_status}; its output says why.")
        return found

    def labelled(self, text: str) -> str:
        """The text, behind the ledger's name if it has one."""
        return f"{self.ledger}: {text}" if self.ledger else text

    def rerun(self, test: str) -> str:
        cause = self.causes.get(test)
        return (cause and cause.command) or f"{self.row.rerun} {shlex.quote(f'--outlast-only={test}')}"

    @property
    def seconds(self) -> float | None:
        return self.row.ended - self.row.started if self.row.ended else None


class Runs:
    """The runs of one ledger, or of several machines' ledgers together."""

    def __init__(self, folders: Sequence[Path]) -> None:
        found: dict[tuple[float, str], Run] = {}
        # Of each ledger, since each machine may have run its own part of the suite.
        self.latest: list[Run] = []
        for folder, name in _named(folders).items():
            history = History(folder, write=False)
            with contextlib.closing(history.connection):
                if not (rows := history.runs()):
                    raise BadInput(f"{folder / FILE_NAME} holds no runs yet")
                # Ledgers that began as copies of one cache share their early runs.
                own = [row for row in rows if (row.started, row.arguments) not in found]
                found |= {(row.started, row.arguments): Run(row, history, name) for row in own}
            self.latest.append(found[rows[0].started, rows[0].arguments])
        self.latest = list(dict.fromkeys(self.latest))
        self.all = sorted(found.values(), key=lambda run: run.row.started if run.ledger else run.row.id)

    @property
    def counts(self) -> dict[str, int]:
        totals = {state: sum(run.counts[state] for run in self.latest) for state in self.latest[0].counts}
        return {state: count for state, count in totals.items() if count or state != "quarantined"}

    @property
    def troubles(self) -> list[str]:
        return [run.labelled(each) for run in self.latest for each in run.troubles]

    @property
    def failed(self) -> bool:
        return any(run.failed for run in self.latest)

    @property
    def headline(self) -> str:
        counts = self.counts
        words = f"{counts['passed'] + counts['flaky']:,} of {counted(sum(counts.values()), 'test')} passed"
        if any(run.row.errors for run in self.latest):
            return f"{words}, with errors"
        if self.failed and not any(counts[state] for state in (*FAILING, "cancelled", "not run")):
            return f"{words}, but the run failed"
        return words


def _named(folders: Sequence[Path]) -> dict[Path, str]:
    """Names each folder by what tells it from the others: a published page should not show this machine's paths."""
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    if len(paths) == 1:
        return {folders[0]: ""}
    common = os.path.commonpath([path.parent for path in paths])
    return {path: str(path.relative_to(common)).removesuffix("/.pytest_cache/d/outlast") for path in paths}
