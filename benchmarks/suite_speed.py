"""Wall time with 2 workers, beside pytest-xdist, pytest-zygote and the floor."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from benchmarks import suites
from benchmarks.measure import Row, medians
from benchmarks.suites import HEAVY_IMPORTS, make_suite, run_pytest

_COLLECTING_TEARDOWN = """
import gc, numpy, pytest

@pytest.fixture(autouse=True)
def collect():
    yield
    gc.collect()
"""


def run(folder: Path) -> Iterator[Row]:
    yield _race("10,000 empty tests", 0.55, make_suite(folder / "empty", ["pass"] * 10_000))

    bodies = ["pass" if number % 10 else "'SPARED' in os.environ or os._exit(1)" for number in range(5, 205)]
    crashing = make_suite(folder / "crashing", bodies, 20, HEAVY_IMPORTS)
    yield _race(
        "200 tests with 20 crashes, behind heavy imports", 0.15, crashing, totals="20 failed, 180 passed"
    )

    collecting = make_suite(folder / "collecting", ["pass"] * 200, 20, _COLLECTING_TEARDOWN)
    repeats = {count: ["-p", "repeat", f"--count={count}"] for count in (1, 5)}
    yield _race("200 tests with `gc.collect()` in each teardown, `--count 5`", 0.12, collecting, repeats[5])
    taken = medians(
        {str(count): partial(run_pytest, collecting, *suites.outlast(), *repeats[count]) for count in repeats}
    )
    yield Row("the same, five repeats", taken["5"] / taken["1"], "times one", 5)


def _race(work: str, target: float, folder: Path, arguments: Sequence[str] = (), totals: str = "") -> Row:
    run_pytest(folder, *arguments, "--collect-only")  # so that nobody compiles the suite
    return race(work, target, folder, arguments, totals)


def race(work: str, target: float, folder: Path, arguments: Sequence[str], totals: str = "") -> Row:
    """A time counts only for a run that ends with `totals`, or passes. The floor's tests do not crash."""

    def contender(flags: list[str], may_lose: bool = False) -> float:
        taken = run_pytest(folder, *arguments, *flags, codes=range(5))
        last = suites.last_line(folder)
        if last.startswith(totals) if totals else "passed" in last and "failed" not in last.replace("xf", ""):
            return taken
        if may_lose:
            return float("inf")
        raise RuntimeError(f"{work}, {flags}: {last}")

    taken = medians(
        {
            "outlast": partial(contender, suites.outlast()),
            "xdist": partial(contender, suites.xdist()),
            "zygote": partial(contender, suites.zygote(), may_lose=True),
            "plain": partial(run_pytest, folder, *arguments, SPARED="1"),
            "collection": partial(run_pytest, folder, *arguments, "--collect-only", "-q"),
        }
    )
    ours, floor = taken["outlast"], (taken["collection"] + taken["plain"]) / 2
    peer = "zygote does not report every test"
    if taken["zygote"] < float("inf"):
        peer = f"{ours / taken['zygote']:.2f} of zygote"
    detail = f"{ours:.1f} s against {taken['xdist']:.1f} s; {peer}; {ours / floor:.2f} of the floor"
    return Row(work, ours / taken["xdist"], "of xdist", target, detail)
