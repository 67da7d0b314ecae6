"""Machines in simulated time, behind a real dealer. Each runs what it holds by rank, as an agent does."""

import heapq
import itertools

from outlast._scheduler import model
from outlast._scheduler.dealer import Deal, Dealer, GaveBack, Joined, Left, TakeBack
from outlast._scheduler.lanes import blocks
from outlast._scheduler.model import Outcome


class Machine:
    def __init__(self, name, slots):
        self.name, self.slots = name, slots
        self.waiting, self.running, self.held = [], [], set()
        self.lost = False


class Fleet:
    """A unit's payload is its seconds. `outcome` is asked for each attempt's."""

    def __init__(self, machines, latency, outcome=lambda unit: Outcome.PASSED, **options):
        """`machines` are pairs of slots and the time at which they join."""
        self.dealer, self.latency, self.outcome = Dealer(len(machines), **options), latency, outcome
        self.now, self.agenda, self.order = 0.0, [], itertools.count()
        self.attempts, self.settled, self.commands = [], [], []
        self.suspects, self.settled_before_retry = set(), None
        self.machines = {
            str(number): Machine(str(number), slots) for number, (slots, _) in enumerate(machines)
        }
        for machine, (slots, joins) in zip(self.machines.values(), machines, strict=True):
            self.at(joins, self.hear, machine, Joined(machine.name, slots))

    def at(self, delay, action, *arguments):
        heapq.heappush(self.agenda, (self.now + delay, next(self.order), action, arguments))

    def run(self, units):
        """Returns the time at which all is done."""
        self.tell(model.Added(units))
        for _ in range(200 * len(units) + 1000):
            if self.dealer.done:
                return self.now
            assert self.agenda, "it waits for nothing"
            self.now, _, action, arguments = heapq.heappop(self.agenda)
            action(*arguments)
        raise AssertionError("units go round for ever")

    # The dealer's side

    def hear(self, machine, event):
        if machine.lost:
            return
        if isinstance(event, model.Finished):
            machine.held.remove(event.unit)
            self.attempts.append((event.unit, machine.name))
        elif isinstance(event, GaveBack):
            machine.held -= set(event.units)
        self.tell(event)

    def tell(self, event):
        for command in self.dealer.handle(event):
            self.commands.append(command)
            if isinstance(command, Deal):
                machine = self.machines[command.machine]
                assert not (machine.lost or self.dealer.stopped)
                if command.units[0].failures:
                    if self.settled_before_retry is None:
                        self.settled_before_retry = len(self.settled)
                elif command.units[0] in self.suspects:
                    assert not machine.held
                self.suspects -= set(command.units)
                machine.held.update(command.units)
                self.at(self.latency / 2, self.take, machine, command.units)
            elif isinstance(command, TakeBack):
                self.at(self.latency / 2, self.give_back, self.machines[command.machine], command.blocks)
            elif isinstance(command, model.Settled):
                self.settled.append(command.unit)

    def lose(self, name, suspect=lambda block: False):
        machine = self.machines[name]
        machine.lost = True
        held = blocks(sorted(machine.held, key=lambda unit: unit.rank))
        suspects = list(filter(suspect, held))
        self.suspects.update(*suspects)
        self.tell(Left(name, suspects))

    # A machine's side

    def take(self, machine, units):
        machine.waiting += blocks(units)
        machine.waiting.sort(key=lambda block: (block[0].failures > 0, block[0].rank))
        self.start(machine)

    def give_back(self, machine, count):
        first = [block for block in machine.waiting if not block[0].failures][-count:]
        machine.waiting = [block for block in machine.waiting if block not in first]
        self.at(self.latency / 2, self.hear, machine, GaveBack(machine.name, [*itertools.chain(*first)]))

    def start(self, machine):
        while machine.waiting and len(machine.running) < machine.slots:
            if machine.running and any(
                block[0].exclusive or block[0].failures for block in (machine.waiting[0], machine.running[0])
            ):
                return
            machine.running.append(block := machine.waiting.pop(0))
            self.at(block[0].payload, self.finish, machine, block, 0)

    def finish(self, machine, block, place):
        self.at(
            self.latency / 2, self.hear, machine, model.Finished(block[place], self.outcome(block[place]))
        )
        if place + 1 < len(block):
            self.at(block[place + 1].payload, self.finish, machine, block, place + 1)
        else:
            machine.running.remove(block)
            self.start(machine)
