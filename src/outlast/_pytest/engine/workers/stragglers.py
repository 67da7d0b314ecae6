"""Telling when a rank waits in vain for one that has finished, in a test that has no timeout."""

import time
from collections.abc import Sequence

from outlast._pytest.engine.workers.deadlines import cpu_seconds
from outlast._pytest.engine.workers.proxy import WorkerProxy

LIMIT = 60.0  # seconds
_IDLE = 0.02  # of a core


class Stragglers:
    """A rank that uses the CPU is at work, and may take any time. Under MPI that says nothing, since a wait spins."""

    def __init__(self, waiting_spins: bool) -> None:
        self._waiting_spins = waiting_spins
        self._workers: Sequence[WorkerProxy] = []
        self._looked, self._waited, self._cpu_before = time.monotonic(), 0.0, 0.0

    def are_stuck(self, workers: Sequence[WorkerProxy]) -> bool:
        """Takes the ranks that are now behind the others, and is called every few moments."""
        before, self._looked = self._looked, time.monotonic()
        if workers != self._workers:
            self._workers, self._waited, self._cpu_before = workers, 0.0, 0.0
        self._waited += min(self._looked - before, 1)  # Ctrl-Z stops this clock
        if not workers or self._waited < LIMIT:
            return False
        # Reading it earlier would cost every test, so a rank that has worked at first gets a second period.
        cpu = sum(map(cpu_seconds, workers))
        is_idle = abs(cpu - self._cpu_before) < _IDLE * LIMIT
        self._waited, self._cpu_before = 0.0, cpu
        return is_idle or self._waiting_spins
