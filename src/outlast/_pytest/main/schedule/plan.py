"""From collected items to the core's units: markers, groups, budgets and the number of workers. Main process."""

import heapq
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import psutil
import pytest

from outlast._ledger.history import Known
from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.ipc import channel as berth
from outlast._pytest.main.schedule import ordering
from outlast._pytest.main.settings import Settings, parse_count
from outlast._scheduler.model import NOTHING, Pool, Unit
from outlast._system import machine
from outlast._system.quantities import parse_amount, parse_duration

_MARKERS = frozenset(("outlast", "serial", "forked", "timeout", "flaky", "xdist_group"))
_LEAST_WORKER_MEMORY = 256 << 20
_UNKNOWN_SECONDS = 0.002  # the ledger keeps no time for quick tests


@dataclass(eq=False, slots=True)
class Test:
    __test__ = False

    item: pytest.Item
    index: int  # in `session.items`
    key: str  # the node id, made unique
    timeout: float
    retries: int
    serial: bool = False
    fresh: bool = False
    group: Hashable | None = None
    needs: Mapping[str, float] = field(default_factory=lambda: NOTHING)
    seconds: float = _UNKNOWN_SECONDS  # expected
    failed_last_time: bool = False


@dataclass(frozen=True)
class Plan:
    units: list[Unit[Test]]
    pool: Pool
    max_rss: int


def read_tests(
    items: Sequence[pytest.Item], settings: Settings, adapters: Iterable[Adapter] = ()
) -> list[Test]:
    tests = []
    seen: Counter[str] = Counter()
    for index, item in enumerate(items):
        nodeid = item.nodeid
        seen[nodeid] += 1
        key = nodeid if seen[nodeid] == 1 else f"{nodeid} #{seen[nodeid]}"
        test = Test(item, index, key, settings.timeout, settings.retries)
        if settings.keep_together != "none":
            test.group = _natural_group(item, settings.keep_together)
        # The closest marker comes last and wins, argument by argument.
        for marker in reversed([marker for marker in item.iter_markers() if marker.name in _MARKERS]):
            try:
                _apply(marker, test)
            except (ValueError, TypeError) as error:
                raise pytest.UsageError(f"{nodeid}: marker {marker.name}: {error}") from None
        if (forced := settings.limits.forced_retries) is not None:
            test.retries = forced
        if any(map(item.path.is_relative_to, settings.limits.never_retried)):
            test.retries = 0
        for adapter in adapters:
            test.serial |= adapter.wants_the_machine(item)
        tests.append(test)
    return tests


def _natural_group(item: pytest.Item, keep_together: str) -> str | None:
    if keep_together != "module" and (holder := item.getparent(pytest.Class)):
        return holder.nodeid
    return None if keep_together == "class" else item.nodeid.partition("::")[0]


def _apply(marker: pytest.Mark, test: Test) -> None:
    def argument(name: str, default: object) -> Any:
        return marker.args[0] if marker.args else marker.kwargs.get(name, default)

    match marker.name:
        case "outlast":
            if marker.args:
                raise ValueError("its arguments must be given by name")
            for name, value in marker.kwargs.items():
                _set(test, name, value)
        case "serial":
            test.serial = True
        case "forked":
            test.fresh = True
        case "timeout":
            _set(test, "timeout", argument("timeout", None))
        case "xdist_group":
            _set(test, "group", argument("name", "default"))
        case "flaky" if not test.item.config.pluginmanager.has_plugin(
            "flaky"
        ):  # which has a marker of that name
            _set(test, "retries", argument("reruns", 1))


def _set(test: Test, name: str, value: object) -> None:
    if name not in ("serial", "fresh", "timeout", "retries", "group", "needs"):
        raise ValueError(
            f"unknown argument {name!r}; it takes serial, timeout, retries, fresh, group and needs"
        )
    if value is None:
        return
    if name in ("serial", "fresh"):
        setattr(test, name, bool(value))
    elif name == "timeout":
        test.timeout = parse_duration(f"{value:f}" if isinstance(value, float) else str(value))
    elif name == "retries":
        test.retries = parse_count(str(value))
    elif name == "group":
        test.group = ("named", str(value))
    elif isinstance(value, Mapping):
        test.needs = {**test.needs, **{str(resource): parse_amount(each) for resource, each in value.items()}}
    else:
        raise ValueError(f"needs is {value!r}, not a mapping such as {{'vram': '6GiB'}}")


def count_workers(settings: Settings, tests: int) -> int:
    if settings.jobs:
        return max(min(settings.jobs, tests), 1)
    # At worst a worker ends up with its own copy of all that collection built.
    each = max(psutil.Process().memory_info().rss, _LEAST_WORKER_MEMORY)
    memory = settings.resources.get("memory", machine.memory().available)
    return max(min(machine.usable_cpus(), int(memory // each), tests), 1)


def make_plan(
    tests: list[Test], settings: Settings, jobs: int, known: Mapping[str, Known], may_reorder: bool
) -> Plan:
    available = machine.memory().available
    budget = {"cpu": machine.usable_cpus(), "memory": available, **settings.resources}
    if known:
        _learn(tests, known, jobs, budget["memory"])
    # One worker keeps to the collected order, unless a test between two members would end their lease or worker.
    gather = jobs > 1 or (any(test.fresh or test.needs for test in tests) and not settings.stepwise)
    blocks = _blocks(tests, gather)
    if may_reorder and jobs > 1 and known:
        blocks = ordering.urgent_first(blocks, jobs)
    if not settings.stepwise:
        blocks.sort(key=lambda block: block[0].serial != (settings.serial == "before"))
    ordered = (test for block in blocks for test in block)
    units = [
        Unit(test, rank, "", test.needs, test.serial, (), test.group, test.seconds, retries=test.retries)
        for rank, test in enumerate(ordered)
    ]
    return Plan(
        units, Pool(jobs, budget, longest_lease=berth.MOST_ORDERS), settings.max_rss or available // jobs
    )


def _learn(tests: Sequence[Test], known: Mapping[str, Known], jobs: int, memory: float) -> None:
    remembered = [(test, known[test.key]) for test in tests if test.key in known]
    for test, past in remembered:
        test.seconds, test.failed_last_time = max(past.seconds, _UNKNOWN_SECONDS), past.failed
    # Tests share a lease only if their needs are equal, so needs are learned only where they matter, and coarsely.
    stated = [test.needs["memory"] for test in tests if "memory" in test.needs]
    if jobs == 1 or sum(heapq.nlargest(jobs, [*stated, *(past.peak for _, past in remembered)])) <= memory:
        return
    step = max(memory / (32 * jobs), 1)
    for test, past in remembered:
        if past.peak > step and "memory" not in test.needs:
            test.needs = {**test.needs, "memory": math.ceil(past.peak / step) * step}


def _blocks(tests: Sequence[Test], gather: bool) -> list[list[Test]]:
    """Each test alone, but a group together at the place of its first member, asking for all that any needs."""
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
