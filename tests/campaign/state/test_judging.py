"""Bounds on sets of repeats, and judging stored runs again."""

import signal

from campaign.support import HOLD, outcomes
from harness import wait_until
from report.support import csv_rows, junit_cases, report

# Each run prints the next line of `values`.
SCRIPTED = r"""
    [jobs.a]
    run = 'echo >> ran; sed -n "$(wc -l < ran)p" values'
    metrics.ms = { pattern = 'ms (\d+)', reference = 200, upper = 0.1 }
    repeats = 3
"""


def scripted(project, *values, more=""):
    project.campaign(SCRIPTED + more)
    project.write("values", "".join(f"ms {value} kb {index}\n" for index, value in enumerate(values)))


def summary(project):
    cell = project.cells()["a"]
    return cell["state"], cell["tries"], cell["metrics"].get("ms", {}).get("samples")


def test_a_broken_bound_fails_the_whole_set_which_is_kept_and_a_later_pass_says_so(project):
    scripted(project, 200, 260, 201, 260, 202, 203, 204, 205, 206)
    assert "ms is 260, above its upper bound 220 (1 of 3 repeats" in project.sweep(75).out
    assert summary(project) == ("failed", 1, [200, 260, 201])
    assert "201" in report(project, page="job-a.html").rows("cells")[0][2]
    project.sweep(0, "--until-settled")
    assert summary(project) == ("passed", 0, [204, 205, 206])
    status = project.expect(0, "status").out.splitlines()
    assert (
        status[0] == "passed    a  ms 205 ±0% (n=3)  after 2 failed tries"
        and "standard deviation" in status[1]
    )
    assert "after 2 failed tries" in report(project, page="job-a.html").rows("cells")[0][-1]
    assert [each.tag for each in junit_cases(project)["a"]] == ["flakyFailure"] * 2
    assert [row["ms"] for row in csv_rows(project)][:2] == ["200.0", "260.0"]


def test_neither_quiet_retries_nor_sweeps_nor_turns_pick_the_good_values(project):
    scripted(project, *[200, 200, 260] * 6, more="retries = 2")
    project.sweep(1, "--until-settled")
    assert summary(project) == ("spent", 4, [200, 200, 260]) and len(project.lines("ran")) == 12
    project.edit("retries = 2", "retries = 1")
    project.expect(1, "soak", "--rounds", "1")
    assert [each["repeat"] for each in project.cells()["a"]["attempts"]] == [1, 2, 3] * 6


def test_a_stop_in_mid_set_and_fewer_repeats_launder_nothing(project):
    scripted(project, 260, 200, 200)
    project.edit("values'", f"values; [ $OUTLAST_REPEAT != 3 ] || {HOLD}'")
    runner = project.start_outlast("run")
    project.await_lines("ran", 3)
    project.stop(runner, signal.SIGTERM)
    assert summary(project) == ("pending", 0, [260, 200])
    project.edit("repeats = 3", "repeats = 2")
    assert summary(project) == ("failed", 1, [260, 200])


def test_the_median_may_be_judged_instead(project):
    scripted(project, 260, 230, 200, 200, 260, 201)
    project.edit("upper = 0.1", "upper = 0.1, judge = 'median'")
    assert "has the median 230" in project.sweep(75).out
    project.sweep()
    assert outcomes(project.cells()["a"]) == ["passed"] * 2 + ["failed"] + ["passed"] * 3


def test_edits_to_judging_run_nothing_and_can_be_taken_back(project):
    scripted(project, 200, 210, 205, more="[jobs.b]\nneeds = ['a']\nrun = 'echo >> after'")
    project.sweep()
    for strict in (
        "upper = 0.03 }",
        "upper = 0.1 }\nreject = 'kb 1'",
        "upper = 0.1 }\nmetrics.x.pattern = 'x(.)'",
    ):
        project.edit("upper = 0.1 }", strict)
        assert "1 failed, and the next sweep runs those" in project.sweep(75).out
        assert project.states() == {"a": "failed", "b": "passed"}
        project.edit(strict, "upper = 0.1 }")
    project.edit(
        "upper = 0.1 }", "upper = 0.1, unit = 'ms' }\nmetrics.kb.pattern = 'kb (.)'\nmetrics.cpu_time = {}"
    )
    project.sweep()
    cell = project.cells()["a"]
    assert cell["metrics"]["kb"]["samples"] == [0, 1, 2] and len(cell["metrics"]["cpu_time"]["samples"]) == 3
    assert (cell["failed_tries"], cell["attempts"][1]["metrics"]["kb"]) == (0, 1)
    assert len(project.lines("ran")) == 3 and len(project.lines("after")) == 1


def test_a_failure_by_an_edit_shows_in_reports_and_is_tried_by_the_next_sweep(project):
    scripted(project, 210, 200, 200, 200, 200, 200)
    project.sweep()
    project.edit("upper = 0.1", "upper = 0.03")
    assert "0 to do" not in (out := project.sweep(0, "--dry-run").out) and "only be judged again" in out
    assert "above its upper bound 206" in report(project).text("attention")
    assert [each.tag for each in junit_cases(project)["a"]] == ["failure"]
    project.sweep(0, "--until-settled")
    assert summary(project) == ("passed", 0, [200] * 3)


def test_a_mended_pattern_passes_a_stored_run_unless_its_check_never_ran_or_its_log_has_gone(project):
    project.campaign("""
        [jobs.a]
        run = 'echo a >> ran; echo ms 5'
        metrics.ms.pattern = 'typo (.)'
        [jobs.checked]
        run = 'echo checked >> ran; echo ms 5'
        check = "true"
        metrics.ms.pattern = 'typo (.)'
    """)
    project.sweep(75)
    project.edit("typo", "ms")
    assert project.states() == {"a": "passed", "checked": "pending"}
    project.sweep()
    assert sorted(project.lines("ran")) == ["a", "checked", "checked"]
    project.expect(0, "prune", "--keep", "0")
    project.edit("ms (.)", "s (.)")
    assert project.states() == {"a": "pending", "checked": "pending"}


def test_an_endless_new_pattern_holds_up_no_stop(project):
    project.campaign(f"[jobs.a]\nrun = 'echo {'a' * 60}'")
    project.sweep()
    project.edit("[jobs.a]", "[jobs.a]\nreject = '(a+)+b'")
    runner = project.start_outlast("run")
    wait_until(lambda: len(project.leftovers()) > 1)
    assert project.stop(runner, signal.SIGTERM).code == 143
