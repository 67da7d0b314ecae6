import contextlib
import re
import shutil
import sys

import pytest

from harness import SCRIPTS, skip_unless_in_ci
from outlast._ledger.history import History
from pytest_plugin.support import ONE, TWO, totals


@pytest.mark.parametrize("recycle", ["failure", "never"])
def test_a_timeout_shows_the_children_and_their_stacks(suite, recycle):
    suite.write("child.py", "import time, spy\ndef stuck(): spy.log('stuck'); time.sleep(600)\nstuck()")
    suite.tests("""
        @pytest.fixture
        def child():
            subprocess.Popen([sys.executable, "-S", "child.py", "a b\\x1b"])
            spy.until(lambda: spy.logged("stuck"))
        @pytest.mark.timeout(0.5, func_only=True)
        def test_it(child): time.sleep(600)
    """)
    assert suite.pytest(ONE, f"--outlast-recycle={recycle}").code == 1
    text = suite.testcase("test_it").find("failure").text
    assert re.search(r"^    \d+ sleeping.*child.py 'a b\\x1b'$", text, re.MULTILINE)
    if not shutil.which("py-spy", path=SCRIPTS) or "Permission" in text:
        skip_unless_in_ci("needs py-spy, and the right to trace")
    assert "stuck (child.py:2)" in text and "(libc.so" in text


def test_a_test_that_grows_past_the_limit_is_killed_alone(suite):
    suite.tests("""
        held = []
        @pytest.mark.parametrize("case", range(3))
        def test_leaks_a_little(case): held.append(b"x" * 40_000_000); time.sleep(0.15)
        def test_hog(): held.append(b"x" * 150_000_000); time.sleep(600)
        HOG = "import time; held = b'x' * 150_000_000; time.sleep(600)"
        def test_child(): subprocess.run([sys.executable, "-Sc", HOG])
        @pytest.mark.outlast(memory_limit="1GB")
        def test_allowed(): held.append(b"x" * 150_000_000); time.sleep(0.15)
        def test_forks_share_what_is_there():
            if not (pid := os.fork()): time.sleep(0.2); os._exit(0)
            os.waitpid(pid, 0)
    """)
    suite.pytest(ONE, "--outlast-memory-limit=100MB")
    assert suite.unusual() == {"test_hog": "failure", "test_child": "failure"}
    assert re.search(
        r"memory limit: grew by 1\d\d MB in call, past the limit of 100 MB", suite.text_of("test_hog")
    )
    assert "in test_hog" in suite.text_of("test_hog")


def test_a_sigkill_is_the_oom_killers_only_if_the_kernel_has_counted_a_victim(suite):
    suite.write("count", "oom_kill 4\n")
    suite.write("conftest.py", "from outlast._system import oom\noom._counter = lambda _: 'count'")
    suite.tests("""
        def test_killed(): os.kill(os.getpid(), 9)
        def test_out_of_memory():
            with open("count", "r+") as file: file.write("oom_kill 5")
            os.kill(os.getpid(), 9)
    """)
    suite.pytest(ONE)
    assert "OOM killer" in suite.text_of("test_out_of_memory") and "OOM" not in suite.text_of("test_killed")


# At import


def errors_on_record(suite):
    """Those of the ledger's one run."""
    history = History(suite.root / ".pytest_cache/d/outlast", write=False)
    with contextlib.closing(history.connection):
        (run,) = history.runs()
        assert run.exit_status != 0
        return history.errors(run.id)


def test_a_hang_at_import_is_named_and_is_an_error_of_collection(suite):
    suite.tests(
        "subprocess.Popen(['sleep', '617'])\ntry: time.sleep(600)\nexcept BaseException: pass", "test_a.py"
    )
    suite.tests("def test_fine(): pass", "test_b.py")
    flags = ["-o", "outlast_notice_after=1", "--outlast-collect-timeout=3", "--continue-on-collection-errors"]
    ran = suite.pytest(TWO, "--outlast-start=spawn", *flags)
    assert totals(ran) == "1 passed, 1 error" and "outlast: still importing test_a.py after 1s" in ran.out
    assert all(part in suite.text_of("test_a") for part in ("limit of 3s", "sleep 617", 'test_a.py", line 3'))


@pytest.mark.parametrize(
    ("file", "code"),
    [
        ("conftest.py", "time.sleep(600)"),
        ("test_a.py", "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()); time.sleep(600)"),
    ],
)
def test_an_import_that_cannot_be_made_to_fail_is_killed(suite, file, code):
    suite.tests(f"subprocess.Popen(['sleep', '617']); {code}", file)
    ran = suite.pytest(TWO, "--outlast-collect-timeout=3")
    assert ran.code < 0 and f"timeout: still importing {file}" in ran.out
    assert "sleep 617" in suite.text_of(file.removesuffix(".py"))
    assert "timeout" in errors_on_record(suite)[f"collecting {file}"]


@pytest.mark.parametrize(
    ("file", "code", "status"),
    [
        ("test_a.py", "os.abort()", -6),
        ("test_a.py", "os._exit(7)", 7),
        ("sub/conftest.py", "os.abort()", -6),
        ("test_a.py", "from os import _exit; _exit(0)", 2),
        ("conftest.py", "os._exit(256)", 2),
        ("test_a.py", "import ctypes; ctypes.CDLL(None).exit(0)", 2),
        ("test_a.py", "import ctypes; ctypes.CDLL(None).exit(7)", 7),
        ("test_a.py", "import ctypes; ctypes.CDLL(None).quick_exit(0)", 2),
        ("conftest.py", "import ctypes; ctypes.pythonapi.Py_Exit(0)", 2),
    ],
)
def test_a_death_at_import_fails_the_run_and_is_in_junit_and_the_ledger(suite, file, code, status):
    suite.tests(code, file)
    process = suite.start_pytest(TWO)
    assert process.wait(90) == status and suite.junit().get("errors") == "1"
    suite.close()  # which waits for the watchdog
    assert f"pytest died while importing {file}" in suite.output(process)
    assert status == 7 or f'{file}", line 2' in suite.junit().find("testcase/error").text
    assert f"died while importing {file}" in errors_on_record(suite)[f"collecting {file}"]


@pytest.mark.parametrize(
    ("file", "code", "status"),
    [("conftest.py", "sys.exit()", 4), ("conftest.py", "import absent", 4), ("test_a.py", "sys.exit(0)", 3)],
)
def test_an_exception_that_ends_pytest_at_import_fails_the_run_and_is_in_the_ledger(
    suite, file, code, status
):
    suite.tests(code, file)
    assert suite.pytest(ONE).code == status
    (text,) = errors_on_record(suite).values()
    assert code in text


def test_the_guard_against_an_exit_at_import_disturbs_no_fork_timer_or_later_exit(suite):
    suite.tests("""
        import ctypes, pickle
        signal.setitimer(signal.ITIMER_REAL, 500)
        KEPT = os._exit
        def status_of_a_fork(leave):
            if not (pid := os.fork()): leave(0)
            return os.waitpid(pid, 0)[1]
        WAYS = [KEPT, ctypes.CDLL(None).exit, ctypes.pythonapi.Py_Exit]
        assert not any(map(status_of_a_fork, WAYS))
        def test_it():
            assert os._exit is sys.modules["posix"]._exit
            assert not any(map(status_of_a_fork, [*WAYS[:2], pickle.loads(pickle.dumps(KEPT))]))
    """)
    suite.write(
        "main.py",
        """
        import signal, sys, pytest
        assert pytest.main(["-p", "outlast", "--outlast-jobs=1"]) == 0 and signal.alarm(0) > 300
        sys.modules["test_it"].KEPT(0)
    """,
    )
    ran = suite.run(sys.executable, "main.py")
    assert ran.code == 0 and "outlast: pytest died" not in ran.out, ran


def test_a_conftest_file_that_starts_pytest_again_has_not_died(suite):
    suite.tests("if spy.nth('start') == 1: os.execv(sys.executable, sys.orig_argv)", "conftest.py")
    suite.tests("def test_it(): pass")
    process = suite.start_pytest(ONE, "-s")
    assert process.wait(90) == 0
    suite.close()
    assert suite.results() == {"test_it": ""} and "forked" in suite.output(process)
    assert "died" not in suite.output(process)


def test_an_earlier_junit_file_is_untouched_during_collection(suite):
    suite.write("old.xml", "old")
    suite.tests("assert open('old.xml').read() == 'old'\ndef test_it(): pass")
    assert suite.pytest(ONE, "--junitxml=old.xml").code == 0
    assert (
        suite.pytest(ONE, "--outlast-collect-timeout=soon").code == 4
        and not (suite.root / "out.xml").exists()
    )
