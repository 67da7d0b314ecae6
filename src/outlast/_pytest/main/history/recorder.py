"""Keeping the ledger of a run. It is advisory: no trouble with it changes a result. Runs in the main process."""

import contextlib
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from outlast._ledger.database import LedgerError, transaction
from outlast._ledger.history import History, Known
from outlast._pytest.ipc import messages as wire
from outlast._pytest.main.attempt import Attempt
from outlast._pytest.main.history.resume import Resumed, Resumer, owner_name
from outlast._scheduler.model import Outcome

_WRITE_EVERY = 0.7  # seconds
_WORTH_REMEMBERING = Known(seconds=0.01, peak=8 << 20, failed=False)


class Recorder:
    def __init__(
        self, folder: Callable[[], Path | None], resumer: Resumer, complain: Callable[[str], None]
    ) -> None:
        self.known: dict[str, Known] = {}
        self._resumer, self._complain = resumer, complain
        self._history: History | None = None
        self._run: int | None = None
        self._sequence = 0
        self._rows: list[tuple[object, ...]] = []
        self._saved: list[tuple[int, bytes]] = []
        self._stamps: list[tuple[str, str]] = []
        self._learned: dict[str, Known | None] = {}
        self._written = 0.0
        with self._advisory():
            if (found := folder()) is not None:
                found.mkdir(parents=True, exist_ok=True)
                self._history = History(found, write=True, patience=1)
                self.known = self._history.known()

    def resume(self) -> Resumed:
        with self._advisory():
            if self._history:
                resumed = self._resumer.find(self._history)
                if resumed.run is not None:
                    self._history.reopen_run(resumed.run, owner_name())
                    self._run, self._sequence = resumed.run, resumed.rows
                return resumed
        return Resumed("there is no ledger to resume from")

    def begin(self, jobs: int, tests: int, errors: Callable[[], int]) -> None:
        self._jobs, self._tests, self._errors, self._started = jobs, tests, errors, time.time()
        if self._history:
            self._stamps += self._resumer.first_stamps()
            # From now on, waiting for another run's lock would hold up the workers.
            self._history.connection.execute("PRAGMA busy_timeout = 50")

    def add(self, attempt: Attempt, final: bool) -> None:
        if not self._history:
            return
        test, notes, outcome, reason = attempt.test, attempt.notes, attempt.outcome.value, None
        seconds = attempt.seconds
        if notes or isinstance(attempt.reports, list):
            # The first test in a worker pays for wide fixtures, which says nothing of the test.
            seconds -= sum(spent for _, spent in notes.get("fixtures", ()))
            self._stamps += self._resumer.stamp_files(notes.get("files", ()))
            outcome = "skipped" if outcome == "passed" and attempt.skipped else outcome
            reason = attempt.reason and storable(attempt.reason)
            self._saved.append((self._sequence, wire.pack((attempt.reports, notes))))
        key = test.key if test.key.isascii() else storable(test.key)
        where = (test.serial, attempt.slot, attempt.worker, attempt.place)
        measured = (attempt.started, attempt.seconds, attempt.peak)
        self._rows.append((self._sequence, key, attempt.number, final, outcome, reason, *where, *measured))
        self._sequence += 1
        if attempt.outcome is not Outcome.CANCELLED:
            self._learn(key, seconds, attempt.peak, attempt.failed or attempt.number > 1)

    def _learn(self, key: str, seconds: float, peak: int | None, failed: bool) -> None:
        # Memory that an earlier test freed hides a test's need, so a need fades only slowly.
        if past := self.known.get(key):
            peak = past.peak if peak is None else max(peak, past.peak * 3 // 4)
        peak = peak or 0
        if failed or seconds >= _WORTH_REMEMBERING.seconds or peak >= _WORTH_REMEMBERING.peak:
            self._learned[key] = Known(seconds, peak, failed)
        elif past:
            self._learned[key] = None

    def write_if_due(self) -> None:
        if (self._rows or self._run is None) and time.monotonic() - self._written > _WRITE_EVERY:
            self.write()

    def close(self, whole: bool, causes: Iterable[tuple[str, str, str | None]]) -> None:
        if history := self._history:
            history.connection.execute("PRAGMA busy_timeout = 2000")
            self.write(
                (whole, [(storable(test), cause, who and storable(who)) for test, cause, who in causes])
            )
            history.connection.close()

    def write(self, end: tuple[bool, list[tuple[str, str, str | None]]] | None = None) -> None:
        self._written = time.monotonic()
        if not (history := self._history):
            return
        with self._advisory(may_try_again=not end):
            with transaction(history.connection):
                run = self._run or history.begin_run(
                    self._started, self._jobs, self._resumer.arguments, owner_name()
                )
                history.add(run, self._rows, self._saved, self._stamps)
                history.count(run, self._tests, self._errors())
                history.remember(self._learned, time.time())
                if end:
                    history.end_run(run, time.time(), *end)
            self._run, self._rows, self._saved, self._stamps, self._learned = run, [], [], [], {}

    @contextlib.contextmanager
    def _advisory(self, may_try_again: bool = False) -> Iterator[None]:
        try:
            yield
        except (LedgerError, OSError, sqlite3.Error, ValueError, TypeError) as error:
            if not (may_try_again and getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_BUSY):
                self._complain(f"history is not being kept: {error}")
                self._history = None


def storable(text: str) -> str:
    """SQLite refuses lone surrogates, which undecodable file names and tests' messages may hold."""
    return text.encode(errors="backslashreplace").decode()
