"""One run of a suite, with nothing left from an earlier one."""

import os
import re
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from xml.etree import ElementTree

import msgspec

from benchmarks import suites
from benchmarks.measure import environment
from compat import compare
from compat.home import Home
from compat.projects import Project, Side
from compat.results import Run
from outlast._system import processes, reaper

TIMEOUT = float(os.environ.get("COMPAT_TIMEOUT", "300"))
_START = re.compile(r"^outlast: \d+ workers?\b.*", re.MULTILINE)


def run_suite(project: Project, side: Side) -> Run:
    home = Home(project)
    run = _pytest(project, project.command_line(side), home.tests, home.log(side))
    run.outcomes = compare.steady(run.outcomes, project.unsteady)
    if side == "outlast":
        start = _START.search(home.log(side).read_text(errors="replace"))
        run.stood_down = not start
        run.not_forked = start[0] if start and re.search("spawned|preloaded", start[0]) else ""
    return run


def warm_suite(project: Project) -> None:
    """pytest compiles test modules its own way, as it collects them."""
    home = Home(project)
    _pytest(project, [*project.command_line("plain"), "--collect-only"], home.tests, home.folder / "warm.log")


def warm_plugin(project: Project, side: Side) -> None:
    """It does the same for plugins, which import most of their modules only when switched on."""
    bare = msgspec.structs.replace(project, arguments="", environment={})
    with tempfile.TemporaryDirectory(prefix="compat-") as folder:
        suite = suites.make_suite(Path(folder, "suite"), ["pass", "pass"])
        _pytest(bare, bare.command_line(side), suite, Home(project).folder / "warm.log")


def _pytest(project: Project, arguments: list[str], cwd: Path, log: Path) -> Run:
    python = Home(project).python
    with tempfile.TemporaryDirectory(prefix="compat-", ignore_cleanup_errors=True) as scratch:
        junit = Path(scratch, "junit.xml")
        # outlast keeps its ledger in pytest's cache.
        fresh = [f"--junitxml={junit}", f"--override-ini=cache_dir={scratch}/cache"]
        fresh += ["-p", "compat_planted"]
        env = environment(
            PYTHONPATH=str(Path(__file__).with_name("planting")),
            COMPAT_FAIL_ONE_IN=str(project.fail_one_in),
            PATH=f"{python.parent}{os.pathsep}{os.environ['PATH']}",
            PYTHONHASHSEED="0",  # ids and orders that come from sets are then the same in each run
            TMPDIR=scratch,
            HYPOTHESIS_STORAGE_DIRECTORY=f"{scratch}/hypothesis",
            **project.environment,
        )
        code, seconds = supervise(
            [str(python), "-m", "pytest", "--durations=8", *fresh, *arguments], cwd, env, log, TIMEOUT
        )
        try:
            outcomes = suites.outcomes(junit)
        except (FileNotFoundError, ElementTree.ParseError):
            outcomes = {}
    return Run(code, seconds, outcomes)


def supervise(
    command: list[str], cwd: Path, env: dict[str, str], log: Path, timeout: float
) -> tuple[int | None, float]:
    """The exit code, None after a timeout, and the wall time. Ends every descendant, so have no other child."""
    processes.adopt_orphans()
    # A timer, because `wait(timeout)` polls and would blur the time.
    timer = threading.Timer(timeout, processes.end_descendants)
    with log.open("wb") as output:
        start = time.perf_counter()
        # In a group of its own, so that a test which signals its group does not reach us.
        child = subprocess.Popen(
            command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0
        )
        try:
            timer.start()
            code = child.wait()
            seconds = time.perf_counter() - start
        finally:
            timer.cancel()
            timer.join()
            processes.end_descendants()
            reaper.reap()
    return (code if seconds < timeout else None), seconds
