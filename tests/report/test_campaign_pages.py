import signal

from campaign.support import HOLD
from report.support import HOSTILE, Page, csv_rows, junit_cases, report, text_of, toml, verdicts, with_class


def test_every_state_is_shown_as_it_is(project):
    project.campaign(
        """
        [jobs.server]
        matrix.engine = ["good", "broken"]
        build = 'echo "compiling $engine"; test $engine = good'
        max_tries = 1
        [jobs.bench]
        needs = ["server"]
        matrix.engine = ["good", "broken"]
        matrix.threads = [1, 2]
        run = 'echo "THREADS $threads"'
        check = 'echo "all the details"; echo "too slow"; test $threads = 1'
        [jobs.later]
        run = "true"
        """
    )
    project.sweep(75, "--select", "bench")
    index = report(project)
    assert [text_of(each) for each in with_class(index.root, "totals")[0]] == [
        *("2 ✓ passed", "0 » skipped", "1 ✕ failed", "1 ■ spent"),
        *("2 ⊘ blocked", "1 · pending", "0 ▸ running"),
    ]
    assert {cell: style for cell, (style, _) in index.tiles().items()} == project.states()
    assert index.rows("attention") == [
        ["■ spent", "server[engine=broken]", "exit status 1; 1 of 1 tries used Blocks 2 cells."],
        ["✕ failed", "bench[engine=good,threads=2]", "too slow; 1 of 4 tries used"],
    ]
    assert index.follow("bench").rows("matrix") == [
        ["good", "✓ passed", "✕ failed"],
        ["broken", "⊘ blocked", "⊘ blocked"],
    ]
    cell = index.follow("bench[engine=good,threads=2]")
    assert "THREADS 2" in cell.text("attempts") and "all the details" in cell.text("attempts")
    assert 'echo "THREADS $threads"' in cell.text("commands")
    assert "compiling good" in cell.follow("server[engine=good]").text("attempts")

    assert verdicts(project) == {
        "server[engine=good]": [],
        "server[engine=broken]": ["failure"],
        "bench[engine=good,threads=1]": [],
        "bench[engine=good,threads=2]": ["failure"],
        "bench[engine=broken,threads=1]": ["skipped"],
        "bench[engine=broken,threads=2]": ["skipped"],
        "later": ["skipped"],
    }
    cases = junit_cases(project)
    assert "compiling broken" in cases["server[engine=broken]"][0].text
    assert cases["bench[engine=broken,threads=1]"][0].text == "blocked: needs server[engine=broken]"


def test_a_campaign_that_has_never_run_is_all_pending(project):
    project.campaign("jobs.a.run = 'true'\njobs.a.metrics.m.pattern = '(1)'")
    assert report(project).tiles() == {"a": ("pending", "· pending")}
    assert verdicts(project) == {"a": ["skipped"]} and csv_rows(project) == []
    assert not (project.root / ".outlast").exists()


def test_a_pass_of_an_earlier_definition_is_no_pass(project):
    project.campaign("[jobs.a]\nrun = 'echo ops=17 # old'\nmetrics.ops.pattern = 'ops=(\\d+)'")
    project.sweep()
    project.edit("17 # old", "18 # new")
    job = report(project, page="job-a.html")
    assert job.tiles() == {"a": ("pending", "· pending")} and "17" not in job.rows("cells")[0]
    assert not with_class(job.follow("a").root, "passed") and not with_class(job.root, "passed")
    assert verdicts(project) == {"a": ["skipped"]}

    project.sweep()
    job = report(project, page="job-a.html")
    assert job.history() == {"a": ["○", "✓"]}
    assert "# new" in (commands := job.follow("a").text("commands")) and "# old" in commands
    assert [(row["ops"], row["current"]) for row in csv_rows(project)] == [
        ("17.0", "false"),
        ("18.0", "true"),
    ]


def test_a_running_attempt_and_then_a_lost_one_are_no_pass(project):
    project.campaign(
        f"""
        [jobs.a]
        repeats = 2
        run = 'echo "ops=4$OUTLAST_REPEAT"; if [ $OUTLAST_REPEAT = 2 ]; then echo >> held; {HOLD}; fi'
        metrics.ops.pattern = 'ops=(\\d+)'
        """
    )
    runner = project.start_outlast("run")
    project.await_lines("held")
    job = report(project, page="job-a.html")
    assert job.tiles() == {"a": ("running", "▸ running")} and job.rows("cells")[0][2] == "—"
    assert "ops=42" in job.follow("a").text("attempts") and verdicts(project) == {"a": ["skipped"]}

    project.stop(runner, signal.SIGKILL)
    index = report(project)
    assert index.tiles() == {"a": ("failed", "✕ failed")} and "the runner died" in index.text("attention")
    assert verdicts(project) == {"a": ["failure"]}
    assert [row["outcome"] for row in csv_rows(project)] == ["passed", "lost"]

    project.write("go")
    project.sweep()
    index = report(project)
    assert index.follow("a").text("history").count("?") == 2  # the mark, and its legend
    assert index.rows("attention") == [
        ["~ flaky", "a", "passed after 1 failure: the runner died while it ran"]
    ]


def test_some_of_the_repeats_are_no_pass(project):
    project.campaign("[jobs.a]\nrun = 'true'")
    project.sweep()
    project.sweep(0, "--fresh")
    project.edit("[jobs.a]", "[jobs.a]\nrepeats = 2")
    job = report(project, page="job-a.html")
    assert job.history() == {"a": ["…", "…"]} and "1 of 2 repeats" in job.text("cells")


def test_hostile_text_stays_text_in_every_field(project, tmp_path):
    text = toml(HOSTILE)
    script = f"cat <<'END'\n{HOSTILE}\nEND\nprintf 'm=3 \\033[31m\\000\\377\\n'"
    judge = toml(f'{script}; echo "$axis"; test $n = 1')
    file = project.write("<planted a='\"'>.toml")
    file.write_text(
        f"""
        partitions.{text} = {{}}
        [jobs._a--b]
        matrix.axis = [{text}, "../../x", "\\u001b\\r\\n\\u202e\\uffff", ""]
        matrix.n = [1, 2]
        partition = {toml(HOSTILE.replace("$", "$$"))}
        env.TEXT = {toml(HOSTILE.replace("$", "$$"))}
        ladder = [{{ env.RUNG = "<planted>" }}]
        expect = "<planted>"
        build = {toml(script)}
        run = {toml(script)}
        check = {judge}
        cleanup = {toml(script)}
        metrics.{text} = {{ pattern = 'm=(\\d)', unit = {text} }}
        """,
        encoding="utf-8",
    )
    project.sweep(75, file.name)
    index = report(project, file.name)
    name = f"_a--b[axis={HOSTILE},n=2]"
    cell = index.follow(name)
    for part in ("attempts", "commands", "metrics"):
        assert HOSTILE in cell.text(part)
    assert r"m=3 \x00�" in cell.text("attempts")
    assert HOSTILE in junit_cases(project)[name][0].get("message")
    assert r"_a--b[axis=\x1b\r" + "\n" + r"\u202e\uffff,n=1]" in junit_cases(project)
    assert {HOSTILE, "../../x", ""} < {row["axis"] for row in csv_rows(project)}
    (chart,) = project.root.glob("site/charts/*.svg")
    assert "&lt;/title&gt;" in chart.read_text(encoding="utf-8")
    assert len(list(project.root.glob("site/cells/*.html"))) == 8


def test_only_the_end_of_a_log_is_shown_and_a_pruned_one_is_said_to_be(project):
    project.campaign(
        """
        jobs.lines.run = 'seq 500000; exit 1'
        jobs.line.run = 'head -c 5000000 /dev/zero; echo END; exit 1'
        """
    )
    project.sweep(75)
    index = report(project)
    assert "499999 500000" in index.follow("lines").text("attempts") and "END" in index.follow("line").text()
    assert max(path.stat().st_size for path in project.root.glob("site/cells/*")) < 40_000
    assert (project.root / "junit.xml").stat().st_size < 30_000

    project.expect(0, "prune", "--keep", "0")
    attempts = report(project).follow("lines").text("attempts")
    assert "exit status 1" in attempts and "pruned" in attempts and "500000" not in attempts


def test_matrices_of_odd_shapes_show_each_cell_once(project):
    diagonal = ", ".join(f"{{ a = {n}, b = {n} }}" for n in range(30))
    project.campaign(
        f"""
        [jobs.ragged]
        matrix = {{ os = ["x", "y"], py = [3.9, 3.10], one = [true] }}
        exclude = [{{ os = "y", py = 3.9 }}]
        include = [{{ os = "x" }}, {{ extra = 1 }}, {{}}]
        run = "true"
        [jobs.diagonal]
        include = [{diagonal}]
        run = "true"
        [jobs.square]
        matrix = {{ a = {list(range(15))}, b = {list(range(15))} }}
        run = "true"
        """
    )
    index, states = report(project), project.states()
    for job in ("ragged", "diagonal", "square"):
        page = Page(project.root / f"site/job-{job}.html")
        assert page.tiles().keys() == {cell for cell in states if cell.startswith(job)}
        assert len(with_class(page.root, "tile")) == len(page.tiles())
    assert index.tiles().keys() == states.keys() and "225 pending" in index.text()
    assert not index.follow("diagonal").part("matrix").findall(".//td")  # it would be 97% gaps


def test_a_page_says_what_it_leaves_out(project):
    project.campaign(
        f"""
        jobs.many = {{ matrix.n = {list(range(205))}, run = "false" }}
        jobs.long = {{ repeats = 203, run = "true" }}
        """
    )
    project.sweep(75)
    index = report(project)
    assert len(index.rows("attention")) == 200 and "And 5 more" in index.text("attention")
    assert len(index.follow("many").rows("cells")) == 205
    cell = index.follow("long").follow("long")
    assert len(with_class(cell.root, "attempt")) == 200 and "3 older attempts" in cell.text("attempts")
    assert len(csv_rows(project)) == 408


def test_a_failed_cleanup_needs_attention_but_fails_nothing(project):
    project.campaign("jobs.a = { run = 'true', cleanup = 'exit 3' }")
    project.sweep()
    assert report(project).rows("attention") == [["… cleanup failed", "a", "exit status 3"]]
    assert verdicts(project) == {"a": []}
