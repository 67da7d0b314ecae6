"""Carries the core's leases out with the crew. Runs in the main process.

Each round of `Controller.run`:

1. puts each new lease to work in its slot: in the worker that waits there, or in a new one once it may start;
2. lets every waiting worker that has no lease go, so an idle worker never holds memory or a device;
3. tells the core what the workers have done.

A lease is released when its worker asks for more, which is before the result of its last test is known.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from outlast._pytest.ipc import channel as berth
from outlast._pytest.ipc import messages as wire
from outlast._pytest.ipc.messages import Parting
from outlast._pytest.main.attempt import Attempt
from outlast._pytest.main.schedule.plan import Test
from outlast._pytest.main.workers.pool import Crew, Gone
from outlast._pytest.main.workers.proxy import Handle
from outlast._scheduler import model as core
from outlast._scheduler.model import Lease, Outcome, Pool, Unit
from outlast._scheduler.scheduler import Scheduler, Stalled

_MOST_BARREN_WORKERS = 5


class Owner(Protocol):
    """The run itself, or one experiment of a diagnosis."""

    def brief(self, lease: Lease[Test]) -> wire.Brief: ...
    def order(self, test: Test) -> int: ...
    def starting(self, lease: Lease[Test]) -> None: ...
    def attempted(self, attempt: Attempt, unit: Unit[Test]) -> Outcome: ...
    def settled(self, test: Test) -> None: ...
    def halted(self, halt: wire.Halt) -> None: ...
    def gone(self, worker: Handle, parting: Parting) -> None: ...
    def between_rounds(self) -> None: ...
    @property
    def stopping(self) -> bool: ...
    @property
    def strained(self) -> bool: ...


@dataclass
class _Seat:
    lease: Lease[Test]
    backlog: deque[Test]  # not yet given to a worker
    worker: Handle | None = None


class Controller:
    def __init__(
        self, crew: Crew, owner: Owner, pool: Pool, *, retry_at_once: bool, fresh_retries: bool
    ) -> None:
        self._crew, self._owner, self._fresh_retries = crew, owner, fresh_retries
        self._scheduler: Scheduler[Test] = Scheduler({"": pool}, retry_at_once=retry_at_once)
        self._seats: dict[int, _Seat] = {}
        self._served: dict[int, Lease[Test]] = {}  # by slot: the last lease that its worker was given
        self._alone: Test | None = None  # the last test of an exclusive lease, until it is done
        self._strained = False
        self._barren = 0

    def run(self, units: Sequence[Unit[Test]]) -> None:
        self._units = {unit.payload: unit for unit in units}
        self._heed_owner()
        self._tell(core.Added(units))
        while not self._scheduler.done or self._crew.workers:
            for slot, seat in self._seats.items():
                if seat.worker is None:
                    self._seat(slot, seat)
            for slot, worker in self._crew.workers.items():
                if worker.waiting and slot not in self._seats:
                    worker.quit()
            if not self._crew.workers:
                raise Stalled("tests are without a result, yet no worker is left to run them")
            for worker, event in self._crew.poll():
                if isinstance(event, Attempt):
                    self._finish(event)
                elif isinstance(event, Gone):
                    self._bury(worker, event)
                elif isinstance(event, wire.Halt):
                    self._owner.halted(event)
                else:
                    self._feed_or_release(worker)
                if self._owner.stopping:
                    self._heed_owner()
            self._owner.between_rounds()
            self._heed_owner()

    def _heed_owner(self) -> None:
        if self._owner.stopping and not self._scheduler.stopped:
            self._tell(core.Stopped())
            for seat in list(self._seats.values()):
                self._recall(seat, everything=True)
        if self._owner.strained != self._strained:
            self._strained = not self._strained
            self._tell(core.Strained(self._strained))

    def _tell(self, event: core.Event[Test]) -> None:
        commands = self._scheduler.handle(event)
        for command in commands:
            if isinstance(command, core.Settled):
                self._owner.settled(command.unit.payload)
            elif isinstance(command, core.Start):
                tests = deque(unit.payload for unit in command.lease.units)
                self._seats[command.lease.slot] = _Seat(command.lease, tests)
        for command in commands:
            if isinstance(command, core.Recall):
                seat = self._seats.get(command.lease.slot)
                if seat and seat.lease is command.lease:
                    self._recall(seat, command.everything)

    # Putting a lease to work

    def _seat(self, slot: int, seat: _Seat) -> None:
        lease, workers = seat.lease, self._crew.workers
        worker = workers.get(slot)
        if worker and not (worker.usable and self._suits(self._served[slot], lease)):
            worker.quit()
            return
        others = [other for other in workers.values() if other is not worker]
        if lease.exclusive and others:
            return
        # Leaving workers still hold what their tests took, and a serial test is not over until its teardown is.
        if any(
            (lease.holds and not other.usable) or (self._alone and self._alone in other.queue)
            for other in others
        ):
            return
        if worker is None:
            if lease.quiet:
                self._crew.end_strays()
            worker = self._crew.hire(self._owner.brief(lease))
        seat.worker, self._served[slot] = worker, lease
        worker.berth.row[berth.ATTEMPT] = lease.units[0].failures + 1
        self._owner.starting(lease)
        self._feed(seat, worker)

    def _suits(self, previous: Lease[Test], lease: Lease[Test]) -> bool:
        if previous.quiet or lease.quiet:
            return previous.quiet and lease.quiet and not self._fresh_retries
        # Libraries keep a device's memory for later, so a worker holds what it has used until it ends.
        return all(
            name in ("cpu", "memory") or lease.holds.get(name, 0) >= amount
            for name, amount in previous.holds.items()
        )

    def _feed(self, seat: _Seat, worker: Handle) -> None:
        tests = [seat.backlog.popleft() for _ in range(min(len(seat.backlog), berth.MOST_ORDERS))]
        worker.give(tests, [self._owner.order(test) for test in tests])

    def _feed_or_release(self, worker: Handle) -> None:
        seat = self._seats.get(worker.brief.slot)
        if seat and seat.worker is worker:
            if seat.backlog:
                self._feed(seat, worker)
                return
            if seat.lease.exclusive and worker.queue:
                self._alone = worker.queue[-1]
            self._release(seat, [])

    # Taking it back

    def _recall(self, seat: _Seat, everything: bool) -> None:
        worker = seat.worker
        if worker and worker.usable and worker.queue and not self._owner.stopping:
            everything &= worker.queue[0].group is None  # a group that has begun needs this worker's state
        if worker is None and everything:
            self._release(seat, seat.backlog)
            return
        if worker and not everything and not worker.usable:
            tests = []  # they all come back in a moment
        else:
            tests = [
                *([] if worker is None else worker.quit() if everything else worker.take_back()),
                *seat.backlog,
            ]
            seat.backlog.clear()
        if not everything and tests:
            if worker is None:
                seat.backlog.append(tests.pop(0))
            # Its queue is empty only if it died, or has yet to ask for what it was last left with.
            last = seat.backlog[-1] if worker is None else worker.queue[-1] if worker.queue else tests[0]
            staying = 0
            while last.group is not None and staying < len(tests) and tests[staying].group == last.group:
                staying += 1
            seat.backlog += tests[:staying]
            del tests[:staying]
        self._tell(core.Returned(seat.lease, [self._units[test] for test in tests]))

    def _release(self, seat: _Seat, unstarted: Sequence[Test]) -> None:
        del self._seats[seat.lease.slot]
        self._tell(core.Released(seat.lease, [self._units[test] for test in unstarted]))

    # Results

    def _finish(self, attempt: Attempt) -> None:
        unit = self._units[attempt.test]
        if attempt.test is self._alone:
            self._alone = None
        self._tell(core.Finished(unit, self._owner.attempted(attempt, unit)))

    def _bury(self, worker: Handle, gone: Gone) -> None:
        if gone.attempt:
            self._finish(gone.attempt)
        seat = self._seats.get(worker.brief.slot)
        parting = gone.parting
        if parting is Parting.FINISHED and seat and seat.worker is None and not seat.lease.exclusive:
            served = self._served[worker.brief.slot]
            parting = (
                Parting.RESOURCE if not served.quiet and not self._suits(served, seat.lease) else parting
            )
        self._owner.gone(worker, parting)
        self._barren = 0 if worker.done else self._barren + (not worker.leaving)
        if self._barren == _MOST_BARREN_WORKERS and not self._owner.stopping:
            words = f"{self._barren} workers in a row died before their first test. The last: {worker.last_words()}"
            self._owner.halted(wire.Halt("barren", words))
        self._heed_owner()
        if seat and seat.worker is worker:
            self._release(seat, [*worker.queue, *seat.backlog])
