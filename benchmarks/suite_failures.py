"""Runs in which many tests fail, with 2 workers, beside pytest-xdist. The last installs a project of `compat`."""

import resource
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from benchmarks import suites
from benchmarks.measure import Row, in_turns, seconds
from benchmarks.suites import HEAVY_IMPORTS, THREAD, make_suite, run_pytest
from compat import install, projects
from compat.home import Home

_FAILS = "assert conftest is None"
# One line of GPyTorch, and the same with a wrong sign.
_BUG = ("gpytorch/distributions/multivariate_normal.py", "res = -0.5 * sum(", "res = 0.5 * sum(")


def run(folder: Path) -> Iterator[Row]:
    half = make_suite(folder / "half", ["pass", _FAILS] * 500, conftest=HEAVY_IMPORTS)
    yield _race("1,000 tests, of which every second fails", 0.9, half, partial(run_pytest, half, codes=[1]))

    bodies = ([_FAILS] + ["pass"] * 21) * 100
    some = make_suite(folder / "thread", bodies, conftest=HEAVY_IMPORTS + THREAD)
    work = "2,200 tests with 100 failures, and a thread started at import"
    yield _race(work, 1.0, some, partial(run_pytest, some, codes=[1]))

    try:
        yield _with_a_bug(folder / "gpytorch")
    except subprocess.CalledProcessError as error:
        yield Row("GPyTorch with a one-line bug", float("nan"), "not run", None, str(error))


def _with_a_bug(folder: Path) -> Row:
    catalogue = projects.load()
    project = next(each for each in catalogue.projects if each.name == "gpytorch")
    install.prepare(project, catalogue.released_before)
    shutil.copytree(Home(project).tests, folder)
    file, right, wrong = folder / _BUG[0], _BUG[1], _BUG[2]
    file.write_text(file.read_text().replace(right, wrong))
    command = [Home(project).python, "-m", "pytest", "-q", *project.arguments.split()]

    def cpu_time(*flags: str) -> float:
        before = _childrens_cpu_time()
        seconds([*command, *flags], folder, [0, 1], **suites.ONLY_NAMED_PLUGINS, **project.environment)
        return _childrens_cpu_time() - before

    return _race("A part of GPyTorch's tests with a one-line bug, in CPU time", 0.9, folder, cpu_time)


def _childrens_cpu_time() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _race(work: str, target: float, folder: Path, measure: Callable[..., float]) -> Row:
    """A time counts only if the totals are those of plain pytest, whose run also compiles the suite."""

    def totals() -> list[str]:
        return suites.last_line(folder).split(", ")[:2]

    def contender(flags: Sequence[str]) -> float:
        taken = measure(*flags)
        if [each.split()[:2] for each in totals()] != expected:
            raise RuntimeError(f"{work}, {flags}: {suites.last_line(folder)}")
        return taken

    measure()
    expected = [each.split()[:2] for each in totals()]
    taken = in_turns(
        {"outlast": partial(contender, suites.outlast()), "xdist": partial(contender, suites.xdist())}
    )
    detail = f"{taken['outlast']:.1f} s against {taken['xdist']:.1f} s; {' '.join(expected[0])}"
    return Row(work, taken["outlast"] / taken["xdist"], "of xdist", target, detail)
