"""The spare: a worker that starts and collects ahead of need, and then takes the place of the next one to go."""

import time

import psutil

from outlast._pytest.engine.workers.launcher import Launcher
from outlast._pytest.engine.workers.pool import WorkerPool
from outlast._pytest.engine.workers.proxy import WorkerProxy
from outlast._pytest.ipc.messages import Recycling, WorkerSpec
from outlast._system import machine

_LOOK_EVERY = 0.25  # seconds


class Room:
    """Whether this machine has a core and memory to spare."""

    def __init__(self) -> None:
        self._size = psutil.Process().memory_info().rss  # of a process that has collected the suite
        self._looked, self._idle = time.monotonic(), machine.idle_seconds()
        self._has_a_core = False

    def is_free(self) -> bool:
        if (elapsed := time.monotonic() - self._looked) >= _LOOK_EVERY:
            idle = machine.idle_seconds()
            busy = len(idle) - (sum(idle) - sum(self._idle)) / elapsed
            self._has_a_core = machine.usable_cpus() - busy >= 0.75
            self._looked, self._idle = self._looked + elapsed, idle
        if not self._has_a_core:
            return False
        total, available = machine.memory()
        return available - self._size > total // 4


class Spare:
    def __init__(self, pool: WorkerPool, launcher: Launcher, slot: int, jobs: int) -> None:
        """`slot` is one that no lease has."""
        self._pool, self._launcher, self._slot, self._jobs = pool, launcher, slot, jobs
        self._room = Room()
        self._is_due = False  # only after a replacement, so that a run without any pays nothing

    def tend(self, ordinary_leases: int) -> None:
        """Keep a spare while every slot has an ordinary lease. Otherwise the tests run out, or want the machine."""
        spare = self._pool.workers.get(self._slot)
        if ordinary_leases < self._jobs:
            if spare:
                spare.quit()
        elif self._is_due and not spare and self._room.is_free():
            self._is_due = False
            spec = self._launcher.spec(self._slot, Recycling("never"))
            self._pool.start(spec._replace(is_spare=True, is_replacement=True))

    def start(self, spec: WorkerSpec) -> WorkerProxy:
        """Make the spare this worker, or else start one."""
        self._is_due |= spec.is_replacement
        spare = self._pool.workers.get(self._slot)
        return self._pool.take_over(spare, spec) if spare and spare.usable else self._pool.start(spec)
