"""Wall time with 2 workers, beside pytest-xdist, pytest-zygote and the floor."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from benchmarks import suites
from benchmarks.measure import Row, in_turns
from benchmarks.suites import HEAVY_IMPORTS, make_suite, run_pytest
from outlast._system.machine import usable_cpus

CRASHING = ["pass" if number % 10 else "'SPARED' in os.environ or os._exit(1)" for number in range(5, 205)]
CRASHES = "20 failed, 180 passed"
_COLLECTING_TEARDOWN = """
import gc, numpy, pytest

@pytest.fixture(autouse=True)
def collect():
    yield
    gc.collect()
"""


def run(folder: Path) -> Iterator[Row]:
    yield warm_race("10,000 empty tests", 0.42, make_suite(folder / "empty", ["pass"] * 10_000))

    crashing = make_suite(folder / "crashing", CRASHING, 20, HEAVY_IMPORTS)
    yield warm_race("200 tests with 20 crashes, behind heavy imports", 0.15, crashing, totals=CRASHES)

    collecting = make_suite(folder / "collecting", ["pass"] * 200, 20, _COLLECTING_TEARDOWN)
    repeats = {count: ["-p", "repeat", f"--count={count}"] for count in (1, 5)}
    yield warm_race(
        "200 tests with `gc.collect()` in each teardown, `--count 5`", 0.12, collecting, repeats[5]
    )
    taken = in_turns(
        {str(count): partial(run_pytest, collecting, *suites.outlast(), *repeats[count]) for count in repeats}
    )
    yield Row("the same, five repeats", taken["5"] / taken["1"], "times one", 5)

    sleeping = make_suite(folder / "sleeping", ["'SPARED' in os.environ or time.sleep(0.02)"] * 10_000)
    run_pytest(sleeping, "--collect-only")
    yield race("10,000 tests that sleep 20 ms, on 32 workers", 0.22, sleeping, (), workers=32, asleep=200)


def warm_race(work: str, target: float, folder: Path, arguments: Sequence[str] = (), totals: str = "") -> Row:
    run_pytest(folder, *arguments, "--collect-only")  # so that nobody compiles the suite
    return race(work, target, folder, arguments, totals)


def race(
    work: str,
    target: float,
    folder: Path,
    arguments: Sequence[str],
    totals: str = "",
    workers: int = 2,
    asleep: float = 0,
    before_each: Callable[[], object] = bool,
) -> Row:
    """A time counts only for a run that ends with `totals`, or passes.

    zygote and the floor are measured once. The floor is one collection, and the rest of plain pytest's time divided
    among the workers. Its tests neither crash nor sleep: `asleep` is the time for which the others' sleep in all.
    """

    def timed(*flags: str, codes: Sequence[int] = (0,), **env: str) -> float:
        before_each()
        return run_pytest(folder, *arguments, *flags, codes=codes, **env)

    def contender(flags: list[str], may_lose: bool = False) -> float:
        for _ in range(6 if "xdist" in flags else 1):  # after a crash, it now and then gives up
            taken = timed(*flags, codes=range(5))
            last = suites.last_line(folder)
            has_passed = "passed" in last and "failed" not in last.replace("xf", "")
            if last.startswith(totals) if totals else has_passed:
                return taken
        if may_lose:
            return float("inf")
        raise RuntimeError(f"{work}, {flags}: {last}")

    taken = in_turns(
        {
            "outlast": partial(contender, suites.outlast(workers)),
            "xdist": partial(contender, suites.xdist(workers)),
        }
    )
    ours = taken["outlast"].median
    peer = "zygote does not report every test"
    if (zygote := contender(suites.zygote(workers), may_lose=True)) < float("inf"):
        peer = f"{ours / zygote:.2f} of zygote"
    collection = timed("--collect-only", "-q")
    testing = timed(SPARED="1") - collection
    floor = collection + max(testing / min(workers, usable_cpus()), (testing + asleep) / workers)
    detail = f"{ours:.1f} s against {taken['xdist']:.1f} s; {peer}; {ours / floor:.2f} of the floor"
    return Row(work, taken["outlast"] / taken["xdist"], "of xdist", target, detail)
