"""From tests to the scheduler's units: their order, groups, budgets and the number of workers."""

import heapq
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import psutil

from outlast._ledger.history import Known
from outlast._pytest.engine.model import UNKNOWN_SECONDS, Test
from outlast._pytest.engine.schedule import ordering
from outlast._pytest.engine.schedule.device_needs import DevicePlan, DeviceSet
from outlast._pytest.engine.settings import Settings
from outlast._pytest.ipc.channel import QUEUE_SIZE
from outlast._scheduler.model import Lease, Pool, Unit
from outlast._system import machine

_LEAST_WORKER_MEMORY = 256 << 20


@dataclass(frozen=True)
class Plan:
    units: list[Unit[Test]]
    pool: Pool
    max_rss: int
    vram_limit: Callable[[Lease[Test]], float]


def count_workers(settings: Settings, tests: int, devices: DeviceSet) -> int:
    usable = int(min(tests, devices.most_slots))
    if settings.jobs:
        return max(min(settings.jobs, usable), 1)
    # At worst a worker ends up with its own copy of all that collection built.
    each = max(psutil.Process().memory_info().rss, _LEAST_WORKER_MEMORY)
    memory = settings.resources.get("memory", machine.memory().available)
    most = min(machine.usable_cpus(), memory // each, devices.most_workers, usable, settings.limits.most_jobs)
    return int(max(most, 1))


def make_plan(
    tests: list[Test],
    settings: Settings,
    jobs: int,
    known: Mapping[str, Known],
    may_reorder: bool,
    devices: DeviceSet,
) -> Plan:
    available = machine.memory().available
    budget = {"cpu": machine.usable_cpus(), "memory": available, **settings.resources}
    if known:
        _learn_memory(tests, known, jobs, budget["memory"])
    on_devices = DevicePlan(Pool(jobs, budget, longest_lease=QUEUE_SIZE), devices, settings)
    on_devices.set_needs(tests, known)
    units = make_order(tests, settings, jobs, known, may_reorder)
    return Plan(units, on_devices.pool, settings.max_rss or available // jobs, on_devices.vram_limit)


def make_order(
    tests: list[Test], settings: Settings, jobs: int, known: Mapping[str, Known], may_reorder: bool
) -> list[Unit[Test]]:
    for test in tests:
        if known and (past := known.get(test.key)):
            test.seconds, test.failed_last_time = max(past.seconds, UNKNOWN_SECONDS), past.failed
    # One worker keeps to the collected order, unless a test between two members would end their lease or worker.
    gather = (
        jobs > 1
        or bool(settings.stress)
        or (any(test.fresh or test.needs for test in tests) and not settings.stepwise)
    )
    blocks = _blocks(tests, gather)
    if jobs > 1:
        # Ranks take the places of warm workers, and wait for several slots at once. So they go together.
        blocks.sort(key=lambda block: block[0].ranks)
    if may_reorder and jobs > 1 and known:
        blocks = ordering.urgent_first(blocks, jobs)
    if not settings.stepwise:
        blocks.sort(key=lambda block: block[0].serial != (settings.serial == "before"))
    ordered = [test for block in blocks for test in block]
    if not settings.recycle_given:
        _mark_open_groups(ordered)
    return [
        Unit(
            payload=test,
            rank=rank,
            pool="",
            needs=test.needs,
            exclusive=test.serial,
            group=test.group,
            cost=test.seconds,
            retries=test.retries,
            processes=test.ranks,
        )
        for rank, test in enumerate(ordered)
    ]


def _mark_open_groups(ordered: Sequence[Test]) -> None:
    """Marks each test after which some group has members to come. With one worker, groups may interleave."""
    last = {test.group: test for test in ordered if test.group is not None}
    if not last:
        return
    begun: set[Hashable] = set()
    for test in ordered:
        if test.group is not None:
            (begun.discard if last[test.group] is test else begun.add)(test.group)
        test.group_goes_on = bool(begun)


def _learn_memory(tests: Sequence[Test], known: Mapping[str, Known], jobs: int, memory: float) -> None:
    remembered = [(test, known[test.key]) for test in tests if test.key in known]
    # Tests share a lease only if their needs are equal, so needs are learned only where they matter, and coarsely.
    stated = [test.needs["memory"] for test in tests if "memory" in test.needs]
    if jobs == 1 or sum(heapq.nlargest(jobs, [*stated, *(past.peak for _, past in remembered)])) <= memory:
        return
    step = max(memory / (32 * jobs), 1)
    for test, past in remembered:
        if past.peak > step and "memory" not in test.needs:
            test.needs = {**test.needs, "memory": math.ceil(past.peak / step) * step}


def _blocks(tests: Sequence[Test], gather: bool) -> list[list[Test]]:
    """Splits tests into blocks: a single test, or a whole group. Each member gets all that any of them needs."""
    blocks: list[list[Test]] = []
    groups: dict[Hashable, list[Test]] = {}
    for test in tests:
        block = [] if test.group is None else groups.setdefault(test.group, [])
        if not block:
            blocks.append(block)
        block.append(test)
    for members in groups.values():
        serial = any(test.serial for test in members)
        needs: dict[str, float] = {}
        for name, amount in (need for test in members for need in test.needs.items()):
            needs[name] = max(needs.get(name, 0), amount)
        for test in members:
            test.serial, test.needs = serial, needs
    return blocks if gather else [[test] for test in tests]
