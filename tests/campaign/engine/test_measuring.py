"""Warm-ups, turns, precision, setup and teardown, and what every run records."""

import shutil
import signal

import pytest

from campaign.measuring import AROUND, HUNGRY, check_around, check_hungry
from campaign.support import HOLD, outcomes


def test_setup_and_teardown_go_round_a_run(project):
    project.campaign(f"    [jobs.a]{AROUND}", slots=5)
    check_around(project)


def test_a_run_records_its_own_time_and_memory_and_its_machine(project):
    project.campaign(f"    [jobs.a]{HUNGRY}    setup = 'sleep 1'")
    runner = project.start_outlast("--debug", "log", "run")
    assert project.finish(runner).code == 0
    check_hungry(cell := project.cells()["a"])
    ended = (project.root / "log").stat().st_mtime
    assert cell["attempts"][0]["seconds"] <= ended - cell["attempts"][0]["started"] - 0.95


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stop_leaves_no_server_and_the_cell_warms_up_again(project, number):
    project.campaign(f"""
        [jobs.a]
        setup = 'touch "$OUTLAST_TMP/x"; setsid sleep 300 &'
        run = 'echo $OUTLAST_REPEAT >> ran; [ $OUTLAST_REPEAT != 2 ] || {HOLD}'
        warmup = 2
        repeats = 2
    """)
    runner = project.start_outlast("run")
    project.await_lines("ran", 4)
    project.stop(runner, number)
    project.write("go")
    project.sweep()
    assert "".join(project.lines("ran")) == "0012" + "002"
    assert not list(project.root.glob(".outlast/attempts/0/*.tmp"))


def test_cells_take_turns_once_all_are_built_and_wait_for_none_that_has_failed(project):
    project.campaign(
        """
        [jobs.lib]
        matrix.x = ["a", "b", "c", "late", "unbuilt", "crashes"]
        build = '[ "$x" != late ] || sleep 0.3; test "$x" != unbuilt'
        [jobs.bench]
        needs = ["lib"]
        matrix.x = ["a", "b", "c", "late", "unbuilt", "crashes"]
        run = 'echo "$OUTLAST_REPEAT $x" >> ran; test "$x$OUTLAST_REPEAT" != crashes2'
        repeats = 4
        interleave = true
        exclusive = true
        """,
        slots=3,
    )
    project.sweep(75)
    ran = project.lines("ran")
    assert [line[0] for line in ran] == list("11111" + "22222" + "3333" + "4444")
    assert [line[2:] for line in ran[:5]] != [line[2:] for line in ran[5:10]]
    project.sweep(75, "--fresh")
    assert project.lines("ran") == ran * 2


def test_repeats_go_on_until_the_median_is_known_or_up_to_the_limit(project):
    project.campaign("""
        [jobs.a]
        matrix.value = ["100", "100 + 50 * (OUTLAST_REPEAT == 2)", "100 * OUTLAST_REPEAT"]
        run = 'echo "$(($value))"'
        metrics.m.pattern = '(.+)'
        precision = 0.02
        max_repeats = 12
    """)
    project.sweep()
    assert [len(outcomes(cell)) for cell in project.cells().values()] == [6, 9, 12]
    assert project.expect(0, "status").out.count("m not known to ±2% at max_repeats") == 1


@pytest.mark.skipif(not shutil.which("hyperfine"), reason="needs hyperfine")
def test_the_files_of_real_benchmark_tools(project):
    project.write(
        "test_it.py", "def test_a(benchmark): benchmark(int)\ndef test_b(benchmark): benchmark(str)"
    )
    project.campaign("""
        [jobs.hyperfine]
        run = 'hyperfine -N --runs 2 --export-json "$OUTLAST_OUTPUT/r.json" "sleep 0.02"'
        metrics.time.file = "r.json"
        [jobs.pytest]
        env.PYTEST_DISABLE_PLUGIN_AUTOLOAD = 1
        run = 'pytest -p pytest_benchmark.plugin --benchmark-max-time=0 --benchmark-json="$OUTLAST_OUTPUT/r.json"'
        metrics.time = { file = "r.json", reference = 1, upper = 0 }
    """)
    project.sweep()
    cells = project.cells()
    time = cells["hyperfine"]["metrics"]["time"]
    assert time["unit"] == "s" and time["median"] >= 0.02
    assert list(cells["pytest"]["metrics"]) == ["time:test_a", "time:test_b"]
    project.edit("reference = 1,", "reference = 1e-12,")
    assert "metric time:test_a is" in project.cells()["pytest"]["reason"]
    project.edit("reference = 1e-12,", "benchmark = 'test_b', reference = 1,")
    assert list(project.cells()["pytest"]["metrics"]) == ["time"]
