"""Keeping the ledger of a run. It is advisory: no trouble with it changes a result."""

import contextlib
import shlex
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import pytest

from outlast._ledger.database import LedgerError, transaction
from outlast._ledger.history import AttemptRow, Cause, Checkout, History, Known
from outlast._pytest.compat import internals
from outlast._pytest.compat.early_settings import early_path
from outlast._pytest.engine.events import AttemptEnded, Diagnosed, ErrorOutsideTests, Events, Notice, Tick
from outlast._pytest.engine.model import Attempt
from outlast._pytest.ipc import pickling
from outlast._pytest.ipc.messages import DevicePeak
from outlast._pytest.main.history.checkout import read_checkout
from outlast._pytest.main.history.resume import Resumed, Resumer, owner_name
from outlast._pytest.main.history.texts import Texts, storable
from outlast._scheduler.model import Outcome

_WRITE_EVERY = 0.7  # seconds
_WORTH_REMEMBERING = Known(seconds=0.01, peak=8 << 20, failed=False)


def ledger_folder(config: pytest.Config, state: Path | None) -> Path | None:
    """The folder of the ledgers, which is made if need be. `state` is the setting."""
    if state:
        state.mkdir(parents=True, exist_ok=True)
        return state
    cache = internals.cache(config)
    return cache.mkdir("outlast") if cache else None


def record_failed_start(config: pytest.Config, subject: str, text: str, status: int | None) -> None:
    """Record a run that has ended before it had its tests, or else a report would show the one before as the latest.

    It may have ended in a conftest file, so only the first reading of the command line is used.
    """
    options = vars(config.known_args_namespace)
    if options.get("collectonly") or options.get("help"):
        return
    # With the same arguments, it would take the place of a run that can still be resumed.
    arguments = storable(f"{shlex.join(config.invocation_params.args)}  # ended at import")
    texts, now = Texts(config.rootpath), time.time()
    texts.add_error(subject, text)
    with contextlib.suppress(LedgerError, OSError, sqlite3.Error, pytest.UsageError):
        if (folder := ledger_folder(config, early_path(config, "state"))) is None:
            return
        history = History(folder, write=True, patience=2)
        with contextlib.closing(history.connection):
            with transaction(history.connection):
                run = history.begin_run(now, 0, arguments, owner_name())
                history.add_texts(run, {}, texts.errors)
                history.count(run, tests=0, errors=1)
                history.end_run(run, now, whole=True, causes={})
                history.set_exit_status(run, status)
            # Afterwards, since git may be slow and the report may be CI's next step.
            history.describe_run(run, read_checkout(config.rootpath), picked=False)


class Recorder:
    def __init__(
        self,
        folder: Callable[[], Path | None],
        resumer: Resumer,
        events: Events,
        rerun: str,
        reports_of: Callable[[Attempt], list[pytest.TestReport]],
        picked: bool,
    ) -> None:
        """`picked` says that the tests were chosen one by one, as when a failure is run again."""
        self._picked, self._checkout = picked, Checkout()
        self.streaks: dict[str, int] = {}  # of the quarantined tests that have run
        self._rerun, self._reports_of, self._texts = storable(rerun), reports_of, Texts(resumer.root)
        self._earlier_streaks: dict[str, int] | None = None
        self.known: dict[str, Known] = {}
        self._resumer, self._events = resumer, events
        self._history: History | None = None
        self._run: int | None = None
        self._sequence = 0
        self._rows: list[AttemptRow] = []
        self._saved: list[tuple[int, bytes]] = []
        self._stamps: list[tuple[str, str]] = []
        self._learned: dict[str, Known | None] = {}
        self._causes: dict[str, Cause] = {}
        self._written = 0.0
        with self._advisory():
            if (found := folder()) is not None:
                self._history = History(found, write=True, patience=1)
                self._folder, self.known = found, self._history.known()
                resumer.stamps.name_journal(found, resumer.arguments)
                self._checkout = read_checkout(resumer.root)

    def resume(self) -> Resumed:
        with self._advisory():
            if self._history:
                resumed = self._resumer.find(self._history)
                if resumed.run is not None:
                    self._history.reopen_run(resumed.run, owner_name())
                    self._run, self._sequence = resumed.run, resumed.rows
                return resumed
        return Resumed("there is no ledger to resume from")

    def begin(self, jobs: int, tests: int, errors: int, uncollected: Mapping[str, str]) -> None:
        """Starts recording. `errors` counts those of collection, and `uncollected` has their texts by file."""
        for file, text in uncollected.items():
            self._texts.add_error(f"collecting {file}", text)
        self._jobs, self._tests, self._errors, self._started = jobs, tests, errors, time.time()
        if self._history:
            with self._advisory():
                self._resumer.stamps.begin_journal(is_resumed=self._run is not None)
        if self._history:
            if self._run is None:
                self._stamps += self._resumer.stamps.first()
            # From now on, waiting for another run's lock would hold up the workers.
            self._history.connection.execute("PRAGMA busy_timeout = 50")
            self._events.on(AttemptEnded, self._add)
            self._events.on(ErrorOutsideTests, self._add_error)
            self._events.on(Diagnosed, self._add_cause)
            self._events.on(Tick, self._write_if_due)

    def _add_error(self, error: ErrorOutsideTests) -> None:
        self._texts.add_error(*error)
        self._errors += 1
        self.write()

    def _add_cause(self, event: Diagnosed) -> None:
        culprit = event.culprit and storable(event.culprit)
        self._causes[storable(event.test.key)] = Cause(event.cause, culprit, storable(event.command))

    def _add(self, event: AttemptEnded) -> None:
        if not self._history:
            return
        attempt, final = event
        test, details, outcome, reason = attempt.test, attempt.details, attempt.outcome.value, None
        seconds = attempt.seconds
        if details:
            # The first test in a worker pays for wide fixtures, which says nothing of the test.
            seconds -= sum(spent for _, spent in details.fixtures)
            self._stamps += self._resumer.stamps.of_files(details.files)
        if details or isinstance(attempt.reports, list):
            outcome = "skipped" if outcome == "passed" and attempt.skipped else outcome
            reason = attempt.skip_reason if outcome == "skipped" else attempt.reason
            reason = reason and storable(reason)
            self._saved.append((self._sequence, pickling.pack((attempt.reports, details))))
        key = test.key if test.key.isascii() else storable(test.key)
        self._rows.append(
            AttemptRow(
                sequence=self._sequence,
                test=key,
                number=attempt.number,
                final=final,
                outcome=outcome,
                reason=reason,
                serial=test.serial,
                slot=attempt.slot,
                worker=attempt.worker,
                place=attempt.place,
                started=attempt.started,
                seconds=attempt.seconds,
                peak=attempt.peak,
                vram=attempt.vram[0] if attempt.vram else None,
                machine=attempt.machine,
                streak=self._streak(key, outcome, attempt.number) if test.quarantined else None,
                result=attempt.result,
                reused=attempt.reused,
                ranks=test.ranks,
            )
        )
        if attempt.failed and not self._texts.full:
            self._texts.add_failure(self._sequence, self._reports_of(attempt))
        self._sequence += 1
        if attempt.outcome is not Outcome.CANCELLED and not attempt.reused:
            self._learn(key, seconds, attempt)

    def _streak(self, key: str, outcome: str, number: int) -> int:
        if self._earlier_streaks is None:
            self._earlier_streaks = {}
            with contextlib.suppress(sqlite3.Error):  # counting starts again
                self._earlier_streaks = self._history.streaks() if self._history else {}
        kept = number == 1 and outcome in ("passed", "skipped", "cancelled")
        self.streaks[key] = self._earlier_streaks.get(key, 0) + (outcome == "passed") if kept else 0
        return self.streaks[key]

    def _learn(self, key: str, seconds: float, attempt: Attempt) -> None:
        peak, vram, failed = attempt.peak, attempt.vram, attempt.failed or attempt.number > 1
        # Memory that an earlier test freed hides a test's need, so a need fades only slowly.
        if past := self.known.get(key):
            peak = past.peak if peak is None else max(peak, past.peak * 3 // 4)
        peak = peak or 0
        if past and past.vram is not None:
            vram = merge_vram((past.vram, past.vram_exact), vram, failed)
        if (
            failed
            or seconds >= _WORTH_REMEMBERING.seconds
            or peak >= _WORTH_REMEMBERING.peak
            or (vram and vram[0])
        ):
            self._learned[key] = Known(seconds, peak, failed, *vram or ())
        elif past:
            self._learned[key] = None

    def _write_if_due(self, _: Tick) -> None:
        if (self._rows or self._run is None) and time.monotonic() - self._written > _WRITE_EVERY:
            self.write()

    def close(self, whole: bool) -> None:
        if history := self._history:
            history.connection.execute("PRAGMA busy_timeout = 2000")
            self.write(whole)
            history.connection.close()
            self._history = None
            if whole:
                with self._advisory():
                    self._resumer.stamps.drop_journal()

    def record_exit(self, status: int) -> None:
        """Completes the record once pytest has ended. Without this, reports take the run for a killed one."""
        if self._run is not None:
            with contextlib.suppress(LedgerError, OSError, sqlite3.Error):  # nobody is left to tell
                history = History(self._folder, write=True, patience=2)
                with contextlib.closing(history.connection):
                    history.set_exit_status(self._run, status)

    def write(self, whole: bool | None = None) -> None:
        """Writes what has gathered since the last time. Giving `whole` also ends the run."""
        self._written = time.monotonic()
        if not (history := self._history):
            return
        with self._advisory(may_try_again=whole is None):
            with transaction(history.connection):
                run = self._run or history.begin_run(
                    self._started, self._jobs, self._resumer.arguments, owner_name(), self._rerun
                )
                if self._run is None:
                    history.describe_run(run, self._checkout, self._picked)
                history.add(run, self._rows, self._saved, self._stamps)
                history.add_texts(run, self._texts.failures, self._texts.errors)
                history.count(run, self._tests, self._errors)
                history.remember(self._learned, time.time())
                if whole is not None:
                    history.end_run(run, time.time(), whole, self._causes)
            self._run, self._rows, self._saved, self._stamps, self._learned = run, [], [], [], {}
            self._texts.clear()

    @contextlib.contextmanager
    def _advisory(self, may_try_again: bool = False) -> Iterator[None]:
        try:
            yield
        except (LedgerError, OSError, sqlite3.Error, ValueError, TypeError) as error:
            if not (may_try_again and getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_BUSY):
                self._events.emit(Notice(f"history is not being kept: {error}"))
                self._history = None


def merge_vram(past: DevicePeak, new: DevicePeak | None, failed: bool) -> DevicePeak:
    """The device memory to expect of a test, from what was known and what this attempt took."""
    if new is None:
        return past
    if failed:  # perhaps for want of memory, before it reached its peak
        return max(past, new)
    (known, was_exact), (size, exact) = past, new
    # A short peak may fall between two samples, so a need that was once seen fades only slowly.
    return max(size if exact else min(size, known), known * 3 // 4 if was_exact else 0), exact or was_exact
