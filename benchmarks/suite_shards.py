"""How even four shards of networkx's suite are, when an earlier run's times balance them, beside pytest-split."""

import statistics
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.measure import Row
from benchmarks.suites import make_suite, outcomes, run_pytest

PARTS = 4
_SUITE = ["--pyargs", "networkx", "-p", "pytest-split", "-p", "outlast"]
_SPLIT = [f"--splits={PARTS}", "--group={}"]
_CONTENDERS = {
    "outlast": [f"--outlast-shard={{}}/{PARTS}", "--outlast-timings=before.xml", "--outlast-jobs=1"],
    "pytest-split": _SPLIT,
    "its least_duration": [*_SPLIT, "--splitting-algorithm=least_duration"],
}


def run(folder: Path) -> Iterator[Row]:
    suite = make_suite(folder / "networkx")
    run_pytest(suite, *_SUITE, "--junitxml=before.xml", "--store-durations", codes=(0, 1))
    tests = outcomes(suite / "before.xml").keys()
    times: dict[str, list[float]] = {name: [] for name in _CONTENDERS}
    ours: set[str] = set()
    for name, flags in _CONTENDERS.items():
        for part in range(1, PARTS + 1):
            run_pytest(
                suite, *_SUITE, "--junitxml=part.xml", *(flag.format(part) for flag in flags), codes=(0, 1)
            )
            cases = ElementTree.parse(suite / "part.xml").iter("testcase")
            times[name].append(sum(float(case.get("time", 0)) for case in cases))
            ours |= outcomes(suite / "part.xml").keys() if name == "outlast" else set()
    if ours != tests:
        raise RuntimeError(f"the shards differ from the suite in {sorted(ours ^ tests)[:5]}")
    slowest = {name: max(parts) / statistics.fmean(parts) for name, parts in times.items()}
    value = slowest.pop("outlast")
    peers = ", ".join(f"{name} {ratio:.2f}" for name, ratio in slowest.items())
    detail = f"{', '.join(f'{each:.1f}' for each in times['outlast'])} s in tests; {peers}"
    yield Row(
        f"networkx, {len(tests):,} tests: the slowest of {PARTS} shards", value, "of the mean", 1.05, detail
    )
