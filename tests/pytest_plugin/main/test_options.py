import re
import sys

import pytest

from pytest_plugin.support import ONE, TWO

BAD = "jobs=0 jobs=two recycle=often max-rss=lots max-rss=0 batch-size=-1 timeout=soon timeout= retries=1.5"
BAD += " max-output=x keep-together=scope start=now runner-prefix=no-such-tool resource=vram resource=a=b"
BAD += " devices=UNSET_VARIABLE device-resource=vram device-resource=vram=-1 shard=3/2 shard=0/2"


def test_a_bad_value_is_a_usage_error_that_names_the_flag(suite):
    suite.write(
        "try.py",
        """
        import sys, pytest
        for bad in sys.argv[1:]: print(int(pytest.main(["-p", "outlast", "--outlast-" + bad])), file=sys.stderr)
    """,
    )
    answers = suite.run(sys.executable, "try.py", *BAD.split()).out.split("ERROR: ")[1:]
    assert [(answer.split(":")[0], answer.split()[-1]) for answer in answers] == [
        ("--outlast-" + bad.partition("=")[0], "4") for bad in BAD.split()
    ]


@pytest.mark.parametrize("marker", ["outlast(seriel=True)", "outlast(timeout='soon')", "outlast(needs=3)"])
def test_a_bad_marker_names_its_test(suite, marker):
    suite.tests(f"@pytest.mark.{marker}\ndef test_it(): pass")
    ran = suite.pytest(ONE)
    assert ran.code == 4 and "test_it.py::test_it: marker outlast" in ran.out


def test_ini_keys_set_defaults_and_switch_nothing_on(suite):
    suite.configure("outlast_retries = 1", "outlast_fail_on_flaky = true")
    suite.tests("def test_it(): assert spy.nth('it') > 1")
    for flags, result in [
        ([], "failure"),
        (["--outlast"], "flakyFailure"),
        (["--outlast-retries=0"], "failure"),
    ]:
        assert suite.pytest(*flags).code == 1 and suite.results() == {"test_it": result}
    suite.configure("outlast_timeout = soon")
    assert "outlast_timeout: 'soon'" in suite.pytest("--outlast").out


@pytest.mark.parametrize("table", ["tool.pytest.ini_options", "tool.pytest"])
def test_toml_numbers_need_no_quotes(suite, table):
    if table == "tool.pytest" and pytest.version_tuple < (9,):
        pytest.skip("this table came with pytest 9")
    (suite.root / "pytest.ini").unlink()
    suite.write(
        "pyproject.toml", f'[{table}]\noutlast_jobs = 3\noutlast_timeout = 90.5\noutlast_resource = ["a=1"]'
    )
    suite.tests("@pytest.mark.parametrize('i', range(5))\ndef test_it(i): pass")
    assert "outlast: 3 workers" in suite.pytest("--outlast").out


def test_the_closest_marker_wins_argument_by_argument(suite):
    suite.tests("""
        pytestmark = pytest.mark.outlast(retries=2, timeout=0.5)
        @pytest.mark.outlast(retries=1)
        def test_it(): time.sleep(600)
    """)
    suite.pytest(ONE)
    assert suite.results() == {"test_it": "failure rerunFailure"}


def test_switched_off_it_loads_and_changes_nothing(suite):
    suite.tests("""
        @pytest.mark.outlast(fresh=True, timeout="nonsense")
        def test_it(pytestconfig):
            assert sorted(name for name in sys.modules if name.startswith("outlast")) == [
                "outlast", "outlast._api", "outlast._pytest", "outlast._pytest.options", "outlast._pytest.plugin"]
            assert "psutil" not in sys.modules and not hasattr(pytestconfig, "workerinput")
    """)
    assert suite.pytest("--strict-markers").code == 0


@pytest.mark.parametrize("flags", [["--pdb"], ["--setup-show"], ["-p", "xdist", "-n0"]])
def test_some_flags_run_in_process(suite, flags):
    suite.tests("spy.log('pid')\ndef test_it(worker_id): spy.log('pid'); assert worker_id == 'master'")
    ran = suite.pytest("--outlast", *flags)
    assert ran.code == 0 and len(set(suite.pids("pid"))) == 1 and "running in process" in ran.out


def test_the_debug_log_says_why_a_worker_was_idle_and_why_it_was_replaced(suite):
    suite.write("conftest.py", "import logging; logging.basicConfig(level=0)")
    suite.tests("""
        def test_fails(): assert spy.nth("fails") > 1
        @pytest.mark.serial
        def test_alone(): pass
    """)
    ran = suite.pytest(TWO, "--outlast-retries=1", "--outlast-debug=debug.log")
    log = suite.read("debug.log")
    assert ran.code == 0 and "Start lease" not in ran.out
    assert all(
        re.match(r"[\d-]+ [\d:,]+ \[\d+\] (event|scheduler|executor): ", line) for line in log.splitlines()
    )
    assert "idle: 1 of the worker slots, since test_it.py::test_alone waits to run alone" in log
    assert re.search(r"WorkerExited\(number=1, slot=0, reason=.*after a failure", log)
    assert "Requeued unit=test_it.py::test_fails why=retry" in log


def test_a_debug_log_that_cannot_be_written_is_a_usage_error(suite):
    ran = suite.pytest("--outlast-debug=no/such/folder.log")
    assert ran.code == 4 and "--outlast-debug: " in ran.out and "Traceback" not in ran.out
