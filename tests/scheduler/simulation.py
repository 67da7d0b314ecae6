"""A simulated executor that takes random steps and checks the scheduler's invariants after each."""

from collections import Counter, deque

from outlast._scheduler.model import (
    Added,
    Finished,
    Outcome,
    Recall,
    Released,
    Returned,
    Settled,
    Start,
    Stopped,
    Strained,
)
from outlast._scheduler.scheduler import Scheduler


class Simulation:
    def __init__(self, pools, units, random, retry_at_once=False, outcomes=tuple(Outcome), troubles=()):
        self.pools, self.units, self.random = pools, units, random
        self.outcomes, self.troubles = outcomes, troubles
        self.scheduler = Scheduler(pools, retry_at_once=retry_at_once)
        self.unstarted = {}  # by live lease
        self.running = {}  # unit: its lease, which may already be released
        self.recalls = deque()
        self.settled = {}
        self.attempts = Counter()
        self.started = []
        self.stopped = False

    def run(self):
        self.tell(Added(self.units))
        for _ in range(100_000):
            if self.scheduler.done:
                break
            self.step()
        assert self.scheduler.done and not self.unstarted and not self.running
        for unit in self.units:
            assert unit in self.settled or (self.stopped and not unit.failures)
            assert self.attempts[unit] <= unit.rungs * (1 + unit.retries)
        return self

    def step(self):
        if self.troubles and self.random.random() < 0.03:
            trouble = self.random.choice(self.troubles)
            self.stopped |= trouble is Stopped
            self.tell(Stopped() if trouble is Stopped else Strained(self.random.random() < 0.5))
        elif self.recalls and self.random.random() < 0.7:
            self.answer(self.recalls.popleft())
        else:
            self.advance(self.random.choice([*self.unstarted, *self.running.values()]))

    def answer(self, recall):
        queue = self.unstarted.get(recall.lease)
        if queue is not None:
            returned = list(queue)[0 if recall.everything else 1 :]
            for _ in returned:
                queue.pop()
            self.tell(Returned(recall.lease, returned))

    def advance(self, lease):
        unit = next((unit for unit, its in self.running.items() if its is lease), None)
        queue = self.unstarted.get(lease)
        leaves_early = queue is not None and self.random.random() < 0.1
        if leaves_early or (unit is None and not queue):
            self.tell(Released(lease, list(self.unstarted.pop(lease))))
        elif unit is not None:
            del self.running[unit]
            self.tell(Finished(unit, self.random.choice(self.outcomes)))
        else:
            unit = queue.popleft()
            self.running[unit] = lease
            self.attempts[unit] += 1
            self.started.append(unit)

    def tell(self, event):
        for command in self.scheduler.handle(event):
            if isinstance(command, Start):
                self.check_start(command.lease)
                self.unstarted[command.lease] = deque(command.lease.units)
            elif isinstance(command, Recall):
                self.recalls.append(command)
            elif isinstance(command, Settled):
                assert command.unit not in self.settled, "settled twice"
                assert command.unit not in self.running
                self.settled[command.unit] = command.verdict
        self.check_leases()

    def check_start(self, lease):
        assert not self.stopped, "started after a stop"
        leased = {unit for queue in self.unstarted.values() for unit in queue} | set(self.running)
        pool = self.pools[lease.pool]
        for unit in lease.units:
            assert unit not in leased and unit not in self.settled
            assert lease.quiet == bool(unit.failures)
            if unit.processes > 1:
                self.check_processes(lease, pool)
                continue
            oversized = any(amount > pool.budget.get(name, amount) for name, amount in unit.needs.items())
            devices = [pool.device_budgets.get(pool.device_of(slot), {}) for slot in range(pool.slots)]
            roomy = [
                all(need <= each.get(name, need) for name, need in unit.needs.items()) for each in devices
            ]
            assert roomy[lease.slot] or not any(roomy) or oversized, "a larger device would have held it"
            oversized |= not any(roomy)
            assert lease.exclusive == (unit.exclusive or oversized or lease.quiet)

    def check_processes(self, lease, pool):
        (unit,) = lease.units
        if not lease.exclusive:
            assert not unit.exclusive and len(lease.other_slots) == unit.processes - 1
            devices = {pool.device_of(slot) for slot in (lease.slot, *lease.other_slots)}
            assert len(devices) == (unit.processes if pool.devices else 1)

    def check_leases(self):
        leases = list(self.unstarted)
        assert len(leases) == 1 or not any(lease.quiet for lease in leases)
        for name, pool in self.pools.items():
            own = [lease for lease in leases if lease.pool == name]
            held = [(slot, lease) for lease in own for slot in (lease.slot, *lease.other_slots)]
            assert len({slot for slot, _ in held}) == len(held)
            assert all(0 <= slot < pool.slots for slot, _ in held)
            budgets = [(pool.budget, [lease for _, lease in held])] + [
                (budget, [lease for slot, lease in held if pool.device_of(slot) == device])
                for device, budget in pool.device_budgets.items()
            ]
            for budget, sharing in budgets:
                for resource, limit in budget.items():
                    needs = [max(unit.needs.get(resource, 0) for unit in lease.units) for lease in sharing]
                    assert len(held) == 1 or sum(needs) <= limit
            neighbours = [lease for lease in leases if self.pools[lease.pool].machine == pool.machine]
            assert len(neighbours) == 1 or not any(lease.exclusive for lease in neighbours)
