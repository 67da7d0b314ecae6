"""The memory that a worker cannot afford to read for itself: that of its child processes, and its device's."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from outlast._pytest.engine.model import Attempt, Test
from outlast._pytest.engine.workers.devices import LocalDevices
from outlast._pytest.engine.workers.proxy import WorkerProxy
from outlast._pytest.ipc.scratch import CHILDREN, INDEX, PID, VRAM_LIMIT
from outlast._scheduler.model import Lease
from outlast._system.process_table import ProcessTable
from outlast._system.unpatched import real

_LOOK_EVERY = 0.09  # seconds; just under a round of the worker pool


@dataclass
class _Children:
    """What is known of one worker's child processes. Sizes are by process id."""

    test: int = -1
    before: Mapping[int, int] = field(default_factory=dict)  # that test began
    latest: Mapping[int, int] = field(default_factory=dict)
    peaks: dict[int, tuple[int, int]] = field(default_factory=dict)  # by test: the most added, and in all


class MemoryWatch:
    def __init__(self, devices: LocalDevices, vram_limit: Callable[[Lease[Test]], float]) -> None:
        self._devices, self._vram_limit = devices, vram_limit
        self._table = ProcessTable()
        self._children: dict[int, _Children] = {}  # by worker, for those that have had any
        self._next_look = real.monotonic() + _LOOK_EVERY

    def limit(self, worker: WorkerProxy, lease: Lease[Test]) -> None:
        worker.channel.row[VRAM_LIMIT] = self._vram_limit(lease)

    def look(self, workers: Mapping[int, WorkerProxy]) -> None:
        if (began := real.monotonic()) < self._next_look:
            return
        self._devices.pass_on_notices()
        self._table.refresh()
        # Under a wrapper with process ids of its own, a worker's id may be anybody's here.
        ours = set(self._table.below(os.getpid()))
        for worker in workers.values():
            if (pid := int(worker.channel.row[PID])) in ours:
                self._look_below(worker, pid)
        self._next_look = began + max(_LOOK_EVERY, min(50 * (real.monotonic() - began), 0.3))

    def _look_below(self, worker: WorkerProxy, pid: int) -> None:
        row, number = worker.channel.row, worker.spec.number
        test, sizes = int(row[INDEX]), self._table.memory_below(pid)
        total = row[CHILDREN] = sum(sizes.values())
        if row[INDEX] != test or not (sizes or number in self._children):
            return
        children = self._children.setdefault(number, _Children())
        if children.test != test:
            children.test, children.before = test, children.latest
        children.latest = sizes
        added = sum(max(size - children.before.get(child, 0), 0) for child, size in sizes.items())
        most_added, most = children.peaks.get(test, (0, 0))
        children.peaks[test] = max(added, most_added), max(total, most)

    def add_children(self, attempt: Attempt) -> None:
        if children := self._children.get(attempt.worker):
            added, total = children.peaks.pop(attempt.test.index, (0, 0))
            attempt.grown += total
            if attempt.peak is not None:
                attempt.peak += added

    def forget(self, worker: WorkerProxy) -> None:
        self._children.pop(worker.spec.number, None)
