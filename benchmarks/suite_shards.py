"""How even four shards of networkx's suite are, when an earlier run's times balance them, beside pytest-split."""

import statistics
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.measure import ROUNDS, Rounds, Row
from benchmarks.suites import make_suite, run_pytest

PARTS = 4
_SUITE = ["--pyargs", "networkx", "-p", "pytest-split", "-p", "outlast"]
_OURS = [f"--outlast-shard={{}}/{PARTS}", "--outlast-timings=before.xml", "--outlast-jobs=1"]
# The peer only deals the tests. Its shards are weighed with the times from ours, so that noise hits both alike.
_SPLIT = ["--setup-plan", f"--splits={PARTS}", "--group={}"]
_PEERS = {
    "pytest-split": _SPLIT,
    "its least_duration": [*_SPLIT, "--splitting-algorithm=least_duration"],
}


def _seconds(junit: Path) -> dict[str, float]:
    cases = ElementTree.parse(junit).iter("testcase")
    return {f"{case.get('classname')}::{case.get('name')}": float(case.get("time", 0)) for case in cases}


def run(folder: Path) -> Iterator[Row]:
    suite = make_suite(folder / "networkx")
    run_pytest(suite, *_SUITE, "--junitxml=before.xml", "--store-durations", codes=(0, 1))
    tests = _seconds(suite / "before.xml").keys()

    def shard(flags: list[str], part: int) -> dict[str, float]:
        run_pytest(
            suite, *_SUITE, "--junitxml=part.xml", *(flag.format(part) for flag in flags), codes=(0, 1)
        )
        return _seconds(suite / "part.xml")

    peers = {name: [shard(flags, n + 1) for n in range(PARTS)] for name, flags in _PEERS.items()}

    def one_round() -> dict[str, float]:
        ours = [shard(_OURS, n + 1) for n in range(PARTS)]
        seconds = {test: each for part in ours for test, each in part.items()}
        if seconds.keys() != tests:
            raise RuntimeError(f"the shards differ from the suite in {sorted(seconds.keys() ^ tests)[:5]}")
        times = {
            name: [sum(seconds.get(test, 0) for test in part) for part in parts]
            for name, parts in (peers | {"outlast": ours}).items()
        }
        return {name: max(parts) / statistics.fmean(parts) for name, parts in times.items()}

    rounds = [one_round() for _ in range(ROUNDS)]
    for name in ("outlast", *peers):
        work = f"networkx, {len(tests):,} tests: the slowest of {PARTS} shards, by {name}"
        slowest = Rounds(tuple(each[name] for each in rounds))
        yield Row(work, slowest, "of the mean", 1.05 if name == "outlast" else None)
