"""What a failure must not do to the tests after it."""

import os
import subprocess

import psutil
import pytest

from harness import wait_until
from pytest_plugin.support import ONE, THREAD, TWO, totals

SLOW_FIXTURE = """
    @pytest.fixture(scope="{scope}")
    def model(): time.sleep({seconds})
    @pytest.mark.outlast(timeout={first_limit})
    def test_loads(model): pass
    def test_broken(model): assert 0
    def test_good(model): pass
"""


@pytest.mark.parametrize(("scope", "jobs"), [("session", ONE), ("module", TWO)])
def test_setting_up_again_is_not_the_next_tests_time(suite, scope, jobs):
    suite.tests(SLOW_FIXTURE.format(scope=scope, seconds=1.2, first_limit=60))
    suite.pytest(jobs, "--outlast-timeout=1")
    assert suite.unusual() == {"test_broken": "failure"} and "assert 0" in suite.text_of("test_broken")


def test_but_it_has_the_first_tests_limit(suite):
    suite.tests(SLOW_FIXTURE.format(scope="session", seconds=600, first_limit=0.5))
    suite.pytest(TWO, "--outlast-timeout=0.3")
    assert "still in setup after the limit of 0.5s" in suite.text_of("test_good").replace("500ms", "0.5s")


def test_a_failure_shows_before_its_retry(suite):
    suite.tests(
        "def test_broken(): assert 0, 'the bug'\ndef test_crashes(): os.abort()\ndef test_slow(): spy.hold()"
    )
    process = suite.start_held(ONE, "-q", "--outlast-retries=1")
    wait_until(lambda: "to be retried: test_it.py::test_crashes - the worker died" in suite.output(process))
    assert "to be retried: test_it.py::test_broken - AssertionError: the bug" in suite.output(process)
    suite.release()
    assert suite.finish(process).code == 1


POISON = """
    import conftest
    state = conftest.state
    def test_broken(): spy.log("ran"); assert 0
    def test_poisons(): state.append(1); assert not state
    def test_victim(): assert not state
    def test_also_poisons(): state.append(1); assert not state
    def test_crashes_if_poisoned(): state and os.abort()
    def test_fine(): spy.log("ran")
"""


def test_a_worker_that_collects_goes_on_and_its_poison_fails_nobody(suite):
    suite.write("conftest.py", THREAD + "import time; time.sleep(0.5); state = []")
    suite.tests(POISON)
    ran = suite.pytest(ONE)
    assert suite.unusual() == dict.fromkeys(["test_broken", "test_poisons", "test_also_poisons"], "failure")
    assert len(suite.results()) == 6 and len(suite.logged("ran")) == 2
    assert "test_it.py::test_victim, test_it.py::test_crashes_if_poisoned failed after" in ran.out
    assert "second opinions: " in ran.out


def test_a_failure_that_needs_another_files_import_stands(suite):
    suite.write("conftest.py", THREAD + "state = []")
    suite.tests("import conftest\nconftest.state.append(1)\ndef test_first(): assert 0", "test_a.py")
    suite.tests("import conftest\ndef test_second(): assert not conftest.state", "test_b.py")
    assert totals(suite.pytest(ONE)) == "2 failed"


@pytest.mark.parametrize("flag", ["--outlast-recycle=failure", "--outlast-retries=1", "--maxfail=9"])
def test_no_worker_goes_on_where_that_is_asked_or_could_change_the_verdict(suite, flag):
    suite.write("conftest.py", THREAD)
    suite.tests("def test_a(): spy.log('ran'); assert 0\ndef test_b(): spy.log('ran')")
    ran = suite.pytest(ONE, flag)
    assert len(set(suite.pids("ran"))) == len(suite.pids("ran")) and "replacements: " in ran.out


@pytest.mark.parametrize("end", ["pass", "os.abort()"])
def test_a_helper_that_ends_with_its_worker_gets_to_clean_up(suite, end):
    suite.write(
        "helper.py", "import sys, time; sys.stdin.read(); time.sleep(0.5); open('cleaned', 'w').close()"
    )
    suite.tests(f"""
        def test_it():
            read, kept = os.pipe()
            subprocess.Popen([sys.executable, "helper.py"], stdin=read)
            {end}
    """)
    assert "leaked process" not in suite.pytest(ONE).out and (suite.root / "cleaned").exists()


def test_pythons_resource_tracker_frees_what_a_dead_worker_had(suite):
    suite.tests("""
        from multiprocessing.shared_memory import SharedMemory
        def test_it(): spy.log("made", SharedMemory(create=True, size=1).name); os.abort()
    """)
    suite.pytest(ONE)
    assert not os.path.exists(f"/dev/shm/{suite.values('made')[0]}")  # noqa: PTH110


@pytest.mark.parametrize("recycle", ["failure", "never"])
def test_no_timeout_ends_a_test_at_a_breakpoint(suite, recycle):
    suite.tests("def test_it(): spy.log('in'); breakpoint()\ndef test_hangs(): time.sleep(600)")
    process = suite.start_pytest(
        ONE, f"--outlast-recycle={recycle}", "--outlast-timeout=0.3", stdin=subprocess.PIPE
    )
    wait_until(lambda: "(Pdb)" in suite.output(process))
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(1)
    process.communicate(b"continue\n", 60)
    assert suite.unusual() == {"test_hangs": "failure"}


def test_no_timeout_ends_a_worker_that_a_native_debugger_has_stopped(suite):
    suite.tests("""
        def test_it():
            import ctypes
            libc, worker = ctypes.CDLL(None), os.getpid()
            libc.prctl(0x59616D61, -1)  # let anybody trace this process
            if not (debugger := os.fork()):
                spy.log("attached", libc.ptrace(16, worker, 0, 0) == 0)
                time.sleep(2.5)
                libc.ptrace(17, worker, 0, 0)
                os._exit(0)
            os.waitpid(debugger, 0)
    """)
    code = suite.pytest(ONE, "--outlast-timeout=1.5").code
    if suite.values("attached") != [True]:
        pytest.skip("ptrace is not allowed here")
    assert code == 0


def test_a_worker_that_is_still_starting_when_the_run_is_continued_has_not_run_for_days(suite):
    suite.tests("if spy.nth('imported') > 1: spy.hold()\ndef test_it(): pass")
    process = suite.start_held("--outlast-start=spawn", "-o", "outlast_notice_after=1")
    psutil.Process(process.pid).resume()  # as `timeout` and systemd do after their SIGTERM
    wait_until(lambda: "collection has been running" in suite.output(process))
    suite.release()
    assert "has been running for 1s" in suite.finish(process).out


def test_a_lock_that_a_failure_has_left_held_hangs_nobody(suite):
    suite.write(
        "conftest.py",
        THREAD
        + "from outlast._pytest.engine.workers import deadlines\ndeadlines._MOST_IDLE = 0.5\nlock = threading.Lock()",
    )
    suite.tests(
        "from conftest import lock\ndef test_a(): assert not lock.acquire()\ndef test_b(): lock.acquire()"
    )
    assert totals(suite.pytest(ONE)) == "1 failed, 1 passed"


def test_a_test_that_fails_for_want_of_a_poisoned_thread_is_not_tried_in_a_fork(suite):
    suite.write(
        "conftest.py",
        "import threading\nstop = threading.Event()\n"
        "server = threading.Thread(target=stop.wait, daemon=True); server.start()",
    )
    suite.tests("""
        from conftest import server, stop
        def test_poisons(): stop.set(); server.join(); assert 0
        def test_victim(): assert server.is_alive()
    """)
    assert totals(suite.pytest(ONE)) == "1 failed, 1 passed"


@pytest.mark.parametrize(
    ("conftest", "imports"), [(THREAD, 3), ("import socket; kept = socket.socketpair()", 5)]
)
def test_second_opinions_are_forks_of_one_worker_unless_they_would_share_something(suite, conftest, imports):
    suite.write("conftest.py", f"{conftest}\nimport spy, time; spy.log('import'); time.sleep(0.3)")
    suite.tests("@pytest.mark.parametrize('i', range(4))\ndef test_it(i): spy.log('ran'); assert 0")
    assert totals(suite.pytest(ONE)) == "4 failed"
    assert len(suite.logged("import")) == imports and len(set(suite.pids("ran"))) == 4
