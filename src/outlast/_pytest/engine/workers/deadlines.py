"""When a worker has taken too long: over a test, between tests, or over its start or its exit."""

import contextlib
import time
from collections.abc import Sequence

import psutil

from outlast._pytest.engine.model import Test
from outlast._pytest.engine.settings import Settings
from outlast._pytest.engine.workers.proxy import State, WorkerProxy
from outlast._pytest.ipc.scratch import CALL_SINCE, DEBUGGED, FIRST_USER, PHASE, PID, SINCE, Phase
from outlast._system import processes
from outlast._system.clock import Laps

_LEAST_TIME_BETWEEN_TESTS = 30.0
_MOST_IDLE = 10.0  # seconds, in a worker that may hang a good test
_IN_A_TEST = (Phase.SETUP, Phase.CALL, Phase.TEARDOWN, Phase.OTHERS_SETUP, Phase.OTHERS_TEARDOWN)
STRAGGLERS_LIMIT = 60.0  # seconds
_IDLE = 0.02  # of a core


class Deadlines:
    def __init__(self, settings: Settings, tests: Sequence[Test]) -> None:
        self._settings = settings
        self._cpu_times: dict[int, tuple[float, float]] = {}  # by worker: when it was read, and the seconds
        # By index, how long each test allows for the set-up of its fixtures. 0 is for ever.
        self._for_fixtures = {test.index: 0 if test.func_only else test.timeout for test in tests}
        self._longest = max((test.timeout for test in tests), default=0)
        self.first_start = time.time() - psutil.Process().create_time()
        # Far more than this process took, and valgrind slows Python down fifty times.
        self._to_collect = self.first_start * (500 if settings.runner_prefix else 10)

    @property
    def to_start(self) -> float:
        return _LEAST_TIME_BETWEEN_TESTS + self._to_collect

    def exceeded(self, worker: WorkerProxy, now: float) -> float:
        """The limit that the worker has run over, in seconds, or 0."""
        row, test = worker.channel.row, worker.in_flight
        phase = row[PHASE]
        if test and phase in _IN_A_TEST:
            limit = self._of_test(worker, test, phase)
            # A failure may have left a lock held, and a fork lacks threads. The test then runs again in a new worker.
            may_hang = (
                worker.has_gone_on_after_a_failure and test.group is None
            ) or worker.spec.forks_for_each_test
            if may_hang and self._is_idle(worker, now):
                limit = _MOST_IDLE
            since = row[CALL_SINCE if test.func_only and phase == Phase.CALL else SINCE]
            # Asked again: it may have gone on meanwhile.
            is_over = 0 < limit < now - since and worker.in_flight is test and row[PHASE] == phase
            return limit if is_over and not is_being_debugged(int(row[PID]), row, now) else 0
        # Plain pytest would wait for ever for a thread that never ends. A wrapper's own checks have no limit.
        exiting = phase == Phase.EXITING and not (worker.exiting and self._settings.runner_prefix)
        # A rank starts for its one test, and may hang in MPI_Init.
        timeout = worker.queue[0].timeout if worker.spec.rank and worker.queue else self._settings.timeout
        if worker.state is State.WAITING or not (timeout or exiting):
            return 0
        limit = max(timeout, _LEAST_TIME_BETWEEN_TESTS)
        if worker.collecting:
            limit += self._to_collect
        return limit if now - max(row[SINCE], worker.last_heard) > limit else 0

    def _is_idle(self, worker: WorkerProxy, now: float) -> bool:
        """Whether the worker and all below it have used hardly any CPU time of late."""
        looked, used = self._cpu_times.get(worker.spec.number, (0.0, -1.0))
        if now - max(looked, worker.since) < _MOST_IDLE:
            return False
        total = cpu_seconds(worker)
        self._cpu_times[worker.spec.number] = now, total
        return looked > worker.since and 0 <= total - used < 0.01 * _MOST_IDLE

    def _of_test(self, worker: WorkerProxy, test: Test, phase: float) -> float:
        limit = 0.0 if test.func_only and phase != Phase.CALL else test.timeout
        if limit and phase == Phase.OTHERS_SETUP:
            theirs = self._for_fixtures.get(int(worker.channel.row[FIRST_USER]), self._longest)
            limit = theirs and max(limit, theirs)
        return limit


class Stragglers:
    """Tells when a rank waits in vain for one that has finished, in a test that has no timeout.

    A rank that uses the CPU is at work, and may take any time. Under MPI that says nothing, since a wait spins.
    """

    def __init__(self, waiting_spins: bool) -> None:
        self._waiting_spins = waiting_spins
        self._workers: Sequence[WorkerProxy] = []
        self._laps, self._waited, self._cpu_before = Laps(), 0.0, 0.0

    def are_stuck(self, workers: Sequence[WorkerProxy]) -> bool:
        """Takes the ranks that are now behind the others, and is called every few moments."""
        if workers != self._workers:
            self._workers, self._waited, self._cpu_before = workers, 0.0, 0.0
        self._waited += self._laps.take()
        if not workers or self._waited < STRAGGLERS_LIMIT:
            return False
        # Reading it earlier would cost every test, so a rank that has worked at first gets a second period.
        cpu = sum(map(cpu_seconds, workers))
        is_idle = abs(cpu - self._cpu_before) < _IDLE * STRAGGLERS_LIMIT
        self._waited, self._cpu_before = 0.0, cpu
        return is_idle or self._waiting_spins


def cpu_seconds(worker: WorkerProxy) -> float:
    """The CPU time of the worker and all below it."""
    total = 0.0
    with contextlib.suppress(psutil.Error):
        for process in processes.with_descendants([psutil.Process(worker.pid)]):
            total += sum(process.cpu_times()[:4])
    return total


def is_being_debugged(pid: int, row: "memoryview[float]", now: float) -> bool:
    """Whether Python's debugger has the test, or one such as gdb has stopped it. The latter restarts its clock."""
    with contextlib.suppress(psutil.Error, ValueError, OverflowError):
        if psutil.Process(pid).status() == psutil.STATUS_TRACING_STOP:
            row[SINCE] = row[CALL_SINCE] = now
            return True
    return bool(row[DEBUGGED])
