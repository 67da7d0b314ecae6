"""One commit's failures and steps are told once, and of the right commit."""

import json
import re
from itertools import permutations
from types import SimpleNamespace

import pytest

from outlast._campaign.config.campaign import Campaign
from outlast._campaign.state.blame import Blame
from outlast._campaign.state.commits import Commit
from outlast._campaign.state.incidents import group
from outlast._campaign.state.steps import Move
from outlast._campaign.state.symptoms import Symptom
from outlast._ledger.campaign.rows import Bisection
from report.support import bare, report, text_of, with_class

CAMPAIGN = """
    source.repo = "upstream"
    notify.command = 'cat >> told'
    [jobs.bench]
    matrix.n = [1, 2]
    run = 'read f < "$OUTLAST_CHECKOUT/f"; echo "ops=$((n * 6000 / f)) p99=$((f * 3000))"'
    metrics.ops = { pattern = 'ops=(\\d+)', unit = "ops/s" }
    metrics.p99 = { pattern = 'p99=(\\d+)', unit = "us" }
    [jobs.stress]
    matrix.plan = ["a", "b"]
    run = 'test ! -e "$OUTLAST_CHECKOUT/bad" || { echo "panicked at gc.rs"; false; }'
"""


def test_the_report_status_markdown_and_notices_tell_the_same_of_each_commit(project, upstream):
    project.campaign(CAMPAIGN, slots=1)
    upstream.commit(f="1\n")
    project.expect(0, "soak", "--rounds=4")
    slow, broken, tested = upstream.commit(f="3\n"), upstream.commit(bad=""), upstream.commit()
    project.expect(0, "soak", "--rounds=4", "--bisect", "--select=bench")
    project.expect(1, "soak", "--rounds=1", "--select=stress")
    project.expect(0, "bisect", "stress[plan=a]")
    failure = f"ommit {broken[:10]}, change 2: 2 cells fail"
    step, sizes = f"ommit {slow[:10]}, change 1: 2 metrics in 2 cells", "p99 200% slower, ops 67% slower"

    index = report(project)
    for page, headings in ((index, [failure, step]), (index.follow("stress"), [failure])):
        assert [text_of(each)[1:] for each in page.part("attention").iter("h3")] == headings
        assert page.text("attention").count("panicked at gc.rs") == 1
    assert "Found by bisection in 1 of the 2 cells" in index.text("attention")
    assert re.findall(r"\w+ \d+% slower", index.text("attention")) == sizes.split(", ")
    assert not re.search(r"\b([0-9a-f]{7}|[0-9a-f]{40})\b", index.text())
    assert [(row[0][:10], row[2]) for row in index.rows("commits")[:3]] == [
        (tested[:10], ""),
        (broken[:10], "2 cells fail"),
        (slow[:10], "2 metrics in 2 cells"),
    ]
    assert len(with_class(index.part("commits"), "failed")) == 2

    status, summary = project.expect(0, "status").out, project.read("summary.md").replace("`", "")
    assert f"c{failure}\n" in status and f"c{step} ({sizes})\n" in status
    assert status.count(f"ops 67% slower since {slow[:10]}, by bisection") == 2
    assert re.findall("### c(.*)", summary) == [failure, step]
    told = [json.loads(line) for line in project.lines("told")]
    assert [each["event"] for each in told if each["first"]] == ["slower", "bisected", "failed", "bisected"]
    messages = [each["message"] for each in told]
    assert f"c{step} ({sizes})" in messages and messages[-1] == f"c{failure}"
    assert messages[-2].startswith(f"2 cells failed at {tested[:10]}; now stress[plan=b]")


class Line:
    """Commits that are named by letters, in the order of the alphabet."""

    def added(self, old, new):
        return [Commit(chr(code)) for code in range(ord(new), ord(old), -1)]

    def __getitem__(self, name):
        return Commit(name)


@pytest.fixture
def incidents(tmp_path):
    file = tmp_path / "outlast.toml"
    file.write_text(
        "[jobs.a]\nmatrix.n = [0, 1, 2]\nrun = 'true'\nmetrics.ms = { pattern = '(.)', unit = 'ms' }"
    )
    cells = Campaign(file, None).cells

    def incidents(*ranges, found=(), later=None, moves=(SLOWER,) * 3, step=(), **samples):
        """Each cell has its move, or else fails, in its range.

        The first has had bisections, which `found` commits that made a `step`. One of them measured `samples`, and
        another measured the `later` ones.
        """
        symptoms = [
            Symptom(cell, *ends, 1, 0, move) for cell, ends, move in zip(cells, ranges, moves, strict=False)
        ]
        rows = [
            Bisection(1, cells[0].id, *ends, started, "found", commit, None, name, *step)
            for started, (name, ends, commit) in enumerate(found)
        ]
        runs = [
            SimpleNamespace(
                revision=commit, rung=1, values={"ms": value}, is_sample=True, sweep=1, started=started
            )
            for started, own in enumerate([samples, later or {}])
            for commit, values in own.items()
            for value in values
        ]
        return group(symptoms, Blame(Line(), rows, lambda _: runs))

    return incidents


@pytest.fixture
def causes(incidents):
    def causes(*ranges, **known):
        """What is confirmed, or else in brackets what is suspected."""
        found = incidents(*ranges, **known)
        return sorted(
            each.heading if each.is_confirmed else f"[{'; '.join(each.suspects)}]" for each in found
        )

    return causes


SLOWER, FASTER = Move("ms", 100, 200), Move("ms", 100, 50)
OTHER = [("p99", "ad", "b")]
ANY = ["[one of 3 commits, from b to d; the machine]"]


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ({"a": [100] * 3, "b": [200] * 3}, ["commit b"]),
        ({"a": [100] * 3, "b": [100] * 3, "d": [200] * 3}, ["one of 2 commits, from c to d"]),
        # The machine was slower during the bisection.
        ({"a": [180] * 3, "b": [180] * 3, "c": [360] * 3}, ["commit c"]),
        ({"b": [180] * 3, "c": [360] * 3}, ANY),
        # Too few, undecided, and contradictory.
        ({"a": [100] * 3, "b": [200] * 2}, ANY),
        ({"a": [100] * 3, "b": [200, 100, 200]}, ANY),
        ({"a": [100] * 3, "b": [200] * 3, "c": [100] * 3}, ANY),
        # Too noisy to differ from the good end.
        ({"a": [60, 100, 190], "b": [155, 160, 165]}, ANY),
        # The ends measure alike; they may not; and they differ, though by less than in the history.
        ({"a": [200] * 3, "d": [200] * 3}, ["[the machine]"]),
        ({"a": [100, 200, 300], "d": [100, 200, 300]}, ANY),
        ({"a": [200] * 3, "b": [200] * 3, "c": [240] * 3, "d": [240] * 3}, ["commit c"]),
        # The commits have made it faster.
        ({"a": [200] * 3, "d": [150] * 3}, ["[the machine]"]),
    ],
)
def test_the_bisection_of_another_metric_counts_by_its_samples_and_not_by_its_answer(
    causes, samples, expected
):
    assert causes("ad", found=OTHER, **samples) == expected


def test_a_bisection_that_found_an_older_step_does_not_explain_a_newer_one(causes):
    assert causes("cd", found=[("ms", "ad", "b")]) == ["[commit d; the machine]"]


def test_samples_of_two_bisections_are_not_set_against_each_other(causes):
    found = [("p99", "ab", "b"), ("p99", "ce", "e")]
    assert causes("bc", found=found, b=[100] * 8, later={"c": [200] * 8}) == ["[commit c; the machine]"]


def test_a_commit_that_made_a_cell_faster_is_not_blamed_for_a_slower_night(causes):
    assert causes("ab", found=[("ms", "ab", "b")], step=(200, 180)) == ["[commit b; the machine]"]


def test_a_bisected_commit_is_charged_with_what_it_did_itself(incidents):
    (found,) = incidents("ab", "ab", found=[("ms", "ab", "b")], step=(150, 180))
    assert str(found) == "commit b: 1 metric in 2 cells (ms 20% slower)"
    assert found.evidence == "Found and measured by bisection in 1 of the 2 cells."
    assert str(found.part(found.symptoms[1:])) == "probably commit b: 1 metric in 1 cell (ms 100% slower)"


@pytest.mark.parametrize(("bisected", "other"), list(permutations([SLOWER, FASTER, None], 2)))
def test_a_bisection_convicts_a_commit_of_one_kind_of_trouble(causes, bisected, other):
    found = causes("ab", "ab", moves=[bisected, other], found=[(bisected and "ms", "ab", "b")])
    assert found == [f"[commit b; the machine{'' if other else '; chance'}]", "commit b"]


def test_a_commit_that_is_cleared_in_one_cell_is_still_a_suspect_in_another(incidents):
    (found,) = incidents("ab", "ab", found=[("p99", "ab", "b")], a=[200] * 3, b=[200] * 3)
    assert (
        found.suspects == ["commit b", "the machine"]
        and "no such change in 1 of the 2 cells" in found.evidence
    )
    assert found.part(found.symptoms[:1]).suspects == ["the machine"]


def test_cells_share_a_cause_only_where_one_is_the_likeliest(causes):
    assert causes("ad", "ad", found=[("ms", "ad", "c")]) == ["commit c"]
    assert causes("ac", "bd") == ["[commit c; the machine]"]
    assert causes("ab", "cd", "ad") == ["[commit b; the machine]", "[commit d; the machine]", *ANY]


def test_a_failure_that_has_ended_is_still_its_commits(project, upstream):
    project.campaign("""source.repo = "upstream"\njobs.a.run = 'grep -q good "$OUTLAST_CHECKOUT/q"'""")
    commits = []
    for quality, code in (("good", 0), ("bad", 75), ("good", 0)):
        commits.append(upstream.commit(q=quality))
        project.sweep(code)
    index = report(project)
    assert index.part("attention") is None
    assert f"1 cell failed for a time Suspects: {commits[1][:10]}; the machine" in bare(index.text("changes"))
    project.expect(0, "bisect", "a")
    assert f"Commit {commits[1][:10]}, change 1: 1 cell failed for a time" in report(project).text("changes")


def test_a_commit_is_not_blamed_alone_for_what_an_edit_to_the_job_may_have_done(project, upstream):
    project.campaign("source.repo = 'upstream'\njobs.a.run = 'true'")
    upstream.commit()
    project.sweep()
    commit = upstream.commit()
    project.edit("true", "false")
    project.sweep(75)
    others = "; a change to the job or its inputs; the machine; chance."
    index = report(project)
    assert f"Suspects: {commit[:10]}{others}" in bare(index.text("attention"))
    assert f"Suspects: commit {commit[:10]}, change 1{others}" in project.expect(0, "status").out


def test_a_bisection_makes_a_step_known_and_a_second_step_does_not_hide_the_first(project, upstream):
    project.campaign("""
        source.repo = "upstream"
        jobs.a = { run = 'cat "$OUTLAST_CHECKOUT/ms"', repeats = 3, metrics.ms = { pattern = '(.+)', unit = "ms" } }
    """)
    commits = [upstream.commit(ms="100"), upstream.commit(ms="150")]
    project.expect(0, "bisect", "a", "--metric=ms", "--good", commits[0])
    for ms in ("150", "300", "600"):
        commits.append(upstream.commit(ms=ms))
        project.sweep()
        upstream.commit()
        project.sweep()
    said = report(project).text("attention")
    assert set(re.findall(r"(?:Commit|Suspects:) (\w+).*?ms (\d+)% slower", said)) == {
        (commits[1][:10], "50"),
        (commits[3][:10], "100"),
        (commits[4][:10], "100"),
    }


def test_repeats_that_passed_on_different_rungs_are_not_pooled(project):
    project.campaign("""
        [jobs.a]
        repeats = 3
        ladder = [{ timeout = 2, env.ms = 100 }, { timeout = 60, env.ms = 1 }]
        run = '[ "$OUTLAST_REPEAT $OUTLAST_RUNG" != "3 1" ] || sleep 60; echo "$((ms + OUTLAST_REPEAT))"'
        metrics.ms.pattern = '(.+)'
    """)
    project.sweep()
    assert project.cells()["a"]["metrics"]["ms"]["samples"] == [101, 102]
    note = "values are of rung 1, without 1 repeat on another"
    assert note in project.expect(0, "status").out
    (row,) = report(project, page="job-a.html").rows("cells")
    assert row[2].startswith("101.5") and row[-1] == note
