"""On a terminal of 80 columns."""

import re

import psutil

from campaign.support import HOLD, Terminal, outcomes
from harness import wait_until


def test_progress_then_a_table(project):
    project.campaign(
        rf"""
        [jobs.bench]
        matrix.engine = ["[bold]quick", "slow"]
        run = 'echo ops=1500; test "$engine" != slow || {{ {HOLD}; false; }}'
        metrics.ops = {{ pattern = 'ops=(\d+)', unit = "ops/s" }}
        """,
        slots=1,
    )
    terminal = Terminal(project, "outlast", "run")
    terminal.await_text(r"1/2 cells, \S+, ETA \d")
    terminal.await_text(r"running +\S+ +bench\[engine=slow\]")
    project.write("go")
    assert terminal.finish() == 75
    for shown in (terminal, status := Terminal(project, "outlast", "status")):
        shown.await_text(r"bench +engine +ops \(ops/s\)")
        shown.await_text(r"passed +\[bold\]quick +1500")
        shown.await_text(r"failed +slow +- +exit status 1")
    assert status.finish() == 0 and max(map(len, status.text().splitlines())) <= 80


def test_a_long_result_is_folded_between_its_fields(project):
    metrics = "".join(
        f"metrics.{name} = {{ pattern = '(.+)', unit = 'furlongs a day' }}\n" for name in "wxyz"
    )
    project.campaign(f"[jobs.a]\nrun = 'echo 1234'\n{metrics}")
    terminal = Terminal(project, "outlast", "run")
    assert terminal.finish() == 0 and max(map(len, terminal.text().splitlines())) <= 80
    assert terminal.text().count("1234 furlongs a day") == 4


def test_the_bar_keeps_up_with_a_stream_of_results(project):
    project.campaign(f"[jobs.a]\nmatrix.n = {list(range(5000))}\nrun = 'sleep 0.01'", slots=4)
    terminal = Terminal(project, "outlast", "run")
    wait_until(lambda: len(set(re.findall(r"(\d+)/5000 cells", terminal.text()))) > 5)
    terminal.type("\x03")
    assert terminal.finish() == 130


def test_a_sweep_whose_last_result_comes_between_two_frames_ends(project):
    project.campaign("[jobs.a]\nrun = 'sleep 0.15'")
    for _ in range(5):
        assert Terminal(project, "outlast", "run", "--fresh").finish() == 0


def test_ctrl_c_cancels(project):
    project.campaign("jobs.a.run = 'sleep 300'")
    terminal = Terminal(project, "outlast", "run")
    terminal.await_text("running")
    terminal.type("\x03")
    assert terminal.finish() == 130 and outcomes(project.cells()["a"]) == ["cancelled"]
    assert terminal.raw.rfind(b"\x1b[?25h") > terminal.raw.rfind(b"\x1b[?25l")  # the cursor is shown


def test_a_closed_terminal_cancels(project):
    project.campaign("jobs.a.run = 'sleep 300'")
    terminal = Terminal(project, "outlast", "run")
    terminal.await_text("running")
    terminal.hang_up()
    assert project.finish(terminal.process).code == 129 and outcomes(project.cells()["a"]) == ["cancelled"]


def test_under_ctrl_z_commands_go_on_and_time_out_and_fg_takes_up_their_results(project):
    project.campaign(
        f"""
        jobs.a = {{ run = 'echo >> up; {HOLD}' }}
        jobs.b = {{ run = 'echo >> up; trap "echo > ended" TERM; sleep 300 & wait', timeout = 2 }}
        jobs.c = {{ run = 'true' }}
        """,
        slots=2,
    )
    shell = Terminal(project, "bash", "--norc", "+o", "history", "-i")
    shell.type("outlast run\n")
    project.await_lines("up", 2)
    shell.type("\x1a")
    (runner,) = psutil.Process(shell.process.pid).children()
    wait_until(lambda: runner.status() == psutil.STATUS_STOPPED)
    project.write("go")
    project.await_lines("ended")
    shell.type("fg; exit $?\n")
    assert shell.finish() == 75
    assert [outcomes(cell) for cell in project.cells().values()] == [["passed"], ["timeout"], ["passed"]]
