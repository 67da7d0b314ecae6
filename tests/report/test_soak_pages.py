import signal

from campaign.support import FOLLOWING, Repository
from harness import wait_until
from report.support import Page, bare, csv_rows, junit_cases, report, text_of, with_class

A, B = "stress[plan=a]", "stress[plan=b]"


def test_the_five_outcomes_of_a_ladder_have_signs_of_their_own(project, upstream):
    project.campaign(
        """
        source.repo = "upstream"
        [jobs.a]
        matrix.does = ["true true", "false true", "hang true", "hang false", "hang hang"]
        ladder = [{ timeout = 2 }, { timeout = 2 }]
        run = 'hang() { sleep 600; }; $(echo $does | cut -d " " -f $OUTLAST_RUNG)'
        """,
        slots=5,
    )
    upstream.commit()
    project.expect(1, "soak", "--rounds", "1")
    job = report(project, page="job-a.html")
    assert list(job.history().values()) == [["✓"], ["✕"], ["✓2"], ["✕2"], ["T2"]]
    assert [text_of(each) for each in with_class(job.part("history"), "legend")[0]] == [
        *("✓ passed on rung 1", "✓2 passed on rung 2"),
        *("✕ failed on rung 1", "✕2 failed on rung 2", "T2 timeout on rung 2"),
    ]
    assert ["✓2 passed on rung 2", "a[does=hang true]", "timeout on rung 1"] in job.follow("project").rows(
        "attention"
    )


def test_history_names_the_commit_that_broke_a_cell(project, upstream):
    project.campaign(FOLLOWING)
    soaked = []
    for quality, code in (("unbuildable", 1), ("good", 0)):
        soaked.append(upstream.commit(quality=quality))
        project.expect(code, "soak", "--rounds", "1")
    upstream.commit()
    culprit = upstream.commit(quality="bad")
    for _ in range(2):
        soaked.append(upstream.commit())
        project.expect(1, "soak", "--rounds", "1", "--bisect")

    index = report(project)
    since = f"Last passed at {soaked[1][:10]}, and next failed at {soaked[2][:10]}."
    assert index.rows("attention") == [["✕ failed", B, f"exit status 1 {since}"]]
    assert f"Commit {culprit[:10]}, change 3: 1 cell fails" in index.text("attention")
    assert f"First bad commit: {culprit[:10]}" in index.text("bisections")
    assert index.follow("vm").history() == {"vm": ["B", "✓", "✓", "✓"]}
    job = index.follow("stress")
    # A bisection's commits are no columns.
    assert [text_of(each) for each in job.part("history").findall(".//thead//th")] == [c[:10] for c in soaked]
    assert job.history() == {A: ["B", "✓", "✓", "✓"], B: ["B", "✓", "✕", "✕"]}
    assert "B build failed" in job.text("history")
    assert culprit[:10] in index.follow(B).text("attempts") and soaked[3] in junit_cases(project)[B][0].text
    assert {row["bisect"] for row in csv_rows(project) if row["commit"] == culprit} == {"true"}


def test_a_bisection_without_an_answer_blames_no_commit(project, upstream):
    project.campaign(FOLLOWING)
    good, *suspects = (upstream.commit(quality=each) for each in ("good", "unbuildable", "bad"))
    project.expect(1, "bisect", B, "--good", good, "--bad", suspects[1])
    project.expect(1, "bisect", A, "--good", good, "--bad", suspects[1])
    index = report(project)
    failed, ranged = (row[1] for row in index.rows("bisections"))
    assert failed.startswith("No answer") and "2 candidates" in ranged
    assert all(commit[:10] in ranged for commit in suspects) and not with_class(index.root, "culprit")
    assert {style for style, _ in index.tiles().values()} == {"pending"}


def test_a_pass_on_an_older_commit_is_told_from_one_on_the_newest(project, upstream):
    project.campaign(FOLLOWING)
    upstream.commit(quality="good")
    project.expect(0, "soak", "--rounds", "1")
    newest = upstream.commit(quality="bad")
    project.expect(0, "soak", "--cells", "1")
    index = report(project)
    assert (index.tiles()[A], index.tiles()[B]) == (("passed", "✓ passed"), ("behind", "(✓) passed"))
    assert f"Tested up to {newest[:10]}; 1 of the passes is from older commits" in bare(index.text())
    assert index.follow("stress").history() == {A: ["✓", "✓"], B: ["✓", ""]}


def test_results_that_differ_at_one_commit(project, upstream):
    project.campaign("source.repo = 'upstream'\njobs.a.run = 'test ! -e broken'")
    commit = upstream.commit()
    project.expect(0, "soak", "--rounds", "1")
    broken = project.write("broken")
    project.expect(1, "soak", "--rounds", "1")
    index = report(project)
    assert f"It failed at {commit[:10]}, where it had passed before." in index.text("attention")
    assert Page(project.root / "site/job-a.html").history() == {"a": ["✕"]}
    broken.unlink()
    project.expect(0, "soak", "--rounds", "1")
    assert report(project, page="job-a.html").history() == {"a": ["~"]}


def test_cells_that_share_a_value_stand_together_and_old_rounds_drop_out(project):
    project.campaign(
        """
        [jobs.a]
        matrix = { suite = ["x", "y"], plan = [1] }
        include = [{ suite = "x", plan = 2 }]
        run = "true"
        """
    )
    project.expect(0, "soak", "--rounds", "123")
    job = report(project, page="job-a.html")
    assert [row[0] for row in job.rows("history")] == ["suite=x", "plan=1", "plan=2", "suite=y", "plan=1"]
    assert job.history()["a[plan=2,suite=x]"] == ["✓"] * 120 and "3 older columns" in job.text("history")


def test_a_running_soak_keeps_whole_pages_current(project, upstream):
    project.campaign(
        """
        source.repo = "upstream"
        jobs.a = { matrix.n = [1, 2], run = 'sleep 0.1; test ! -e "$OUTLAST_CHECKOUT/bad"' }
        """
    )
    upstream.commit()
    soak = project.start_outlast("soak", "--html", "site")
    index = project.root / "site/index.html"
    wait_until(index.exists)
    bad = upstream.commit(bad="")

    def shown():
        pages = [Page(path) for path in project.root.glob("site/**/*.html")]  # each is whole, at any moment
        return len(pages) >= 4 and f"Suspects: {bad[:10]}" in Page(index).text()

    wait_until(shown)
    by_hand = project.expect(0, "report", "--html", "site")
    ran = project.stop(soak, signal.SIGTERM)
    assert "could not" not in ran.out and "Wrote" in by_hand.out, ran


def test_a_companion_that_broke_a_cell_is_named(project, upstream):
    project.campaign(
        """
        source = { repo = "upstream", companions.binding.repo = "binding" }
        jobs.a.run = 'test ! -e "$OUTLAST_CHECKOUT_BINDING/broken"'
        """
    )
    upstream.commit()
    binding = Repository(project, "binding")
    old = binding.commit()
    project.sweep()
    new = binding.commit(broken="")
    project.sweep(75)
    assert f"failed, with binding now at {new[:10]}\n" in project.expect(0, "status").out
    assert f"Suspects: binding going from {old[:10]} to {new[:10]};" in report(project).text("attention")
