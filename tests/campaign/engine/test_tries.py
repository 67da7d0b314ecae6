"""Resuming, tries, quiet retries and the breaker."""

import shutil
import signal
from collections import Counter

from campaign.support import HOLD, most_at_once, outcomes
from harness import wait_until


def test_only_what_the_ledger_lacks_is_done(project):
    project.campaign("[jobs.a]\nmatrix.n = [1, 2]\nrun = 'echo $n >> ran'", slots=1)
    project.sweep()
    project.edit("[1, 2]", "[2, 3, 1]")
    lines = project.sweep().out.splitlines()
    assert (lines[0], lines[-1]) == ("3 cells: 2 done, 0 spent, 1 to do", "3 cells: 3 done, 0 spent, 0 to do")
    project.edit("ran'", "ran '")
    project.sweep(0, "--select", "a[n=1]")
    project.edit("ran '", "ran'")
    project.sweep()
    assert project.lines("ran") == ["1", "2", "3", "1"]


def test_a_campaign_that_is_moved_keeps_its_results(project):
    project.write("here/data")
    project.write("here/outlast.toml", "[jobs.a]\ninputs = ['data']\nrun = 'echo >> ../ran'")
    project.sweep(0, "here/outlast.toml")
    shutil.copytree(project.root / "here", project.root / "there")
    project.sweep(0, "there/outlast.toml")
    assert len(project.lines("ran")) == 1


def test_a_cell_is_spent_after_its_tries_until_they_are_forgotten_or_it_changes(project):
    project.campaign("[jobs.a]\nmax_tries = 2\nrun = 'echo >> ran; false'")
    failed = project.sweep(75).out
    assert "exit status 1" in failed and project.cells()["a"]["attempts"][0]["log"] in failed
    project.sweep(1)
    spent = project.sweep(1).out
    assert "1 spent" in spent and "--retry-failed" in spent and len(project.lines("ran")) == 2
    project.sweep(1, "--retry-failed", "--until-settled")
    assert len(project.lines("ran")) == 4
    project.edit("max_tries = 2", "max_tries = 3")
    assert project.states() == {"a": "failed"}
    project.edit("false", "exit 2")
    assert [(cell["state"], cell["tries"]) for cell in project.cells().values()] == [("pending", 0)]


def test_a_passing_run_resets_the_count_and_a_passing_build_does_not(project):
    project.campaign("""
        [jobs.alternating]
        repeats = 3
        max_tries = 2
        run = 'echo >> ran; test $(($(wc -l < ran) % 2)) = 0'
        [jobs.doomed]
        max_tries = 2
        build = "true"
        run = 'rm -r "$OUTLAST_STAGE"; false'
    """)
    project.sweep(1, "--until-settled")
    cells = project.cells()
    assert outcomes(cells["alternating"]) == ["failed", "passed"] * 3
    assert outcomes(cells["doomed"]) == ["passed", "failed"] * 2


def test_known_failures_go_last(project):
    project.campaign("[jobs.a]\nmatrix.n = [1]\nrun = 'echo $n >> ran; false'", slots=1)
    project.sweep(75)
    project.edit("[1]", "[1, 2, 3]")
    project.sweep(75)
    assert project.lines("ran") == ["1", "2", "3", "1"]


def test_a_plain_run_carries_on_an_interrupted_fresh_one(project):
    project.campaign(f"[jobs.a]\nmatrix.n = [1, 2, 3]\nrun = 'echo $n >> ran; [ $n = 1 ] || {HOLD}'", slots=1)
    go = project.write("go")
    project.sweep()
    go.unlink()
    runner = project.start_outlast("run", "--fresh")
    project.await_lines("ran", 5)
    project.stop(runner, signal.SIGTERM)
    go.touch()
    project.sweep()
    assert "".join(project.lines("ran")) == "123" + "12" + "23"
    assert outcomes(project.cells()["a[n=2]"]) == ["passed", "cancelled", "passed"]


def test_a_stopped_sweep_does_not_repeat_a_rung_that_timed_out(project):
    project.campaign(
        f"[jobs.a]\nladder = [{{ timeout = 0.5 }}, {{}}]\nrun = 'echo $OUTLAST_RUNG >> ran; {HOLD}'"
    )
    runner = project.start_outlast("run")
    wait_until(lambda: "2" in project.lines("ran"))
    project.stop(runner, signal.SIGINT)
    project.write("go")
    project.sweep()
    assert [each["rung"] for each in project.cells()["a"]["attempts"]] == [1, 2, 2]


def test_quiet_retries_come_last_and_alone_and_then_the_cell_goes_on(project):
    project.campaign(
        """
        [jobs.a]
        matrix.n = [1, 2]
        retries = 1
        repeats = 2
        run = '''
        echo "+$n" >> marks; sleep 0.1; echo "-$n" >> marks
        test -e "tried$n" || { touch "tried$n"; exit 1; }
        '''
        [jobs.slow]
        run = 'echo +s >> marks; sleep 0.7; echo -s >> marks'
        [jobs.after]
        needs = ["a"]
        run = "true"
        """,
        slots=3,
    )
    project.sweep()
    marks = project.lines("marks")
    assert "-s" in marks[:6] and most_at_once(marks[6:]) == 1
    assert outcomes(project.cells()["a[n=1]"]) == ["failed", "passed", "passed"]


def test_a_failed_retry_uses_a_try_and_none_goes_beyond_the_last(project):
    project.campaign("[jobs.a]\nretries = 2\nrun = 'echo >> ran; false'")
    project.sweep(75)
    assert project.cells()["a"]["tries"] == 3
    project.sweep(1)
    assert len(project.lines("ran")) == 4


BREAKER = """
    [jobs.a]
    matrix.engine = ["shaky", "sound"]
    matrix.n = [1, 2, 3, 4, 5]
    breaker = { axis = "engine", after = 2 }
    run = 'test "$engine" = sound || test "$n" -gt 2'
"""


def test_the_breaker_sets_one_value_aside_uncharged_and_the_next_sweep_gets_past(project):
    project.campaign(BREAKER, slots=1)
    assert "breaker: 2 cells of a[engine=shaky] failed in a row" in project.sweep(75).out
    tally = Counter((cell["state"], cell["tries"]) for cell in project.cells().values())
    assert tally == {("failed", 1): 2, ("pending", 0): 3, ("passed", 0): 5}
    project.sweep(75)
    assert Counter(project.states().values()) == {"failed": 2, "passed": 8}


def test_the_breaker_counts_only_distinct_cells_in_a_row(project):
    project.campaign(BREAKER.replace('"$n" -gt 2\'', "$n != 1 -a $n != 3'"), slots=1)
    assert "breaker:" not in project.sweep(75).out
    project.edit("after = 2 }", "after = 2 }\nretries = 2")
    assert "breaker:" not in project.sweep(1, "--select", "a[engine=shaky,n=1]").out


def test_a_dead_runners_attempts_use_a_try_and_then_run_alone(project):
    project.campaign(
        f"[jobs.a]\nmatrix.n = [1, 2, 3]\nrun = 'echo + >> marks; {HOLD}; sleep 0.1; echo - >> marks'",
        slots=3,
    )
    runner = project.start_outlast("run")
    project.await_lines("marks", 3)
    assert set(project.states().values()) == {"running"}
    project.stop(runner)
    assert [(cell["state"], outcomes(cell)) for cell in project.cells().values()] == [
        ("failed", ["lost"])
    ] * 3
    project.write("marks")
    project.write("go")
    assert project.sweep(0, "--select", "a[n=1]", "--select", "a[n=2]").out.count("warning: lost") == 3
    assert project.lines("marks") == ["+", "-"] * 2
    assert project.cells()["a[n=3]"]["tries"] == 1


def test_a_cell_that_takes_the_runner_down_is_spent_and_the_rest_get_done(project):
    project.campaign(
        """
        jobs.killer = { max_tries = 2, run = 'kill -KILL $(ps -o ppid= -p "$PPID"); sleep 300' }
        jobs.other = { run = "true" }
        """,
        slots=1,
    )
    assert [project.outlast("run").code for _ in range(3)] == [-9, -9, 1]
    assert project.states() == {"killer": "spent", "other": "passed"}
