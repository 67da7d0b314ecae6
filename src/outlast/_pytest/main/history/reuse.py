"""`--outlast-affected` in the main process: its ledger, and what the user is told."""

import contextlib
import os
import sqlite3
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from outlast._ledger import history
from outlast._ledger.database import LedgerError
from outlast._ledger.results import NOTHING, Learned, Offer, Results
from outlast._pytest.compat import internals
from outlast._pytest.engine import events as ev
from outlast._pytest.engine.affected.affected import Affected
from outlast._pytest.engine.model import Attempt, Test
from outlast._pytest.engine.suite import CollectedSuite
from outlast._pytest.inputs.digests import Digests
from outlast._pytest.main.history.recorder import ledger_folder
from outlast._system.quantities import counted


class Reuse:
    def __init__(self, suite: CollectedSuite, tests: Sequence[Test], events: ev.Events) -> None:
        assert suite.collection.witness is not None
        self._config, self._settings = suite.session.config, suite.settings
        self._witness = suite.collection.witness
        self._tests, self._events = tests, events
        self._obstacle = next(filter(None, (adapter.needs_every_test() for adapter in suite.adapters)), None)
        if self._settings.stress:
            self._obstacle = "they are being stressed"
        self._ledger: Results | None = None
        self._stored = NOTHING
        self._must_run = dict.fromkeys(internals.last_failures(self._config), "it failed last time")
        self._here: Affected | None = None
        self._from_machines: list[Learned] = []
        self._has_errors = False
        with self._advisory():
            if folder := ledger_folder(self._config, self._settings.state):
                self._must_run = _failures_on_record(folder) | self._must_run
                self._ledger = Results(folder)
                self._stored = self._ledger.load()
        if self._ledger is None:
            self._obstacle = self._obstacle or "there is no ledger"
        events.on(Learned, self._from_machines.append)
        events.on(ev.ErrorOutsideTests, self._note_error)

    def _note_error(self, _: ev.ErrorOutsideTests) -> None:
        self._has_errors = True

    def select(self) -> dict[Test, Attempt]:
        """Choose for this machine, and say what is to run. Returns the results that still hold."""
        affected = self._here = Affected(self._witness, self._tests, self._stored, self._text, self._events)
        affected.select(self._must_run, self._obstacle)
        reasons = affected.reasons
        if self._settings.why:
            for test in filter(reasons.__contains__, self._tests):
                self._events.emit(ev.Notice(f"{test.item.nodeid} - {reasons[test]}"))
        elif reasons and not self._obstacle:
            reason, count = Counter(reasons.values()).most_common(1)[0]
            share = "" if count == len(reasons) else f" for {count:,} of them,"
            words = f"{len(reasons):,} of {counted(len(self._tests), 'test')} to run:{share} {reason}"
            self._events.emit(ev.Notice(words, routine=True))
        return affected.reused

    def offer(self) -> Offer:
        """What other machines need to choose for themselves. Texts that have not changed are on their disks."""
        texts, digests = {}, Digests(self._stored.digests)
        with self._advisory():
            for digest, name in self._ledger.names_of_texts().items() if self._ledger else ():
                if digests.now(self._witness.project.path(name)) != digest and (text := self._text(digest)):
                    texts[digest] = text
        return Offer(self._stored, texts, self._must_run, self._obstacle, os.environ.get("PYTHONHASHSEED"))

    def _text(self, digest: str) -> bytes | None:
        with self._advisory():
            return self._ledger.text(digest) if self._ledger else None
        return None

    def record(self) -> None:
        if self._here:
            self._here.record()

    def save(self) -> None:
        """Keep what has been learned, once the workers have gone."""
        learned: Sequence[Learned | None] = []
        if self._here:
            learned = [self._here.learned(self._files_to_come())]
        elif not self._has_errors:
            learned = self._from_machines
        now = time.time()
        with self._advisory():
            for each in learned:
                if each and self._ledger:
                    self._ledger.add(each, now)
        self.close()

    def _files_to_come(self) -> list[str]:
        """The name of the JUnit file, which pytest writes only after this."""
        if report := getattr(self._config.option, "xmlpath", None):
            return [self._witness.project.name(str(self._config.invocation_params.dir / report))]
        return []

    def close(self) -> None:
        if self._ledger:
            self._ledger.connection.close()
            self._ledger = None

    @contextlib.contextmanager
    def _advisory(self) -> Iterator[None]:
        try:
            yield
        except (LedgerError, OSError, sqlite3.Error, ValueError) as error:
            self._events.emit(ev.Notice(f"results are not being kept: {error}"))
            self.close()


def _failures_on_record(folder: Path) -> dict[str, str]:
    if not (folder / history.FILE_NAME).exists():
        return {}
    ledger = history.History(folder, write=False, patience=5)
    with contextlib.closing(ledger.connection):
        failed = (test for test, known in ledger.known().items() if known.failed)
        return dict.fromkeys(failed, "it failed or was flaky last time")
