"""Units that start several processes together."""

from random import Random

import pytest

from outlast._scheduler.model import Added, Finished, Outcome, Pool, Released, Start, Stopped, Strained, Unit
from outlast._scheduler.scheduler import Scheduler
from scheduler.simulation import Simulation


def started(commands):
    return [command.lease for command in commands if isinstance(command, Start)]


@pytest.mark.parametrize("seed", range(5))
def test_all_end_and_no_slot_device_or_budget_is_overdrawn(seed):
    random = Random(seed)
    for _ in range(60):
        devices = random.choice([(), "ab", "abcd", "aab"])
        budgets = {device: {"vram": random.choice([2, 4])} for device in devices}
        pool = Pool(
            random.randint(1, 6), {"memory": 6}, longest_lease=4, devices=devices, device_budgets=budgets
        )
        units = [
            Unit(
                rank,
                rank,
                needs={name: random.randint(1, 3) for name in ("memory", "vram") if random.random() < 0.4},
                processes=random.choice([0, 0, 0, 1, 2, 2, 3, 8]),
                retries=random.randint(0, 1),
            )
            for rank in range(20)
        ]
        Simulation({"": pool}, units, random, troubles=[Strained] * 9 + [Stopped]).run()


def test_later_units_do_not_take_the_slots_that_it_waits_for():
    scheduler = Scheduler({"": Pool(3)})
    units = [Unit(rank, rank, processes=2 if rank == 2 else 0) for rank in range(6)]
    first, _ = started(scheduler.handle(Added(units)))
    scheduler.handle(Finished(units[0], Outcome.PASSED))
    (wide,) = started(scheduler.handle(Released(first)))
    assert wide.units == [units[2]] and not wide.exclusive and [wide.slot, *wide.other_slots] == [0, 2]


@pytest.mark.parametrize(("processes", "memory", "is_alone"), [(2, 3, False), (2, 4, True), (5, 0, True)])
def test_it_runs_alone_only_if_it_could_never_fit(processes, memory, is_alone):
    unit = Unit(0, 0, needs={"memory": memory}, processes=processes)
    (lease,) = started(Scheduler({"": Pool(4, {"memory": 6})}).handle(Added([unit])))
    assert lease.exclusive == is_alone
