"""The flags, markers and fixtures of the plugins whose jobs outlast does."""

import pytest

from pytest_plugin.support import ONE, totals

STACK = ("-p", "xdist", "-p", "rerunfailures", "-p", "timeout", "-p", "pytest_forked")


@pytest.mark.parametrize(
    "flags", [["--outlast-jobs=2"], [*STACK, "--outlast", "-n2"], [*STACK, "--outlast-start=spawn", "-n2"]]
)
def test_workers_have_xdists_identity(suite, flags):
    suite.write(
        "conftest.py",
        """
        import pytest
        @pytest.hookimpl(optionalhook=True)
        def pytest_configure_node(node): node.workerinput["port"] = 8000 + int(node.gateway.id[2:])
    """,
    )
    suite.tests("""
        import threading
        @pytest.mark.parametrize("i", range(2))
        def test_it(i, worker_id, testrun_uid, pytestconfig):
            given = pytestconfig.workerinput
            assert worker_id == given["workerid"] == os.environ["PYTEST_XDIST_WORKER"]
            assert testrun_uid == given["testrunuid"] == os.environ["PYTEST_XDIST_TESTRUNUID"]
            assert given["workercount"] == int(os.environ["PYTEST_XDIST_WORKER_COUNT"]) == 2
            assert threading.active_count() == 1
            spy.log("worker", [worker_id, given["port"]]); spy.log("run", testrun_uid); spy.meet("both", 2)
    """)
    assert suite.pytest(*flags).code == 0
    assert (
        sorted(suite.values("worker")) == [["gw0", 8000], ["gw1", 8001]]
        and len(set(suite.values("run"))) == 1
    )


@pytest.mark.parametrize("flag", ["--tx=socket=127.0.0.1:1", "--dist=each"])
def test_what_outlast_cannot_do_for_xdist_is_refused(suite, flag):
    ran = suite.pytest("-p", "xdist", "--outlast", flag)
    assert ran.code == 4 and "does not work with --outlast" in ran.out


def test_auto_means_what_the_suite_told_xdist(suite):
    suite.write("conftest.py", "def pytest_xdist_auto_num_workers(): return 5")
    suite.tests("@pytest.mark.parametrize('i', range(9))\ndef test_it(i): pass")
    assert "outlast: 3 workers" in suite.pytest("-p", "xdist", "--outlast", "-nauto", "--maxprocesses=3").out


RAISING = """
    @pytest.mark.parametrize("kind", [OSError, KeyError])
    def test_it(kind): raise kind("busy")
    def test_dies(): os._exit(1)
"""


@pytest.mark.parametrize(
    ("flag", "retried"),
    [("--only-rerun=OSError: bu", {"test_it[OSError]"}), ("--rerun-except=OSError", {"test_it[KeyError]"})],
)
def test_rerun_filters_apply_to_exceptions_and_a_crash_is_always_retried(suite, flag, retried):
    suite.tests(RAISING)
    suite.pytest(*STACK, ONE, "--reruns=1", flag)
    assert {name for name, tags in suite.results().items() if "rerun" in tags} == {*retried, "test_dies"}


@pytest.mark.parametrize("plugins", [(), STACK])
def test_markers_work_with_or_without_their_plugins(suite, plugins):
    suite.tests("""
        @pytest.mark.flaky(reruns=2)
        def test_third_time(): assert spy.nth("t") == 3
        @pytest.mark.flaky(reruns=2, only_rerun=[OSError])
        def test_other_error(): assert 0
        @pytest.mark.flaky(reruns=2, condition=False)
        def test_elsewhere(): assert 0
        @pytest.mark.timeout(0.5, method="thread")
        def test_hangs(): time.sleep(600)
    """)
    suite.pytest(*plugins, ONE, "--strict-markers")
    assert suite.results() == {"test_third_time": "flakyFailure flakyFailure"} | dict.fromkeys(
        ["test_other_error", "test_elsewhere", "test_hangs"], "failure"
    )


@pytest.mark.parametrize("flags", [["--timeout=0.5"], ["-o", "timeout=0.5"]])
def test_pytest_timeouts_limit_is_enforced_from_outside(suite, flags):
    suite.tests("def test_it(): assert signal.getitimer(signal.ITIMER_REAL) == (0, 0); time.sleep(600)")
    assert "worker killed" in suite.pytest(*STACK, ONE, *flags).out


def test_forked_gives_each_test_a_worker(suite):
    suite.tests("@pytest.mark.parametrize('i', range(3))\ndef test_it(i): spy.log('ran', os.getppid())")
    assert suite.pytest(*STACK, ONE, "--forked").code == 0
    assert len(set(suite.pids("ran"))) == 3 and len(set(suite.values("ran"))) == 1


@pytest.mark.parametrize(
    ("flags", "totalled"),
    [
        (["--reruns=1"], "2 passed"),
        (["--force-reruns=1"], "2 passed"),
        (["--reruns=1", "--max-suite-reruns=1"], "1 failed, 1 passed"),
        (["--reruns=1", "--rerun-exclude-path=test_it.py"], "2 failed"),
    ],
)
def test_limits_on_reruns(suite, flags, totalled):
    suite.tests("""
        @pytest.mark.parametrize("i", range(2))
        def test_it(i, request): assert request.node.execution_count == 2
    """)
    assert totals(suite.pytest(*STACK, ONE, *flags)) == totalled


def test_a_session_timeout_fails_the_run(suite):
    suite.tests("@pytest.mark.parametrize('i', range(200))\ndef test_it(i): time.sleep(0.2)")
    ran = suite.pytest(*STACK, ONE, "--session-timeout=0.1")
    assert ran.code == 1 and "session-timeout" in ran.out and "not run" in ran.out
