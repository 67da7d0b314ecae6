"""What a command is given, and how its run is judged."""

import json
import statistics
from pathlib import Path

import pytest

from campaign.support import outcomes


def test_variables_folder_and_no_input(project):
    project.write("sub/big/.keep")
    project.write(
        "sub/c.toml",
        """
        [jobs.my-lib]
        matrix.n = [1, 2]
        build = 'test -z "$(ls -A "$OUTLAST_STAGE")"; echo "$n" > "$OUTLAST_STAGE/n"; pwd > home'
        [jobs.a]
        needs = ["my-lib"]
        matrix = { size = ["big"], fast = [false] }
        workdir = "$size"
        env = { BOTH = "${size}-$OUTSIDE", PRICE = "$$5", OUT = "$OUTLAST_OUTPUT" }
        repeats = 2
        run = '''
        echo "$OUTLAST_CELL $fast $BOTH $PRICE $OUTLAST_REPEAT $OUTLAST_RUNG [$(cat)]" >> seen
        echo "$OUTLAST_STAGE_MY_LIB" | while read -r folder; do cat "$folder/n"; done > needed
        echo "$OUTLAST_REPEAT" > "$OUT/result"
        '''
        """,
    )
    project.env["OUTSIDE"] = "env"
    with project.write("typed", "not for commands").open() as typed:
        project.sweep(0, "sub/c.toml", stdin=typed)
    assert project.lines("sub/home") == [str(project.root / "sub")]
    assert project.lines("sub/big/seen") == [
        f"a[fast=false,size=big] false big-env $5 {repeat} 1 []" for repeat in (1, 2)
    ]
    assert project.lines("sub/big/needed") == ["1", "2"]
    attempts = project.cells("sub/c.toml")["a[fast=false,size=big]"]["attempts"]
    assert [Path(each["log"].removesuffix(".log"), "result").read_text() for each in attempts] == [
        "1\n",
        "2\n",
    ]


def test_axis_values_stay_text(project):
    values = [
        "$(touch x)",
        "`touch x`",
        "$HOME",
        "a b",
        "../..",
        "'\"",
        "[red]%s",
        "é",
        "",
        "\n",
        "\x1b[2J",
        "y" * 999,
    ]
    project.campaign(f"""
        [jobs.a]
        matrix.v = {json.dumps(values)}
        env.COPY = "$v"
        run = 'test "$COPY" = "$v"; printf "%s\\0" "$v" >> seen'
    """)
    out = project.sweep().out
    assert sorted(project.read("seen").split("\0")[:-1]) == sorted(values)
    assert len(out.splitlines()) == len(values) + 2 and "\x1b" not in out
    assert [cell["params"]["v"] for cell in project.cells().values()] == values
    assert sorted(path.name for path in project.root.iterdir()) == [".outlast", "outlast.toml", "seen"]


def test_a_list_of_needed_folders_too_long_for_the_environment(project):
    state = project.root.joinpath(*["x" * 130] * 2)
    project.campaign(f"""
        [jobs.part]
        matrix.n = {list(range(450))}
        build = ': > "$OUTLAST_STAGE/made"'
        [jobs.all]
        needs = ["part"]
        run = '''
        for folder in $OUTLAST_STAGE_PART; do test -e "$folder/made"; echo made; done > seen
        echo "${{#OUTLAST_STAGE_PART}}" > size
        '''
    """)
    project.sweep(0, "--state", state)
    assert project.lines("seen") == ["made"] * 450 and int(project.read("size")) > 128 * 1024


def test_any_shell_runs_the_script_and_stops_at_a_failure(project):
    shells = ["bash", "bash -l", "/usr/bin/env bash", ["bash", "-o", "pipefail"], "bash -euc"]
    jobs = [
        f"[jobs.j{n}]\nshell = {json.dumps(shell)}\nrun = '[[ -n $BASH ]]; echo {n} >> ran; false; true'"
        for n, shell in enumerate(shells)
    ]
    python = """[jobs.py]\nshell = "python3"\nrun = 'print(5, file=open("ran", "a")); exit(1)'"""
    project.campaign("\n".join([*jobs, python]))
    project.env["HOME"] = str(project.root)
    project.sweep(75)
    assert sorted(project.lines("ran")) == list("012345")
    assert {cell["reason"] for cell in project.cells().values()} == {"exit status 1"}


def test_prepare_shares_the_commands_shell_and_never_swallows_it(project):
    lines = {
        "sound": ["if true; then", "X=1", "fi # a comment"],
        "backslash": ["echo ready \\"],
        "or": ["true ||"],
        "here": ["cat <<EOF"],
        "failing": ["false"],
    }
    partitions = "".join(f"partitions.{name}.prepare = {json.dumps(each)}\n" for name, each in lines.items())
    project.campaign(
        f"{partitions}[jobs.a]\nmatrix.p = {list(lines)}\npartition = '$p'\nrun = 'test \"$X\" = 1'"
    )
    project.sweep(75)
    assert [name for name, state in project.states().items() if state == "passed"] == ["a[p=sound]"]


def test_each_way_to_fail_has_its_reason(project):
    reasons = {
        "echo Totals ops=100": None,
        "echo Totals ops=90 >&2": None,
        "printf 'ops=91\\r\\nTotals ops=92 ops=1.2e2\\r\\n'": None,
        "printf '\\377\\0Totals\\nops=100'": None,
        "echo Totals ops=100; exit 3": "exit status 3",
        "echo Totals ops=100; kill -SEGV $$": "killed by SIGSEGV",
        "echo ops=100": "no line matches 'Totals'",
        "echo Totals ops=100; echo an ERROR": "a line matches 'ERROR': an ERROR",
        "echo Totals": "metric ops is missing",
        "echo Totals ops=89.9": "below its lower bound 90",
        "echo Totals ops=121": "above its upper bound 120",
        "echo Totals ops=1 ops=100": "matches 2 times, and one is below its lower bound 90",
        **{
            f"echo Totals ops={text}": "not a finite number"
            for text in ("nan", "inf", "1,0,0", "1_00", "fast")
        },
        "echo Totals ops=100 skewed": "threads finished apart",
    }
    project.campaign(rf"""
        [jobs.a]
        matrix.script = {json.dumps(list(reasons))}
        run = 'ulimit -c 0; eval "$script"'
        expect = "Totals"
        reject = ["ERROR", "^$"]
        check = 'if grep -q skewed "$OUTLAST_LOG"; then echo looking; echo threads finished apart; exit 1; fi'
        metrics.ops = {{ pattern = 'ops=(\S+)', reference = 100, lower = -0.1, upper = 0.2 }}
    """)
    project.sweep(75)
    for cell in project.cells().values():
        if reason := reasons[cell["params"]["script"]]:
            assert cell["state"] == "failed" and reason in cell["reason"], cell
            assert bool(cell["metrics"]) == reason.startswith(("below", "above")), cell
        else:
            assert cell["state"] == "passed", cell


def test_a_command_that_cannot_start_fails(project):
    project.campaign(
        "jobs.a = { run = 'true', workdir = 'nowhere' }\njobs.b = { run = 'true', shell = 'nosh' }"
    )
    project.sweep(75)
    cells = project.cells()
    assert "nowhere" in cells["a"]["reason"] and "nosh" in cells["b"]["reason"]


def test_samples_come_from_passing_repeats_of_any_sweep(project):
    project.campaign(r"""
        [jobs.a]
        repeats = 4
        run = 'echo "t=$((OUTLAST_REPEAT * OUTLAST_REPEAT))"; test "$OUTLAST_REPEAT" != 3 || test -e mended'
        metrics.t = { pattern = 't=(\d+)', unit = "s" }
    """)
    project.sweep(75)
    project.write("mended")
    project.sweep()
    cell, samples = project.cells()["a"], [1, 4, 9, 16]
    cv = pytest.approx(statistics.stdev(samples) / statistics.mean(samples))
    assert cell["metrics"] == {"t": {"unit": "s", "samples": samples, "median": 6.5, "cv": cv}}
    assert [each["repeat"] for each in cell["attempts"]] == [1, 2, 3, 3, 4]


def test_a_reference_without_bounds_is_warned_of(project):
    project.campaign("[jobs.a]\nrun = 'echo 1'\nmetrics.m = { pattern = '(.+)', reference = 100 }")
    assert "warning: jobs.a.metrics.m: with no `lower` or `upper`" in project.sweep().out


def test_a_huge_log_is_judged_whole(project):
    project.campaign("""
        [jobs.a]
        matrix.tail = ["fine", "ERROR"]
        run = 'echo begun; head -c 30000000 /dev/zero; echo "$tail"'
        expect = "^begun"
        reject = "ERROR"
    """)
    project.sweep(75)
    assert project.states() == {"a[tail=fine]": "passed", "a[tail=ERROR]": "failed"}


def test_endless_judging_holds_up_neither_other_cells_nor_a_stop(project):
    project.campaign(
        f"""
        jobs.a = {{ run = "echo {"a" * 60}", reject = "(a+)+b" }}
        jobs.b = {{ run = "sleep 300", timeout = 0.2 }}
        """,
        slots=1,
    )
    runner = project.start_outlast("run")
    project.await_output(runner, "timeout after 0.2s")
    runner.terminate()
    assert project.finish(runner).code == 143
    assert outcomes(project.cells()["a"]) == ["cancelled"]


def test_a_check_that_hangs_fails_its_run(project):
    project.campaign("[jobs.a]\nrun = 'true'\ncheck = 'sleep 300'\ntimeout = 1")
    project.sweep(75)
    assert project.cells()["a"]["reason"] == "check: timeout after 1s"


def test_the_idle_gate_stops_the_sweep_uncharged(project):
    project.campaign("[jobs.a]\nrun = 'touch ran'\nidle = 0.1\nidle_timeout = 0.1")
    busy = project.start("sh", "-c", "while :; do :; done")
    assert "wants an idle machine" in project.sweep(75, "--until-settled").out
    busy.kill()
    assert project.cells()["a"]["attempts"] == [] and not (project.root / "ran").exists()
    project.edit("idle = 0.1", "idle = 100000")
    project.sweep()


def test_no_output_is_lost_by_reopening_it_or_by_a_timeout(project):
    project.campaign(
        """
        [jobs.reopens]
        run = 'echo ERROR; echo done | tee /dev/stderr'
        reject = 'ERROR'
        [jobs.last-words]
        run = 'trap "seq 300000; exit" TERM; sleep 300 & wait'
        timeout = 0.5
        """
    )
    project.sweep(75)
    assert project.states() == {"reopens": "failed", "last-words": "failed"}
    assert project.expect(0, "logs", "reopens").out.split() == ["ERROR", "done", "done"]
    assert project.expect(0, "logs", "last-words").out.endswith("\n300000\n")


def test_no_attempt_is_recorded_as_shorter_than_it_was(project):
    project.campaign(f"[jobs.a]\nmatrix.n = {list(range(200))}\nrun = 'sleep 0.01'", slots=16)
    project.sweep()
    assert min(cell["attempts"][0]["seconds"] for cell in project.cells().values()) >= 0.01


def test_a_command_starts_with_no_signal_blocked(project):
    project.campaign("jobs.a.run = 'exec grep SigBlk:.0000000000000000 /proc/self/status'")
    project.sweep()
