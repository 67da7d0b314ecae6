"""Seeded faults against a sweep and a soak. `CHAOS_FAULTS=1000` makes the long run, `CHAOS_SEED` another."""

import contextlib
import math
import os
import random
import signal
import sqlite3
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest

from harness import PATIENCE, wait_until

FAULTS = int(os.environ.get("CHAOS_FAULTS", "60"))
SEED = os.environ.get("CHAOS_SEED", "0")
FAULTS_PER_CAMPAIGN = 30
SIGNALS = (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)

# Each command says when it begins, and leaves proof in its own folder only if it gets to its end.
CAMPAIGN = """
    [jobs.lib]
    matrix.n = [0, 1, 2, 3, 4, 5, 6, 7]
    build = '''
    echo "$OUTLAST_OUTPUT" >> begun
    sleep 0.05
    echo "$n" > "$OUTLAST_STAGE/n"
    : > "$OUTLAST_OUTPUT/proof"
    '''
    build_timeout = 2
    max_tries = 999

    [jobs.use]
    needs = ["lib"]
    matrix.n = [0, 1, 2, 3, 4, 5, 6, 7]
    matrix.m = [0, 1, 2, 3]
    run = '''
    echo "$OUTLAST_OUTPUT" >> begun
    (setsid sleep 300 &)
    sleep 0.1
    read -r found < "$OUTLAST_STAGE_LIB/n" && [ "$found" = "$n" ] || echo "$OUTLAST_CELL" >> betrayed
    echo "repeat $OUTLAST_REPEAT"
    '''
    check = 'sleep 0.02; : > "$OUTLAST_OUTPUT/proof"'
    cleanup = "sleep 0.02"
    metrics.repeat.pattern = 'repeat (.)'
    repeats = 2
    retries = 1
    timeout = 2
    max_tries = 999

    [jobs.doomed]
    matrix.n = [0, 1]
    run = 'echo "$OUTLAST_OUTPUT" >> begun; sleep 0.1; exit 1'
    timeout = 2
"""


def strike(runner, dice):
    """Returns whether a signal was sent."""
    number, kind = dice.choice(SIGNALS), dice.choices(["runner", "supervisor", "command"], [1, 2, 2])[0]
    with contextlib.suppress(psutil.NoSuchProcess):
        victims = [main := psutil.Process(runner.pid)]
        if kind != "runner":
            victims = main.children()
        if kind == "command":
            victims = [each for supervisor in victims for each in supervisor.children(recursive=True)]
        if not victims:
            return False
        victim = dice.choice(victims)
        victim.send_signal(number)
        print(f"{time.monotonic():.3f} {number.name} to {kind} {victim.pid}")
        if kind == "runner" and number == signal.SIGSTOP:
            time.sleep(dice.uniform(0, 0.3))
            victim.resume()
        # A command whose supervisor and runner die together has nobody left to end it, so one goes at a time.
        elif kind == "runner" and number in (signal.SIGKILL, signal.SIGUSR1):
            runner.wait(PATIENCE)
        elif kind == "supervisor" and number != signal.SIGSTOP:
            wait_until(lambda: runner.poll() is not None or has_settled(main, victim))
        return True
    return False


def has_settled(runner, supervisor):
    with contextlib.suppress(psutil.NoSuchProcess):
        children = runner.children()
        return supervisor not in children and all(
            "supervisor" in " ".join(each.cmdline()) for each in children
        )


def withstand(project, command, faults, dice):
    while faults:
        begun = len(project.lines("begun"))
        runner = project.start_outlast(*command)
        if dice.random() < 0.8:
            wait_until(lambda: len(project.lines("begun")) > begun or runner.poll() is not None)  # noqa: B023
        while faults and runner.poll() is None:
            faults -= strike(runner, dice)
            time.sleep(dice.uniform(0, 0.12))
        ran = project.stop(runner, signal.SIGTERM)
        assert ran.code in (1, 129, 130, 143, *(-number for number in SIGNALS)), ran
        assert "running" not in project.states().values()


def check_the_record(project):
    cells = project.cells()
    attempts = {
        each["log"].removesuffix(".log"): each for cell in cells.values() for each in cell["attempts"]
    }
    begun = Counter(project.lines("begun"))
    assert set(begun) <= set(attempts) and set(begun.values()) == {1}
    for output, attempt in attempts.items():
        assert attempt["outcome"] != "running"
        if attempt["outcome"] == "passed" and attempt["stage"] != "cleanup":
            assert Path(output, "proof").exists(), attempt
    assert not project.lines("betrayed")
    with contextlib.closing(sqlite3.connect(project.root / ".outlast/ledger.sqlite")) as ledger:
        assert ledger.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    return cells


@pytest.mark.parametrize("index", range(math.ceil(FAULTS / FAULTS_PER_CAMPAIGN)))
def test_chaos(project, index):
    project.campaign(CAMPAIGN, slots=4)
    soaking = index % 3 == 1
    command = ["soak"] if soaking else ["run", "--until-settled"]
    withstand(project, command, FAULTS_PER_CAMPAIGN, random.Random(f"{SEED} {index}"))
    project.sweep(1, "--until-settled")
    for cell in check_the_record(project).values():
        assert cell["state"] == ("spent" if cell["job"] == "doomed" else "passed")
        passes = [each["stage"] for each in cell["attempts"] if each["outcome"] == "passed"]
        if cell["job"] == "use":
            assert cell["metrics"]["repeat"]["samples"] == [1, 2]
        if not soaking:
            made = {"lib": (1, 0), "use": (0, 2), "doomed": (0, 0)}[cell["job"]]
            assert (passes.count("build"), passes.count("run")) == made, cell
