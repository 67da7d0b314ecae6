"""Code that judges the session at its end gives the verdict that it gives under plain pytest."""

import pytest

from pytest_plugin.support import ONE, STARTS, TWO

TESTS = "import conftest as c\ndef test_a(request): {}\ndef test_b(): pass\ndef test_c(): pass"
GATE = "\ndef pytest_sessionfinish(session):\n    if {}: session.exitstatus = 1"
# What start-up makes, what a test does to it, and how the end sees that.
STATES = {
    "slots": ("class S: __slots__ = ['n']\ns = S(); s.n = 0", "c.s.n += 1", "s.n"),
    "array": ("import array; a = array.array('i', [0])", "c.a[0] = 1", "a[0]"),
    "environment": ("import os", "os.environ['LEAK'] = '1'", "'LEAK' in os.environ"),
    "iterator": ("import itertools; ticks = itertools.count()", "next(c.ticks)", "next(ticks)"),
    "thread-local": ("import threading; own = threading.local()", "c.own.bad = 1", "hasattr(own, 'bad')"),
    "another module": ("import sys", "import colorsys", "'colorsys' in sys.modules"),
    "an item": ("", "request.node.bad = 1", "any(hasattr(each, 'bad') for each in session.items)"),
}
BAD = "import atexit, os, pytest, subprocess, sys, weakref\nbad = []\n"
ENDS = {
    "summary": "def pytest_terminal_summary(): assert not bad",
    "unconfigure": "def pytest_unconfigure():\n    if bad: sys.exit(3)",
    "exit": "def pytest_sessionfinish():\n    if bad: pytest.exit('leak', 9)",
    "clean-up": "def pytest_configure(config): config.add_cleanup(lambda: 1 / (1 - len(bad)))",
    "exit handler": "atexit.register(lambda: bad and os._exit(1))",
    "finalizer": "weakref.finalize(pytest, lambda: bad and os._exit(1))",
    "loop": "@pytest.hookimpl(wrapper=True)\ndef pytest_runtestloop(session):\n"
    "    result = yield\n    if bad: raise session.Failed('leak')\n    return result",
    "old-style loop": "@pytest.hookimpl(hookwrapper=True)\ndef pytest_runtestloop(session):\n"
    "    yield\n    session.testsfailed += len(bad)",
    "wrapper": "@pytest.hookimpl(wrapper=True)\ndef pytest_sessionfinish(session):\n"
    "    yield\n    session.exitstatus = len(bad)",
    "crash at shutdown": "import ctypes\nclass Handle:\n"
    "    def __del__(self, bad=bad, crash=ctypes.string_at): bad and crash(0)\nhandle = Handle()",
    "after a command and a removal": "def pytest_sessionstart(): open('up', 'w').close()\n"
    "from os import remove as delete\ndef pytest_sessionfinish(session):\n"
    "    subprocess.run(['true'], check=True); delete('up'); session.exitstatus = len(bad)",
    "beside a check of all results": "seen = []\ndef pytest_runtest_logfinish(): seen.append(1)\n"
    "def pytest_sessionfinish(session):\n    if len(seen) < len(session.items): session.exitstatus = 1\n"
    "    if bad: session.exitstatus = 1",
}


@pytest.mark.parametrize("kind", STATES)
def test_state_of_any_kind_is_seen(suite, kind):
    state, change, is_bad = STATES[kind]
    suite.write("conftest.py", state + GATE.format(is_bad))
    suite.tests(TESTS.format(change))
    ran = suite.pytest(TWO)
    assert ran.code == 1 and "failed the session in this worker" in ran.out


@pytest.mark.parametrize("start", ["fork", "preload"])
@pytest.mark.parametrize("kind", ENDS)
def test_each_way_to_end_has_its_say_and_no_more(suite, kind, start):
    suite.write("conftest.py", BAD + ENDS[kind])
    suite.tests(TESTS.format("c.bad.append(1)"))
    flags = (TWO, f"--outlast-start={start}")
    assert suite.pytest(*flags).code == {"unconfigure": 3, "exit": 9}.get(kind, 1)
    assert suite.results()["test_a"] == ""
    assert suite.pytest(*flags, "-k", "not test_a").code == 0


WHOLE = {
    "every result": "seen = []\ndef pytest_runtest_logfinish(): seen.append(1)"
    + GATE.format("len(seen) < len(session.items)"),
    "a share of skips": "import collections; n = collections.Counter()\n"
    "def pytest_runtest_logreport(report): n[report.outcome] += 1"
    + GATE.format("4 * n['skipped'] > n['passed']"),
    "statistics": "def pytest_terminal_summary(terminalreporter): assert len(terminalreporter.stats['passed']) == 3",
    "files": "import glob" + GATE.format("len(glob.glob('made-*')) < 4"),
    "a command's output": "import subprocess" + GATE.format("int(subprocess.check_output(['echo', '0']))"),
}


@pytest.mark.parametrize("kind", WHOLE)
def test_a_check_that_only_the_whole_run_can_pass_is_left_to_the_main_process(suite, kind):
    suite.write("conftest.py", WHOLE[kind])
    suite.tests("""
        @pytest.mark.parametrize("i", range(4))
        def test_it(i):
            open(f"made-{i}", "w").close()
            if not i: pytest.skip()
    """)
    ran = suite.pytest(ONE, "--outlast-recycle=always")
    assert ran.code == 0
    assert ("could not be rehearsed to its end, since it runs echo" in ran.out) == (
        kind == "a command's output"
    )


def test_a_failure_that_a_retry_clears_does_not_hide_its_workers_verdict(suite):
    suite.write("conftest.py", "bad = []" + GATE.format("session.exitstatus == 0 and bad"))
    suite.tests(
        "import conftest\ndef test_a(): conftest.bad.append(1)\ndef test_b(): assert spy.nth('b') > 1"
    )
    assert suite.pytest(ONE, "--outlast-retries=1").code == 1 and suite.results()["test_b"] == "flakyFailure"


def test_one_hook_may_forgive_what_another_has_failed(suite):
    suite.write("forgiving.py", "def pytest_sessionfinish(session): session.exitstatus = 0")
    suite.write("conftest.py", "bad = []" + GATE.format("bad"))
    suite.tests(TESTS.format("c.bad.append(1)"))
    assert suite.pytest("-pforgiving").code == suite.pytest("-pforgiving", TWO).code == 0
    assert not suite.unusual()


@STARTS
def test_a_crash_as_the_interpreter_shuts_down_fails_the_run(suite, start):
    suite.tests("""
        import ctypes
        class Handle:
            def __del__(self, crash=ctypes.string_at): crash(0)
        def test_it(request): request.config.handle = Handle()
    """)
    ran = suite.pytest(ONE, start)
    assert ran.code == 1 and "SIGSEGV" in ran.out


def test_each_verdict_of_a_worker_is_a_result_of_its_own(suite):
    suite.write("conftest.py", BAD + ENDS["unconfigure"] + "\n" + ENDS["clean-up"])
    suite.tests(TESTS.format("c.bad.append(1)"))
    suite.pytest(ONE)
    errors = [name for name, tags in suite.results().items() if "error" in tags]
    assert errors == ["worker 1 (gw0)", "worker 1 (gw0), error 2"]
