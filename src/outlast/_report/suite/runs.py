"""The runs in a pytest ledger, and what became of each test in each."""

import contextlib
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from outlast._ledger.history import FILE_NAME, AttemptRow, History, RunRow
from outlast._report.text import counted
from outlast._system.errors import BadInput

STATES = ("passed", "flaky", "failed", "crashed", "timeout", "skipped", "cancelled")
FAILING = ("failed", "crashed", "timeout")

Cause = tuple[str, str | None]  # with its culprit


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
    def __init__(self, row: RunRow, attempts: list[AttemptRow], causes: dict[str, Cause]) -> None:
        self.row, self.attempts, self.causes = row, attempts, causes
        by_test: dict[str, list[AttemptRow]] = {}
        for attempt in attempts:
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
            where = "outside any test (in collection, a shared fixture or a runner prefix)"
            found.append(f"{counted(self.row.errors, 'error')} {where}: see pytest's output.")
        return found

    @property
    def seconds(self) -> float | None:
        return self.row.ended - self.row.started if self.row.ended else None


def _result(attempts: list[AttemptRow]) -> Result:
    if state_of(attempts[0]) not in FAILING:
        return Result(attempts[0].outcome, attempts)
    # An interrupted or skipped retry shows nothing, and must not pass for a success.
    attempts = [each for each in attempts if each.outcome not in ("skipped", "cancelled")]
    return Result("flaky" if attempts[-1].outcome == "passed" else state_of(attempts[-1]), attempts)


def read_runs(folder: Path) -> list[Run]:
    """Oldest first."""
    history = History(folder, write=False)
    with contextlib.closing(history.connection):
        rows = [(row, history.attempts(row.id), history.causes(row.id)) for row in history.runs()]
    if not rows:
        raise BadInput(f"{folder / FILE_NAME} holds no runs yet")
    return [Run(*each) for each in reversed(rows)]
