"""`outlast --debug FILE`."""

import re

import pytest


def debugged(project, code, *args):
    project.expect(code, "--debug", "debug.log", *args)
    return project.read("debug.log")


def test_every_line_has_its_time_and_process_and_the_output_stays_the_same(project):
    project.campaign("[jobs.a]\nrun = 'true'\ncheck = 'true'")
    runner = project.start_outlast("--debug", "debug.log", "run")
    ran = project.finish(runner)
    assert ran.code == 0 and len(ran.out.splitlines()) == 3
    log = project.read("debug.log")
    for line in log.splitlines():
        assert re.match(rf"\d{{4}}-\d\d-\d\d \d\d:\d\d:\d\d,\d+ \[{runner.pid}\] \w+: ", line)
    events = ["SweepBegan", "AttemptStarted", "AttemptEnded", "ResultCommitted", "CellConcluded", "CellEnded"]
    assert re.findall(r"events: (\w+)", log) == ["Noted", *events]
    assert "[check of a]" in log


def test_it_says_why_a_slot_is_idle(project):
    project.campaign(
        """
        partitions.local.resources.gpu = 1
        [jobs.a]
        matrix.n = [1, 2]
        run = 'true'
        uses.gpu = 1
        [jobs.b]
        needs = ["a"]
        run = 'true'
        """,
        slots=2,
    )
    log = debugged(project, 0, "run")
    assert "idle: 1 of the local slots, since run of a[n=2] waits for {'gpu': 1.0}" in log
    assert "b waits for cells of a" in log


def test_it_says_why_a_cell_ran_again_or_was_deferred(project):
    project.campaign(
        """
        [jobs.slow]
        run = 'test "$OUTLAST_RUNG" = 2 || sleep 60'
        ladder = [{ timeout = 0.1 }, {}]
        [jobs.flaky]
        run = 'test -e seen || { touch seen; exit 7; }'
        retries = 1
        [jobs.broken]
        matrix = { engine = ["x"], n = [1, 2] }
        run = 'false'
        breaker = { axis = "engine", after = 1 }
        """,
        slots=1,
    )
    log = debugged(project, 75, "run")
    assert "Requeued unit=run of slow why=next rung" in log
    assert "Requeued unit=run of flaky why=retry" in log and "exit status 7" in log
    assert re.search(r"Tripped .*Settled unit=run of broken\[engine=x,n=2\] verdict=deferred", log, re.DOTALL)


def test_it_has_the_turns_of_a_soak(project):
    project.campaign("[jobs.a]\nrun = 'true'")
    assert "turns:   -> Start lease=(local slot 0: [a]" in debugged(project, 0, "soak", "--cells", "1")


@pytest.mark.parametrize("path", [".", "missing/debug.log"])
def test_a_path_that_cannot_be_written_is_refused_before_anything_runs(project, path):
    project.campaign("[jobs.a]\nrun = 'true'")
    assert project.expect(2, "--debug", path, "run").out.startswith(
        f"outlast: --debug: cannot write {path}: "
    )
    assert [each.name for each in project.root.iterdir()] == ["outlast.toml"]


def test_a_log_on_a_full_disk_does_not_disturb_the_sweep(project):
    project.campaign("[jobs.a]\nrun = 'true'")
    assert len(project.expect(0, "--debug", "/dev/full", "run").out.splitlines()) == 3
