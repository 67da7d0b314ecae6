"""Suites that plain pytest or xdist fails, in ways that no test's report shows."""

import shutil
import subprocess
import sys

import pytest

from harness import skip_unless_in_ci
from pytest_plugin.support import ONE, STARTS, THREAD, TWO, totals


@STARTS
@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("atexit.register(ctypes.string_at, 0)", "SIGSEGV"),
        ("libc['__cxa_atexit'](libc._exit, ctypes.c_void_p(23), None)", "exit status 23"),
        (
            "threading.Thread(target=lambda: (threading.main_thread().join(), os._exit(7))).start()",
            "exit status 7",
        ),
        ("request.session.testsfailed += 1", "raised session.testsfailed"),
        ("request.config.add_cleanup(lambda: 1 / 0)", "ZeroDivisionError"),
    ],
    ids=["exit handler", "exit handler in C", "thread", "soft assertion", "clean-up"],
)
def test_what_goes_wrong_after_a_passing_test_fails_the_run(suite, start, body, said):
    suite.tests(f"import atexit, ctypes, threading\nlibc = ctypes.CDLL(None)\ndef test_it(request): {body}")
    ran = suite.pytest(ONE, start)
    assert ran.code == 1 and said in ran.out
    assert suite.results()["test_it"] == "" and list(suite.unusual().values()) == ["error"]


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_leak_sanitizer_fails_the_worker_that_leaks_and_no_other(suite):
    runtime = subprocess.check_output(["gcc", "-print-file-name=liblsan.so"], text=True).strip()
    suite.compile(
        "leaky.so",
        "#include <stdlib.h>\nvoid leak(void) { for (int i = 0; i < 9; i++) { void *volatile p = malloc(4321); } }",
    )
    suite.env.update(LD_PRELOAD=runtime, PYTHONMALLOC="malloc", LSAN_OPTIONS="symbolize=0")
    alone = suite.run(sys.executable, "-c", "")
    if "ptrace" in alone.out:
        skip_unless_in_ci("LeakSanitizer cannot stop threads here")
    if "detected memory leaks" in alone.out:
        skip_unless_in_ci("this Python leaks by itself, so no worker is clean")
    suite.tests("import ctypes\ndef test_clean(): pass\ndef test_leaks(): ctypes.CDLL('./leaky.so').leak()")
    ran = suite.pytest(ONE, "--outlast-recycle=always")
    assert (
        ran.code == 1
        and "spawned because a fork is unsafe: LeakSanitizer" in ran.out
        and "leaky.so" in ran.out
    )
    assert suite.unusual() == {"worker 2 (gw0)": "error"}
    assert "exit status 23" in suite.text_of("worker 2 (gw0)")


def test_a_death_in_the_finish_hook_fails_the_run(suite):
    suite.write("conftest.py", "import os\ndef pytest_outlast_worker_finish(): os.abort()")
    suite.tests("def test_it(): pass")
    ran = suite.pytest(ONE)
    assert ran.code == 1 and totals(ran) == "1 passed, 1 error" and "SIGABRT" in ran.out


@STARTS
def test_garbage_from_import_fails_a_run_whose_warnings_are_errors(suite, start):
    suite.tests("""
        import gc; gc.disable()
        cycle = [open(__file__)]; cycle.append(cycle); del cycle
        def test_it(): pass
    """)
    assert suite.pytest("-Werror").code == suite.pytest("-Werror", ONE, start).code == 1


def test_a_wide_fixture_that_counts_a_failure_in_its_teardown(suite):
    suite.tests("""
        @pytest.fixture(scope="session")
        def soft(request):
            yield
            request.session.testsfailed += 1
        def test_it(soft): pass
    """)
    assert suite.pytest().code == suite.pytest(ONE).code == 1


def test_a_test_that_is_added_during_the_run_is_named(suite):
    suite.tests("""
        def test_it(request):
            added = pytest.Function.from_parent(request.node.parent, name="test_added", callobj=lambda: 1 / 0)
            request.session.items.append(added)
    """)
    ran = suite.pytest(ONE)
    assert ran.code == 1 and "test_it.py::test_added came into session.items" in ran.out


def test_a_test_that_only_a_worker_collects_is_named(suite):
    suite.tests(
        "def test_it(): pass\nif 'PYTEST_XDIST_WORKER' in os.environ:\n    def test_there(): assert 0"
    )
    ran = suite.pytest(TWO, "--outlast-start=spawn")
    assert ran.code == 1 and "collected test_it.py::test_there" in ran.out


@STARTS
def test_a_plugin_that_knows_nothing_of_workers_keeps_its_verdict(suite, start):
    suite.write(
        "conftest.py",
        """
        slow = []
        def pytest_runtest_call(item):
            if "slow" in item.name: slow.append(item.name)
        def pytest_sessionfinish(session):
            if slow:
                print("too slow:", *slow)
                session.exitstatus = 1
    """,
    )
    suite.tests("def test_slow(): pass\ndef test_fast(): pass")
    ran = suite.pytest(TWO, start)
    assert ran.code == 1 and "too slow: test_slow" in ran.out
    assert suite.pytest(TWO, start, "-k", "fast").code == 0


def test_a_finish_hook_that_has_gathered_nothing_runs_once(suite):
    suite.write("conftest.py", "import spy\ndef pytest_sessionfinish(): spy.log('stopping the database')")
    suite.tests("def test_a(): pass\ndef test_b(): pass")
    assert suite.pytest(TWO, "--outlast-recycle=always").code == 0
    assert len(suite.logged("stopping the database")) == 1


@pytest.mark.parametrize(("home", "code"), [("strict", 1), ("__main__", 4)])
def test_a_plugin_given_to_main_is_carried_or_refused(suite, home, code):
    plugin = "import pytest\nclass Strict:\n    def pytest_runtest_call(self): pytest.fail('not allowed')\n"
    suite.write("strict.py", plugin)
    definition = plugin if home == "__main__" else "import pytest\nfrom strict import Strict\n"
    suite.write(
        "main.py", definition + "exit(pytest.main(['-p', 'outlast', '--outlast'], plugins=[Strict()]))"
    )
    suite.tests(THREAD + "def test_it(): pass")
    ran = suite.run(sys.executable, "main.py")
    assert ran.code == code and ("not allowed" if code == 1 else "plugin Strict cannot be sent") in ran.out


DEPENDANTS = """
    @pytest.mark.dependency()
    def test_first(): assert spy.nth("first") > int(os.environ.get("FAILURES", 0))
    def test_unrelated(): assert "FAILURES" in os.environ
    @pytest.mark.dependency(depends=["test_first"])
    def test_dependant(): assert 0
"""
KEPT_TOGETHER = ("-p", "dependency", "--outlast-keep-together=module", TWO)


def test_a_group_keeps_its_state_after_a_failure_unless_recycling_is_asked_for(suite):
    suite.tests(DEPENDANTS)
    suite.pytest(*KEPT_TOGETHER)
    assert suite.unusual() == {"test_unrelated": "failure", "test_dependant": "failure"}
    suite.pytest(*KEPT_TOGETHER, "--outlast-recycle=failure")
    assert suite.unusual() == {"test_unrelated": "failure", "test_dependant": "skipped"}


def test_a_retry_does_not_turn_a_dependants_failure_into_a_skip(suite):
    suite.tests(DEPENDANTS)
    suite.env["FAILURES"] = "1"
    assert suite.pytest(*KEPT_TOGETHER, "--outlast-retries=1").code == 1
    assert suite.unusual() == {"test_first": "flakyFailure", "test_dependant": "failure"}


@pytest.mark.parametrize(
    "change",
    [
        "import _pytest.capture as c; del c.CaptureIO",
        "import _pytest.runner as r; del r.SetupState.teardown_exact",
    ],
)
def test_a_pytest_whose_internals_have_moved_is_refused(suite, change):
    suite.write(
        "moved.py",
        change
        + "\nimport _pytest.runner; _pytest.runner.pytest_sessionfinish.__code__ = (lambda session: 0).__code__",
    )
    suite.tests("def test_it(): spy.log('ran')")
    ran = suite.pytest("-p", "moved", ONE)
    assert ran.code == 4 and "does not work with pytest" in ran.out and not suite.logged("ran")
