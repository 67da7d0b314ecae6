"""The one entry point of the scheduler.

`Scheduler.handle` applies an event, then admits whatever may start:

1. Ready units start by rank. One that must wait reserves what it asks for, so later ones cannot starve it.
   One of several processes takes all its slots at once, and no later one starts before it.
2. A slot that finds nothing queued has the longest lease recalled, and the returned units are dealt again.
3. Retries start one at a time, once nothing else is queued or running. With `retry_at_once` they go first.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic

from outlast._scheduler import model
from outlast._scheduler.attempts import Breakers, count_attempt
from outlast._scheduler.budget import Budget
from outlast._scheduler.lanes import Lane, Lanes, blocks
from outlast._scheduler.model import NOTHING, Again, Lease, Outcome, Pool, Recall, T, Unit, Verdict, describe


class Stalled(Exception):
    """Work is unsettled, yet nothing runs and nothing can start. Waiting would be a hang."""


class Scheduler(Generic[T]):
    def __init__(
        self,
        pools: Mapping[str, Pool],
        *,
        retry_at_once: bool = False,
        retries_in_all: float = math.inf,
        log: Callable[[str], object] | None = None,
    ) -> None:
        """`log` hears of every event, every command, and why slots stay idle. Units go by `str(payload)`."""
        self._log = log
        self._budgets = {name: Budget(pool) for name, pool in pools.items()}
        self._retry_at_once = retry_at_once
        self._retries_left = retries_in_all
        self._ready: Lanes[T] = Lanes()
        self._retries: Lane[T] = Lane("", NOTHING, exclusive=True)
        self._breakers = Breakers()
        self._leases: dict[Lease[T], None] = {}  # a set that keeps its order
        self._sole: dict[str, Lease[T]] = {}  # the exclusive lease of each machine that has one
        self._quiet: Lease[T] | None = None
        self._unsettled = 0
        self._leased = 0
        self._strained = False
        self._commands: list[model.Command[T]] = []
        self.stopped = False

    @property
    def done(self) -> bool:
        """Whether nothing runs and nothing more will. After a stop, units that never started stay unsettled."""
        return not self._leases and not self._leased and (self.stopped or not self._unsettled)

    def queued(self, pool: str) -> Iterator[Unit[T]]:
        """The units that wait for a first attempt in this pool, in no order."""
        return self._ready.units_of(pool)

    def handle(self, event: model.Event[T]) -> list[model.Command[T]]:
        self._commands = []
        self._apply(event)
        if self._log:
            commands = [f"  -> {describe(each)}" for each in self._commands]
            for line in [describe(event), *commands, *self._idle()]:
                self._log(line)
        return self._commands

    def _idle(self) -> Iterator[str]:
        for name, budget in self._budgets.items():
            if not budget.has_slot or self.done:
                continue
            waiting = next((lane for lane in self._ready.in_order() if lane.pool == name), None)
            if self.stopped:
                why = "the run is stopping"
            elif sole := self._quiet or self._sole.get(budget.pool.machine):
                why = f"{sole.units[0].payload} runs alone"
            elif self._retries and (self._retry_at_once or not self._ready):
                why = f"the retry of {self._retries.head.payload} waits for all else to end"
            elif waiting is None:
                why = "nothing is queued"
            elif self._strained:
                why = "memory is short"
            elif waiting.processes > 1 and not waiting.exclusive:
                why = f"{waiting.head.payload} waits for {waiting.processes} slots with {dict(waiting.share)} each"
            else:
                wish = "to run alone" if waiting.exclusive else f"for {dict(waiting.share)}"
                why = f"{waiting.head.payload} waits {wish}"
            yield f"  idle: {budget.pool.slots - budget.running} of the {name or 'worker'} slots, since {why}"

    def _apply(self, event: model.Event[T]) -> None:
        match event:
            case model.Finished():
                if not self._finish(event):
                    return
            case model.Released():
                self._release(event.lease)
                self._take_back(event.lease, event.unstarted)
            case model.Returned():
                self._take_back(event.lease, event.units)
            case model.Added():
                self._unsettled += len(event.units)
                for unit in event.units:
                    self._enqueue(unit)
            case model.Adopted():
                self._unsettled += 1
                self._grant([event.unit], self._budgets[event.unit.pool].share(event.unit.needs), False)
            case model.Withdrawn():
                queued = list(blocks(self._ready.pop_all()))
                for place, block in enumerate(queued):
                    for unit in block:
                        if len(queued) - place <= event.blocks:
                            self._settle(unit, Verdict.DEFERRED)
                        else:
                            self._enqueue(unit)
            case model.Strained():
                self._strained = event.strained
            case model.Stopped():
                self.stopped = True
        self._admit()
        if not self._leases and not self._leased and not self.done:
            raise Stalled(f"{self._unsettled} units wait for something that will not happen")

    # Applying events

    def _finish(self, event: model.Finished[T]) -> bool:
        """Applies an attempt's result, and returns whether that could let anything start."""
        unit, outcome = event.unit, event.outcome
        lease, unit._lease = unit._lease, None
        if lease is None:
            raise ValueError(f"{unit.payload!r} finished without a lease")
        lease._unfinished -= 1
        self._leased -= 1
        failures = unit.failures
        result = count_attempt(unit, outcome, event.retryable and self._retries_left > 0, event.last)
        if unit.breaker and outcome is Outcome.PASSED:
            self._breakers.passed(unit.breaker)
        elif unit.breaker and unit.failures > failures and self._breakers.failed(unit.breaker):
            self._commands.append(model.Tripped(unit.breaker))
        if isinstance(result, Again):
            self._retries_left -= result is Again.RETRY
            self._commands.append(model.Requeued(unit, result))
            self._enqueue(unit)
        else:
            self._settle(unit, result)
        return outcome is not Outcome.PASSED or lease not in self._leases

    def _release(self, lease: Lease[T]) -> None:
        del self._leases[lease]
        budget = self._budgets[lease.pool]
        for slot in (*lease.other_slots, lease.slot):
            budget.give_back(slot, lease.holds)
        if lease.exclusive:
            del self._sole[budget.pool.machine]
        if lease.quiet:
            self._quiet = None

    def _take_back(self, lease: Lease[T], units: Sequence[Unit[T]]) -> None:
        lease._unfinished -= len(units)
        self._leased -= len(units)
        for unit in units:
            unit._lease = None
            self._enqueue(unit)

    def _enqueue(self, unit: Unit[T]) -> None:
        if unit.failures:
            self._retries.push(unit)
        else:
            budget = self._budgets[unit.pool]
            oversized = bool(unit.needs or unit.processes) and budget.exceeded_by(unit.needs, unit.processes)
            self._ready.push(unit, budget.share(unit.needs), unit.exclusive or oversized)

    def _settle(self, unit: Unit[T], verdict: Verdict) -> None:
        unit.verdict = verdict
        self._unsettled -= 1
        self._commands.append(model.Settled(unit, verdict))

    # Admission

    def _admit(self) -> None:
        if self.stopped:
            while self._retries:
                self._settle(self._retries.pop(), Verdict.FAILED)
            self._recall_all()
            return
        if self._quiet:
            return
        urgent = self._retry_at_once and bool(self._retries)
        if urgent or self._strained:
            self._recall_all()
        while not urgent and not (self._strained and self._leases) and self._start_one():
            pass
        if self._retries and not self._leases and (urgent or not self._ready):
            unit = self._retries.pop()
            self._grant([unit], self._budgets[unit.pool].share(unit.needs), exclusive=True, quiet=True)

    def _start_one(self) -> bool:
        """Start or defer the first units that can be. Failing that, recall a lease for an idle slot."""
        closed = set(self._sole)
        for budget in self._budgets.values():
            budget.forget_reservations()
        for lane in self._ready.in_order():
            if self._breakers.holds(lane.head):
                with self._ready.changing(lane):
                    held = lane.pop()
                self._settle(held, Verdict.DEFERRED)
                return True
            budget = self._budgets[lane.pool]
            machine = budget.pool.machine
            if machine in closed:
                continue
            if lane.exclusive:
                if not any(each.running for each in self._budgets.values() if each.pool.machine == machine):
                    self._lease_from(lane)
                    return True
                closed.add(machine)
            elif lane.processes > 1:
                if budget.devices_for(lane.share, lane.processes):
                    self._lease_from(lane)
                    return True
                closed.add(machine)
            elif budget.has_slot:
                if budget.fits(lane.share):
                    self._lease_from(lane)
                    return True
                budget.reserve(lane.share)
        self._recall_longest()
        return False

    def _lease_from(self, lane: Lane[T]) -> None:
        pool = self._budgets[lane.pool].pool
        # Half a slot's share of what is queued: leases shrink towards the end, so the slots finish together.
        cost = math.inf if lane.exclusive or pool.slots == 1 else lane.cost / (2 * pool.slots)
        with self._ready.changing(lane):
            units = (
                [lane.pop()]
                if self._strained or lane.processes
                else lane.pop_neighbours(cost, pool.longest_lease)
            )
        self._grant(units, lane.share, lane.exclusive)

    def _grant(
        self, units: list[Unit[T]], holds: Mapping[str, float], exclusive: bool, quiet: bool = False
    ) -> None:
        budget = self._budgets[units[0].pool]
        if exclusive:
            budget.forget_reservations()
        if units[0].processes > 1 and not exclusive:
            devices = budget.devices_for(holds, units[0].processes)
            slot, *other_slots = sorted(budget.take(holds, each) for each in devices)
        else:
            slot, other_slots = budget.take(holds), []
        is_on_one_device = not other_slots and holds.keys().isdisjoint(budget.pool.budget)
        lease = Lease(
            units[0].pool,
            slot,
            units,
            holds,
            exclusive,
            quiet=quiet,
            device=budget.pool.device_of(slot) if is_on_one_device else None,
            other_slots=other_slots,
            _unfinished=len(units),
        )
        for unit in units:
            unit._lease = lease
        self._leased += len(units)
        self._leases[lease] = None
        if exclusive:
            self._sole[budget.pool.machine] = lease
        if quiet:
            self._quiet = lease
        self._commands.append(model.Start(lease))

    def _recall_longest(self) -> None:
        for name, budget in self._budgets.items():
            if budget.pool.longest_lease == 1 or not budget.has_slot:
                continue
            worthwhile = [
                lease
                for lease in self._leases
                if lease.pool == name
                and lease._unfinished > 1
                and not lease._recall
                and not lease.exclusive
                and budget.fits(lease.holds)
            ]
            if worthwhile:
                longest = max(worthwhile, key=lambda lease: lease._unfinished)
                longest._recall = Recall(longest, everything=False)
                self._commands.append(longest._recall)

    def _recall_all(self) -> None:
        for lease in self._leases:
            if len(lease.units) > 1 and not (lease._recall and lease._recall.everything):
                lease._recall = Recall(lease, everything=True)
                self._commands.append(lease._recall)
