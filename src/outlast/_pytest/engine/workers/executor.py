"""The executor for this machine: which worker runs which lease, and when a worker must make way.

Each `poll`:

1. lets every waiting worker go that has no lease to suit it, so an idle worker never holds memory or a device;
2. puts each new lease to work in its slot: in the worker that waits there, or in a new one once it may start;
3. yields what the workers have done.

A lease is released when its worker asks for more, which is before the result of its last test is known.
It is also released when its worker has gone, unless all that is left is one group, which may be of any length.
A test of several ranks has a lease to itself and new workers in all its slots, and holds those until they have gone.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from outlast._pytest.engine.events import (
    ErrorOutsideTests,
    RetryStarted,
    Running,
    WorkerExited,
    WorkerStarted,
)
from outlast._pytest.engine.model import Attempt, Test
from outlast._pytest.engine.schedule.executor import ExecutorEvent, Stop
from outlast._pytest.engine.workers.pool import Gone, WorkerPool
from outlast._pytest.engine.workers.proxy import State, WorkerProxy
from outlast._pytest.engine.workers.ranks import Ranks, attempt_without_ranks
from outlast._pytest.engine.workers.spare import Spare
from outlast._pytest.engine.workers.stalls import CURE
from outlast._pytest.ipc.channel import QUEUE_SIZE
from outlast._pytest.ipc.messages import ExitReason, QueueEmpty, StopKind, StopRequest, WorkerSpec
from outlast._pytest.ipc.scratch import VRAM_LIMIT
from outlast._scheduler.model import Lease, Released, Returned, Unit
from outlast._system import debug_log

_MOST_FAILED_STARTS = 5


class Policy(NamedTuple):
    """What differs between the run itself and an experiment of a diagnosis."""

    spec: Callable[[Lease[Test]], WorkerSpec]  # of a new worker for this lease
    entry: Callable[[Test], int]  # in a worker's queue
    fresh_retries: bool
    fresh_leases: bool = False  # no worker serves two
    vram_limit: Callable[[Lease[Test]], float] | None = None


@dataclass
class _Assignment:
    lease: Lease[Test]
    backlog: deque[Test]  # not yet given to a worker
    worker: WorkerProxy | None = None
    held_up_by: str = ""
    recalled: bool = False  # all of it is wanted back
    ranks: Ranks | None = None

    @property
    def test_of_ranks(self) -> Test | None:
        test = self.lease.units[0].payload
        return test if test.ranks else None

    @property
    def is_ordinary(self) -> bool:
        return not (self.lease.exclusive or self.test_of_ranks)

    @property
    def slots(self) -> Sequence[int]:
        """A test that runs alone may have more ranks than the scheduler has slots."""
        if self.lease.exclusive and self.test_of_ranks:
            return range(self.test_of_ranks.ranks)
        return [self.lease.slot, *self.lease.other_slots]

    def units(self, tests: Iterable[Test]) -> list[Unit[Test]]:
        wanted = set(tests)
        return [unit for unit in self.lease.units if unit.payload in wanted] if wanted else []


class LocalExecutor:
    def __init__(self, pool: WorkerPool, policy: Policy, spare: Spare | None = None) -> None:
        self._pool, self._policy, self._spare = pool, policy, spare
        self._assignments: dict[int, _Assignment] = {}  # by slot
        self._served: dict[int, Lease[Test]] = {}  # by slot: the last lease that its worker was given
        self._of_ranks: dict[WorkerProxy, _Assignment] = {}
        self._alone: Test | None = None  # the last test of an exclusive lease, until it is done
        self._outbox: deque[ExecutorEvent] = deque()
        self._stop = Stop.NONE
        self._failed_starts = 0
        self._log = debug_log.logger("executor")

    @property
    def busy(self) -> bool:
        return bool(self._assignments or self._pool.workers or self._outbox)

    def running(self) -> list[Running]:
        return [running for worker in self._pool.workers.values() if (running := worker.running())]

    def start(self, lease: Lease[Test]) -> None:
        self._assignments[lease.slot] = _Assignment(lease, deque(unit.payload for unit in lease.units))

    def stop(self, how: Stop) -> None:
        self._stop = how
        for assignment in list(self._assignments.values()):
            self.recall(assignment.lease, everything=True)
        if how >= Stop.INTERRUPT:
            self._pool.interrupt(at_once=how is Stop.KILL)

    def poll(self) -> Iterator[ExecutorEvent]:
        yield from self._send()
        for slot, worker in self._pool.workers.items():
            if worker in self._of_ranks or worker.spec.is_spare:
                continue
            if (assignment := self._assignments.get(slot)) is None:
                if worker.state is State.WAITING:
                    worker.quit()
            elif not assignment.worker and not (
                worker.usable and self._suits(self._served[slot], assignment.lease)
            ):
                worker.quit()
        for slot, assignment in list(self._assignments.items()):
            if assignment.ranks:
                assignment.ranks.watch()
            elif test := assignment.test_of_ranks:
                self._start_ranks(assignment, test)
            elif assignment.worker is None:
                self._assign(slot, assignment)
        if self._spare:
            self._spare.tend(
                0 if self._stop else sum(each.is_ordinary for each in self._assignments.values())
            )
        if self._outbox or not self._pool.workers:
            return
        for worker, event in self._pool.poll():
            if worker.spec.is_spare:
                continue  # it has run no test, so whatever becomes of it fails nothing
            if worker in self._of_ranks:
                self._hear_rank(worker, event)
            elif isinstance(event, QueueEmpty):
                self._feed_or_release(worker)
            elif isinstance(event, Gone):
                yield from self._record_exit(worker, event)
            else:
                yield self._finished(event) if isinstance(event, Attempt) else event
            if self._outbox:
                yield from self._send()

    def _send(self) -> Iterator[ExecutorEvent]:
        while self._outbox:
            yield self._outbox.popleft()

    # Putting a lease to work

    def _assign(self, slot: int, assignment: _Assignment) -> None:
        lease, worker = assignment.lease, self._pool.workers.get(slot)
        if self._is_held_up(assignment, self._obstacle(lease, worker)):
            return
        if worker is None:
            if lease.quiet:
                self._pool.end_leaked_processes()
            worker = (self._spare or self._pool).start(self._policy.spec(lease))
            self._outbox.append(WorkerStarted(worker.spec.number, slot))
        assignment.worker, self._served[slot] = worker, lease
        if self._policy.vram_limit:
            worker.channel.row[VRAM_LIMIT] = self._policy.vram_limit(lease)
        first = lease.units[0]
        worker.set_attempt(first.failures + 1 if lease.quiet else 1)
        if lease.quiet:
            self._outbox.append(RetryStarted(first.payload, first.failures))
        self._feed(assignment, worker)

    def _is_held_up(self, assignment: _Assignment, obstacle: str | None) -> bool:
        if obstacle and self._log and obstacle != assignment.held_up_by:
            self._log("slot %d is idle, since %s", assignment.lease.slot, obstacle)
        assignment.held_up_by = obstacle or ""
        return bool(obstacle)

    def _obstacle(self, lease: Lease[Test], worker: WorkerProxy | None) -> str | None:
        if worker and not worker.usable:
            return f"worker {worker.spec.number} has yet to exit"
        for other in self._pool.workers.values():
            if other is worker:
                continue
            if lease.exclusive:
                return f"its tests run alone, and worker {other.spec.number} is alive"
            if other.spec.is_spare:
                continue
            if lease.holds and not other.usable and not self._is_elsewhere(other, lease):
                return f"worker {other.spec.number} holds what its tests took until it has exited"
            if self._alone and self._alone in other.queue:
                return f"{self._alone} runs alone, and its teardown is not over"
        return None

    def _is_elsewhere(self, worker: WorkerProxy, lease: Lease[Test]) -> bool:
        device = self._served[worker.spec.slot].device
        return None not in (device, lease.device) and device != lease.device

    def _suits(self, previous: Lease[Test], lease: Lease[Test]) -> bool:
        if lease.units[0].payload.ranks or self._policy.fresh_leases:
            return False
        if previous.quiet or lease.quiet:
            return previous.quiet and lease.quiet and not self._policy.fresh_retries
        # Libraries keep a device's memory for later, so a worker holds what it has used until it ends.
        return all(
            name in ("cpu", "memory") or lease.holds.get(name, 0) >= amount
            for name, amount in previous.holds.items()
        )

    def _feed(self, assignment: _Assignment, worker: WorkerProxy) -> None:
        tests = [assignment.backlog.popleft() for _ in range(min(len(assignment.backlog), QUEUE_SIZE))]
        worker.give(tests, list(map(self._policy.entry, tests)))

    def _feed_or_release(self, worker: WorkerProxy) -> None:
        assignment = self._assignments.get(worker.spec.slot)
        if assignment and assignment.worker is worker:
            if assignment.backlog:
                self._feed(assignment, worker)
                return
            if assignment.lease.exclusive and worker.queue:
                self._alone = worker.queue[-1]
            self._release(assignment, [])

    # Tests of several ranks

    def _start_ranks(self, assignment: _Assignment, test: Test) -> None:
        lease, failures = assignment.lease, assignment.lease.units[0].failures
        if attempt := attempt_without_ranks(test, self._pool.settings, lease.slot):
            self._outbox.append(attempt)
            self._release(assignment, [])
            return
        is_taken = any(slot in self._pool.workers for slot in assignment.slots)
        if self._is_held_up(
            assignment, "its ranks' slots have workers" if is_taken else self._obstacle(lease, None)
        ):
            return
        if lease.quiet:
            self._pool.end_leaked_processes()
            self._outbox.append(RetryStarted(test, failures))
        specs = [self._policy.spec(replace(lease, slot=slot)) for slot in assignment.slots]
        assignment.ranks = Ranks(self._pool, test, specs, attempt=failures + 1)
        for worker in assignment.ranks.workers:
            self._of_ranks[worker], self._served[worker.spec.slot] = assignment, lease
            self._outbox.append(WorkerStarted(worker.spec.number, worker.spec.slot))

    def _hear_rank(self, worker: WorkerProxy, event: Attempt | QueueEmpty | StopRequest | Gone) -> None:
        assignment = self._of_ranks[worker]
        ranks = assignment.ranks
        assert ranks
        if isinstance(event, StopRequest):
            self._outbox.append(event)
        elif isinstance(event, Attempt):
            ranks.note_attempt(worker, self._finished(event))
        elif isinstance(event, Gone):
            if event.attempt:
                ranks.note_attempt(worker, self._finished(event.attempt))
            del self._of_ranks[worker]
            spec = worker.spec
            self._outbox.append(
                WorkerExited(spec.number, spec.slot, ExitReason.FINISHED, worker.exiting, worker.overhead)
            )
            if errors := ranks.note_exit(worker, event):
                self._outbox.append(ErrorOutsideTests(spec.title, "\n".join(errors)))
            if ranks.are_gone:
                if attempt := ranks.conclude():
                    self._outbox.append(attempt)
                self._release(assignment, [] if attempt else assignment.backlog)

    # Taking it back

    def recall(self, lease: Lease[Test], everything: bool) -> None:
        assignment = self._assignments.get(lease.slot)
        if not assignment or assignment.lease is not lease or assignment.ranks:
            return
        worker, backlog = assignment.worker, assignment.backlog
        assignment.recalled |= everything
        if worker and worker.usable and worker.queue and not self._stop:
            everything &= worker.queue[0].group is None  # a group that has begun needs this worker's state
        if worker is None and everything:
            self._release(assignment, backlog)
            return
        if worker and not everything and not worker.usable:
            self._outbox.append(Returned(lease, []))  # they all come back in a moment
            return
        tests = [*([] if worker is None else worker.quit() if everything else worker.take_back()), *backlog]
        backlog.clear()
        if not everything and tests:
            if worker is None:
                backlog.append(tests.pop(0))
            # Its queue is empty only if it died, or has yet to ask for what it was last left with.
            last = backlog[-1] if worker is None else worker.queue[-1] if worker.queue else tests[0]
            staying = 0
            while last.group is not None and staying < len(tests) and tests[staying].group == last.group:
                staying += 1
            backlog += tests[:staying]
            del tests[:staying]
        self._outbox.append(Returned(lease, assignment.units(tests)))

    def _release(self, assignment: _Assignment, unstarted: Iterable[Test]) -> None:
        del self._assignments[assignment.lease.slot]
        self._outbox.append(Released(assignment.lease, assignment.units(unstarted)))

    # Results

    def _finished(self, attempt: Attempt) -> Attempt:
        if attempt.test is self._alone:
            self._alone = None
        return attempt

    def _record_exit(self, worker: WorkerProxy, gone: Gone) -> Iterator[ExecutorEvent]:
        if gone.attempt:
            yield self._finished(gone.attempt)
        number, slot, reason = worker.spec.number, worker.spec.slot, gone.reason
        waiting, served = self._assignments.get(slot), self._served[slot]
        if (
            reason is ExitReason.FINISHED
            and waiting
            and not (waiting.worker or waiting.lease.exclusive or waiting.test_of_ranks)
        ):
            is_planned = served.quiet or self._policy.fresh_leases or self._suits(served, waiting.lease)
            reason = reason if is_planned else ExitReason.RESOURCE
        yield WorkerExited(number, slot, reason, worker.exiting, worker.overhead)
        if gone.errors:
            yield ErrorOutsideTests(worker.spec.title, "\n".join(gone.errors))
        yield from self._count_failed_starts(worker)
        assignment = self._assignments.get(slot)
        if assignment and assignment.worker is worker:
            rest = assignment.backlog
            rest.extendleft(reversed(worker.queue))
            if (
                rest
                and rest[0].group is not None
                and rest[0].group == rest[-1].group
                and not assignment.recalled
            ):
                assignment.worker = None
            else:
                self._release(assignment, rest)

    def _count_failed_starts(self, worker: WorkerProxy) -> Iterator[StopRequest]:
        if worker.done:
            self._failed_starts = 0
        elif not worker.exiting:
            self._failed_starts += 1
        # A signal may have come from outside. An error is the suite's own, and does not go away.
        is_an_error = worker.collecting and worker.exit is not None and worker.exit.code > 0
        if self._failed_starts >= (2 if is_an_error else _MOST_FAILED_STARTS) and not self._stop:
            words = f"{self._failed_starts} workers in a row died before their first test. The last: "
            cure = f"\n\n{CURE}" if worker.collecting else ""
            yield StopRequest(StopKind.NO_WORKER, words + worker.last_words() + cure)
