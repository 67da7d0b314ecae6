"""Nothing outlives its attempt or its runner. `project` also fails any test that leaves a process behind."""

import contextlib
import random
import re
import signal
import sys
import time
from collections import Counter

import psutil
import pytest

from campaign.support import HOLD, outcomes
from harness import wait_until
from pytest_plugin.machines import send

# A child, one in a session of its own, and one that has also lost its parent and ignores SIGTERM.
BROOD = """
    sleep 300 &
    setsid sleep 300 &
    (setsid sh -c 'trap "" TERM; echo $$ >> stubborn; exec sleep 300' &)
    until [ -s stubborn ]; do sleep 0.05; done
"""
NOTHING_LEFT = "jobs.next.run = 'test ! -e /proc/$(cat stubborn)'"


def test_what_a_command_leaves_running_is_ended_before_the_next_starts(project):
    project.campaign(f"jobs.a.run = '''{BROOD}'''\n{NOTHING_LEFT}", slots=1)
    project.sweep()
    assert not project.leftovers()


def test_a_timeout_asks_then_kills_the_whole_tree_and_is_never_a_pass(project):
    script = f"trap 'echo > asked; exit 0' TERM\n{BROOD}\nwait"
    project.campaign(f"jobs.a = {{ timeout = 1, run = '''{script}''' }}\n{NOTHING_LEFT}", slots=1)
    project.sweep(75)
    assert not project.leftovers() and project.lines("asked")
    assert [outcomes(cell) for cell in project.cells().values()] == [["timeout"], ["passed"]]


def test_a_timeout_leaves_the_tree_of_processes_in_the_log(project):
    script = "echo before; (setsid sleep $((600 + 17)) &); sleep $((600 + 18)); true"
    project.campaign(f"jobs.a = {{ timeout = 1, run = '{script}' }}")
    project.sweep(75)
    log = project.outlast("logs", "a").out
    assert re.search(r"^  \d+ sleeping.*: sleep 617$", log, re.MULTILINE), log
    assert re.search(r"^    \d+ sleeping.*: sleep 618$", log.partition("before\n")[2], re.MULTILINE), log


@pytest.mark.parametrize(
    ("number", "code", "outcome", "tries"),
    [
        (signal.SIGINT, 130, "cancelled", 0),
        (signal.SIGTERM, 143, "cancelled", 0),
        (signal.SIGHUP, 129, "cancelled", 0),
        (signal.SIGKILL, -9, "lost", 1),
    ],
)
def test_a_signal_to_the_runner_ends_everything(project, number, code, outcome, tries):
    project.campaign(f"jobs.a.run = '''{BROOD}\nwait'''\njobs.b.run = 'true'", slots=1)
    runner = project.start_outlast("run")
    project.await_lines("stubborn")
    assert project.stop(runner, number).code == code
    assert [(outcomes(cell), cell["tries"]) for cell in project.cells().values()] == [
        ([outcome], tries),
        ([], 0),
    ]


@pytest.mark.parametrize("number", ["SIGHUP", "SIGCHLD"])
def test_a_signal_while_the_runners_loop_closes_prints_no_traceback(project, number):
    project.write(
        "site/sitecustomize.py",
        f"""
        import signal
        from asyncio.selector_events import BaseSelectorEventLoop as Loop
        def close(self, real=Loop.close):
            real(self)
            open("signalled", "w").close()
            signal.raise_signal(signal.{number})
        Loop.close = close
        """,
    )
    project.env["PYTHONPATH"] = str(project.root / "site")
    project.campaign("jobs.a.run = 'true'")
    assert "Traceback" not in project.sweep().out
    assert (project.root / "signalled").exists()


def test_a_second_signal_does_not_wait(project):
    # Left its three seconds, this command would say so.
    script = "trap 'echo > asked; sleep 2.5; echo > waited' TERM; echo > up; sleep 300 & wait"
    project.campaign(f'jobs.a.run = "{script}"')
    runner = project.start_outlast("run")
    project.await_lines("up")
    runner.send_signal(signal.SIGINT)
    project.await_lines("asked")
    assert project.stop(runner, signal.SIGINT).code == 130
    assert not project.lines("waited") and outcomes(project.cells()["a"]) == ["cancelled"]


def test_a_service_manager_that_signals_every_process_costs_no_try(project):
    project.campaign("[jobs.a]\nmatrix.n = [1, 2, 3]\nrun = 'echo >> up; sleep 300'", slots=3)
    runner = project.start_outlast("run")
    project.await_lines("up", 3)
    family = psutil.Process(runner.pid).children(recursive=True)
    runner.terminate()
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    assert project.finish(runner).code == 143
    assert [(outcomes(cell), cell["tries"]) for cell in project.cells().values()] == [(["cancelled"], 0)] * 3


def test_nohup_is_respected(project):
    project.campaign(f"jobs.a.run = 'echo > up; {HOLD}'")
    runner = project.start("nohup", "outlast", "run")
    project.await_lines("up")
    runner.send_signal(signal.SIGHUP)
    project.write("go")
    assert project.finish(runner).code == 0


def test_a_killed_supervisor_loses_its_attempt_and_leaves_nothing(project):
    project.campaign(f"jobs.a.run = '''{BROOD}\nkill -KILL $PPID; wait'''\n{NOTHING_LEFT}", slots=1)
    project.sweep(75)
    assert [outcomes(cell) for cell in project.cells().values()] == [["lost"], ["passed"]]


def test_a_supervisor_that_is_killed_while_it_asks_a_command_to_end_takes_it_along(project):
    script = 'trap "echo >> asked" TERM; kill -HUP $PPID; while :; do sleep 1 || :; done'
    project.campaign(f"jobs.a.run = '{script}'")
    runner = psutil.Process(project.start_outlast("run").pid)
    project.await_lines("asked")
    send([runner, *runner.children()], signal.SIGSTOP, signal.SIGKILL)
    wait_until(lambda: not project.leftovers(), 5)


@pytest.mark.parametrize("shell", ["", "jobs.a.shell = 'bash -c'\n"])
@pytest.mark.parametrize("part", ["build", "setup", "run", "teardown", "check", "cleanup"])
def test_a_supervisor_killed_with_the_runner_just_as_a_command_has_started_takes_it_along(
    project, part, shell
):
    project.write(
        "site/sitecustomize.py",
        """
        import os, signal, sys
        from outlast._system import processes
        def start_session(argv, real=processes.start_session, **options):
            pid = real(argv, **options)
            if "sleep 300" in argv[-1]:
                os.kill(os.getppid(), signal.SIGSTOP)
                open("started", "w").write("yes\\n")
                signal.raise_signal(signal.SIGKILL)
            return pid
        if "outlast._campaign.supervisor.main" in sys.orig_argv: processes.start_session = start_session
        """,
    )
    project.env["PYTHONPATH"] = str(project.root / "site")
    scripts = {"run": "true", part: "sleep 300"}
    project.campaign(shell + "".join(f"jobs.a.{key} = '{script}'\n" for key, script in scripts.items()))
    runner = project.start_outlast("run")
    project.await_lines("started")
    runner.kill()
    wait_until(lambda: not project.leftovers(), 5)


@pytest.mark.parametrize("shell", ["/bin/sh -ec", "/bin/sh -ec -u", "/bin/sh -ec +x"])
def test_a_script_keeps_its_line_numbers_and_reads_nothing(project, shell):
    script = "#!/bin/sh\n[ $(readlink /proc/$$/fd/0) = /dev/null ]\nno-such-program"
    project.campaign(f"jobs.a.shell = '{shell}'\njobs.a.run = '''{script}'''")
    project.sweep(75)
    assert "3: no-such-program: " in project.read(project.cells()["a"]["attempts"][0]["log"])


def test_a_stopped_supervisor_or_command_still_times_out(project):
    project.campaign("[jobs.a]\ntimeout = 0.5\nrun = 'kill -STOP $PPID $$'")
    project.sweep(75)
    assert outcomes(project.cells()["a"]) == ["timeout"]


def test_a_command_that_signals_its_own_group_hurts_nobody_else(project):
    project.campaign(f"jobs.a.run = 'touch go; kill -KILL 0'\njobs.b.run = '{HOLD}; sleep 0.2'", slots=2)
    project.sweep(75)
    assert project.states() == {"a": "failed", "b": "passed"}


def test_the_next_sweep_waits_for_a_dead_runners_commands(project):
    script = f"if [ -s stubborn ]; then test ! -e /proc/$(cat stubborn); exit; fi\n{BROOD}\nwait"
    project.campaign(f"jobs.a.run = '''{script}'''")
    runner = project.start_outlast("run")
    project.await_lines("stubborn")
    runner.kill()
    runner.wait()
    project.sweep()


@pytest.mark.parametrize("seed", range(2))
def test_kills_at_seeded_moments_lose_no_pass_and_repeat_none(project, seed):
    project.campaign(
        f"""
        [jobs.lib]
        matrix.n = {list(range(40))}
        max_tries = 99
        build = 'echo "$OUTLAST_CELL" >> ran; echo "$n" > "$OUTLAST_STAGE/n"'
        [jobs.use]
        needs = ["lib"]
        matrix.n = {list(range(40))}
        matrix.m = [1, 2, 3]
        max_tries = 99
        run = 'echo "$OUTLAST_CELL" >> ran; sleep 0.02; test "$(cat "$OUTLAST_STAGE_LIB/n")" = "$n"'
        """,
        slots=3,
    )
    dice, passed = random.Random(seed), set()
    for _ in range(12):
        project.write("ran")
        runner = project.start_outlast("run")
        if dice.random() < 0.8:
            wait_until(lambda: project.lines("ran") or runner.poll() is not None)  # noqa: B023
            time.sleep(dice.uniform(0, 0.08))
        else:
            time.sleep(dice.uniform(0.1, 0.4))  # around the opening of the ledger
        announced = set(re.findall(r"^passed +\S+ +(\S+)", project.stop(runner).out, re.MULTILINE))
        assert not passed.intersection(project.lines("ran"))
        states = project.states()
        now = {name for name, state in states.items() if state == "passed"}
        assert now >= passed | announced and "running" not in states.values()
        passed = now
    project.sweep()
    tallies = [Counter(outcomes(cell)) for cell in project.cells().values()]
    assert all(each["passed"] == 1 and set(each) <= {"passed", "lost"} for each in tallies)
    assert sum(each["lost"] for each in tallies)


def test_a_python_built_for_an_old_c_library_gives_each_command_a_session(project):
    # As conda's is.
    project.write(
        "site/sitecustomize.py",
        """
        import os
        def posix_spawn(*args, real=os.posix_spawn, setsid=False, **options):
            if setsid: raise NotImplementedError("posix_spawn: setsid unavailable on this platform")
            return real(*args, **options)
        os.posix_spawn = os.posix_spawnp = posix_spawn
        """,
    )
    project.env["PYTHONPATH"] = str(project.root / "site")
    project.campaign("jobs.a.run = 'test $(ps -o sid= $$) = $$ && test $(ps -o sid= $PPID) = $PPID'")
    project.sweep()


def test_a_command_inherits_no_ignored_signal_and_none_of_outlasts_files(project):
    project.campaign("jobs.a.run = 'grep SigIgn /proc/self/status > ignored; exec ls /proc/self/fd > files'")
    assert project.run("sh", "-c", "trap '' INT HUP QUIT TSTP; exec outlast run").code == 0
    assert int(project.read("ignored").split()[1], 16) & 0x7FFFFFFF == 0  # the C library keeps some above
    assert project.lines("files") == ["0", "1", "2", "3"]  # the last is the listing's own


DIES_AS_IT_STARTS_A_SETUP = """
import os, socket
from outlast._campaign.supervisor.main import Run, Supervisor, processes
start = processes.start_session
processes.start_session = lambda *argv, **popen: os.kill(start(*argv, **popen) and os.getpid(), 9)
run = Run(["sleep", "300"], ["true"], [], env={}, workdir=".", log="log", setup_log="aside", timeout=None, cap=None)
Supervisor(os.getppid(), socket.socketpair()[0].detach())._run(run)
"""


def test_a_server_is_guarded_from_the_instant_of_its_start(project):
    assert project.run(sys.executable, "-c", DIES_AS_IT_STARTS_A_SETUP).code == -signal.SIGKILL
    wait_until(lambda: not project.leftovers(), 5)


@pytest.mark.parametrize("command", ["run --until-settled", "run", "soak"])
def test_a_stop_that_comes_just_as_a_sweep_begins(project, command):
    project.campaign("notify.command = 'touch told'\njobs.a.run = 'touch ran'")
    project.write(
        "stopped.py",
        """
        import signal
        from outlast._campaign.engine.engine import Engine
        from outlast._cli.main import main

        def begin_sweep(engine, kind, begin=Engine.begin_sweep):
            begin(engine, kind)
            engine.tasks._on_signal(signal.SIGTERM)

        Engine.begin_sweep = begin_sweep
        main()
        """,
    )
    ran = project.finish(project.start(sys.executable, "stopped.py", *command.split()), 20)
    assert ran.code == 143 and not any((project.root / name).exists() for name in ("ran", "told")), ran
