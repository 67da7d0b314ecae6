"""Which machine runs which units, where each machine has a `Scheduler` of its own for its slots and budgets.

Like the scheduler, this takes events and returns commands. A unit's `pool` is the machine that it was last dealt to,
and its cost is in seconds.

1. Units are dealt in order, in batches that shrink towards the end. A machine is topped up while it still has work, so
   no slot waits for a round trip.
2. Once nothing is queued, a machine that runs low has unstarted units recalled from the fullest.
3. Retries wait for every first attempt, unless `retry_at_once`, and go to the machine where the unit failed.
4. The units of a lost machine are dealt again. Its suspects go last, each to a machine that runs nothing else.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic

from outlast._scheduler import model
from outlast._scheduler.attempts import count_attempt
from outlast._scheduler.lanes import Lane, blocks
from outlast._scheduler.model import NOTHING, Again, T, Unit, Verdict, describe

_PREFETCH_SECONDS = 0.5  # of work for each slot: several times a slow round trip


@dataclass(slots=True)
class Joined:
    machine: str
    slots: int


@dataclass(slots=True)
class Left(Generic[T]):
    """A machine has gone, or will never come. What it held is dealt again, unless it still `owes` a `Finished`."""

    machine: str
    suspects: Sequence[Sequence[Unit[T]]] = ()  # each of these is to have a machine to itself
    owes: Sequence[Unit[T]] = ()


@dataclass(slots=True)
class GaveBack(Generic[T]):
    """A machine's answer to `TakeBack`: the unstarted units that it no longer holds."""

    machine: str
    units: Sequence[Unit[T]]


@dataclass(slots=True)
class Deal(Generic[T]):
    machine: str
    units: list[Unit[T]]


@dataclass(slots=True)
class TakeBack:
    """Asks a machine for unstarted units. It chooses which, since only it knows what it has started."""

    machine: str
    blocks: int  # how many at most, with a group counted as one


Event = model.Added[T] | model.Finished[T] | model.Stopped | Joined | Left[T] | GaveBack[T]
Command = Deal[T] | TakeBack | model.Requeued[T] | model.Settled[T]


@dataclass(eq=False)
class _Machine(Generic[T]):
    name: str
    slots: int
    held: dict[Unit[T], None] = field(default_factory=dict)  # for a first attempt, in the order dealt
    alone: dict[Unit[T], None] = field(default_factory=dict)  # retries, or one suspect
    has_suspect: bool = False
    groups: Counter[Hashable] = field(default_factory=Counter)
    load: int = 0  # the slots that all of `held` would take at once
    cost: float = 0.0
    finished_any: bool = False
    recalled_for: "_Machine[T] | None" = None
    recalled_at: int = -1

    def width(self, unit: Unit[T]) -> int:
        return self.slots if unit.exclusive else 1

    @property
    def fullness(self) -> float:
        return self.load / self.slots


class Dealer(Generic[T]):
    def __init__(
        self,
        expected: int,
        *,
        retry_at_once: bool = False,
        retries_in_all: float = math.inf,
        log: Callable[[str], object] | None = None,
    ) -> None:
        """`expected` machines are on their way. Each will be `Joined`, or `Left` without. Others may join too."""
        self._expected, self._retry_at_once, self._retries_left = expected, retry_at_once, retries_in_all
        self._log = log
        self._machines: dict[str, _Machine[T]] = {}
        self._low: dict[_Machine[T], None] = {}  # those with nothing to follow what they run
        self._queue: Lane[T] = Lane("", NOTHING, exclusive=False)
        self._retries: dict[str, list[Unit[T]]] = defaultdict(list)  # by the machine that they failed on
        self._suspects: deque[Sequence[Unit[T]]] = deque()
        self._slots = self._load = self._queued = self._dealt = self._unsettled = 0
        self._cost = 0.0  # of all that the machines hold
        self._changes = 0  # a machine is recalled from only once after each, or units could go round for ever
        self._commands: list[Command[T]] = []
        self.stopped = False

    @property
    def done(self) -> bool:
        return not self._dealt and (self.stopped or not self._unsettled)

    def handle(self, event: Event[T]) -> list[Command[T]]:
        self._commands = []
        if isinstance(event, model.Finished):
            machine = self._finish(event)
            if machine and not self.stopped and self._queued and self._needs_more(machine):
                self._top_up(machine, fairly=False)
        else:
            self._apply(event)
            if not self.stopped:
                machines = sorted(self._machines.values(), key=lambda each: each.fullness)
                for fairly in (True, False):
                    for machine in filter(self._needs_more, machines):
                        self._top_up(machine, fairly)
        if self.stopped:
            self._give_up()
        else:
            if self._retries and (self._retry_at_once or not (self._queued or self._load)):
                self._deal_retries()
            if self._low and not self._queued:
                self._deal_suspects()
                self._rebalance()
        if self._log:
            for line in [describe(event), *(f"  -> {describe(each)}" for each in self._commands)]:
                self._log(line)
        return self._commands

    # Applying events

    def _finish(self, event: model.Finished[T]) -> _Machine[T] | None:
        unit = event.unit
        self._changes += 1
        if machine := self._machines.get(unit.pool):
            machine.finished_any = True
            self._let_go(machine, unit)
        result = count_attempt(unit, event.outcome, event.retryable and self._retries_left > 0, event.last)
        if isinstance(result, Again):
            self._retries_left -= 1
            self._commands.append(model.Requeued(unit, result))
            self._enqueue(unit)
        else:
            self._settle(unit, result)
        return machine

    def _apply(self, event: Event[T]) -> None:
        match event:
            case model.Added():
                self._unsettled += len(event.units)
                for unit in event.units:
                    self._enqueue(unit)
            case Joined():
                machine = self._machines[event.machine] = _Machine(event.machine, event.slots)
                self._low[machine] = None
                self._slots += event.slots
                self._expected = max(self._expected - 1, 0)
                self._changes += 1
            case GaveBack():
                machine = self._machines[event.machine]
                machine.recalled_for = None
                for unit in event.units:
                    self._let_go(machine, unit)
                    self._enqueue(unit)
            case Left() if event.machine in self._machines:
                self._forget(self._machines.pop(event.machine), event)
            case Left():
                self._expected = max(self._expected - 1, 0)
            case model.Stopped():
                self.stopped = True

    def _forget(self, machine: _Machine[T], event: Left[T]) -> None:
        self._suspects += event.suspects
        apart = {unit for block in (*event.suspects, event.owes) for unit in block}
        for unit in [*machine.held, *machine.alone]:
            self._let_go(machine, unit)
            if unit not in apart:
                self._enqueue(unit)
        self._low.pop(machine, None)
        self._slots -= machine.slots
        self._changes += 1

    def _enqueue(self, unit: Unit[T]) -> None:
        if unit.failures:
            self._retries[unit.pool].append(unit)
        else:
            self._queue.push(unit)
            self._queued += 1

    def _settle(self, unit: Unit[T], verdict: Verdict) -> None:
        unit.verdict = verdict
        self._unsettled -= 1
        self._commands.append(model.Settled(unit, verdict))

    def _give_up(self) -> None:
        """After a stop, settles as failed every unit that was waiting for a retry."""
        for units in (*self._retries.values(), *self._suspects):
            for unit in units:
                if unit.failures:
                    self._settle(unit, Verdict.FAILED)
        self._retries.clear()
        self._suspects.clear()

    # What each machine holds

    def _let_go(self, machine: _Machine[T], unit: Unit[T]) -> None:
        self._dealt -= 1
        if unit in machine.alone:
            del machine.alone[unit]
            machine.has_suspect &= bool(machine.alone)
        else:
            del machine.held[unit]
            self._count(machine, unit, -1)

    def _count(self, machine: _Machine[T], unit: Unit[T], change: int) -> None:
        width = change * machine.width(unit)
        machine.cost += width * unit.cost
        self._cost += change * unit.cost
        if unit.group is not None:
            before = machine.groups[unit.group]
            machine.groups[unit.group] += change
            if before and before + change:
                return
        machine.load += width
        self._load += width
        if machine.load <= machine.slots:
            self._low[machine] = None
        else:
            self._low.pop(machine, None)

    def _start(self, machine: _Machine[T], units: list[Unit[T]], alone: bool = False) -> None:
        for unit in units:
            unit.pool = machine.name
        if alone:
            machine.alone |= dict.fromkeys(units)
        self._dealt += len(units)
        self._commands.append(Deal(machine.name, units))

    # Dealing

    def _share(self, machine: _Machine[T]) -> float:
        """The machine's fraction of all slots, counting those of machines that have yet to join."""
        return machine.slots / (self._slots * (1 + self._expected / len(self._machines)))

    def _cost_to_hold(self, machine: _Machine[T]) -> float:
        if len(self._machines) == 1 and not self._expected:
            return math.inf
        return max(
            (self._queue.cost + self._cost) * self._share(machine) / 2, _PREFETCH_SECONDS * machine.slots
        )

    def _needs_more(self, machine: _Machine[T]) -> bool:
        low = machine.load < 2 * machine.slots or machine.cost < self._cost_to_hold(machine) / 2
        return low and not machine.has_suspect

    def _top_up(self, machine: _Machine[T], fairly: bool) -> None:
        """Deals the machine more units. With `fairly`, the other machines are left their part of a short queue."""
        most_cost = self._cost_to_hold(machine)
        most_load = (self._load + self._queued) * self._share(machine)
        # Long units must not wait behind each other here while other machines are about to join.
        least_load = machine.slots * (2 if machine.finished_any or not self._expected else 1)
        if fairly:
            least_load = min(machine.slots, math.ceil(most_load))
        units: list[Unit[T]] = []
        while self._queued:
            cost = machine.cost + self._queue.head.cost * machine.width(self._queue.head)
            if machine.load >= least_load and (machine.load + 1 > most_load or cost > most_cost):
                break
            for unit in self._queue.pop_neighbours(0, 1):
                self._queued -= 1
                machine.held[unit] = None
                self._count(machine, unit, 1)
                units.append(unit)
        if units:
            self._start(machine, units)

    def _deal_retries(self) -> None:
        for name in list(self._retries):
            free = (each for each in self._machines.values() if not each.has_suspect)
            machine = self._machines.get(name) or min(free, key=lambda each: len(each.alone), default=None)
            if machine and not machine.has_suspect:
                self._start(machine, self._retries.pop(name), alone=True)

    def _deal_suspects(self) -> None:
        for machine in self._low:
            if not self._suspects:
                return
            if not (machine.held or machine.alone or machine.recalled_for):
                machine.has_suspect = True
                self._start(machine, list(self._suspects.popleft()), alone=True)

    def _rebalance(self) -> None:
        machines = self._machines.values()
        served = {each.recalled_for for each in machines}
        takers = [each for each in self._low if each not in served and not each.has_suspect]
        givers = [
            each
            for each in machines
            if each.load > 1 and not each.recalled_for and each.recalled_at < self._changes
        ]
        takers.sort(key=lambda each: each.fullness)
        givers.sort(key=lambda each: -each.fullness)
        pending = iter(givers)
        for taker in takers:
            for giver in pending:
                if count := _surplus(giver, taker):
                    giver.recalled_for, giver.recalled_at = taker, self._changes
                    self._commands.append(TakeBack(giver.name, count))
                    break


def _surplus(giver: _Machine[T], taker: _Machine[T]) -> int:
    """How many units, with a group counted as one, would have to move to level the two machines."""
    count = 0
    left, taken = giver.load, taker.load
    for block in blocks(reversed(giver.held)):
        left -= giver.width(block[0])
        if not left or (taken and left / giver.slots < (taken + taker.width(block[0])) / taker.slots):
            break
        taken += taker.width(block[0])
        count += 1
    return count
