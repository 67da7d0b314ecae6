"""Choosing the tests that have to run on this machine, and handing over what the run has learned."""

import contextlib
import functools
import pickle
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from outlast._ledger.results import Learned, Stored, StoredRecord
from outlast._pytest.engine.affected import results
from outlast._pytest.engine.affected.changes import Changes, Since
from outlast._pytest.engine.affected.recording import Recording, file_of
from outlast._pytest.engine.affected.records import Inputs, Record, StartUp
from outlast._pytest.engine.affected.witness import CannotTell, Witness
from outlast._pytest.engine.events import Events, Notice
from outlast._pytest.engine.model import Attempt, Test
from outlast._pytest.inputs.digests import Digests, of_contents
from outlast._pytest.inputs.file_uses import logs
from outlast._system.grouping import grouped_by

_DAMAGE = (pickle.PickleError, zlib.error, EOFError, TypeError, ValueError)


class Affected:
    def __init__(
        self,
        witness: Witness,
        tests: Sequence[Test],
        stored: Stored,
        old_text: Callable[[str], bytes | None],
        events: Events,
    ) -> None:
        """`old_text` gives the compressed text of a Python file by its digest."""
        self._witness, self._project, self._tests = witness, witness.project, tests
        self._stored, self._old_text, self._events = stored, old_text, events
        self._digests = Digests(stored.digests)
        self.reused: dict[Test, Attempt] = {}
        self.reasons: dict[Test, str] = {}  # for each of the others, why it runs
        self._kept: dict[int, Inputs] = {}  # of the records that still hold, by their ids
        self._texts: dict[str, tuple[str, bytes]] = {}  # that the ledger lacks
        self._start_up: StartUp | None = None
        self._recording: Recording | None = None

    def select(self, must_run: Mapping[str, str], obstacle: str | None) -> None:
        """`must_run` has the reasons of some tests, and `obstacle` is one for which all run and none is recorded."""
        try:
            if obstacle := obstacle or self._witness.obstacle:
                raise CannotTell(obstacle)
            self._start_up = self._witness.start_up(self._digests)
        except CannotTell as why:
            self._events.emit(Notice(f"every test runs, since {why}"))
            self._witness.give_up()
            self.reasons = dict.fromkeys(self._tests, str(why))
            return
        self._keep_texts([self._start_up.inputs])  # now, before anybody saves a file
        self._changes = Changes(
            self._project,
            self._digests,
            self._start_up,
            fact=functools.cache(self._witness.fact),
            text_of=self._text_of,
            outputs=frozenset([*self._stored.outputs, *map(self._project.name, logs())]),
        )
        self._since = functools.cache(self._compare_start_up)
        records_by_file = grouped_by(self._stored.records, lambda record: record.file)
        saved: dict[Test, results.Saved] = {}
        for file, tests in grouped_by(self._tests, file_of).items():
            saved |= self._select_in_file(tests, records_by_file[file], must_run)
        groups = {test.group: test for test in self._tests if test not in saved and test.group is not None}
        for test in self._tests:
            if test in saved and test.group in groups:
                self.reasons[test] = f"it is in a group with {groups[test.group].item.nodeid}"
            elif test in saved:
                self.reused[test] = results.reuse(test, saved[test], self._project.root)

    def _select_in_file(
        self, tests: Sequence[Test], records: Sequence[StoredRecord], must_run: Mapping[str, str]
    ) -> dict[Test, results.Saved]:
        """The results that still hold. The newest record of each other test gives its reason."""
        reasons = {test.key: why for test in tests if (why := _own_reason(test) or must_run.get(test.key))}
        pending = {test.key: test for test in tests if test.key not in reasons}
        saved: dict[Test, results.Saved] = {}
        for stored in records:
            if not pending:
                break
            with contextlib.suppress(*_DAMAGE):
                record = Record.unpack(stored.data)
                reasons = record.obstacles | reasons
                if not (keys := record.results.keys() & pending.keys()):
                    continue
                failed = min(record.results.keys() & must_run.keys(), default=None)
                if change := (failed and f"it ran together with {failed}") or self._change(stored, record):
                    reasons = dict.fromkeys(keys, change) | reasons
                else:
                    self._kept[stored.id] = record.inputs
                    saved |= {pending.pop(key): record.results[key] for key in keys}
        for test in tests:
            if test not in saved:
                self.reasons[test] = reasons.get(test.key, "it has no recorded result")
        return saved

    def _change(self, stored: StoredRecord, record: Record) -> str | None:
        return self._changes.of(record.inputs) or self._since(stored.start_up).of(record.inputs)

    def _compare_start_up(self, identity: str) -> Since:
        return self._changes.since(StartUp.unpack(self._stored.start_ups.get(identity, b"")))

    # The texts of Python files

    def _text_of(self, name: str, digest: str) -> bytes | None:
        if (text := self._present_text(name, digest)) is not None:
            return text
        packed = self._texts[digest][1] if digest in self._texts else self._old_text(digest)
        return packed and zlib.decompress(packed)

    def _present_text(self, name: str, digest: str) -> bytes | None:
        with contextlib.suppress(OSError):
            if of_contents(text := Path(self._project.path(name)).read_bytes()) == digest:
                return text
        return None

    def _keep_texts(self, all_inputs: Iterable[Inputs]) -> set[str]:
        """Returns the digests of the Python files among these inputs."""
        names = {digest: name for inputs in all_inputs for name, (digest, _) in inputs.code.items()}
        for digest in names.keys() - self._texts.keys() - self._stored.texts:
            if (text := self._present_text(names[digest], digest)) is not None:
                self._texts[digest] = names[digest], zlib.compress(text, 1)
        return set(names)

    # Recording

    def record(self) -> None:
        """Start recording. Call it before any shared fixture is set up."""
        if self._start_up:
            self._recording = Recording(
                self._witness, self._start_up, self._digests, self._tests, self._events
            )

    def learned(self, outputs: Iterable[str] = ()) -> Learned | None:
        """What is to be kept, once the workers have gone. `outputs` are files that are yet to be written."""
        if not (self._recording and self._start_up):
            return None
        written = self._recording.outputs() | set(outputs)
        records = list(self._recording.records())
        if self._recording.obstacle:
            self._events.emit(Notice(f"no result is recorded, since {self._recording.obstacle}"))
        in_use = self._keep_texts(
            [self._start_up.inputs, *self._kept.values(), *(each.inputs for _, each in records)]
        )
        return Learned(
            *self._start_up.pack(),
            kept=list(self._kept),
            records=[(file, record.pack()) for file, record in records],
            texts=self._texts,
            texts_in_use=list(in_use),
            digests=self._digests.remembered,
            outputs=sorted(written),
        )


def _own_reason(test: Test) -> str | None:
    if test.quarantined:
        return "it is quarantined"
    return "it is marked to run always" if test.always else None
