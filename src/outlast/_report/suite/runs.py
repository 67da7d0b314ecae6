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
    return "crashed" if attempt.outcome == "lost" else attempt.outcome


class Result(NamedTuple):
    """Of one test in one run."""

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
        """`ledger` is empty unless several are read together."""
        self.row, self.ledger = row, ledger
        self.name = f"{row.id} of {ledger}" if ledger else str(row.id)
        self.attempts, self.causes = history.attempts(row.id), history.causes(row.id)
        self.failures, self.errors = history.failures(row.id), history.errors(row.id)
        by_test: dict[str, list[AttemptRow]] = {}
        for attempt in self.attempts:
            # A resumed run begins again with a test that had not settled.
            by_test[attempt.test] = [*by_test.get(attempt.test, ())[: attempt.number - 1], attempt]
        self.results = {test: _result(own) for test, own in by_test.items()}
        states = Counter(result.state for result in self.results.values())
        self.not_run = max(0, row.tests - len(self.results))
        self.counts = {state: states[state] for state in STATES} | {"not run": self.not_run}

    @property
    def troubles(self) -> list[str]:
        """Why it is no success, even if every test that has a result passed."""
        found = []
        if not self.row.whole:
            how = "was interrupted" if self.row.ended else "is still going, or was killed"
            found.append(f"The run {how}.")
        if self.not_run:
            found.append(f"No result for {counted(self.not_run, 'test')}.")
        if self.row.errors:
            where = ", ".join([*self.errors][:5]) or "see pytest's output"
            found.append(f"{counted(self.row.errors, 'error')} outside any test: {where}.")
        return found

    def rerun(self, test: str) -> str:
        cause = self.causes.get(test)
        return (cause and cause.command) or f"{self.row.rerun} {shlex.quote(f'--outlast-only={test}')}"

    @property
    def seconds(self) -> float | None:
        return self.row.ended - self.row.started if self.row.ended else None


def _result(attempts: list[AttemptRow]) -> Result:
    if state_of(attempts[0]) not in FAILING:
        return Result(attempts[0].outcome, attempts)
    # An interrupted or skipped retry shows nothing, and must not pass for a success.
    attempts = [each for each in attempts if each.outcome not in ("skipped", "cancelled")]
    if attempts[-1].outcome == "passed":
        return Result("flaky", attempts)
    return Result(state_of(attempts[-1]) if attempts[-1].streak is None else "quarantined", attempts)


class Runs:
    """Of one ledger, or of several machines' together."""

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
        return [f"{run.ledger}: {each}".removeprefix(": ") for run in self.latest for each in run.troubles]

    @property
    def headline(self) -> str:
        counts, errors = self.counts, any(run.row.errors for run in self.latest)
        tests = counted(sum(counts.values()), "test")
        return f"{counts['passed'] + counts['flaky']:,} of {tests} passed{', with errors' * errors}"


def _named(folders: Sequence[Path]) -> dict[Path, str]:
    """By what tells them apart: a published page should not name this machine's folders."""
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    if len(paths) == 1:
        return {folders[0]: ""}
    common = os.path.commonpath([path.parent for path in paths])
    return {path: str(path.relative_to(common)).removesuffix("/.pytest_cache/d/outlast") for path in paths}
