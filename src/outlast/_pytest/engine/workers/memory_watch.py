"""Sampling the memory of the workers' child processes, and noticing a test that has grown past its limit."""

import os
from collections.abc import Iterable, Iterator

from outlast._pytest.engine.workers.proxy import WorkerProxy
from outlast._pytest.ipc.scratch import CHILDREN, INDEX, MEMORY, PID
from outlast._system.process_table import ProcessTable, private_memory
from outlast._system.unpatched import real


class MemoryWatch:
    def __init__(self, has_limits: bool) -> None:
        self._table = ProcessTable()
        # In seconds. Without limits, a look that is slow on a crowded machine is made less often.
        self.look_every, self._longest_pause = (0.05, 0.0) if has_limits else (0.1, 0.3)
        self._next_look = real.monotonic() + (0 if has_limits else self.look_every)

    def look(self, workers: Iterable[WorkerProxy]) -> Iterator[tuple[WorkerProxy, int]]:
        """Yield each worker whose test is past its limit, with the bytes that the test has added."""
        if (began := real.monotonic()) < self._next_look:
            return
        self._table.refresh()
        # Under a wrapper with process ids of its own, a worker's id may be anybody's here.
        ours = set(self._table.below(os.getpid()))
        for worker in workers:
            row, test = worker.channel.row, worker.in_flight
            pid, index, at_start = int(row[PID]), row[INDEX], row[MEMORY]
            if not (pid in ours or pid == worker.pid) or worker.aborted or worker.exit:
                continue
            sizes = self._table.memory_below(pid)
            row[CHILDREN] = sum(sizes.values())
            own = private_memory(pid) - at_start if test and test.memory_limit else 0
            if (row[INDEX], row[MEMORY]) == (index, at_start):  # or else it has gone on meanwhile
                grown = own + worker.children.add_sample(int(index), sizes)
                if test and 0 < test.memory_limit < grown:
                    yield worker, int(grown)
        pause = min(50 * (real.monotonic() - began), self._longest_pause)
        self._next_look = began + max(0.9 * self.look_every, pause)
