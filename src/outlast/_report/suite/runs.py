"""The runs in a pytest ledger, and what became of each test in each."""

import contextlib
import os
import shlex
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from outlast._ledger.history import FILE_NAME, AttemptRow, History, RunRow
from outlast._report.suite.errors import Error
from outlast._system.errors import BadInput
from outlast._system.quantities import counted

STATES = ("passed", "flaky", "failed", "crashed", "timeout", "skipped", "cancelled", "quarantined")
FAILING = ("failed", "crashed", "timeout")

FAILED_AT_FIRST = (*FAILING, "flaky", "quarantined")

_MAIN_BRANCHES = ("main", "master")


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
    def manner(self) -> str:
        """How it came about, unless the test simply ran."""
        if self.last.reused:
            return "reused from an earlier run"
        return f"in {counted(self.last.ranks, 'rank')}" if self.last.ranks else ""

    @property
    def reason(self) -> str:
        return next((each.reason for each in reversed(self.attempts) if each.reason), "")


class Run:
    def __init__(self, row: RunRow, history: History, ledger: str) -> None:
        """`ledger` is the name of the run's ledger, or empty if only one is being read."""
        self.row, self.ledger = row, ledger
        self.name = f"{row.id} of {ledger}" if ledger else str(row.id)
        self.checkout = history.checkout(row.id)
        self.reruns: list[Run] = []  # later runs of a few of its tests
        self.is_rerun = False
        self.attempts, self.causes = history.attempts(row.id), history.causes(row.id)
        self.failures, self.errors = history.failures(row.id), history.errors(row.id)
        by_test: dict[str, list[AttemptRow]] = {}
        for attempt in self.attempts:
            # A resumed run begins again with a test that had not settled.
            if attempt.result:
                by_test[attempt.test] = [*by_test.get(attempt.test, ())[: attempt.number - 1], attempt]
        self.results = {test: Result(str(own[-1].result), own) for test, own in by_test.items()}
        states = Counter(result.state for result in self.results.values())
        self.reused = sum(result.last.reused for result in self.results.values())
        self.not_run = max(0, row.tests - len(self.results))
        self.counts = {state: states[state] for state in STATES} | {"not run": self.not_run}

    @property
    def failed(self) -> bool:
        return self.row.exit_status != 0

    @property
    def label(self) -> str:
        """Its commit, if that is what it tested, and otherwise its number."""
        commit = self.checkout.commit_hash
        if commit and not self.checkout.edited:
            return commit[:10]
        return f"run {self.name} ({commit[:10]}, edited)" if commit else f"run {self.name}"

    @property
    def branch(self) -> tuple[str | None, str | None]:
        """Its branch and that one's base, since a pull request may come from a fork's `main`."""
        return self.checkout.branch, self.checkout.base

    def shares_branch(self, other: "Run") -> bool:
        """Whether both were on one branch, or may have been."""
        return self.branch == other.branch or None in (self.checkout.branch, other.checkout.branch)

    def repeats_part_of(self, other: "Run") -> bool:
        """Whether it ran a few of the other's tests again, as the command on a test's page does."""
        same_commit = self.checkout.commit_hash == other.checkout.commit_hash
        is_part = self.row.picked and self.row.tests < other.row.tests
        return is_part and (same_commit or self.shares_branch(other))

    def again(self, test: str) -> "tuple[Run, Result] | None":
        """The test's result in the last rerun that has one."""
        return next(((run, run.results[test]) for run in reversed(self.reruns) if test in run.results), None)

    def error(self, result: Result) -> Error:
        """What a test last failed with."""
        failed = next((each for each in reversed(result.attempts) if each.reason), result.last)
        text = self.failures.get(failed.sequence)
        return Error(result.reason, text.place, text.traceback) if text else Error(result.reason)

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
            self.latest.append(_last_full_run([found[row.started, row.arguments] for row in reversed(rows)]))
        self.latest = list(dict.fromkeys(self.latest))
        self.all = sorted(found.values(), key=lambda run: run.row.started if run.ledger else run.row.id)
        self._branches = {run.branch for run in self.all}

    @property
    def counts(self) -> dict[str, int]:
        totals = {state: sum(run.counts[state] for run in self.latest) for state in self.latest[0].counts}
        return {state: count for state, count in totals.items() if count or state != "quarantined"}

    @property
    def troubles(self) -> list[str]:
        found = [run.labelled(each) for run in self.latest for each in run.troubles]
        last_reruns = (rerun for run in self.latest for rerun in run.reruns[-1:])
        return found + [f"Run {rerun.name}: {each}" for rerun in last_reruns for each in rerun.troubles]

    @property
    def failed(self) -> bool:
        reruns = (rerun for run in self.latest for rerun in run.reruns[-1:])
        return any(run.failed for run in (*self.latest, *reruns)) or bool(self.failed_only_again)

    @cached_property
    def again(self) -> list[tuple[str | None, str, Run, Result]]:
        """Each test that was run again: its state at first, its id, and its last rerun with the result."""
        return [
            (run.results[test].state if test in run.results else None, test, *found)
            for run in self.latest
            for test in dict.fromkeys(test for rerun in run.reruns for test in rerun.results)
            if (found := run.again(test))
        ]

    @property
    def failed_only_again(self) -> list[tuple[str, Run, Result]]:
        return [
            (test, run, result)
            for first, test, run, result in self.again
            if result.state in FAILING and first not in FAILING
        ]

    def base_of(self, run: Run) -> str | None:
        """The branch whose failures are no news in this run, if the ledger has a run of that."""
        branch, base = run.branch
        if base is None and branch in (None, *_MAIN_BRANCHES):
            return None
        return next(
            (name for name in ([base] if base else _MAIN_BRANCHES) if (name, None) in self._branches), None
        )

    @property
    def headline(self) -> str:
        counts = self.counts
        words = f"{counts['passed'] + counts['flaky']:,} of {counted(sum(counts.values()), 'test')} passed"
        if reused := sum(run.reused for run in self.latest):
            words += f" ({counted(reused, 'result')} reused)"
        if any(run.row.errors for run in self.latest):
            words += ", with errors"
        elif any(run.failed for run in self.latest) and not any(
            counts[state] for state in (*FAILING, "cancelled", "not run")
        ):
            words += ", but the run failed"
        if mended := sum(first in FAILING and result.state == "passed" for first, _, _, result in self.again):
            words += f"; {mended:,} more passed when run again"
        if broken := len(self.failed_only_again):
            words += f"; {broken:,} failed when run again"
        return words


def _last_full_run(runs: Sequence[Run]) -> Run:
    """Of one ledger's runs, the oldest first, the last that is no rerun. Each rerun is noted with its run."""
    last = runs[0]
    for run in runs[1:]:
        run.is_rerun = run.repeats_part_of(last)
        if not run.is_rerun:
            last = run
        elif run not in last.reruns:
            last.reruns.append(run)
    return last


def _named(folders: Sequence[Path]) -> dict[Path, str]:
    """Names each folder by what tells it from the others: a published page should not show this machine's paths."""
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    if len(paths) == 1:
        return {folders[0]: ""}
    common = os.path.commonpath([path.parent for path in paths])
    return {path: str(path.relative_to(common)).removesuffix("/.pytest_cache/d/outlast") for path in paths}
