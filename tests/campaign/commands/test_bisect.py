"""`outlast bisect` and `soak --bisect`."""

import re
import signal
from collections import Counter

import pytest

from campaign.support import FOLLOWING, Repository, runs
from harness import wait_until

CELL = "stress[plan=b]"


@pytest.fixture(autouse=True)
def campaign(project):
    project.campaign(FOLLOWING, slots=1)


def history(upstream, qualities):
    return [upstream.commit(quality=quality) for quality in qualities.split()]


def blamed(project, code, *args):
    """The hashes on the last line."""
    return re.findall(r"[0-9a-f]{40}", project.expect(code, "bisect", CELL, *args).out.splitlines()[-1])


def test_the_ends_come_from_history_and_no_state_changes(project, upstream):
    upstream.commit(quality="good")
    project.expect(0, "soak", "--rounds", "1")
    commits = history(upstream, "good good good unbuildable good bad bad bad")
    project.expect(1, "soak", "--rounds", "1")

    def shown():
        cells = [{**cell, "attempts": None} for cell in project.cells().values()]
        return cells, project.folders("stages"), project.folders("checkouts")

    before = shown()
    assert blamed(project, 0) == [commits[5]]
    assert shown() == before
    assert f"first bad commit: {commits[5]}" in project.expect(0, "status").out


def test_a_fault_that_came_in_by_a_merge(project, upstream):
    upstream.commit(quality="good")
    upstream.git("tag", "v1")
    upstream.git("switch", "--create", "side")
    side = history(upstream, "good bad bad")
    upstream.git("switch", "main")
    for _ in range(3):
        upstream.commit()
    upstream.git("merge", "--no-edit", "side")
    upstream.commit()
    assert blamed(project, 0, "--good", "v1", "--bad", "HEAD") == [side[1]]
    assert blamed(project, 0, "--good", "main~2") == [side[1]]


def test_untestable_commits_leave_every_candidate(project, upstream):
    commits = history(upstream, "good good unbuildable unbuildable bad bad")
    assert sorted(blamed(project, 1, "--good", commits[0])) == sorted(commits[2:5])


def test_a_failure_that_shows_only_sometimes_needs_repeats(project, upstream):
    project.edit('!= "b bad"', '!= "b bad" || test "$OUTLAST_REPEAT" != 3')
    commits = history(upstream, "good good bad bad")
    assert "raise --repeats" in project.expect(1, "bisect", CELL, "--good", commits[0]).out
    assert blamed(project, 0, "--good", commits[0], "--repeats", "4") == [commits[2]]
    assert runs(project).count(("b", commits[1])) == 4


def test_ends_that_do_not_check_out(project, upstream):
    good, broken, bad, worse = history(upstream, "good unbuildable bad bad")
    for ends, said in {
        (bad, worse): "the good one is bad",
        (good, broken): "the bad one is untestable",
        (bad, good): "ancestor",
        (bad, bad): "one commit",
    }.items():
        assert said in project.expect(1, "bisect", CELL, "--good", ends[0], "--bad", ends[1]).out
    assert "give --good" in project.expect(2, "bisect", CELL).out
    assert "no commit" in project.expect(2, "bisect", CELL, "--good", "--nonsense").out
    assert "matches 2 cells" in project.expect(2, "bisect", "stress").out


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_bisection_repeats_no_finished_run(project, upstream, number):
    commits = history(upstream, "good good good good good bad bad bad bad")
    hold = project.write(f"hold-{commits[5]}")
    runner = project.start_outlast("bisect", CELL, "--good", commits[0])
    wait_until(lambda: ("b", commits[5]) in runs(project))
    project.stop(runner, number)
    hold.unlink()
    assert blamed(project, 0, "--good", commits[0]) == [commits[5]]
    counts = Counter(commit for _, commit in runs(project))
    assert counts.pop(commits[5]) == 2 and set(counts.values()) == {1} and len(counts) > 2


def test_a_good_end_that_was_force_pushed_away(project, upstream):
    history(upstream, "good good")
    project.expect(0, "soak", "--rounds", "1")
    upstream.git("reset", "--hard", "HEAD~")
    commits = history(upstream, "good bad bad")
    project.expect(1, "soak", "--rounds", "1")
    assert blamed(project, 0) == [commits[1]]


def test_companions_stay_at_the_failing_runs_commits(project, upstream):
    project.edit("[jobs.vm]", "companions.binding.repo = 'binding'\n[jobs.vm]")
    project.edit(">> ran", '>> ran; echo "$OUTLAST_COMMIT_BINDING" >> bindings')
    binding = Repository(project, "binding")
    binding.commit()
    upstream.commit(quality="good")
    project.sweep()
    commits, failing = history(upstream, "good bad bad"), binding.commit()
    project.sweep(75)
    binding.commit()
    project.write("bindings")
    assert blamed(project, 0, "--bad", "main") == [commits[1]]
    assert set(project.lines("bindings")) == {failing}


def test_soak_bisects_once_when_a_cell_turns_red_and_carries_on_after_a_kill(project, upstream):
    upstream.commit(quality="good")
    project.expect(0, "soak", "--rounds", "1")
    commits = history(upstream, "good bad bad bad")
    hold = project.write(f"hold-{commits[1]}")
    daemon = project.start_outlast("soak", "--bisect", "--rounds", "1")
    wait_until(lambda: ("b", commits[1]) in runs(project))
    project.stop(daemon)
    hold.unlink()
    out = project.expect(1, "soak", "--bisect", "--rounds", "2").out
    assert out.count("Bisecting") == 1 and f"{CELL}: first bad commit: {commits[1]}" in out
    newest = upstream.commit()
    assert "Bisecting" not in project.expect(1, "soak", "--bisect", "--rounds", "1").out
    assert project.folders("checkouts") == [newest]


def test_with_a_state_of_its_own_it_does_not_wait_for_a_soak(project, upstream):
    commits = history(upstream, "good bad bad bad")
    project.write(f"hold-{commits[3]}")
    daemon = project.start_outlast("soak")
    project.await_lines("ran")
    ends = ("--good", commits[0], "--bad", commits[2])
    assert blamed(project, 0, *ends, "--state", "own") == [commits[1]]
    project.stop(daemon, signal.SIGTERM)
