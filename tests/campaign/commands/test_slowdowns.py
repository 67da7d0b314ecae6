"""Finding the commit that moved a metric, with `bisect` and with `soak`."""

import json
import re
import signal

import pytest

from campaign.support import TIMED
from report.support import report


@pytest.fixture(autouse=True)
def campaign(project):
    project.campaign(TIMED, slots=1)


def history(upstream, *values):
    return [upstream.commit(ms=str(value)) for value in values]


def last_line(project, code, *args):
    return project.expect(code, "bisect", "bench", *args).out.splitlines()[-1]


def test_a_bisection_by_metric_is_confirmed_and_a_kill_costs_it_one_run(project, upstream):
    commits = history(upstream, 100, 100, 100, 130, 130, 130)
    arguments = ("--metric", "time", "--good", commits[0])
    said = last_line(project, 0, *arguments)
    assert re.match(rf"the commit that moved time: {commits[3]} \(against its parent it is 3.% slower", said)
    assert len(set(built := project.lines("built"))) == len(built)
    assert project.folders("stages") == project.folders("checkouts") == []
    runs = len(project.lines("ran"))
    hold = project.write(f"hold{runs + 20}")
    runner = project.start_outlast("bisect", "bench", *arguments)
    project.await_lines("ran", runs + 20)
    project.stop(runner, signal.SIGKILL)
    hold.unlink()
    assert commits[3] in last_line(project, 0, *arguments) and len(project.lines("ran")) == 2 * runs + 1
    assert "do not differ" in last_line(project, 1, "--metric", "time", "--good", commits[3])
    assert "did you mean `time`" in last_line(project, 2, "--metric", "tim")
    assert "give --good" in last_line(project, 2, "--metric", "wall_time")


def test_the_good_end_is_one_whose_stored_values_meet_todays_bound(project, upstream):
    commits = []
    for values in ([100], [100, 130, 130], [130]):
        commits += history(upstream, *values)
        project.sweep()
        project.edit(">> built", ">> built ")  # an older definition, even
    project.edit('unit = "ms"', "reference = 100, upper = 0.1")
    assert last_line(project, 0) == f"first bad commit: {commits[2]}"


def test_soak_finds_a_step_once_bisects_it_and_tells(project, upstream):
    project.edit("[jobs.bench]", "notify.command = 'cat >> told'\n[jobs.bench]")
    (before,) = history(upstream, 100)
    project.expect(0, "soak", "--rounds", "8")
    commits = history(upstream, 100, 130, 130)
    out = project.expect(0, "soak", "--rounds", "9", "--bisect").out
    assert (
        out.count("time 30% slower since") == 1
        and f"Suspects: a commit in {before[:10]}..{commits[2][:10]}" in out
    )
    assert f"time 30% slower since {commits[1][:10]}, by bisection" in project.expect(0, "status").out
    told = [json.loads(line) for line in project.lines("told")]
    assert [(each["event"], each["commit"]) for each in told] == [
        ("slower", commits[2]),
        ("bisected", commits[1]),
    ]
    index = report(project, env=project.env | {"PYTHONPATH": str(without(project, "matplotlib"))})
    assert "30% slower" in index.text("attention") and "commit that moved time" in index.text("bisections")


def without(project, module):
    return project.write("site-hook/sitecustomize.py", f"import sys\nsys.modules[{module!r}] = None").parent


def test_runs_are_compared_only_with_the_same_repeat_of_another_commit(project, upstream):
    project.campaign("""
        source.repo = "upstream"
        [jobs.bench]
        run = 'echo $OUTLAST_REPEAT >> ran; echo "cost=$(($(cat "$OUTLAST_CHECKOUT/cost") + OUTLAST_REPEAT))"'
        metrics.cost = { pattern = 'cost=(\\d+)', better = "lower" }
    """)
    commits = [upstream.commit(cost=cost) for cost in ["100"] * 2 + ["200"] * 6]
    ran = project.expect(0, "bisect", "bench", "--metric", "cost", "--good", commits[0])
    assert commits[2] in ran.out.splitlines()[-1]
    assert project.lines("ran")[::2] == project.lines("ran")[1::2]
