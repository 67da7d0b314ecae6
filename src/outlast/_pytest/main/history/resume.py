"""Deciding whether a run that was cut short can be carried on, and what it had done."""

import contextlib
import os
import pickle
import shlex
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field

import psutil
import pytest

from outlast._ledger.history import AttemptRow, History
from outlast._pytest.compat.early_settings import given_arguments
from outlast._pytest.engine.model import Attempt, Test
from outlast._pytest.inputs.project import TooManyFiles
from outlast._pytest.ipc import pickling
from outlast._pytest.main.history.stamps import Stamps
from outlast._scheduler.model import Outcome

Attempts = dict[Test, list[Attempt]]


@dataclass
class Resumed:
    notice: str
    run: int | None = None
    rows: int = 0
    workers: int = 0
    finished: Attempts = field(default_factory=dict)
    awaiting_retry: Attempts = field(default_factory=dict)


class Resumer:
    """Finds the run to resume."""

    def __init__(self, session: pytest.Session, tests: Sequence[Test], stamps: Stamps, wrapped: bool) -> None:
        config = session.config
        self._tests, self.stamps, self._wrapped = tests, stamps, wrapped
        self.root = config.rootpath
        self._collection_errors = session.testsfailed
        words = shlex.join(word for word in given_arguments(config) if word != "--outlast-resume")
        self.arguments = words.encode(errors="backslashreplace").decode()

    def find(self, history: History) -> Resumed:
        runs = [run for run in history.runs() if run.ended or not _is_running(run.owner)]
        last = next((run for run in runs if run.arguments == self.arguments), None)
        if last is None and runs and not runs[0].whole:
            return Resumed("the arguments have changed since the run that was cut short; running everything")
        if last is None or last.whole:
            return Resumed("no run was cut short; running everything")
        if last.errors > self._collection_errors:
            return Resumed("the run that was cut short had an error outside its tests; running everything")
        if self._wrapped:
            return Resumed("the wrapper gave no verdict on the run that was cut short; running everything")
        try:
            if change := self.stamps.change(dict(history.stamps(last.id))):
                return Resumed(f"{change} has changed since the run that was cut short; running everything")
        except TooManyFiles as error:
            return Resumed(f"{error}; running everything")
        rows = history.attempts(last.id)
        try:
            finished, awaiting_retry = self._attempts(rows, history.saved(last.id))
        except (pickle.PickleError, EOFError, KeyError):
            return Resumed("the run that was cut short cannot be read back; running everything")
        notice = f"resuming: {len(finished)} of {len(self._tests)} tests had finished"
        workers = max((row.worker for row in rows), default=0)
        return Resumed(notice, last.id, len(rows), workers, finished, awaiting_retry)

    def _attempts(self, rows: list[AttemptRow], saved: dict[int, bytes]) -> tuple[Attempts, Attempts]:
        """The attempts of the tests that had finished, and those of the failures that were waiting for a retry."""
        by_key = {test.key: test for test in self._tests}
        attempts: Attempts = {}
        finished = {}
        for row in rows:
            if (test := by_key.get(row.test)) is None or row.outcome == Outcome.CANCELLED:
                continue
            if row.sequence in saved or row.outcome != "passed":
                reports, details = pickling.unpack(saved[row.sequence])
            else:
                start, stop = row.started, row.started + row.seconds
                times = [(0.0, start, start), (row.seconds, start, stop), (0.0, stop, stop)]
                reports, details = (test.item.location, dict.fromkeys(test.item.keywords, 1), times), None
            outcome = Outcome.PASSED if row.outcome == "skipped" else Outcome(row.outcome)
            attempt = Attempt(
                test,
                outcome,
                reports,
                slot=row.slot,
                worker=row.worker,
                place=row.place,
                started=row.started,
                seconds=row.seconds,
                peak=row.peak,
                details=details,
                number=row.number,
                machine=row.machine,
                reused=bool(row.reused),
            )
            attempts.setdefault(test, []).append(attempt)
            if row.final:
                finished[test] = attempts.pop(test)
        return finished, attempts


def owner_name(pid: int | None = None) -> str:
    process = psutil.Process(pid)
    return f"{socket.gethostname()} {process.pid} {process.create_time():.0f}"


def _is_running(owner: str) -> bool:
    with contextlib.suppress(psutil.Error, ValueError, IndexError):
        pid = int(owner.split()[1])
        return (
            pid != os.getpid()
            and owner == owner_name(pid)
            and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        )
    return False
