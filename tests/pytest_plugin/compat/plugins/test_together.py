"""Every installed plugin at once, autoloaded, with those that can coexist switched on."""

import json

import pytest

from pytest_plugin.compat.plugins.test_gatherers import LIB, write_snapshots
from pytest_plugin.compat.plugins.test_reporters import REPORTERS, check_report
from pytest_plugin.compat.plugins.trial import cases

FLAGS = [
    *(flag for flags, _ in REPORTERS.values() for flag in flags),
    "--base-url=mock://site",
    "--cov=lib",
    "--cov-report=json",
    "--instafail",
    "--store-durations",
    "--timeout=80",
    "--typeguard-packages=lib",
]


def run_and_check(trial, conftest=""):
    trial.suite.write("lib.py", LIB)
    trial.write(
        """
        import lib
        @pytest.mark.parametrize("i", [pytest.param(i, marks=pytest.mark.order(i)) for i in (1, 2, 3, 4)])
        def test_good(i, snapshot, mocker, check):
            spied = mocker.spy(lib, f"f{i}")
            check.equal(getattr(lib, f"f{i}")(), i)
            assert spied.spy_return == snapshot
        """,
        "def test_bad(check): check.equal(1, 2)",
        conftest,
    )
    write_snapshots(trial.suite, trial.good)
    ran = trial.run(*FLAGS)
    for plugin in REPORTERS:
        check_report(trial, plugin, ran)
    assert len(json.loads(trial.suite.read(".test_durations"))) == len(trial.expected)
    if not trial.crashes:
        assert json.loads(trial.suite.read("coverage.json"))["totals"]["percent_covered"] == 100
        assert "4 snapshots passed." in ran.out
    return ran


@cases(None, asks_for_xdist=True)
def test_together(trial):
    run_and_check(trial)


@pytest.mark.parametrize("trial", [(None, "pass", "auto")], indirect=True, ids=["all"])
def test_together_where_a_fork_is_unsafe(trial):
    """Without pytest-xdist, several plugins send a worker nothing, and yet expect it in `workerinput`."""
    thread = "import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()"
    assert "2 workers, preloaded" in run_and_check(trial, thread).out
