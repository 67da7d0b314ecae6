"""What runs beside what, needs, and clean-up."""

from collections import Counter
from pathlib import Path

from campaign.support import HOLD, most_at_once, outcomes

MARK = "echo +{0} >> marks; sleep 0.2; echo -{0} >> marks"


def test_builds_go_on_while_runs_fill_their_own_partition(project):
    project.campaign(
        f"""
        partitions.bench.max_jobs = 2
        [jobs.a]
        partition = "bench"
        matrix.n = [1, 2, 3, 4]
        build = '{MARK.format("b")}; echo >> built'
        run = 'echo +r >> marks; {HOLD}; echo -r >> marks'
        """,
        slots=1,
    )
    runner = project.start_outlast("run")
    project.await_lines("built", 4)
    assert project.lines("marks").count("+r") == 2
    project.write("go")
    assert project.finish(runner).code == 0
    assert [most_at_once([each for each in project.lines("marks") if kind in each]) for kind in "br"] == [
        1,
        2,
    ]


def test_resources_limit_what_overlaps(project):
    project.campaign(
        f"""
        partitions.local.resources = {{ vram = "8GiB" }}
        [jobs.half]
        matrix.n = [1, 2, 3, 4]
        uses.vram = "4GiB"
        run = 'echo + >> marks; {HOLD}; echo - >> marks'
        [jobs.free]
        run = 'until [ "$(grep -c + marks)" -ge 2 ]; do sleep 0.05; done; touch go'
        """,
        slots=5,
    )
    project.sweep()
    assert most_at_once(project.lines("marks")) == 2


def test_an_exclusive_run_overlaps_nothing_in_any_local_partition(project):
    project.campaign(
        f"""
        partitions.other = {{}}
        jobs.before = {{ partition = "other", run = '{MARK.format("o")}' }}
        jobs.alone = {{ exclusive = true, matrix.n = [1, 2], run = '{MARK.format("x")}' }}
        jobs.builds = {{ matrix.n = [1, 2], build = '{MARK.format("b")}' }}
        """,
        slots=4,
    )
    project.sweep()
    assert project.lines("marks")[:6] == ["+o", "-o", "+x", "-x", "+x", "-x"]


def test_repeats_never_overlap(project):
    project.campaign(f"[jobs.a]\nrepeats = 3\nrun = '{MARK.format('')}'", slots=4)
    project.sweep()
    assert project.lines("marks") == ["+", "-"] * 3


LIBRARY = """
    [jobs.lib]
    matrix.cc = ["gcc", "clang"]
    build = 'echo "$cc" >> built; test ! -e "$cc.broken"; echo "$cc" > "$OUTLAST_STAGE/cc"'
    cleanup = 'cat "$OUTLAST_STAGE/cc" >> cleaned'
    [jobs.use]
    needs = ["lib"]
    matrix.cc = ["gcc", "clang"]
    matrix.n = [1, 2]
    run = 'test ! -e "$cc$n.broken"; test "$(cat "$OUTLAST_STAGE_LIB/cc")" = "$cc"'
"""


def test_a_failed_need_blocks_only_its_own_dependants(project):
    project.campaign(LIBRARY)
    project.write("clang.broken")
    project.sweep(75)
    assert Counter(project.states().values()) == {"passed": 3, "failed": 1, "blocked": 2}
    assert project.cells()["use[cc=clang,n=1]"]["reason"] == "needs lib[cc=clang]"
    assert "--retry-failed" in project.sweep(1, "--until-settled").out
    assert Counter(project.lines("built")) == {"gcc": 1, "clang": 4}


def test_folders_stay_until_every_dependant_has_passed(project):
    project.campaign(LIBRARY)
    broken = project.write("clang2.broken")
    project.sweep(75, "--select", "use[*n=2]")
    assert project.lines("cleaned") == []
    project.sweep(75)
    assert project.lines("cleaned") == ["gcc"]
    assert [name.partition("-")[0] for name in project.folders("stages")] == ["lib", "use"]
    broken.unlink()
    project.sweep()
    assert project.lines("cleaned") == ["gcc", "clang"] and len(project.lines("built")) == 2
    assert project.folders("stages") == project.folders("trash") == []


def test_a_folder_that_is_gone_but_wanted_is_made_again(project):
    project.campaign(LIBRARY)
    project.sweep()
    project.edit("matrix.n = [1, 2]", "matrix.n = [1, 2]\ninclude = [{ cc = 'gcc', n = 3 }]")
    project.sweep()
    assert Counter(project.lines("built")) == {"gcc": 2, "clang": 1}
    assert outcomes(project.cells()["use[cc=gcc,n=1]"]) == ["passed"]


def test_more_repeats_build_again_and_keep_the_earlier_ones(project):
    project.campaign("""
        [jobs.a]
        repeats = 1
        build = 'echo build >> ran; touch "$OUTLAST_STAGE/exe"'
        run = 'test -e "$OUTLAST_STAGE/exe"; echo "$OUTLAST_REPEAT" >> ran'
    """)
    project.sweep()
    project.edit("repeats = 1", "repeats = 3")
    project.sweep()
    assert project.lines("ran") == ["build", "1", "build", "2", "3"]


def test_where_fixes_an_axis(project):
    project.campaign(LIBRARY.replace('["lib"]', '[{ job = "lib", where.cc = "gcc" }]'))
    project.sweep(75, "--select", "use")
    assert project.lines("built") == ["gcc"]
    assert project.states()["use[cc=clang,n=1]"] == "failed"


def test_a_build_starts_in_an_empty_folder_after_a_failure(project):
    project.campaign("""
        [jobs.a]
        build = 'ls -A "$OUTLAST_STAGE" >> found; touch "$OUTLAST_STAGE/half"; false'
        run = "touch ran"
        max_tries = 2
    """)
    project.sweep(1, "--until-settled")
    assert project.lines("found") == [] and not (project.root / "ran").exists()


def test_keep_and_a_failed_cleanup_leave_the_folder(project):
    project.write("precious/file")
    project.campaign("""
        jobs.kept = { keep = true, run = 'echo "$OUTLAST_STAGE" >> left' }
        jobs.messy = { cleanup = "false", run = 'echo "$OUTLAST_STAGE" >> left' }
        jobs.links = { run = 'ln -s "$PWD/precious" "$OUTLAST_STAGE"' }
    """)
    assert "warning: the cleanup of messy failed" in project.sweep().out
    assert set(project.states().values()) == {"passed"}
    assert project.folders("stages") == sorted(Path(each).name for each in project.lines("left"))
    assert (project.root / "precious/file").exists()


def test_only_a_timeout_goes_down_the_ladder(project):
    project.campaign(
        """
        [jobs.a]
        matrix.acts = ["true -", "false -", "hang true", "hang false", "hang hang"]
        ladder = [{ timeout = 1, env.FIELD = 1 }, { timeout = 1, env.FIELD = 2 }]
        run = '''
        hang() { sleep 300; }
        test "$FIELD" = "$OUTLAST_RUNG"
        $(echo "$acts" | cut -d " " -f "$FIELD")
        '''
        """,
        slots=5,
    )
    swept = project.sweep(75).out
    assert [(outcomes(cell), cell["tries"]) for cell in project.cells().values()] == [
        (["passed"], 0),
        (["failed"], 1),
        (["timeout", "passed"], 0),
        (["timeout", "failed"], 1),
        (["timeout", "timeout"], 1),
    ]
    notes = [
        "passed on rung 1",
        "failed on rung 1",
        "passed on rung 2",
        "failed on rung 2",
        "timeout on rung 2",
    ]
    for line, note in zip(project.expect(0, "status").out.splitlines(), notes, strict=False):
        assert note in line
    assert swept.count("rung 1/2") == 5 and swept.count("rung 2/2") == 3


def test_a_timeout_counts_from_the_real_start(project):
    project.campaign(
        """
        jobs.first = { build = "sleep 300", build_timeout = 1.5 }
        jobs.second = { run = "true", timeout = 1 }
        """,
        slots=1,
    )
    project.sweep(75)
    assert [outcomes(cell) for cell in project.cells().values()] == [["timeout"], ["passed"]]
