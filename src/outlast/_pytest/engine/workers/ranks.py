"""One attempt at a test of several ranks. Each rank is a new worker that runs this one test.

While all is well, a rank that has passed waits for the others, since it may hold the store through which they meet.
Once one is in trouble, which a skip is too:

1. the others get a moment to come to a result of their own, while that one puts its teardown off;
2. those that have none by then have their stacks dumped, and are ended;
3. the rest tear down, for a limited time, since a teardown may wait for a rank that has gone.
"""

import math
import shutil
import time
from collections.abc import Sequence
from enum import IntEnum

from outlast._pytest.compat import internals
from outlast._pytest.engine.model import Attempt, Test
from outlast._pytest.engine.settings import Settings
from outlast._pytest.engine.workers import deadlines, rank_reports, rank_specs
from outlast._pytest.engine.workers.death_reports import complete_reports, skip_reports
from outlast._pytest.engine.workers.pool import Gone, WorkerPool
from outlast._pytest.engine.workers.proxy import State, WorkerProxy
from outlast._pytest.engine.workers.rank_reports import RankResult
from outlast._pytest.ipc import channel
from outlast._pytest.ipc.messages import ExitReason, WorkerSpec
from outlast._pytest.ipc.scratch import AT_A_PROMPT, DEBUGGED, PHASE, Phase
from outlast._scheduler.model import Outcome
from outlast._system.processes import GRACE
from outlast._system.quantities import counted

# All in seconds.
_TIME_TO_FOLLOW = 1.0
_TIME_FOR_THE_CAUSE = 3.0  # where ranks have so far only skipped or lost a peer
_TIME_TO_TEAR_DOWN = 10.0  # if every rank is there to take part
_LONGEST_WAIT = 5.0  # of a rank that has passed; a peer that waits for it in vain then gets an error

_PAST_THE_CALL = (Phase.TEARDOWN, Phase.OTHERS_TEARDOWN, Phase.WAITING)


class _Stage(IntEnum):
    BUSY = 0  # it has yet to come to the end of the test's own code
    TEARDOWN = 1
    DONE = 2


def attempt_without_ranks(test: Test, settings: Settings, slot: int) -> Attempt | None:
    """The test's result, if its ranks cannot be started on this machine."""
    devices = settings.devices.distinct if settings.devices else math.inf
    skip, error = None, None
    if devices < test.ranks:
        skip = f"its {counted(test.ranks, 'rank')} need a device each, and there are only {devices}"
    elif test.uses_mpi and not shutil.which(settings.mpiexec[0]):
        skip = internals.skip_reason(test.item)
        error = (
            f"there is no program {settings.mpiexec[0]!r} to start its ranks; name one with --outlast-mpiexec"
        )
    else:
        return None
    reports = (
        skip_reports(test.item, skip) if skip else complete_reports(test.item, [], "setup", error, [], 0)
    )
    outcome = Outcome.PASSED if skip else Outcome.FAILED
    return Attempt(test, outcome, reports, slot=slot, worker=0, place=0, started=time.time(), seconds=0)


class Ranks:
    def __init__(self, pool: WorkerPool, test: Test, specs: Sequence[WorkerSpec], attempt: int) -> None:
        """Starts the ranks. `specs` are those of ordinary workers, and `attempt` counts from 1."""
        self._pool, self._test = pool, test
        self._port = rank_specs.Port()
        specs = rank_specs.for_ranks(test, specs, pool.settings, self._port.number)
        if test.uses_mpi:
            self.workers = pool.launch(rank_specs.for_launcher(test, specs[0], pool.settings), specs)
        else:
            self.workers = [pool.start(spec) for spec in specs]
        self._results = {worker: RankResult(number) for number, worker in enumerate(self.workers)}
        self._live = list(self.workers)
        self._first_pass = self._release_at = self._end_at = math.inf
        self._stragglers = deadlines.Stragglers(waiting_spins=test.uses_mpi)
        for worker in self.workers:
            worker.set_attempt(attempt)
            final = 0 if test.retries or test.quarantined else channel.FAILURE_IS_FINAL
            worker.give([test], [test.index << channel.INDEX_SHIFT | final])

    @property
    def are_gone(self) -> bool:
        return not self._live

    def note_attempt(self, worker: WorkerProxy, attempt: Attempt) -> None:
        self._results[worker].attempt = attempt

    def note_exit(self, worker: WorkerProxy, gone: Gone) -> list[str]:
        """Returns the errors of this rank that belong to no test."""
        self._live.remove(worker)
        result = self._results[worker]
        if worker.was_ended_for_another:
            result.stacks = worker.stacks()
        elif not (result.attempt or worker.state is State.INTERRUPTED or worker.stop_request):
            result.attempt = worker.died_before(self._test)
        self._note_trouble(worker)
        if worker.was_ended_for_another or result.is_lost:
            return list(worker.exiting.errors) if worker.exiting else []
        return gone.errors

    def watch(self) -> None:
        """Let ranks go, or end them, as is due."""
        now = time.monotonic()
        rows = [worker.channel.row for worker in self._live]
        is_debugged = any(row[DEBUGGED] for row in rows)
        if is_debugged:
            for row in rows:
                row[DEBUGGED] = row[DEBUGGED] or True  # no timeout may end a rank that waits for that one
        if any(row[DEBUGGED] == AT_A_PROMPT for row in rows):
            return
        if self._test.uses_mpi:
            self._watch_mpi_finalize(now)
        if self._release_at < math.inf:
            self._wind_down(now)
            return
        for worker in self._live:
            self._note_trouble(worker)
        if troubled := [each for each in self._results.values() if each.trouble_at is not None]:
            self._end_if_due(troubled, now)
            return
        self._let_passed_ranks_go(now)
        if not (self._test.timeout or is_debugged):
            self._end_stragglers()

    def _note_trouble(self, worker: WorkerProxy) -> None:
        result = self._results[worker]
        if result.trouble_at is not None:
            return
        result.reports = result.attempt.full_reports if result.attempt else worker.reports_so_far
        has_passed = result.attempt is not None and result.attempt.outcome is Outcome.PASSED
        is_cut_short = worker.aborted or worker.stop_request or _has_died(worker)
        if result.has_raised or result.has_skipped or (is_cut_short and not has_passed):
            result.trouble_at = worker.exit_heard or time.monotonic()

    def _stage(self, worker: WorkerProxy) -> _Stage:
        result = self._results[worker]
        if result.attempt or worker.state is State.INTERRUPTED:
            return _Stage.DONE
        if result.trouble_at is not None or worker.channel.row[PHASE] in _PAST_THE_CALL:
            return _Stage.TEARDOWN
        return _Stage.BUSY

    def _watch_mpi_finalize(self, now: float) -> None:
        """A rank that exits waits there for all others, and for ever if one has left without it."""
        is_in_vain = any(worker.aborted or _has_died(worker) for worker in self.workers)
        for worker in self._live:
            if not worker.exiting or worker.aborted or worker.exit:
                continue
            if is_in_vain or self._release_at < math.inf:
                self._pool.abort(worker, ExitReason.OTHER_RANK)
            elif not all(each.exiting for each in self.workers):
                worker.last_heard = now  # its time to exit has not begun

    # While all is well

    def _let_passed_ranks_go(self, now: float) -> None:
        if waiting := [worker for worker in self._live if worker.state is State.WAITING]:
            self._first_pass = min(self._first_pass, now)
            are_all_done = all(
                each.state is not State.RUNNING or self._results[each].attempt for each in self._live
            )
            if are_all_done or now - self._first_pass > _LONGEST_WAIT:
                for worker in waiting:
                    worker.quit()

    def _end_stragglers(self) -> None:
        stages = {worker: self._stage(worker) for worker in self.workers}
        first, last = min(stages.values()), max(stages.values())
        behind = [worker for worker in self._live if stages[worker] == first != last]
        if self._stragglers.are_stuck(behind):
            for worker in behind:
                self._results[worker].was_left_waiting = True
                self._pool.abort(worker, ExitReason.TIMEOUT, deadlines.STRAGGLERS_LIMIT, with_evidence=True)

    # Once one is in trouble

    def _end_if_due(self, troubled: Sequence[RankResult], now: float) -> None:
        aborts = [worker.aborted.reason for worker in self.workers if worker.aborted]
        if aborts:
            patience = 0.0  # the others' stacks are wanted while the rank that they wait for is still there
        elif all(each.lost_a_peer or each.has_skipped for each in troubled):
            patience = _TIME_FOR_THE_CAUSE
        else:
            patience = _TIME_TO_FOLLOW
        busy = [worker for worker in self._live if self._stage(worker) is _Stage.BUSY]
        if busy and now < min(each.trouble_at or now for each in troubled) + patience:
            return
        for worker in busy:
            self._pool.abort(worker, ExitReason.OTHER_RANK, with_evidence=ExitReason.TIMEOUT in aborts)
        self._release_at = now + (channel.TIME_TO_DUMP if busy else 0)
        if aborts or busy or any(map(_has_died, self.workers)):
            self._end_at = now + GRACE
        elif not all(each.has_skipped for each in self._results.values()):
            self._end_at = now + _TIME_TO_TEAR_DOWN
        self._wind_down(now)

    def _wind_down(self, now: float) -> None:
        for worker in self._live:
            if worker.aborted or worker.exit or worker.state is State.INTERRUPTED:
                continue
            if now >= self._release_at:
                worker.forbid_new_tests()
            if now >= self._end_at and not self._results[worker].attempt:
                self._pool.abort(worker, ExitReason.OTHER_RANK)

    def conclude(self) -> Attempt | None:
        """Once all have gone: the one attempt that theirs make. None if the run was stopped before any began."""
        self._port.close()
        return rank_reports.combine(list(self._results.values()), self._pool.settings.max_output)


def _has_died(worker: WorkerProxy) -> bool:
    return bool(worker.exit and not worker.exiting)
