"""What the pytest plugin costs: memory, large suites, a replacement worker, waiting, and being switched off."""

import operator
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil

from benchmarks import suites
from benchmarks.measure import Row, environment, in_turns, repeated
from benchmarks.suites import HEAVY_IMPORTS, make_suite, run_pytest

_HOLD = """
import os, time

def hold():
    open(f"held-{os.getpid()}", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.05)
"""
_LOG_WORKERS = """
import psutil, time

def log(name, value):
    with open(name, "a") as file:
        print(value, file=file)

def pytest_outlast_worker_start():
    log("ready", time.monotonic())
    log("sizes", psutil.Process().memory_info().rss)
"""
_TIME_MAIN = """
import pytest, time

@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session):
    began = time.process_time()
    result = yield
    if not hasattr(session.config, "workerinput"):
        open("spent", "w").write(str(time.process_time() - began))
    return result
"""
# One process times both, since a difference of milliseconds drowns in the noise between processes.
_TIME_START = """
import gc, time, _pytest.config
gc.disable(); gc.collect = int
def start(*arguments):
    began = time.perf_counter()
    config = _pytest.config._prepareconfig(list(arguments))
    config._do_configure()
    config._ensure_unconfigure()
    return time.perf_counter() - began
start(); print(-start("-p", "empty_plugin") + start("-p", "outlast._pytest.plugin"))
"""


def run(folder: Path) -> Iterator[Row]:
    yield memory("PSS of 8 workers behind heavy imports", 0.3, folder / "memory", HEAVY_IMPORTS)
    yield _results_a_second(make_suite(folder / "results", ["pass"] * 10_000, conftest=_TIME_MAIN))
    yield from _large_suite(folder)
    yield _replacement(folder)
    yield _waiting(make_suite(folder / "waiting", ["conftest.hold()"] * 2, conftest=_HOLD))
    yield _switched_off(make_suite(folder / "off"))


@contextmanager
def _held(folder: Path, flags: list[str], workers: int) -> Iterator[psutil.Process]:
    """A run in which each worker is in a test."""
    for mark in [*folder.glob("held-*"), *folder.glob("go")]:
        mark.unlink()
    env = environment(**suites.ONLY_NAMED_PLUGINS)
    with psutil.Popen([*suites.PYTEST, *flags], cwd=folder, env=env, stdout=subprocess.DEVNULL) as main:
        try:
            while len(list(folder.glob("held-*"))) < workers:
                if main.poll() is not None:
                    raise RuntimeError(f"pytest {flags} exited {main.returncode}")
                time.sleep(0.05)
            yield main
        finally:
            (folder / "go").touch()


def memory(work: str, target: float, folder: Path, conftest: str) -> Row:
    make_suite(folder, ["conftest.hold()"] * 16, conftest=conftest + _HOLD)

    def megabytes(flags: list[str]) -> float:
        with _held(folder, flags, 8) as main:
            return sum(each.memory_full_info().pss for each in [main, *main.children(recursive=True)]) / 1e6

    contenders = {"outlast": suites.outlast(8), "xdist": suites.xdist(8)}
    size = in_turns({name: partial(megabytes, flags) for name, flags in contenders.items()})
    detail = ", ".join(f"{name} {value:.0f} MB" for name, value in size.items())
    return Row(work, size["outlast"] / size["xdist"], "of xdist", target, detail)


def _results_a_second(folder: Path) -> Row:
    """It caps a machine with many cores. Plain pytest's hooks for results are part of it."""

    def spent(*flags: str) -> float:
        run_pytest(folder, *flags)
        return float((folder / "spent").read_text())

    taken = in_turns({"outlast": partial(spent, *suites.outlast()), "xdist": partial(spent, *suites.xdist())})
    ours, theirs = (10_000 / each.median for each in taken.values())
    detail = f"{ours:,.0f} results a second; xdist's controller, {theirs:,.0f}"
    return Row("the main process's CPU time for one result", 100 * taken["outlast"], "µs", 50, detail)


def _large_suite(folder: Path) -> Iterator[Row]:
    sized = {
        name: make_suite(folder / name, ["pass"] * count, conftest=_LOG_WORKERS)
        for name, count in (("small", 10_000), ("large", 100_000))
    }
    for place in sized.values():
        run_pytest(place, "-p", "outlast", "--collect-only", "-q")
    taken = in_turns({name: partial(run_pytest, place, *suites.outlast()) for name, place in sized.items()})
    detail = f"{taken['large']:.1f} s against {taken['small']:.1f} s"
    yield Row("100,000 empty tests", taken["large"] / taken["small"], "times 10,000", 11, detail)

    def growth() -> float:
        (sized["large"] / "sizes").unlink()
        run_pytest(sized["large"], *suites.outlast(), "--outlast-batch-size=1000")
        sizes = list(map(int, (sized["large"] / "sizes").read_text().split()))
        return round(sizes[-1] / sizes[0], 2)

    yield Row("size of the last of 100 workers, after 100,000 tests", repeated(growth), "of the first", 1)


def _replacement(folder: Path) -> Row:
    dying = "conftest.log('times', time.monotonic()); os._exit(1)"
    place = make_suite(folder / "replacing", [dying] * 100, conftest=HEAVY_IMPORTS + _LOG_WORKERS)

    def milliseconds() -> float:
        logs = place / "times", place / "ready"
        for log in logs:
            log.unlink(missing_ok=True)
        run_pytest(place, *suites.outlast(1), codes=[1])
        crashes, ready = (list(map(float, log.read_text().split())) for log in logs)
        return 1000 * statistics.median(map(operator.sub, ready[1:], crashes))

    work = "from a crash until the next worker is ready, behind heavy imports"
    return Row(work, repeated(milliseconds), "ms", 25)


def _waiting(folder: Path) -> Row:
    with _held(folder, suites.outlast(), 2) as main:
        runner = [main, *main.children()]
        time.sleep(1)

        def percent() -> float:
            before = sum(sum(each.cpu_times()[:2]) for each in runner)
            time.sleep(10)
            return 10 * (sum(sum(each.cpu_times()[:2]) for each in runner) - before)

        return Row("main process and fork server, waiting for tests", repeated(percent), "% of a core", 1)


def _switched_off(folder: Path) -> Row:
    # The baseline names a plugin too, since `-p` itself makes pytest search the installed packages.
    (folder / "empty_plugin.py").touch()

    def added() -> float:
        env = environment(**suites.ONLY_NAMED_PLUGINS)
        return float(subprocess.check_output([sys.executable, "-c", _TIME_START], cwd=folder, env=env))

    return Row("added to pytest's start, installed but off", 1000 * repeated(added, 15), "ms", 5)
