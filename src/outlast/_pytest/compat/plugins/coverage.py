"""coverage.py, under pytest-cov or `coverage run`: workers save files that the main process adds up."""

import time
from typing import Any

import coverage
from coverage.exceptions import CoverageException

from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.ipc.messages import WorkerSpec
from outlast._pytest.ipc.scratch import Scratch


class Coverage(Adapter):
    name = "coverage"
    _lost = 0

    def applies(self) -> bool:
        self._measurement: Any = coverage.Coverage.current()
        return self._measurement is not None

    def data_for_spawned(self) -> Any:
        return None if self.config.pluginmanager.has_plugin("_cov") else self._measurement.config

    def receive_worker(self, scratch: Scratch, slot: int, data: Any) -> None:
        self._lost += data is None
        # The worker's file, and those of the children that its tests forked.
        for path in scratch.folder.glob(scratch.path(slot, "coverage.*").name):
            if not path.name.endswith("-journal"):
                theirs = coverage.CoverageData(str(path))
                try:
                    theirs.read()
                    self._measurement._data.update(theirs)
                except CoverageException:  # killed in the midst of a save
                    self._lost += data is not None
                theirs.erase()
        # The main process need never import what the tests measure.
        self._measurement._warn_unimported_source = False

    def finish(self, whole: bool) -> str | None:
        if not self._lost:
            return None
        return (
            f"coverage may lack the last lines run by {self._lost} worker{'s' * (self._lost > 1)} that died"
        )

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


ADAPTER = Coverage
