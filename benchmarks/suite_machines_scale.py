"""Where the main process becomes the limit: 256 machines that answer at once, and 1,000,000 tests.

Only the engines and agents are fake. Their messages are encoded and decoded, and go through the real machine pool,
controller and dealer. The second row adds all that a real run does with each result.
"""

import collections
import os
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks.measure import Row, repeated
from benchmarks.suites import last_line, make_suite, run_pytest
from outlast._pytest.common import heap
from outlast._pytest.engine import agent_messages as m
from outlast._pytest.engine import events as ev
from outlast._pytest.engine.model import Attempt, Test
from outlast._pytest.engine.schedule.executor import Stop
from outlast._pytest.main.machines.controller import RemoteController
from outlast._pytest.main.machines.launch import Launched, Target
from outlast._pytest.main.machines.pool import MachinePool
from outlast._remote import client, engines
from outlast._scheduler.model import Outcome, Unit

MACHINES, WORKERS = 256, 16
TESTS = int(os.environ.get("BENCHMARK_TESTS", "1000000"))
_MARK = 987654321  # stands for a test's place in an encoded result

# The main process's CPU time from its first result to its last.
_CONFTEST = """
import time
times = []
def pytest_runtest_logfinish():
    times.append(time.process_time())
def pytest_terminal_summary():
    if times:
        with open("spent", "w") as file:
            file.write(str(times[-1] - times[0]))
"""


class _FakeAgents:
    """In each round, every machine finishes one to three tests for each of its workers."""

    def __init__(self, language: m.Language) -> None:
        self._codec = language.codec
        self._held: list[collections.deque[int]] = [collections.deque() for _ in range(MACHINES)]
        self._news: list[tuple[int, Any]] = []
        for number in range(MACHINES):
            self._news += [(number, client.Answered("")), (number, client.Received([m.Ready(WORKERS, True)]))]
        keywords = dict.fromkeys(("test_name", "test_file.py", "tests", "project", ""), 1)
        plain = (
            ("tests/test_file.py", 10, "test_name"),
            keywords,
            [(0.000123456, time.time(), time.time())] * 3,
        )
        test = Test(None, 0, "", 0, 0)
        language.places[test] = _MARK
        result = self._codec.encode(
            Attempt(test, Outcome.PASSED, plain, 0, 1, 0, time.time(), 0.25, 4096, 4096)
        )
        self._result = result.replace(b"%d" % _MARK, b"%d")
        self._tests = language.tests

    def send(self, number: int, message: object) -> None:
        self._codec.encode(message)
        held = self._held[number]
        if isinstance(message, m.Deal):
            held += message.places
        elif isinstance(message, m.GiveBack):
            given = [self._tests[held.pop()] for _ in range(min(message.blocks, len(held) - WORKERS))]
            self._news.append((number, client.Received([m.GivenBack(given)])))

    def receive(self, _: float) -> Iterator[tuple[int, Any]]:
        for number, held in enumerate(self._held):
            while self._news:
                yield self._news.pop(0)
            if count := min(len(held), WORKERS * (1 + number % 3)):
                data = b"[%b]" % b",".join(self._result % held.popleft() for _ in range(count))
                yield number, client.Received(self._codec.decode(data))


def _simulate() -> float:
    language, events = m.Language(), ev.Events()
    language.learn([Test(None, number, "", 0, 0) for number in range(TESTS)])
    units = [Unit(test, rank, cost=0.25) for rank, test in enumerate(language.tests)]
    targets = [Target(engines.Engine(f"m{number}", []), None) for number in range(MACHINES)]
    launched = Launched(targets, _FakeAgents(language), language, MACHINES * WORKERS, int)
    pool = MachinePool(launched, m.PackedSuite(b""), 0, None, [], events)
    settings = SimpleNamespace(retry_at_once=False, lost_after=60, limits=SimpleNamespace(retries_in_all=0))
    controller = RemoteController(pool, language.places, settings, events.emit, lambda: Stop.NONE)
    heap.freeze()
    start = time.process_time()
    controller.run(units)
    spent = time.process_time() - start
    if not all(unit.verdict for unit in units):
        raise RuntimeError("a test has no result")
    return spent


def run(folder: Path) -> Iterator[Row]:
    spent = repeated(_simulate)
    work = f"{TESTS:,} tests on {MACHINES} fake machines of {WORKERS} workers: decoding and dealing"
    yield Row(work, 1e6 * spent / TESTS, "µs of CPU a test", detail=f"{spent:.0f} s in all")

    tests = 20_000
    suite = make_suite(folder / "empty", ["pass"] * tests, conftest=_CONFTEST)
    flags = ["-p", "outlast", "--junitxml=out.xml", "--outlast-jobs=1", *["--outlast-remote=env"] * 2]

    def seconds_each() -> float:
        run_pytest(suite, *flags)
        if not last_line(suite).startswith(f"{tests} passed"):
            raise RuntimeError(last_line(suite))
        return float((suite / "spent").read_text()) / tests

    each = repeated(seconds_each)
    detail = (
        f"{1 / each.median:,.0f} results a second, so {MACHINES * WORKERS:,} workers are kept busy by tests of "
        f"{each.median * MACHINES * WORKERS:.1f} s or more"
    )
    yield Row(
        f"{tests:,} tests on 2 real agents: with pytest's hooks, JUnit and the ledger",
        1e6 * each,
        "µs of CPU a test",
        None,
        detail,
    )
