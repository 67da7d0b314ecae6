"""A worker's part in `--outlast-affected`: what each file's tests have used, and when to make way for another."""

import pytest

from outlast._pytest.inputs.observer import Observer
from outlast._pytest.ipc.messages import SHARE_FOR_FRESH_WORKERS, Observed, Stretch, Trace, WorkerSpec
from outlast._system.unpatched import real


class Stretches:
    """A test may lean on all that its process has done so far, so a file's tests get a worker of their own if the run
    can afford that.
    """

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._ended: list[Stretch] = []
        self._current: Stretch | None = None
        self._item: pytest.Item | None = None
        self._repeated = 0.0

    def begin(self, spec: WorkerSpec, start_seconds: float) -> None:
        # A fork has inherited its start, which the main process knows.
        self._start = self._observer.take() if spec.collects else Observed()
        self._observer.begin_tests()
        self._credit, self._start_seconds, self._born = spec.recycling.credit, start_seconds, real.monotonic()

    def begin_test(self, index: int, item: pytest.Item) -> None:
        if self._item and item.path != self._item.path:
            self.end_stretch()
        self._item = item
        self._current = self._current or Stretch()
        self._current.tests.append(index)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        self._observer.network.look_at_sockets()  # before fixtures close them

    def end_test(self) -> None:
        stretch = self._current or self._ended[-1]
        if peer := self._observer.take_connection():
            stretch.peers[stretch.tests[-1]] = peer

    def note_wide_fixture(self, seconds: float) -> None:
        """Count the set-up of a package's or the session's fixture, which a fresh worker would have to repeat."""
        self._repeated += seconds

    def note_wide_teardown(self) -> None:
        if self._current:
            self._current.serves_earlier_ones = True

    def is_for_a_fresh_worker(self, item: pytest.Item | None) -> bool:
        if self._credit is None or not (self._item and item) or item.path == self._item.path:
            return False
        return self._start_seconds + self._repeated <= self._credit + SHARE_FOR_FRESH_WORKERS * (
            real.monotonic() - self._born
        )

    def end_stretch(self) -> None:
        if self._current:
            self._current.observed = self._observer.take()
            self._ended.append(self._current)
            self._current = None

    def finish(self) -> Trace:
        self.end_stretch()
        return Trace(self._start, self._ended, self._observer.take(), self._repeated)
