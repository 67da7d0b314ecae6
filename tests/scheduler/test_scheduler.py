import pytest

from outlast._scheduler.model import (
    Added,
    Adopted,
    Again,
    Breaker,
    Finished,
    Outcome,
    Pool,
    Recall,
    Released,
    Requeued,
    Returned,
    Settled,
    Start,
    Stopped,
    Strained,
    Tripped,
    Unit,
    Verdict,
)
from outlast._scheduler.scheduler import Scheduler, Stalled
from scheduler.simulation import Simulation
from seeds import seeded


def any_amounts(random):
    return {name: random.randint(1, 6) for name in ("cpu", "vram") if random.random() < 0.5}


def any_pool(random):
    machine, longest_lease = random.choice(["here", "there"]), random.choice([1, 3, 100])
    devices = random.choices("xyz", k=random.choice([0, 0, 1, 2, 3]))
    budgets = {device: any_amounts(random) for device in devices}
    return Pool(random.randint(1, 5), any_amounts(random), machine, longest_lease, devices, budgets)


def any_unit(random, rank):
    unit = Unit(rank, rank, "a")
    if random.random() < 0.5:
        unit.pool = random.choice("ab")
        unit.needs = any_amounts(random)
        unit.exclusive = random.randint(0, 5) == 0
        unit.rungs, unit.retries = random.randint(1, 2), random.randint(0, 2)
        unit.breaker = random.choice([None, Breaker("engine", 2, rank)])
    return unit


def test_invariants_hold_after_every_step():
    outcomes = [Outcome.PASSED] * 5 + list(Outcome)
    for random in seeded(400):
        pools = {name: any_pool(random) for name in "ab"}
        units = [any_unit(random, rank) for rank in range(random.randint(0, 25))]
        retry_at_once, troubles = random.random() < 0.5, random.choice([(), (Strained, Stopped)])
        Simulation(pools, units, random, retry_at_once, outcomes, troubles).run()


def test_one_slot_runs_in_rank_order():
    pool = Pool(1, {"cpu": 4}, longest_lease=7)
    for random in seeded(100):
        units = [Unit(rank, rank, needs=any_amounts(random)) for rank in range(random.randint(0, 30))]
        assert Simulation({"": pool}, units, random, outcomes=[Outcome.PASSED]).run().started == units


def leases(commands):
    return [command.lease for command in commands if isinstance(command, Start)]


def payloads(commands):
    return [[unit.payload for unit in lease.units] for lease in leases(commands)]


def complete(scheduler, lease, outcome=Outcome.PASSED):
    commands = [command for unit in lease.units for command in scheduler.handle(Finished(unit, outcome))]
    return commands + scheduler.handle(Released(lease))


@pytest.mark.parametrize("large", [{"needs": {"vram": 4}}, {"exclusive": True}, {"needs": {"vram": 9}}])
def test_a_large_request_is_not_starved(large):
    units = [Unit(rank, rank, needs={"vram": 1}) for rank in range(50)]
    units[2] = Unit(2, 2, **large)
    scheduler = Scheduler({"": Pool(4, {"vram": 4})})
    first, second = leases(scheduler.handle(Added(units)))
    assert not leases(complete(scheduler, first))
    assert payloads(complete(scheduler, second)) == [[2]]


def two_devices(slots, x=8, y=8, **more):
    return Pool(slots, devices="xy", device_budgets={"x": {"vram": x}, "y": {"vram": y}}, **more)


@pytest.mark.parametrize(
    ("pool", "need", "slots"),
    [
        (two_devices(6), 6, [0, 1]),
        (two_devices(6), 4, [0, 1, 2, 3]),
        (two_devices(6, x=4, y=16), 6, [1, 3]),
        (two_devices(6, x=4), 9, [1]),
        (two_devices(6, budget={"vram": 8}), 6, [0]),
        (Pool(6, devices="xxy", device_budgets={"x": {"vram": 8}, "y": {"vram": 8}}), 6, [0, 2]),
    ],
)
def test_each_device_is_filled_to_its_own_budget(pool, need, slots):
    units = [Unit(rank, rank, needs={"vram": need}) for rank in range(9)]
    assert [lease.slot for lease in leases(Scheduler({"": pool}).handle(Added(units)))] == slots


def test_a_large_request_drains_one_device_while_the_other_goes_on():
    for random in seeded(50):
        units = [Unit(rank, rank, needs={"vram": 8 if rank == 6 else 2}) for rank in range(200)]
        scheduler = Scheduler({"": two_devices(8)})
        running = leases(scheduler.handle(Added(units)))
        assert len(running) == 7
        while not any(units[6] in lease.units for lease in running):
            started = leases(complete(scheduler, running.pop(random.randrange(len(running)))))
            assert all(lease.slot % 2 or units[6] in lease.units for lease in started)
            running += started


def test_a_large_group_does_not_ride_behind_other_units():
    units = [Unit(rank, rank, group="g" if rank > 2 else None) for rank in range(30)]
    assert payloads(Scheduler({"": Pool(1, longest_lease=9)}).handle(Added(units))) == [[0, 1, 2]]


def test_a_unit_passes_one_that_waits_for_something_else():
    units = [Unit(0, 0, needs={"vram": 6}), Unit(1, 1, needs={"vram": 6}), Unit(2, 2, needs={"fpga": 1})]
    assert payloads(Scheduler({"": Pool(3, {"vram": 8})}).handle(Added(units))) == [[0], [2]]


def test_fractions_fill_a_budget():
    units = [Unit(rank, rank, needs={"gpu": 0.1}) for rank in range(4)]
    assert len(leases(Scheduler({"": Pool(9, {"gpu": 0.3})}).handle(Added(units)))) == 3


def test_an_idle_slot_gets_work_taken_back_from_a_slow_one():
    units = [Unit(rank, rank) for rank in range(40)]
    scheduler = Scheduler({"": Pool(2, longest_lease=100)})
    slow, quick = leases(scheduler.handle(Added(units)))
    while not isinstance((commands := complete(scheduler, quick))[-1], Recall):
        (quick,) = leases(commands)
    assert commands[-1].lease is slow
    assert payloads(scheduler.handle(Returned(slow, slow.units[1:])))[0][0] == 1


def test_a_group_stays_in_one_lease():
    units = [Unit(rank, rank, group=rank // 6) for rank in range(12)]
    commands = Scheduler({"": Pool(2, longest_lease=2)}).handle(Added(units))
    assert payloads(commands) == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11]]


@pytest.mark.parametrize(("at_once", "order"), [(False, ["b", "a"]), (True, ["a", "b"])])
def test_a_retry_waits_for_the_end_unless_it_is_urgent(at_once, order):
    scheduler = Scheduler({"": Pool(1)}, retry_at_once=at_once)
    (lease,) = leases(scheduler.handle(Added([Unit("a", 0, retries=1), Unit("b", 1)])))
    (second,) = leases(complete(scheduler, lease, Outcome.FAILED))
    (third,) = leases(complete(scheduler, second))
    assert [second.units[0].payload, third.units[0].payload] == order


def test_a_retry_that_a_stop_prevents_leaves_the_failure():
    unit = Unit("a", 0, retries=1)
    scheduler = Scheduler({"": Pool(1)})
    scheduler.handle(Added([unit]))
    scheduler.handle(Finished(unit, Outcome.FAILED))
    assert scheduler.handle(Stopped()) == [Settled(unit, Verdict.FAILED)]


@pytest.mark.parametrize(
    ("outcome", "rungs"), [(Outcome.TIMEOUT, [2]), (Outcome.FAILED, []), (Outcome.LOST, [])]
)
def test_only_a_timeout_moves_down_the_ladder(outcome, rungs):
    scheduler = Scheduler({"": Pool(1)})
    (lease,) = leases(scheduler.handle(Added([Unit("a", 0, rungs=2)])))
    assert [each.units[0].rung for each in leases(complete(scheduler, lease, outcome))] == rungs


def test_the_breaker_counts_distinct_members_in_a_row():
    members = ["a", "b", "c", "c", "d", "e"]
    units = [Unit(member, rank, breaker=Breaker("engine", 2, member)) for rank, member in enumerate(members)]
    scheduler = Scheduler({"": Pool(1)})
    commands = scheduler.handle(Added(units))
    for outcome in [Outcome.FAILED, Outcome.PASSED, Outcome.FAILED, Outcome.FAILED, Outcome.FAILED]:
        assert not any(isinstance(command, Tripped) for command in commands)
        commands = complete(scheduler, *leases(commands), outcome)
    assert Tripped(units[4].breaker) in commands
    assert units[5].verdict is Verdict.DEFERRED and scheduler.done


def test_adopted_units_count_against_the_limit():
    scheduler = Scheduler({"": Pool(1)})
    adopted = [leases(scheduler.handle(Adopted(Unit(name, 0))))[0] for name in "ab"]
    assert not scheduler.handle(Added([Unit("c", 1)]))
    assert not leases(complete(scheduler, adopted[0]))
    assert payloads(complete(scheduler, adopted[1])) == [["c"]]


def test_a_strained_machine_runs_one_unit_at_a_time():
    scheduler = Scheduler({"": Pool(3, longest_lease=9)})
    scheduler.handle(Strained(True))
    assert payloads(scheduler.handle(Added([Unit(rank, rank) for rank in range(30)]))) == [[0]]
    assert len(leases(scheduler.handle(Strained(False)))) == 2


def test_waiting_for_ever_is_an_error():
    with pytest.raises(Stalled):
        Scheduler({"": Pool(0)}).handle(Added([Unit("a", 0)]))


def test_the_scheduler_says_whether_and_why_an_attempt_was_not_the_last():
    unit = Unit("a", 0, rungs=2, retries=1)
    scheduler = Scheduler({"": Pool(1)})
    commands, said = scheduler.handle(Added([unit])), []
    for outcome in [Outcome.TIMEOUT, Outcome.TIMEOUT, Outcome.FAILED]:
        commands = complete(scheduler, *leases(commands), outcome)
        said.append(commands[0])
    assert said == [
        Requeued(unit, Again.NEXT_RUNG),
        Requeued(unit, Again.RETRY),
        Settled(unit, Verdict.FAILED),
    ]


def test_a_failure_that_is_not_retryable_is_final():
    unit = Unit("a", 0, retries=3)
    scheduler = Scheduler({"": Pool(1)})
    scheduler.handle(Added([unit]))
    assert scheduler.handle(Finished(unit, Outcome.FAILED, retryable=False)) == [
        Settled(unit, Verdict.FAILED)
    ]


@pytest.mark.parametrize(
    ("outcome", "verdict", "rung"),
    [(Outcome.TIMEOUT, Verdict.DEFERRED, 2), (Outcome.FAILED, Verdict.FAILED, 1)],
)
def test_a_last_attempt_is_weighed_but_not_followed(outcome, verdict, rung):
    unit = Unit("a", 0, rungs=2, retries=3)
    scheduler = Scheduler({"": Pool(1)})
    scheduler.handle(Added([unit]))
    assert scheduler.handle(Finished(unit, outcome, last=True)) == [Settled(unit, verdict)]
    assert unit.rung == rung


def test_retries_run_out_for_all_units_together():
    units = [Unit(rank, rank, retries=1) for rank in range(3)]
    scheduler = Scheduler({"": Pool(3)}, retries_in_all=2)
    scheduler.handle(Added(units))
    said = [type(scheduler.handle(Finished(unit, Outcome.FAILED))[0]) for unit in units]
    assert said == [Requeued, Requeued, Settled]


@pytest.mark.parametrize(
    ("second", "why"),
    [
        ({"needs": {"vram": 6}}, "b waits for {'vram': 6}"),
        ({"exclusive": True}, "b waits to run alone"),
        ({}, "nothing is queued"),
    ],
)
def test_the_log_says_why_a_slot_is_idle(second, why):
    lines = []
    scheduler = Scheduler({"gpu": Pool(3, {"vram": 8})}, log=lines.append)
    scheduler.handle(Added([Unit("a", 0, "gpu", needs={"vram": 6}), Unit("b", 1, "gpu", **second)]))
    assert lines[:2] == ["Added units=[a and 1 more]", "  -> Start lease=(gpu slot 0: [a] {'vram': 6})"]
    assert lines[-1].startswith("  idle: ") and lines[-1].endswith(f"of the gpu slots, since {why}")
