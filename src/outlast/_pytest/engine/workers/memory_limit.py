"""Noticing a test that has grown past --outlast-memory-limit, with its child processes."""

from collections.abc import Iterable, Iterator, Mapping

from outlast._pytest.engine.model import Test
from outlast._pytest.engine.workers.proxy import WorkerProxy
from outlast._pytest.ipc.scratch import MEMORY, PID
from outlast._system.process_table import ProcessTable, private_memory

LOOK_EVERY = 0.05  # seconds


class MemoryLimit:
    def __init__(self) -> None:
        self._table = ProcessTable()
        self._next_look = 0.0
        # By worker: its test, and the sizes of its children before that began and at the last look.
        self._children: dict[WorkerProxy, tuple[Test | None, Mapping[int, int], Mapping[int, int]]] = {}

    def exceeded(self, workers: Iterable[WorkerProxy], now: float) -> Iterator[tuple[WorkerProxy, int]]:
        """Yield each worker whose test is past its limit, with the bytes that the test has added."""
        if now < self._next_look:
            return
        self._next_look = now + 0.9 * LOOK_EVERY
        self._table.refresh()
        earlier, self._children = self._children, {}
        for worker in workers:
            row, test = worker.channel.row, worker.in_flight
            pid, at_start = int(row[PID]), row[MEMORY]
            if not pid or worker.aborted or worker.exit:
                continue
            last_test, before, latest = earlier.get(worker, (None, {}, {}))
            sizes = self._table.memory_below(pid)
            before = before if test is last_test else latest
            self._children[worker] = test, before, sizes
            grown = private_memory(pid) - at_start
            grown += sum(max(size - before.get(child, 0), 0) for child, size in sizes.items())
            # Asked again: it may have gone on meanwhile.
            if (
                test
                and 0 < test.memory_limit < grown
                and worker.in_flight is test
                and row[MEMORY] == at_start
            ):
                yield worker, int(grown)
