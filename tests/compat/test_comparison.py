"""What `make compat` calls a match, a difference and a miss."""

import subprocess
import sys

import psutil
import pytest

from benchmarks import suites
from compat import compare, projects, results, table
from compat.projects import Limit, Project
from compat.results import Result, Run
from harness import REPOSITORY

PROJECT = Project("demo", "1.0", "general")
OUTCOMES = {"m::a": ["passed"], "m::b": ["failure"], "m::c": ["skipped"]}


def run(code=1, seconds=1.0, outcomes=OUTCOMES, **rest):
    return Run(code, seconds, outcomes, **rest)


def test_the_same_failures_are_a_match():
    result = Result(run(), run(seconds=2.0), run())
    assert compare.matches(result)
    assert "| 3 | 1 | same | same | 1.0 s | 2.0 s | 1.0 s | 0.50 |" in table.row(PROJECT, result)


@pytest.mark.parametrize(
    ("ours", "shown"),
    [
        (run(code=0), "exit 0, not 1"),
        (run(outcomes=OUTCOMES | {"m::b": ["passed"]}), "1 differ"),
        (run(outcomes=OUTCOMES | {"m::a": ["passed", "passed"]}), "1 differ"),
        (run(outcomes=OUTCOMES | {"outlast::extra": ["error"]}), "1 differ"),
        (run(outcomes={"m::a": ["passed"]}), "2 differ"),
        (run(code=None), "cannot run it: timed out"),
        (run(stood_down=True), "cannot run it: no worker announced"),
    ],
)
def test_any_difference_is_no_match(ours, shown):
    result = Result(run(), run(), ours)
    assert not compare.matches(result)
    assert f"| same | **{shown}** |" in table.row(PROJECT, result)


@pytest.mark.parametrize(
    "broken",
    [
        run(code=5, outcomes={}),
        run(code=0, outcomes={"m::a": ["skipped"]}),
        run(code=2),
        run(code=None),
        run(outcomes=OUTCOMES | {"::tests.test_other": ["error"]}),
    ],
)
def test_three_broken_runs_are_no_match(broken):
    result = Result(broken, broken, broken)
    assert not compare.matches(result)
    assert "no reference" in table.row(PROJECT, result)


def test_a_suite_that_xdist_cannot_run_still_matches_and_has_no_ratio():
    result = Result(run(seconds=9.0), run(outcomes={"::gw1": ["error"]}), run(seconds=5.0))
    assert compare.matches(result) and compare.ratio(result) is None
    assert "| cannot run it: collection error | same |" in table.row(PROJECT, result)


def test_ids_may_differ_in_addresses_but_each_case_counts():
    plain = compare.steady({"t[<f at 0x1a>]": ["passed"], "t[<f at 0x2b>]": ["failure"]})
    assert plain == compare.steady({"t[<f at 0x3c>]": ["failure"], "t[<f at 0x4d>]": ["passed"]})
    assert plain != compare.steady({"t[<f at 0x3c>]": ["passed"], "t[<f at 0x4d>]": ["passed"]})


def test_other_parts_of_an_id_may_differ_only_where_the_project_says_so():
    one, other = {"t[0x1a]": ["passed"]}, {"t[0x2b]": ["passed"]}
    assert compare.steady(one) != compare.steady(other)
    assert compare.steady(one, "0x..") == compare.steady(other, "0x..")


def test_an_expected_failure_is_not_a_skip(tmp_path):
    cases = '<testcase classname="m" name="a"><skipped type="pytest.xfail"/></testcase>'
    cases += '<testcase classname="m" name="b"><skipped type="pytest.skip"/></testcase>'
    (tmp_path / "out.xml").write_text(f"<testsuite>{cases}</testsuite>")
    assert suites.outcomes(tmp_path / "out.xml") == {"m::a": ["xfailed"], "m::b": ["skipped"]}


@pytest.mark.parametrize(
    ("plain", "ours", "missed"), [(6.0, 4.1, True), (6.0, 3.9, False), (4.9, 4.1, False)]
)
def test_only_long_suites_must_beat_xdist(plain, ours, missed):
    result = Result(run(seconds=plain), run(seconds=4.0), run(seconds=ours))
    assert ("**missed**" in table.row(PROJECT, result)) == missed


def test_times_from_different_sittings_are_not_shown():
    row = table.row(PROJECT, Result(run(seconds=9.0), run(), run(), in_turn=False))
    assert row.endswith("| same | same |  |  |  |  |  |")


def test_a_cure_reaches_only_its_side_and_is_named():
    limit = Limit("Tests share a port", outlast="--outlast-keep-together=module", xdist="--dist=loadfile")
    project = Project("demo", "1.0", "general", limit=limit)
    cures = [{limit.xdist, limit.outlast} & set(project.command_line(side)) for side in projects.SIDES]
    assert cures == [set(), {limit.xdist}, {limit.outlast}]
    assert f"{limit.why}: `{limit.outlast}`" in table.row(project, Result(run(), run(), run()))


def test_a_result_is_forgotten_when_its_project_changes(tmp_path, monkeypatch):
    monkeypatch.setattr("compat.home.CACHE", tmp_path)
    (tmp_path / "demo-1.0").mkdir()
    result = Result(run(), run(), run())
    results.save(PROJECT, result)
    assert results.load(PROJECT).result == result
    assert results.load(Project("demo", "1.0", "general", arguments="-k a")) is None


def test_the_list_names_at_least_forty_projects_once():
    names = [project.name for project in projects.load().projects]
    assert len(set(names)) == len(names) >= 40


@pytest.mark.parametrize(("then", "timeout", "code"), [("sleep 600", 1, "None"), ("exit 3", 60, "3")])
def test_a_run_leaves_no_process_behind(tmp_path, then, timeout, code):
    command = ["sh", "-c", f"setsid sleep 600 & echo $!; {then}"]
    script = (
        "import os, pathlib, sys; from compat.run import supervise\n"
        f"print(supervise({command}, '.', os.environ, pathlib.Path(sys.argv[1]), {timeout})[0])"
    )
    said = subprocess.check_output(
        [sys.executable, "-c", script, tmp_path / "log"], cwd=REPOSITORY, text=True
    )
    assert said.strip() == code
    assert not psutil.pid_exists(int((tmp_path / "log").read_text()))
