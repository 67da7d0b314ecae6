"""Splitting the suite into parts, and saying in the JUnit file which part this is."""

import hashlib
import heapq
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import pytest

from outlast._junit import reader
from outlast._junit.shard_record import ShardRecord
from outlast._pytest.compat import junit
from outlast._pytest.engine.collect.markers import read_tests
from outlast._pytest.engine.settings import Settings
from outlast._system.quantities import Shard

_OVERHEAD = 0.001  # seconds that a test costs besides its own time, which JUnit often rounds to nothing


def keep_shard(config: pytest.Config, items: list[pytest.Item], settings: Settings, shard: Shard) -> None:
    blocks = [str(test.group or test.item.nodeid) for test in read_tests(items, settings)]
    seconds: dict[str, list[float | None]] = defaultdict(list)
    if settings.timings:
        timings = read_timings(settings.timings)
        for block, item in zip(blocks, items, strict=True):
            seconds[block].append(timings.get(junit.names_of(item)))
    part_of = by_time(seconds, shard.parts) or by_hash(blocks, shard.parts)
    parts = [(item, part_of[block]) for block, item in zip(blocks, items, strict=True)]
    items[:] = [item for item, part in parts if part == shard.number]
    if others := [item for item, part in parts if part != shard.number]:
        config.hook.pytest_deselected(items=others)
    if junit.is_written(config):
        collection = _digest(item.nodeid for item, _ in parts)
        split = _digest(f"{item.nodeid} {part}" for item, part in parts)
        config.pluginmanager.register(_Recorder(shard, collection, split))


def read_timings(path: Path) -> dict[tuple[str, str], float]:
    """The seconds that each test took in an earlier run's JUnit file, by class name and name."""
    try:
        cases = reader.read(path).cases
    except reader.Unusable as problem:
        # No falling back to hashes: a shard that split the suite in another way than the rest would lose tests.
        raise pytest.UsageError(f"--outlast-timings: {path}: {problem}") from None
    # A test that fails and then errs in its teardown has two testcases, and the longer counts.
    return {
        (case.classname, case.name): case.seconds for case in sorted(cases, key=lambda case: case.seconds)
    }


def by_hash(blocks: Iterable[str], parts: int) -> dict[str, int]:
    """Gives each test, or group of tests, a part that depends on nothing but its own id.

    Dealing tests out in turn would give more equal parts, but one machine that collects a test more than the
    others, for a second GPU say, would shift every later test and silently lose some.
    """
    return {
        block: int.from_bytes(hashlib.sha256(block.encode(errors="replace")).digest()[:8]) % parts + 1
        for block in blocks
    }


def by_time(seconds: Mapping[str, Sequence[float | None]], parts: int) -> dict[str, int]:
    """Gives each test, or group of tests, a part, so that the parts take equally long.

    `seconds` has the time of each test of each block, or None for a new test. If all are new, the result is empty.
    The order of collection plays no role, since it may be random.
    """
    known = [each for block in seconds.values() for each in block if each is not None]
    if not known:
        return {}
    mean = statistics.fmean(known)
    costs = {
        block: sum(sorted((mean if each is None else each) + _OVERHEAD for each in times))
        for block, times in seconds.items()
    }
    # New tests go first, so that every part gets as many: their times are a guess. Then the longest go first.
    order = sorted(costs, key=lambda block: (set(seconds[block]) != {None}, -costs[block], block))
    loads = [(0.0, part + 1) for part in range(min(parts, len(order)))]
    part_of = {}
    for block in order:
        load, part_of[block] = loads[0]
        heapq.heapreplace(loads, (load + costs[block], part_of[block]))
    return part_of


def _digest(lines: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(sorted(lines)).encode(errors="backslashreplace")).hexdigest()[:16]


class _Recorder:
    """Writes the shard's record to the JUnit file. It is a plugin, so that a run in one process is recorded too."""

    def __init__(self, shard: Shard, collection: str, split: str) -> None:
        self._identity = (shard.number, shard.parts, collection, split)
        self._decided: set[str] = set()
        self._finished: set[str] = set()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # Under --setup-plan and --setup-only, a test is set up and torn down without ever being called.
        if report.when == "call" or not report.passed:
            self._decided.add(report.nodeid)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._finished.add(nodeid)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        tests = {item.nodeid for item in session.items}
        record = ShardRecord(*self._identity, len(tests), len(tests & self._decided & self._finished))
        for pair in record.properties().items():
            junit.Writer(session.config).add_suite_property(*pair)
