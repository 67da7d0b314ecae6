"""The machine changes between two runs, in which a commit that only touches the docs has come as well."""

import json
import re
import shlex

import pytest

from report.support import bare, report, text_of, with_class

HEADING = r"[Ff]irst seen \d{4}-\d\d-\d\d \d\d:\d\d UTC, cause unconfirmed: "
# The file `machine` stands for all that is not in the repository.
CAMPAIGN = """
    source.repo = "upstream"
    notify.command = 'cat >> told'
    [jobs.bench]
    matrix.n = [1, 2]
    run = 'read code < "$OUTLAST_CHECKOUT/code"; read machine < machine; echo "$((code * machine * n))"'
    metrics.time = { pattern = '(.+)', unit = "ms" }
"""


def headings(page):
    return [text_of(each) for each in page.root.iter("h3") if ":" in text_of(each)]


def follow_the_advice(project, page, code):
    (command,) = re.findall(
        r"To find out: outlast (.*)", text_of(with_class(page.part("attention"), "hint")[0])
    )
    return project.expect(code, *shlex.split(command)).out


def nights(project, upstream, *command, machine="2", code="1000", exit=0):
    """Runs the command before a commit and a change to the machine, and after them. Returns the commit."""
    project.write("machine", "1\n")
    upstream.commit(code="1000\n")
    project.expect(0, *command)
    project.write("machine", f"{machine}\n")
    commit = upstream.commit(code=f"{code}\n", docs="reworded")
    project.expect(exit, *command)
    return commit[:10]


def test_a_slower_machine_makes_a_commit_a_suspect_until_a_bisection_clears_it(project, upstream):
    project.campaign(CAMPAIGN, slots=1)
    commit = nights(project, upstream, "soak", "--rounds=4")
    index = report(project)
    (heading,) = headings(index)
    assert re.fullmatch(f"{HEADING}1 metric in 2 cells", heading) and not with_class(index.root, "culprit")
    assert f"Suspects: {commit}; the machine. To find out" in bare(index.text("attention"))
    assert index.rows("commits")[0][2] == "suspect: 1 metric in 2 cells"
    for said in (project.expect(0, "status").out, project.read("summary.md").replace("`", "")):
        assert re.search(HEADING, said) and f"Suspects: commit {commit}, change 1; the machine." in said
    told = [json.loads(line)["message"] for line in project.lines("told")]
    assert len(told) == 2 and all(each.endswith(f"..{commit}; the machine.") for each in told)

    # The page asks for each cell in turn.
    assert "do not differ" in follow_the_advice(project, index, 1)
    index = report(project)
    assert "showed no such change in 1 of the 2 cells" in index.text("attention")
    assert "do not differ" in follow_the_advice(project, index, 1)
    index, status = report(project), project.expect(0, "status").out
    said = index.text("attention")
    assert (
        "Suspects: the machine. In a bisection, the commits before and after showed no such change." in said
    )
    assert commit not in said + project.read("summary.md") and index.rows("commits")[0][2] == ""
    assert status.count("a bisection has cleared the commits") == 2 and "Suspects: the machine." in status


def test_a_commit_that_did_a_part_of_a_slowdown_has_one_figure_everywhere(project, upstream):
    project.campaign(CAMPAIGN, slots=1)
    commit = nights(project, upstream, "soak", "--rounds=4", code="1300")
    assert "it is 30% slower" in follow_the_advice(project, report(project), 0)
    index, event = report(project), f"ommit {commit}, change 1: 1 metric in 2 cells"
    assert headings(index) == [f"C{event}"]
    assert "from 2000 ms to 2600 ms in the bisection, and in all from 1000 ms to 2600 ms" in index.text()
    told = json.loads(project.lines("told")[-1])["message"]
    assert told == f"c{event} (time 30% slower)" and told in project.expect(0, "status").out
    for said in (index.text("attention"), index.follow("bench[n=1]").text(), project.read("summary.md")):
        assert set(re.findall(r"\d+% slower", said)) == {"30% slower"}


@pytest.mark.parametrize(
    ("keys", "machine"), [('unit = "ms", max = 2500', "3"), ('unit = "ms"', "1+")], ids=["bound", "error"]
)
def test_a_failure_that_the_machine_causes_is_no_commits(project, upstream, keys, machine):
    project.campaign(CAMPAIGN.replace('unit = "ms"', keys).replace("[1, 2]", "[1]"), slots=1)
    commit = nights(project, upstream, "run", machine=machine, exit=75)
    index = report(project)
    (heading,) = headings(index)
    assert re.match(f"{HEADING}1 cell fails", heading) and not with_class(index.root, "culprit")
    assert f"Suspects: {commit}; the machine; chance." in bare(index.text("attention"))
    assert "the good one is bad" in follow_the_advice(project, index, 1)
    for said in (report(project).text("attention"), project.expect(0, "status").out):
        assert "Suspects: an older commit; the machine; chance." in said
        assert "the commit that last passed failed too" in said and "To find out" not in said


def test_a_build_that_the_machine_breaks_is_no_commits(project, upstream):
    project.campaign(f"{CAMPAIGN}build = 'grep -q 1 machine'".replace("[1, 2]", "[1]"))
    commit = nights(project, upstream, "run", exit=75)
    index = report(project)
    assert f"Suspects: {commit}; the machine; chance." in bare(index.text("attention"))
    assert "the good one is bad" in follow_the_advice(project, index, 1)
    assert "Suspects: an older commit; the machine; chance." in report(project).text("attention")


def test_a_good_end_that_no_longer_builds_clears_no_commit_of_a_failed_run(project, upstream):
    project.campaign("""
        source.repo = "upstream"
        [jobs.a]
        build = 'grep -q 1 machine || grep -q new "$OUTLAST_CHECKOUT/code"'
        run = '! grep -q new "$OUTLAST_CHECKOUT/code"'
    """)
    commit = nights(project, upstream, "run", code="new", exit=75)
    assert "the good one is untestable" in follow_the_advice(project, report(project), 1)
    assert f"Suspects: {commit}; the machine; chance." in bare(report(project).text("attention"))
