import os
import signal
import time

import psutil
import pytest

from harness import wait_until
from pytest_plugin.support import ONE, TWO, totals

CHILDREN = """
    def start_children():
        subprocess.Popen(["sh", "-c", "setsid sleep 600 & trap '' TERM; sleep 600"])
        subprocess.run("setsid sleep 600 &", shell=True)
        if not os.fork():
            if not os.fork(): os.setsid(); time.sleep(600)
            os._exit(0)
"""


@pytest.mark.parametrize(
    ("death", "words"),
    [
        ("ctypes.string_at(0)", ["SIGSEGV", "in test_dies"]),
        ("os.abort()", ["SIGABRT", "in test_dies"]),
        ("os._exit(0)", ["exit status 0"]),
        ("signal.raise_signal(signal.SIGTERM)", ["SIGTERM"]),
        ("os.closerange(3, 999)", ["exit status 1"]),
        ("os.kill(os.getppid(), 9); time.sleep(60)", ["SIGKILL", "fork server"]),
    ],
)
def test_a_death_fails_one_test_and_says_how(suite, death, words):
    suite.tests("def test_one(): spy.log('ran', 1)\ndef test_two(): spy.log('ran', 2)", "test_a.py")
    suite.tests(
        f"""
        import ctypes
        @pytest.fixture
        def noisy(): print("SET", "UP")
        def test_dies(noisy): print("LAST", "WORDS"); {death}
        def test_after(): spy.log("ran", 3)
    """,
        "test_b.py",
    )
    ran = suite.pytest(ONE)
    assert ran.code == 1 and suite.unusual() == {"test_dies": "failure"} and suite.values("ran") == [1, 2, 3]
    assert all(word in suite.text_of("test_dies") for word in words)
    assert "SET UP" in ran.out and ("LAST WORDS" in ran.out or "closerange" in death)


def test_reports_after_a_death_follow_the_protocol(suite):
    suite.write(
        "conftest.py",
        """
        import os, spy
        def pytest_runtest_logreport(report):
            if not os.environ.get("PYTEST_XDIST_WORKER"):
                spy.log(report.nodeid.split("_")[-1], f"{report.when} {report.outcome}")
    """,
    )
    suite.tests("""
        @pytest.fixture
        def early(): os._exit(1)
        @pytest.fixture
        def late(): yield; os._exit(1)
        def test_setup(early): pass
        def test_call(): os._exit(1)
        def test_teardown(late): pass
        def test_both(late): assert 0, "the first " + "cause"
        def test_skip(late): pytest.skip()
    """)
    ran = suite.pytest(ONE)
    assert {
        name: ", ".join(suite.values(name)) for name in ("setup", "call", "teardown", "both", "skip")
    } == {
        "setup": "setup failed, teardown passed",
        "call": "setup passed, call failed, teardown passed",
        "teardown": "setup passed, call passed, teardown failed",
        "both": "setup passed, call failed, teardown failed",
        "skip": "setup passed, call skipped, teardown failed",
    }
    assert "the first cause" in ran.out


def test_any_number_of_crashes_leaves_the_rest_to_run_once(suite):
    suite.tests("""
        @pytest.mark.parametrize("i", range(120))
        def test_it(i):
            spy.log("ran", i)
            if i < 20 or i % 4 == 0: os._exit(1)
    """)
    assert totals(suite.pytest("--outlast-jobs=3")) == "45 failed, 75 passed"
    assert sorted(suite.values("ran")) == list(range(120))


def test_a_death_before_the_first_test_fails_nothing(suite):
    suite.write(
        "conftest.py",
        """
        import os, spy
        def pytest_outlast_worker_start():
            if spy.nth("start") in (1, 3): os._exit(1)
    """,
    )
    suite.tests("def test_a(): pass\ndef test_b(): pass")
    ran = suite.pytest(ONE, "--outlast-recycle=always")
    assert ran.code == 0 and totals(ran) == "2 passed" and "after dying between tests" in ran.out


def test_workers_that_never_reach_a_test_end_the_run(suite):
    suite.write("conftest.py", "import os\ndef pytest_outlast_worker_start(): os.abort()")
    suite.tests("def test_a(): pass")
    ran = suite.pytest(ONE)
    assert ran.code == 1 and "SIGABRT" in ran.out and "not run: 1 test" in ran.out


def test_a_child_that_returns_into_pytest_does_not_run_the_suite(suite):
    suite.tests("""
        def test_forks():
            if pid := os.fork(): os.waitpid(pid, 0)
        def test_after(): spy.log("ran")
    """)
    assert totals(suite.pytest(ONE)) == "2 passed" and len(suite.logged("ran")) == 1


@pytest.mark.parametrize(
    ("hang", "stack"),
    [
        ("time.sleep(600)", True),
        ("signal.signal(signal.SIGTERM, lambda *_: done.append(1)); spy.until(lambda: done)", True),
        (
            "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()); ctypes.PyDLL(None).sleep(600)",
            False,
        ),
        ("signal.raise_signal(signal.SIGSTOP)", False),
    ],
    ids=["asleep", "passes on SIGTERM", "deaf in C", "stopped"],
)
def test_a_timeout_is_enforced_from_outside(suite, hang, stack):
    suite.tests(f"""
        import ctypes
        done = []
        @pytest.mark.outlast(timeout=1)
        def test_hangs(): {hang}
        def test_after(): spy.log("ran")
    """)
    ran = suite.pytest(ONE)
    assert ran.code == 1 and suite.unusual() == {"test_hangs": "failure"} and len(suite.logged("ran")) == 1
    assert "timeout" in suite.text_of("test_hangs") and (not stack or "in test_hangs" in ran.out)


def test_the_limit_covers_fixtures_and_a_marker_lifts_it(suite):
    suite.tests("""
        @pytest.fixture
        def early(): time.sleep(600)
        @pytest.fixture
        def late(): yield; time.sleep(600)
        def test_setup(early): pass
        def test_teardown(late): pass
        @pytest.mark.outlast(timeout=0)
        def test_unlimited(): time.sleep(1.5)
    """)
    suite.pytest("--outlast-jobs=3", "--outlast-timeout=1s")
    assert suite.results() == {"test_setup": "error", "test_teardown": "error", "test_unlimited": ""}


@pytest.mark.parametrize("ending", ["time.sleep(600)", "os._exit(1)"])
def test_a_dead_workers_children_are_gone_before_the_next_test(suite, ending):
    suite.tests(
        CHILDREN
        + f"""
    import psutil
    @pytest.mark.outlast(timeout=2)
    def test_leaves(): start_children(); {ending}
    def test_after():
        assert [each.pid for each in psutil.Process(os.getppid()).children(recursive=True)
                if each.status() != "zombie"] == [os.getpid()]
    """
    )
    suite.pytest(ONE)
    assert suite.unusual() == {"test_leaves": "failure"} and not suite.leftovers()


def test_leaked_processes_are_named_and_ended(suite):
    suite.tests(CHILDREN + "    def test_leaves(): start_children()")
    ran = suite.pytest(ONE)
    assert ran.code == 0 and not suite.leftovers()
    assert "leaked process: ended sleep 600" in ran.out and "left by test_it.py::test_leaves" in ran.out


def test_leaked_processes_may_be_kept(suite):
    suite.configure("outlast_strays = keep")
    suite.tests("def test_starts(): spy.log('daemon', subprocess.Popen(['sleep', '600']).pid); os._exit(1)")
    assert "leaked process: kept sleep 600" in suite.pytest(ONE, "--outlast-retries=1").out
    for pid in suite.values("daemon"):
        assert psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        os.kill(pid, signal.SIGKILL)


HELD = """
    @pytest.fixture(scope="session", autouse=True)
    def wide(): yield; spy.log("down")
    def test_done(): pass
    def test_held(): subprocess.Popen(["sleep", "600"], start_new_session=True); spy.hold()
    def test_never(): pass
"""


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_the_run_honestly(suite, number, kill):
    suite.tests(HELD)
    process = suite.start_held(ONE)
    kill(process.pid, number)
    ran = suite.finish(process)
    assert ran.code == 2 and suite.results() == {"test_done": "", "test_held": "error"}
    assert "INTERRUPTED test_it.py::test_held" in ran.out and "not run: 1 test" in ran.out
    assert not suite.leftovers() and (suite.logged("down") or (kill is os.killpg and number != signal.SIGINT))


def test_a_worker_that_will_not_stop_is_killed(suite):
    suite.tests(
        "def test_deaf(): signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()); spy.hold()"
    )
    process = suite.start_held(ONE)
    process.send_signal(signal.SIGINT)
    process.send_signal(signal.SIGTERM)
    assert suite.finish(process).code == 2 and not suite.leftovers()


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_nothing_survives_sigkill_of_the_main_process(suite, start, kill, tmp_path):
    suite.env["TMPDIR"] = str(tmp_path)
    suite.write(
        "conftest.py", "import subprocess\nsubprocess.Popen(['sleep', '600'], start_new_session=True)"
    )
    suite.tests(CHILDREN + "    def test_held(): start_children(); spy.hold()")
    process = suite.start_held(TWO, f"--outlast-start={start}")
    kill(process.pid, signal.SIGKILL)
    wait_until(lambda: not suite.leftovers(), 5)
    assert not list(tmp_path.glob("outlast-*"))


def test_time_spent_suspended_does_not_count_towards_a_timeout(suite):
    suite.tests("def test_held(): spy.hold(); time.sleep(0.5)")
    process = suite.start_held(ONE, "--outlast-timeout=3s")
    os.killpg(process.pid, signal.SIGSTOP)
    stopped = suite.logged("holding")[0][3]
    wait_until(lambda: time.monotonic() > stopped + 3.5)
    suite.release()
    os.killpg(process.pid, signal.SIGCONT)
    assert suite.finish(process).code == 0
