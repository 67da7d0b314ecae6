import random
from collections import Counter, defaultdict

import pytest

from outlast._scheduler import model
from outlast._scheduler.model import Outcome, Pool, Unit, Verdict
from outlast._scheduler.scheduler import Scheduler
from scheduler.fleet import Fleet


def units(seconds, known=True, **fields):
    return [Unit(each, rank, cost=each if known else 0.002, **fields) for rank, each in enumerate(seconds)]


@pytest.mark.parametrize("seed", range(150))
def test_every_unit_is_settled_once_whatever_comes_and_goes(seed):
    chance = random.Random(seed)
    machines = [
        (chance.choice([1, 2, 8]), chance.choice([0, 0, 3, 1000])) for _ in range(chance.randint(1, 5))
    ]
    work = units(
        [chance.choice([0.001, 0.1, 2]) for _ in range(chance.randint(1, 120))], chance.random() < 0.5
    )
    for unit in work:
        unit.retries, unit.exclusive = chance.randint(0, 2), unit.rank >= 108
        unit.group = unit.rank // 6 if unit.rank // 6 % 3 == seed % 4 else None

    def outcome(_):
        return Outcome.FAILED if chance.random() < 0.15 else Outcome.PASSED

    fleet = Fleet(machines, chance.choice([0, 0.05, 1]), outcome, retry_at_once=chance.random() < 0.3)
    lost = [name for name in list(fleet.machines)[1:] if chance.random() < 0.4]
    for name in lost:
        fleet.at(chance.uniform(0, 8), fleet.lose, name, lambda _: chance.random() < 0.5)
    fleet.run(work)

    assert sorted(unit.rank for unit in fleet.settled) == list(range(len(work)))
    where = defaultdict(list)
    for unit, name in fleet.attempts:
        where[unit].append(name)
    for unit in work:
        assert len(where[unit]) == unit.failures + (unit.verdict is Verdict.PASSED) <= unit.retries + 1
        assert unit.verdict is Verdict.PASSED or unit.failures == unit.retries + 1
        assert len(set(where[unit]) - set(lost)) <= 1, "a retry has left its machine"
    for group in {unit.group for unit in work} - {None} if not lost else ():
        assert len({where[unit][0] for unit in work if unit.group == group}) == 1


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize(
    ("seconds", "machines"),
    [
        ([0.5] * 1280, [(4, 0)] * 16),
        ([0.005] * 8000, [(4, 0)] * 2),
        ([1] * 900, [(16, 0), (1, 0), (1, 0)]),
        ([1] * 400, [(4, 0), (4, 20)]),
        ([1] * 100, [(4, 0), (4, 10_000)]),
    ],
    ids=["even", "quick", "unlike machines", "late", "never"],
)
def test_latency_and_unknown_times_cost_little(seconds, machines, known):
    taken = Fleet(machines, 0.05).run(units(seconds, known))
    capacity = sum(slots * max(taken - joins, 0) for slots, joins in machines)
    assert capacity <= 1.06 * sum(seconds)


def test_long_units_do_not_wait_behind_each_other_on_the_machine_that_joins_first():
    machines = [(4, 0.1 * number) for number in range(4)]
    assert Fleet(machines, 0.05).run(units([30] * 16 + [1] * 160)) < 42


def test_serial_units_are_spread_over_the_machines():
    assert Fleet([(8, 0)] * 4, 0.05).run(units([10] * 8, known=False, exclusive=True)) < 21


def test_neighbours_stay_together():
    fleet = Fleet([(4, 0)] * 4, 0.05)
    fleet.run(units([0.1] * 4000))
    machine_of = {unit.rank: name for unit, name in fleet.attempts}
    assert sum(machine_of[rank] != machine_of[rank + 1] for rank in range(3999)) < 200


@pytest.mark.parametrize("at_once", [False, True])
def test_retries_wait_for_the_first_attempts_unless_told(at_once):
    work = units([1] * 20, retries=1)
    fleet = Fleet(
        [(1, 0)] * 2, 0, lambda unit: Outcome.PASSED if unit.rank else Outcome.FAILED, retry_at_once=at_once
    )
    fleet.run(work)
    assert fleet.settled_before_retry == (0 if at_once else 19)


def test_retries_are_limited_over_all_machines_and_a_stop_leaves_failures_standing():
    fleet = Fleet([(2, 0)] * 2, 0, lambda _: Outcome.FAILED, retries_in_all=3)
    fleet.run(units([1] * 10, retries=5))
    assert len(fleet.attempts) == 13

    fleet = Fleet([(1, 0)] * 2, 0, lambda _: Outcome.FAILED)
    fleet.at(1.5, fleet.tell, model.Stopped())
    fleet.run(work := units([1] * 40, retries=5))
    assert Counter(unit.verdict for unit in work)[Verdict.FAILED] == len(fleet.attempts) < 40


def test_a_scheduler_lets_go_of_the_last_units_in_its_queue():
    work = units([1] * 6)
    work[3].group = work[4].group = "g"
    work[5].exclusive = True
    scheduler = Scheduler({"": Pool(1)})
    (start,) = scheduler.handle(model.Added(work))
    assert scheduler.handle(model.Withdrawn(0)) == []
    assert scheduler.handle(model.Withdrawn(2)) == [
        model.Settled(unit, Verdict.DEFERRED) for unit in work[3:]
    ]
    scheduler.handle(model.Finished(work[0], Outcome.PASSED))
    assert scheduler.handle(model.Released(start.lease))[0].lease.units == [work[1]]
