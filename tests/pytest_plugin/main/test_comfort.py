import re
import sys
from pathlib import Path

import pytest

from outlast._pytest.engine import events as ev
from outlast._pytest.ipc.messages import ExitReason, WorkerExiting
from outlast._pytest.main.results.costs import Costs
from outlast._system.machine import usable_cpus
from pytest_plugin.support import ONE, TWO, totals


def test_no_outlast_overrides_addopts(suite):
    suite.configure("addopts = --outlast-jobs=2")
    suite.tests("def test_it(pytestconfig): assert not hasattr(pytestconfig, 'workerinput')")
    assert suite.pytest("--no-outlast").code == 0


def test_a_breakpoint_with_no_input_says_how_to_get_a_prompt(suite):
    suite.tests("def test_it():\n    breakpoint()\n    pass")
    assert suite.pytest(ONE).code == 1 and "--no-outlast" in suite.text_of("test_it")


def test_a_profiler_is_told_that_it_sees_no_test(suite):
    suite.tests("def test_it(): pass")
    ran = suite.run(sys.executable, "-m", "cProfile", "-o", "profile", "-m", "pytest", "-p", "outlast", ONE)
    assert "the profiler sees no test" in ran.out and totals(ran) == "1 passed"


def test_threads_reach_a_library_that_was_loaded_before_the_fork(suite):
    suite.tests("""
        import numpy, threadpoolctl
        @pytest.mark.parametrize("case", range(2))
        def test_it(case):
            pools = threadpoolctl.threadpool_info()
            spy.log("threads", [int(os.environ["OMP_NUM_THREADS"]), *{each["num_threads"] for each in pools}])
    """)
    assert "forked" in suite.pytest(TWO, "--outlast-threads=auto").out
    assert suite.values("threads") == [[max(usable_cpus() // 2, 1)] * 2] * 2


@pytest.mark.parametrize(
    ("jobs", "pool", "is_advised"),
    [(4, (7, 9.0), True), (4, (1, 9.0), False), (1, (15, 9.0), False), (4, (7, 0.5), False)],
)
def test_fewer_threads_are_advised_only_where_busy_ones_outnumber_the_cpus(jobs, pool, is_advised):
    events = ev.Events()
    costs = Costs(events)
    events.emit(
        ev.WorkerExited(1, 0, ExitReason.FINISHED, WorkerExiting(ExitReason.FINISHED, [], {}, {}, pool))
    )
    assert bool(costs.advice_on_threads(jobs, cpus=8)) == is_advised


def test_stress_repeats_each_test_and_group_in_fresh_processes(suite):
    suite.tests("""
        def test_it(): spy.log("it")
        @pytest.mark.outlast(ranks=2)
        def test_ranks(): spy.log("rank")
        def test_skips(): spy.log("skips"); pytest.skip()
        @pytest.mark.outlast(group="pair")
        @pytest.mark.parametrize("member", "ab")
        def test_group(member): spy.log("group", member)
    """)
    ran = suite.pytest(TWO, "--outlast-stress=6")
    assert ran.code == 0 and totals(ran) == "4 passed, 1 skipped" and len(suite.logged("rank")) == 12
    assert len(set(suite.pids("it"))) == 6 and suite.by_worker("group") == [["a", "b"]] * 6
    assert len(suite.logged("skips")) < 6 and "STRESS test_it.py::test_skips" not in ran.out
    assert "STRESS test_it.py::test_it - 0 of 6 runs failed: 0% (95% interval 0% to 46%)" in ran.out


def test_stress_stops_at_a_failure_which_no_retry_or_quarantine_hides(suite):
    suite.write("quarantine.txt", "test_it.py")
    suite.tests("def test_it(tmp_path): spy.log('temp', str(tmp_path)); assert spy.nth('run') % 4")
    # In the usual place pytest keeps only the last three runs' folders, so other tests' runs could remove these.
    ran = suite.pytest(
        ONE,
        "--outlast-stress=1h",
        "--outlast-retries=2",
        "--outlast-quarantine=quarantine.txt",
        "--basetemp=temp",
    )
    assert ran.code == 1 and suite.results() == {"test_it": "failure"}
    assert [Path(folder).exists() for folder in suite.values("temp")] == [True, False, False, True]
    assert "1 of 4 runs failed: 25% (95% interval 0.63% to 81%)" in ran.out
    assert "2 of 8 runs failed" in suite.pytest(ONE, "--outlast-stress=100", "--maxfail=2").out


def test_stress_for_a_time_uses_all_workers_and_ends(suite):
    suite.tests("def test_it(): spy.meet('together', 2)")
    ran = suite.pytest(TWO, "--outlast-stress=1s")
    assert ran.code == 0 and int(re.findall(r"0 of (\d+) runs", ran.out)[0]) == len(suite.logged("together"))
