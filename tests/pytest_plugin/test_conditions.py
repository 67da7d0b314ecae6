"""Machines and terminals that are not as a developer's own."""

import os
import resource
import subprocess
import sys

import pytest

from harness import wait_until
from pytest_plugin.support import TWO, Suite, totals

pytestmark = pytest.mark.processes

MIXED = """
    @pytest.mark.parametrize("i", range(6))
    def test_passes(i, tmp_path): (tmp_path / "f").touch()
    def test_fails(): assert "\\u00e9" == "e"
    def test_dies(): print("\\u00e9"); os.abort()
"""


def limited(kind, most):
    return {"preexec_fn": lambda: resource.setrlimit(kind, (most, most))}


def test_64_workers_at_once(suite):
    suite.tests("""
        @pytest.mark.parametrize("i", range(64))
        def test_it(i):
            spy.log("in")
            while len(spy.logged("in")) < 64: time.sleep(0.2)
    """)
    assert totals(suite.pytest("--outlast-jobs=64", **limited(resource.RLIMIT_NOFILE, 256))) == "64 passed"


def test_few_open_files_are_enough_or_refused_before_any_test(suite):
    suite.tests(MIXED)
    assert totals(suite.pytest(TWO, **limited(resource.RLIMIT_NOFILE, 32))) == "2 failed, 6 passed"
    suite.tests("@pytest.mark.parametrize('i', range(64))\ndef test_it(i): spy.log('ran')")
    ran = suite.pytest("--outlast-jobs=64", **limited(resource.RLIMIT_NOFILE, 32))
    assert ran.code == 4 and "Too many open files" in ran.out and not suite.logged()


def test_no_room_for_the_ledger_changes_no_result(suite):
    suite.tests(MIXED)
    ran = suite.pytest(TWO, "--tb=no", **limited(resource.RLIMIT_FSIZE, 8192))
    assert totals(ran) == "2 failed, 6 passed" and "history is not being kept" in ran.out


def test_no_room_for_captured_output_fails_only_the_test_that_prints(suite):
    suite.tests("def test_prints(): print('x' * 300_000)\ndef test_quiet(): pass")
    suite.pytest(TWO, "--tb=no", "-pno:cacheprovider", **limited(resource.RLIMIT_FSIZE, 200_000))
    assert list(suite.unusual()) == ["test_prints"] and len(suite.results()) == 2


def test_a_closed_output_pipe_ends_the_run_and_its_workers(suite):
    suite.tests("def test_a(): spy.hold()\ndef test_b(): time.sleep(600)")
    process = suite.start_held(TWO, "-v", stdout=subprocess.PIPE)
    process.stdout.close()
    suite.release()
    assert suite.finish(process).code != 0
    wait_until(lambda: not suite.leftovers(), 5)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_an_odd_folder_in_an_ascii_locale(tmp_path, start):
    suite = Suite(tmp_path / "my tésts 'n' $things")
    suite.tests(MIXED)
    suite.env |= {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "TMPDIR": str(suite.root)}
    ran = suite.pytest(TWO, f"--outlast-start={start}", "--outlast-diagnose")
    suite.close()
    assert totals(ran) == "2 failed, 6 passed" and "history is not" not in ran.out and "BROKEN" in ran.out


@pytest.mark.skipif(os.geteuid() != 0, reason="every other test already runs without privileges")
def test_a_user_without_privileges(suite):
    suite.tests(MIXED + '    def test_leaks(): subprocess.Popen(["setsid", "sleep", "600"])\n')
    suite.root.chmod(0o777)
    # The one capability lets that user read an interpreter that lies in root's home.
    become = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    become += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    ran = suite.run(*become, sys.executable, "-m", "pytest", "-p", "outlast", TWO, "--basetemp=temp")
    assert totals(ran) == "2 failed, 7 passed" and "leaked process: ended" in ran.out
    assert (suite.root / ".pytest_cache/d/outlast/history.sqlite").stat().st_uid == 65534
