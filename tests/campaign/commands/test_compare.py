"""`outlast compare` and `outlast run --at`."""

import contextlib
import json
import sqlite3

import pytest

from campaign.support import TIMED, Repository

AXIS = ("compare", "--axis", "side", "--base", "old")
SIDES = """
    [jobs.a]
    matrix.size = [100, 400]
    matrix.side = ["old", "same", "slow", "`a|b` @all"]
    run = '''
    case $side in old | same) factor=10 ;; slow) factor=20 ;; *) factor=5 ;; esac
    echo "$((size * factor + OUTLAST_REPEAT))"
    '''
    metrics.time = { pattern = '(.+)', unit = "ms" }
    repeats = 4
    interleave = true
"""


def compared(project, *args):
    return json.loads(project.expect(0, *args, "--json").out.splitlines()[0])


def test_along_an_axis(project):
    project.campaign(SIDES)
    project.sweep()
    table = compared(project, *AXIS)
    assert [row["verdict"] for row in table["comparisons"]] == ["same", "worse", "better"] * 2
    assert [row["moved"] for row in table["comparisons"]] == [False, True, True] * 2
    assert table["comparisons"][4]["base"] == "a[side=old,size=400]" and not table["warnings"]
    assert [mean["ratio"] for mean in table["geometric_means"]] == pytest.approx([1, 2, 0.5], rel=0.01)
    out = project.expect(1, *AXIS, "--fail-on-worse").out
    assert "Geometric mean of time with side=slow: 1.99" in out
    assert out.endswith("6 comparisons: 2 worse, 2 better, 2 same\n")
    project.expect(0, *AXIS, "--fail-on-worse", "--select", "*same*")
    assert "2 worse, 4 same" in project.expect(0, *AXIS, "--threshold", "60%").out
    assert {row["unit"] for row in compared(project, *AXIS, "--metric", "peak_memory")["comparisons"]} == {
        "bytes"
    }
    page = project.expect(0, *AXIS, "--markdown").out
    assert r"| **better** | `` a[side=`a\|b` @all,size=100] `` |" in page
    assert page.index("**worse**") < page.index("<details>") < page.index("| same |")

    project.edit(', unit = "ms"', "")
    assert "surely higher, but the metric has no `better`" in project.expect(0, *AXIS).out
    assert "give it better" in project.expect(2, *AXIS, "--fail-on-worse").out


def test_a_metric_with_no_direction_that_leaves_zero_does_not_pass_the_gate(project):
    project.campaign(
        """
        [jobs.a]
        matrix.side = ["old", "new"]
        repeats = 6
        run = "if [ $side = old ]; then echo 0; else echo 5; fi"
        metrics.leaks.pattern = '(.+)'
        """
    )
    project.sweep()
    assert "leaks has moved" in project.expect(2, *AXIS, "--fail-on-worse").out


def test_what_may_mislead_is_said_and_a_crash_does_not_pass_the_gate(project):
    project.campaign(
        SIDES.replace("interleave = true", "").replace("slow) factor=20", "slow) exit 1"), slots=1
    )
    project.sweep(75, "--select", "*100*")
    with contextlib.closing(sqlite3.connect(project.root / ".outlast/ledger.sqlite")) as ledger, ledger:
        ledger.execute("INSERT INTO machines VALUES (1, 'other', 'Z80', 'powersave', '6.1')")
        ledger.execute("UPDATE attempts SET machine = 1 WHERE cell LIKE '%same%'")
    out = project.expect(75, *AXIS, "--fail-on-worse", "--select", "*100*").out
    assert (
        "a[side=same,size=100]: measured on unlike machines" in out and "other (Z80, powersave, 6.1)" in out
    )
    assert "not measured in turns" in out and "a[side=slow,size=100] is failed" in out


def test_mistakes(project):
    project.campaign(SIDES)
    for arguments, said in {
        "compare --axis side": "say what to compare",
        "compare --axis sid --base old": "did you mean `side`",
        "compare --axis side --base olde": "did you mean `old`",
        "compare --axis side --base old --metric tim": "did you mean `time`",
        "compare --axis side --base old --threshold 5": "such as 5%",
        "compare --from a --to b": "no [source]",
        "run --at a": "no [source]",
    }.items():
        assert said in project.expect(2, *arguments.split()).out
    assert not (project.root / ".outlast").exists()


def test_two_commits_take_turns_and_keep_their_names(project):
    project.campaign(TIMED, slots=1)
    upstream = Repository(project)
    old = upstream.commit(ms="100")
    upstream.git("tag", "-am", "first", "v1")
    new = upstream.commit(ms="130")
    ends = ("--at", "v1", "--at", "main")
    assert f"1 to do, at commit {old[:10]}; nothing was run" in project.sweep(0, *ends, "--dry-run").out
    project.sweep(0, *ends)
    ran = project.lines("ran")
    assert len(ran) == 8 and all(set(ran[start : start + 2]) == {old, new} for start in range(0, 8, 2))
    assert project.cells()["bench"]["commit"] == new
    newest = upstream.commit()
    table = compared(project, "compare", "--from", "v1", "--to", "main")
    (row,) = table["comparisons"]
    assert (table["from"], table["to"], row["verdict"], table["warnings"]) == (old, new, "worse", [])
    assert (
        f"nothing has run at {newest[:10]}" in project.expect(2, "compare", "--from=v1", f"--to={newest}").out
    )
    assert "no commit" in project.expect(2, "compare", "--from=v9", "--to=main").out
    project.sweep(0, "--at", "v1")
    assert project.lines("ran") == ran and project.cells()["bench"]["commit"] == old
