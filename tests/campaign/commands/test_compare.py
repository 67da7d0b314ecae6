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


def test_the_gate_passes_only_what_it_could_judge(project):
    project.campaign("""
        [jobs.a]
        matrix.side = ["old", "skipped", "noisy", "noisy but faster", "lacking", "adding"]
        run = '''
        time=100 names="a b"
        case $side in
            skipped) exit 77 ;;
            noisy) time=$((40 * OUTLAST_REPEAT)) ;;
            noisy*) time=$((OUTLAST_REPEAT == 1 ? 101 : 97)) ;;
            lacking) names=a ;;
            adding) names="a b c" ;;
        esac
        for name in $names; do rows="$rows${rows:+,}{\\"name\\": \\"$name\\", \\"stats\\": {\\"median\\": $time}}"; done
        echo "{\\"machine_info\\": {}, \\"benchmarks\\": [$rows]}" > "$OUTLAST_OUTPUT/r.json"
        '''
        metrics.time.file = "r.json"
        skip_exit = 77
    """)

    def gate(code, side):
        return project.expect(code, *AXIS, "--fail-on-worse", "--select", f"a[side={side}]").out

    project.sweep()
    assert "it needs `repeats` of at least 3" in gate(75, "adding")
    project.edit("skip_exit", "repeats = 5\nskip_exit")
    project.sweep()
    assert "side that was skipped" in gate(75, "skipped")
    assert "more `repeats`" in gate(75, "noisy")
    assert "cannot judge time:b of a[side=lacking]" in gate(75, "lacking")
    assert "the base lacks this metric" in gate(0, "adding")
    gate(0, "noisy but faster")


def test_a_fall_to_a_later_rung_is_worse_to_compare_soak_and_bisect(project, upstream):
    project.campaign("""
        source.repo = "upstream"
        notify.command = 'echo "$OUTLAST_MESSAGE" >> told'
        [jobs.a]
        run = 'if [ -e "$OUTLAST_CHECKOUT/slow" ] && [ $WORK = 100 ]; then sleep 300; fi; echo $WORK'
        ladder = [{ timeout = 0.7, env.WORK = 100 }, { env.WORK = 1 }]
        metrics.cost = { pattern = '(.+)', unit = "ms" }
    """)
    good = upstream.commit()
    project.expect(0, "soak", "--rounds", "4")
    culprit, bad = upstream.commit(slow=""), upstream.commit()
    out = project.expect(0, "soak", "--rounds", "5", "--bisect").out
    assert "faster" not in out and f"the commit that moved rung: {culprit}" in out
    assert len(project.lines("told")) == 2 and "passes on rung 2 instead of 1" in project.lines("told")[0]
    assert f"since {culprit[:10]}, by bisection" in project.expect(0, "status").out
    out = project.expect(1, "compare", "--from", good, "--to", bad, "--fail-on-worse").out
    assert "passed on rung 2, and the base on rung 1" in out
    assert "--metric 'rung'" in project.expect(1, "bisect", "a", "--metric", "cost", "--good", good).out
    project.expect(0, "report", "--markdown", "summary.md", "--html", "site")
    assert "rung 2 instead of 1" in project.read("summary.md") and "faster" not in project.read("summary.md")
