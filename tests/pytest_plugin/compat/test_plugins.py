"""Real plugins, each with recycling on and a crash."""

import json
import sqlite3
import sys
from contextlib import closing

import pytest

from pytest_plugin.support import ONE, TWO, totals

RECYCLING = (TWO, "--outlast-batch-size=2")
CRASH = {"test_crash": "failure"}
both_starts = pytest.mark.parametrize("start", ["--outlast-start=fork", "--outlast-start=spawn"])


@pytest.fixture(autouse=True)
def crash(suite):
    suite.tests("def test_crash(): os.abort()", "test_z.py")


@pytest.fixture
def branches(suite):
    suite.write("lib.py", "def sign(n):\n    if n < 0:\n        return -1\n    return 1")
    suite.tests("def test_down(): import lib; lib.sign(-1)\ndef test_up(): import lib; lib.sign(1)")


@both_starts
def test_pytest_cov(suite, branches, start):
    suite.env["COVERAGE_CORE"] = "ctrace"  # the default from Python 3.14 on records no contexts
    flags = (
        "-p",
        "pytest_cov",
        "-p",
        "xdist",
        "--cov=lib",
        "--cov-branch",
        "--cov-context=test",
        "--cov-fail-under=100",
    )
    ran = suite.pytest(*flags, "-n2", "--outlast-recycle=always", start, "test_it.py")
    assert ran.code == 0 and "Total coverage: 100.00%" in ran.out and "CoverageWarning" not in ran.out
    with closing(sqlite3.connect(suite.root / ".coverage")) as data:
        assert ("test_it.py::test_up|run",) in data.execute("SELECT context FROM context").fetchall()
    assert [path.name for path in suite.root.glob(".coverage*")] == [".coverage"]
    assert suite.pytest(*flags, ONE, start, "-k", "up").code == 1
    # All three in one worker: its crash must not take the first two's lines along.
    ran = suite.pytest(*flags, ONE, start)
    assert "Total coverage: 100.00%" in ran.out and "1 worker that died" in ran.out


@both_starts
@pytest.mark.parametrize("mode", [[], ["-p"]], ids=["one file", "parallel"])
def test_coverage_run(suite, branches, start, mode):
    coverage = (sys.executable, "-m", "coverage")
    ours = ("-p", "outlast", TWO, "--outlast-recycle=always", start)
    assert suite.run(*coverage, "run", *mode, "--branch", "--include=lib.py", "-m", "pytest", *ours).code == 1
    if mode:
        suite.run(*coverage, "combine")
    assert suite.run(*coverage, "report", "--format=total").out.strip() == "100"


@both_starts
def test_syrupy_keeps_live_snapshots_and_still_finds_stale_ones(suite, start):
    source = """
        @pytest.mark.parametrize("i", range({}))
        def test_it(i, snapshot):
            if i == 1 and os.getenv("HOW") == "skip": pytest.skip()
            if i == 1 and os.getenv("HOW") == "crash": os.abort()
            assert [i] == snapshot
    """
    flags = ("-p", "syrupy", TWO, "--outlast-recycle=always", start, "test_it.py")
    suite.tests(source.format(4))
    assert suite.pytest(*flags, "--snapshot-update").code == 0
    suite.tests(source.format(3))
    ran = suite.pytest(*flags)
    assert ran.code == 1 and "3 snapshots passed. 1 snapshot unused" in ran.out
    assert suite.pytest(*flags, "--snapshot-update").code == 0
    stored = suite.read("__snapshots__/test_it.ambr")
    assert stored.count("# name:") == 3
    for how, code in (("skip", 0), ("crash", 1)):
        suite.env["HOW"] = how
        ran = suite.pytest(*flags)
        assert ran.code == code and "snapshot unused" not in ran.out
    assert suite.pytest(*flags, "--snapshot-update").code != 0
    assert suite.read("__snapshots__/test_it.ambr") == stored


def test_html(suite):
    suite.tests("""
        import pytest_html
        def test_fine(extras): extras.append(pytest_html.extras.url("notes.txt", "MY" + "LINK"))
    """)
    suite.pytest("-p", "html", "-p", "html_fixtures", "-p", "metadata", "--html=page.html", *RECYCLING)
    assert all(
        words in suite.read("page.html")
        for words in ("MYLINK", "SIGABRT", "in test_crash", "1 Failed", "1 Passed")
    )


@both_starts
def test_benchmark_runs_alone_and_keeps_its_table(suite, start):
    suite.tests("""
        import psutil
        @pytest.mark.parametrize("size", [10, 20])
        def test_sum(benchmark, size):
            assert len(psutil.Process(os.getppid()).children()) == 1
            benchmark.extra_info["size"] = size
            benchmark.pedantic(sum, (range(size),), rounds=3)
        def test_other(): pass
    """)
    flags = (
        "-p",
        "benchmark",
        "--benchmark-json=times.json",
        "--benchmark-cprofile=tottime",
        *RECYCLING,
        start,
    )
    ran = suite.pytest(*flags)
    assert suite.unusual() == CRASH and "benchmark: 2 tests" in ran.out
    saved = json.loads(suite.read("times.json"))["benchmarks"]
    assert [(each["extra_info"]["size"], each["stats"]["rounds"]) for each in saved] == [(10, 3), (20, 3)]
    assert totals(suite.pytest(*flags, "--benchmark-only")) == "2 passed, 2 skipped"


@pytest.mark.parametrize("patch", ["_exit", "subprocess, fork, _exit"])
def test_coverage_of_a_child_that_a_test_forks(suite, patch):
    suite.write(".coveragerc", f"[run]\npatch = {patch}")
    suite.write("measured.py", "def first():\n    return 1\ndef second():\n    return 2\n")
    suite.tests("""
        import measured
        def test_first(): measured.first()
        def test_forks():
            if not (child := os.fork()): measured.second(); os._exit(0)
            os.waitpid(child, 0)
    """)
    assert (
        suite.pytest("-p", "pytest_cov", "--cov=measured", "--cov-fail-under=100", ONE, "test_it.py").code
        == 0
    )
