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
    assert f"commit {commits[5][:10]}, change 6: 1 cell fails" in project.expect(0, "status").out


def test_a_fault_that_came_in_by_a_merge(project, upstream):
    upstream.commit(quality="good")
    upstream.git("tag", "v1")
    upstream.git("switch", "--create", "side")
    side = history(upstream, "good bad bad")
    upstream.git("switch", "main")
    for _ in range(3):
        upstream.commit()
    upstream.git("merge", "--no-edit", "side")
    merge = upstream.git("rev-parse", "HEAD")
    upstream.commit()
    assert blamed(project, 0, "--good", "v1", "--first-parent") == [merge]
    assert blamed(project, 0, "--good", "v1", "--bad", "HEAD") == [side[1]]
    assert blamed(project, 0, "--good", "main~2") == [side[1]]


def test_untestable_commits_leave_every_candidate(project, upstream):
    commits = history(upstream, "good good unbuildable unbuildable bad bad")
    assert sorted(blamed(project, 1, "--good", commits[0])) == sorted(commits[2:5])


BUILDING = """
    source.repo = "upstream"
    [jobs.stress]
    matrix.plan = ["b"]
    build = 'echo >> built; ! grep -q unbuildable "$OUTLAST_CHECKOUT/quality"'
    run = 'echo >> ran; echo 1; ! grep -q bad "$OUTLAST_CHECKOUT/quality"'
"""


@pytest.mark.parametrize("keys", ["", "repeats = 3\nwarmup = 1", "metrics.n = { pattern = '(.)', max = 2 }"])
def test_the_commit_that_broke_a_cells_own_build_is_found_by_builds_alone(project, upstream, keys):
    project.campaign(BUILDING + keys)
    history(upstream, "good")
    project.sweep()
    commits = history(upstream, "good bad bad unbuildable unbuildable unbuildable")
    project.sweep(75)
    ran, built = len(project.lines("ran")), len(project.lines("built"))
    assert "stopped after 4 runs" in project.expect(1, "bisect", CELL, "--max-runs=4").out
    assert blamed(project, 0) == [commits[3]] and len(project.lines("ran")) == ran
    interrupted = len(project.lines("built")) - built
    assert blamed(project, 0) == [commits[3]] and len(project.lines("built")) == built + 2 * interrupted
    assert f"commit {commits[3][:10]}, change 4: 1 cell fails" in project.expect(0, "status").out
    assert project.cells()[CELL]["state"] == "failed"


def test_a_broken_build_is_stepped_round_if_the_run_has_failed_since_the_last_pass(project, upstream):
    project.campaign(BUILDING)
    commits = []
    for quality, code in (("good", 0), ("bad", 75), ("unbuildable", 75)):
        commits += history(upstream, quality)
        project.sweep(code)
    assert blamed(project, 0) == [commits[1]]


def test_a_build_that_failed_once_starts_no_run(project, upstream):
    project.campaign(BUILDING.replace("echo >> built;", "test ! -e offline; echo >> built;"))
    history(upstream, "good")
    project.sweep()
    history(upstream, "good")
    offline = project.write("offline")
    project.sweep(75)
    offline.unlink()
    assert "the bad one is good" in project.expect(1, "bisect", CELL).out and len(project.lines("ran")) == 1


def test_each_build_that_passes_in_a_search_for_a_broken_one_is_cleaned_up(project, upstream):
    building = BUILDING.replace("""quality"'\n    run""", """quality" || exit 1; echo >> made'\n    run""")
    project.campaign(f"{building}cleanup = 'echo >> cleaned'")
    commits = history(upstream, "good good unbuildable")
    assert blamed(project, 0, "--good", commits[0]) == [commits[2]]
    assert len(project.lines("cleaned")) == len(project.lines("made")) > 1 and not project.folders("stages")


def test_a_bad_end_that_is_given_may_be_one_that_does_not_build(project, upstream):
    project.campaign(BUILDING)
    commits = history(upstream, "good good unbuildable unbuildable")
    assert blamed(project, 0, "--good", commits[0]) == [commits[2]] and not project.lines("ran")


def test_soak_bisects_a_broken_build_once(project, upstream):
    project.campaign(BUILDING)
    history(upstream, "good")
    project.expect(0, "soak", "--rounds=1")
    commits = history(upstream, "good unbuildable unbuildable")
    assert f"first bad commit: {commits[1]}" in project.expect(1, "soak", "--rounds=1", "--bisect").out
    history(upstream, "unbuildable")
    assert "Bisecting" not in project.expect(1, "soak", "--rounds=1", "--bisect").out
    history(upstream, "good")
    project.expect(0, "soak", "--rounds=1", "--bisect")


def test_a_failure_in_one_repeat_only_is_found_by_whole_sets(project, upstream):
    project.edit('!= "b bad"', '!= "b bad" || test "$OUTLAST_REPEAT" != 3')
    commits = history(upstream, "good good bad bad")
    assert "raise --repeats" in project.expect(1, "bisect", CELL, "--good", commits[0]).out
    assert blamed(project, 0, "--good", commits[0], "--repeats", "4") == [commits[2]]
    assert runs(project).count(("b", commits[1])) % 4 == 0


def come_and_go(project):
    """From now on a bad commit fails about every other run, by a fixed sequence of chances."""
    project.edit('!= "b bad"', '!= "b bad" || test $(($(wc -l < ran | cksum | cut -d " " -f 1) / 8 % 2)) = 0')


def test_a_failure_that_comes_and_goes_and_a_limit_that_is_carried_on_from(project, upstream):
    come_and_go(project)
    commits = history(upstream, "good good good good good bad bad bad bad")
    last = project.expect(1, "bisect", CELL, "--good", commits[0], "--max-runs", "9").out.splitlines()[-1]
    assert last.startswith("stopped after 9 runs; the likeliest range: ") and len(runs(project)) == 9
    out = project.expect(0, "bisect", CELL, "--good", commits[0]).out
    assert out.endswith(f"% sure\nfirst bad commit: {commits[5]}\n")
    stated = re.search(r"It failed \d+ of (\d+) runs", out)
    assert int(stated[1]) == runs(project).count(("b", commits[5]))
    made = len(runs(project))
    out = project.expect(1, "bisect", CELL, "--good", commits[0], "--duration", "0").out
    assert "s; the likeliest range: 9 commits" in out and len(runs(project)) == made


def test_soak_goes_back_past_a_lucky_pass(project, upstream):
    project.edit('!= "b bad"', '!= "b bad" || test -e lucky')
    lucky, commits = project.write("lucky"), []
    for qualities in ("good", "good bad bad", "bad"):
        commits += history(upstream, qualities)
        project.expect(0, "soak", "--rounds", "1")
    lucky.unlink()
    upstream.commit()
    assert f"first bad commit: {commits[2]}" in project.expect(1, "soak", "--rounds", "1", "--bisect").out


@pytest.mark.parametrize("build", ["", """build = 'echo >> built; touch "$OUTLAST_STAGE/built"'"""])
def test_each_set_finds_its_folders_as_the_build_left_them(project, upstream, build):
    project.campaign(f"""
        source.repo = "upstream"
        [jobs.stress]
        matrix.plan = ["b"]
        {build}
        run = 'mkdir "$OUTLAST_STAGE/new" "$OUTLAST_CHECKOUT/new"; grep -q good "$OUTLAST_CHECKOUT/quality"'
    """)
    commits = history(upstream, "good good bad")
    assert blamed(project, 0, "--good", commits[0]) == [commits[2]]
    assert len(project.lines("built")) <= 3


def test_a_subject_is_no_command_to_a_ci_runner(project, upstream):
    good, _ = history(upstream, "good bad")
    upstream.git("commit", "--amend", "--message=::error::##[error]planted")
    out = project.expect(0, "bisect", CELL, "--good", good).out
    assert "planted" in out and not re.search(r"^\s*::|##\[", out, re.MULTILINE)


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
    interrupted = Counter(commit for _, commit in runs(project))
    project.write("ran")
    assert blamed(project, 0, "--good", commits[0]) == [commits[5]]
    assert interrupted == Counter([commits[5], *(commit for _, commit in runs(project))])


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
