"""Environments, skips, expected failures, references and scripts, as a site's engineer meets them."""

import re
import tomllib
from pathlib import Path

import pytest

LMOD = Path("/usr/share/lmod/lmod/libexec/lmod")


@pytest.mark.skipif(not LMOD.exists(), reason="needs Debian's lmod")
def test_lmod_reaches_the_build_and_the_run_and_a_missing_module_fails(project):
    project.write("modules/cc/1.lua", 'setenv("CC", "one")')
    project.env |= {"LMOD_CMD": str(LMOD), "MODULEPATH": f"{project.root}/modules", "HOME": str(project.root)}
    project.campaign("""
        environments = { good.prepare = "module load cc", bad.prepare = "module load cc/2" }
        [jobs.a]
        environments = ["*", "+cuda"]
        build = 'echo "$CC" > "$OUTLAST_STAGE/cc"'
        run = 'echo "$environment $(cat "$OUTLAST_STAGE/cc") $CC" >> ran'
    """)
    assert "a[environment=+cuda]  no environment is +cuda" in project.sweep(75).out
    assert project.lines("ran") == ["good one one"]
    assert list(project.states().values()) == ["passed", "failed", "skipped"]


def test_a_skipped_build_skips_its_dependants_until_it_builds(project):
    project.campaign("""
        [jobs.make]
        matrix.n = [1, 2]
        build = '[ $n = 1 ] || [ -e gpu ] || exit 77; echo $n > "$OUTLAST_STAGE/n"'
        cleanup = 'echo $n >> cleaned'
        skip_exit = 77
        [jobs.test]
        matrix.n = [1, 2]
        needs = ["make"]
        run = 'echo $n >> ran'
        [jobs.deep]
        matrix.n = [2]
        needs = ["test"]
        run = 'echo deep >> ran'
        [jobs.all]
        needs = ["make"]
        run = 'echo "$OUTLAST_STAGE_MAKE" | while read -r it; do echo "all $(cat "$it/n")" >> ran; done'
    """)
    out = project.sweep().out
    assert "test[n=2]  needs make[n=2], which was skipped" in out and "deep[n=2]  needs test[n=2]" in out
    assert sorted(project.lines("ran")) == ["1", "all 1"] and project.lines("cleaned") == ["1"]
    project.write("gpu")
    project.sweep(0, "--fresh", "--select", "make[n=2]")
    project.sweep()
    assert project.lines("ran")[2:] == ["2", "deep"]


KNOWN = """
    notify.command = 'echo "$OUTLAST_EVENT $OUTLAST_CELL" >> told'
    jobs.a = { run = 'echo >> ran; [ -e mended ] || exit 3', retries = 2 }
    jobs.b = { needs = ["a"], run = 'true' }
"""


def test_an_expected_failure_is_done_and_is_a_failure_again_without_its_entry(project):
    project.campaign(KNOWN)
    project.write("site.toml", "[[expected_failures]]\ncells = 'a'\nreason = 'ticket 7'\nmatch = 'status 3'")
    assert "a  expected failure (ticket 7): exit status 3" in project.sweep(0, "--site", "site.toml").out
    assert len(project.lines("ran")) == 1 and not project.lines("told")
    assert project.states() == {"a": "failed", "b": "blocked"}
    project.write("other.toml", project.read("site.toml").replace("status 3", "timeout"))
    assert project.states("--site", "other.toml")["a"] == "failed"
    assert "2 turns: 2 skipped" in project.expect(0, "soak", "--rounds=2", "--site", "site.toml").out
    project.write("mended")
    out = project.sweep(0, "--site", "site.toml", "--retry-failed").out
    assert "warning: a has passed, but is expected to fail (ticket 7)" in out
    assert project.lines("told") == ["recovered a"]
    project.sweep(0, "--site", "site.toml")
    assert project.states() == {"a": "passed", "b": "passed"}


def test_a_slow_node_cannot_hide_behind_a_later_one_even_from_a_bound_that_comes_later(project):
    project.campaign(r"""
        jobs.a.run = 'echo >> ran; echo n1 Triad: 900; seq 2000; echo n2 Triad: 50000; echo n3 Triad: 51000'
        jobs.a.metrics.triad = { pattern = 'Triad: (\S+)', unit = "MB/s" }
    """)
    project.sweep()
    project.edit(" }", ", min = 45000 }")
    assert "n1 Triad: 900" in project.cells()["a"]["reason"]
    project.edit(r"'Triad: (\S+)'", r"""'(?P<node>\S+) Triad: (?P<value>\S+)', by = "node" """)
    assert "metric triad:n1 is 900, below" in project.sweep(75).out and len(project.lines("ran")) == 1
    project.edit(", min = 45000", "")
    project.edit("jobs.a.run", "jobs.a.max_log = '1kB'\njobs.a.run")
    assert "n1 is 98% slower than its peers" in project.sweep(0, "--fresh").out
    (written,) = tomllib.loads(project.expect(0, "references", "--tolerance=99%").out)["references"]
    assert written == {"cells": "a", "metric": "triad", "reference": 50000, "lower": -0.99}


def test_references_from_the_last_good_runs_hold_later_ones(project):
    project.campaign(r"""
        [jobs.a]
        matrix.name = ['x"*', "y"]
        run = 'cat times'
        repeats = 2
        metrics.t = { pattern = '(?P<size>\d+) (?P<value>\S+)', by = "size", unit = "us", max = 1000 }
    """)
    project.write("times", "1 2\n1024 40")
    project.sweep()
    project.write("times", "1 2\n1024 4000")
    project.sweep(75, "--fresh")
    project.write("site.toml", project.expect(0, "references").out)
    project.write("times", "1 2.5\n1024 41")
    out = project.sweep(75, "--site", "site.toml", "--fresh").out
    assert "metric t:1 is 2.5, above its upper bound 2.2" in out and "warning" not in out
    project.write("times", "1 2")
    assert "there is no t:1024" in project.sweep(0, "--site", "site.toml").out


def test_a_script_does_by_hand_what_the_attempt_did(project, upstream):
    upstream.commit(source="built")
    project.env["TOKEN"] = "hunter2"
    project.campaign(r"""
        source.repo = "upstream"
        jobs.make.build = 'cp "$OUTLAST_CHECKOUT/source" "$OUTLAST_CHECKOUT/made"; echo staged > "$OUTLAST_STAGE/s"'
        [jobs.a]
        needs = ["make"]
        matrix.text = ["it's $(true)\n`x`"]
        env = { BOTH = "$$ $text $TOKEN", OUT = "$OUTLAST_OUTPUT/out" }
        workdir = "$OUTLAST_TMP"
        setup = 'echo set up > here'
        run = 'cat here "$OUTLAST_CHECKOUT/made" "$OUTLAST_STAGE_MAKE/s"; echo "$BOTH"; echo $$ > "$OUT"'
    """)
    project.sweep()
    (kept,) = project.root.glob(".outlast/attempts/0/*/out")
    before = kept.read_text()
    project.env["TMPDIR"] = str(project.root)
    ran = project.run("sh", "-c", project.expect(0, "script", "a").out)
    assert ran.code == 0 and ran.out == project.expect(0, "logs", "a").out and "hunter2" in ran.out
    assert kept.read_text() == before
    assert not any(
        "hunter2" in each.read_text() for each in project.root.glob(".outlast/attempts/0/*.script")
    )


def test_shards_do_each_cell_once_with_its_needs_and_make_one_report(project):
    project.campaign("""
        jobs.make.build = 'echo >> built'
        jobs.a = { needs = ["make"], matrix.n.command = 'seq 6', run = 'echo $n >> ran; [ $n != 4 ]' }
    """)
    codes = [project.outlast("run", "--shard", f"{n}/2", "--state", n).code for n in "12"]
    assert sorted(codes) == [0, 75] and sorted(project.lines("ran")) == list("123456")
    assert len(project.lines("built")) == 2
    project.expect(0, "report", "outlast.toml", "--state=1", "--state=2", "--markdown=all.md")
    assert re.search(r"6 of 7 cells passed", project.read("all.md")), project.read("all.md")
    assert "is not I/N" in project.sweep(2, "--shard", "3/2").out


def test_one_key_is_compared_and_bisected(project, upstream):
    project.campaign(r"""
        source.repo = "upstream"
        [jobs.a]
        run = 'echo n1 100; echo "n2 $(cat "$OUTLAST_CHECKOUT/n2")"'
        repeats = 3
        metrics.rate = { pattern = '(?P<node>\S+) (?P<value>\S+)', by = "node", unit = "MB/s" }
    """)
    good, culprit, bad = (upstream.commit(n2=rate) for rate in ("100", "50", "50"))
    project.sweep(0, "--at", good, "--at", bad)
    out = project.expect(0, "compare", "--from", good, "--to", bad).out
    assert re.findall(r"^(\w+) +a +(\S+)", out, re.MULTILINE) == [("same", "rate:n1"), ("worse", "rate:n2")]
    assert culprit in project.expect(0, "bisect", "a", "--metric", "rate:n2", "--good", good).out
