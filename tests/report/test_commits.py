"""What a campaign's report says of commits, changes and logs."""

import shutil

import pytest

from campaign.backends.slurm.conftest import cluster, sandbox  # noqa: F401
from campaign.support import FOLLOWING
from outlast._analysis.changes import steps
from report.support import Page, bare, report, text_of, with_class
from seeds import seeded

B = "stress[plan=b]"
MEASURED = """
    source.repo = "upstream"
    [jobs.bench]
    matrix.config = ["A", "B"]
    run = 'echo $(($(cat "$OUTLAST_CHECKOUT/$config") + OUTLAST_REPEAT))'
    metrics.ops = { pattern = '(.+)', unit = "ops/s" }
"""


def columns(page):
    return [text_of(each).split()[0] for each in page.part("history").findall(".//thead//th")]


@pytest.mark.parametrize(("repeats", "verdict"), [(5, "↘ worse"), (1, "≈ unsure")])
def test_the_first_page_says_that_a_metric_fell_and_where(project, upstream, repeats, verdict):
    project.campaign(f"{MEASURED}repeats = {repeats}")
    commits = []
    for ops in (1000, 1004, 998, 700):
        commits.append(upstream.commit(A="1000", B=str(ops)))
        project.sweep()
    index = report(project)
    said = index.text("attention" if repeats > 1 else "changes")
    assert f"1 metric in 1 cell Suspects: {commits[3][:10]}; the machine." in bare(said)
    assert f"{verdict} ops 30% slower in bench[config=B]" in said
    assert f"commit {commits[3][:10]}, change 3" in project.read("summary.md")
    if repeats > 1:
        assert "Against config=A, 1 comparison: 1 worse" in index.text()
        (row,) = index.follow("bench").rows("verdicts")
        assert row[5:] == [
            *project.expect(0, "compare", "--axis=config", "--base=A").out.split("\n")[1].split("  ")[-3:-1]
        ]


def test_noise_is_seldom_taken_for_a_change_and_a_step_is_found():
    alarms = found = 0
    for random in seeded(200):
        levels = [100 * random.gauss(1, 0.02) for _ in range(20)]
        points = [[level * random.gauss(1, 0.03) for _ in range(5)] for level in levels]
        alarms += any(steps(points, 0.05, 0.05 / 19))
        points[12:] = [[each * 0.7 for each in point] for point in points[12:]]
        found += any(step.first == 12 and step.sure for step in steps(points, 0.05, 0.05 / 19))
    assert alarms <= 20 and found >= 198, (alarms, found)


def test_a_huge_step_in_a_short_and_noisy_history_is_still_listed():
    nights = [[level * share for share in (0.8, 0.9, 1, 1.1, 1.3)] for level in (400, 600, 90, 60)]
    assert [(step.first, step.sure) for step in steps(nights, 0.3, 0.01)] == [(2, False)]


def test_untested_commits_are_named_until_a_bisection_with_any_ends_explains_the_failure(project, upstream):
    project.campaign(FOLLOWING)
    first, good = upstream.commit(quality="good"), upstream.commit()
    project.sweep()
    between, culprit, bad = upstream.commit(), upstream.commit(quality="bad"), upstream.commit()
    project.sweep(75)
    index = report(project)
    suspects = f"Suspects: {bad[:10]}; {culprit[:10]}; {between[:10]}; the machine; chance."
    assert f"1 cell fails {suspects} To find out: outlast bisect '{B}'" in bare(index.text("attention"))
    assert [(row[0][:10], *row[1:]) for row in index.rows("commits")] == [
        (bad[:10], "change 4", "suspect: 1 cell fails", "2 passed, 1 failed"),
        (culprit[:10], "change 3", "suspect: 1 cell fails", "never tested"),
        (between[:10], "change 2", "suspect: 1 cell fails", "never tested"),
        (good[:10], "change 1", "", "3 passed"),
    ]
    assert "Last passed" in index.follow("1 failed").text()
    project.expect(0, "bisect", B, "--good", first, "--bad", upstream.commit())
    assert f"Commit {culprit[:10]}, change 3: 1 cell fails" in report(project).text("attention")
    shutil.rmtree(project.root / ".outlast/clones")
    said = report(project).text("attention")
    assert f"Last passed at {good[:10]}, and next failed at {bad[:10]}." in said and "Commit" not in said


@pytest.mark.parametrize("command", [["run"], ["soak", "--rounds=1"]], ids=" ".join)
def test_a_branch_that_is_reset_reads_in_the_order_of_events(project, upstream, command):
    project.campaign(FOLLOWING)
    commits = []
    for quality in ("good", "good", "bad"):
        commits.append(upstream.commit(quality=quality))
        project.outlast(*command)
    upstream.git("reset", "--hard", commits[0])
    project.expect(0, *command)
    index = report(project)
    assert "3 of 3 cells passed" in index.text() and "older commit" not in index.text()
    assert columns(index.follow("stress")) == [commits[each][:10] for each in (0, 1, 2, 0)]
    assert [row[3].endswith("not on the branch") for row in index.rows("commits")] == [
        False,
        True,
        True,
        False,
    ]
    new = upstream.commit(quality="bad")
    project.outlast(*command)
    assert f"Suspects: commit {new[:10]}, change 3; the machine" in project.expect(0, "status").out
    since = f"Last passed at {commits[0][:10]}, and next failed at {new[:10]}."
    assert bare(report(project).text("attention")).endswith(since)


def test_a_commit_that_is_run_later_on_request_stands_in_its_place(project, upstream):
    project.campaign(FOLLOWING)
    old, new = upstream.commit(quality="good"), upstream.commit(quality="bad")
    project.sweep(75)
    project.sweep(0, "--at", old)
    assert columns(report(project, page="job-stress.html")) == [old[:10], new[:10]]


@pytest.mark.parametrize("how", ["exit 101", "exit 0"])
def test_the_lines_that_decided_are_shown_and_lead_into_the_whole_log(project, how):
    line = r"\033[1;31mthread <main> panicked\033[0m at a.rs"
    keys = "reject = 'pani.ked'" * (how == "exit 0")
    project.campaign(
        f"""[jobs.a]\nrun = '''echo 0 failed; seq 3000; printf '{line}\\nwhy\\n'; seq 3000; {how}'''\n{keys}"""
    )
    project.sweep(75)
    index = report(project)
    assert "3002: thread <main> panicked at a.rs 3003: why" in index.text("attention")
    assert "panicked at a.rs\nwhy" in project.read("summary.md")
    log = index.follow("a").follow("The whole log")
    assert text_of(log.part("l3002")) == "thread <main> panicked at a.rs"
    assert with_class(log.root, "c1")[0].get("class") == "c1 bold" and len(log.text("log").split()) == 6008
    project.expect(0, "prune", "--keep", "0")
    report(project)
    assert not list(project.root.glob("site/logs/*"))


def test_attempts_on_slurm_name_their_job_and_node(project, cluster):  # noqa: F811
    project.campaign("""
        partitions.big.scheduler = "slurm"
        [jobs.a]
        partition = "big"
        matrix.node = ["n1", "nowhere"]
        options = ["--nodelist=$node"]
        run = 'echo "fatal: job $SLURM_JOB_ID"; exit 3'
    """)
    project.sweep(75)
    index, job = report(project), project.cells()["a[node=n1]"]["attempts"][0]
    assert f"fatal: job {job['job_id']}" in index.text("attention") and "sbatch:" in index.text("attention")
    assert f"On big, {job['host']}, job {job['job_id']}." in index.follow("a[node=n1]").text("attempts")
    assert "No log" in index.follow("a[node=nowhere]").text("attempts")
    assert Page(project.root / "site/job-a.html").tiles()["a[node=n1]"][0] == "failed"


def test_attempts_over_ssh_name_their_host_and_show_its_log(project, sshd):
    project.campaign("""
        partitions.boxes = { scheduler = "ssh", hosts = { alpha = 1 } }
        jobs.a = { partition = "boxes", run = 'echo "fatal: on $MACHINE"; exit 3' }
    """)
    project.sweep(75)
    index, (attempt,) = report(project), project.cells()["a"]["attempts"]
    assert "1: fatal: on alpha" in index.text("attention")
    cell = index.follow("a")
    assert f"On boxes, {attempt['host']}" in cell.text("attempts")
    assert cell.follow("The whole log").text("log") == "fatal: on alpha"
