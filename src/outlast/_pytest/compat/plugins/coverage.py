"""coverage.py, under pytest-cov or `coverage run`: workers save files that the main process adds up."""

import contextlib
import sqlite3
import time
from collections.abc import Callable, Iterator
from typing import Any

import coverage
from coverage.exceptions import CoverageException
from coverage.numbits import numbits_to_nums

from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.ipc.messages import WorkerSpec
from outlast._pytest.ipc.scratch import Scratch
from outlast._system.quantities import counted


class Coverage(Adapter):
    name = "coverage"
    _lost = 0

    def applies(self) -> bool:
        self._measurement: Any = coverage.Coverage.current()
        return self._measurement is not None

    def needs_every_test(self) -> str:
        return "coverage is being measured"

    def data_for_spawned(self) -> Any:
        return None if self.config.pluginmanager.has_plugin("_cov") else self._measurement.config

    def receive_worker(self, scratch: Scratch | None, slot: int, data: Any) -> None:
        self._lost += data is None
        saved = _saved(scratch, slot) if scratch else ()
        for theirs in saved:
            try:
                theirs.read()
                self._measurement._data.update(theirs)
            except CoverageException:  # killed in the midst of a save
                self._lost += data is not None
        # The main process need never import what the tests measure.
        self._measurement._warn_unimported_source = False

    def for_main_machine(self, scratch: Scratch, slot: int, as_in_main: Callable[[str], str]) -> Any:
        """Return the data as rows. coverage's own form for sending it is SQL, which the receiver would have to run."""
        found: dict[str, Any] = {"lines": {}, "arcs": {}, "tracers": {}}

        def of(kind: str, context: str, path: str) -> Any:
            return found[kind].setdefault(context, {}).setdefault(as_in_main(path), [])

        named = "JOIN file ON file.id = file_id JOIN context ON context.id = context_id"
        for theirs in _saved(scratch, slot):
            with (
                contextlib.suppress(sqlite3.Error),
                contextlib.closing(sqlite3.connect(theirs.data_filename())) as db,
            ):
                for *key, bits in db.execute(f"SELECT context, path, numbits FROM line_bits {named}"):
                    of("lines", *key).extend(numbits_to_nums(bits))
                for context, path, *arc in db.execute(f"SELECT context, path, fromno, tono FROM arc {named}"):
                    of("arcs", context, path).append(arc)
                for path, name in db.execute(
                    "SELECT path, tracer FROM tracer JOIN file ON file.id = file_id"
                ):
                    found["tracers"][as_in_main(path)] = name
        return found

    def receive_from_machine(self, data: Any) -> None:
        theirs = coverage.CoverageData(no_disk=True)
        for context, lines in data["lines"].items():
            theirs.set_context(context)
            theirs.add_lines(lines)
        for context, arcs in data["arcs"].items():
            theirs.set_context(context)
            theirs.add_arcs({path: list(map(tuple, pairs)) for path, pairs in arcs.items()})
        theirs.add_file_tracers(data["tracers"])
        if data["lines"] or data["arcs"]:
            self._measurement._data.update(theirs)

    def finish(self, whole: bool) -> str | None:
        if not self._lost:
            return None
        return f"coverage may lack the last lines run by {counted(self._lost, 'worker')} that died"

    def spawned(self, data: Any) -> None:
        # Without this, pytest-cov would erase what the other processes have saved.
        self.config.known_args_namespace.cov_append = True
        if data is not None:
            measurement = coverage.Coverage(config_file=False)
            measurement.config = data
            measurement.start()

    def worker_started(self, scratch: Scratch, spec: WorkerSpec) -> None:
        measurement: Any = coverage.Coverage.current()
        measurement._data = coverage.CoverageData(str(scratch.path(spec.slot, "coverage")), suffix=True)
        measurement._auto_save = False
        self._collector = measurement._collector
        self._collector.use_data(measurement._data, measurement.config.context)
        self._clock = time.monotonic
        self._started, self._spent = self._clock(), 0.0

    def test_finished(self) -> None:
        # After every test, so that a crash loses nothing earlier, for as long as that is cheap.
        now = self._clock()
        if self._spent < 0.5 + 0.05 * (now - self._started):
            self._collector.flush_data()
            self._spent += self._clock() - now

    def worker_finishing(self) -> bool:
        self._collector.flush_data()
        return True


def _saved(scratch: Scratch, slot: int) -> Iterator[coverage.CoverageData]:
    """The worker's file, and those of the children that its tests forked. Each is removed after its turn."""
    for path in scratch.folder.glob(scratch.path(slot, "coverage.*").name):
        if not path.name.endswith("-journal"):
            yield (theirs := coverage.CoverageData(str(path)))
            theirs.erase()
