"""`outlast soak`."""

import re
import signal
import time
from collections import Counter

import pytest

from campaign.support import FOLLOWING, HOLD, most_at_once, outcomes, runs
from harness import wait_until

LETTERS = (
    "[jobs.a]\nmatrix.n = ['a', 'b', 'c']\nrun = 'echo $n >> ran; while [ -e hold ]; do sleep 0.05; done'"
)


def soak(project, code, *args):
    return project.expect(code, "soak", *args).out


def test_each_turn_takes_the_newest_commit_and_a_build_is_reused_while_that_stands(project, upstream):
    project.campaign(FOLLOWING, slots=1)
    old = upstream.commit(quality="good")
    hold = project.write("hold")
    daemon = project.start_outlast("soak", "--rounds", "2")
    project.await_lines("ran")
    soak(project, 3, "--cells", "1")
    upstream.commit()
    new = upstream.commit()
    hold.unlink()
    assert project.finish(daemon).code == 0
    soak(project, 0, "--cells", "1")
    assert runs(project) == [("a", old), ("b", new), ("a", new), ("b", new), ("a", new)]
    assert project.lines("built") == [old, new]
    assert project.folders("checkouts") == [new] and len(project.folders("stages")) == 1


def test_a_turn_keeps_its_commit_through_its_rungs(project, upstream):
    old = upstream.commit()
    project.campaign("""
        source.repo = "upstream"
        [jobs.a]
        ladder = [{ timeout = 1 }, {}]
        run = '''
        git -C upstream commit --quiet --allow-empty --message=newer
        git -C "$OUTLAST_CHECKOUT" rev-parse HEAD >> ran
        test "$OUTLAST_RUNG" = 2 || sleep 300
        '''
    """)
    soak(project, 0, "--cells", "1")
    assert project.lines("ran") == [old, old]
    assert f"{old[:10]}  passed on rung 2" in project.expect(0, "status").out


def test_the_rotation_survives_kills_and_edits(project):
    project.campaign(LETTERS, slots=1)
    hold = project.write("hold")
    daemon = project.start_outlast("soak")
    project.await_lines("ran")
    project.stop(daemon)
    hold.unlink()
    soak(project, 0, "--cells", "1")
    project.edit("'a', 'b', 'c'", "'z', 'a', 'b', 'c', 'd'")
    soak(project, 0, "--cells", "1")
    project.edit("'c', ", "")
    soak(project, 0, "--cells", "3")
    assert "".join(project.lines("ran")) == "abcdza"


def test_a_slow_cell_holds_up_no_round_and_never_overlaps_itself(project, upstream):
    project.campaign(
        f"""
        source.repo = "upstream"
        [jobs.slow]
        run = 'echo + >> marks; {HOLD}; test -d "$OUTLAST_CHECKOUT"; echo - >> marks'
        [jobs.fast]
        matrix.n = [1, 2, 3, 4, 5]
        run = 'git -C upstream commit --quiet --allow-empty --message=next; echo "$OUTLAST_COMMIT" >> ran'
        """,
        slots=2,
    )
    first = upstream.commit()
    daemon = project.start_outlast("soak", "--rounds", "3")
    project.await_lines("ran", 15)
    assert project.lines("marks") == ["+"]
    project.write("go")
    assert project.finish(daemon).code == 0 and most_at_once(project.lines("marks")) == 1
    cells, last = project.cells(), upstream.git("rev-parse", "HEAD")
    results = {name: [(each["round"], each["commit"]) for each in cells[name]["attempts"]] for name in cells}
    assert results.pop("slow") == [(1, first), (2, last), (3, last)]
    for index, own in enumerate(results.values()):
        assert own == list(enumerate(project.lines("ran")[index::5], 1))


def test_a_broken_build_blocks_its_dependants_for_that_commit_only(project, upstream):
    project.campaign(FOLLOWING, slots=1)
    broken = upstream.commit(quality="unbuildable")
    assert "2 turns: 2 blocked" in soak(project, 1, "--rounds", "1")
    assert project.states() == {"vm": "failed", "stress[plan=a]": "blocked", "stress[plan=b]": "blocked"}
    mended = upstream.commit(quality="good")
    soak(project, 0, "--rounds", "1")
    assert project.lines("built") == [broken, mended]
    assert set(project.states().values()) == {"passed"}


NEEDED_TEST = """
    jobs.hello = { build = 'echo build >> ran', run = 'echo hello >> ran; test ! -e broken' }
    jobs.lib = { needs = ["hello"], build = 'echo lib >> ran' }
    jobs.big = { needs = ["lib"], matrix.n = [1, 2], run = 'echo big >> ran' }
"""


def test_a_needed_test_runs_once_a_round_on_its_old_build_and_its_failure_blocks(project):
    project.campaign(NEEDED_TEST, slots=1)
    soak(project, 0, "--rounds", "2")
    for _ in range(2):
        soak(project, 0, "--cells", "1")
    assert " ".join(project.lines("ran")) == "build hello lib big big hello big big hello big big"
    broken = project.write("broken")
    assert "2 turns: 2 blocked" in soak(project, 1, "--rounds", "1")
    assert project.states()["hello"] == "failed"
    broken.unlink()
    soak(project, 0, "--rounds", "1")
    assert set(project.states().values()) == {"passed"}


def test_a_needed_test_is_not_run_again_under_a_turn_that_uses_its_folder(project):
    project.campaign(
        f"""
        jobs.data.run = 'echo data >> ran; mkdir "$OUTLAST_STAGE/new"'
        jobs.slow = {{ needs = ["data"], run = '{HOLD}; test -d "$OUTLAST_STAGE_DATA/new"; echo slow >> ran' }}
        jobs.fast = {{ needs = ["data"], run = 'echo fast >> ran' }}
        """,
        slots=2,
    )
    daemon = project.start_outlast("soak", "--rounds", "2")
    project.await_output(daemon, "fast  round 1")
    project.write("go")
    assert project.finish(daemon).code == 0
    assert project.lines("ran")[:4] == ["data", "fast", "slow", "data"]


def test_tries_and_breakers_do_not_apply_and_status_shows_the_history(project, upstream):
    project.campaign(FOLLOWING + "max_tries = 1\n    breaker = { axis = 'plan', after = 1 }", slots=1)
    good = upstream.commit(quality="good")
    soak(project, 0, "--rounds", "1")
    bad = upstream.commit(quality="bad")
    assert "6 turns: 3 passed, 3 failed" in soak(project, 1, "--rounds", "3")
    status = re.sub(r"[\d-]+ [\d:]+ UTC", "then", project.expect(0, "status", "--select", "*b]").out)
    assert [" ".join(line.split()) for line in status.splitlines()] == [
        "failed stress[plan=b] exit status 1",
        f"{bad[:10]} failed (0 passed, 3 failed)",
        f"{good[:10]} passed",
        "first seen then, cause unconfirmed: 1 cell fails",
        "stress[plan=b]",
        f"Suspects: commit {bad[:10]}, change 1; the machine; chance.",
        "1 failed",
    ]


def test_months_of_commits_leave_one_build_and_the_last_failure(project, upstream):
    project.campaign(FOLLOWING.replace("[jobs.vm]", "[jobs.vm]\n    cleanup = 'echo >> cleaned'"), slots=2)
    upstream.commit(quality="bad")
    daemon = project.start_outlast("soak")
    for _ in range(4):
        commit = upstream.commit()
        wait_until(lambda: runs(project).count(("b", commit)) > 1)  # noqa: B023
    wait_until(lambda: project.folders("checkouts") == [commit])
    project.stop(daemon, signal.SIGTERM)
    assert len(project.lines("cleaned")) == len(project.lines("built")) - 1
    # What was the latest failure when its commit was left behind has until the next commit.
    assert Counter(name.partition("-")[0] for name in project.folders("stages")) <= Counter(vm=1, stress=3)


def test_a_campaign_that_fails_at_once_does_not_spin(project):
    project.campaign("[jobs.a]\nmatrix.n = [1, 2]\nrun = 'echo >> ran; false'")
    assert "keep failing at once" in soak(project, 1, "--duration", "3s")
    assert len(project.lines("ran")) <= 10


def test_duration_lets_the_turn_in_progress_finish(project):
    project.campaign(LETTERS, slots=1)
    hold = project.write("hold")
    daemon = project.start_outlast("soak", "--duration", "0.1")
    project.await_lines("ran")
    time.sleep(0.3)
    hold.unlink()
    assert project.finish(daemon).code == 0 and project.lines("ran") == ["a"]


@pytest.mark.parametrize("held", [1, 2])
def test_a_cancelled_turn_takes_no_pass_away(project, held):
    project.campaign(r"""
        [jobs.a]
        build = "true"
        repeats = 2
        run = 'echo >> ran; while [ -e "hold$OUTLAST_REPEAT" ]; do sleep 0.05; done; wc -l < ran'
        metrics.nth.pattern = '(\d+)'
    """)
    soak(project, 0, "--cells", "1")
    hold = project.write(f"hold{held}")
    daemon = project.start_outlast("soak")
    project.await_lines("ran", 2 + held)
    assert project.stop(daemon, signal.SIGTERM).code == 143
    cell = project.cells()["a"]
    assert (cell["state"], outcomes(cell)[-1]) == ("passed", "cancelled")
    hold.unlink()
    soak(project, 0, "--cells", "1")
    assert project.cells()["a"]["metrics"]["nth"]["samples"] == [3 + held, 4 + held]


def test_a_failure_in_a_later_turn_takes_the_pass_away(project):
    project.campaign("[jobs.a]\nrepeats = 2\nrun = 'test ! -e broken$OUTLAST_REPEAT'")
    soak(project, 0, "--cells", "1")
    project.write("broken2")
    soak(project, 1, "--cells", "1")
    assert project.states() == {"a": "failed"}


def test_a_quiet_retry_gets_an_empty_machine(project):
    project.campaign(
        """
        [jobs.a]
        matrix.n = [1, 2]
        retries = 1
        run = 'flock --nonblock device sleep 0.3'
        """,
        slots=2,
    )
    assert "4 turns: 4 passed" in soak(project, 0, "--rounds", "2")


def test_new_inputs_are_taken_up_between_turns(project):
    project.write("data", "old")
    project.campaign("jobs.lib = { inputs = ['data'], build = 'cp data $OUTLAST_STAGE' }\n"
                     "jobs.a = { needs = ['lib'], run = 'cat $OUTLAST_STAGE_LIB/data >> ran; sleep 0.1' }")  # fmt: skip
    daemon = project.start_outlast("soak")
    project.await_lines("ran")
    project.write("new", "new").replace(project.root / "data")
    wait_until(lambda: "newnew" in project.read("ran"))
    assert "inputs have changed" in project.stop(daemon, signal.SIGTERM).out
    assert re.fullmatch("(old)+(new)+", project.read("ran")) and set(project.states().values()) == {"passed"}


def test_html_is_kept_current(project):
    project.campaign("[jobs.a]\nrun = 'test -e mended'")
    daemon = project.start_outlast("soak", "--html", "site")
    wait_until(lambda: "exit status 1" in project.read("site/index.html"))
    assert "warning: could not write" not in project.stop(daemon, signal.SIGTERM).out
    project.write("mended")
    failing = project.read("site/index.html")
    soak(project, 0, "--cells", "1", "--html", "site")
    assert project.read("site/index.html") != failing


@pytest.mark.parametrize(
    ("args", "said"),
    [
        ("--duration soon", "not a duration"),
        ("--cells 0", "--cells"),
        ("--bisect", "no [source]"),
        ("--select lib", "no other job needs"),
    ],
)
def test_bad_arguments(project, args, said):
    project.campaign("jobs.lib.build = 'true'\njobs.a = { needs = ['lib'], run = 'true' }")
    assert said in soak(project, 2, *args.split())


def test_each_selection_keeps_its_own_place(project):
    job = """matrix.n = [1, 2]\nrun = 'echo "$OUTLAST_CELL" >> ran'"""
    project.campaign(f"[jobs.a]\n{job}\n[jobs.b]\n{job}")
    for name in "abab":
        project.expect(0, "soak", "--cells", "1", "--select", name)
    assert sorted(project.lines("ran")) == ["a[n=1]", "a[n=2]", "b[n=1]", "b[n=2]"]
