"""What budgets, diagnosis and the ledger buy and cost in the pytest plugin."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import suites
from benchmarks.measure import SCRIPTS, Row, in_turns, seconds
from benchmarks.suites import HEAVY_IMPORTS, make_suite, run_pytest

# A pretend device of 8 GiB. Tests wait on it as they would on a real one, so the workers need no cores.
_DEVICE = """
import contextlib, os, pathlib, time, pytest

def use(gigabytes, seconds):
    held = pathlib.Path(f"held-{os.getpid()}")
    held.write_bytes(b"." * gigabytes)
    try:
        time.sleep(seconds)
        used = 0
        for each in pathlib.Path().glob("held-*"):
            with contextlib.suppress(FileNotFoundError):
                used += each.stat().st_size
        assert used <= 8, "out of device memory"
    finally:
        held.unlink()

def pytest_configure(config):
    config.addinivalue_line("markers", "outlast")

def pytest_itemcollected(item):
    if int(item.name.removeprefix("test_")) % 10 == 0:
        item.add_marker(pytest.mark.outlast(needs={"vram": "4GiB"}))
"""
_WIDTH = 8


def run(folder: Path) -> Iterator[Row]:
    yield _budget(folder / "budget")
    yield _polluter(folder / "polluter")

    empty = make_suite(folder / "empty", ["pass"] * 10_000)
    run_pytest(empty, *suites.outlast())
    taken = in_turns(
        {
            "kept": partial(run_pytest, empty, *suites.outlast()),
            # No ledger can be made there, and the run goes on without one.
            "none": partial(run_pytest, empty, *suites.outlast(), f"--outlast-state={os.devnull}"),
        },
        rounds=25,  # the difference is smaller than the noise of a few runs
    )
    yield Row("recording 10,000 empty tests", taken["kept"] / taken["none"], "of a run with no ledger", 1.05)


def _budget(folder: Path) -> Row:
    bodies = ["conftest.use(0, 0.1)" if number % 10 else "conftest.use(4, 0.4)" for number in range(160)]
    make_suite(folder, bodies, 20, _DEVICE)
    safe = 1
    while safe < _WIDTH:
        run_pytest(folder, *suites.xdist(safe + 1), codes=[0, 1])
        if "failed" in suites.last_line(folder):
            break
        safe += 1
    taken = in_turns(
        {
            "outlast": partial(run_pytest, folder, *suites.outlast(_WIDTH), "--outlast-resource=vram=8GiB"),
            "xdist": partial(run_pytest, folder, *suites.xdist(safe), codes=[0, 1]),
        }
    )
    detail = f"no failure with {_WIDTH} workers; xdist fails above `-n {safe}`"
    ratio = taken["outlast"] / taken["xdist"]
    return Row("160 tests, of which 16 need half a device each", ratio, "of the widest safe xdist", 1, detail)


def _polluter(folder: Path) -> Row:
    bodies = ["pass"] * 1000
    bodies[317], bodies[999] = "os.environ['POLLUTED'] = '1'", "assert 'POLLUTED' not in os.environ"
    make_suite(folder, bodies, 100, HEAVY_IMPORTS)
    victim, polluter = "test_000900.py::test_999", "test_000300.py::test_317"

    def naming(*command: str | Path, code: int = 0) -> float:
        taken = seconds(command, folder, [code], **suites.ONLY_NAMED_PLUGINS)
        if polluter not in (folder / "benchmark.log").read_text():
            raise RuntimeError(f"{command} did not name {polluter}")
        return taken

    run_pytest(folder, "--collect-only")
    taken = in_turns(
        {
            "outlast": partial(naming, *suites.PYTEST, *suites.outlast(1), "--outlast-diagnose"),
            "peer": partial(
                naming, SCRIPTS / "detect-test-pollution", "--failing-test", victim, "--tests", "."
            ),
        }
    )
    detail = f"{taken['outlast']:.1f} s, the failing run included, against {taken['peer']:.1f} s"
    ratio = taken["outlast"] / taken["peer"]
    return Row("naming a polluter among 1,000 tests", ratio, "of detect-test-pollution", 0.2, detail)
