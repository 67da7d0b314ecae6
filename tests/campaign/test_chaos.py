"""Seeded faults against a sweep and a soak. `CHAOS_FAULTS=10000` makes the long run, `CHAOS_SEED` another."""

import contextlib
import math
import os
import random
import re
import shutil
import signal
import sqlite3
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest

from harness import children, wait_until
from outlast._ledger.campaign.reader import Reader
from pytest_plugin.machines import send

FAULTS = int(os.environ.get("CHAOS_FAULTS", "80"))
SEED = os.environ.get("CHAOS_SEED", "0")
KINDS = ("sweep", "soak", "interleaved", "ssh")
FAULTS_PER_CAMPAIGN = min(100, math.ceil(FAULTS / len(KINDS)))
SIGNALS = (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
# Nothing on a host watches the process that sshd starts: the login script with its job, and then the supervisor.
UNWATCHED = re.compile(r"/login$|^sleep 0\.3$|^$|outlast\._remote\.supervisor")

# Each command says when it begins, and leaves proof in its own folder only if it gets to its end,
# with its service still alive.
CAMPAIGN = """
    [notify]
    command = 'sleep 0.02; echo "$OUTLAST_EVENT $OUTLAST_CELL" >> told'
    timeout = 2

    [jobs.lib]
    matrix.n = [0, 1, 2, 3, 4, 5, 6, 7]
    build = '''
    echo "${OUTLAST_OUTPUT%/OUTLAST_OUTPUT}" >> begun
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
    echo "${OUTLAST_OUTPUT%/OUTLAST_OUTPUT}" >> begun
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

    [jobs.served]
    matrix.n = [0, 1, 2, 3]
    services.s.command = 'echo $$ > "$OUTLAST_OUTPUT/pid"; exec sleep 200'
    services.s.ready = '[ -s "$OUTLAST_OUTPUT/pid" ]'
    services.s.timeout = 2
    run = '''
    echo "${OUTLAST_OUTPUT%/OUTLAST_OUTPUT}" >> begun
    sleep 0.2
    read -r pid < "$OUTLAST_OUTPUT/pid"
    if read -r _ _ state _ < "/proc/$pid/stat" && [ "$state" != Z ]; then : > "$OUTLAST_OUTPUT/proof"; fi
    '''
    retries = 1
    timeout = 2
    max_tries = 999

    [jobs.doomed]
    matrix.n = [0, 1]
    run = 'echo "${OUTLAST_OUTPUT%/OUTLAST_OUTPUT}" >> begun; sleep 0.1; exit 1'
    timeout = 2
"""


SSH = '[partitions.boxes]\nscheduler = "ssh"\nhosts = { alpha = 2, beta = 2 }\nlost_after = 2\n'


def draw(project, dice):
    """The runner's children are its supervisors, and the relay of ssh."""
    kinds = {
        "runner": 2,
        "together": 1,
        "child": 15,
        "command": 42,
        "host": 10 * ("boxes" in project.read("outlast.toml")),
    }
    return dice.choices(list(kinds), list(kinds.values()))[0]


def strike(project, runner, kind, dice):
    """Returns whether a signal was sent."""
    number = dice.choice(SIGNALS)
    with contextlib.suppress(psutil.NoSuchProcess):
        victims = [main := psutil.Process(runner.pid)]
        if kind == "together":
            send([main, *main.children()], signal.SIGSTOP, signal.SIGKILL)
            print(f"{time.monotonic():.3f} SIGKILL to the runner and its children")
            return True
        if kind != "runner":
            victims = children(main)
        if kind == "command":
            victims = [each for supervisor in victims for each in children(supervisor, recursive=True)]
        if kind == "host":
            victims = [each for each in project.leftovers() if "MACHINE" in each.environ()]
        if not victims:
            return False
        victim = dice.choice(victims)
        unwatched = kind == "host" and bool(UNWATCHED.search(" ".join(victim.cmdline())))
        victim.send_signal(number)
        unwatched |= kind == "child" and victim.ppid() != main.pid  # the runner has just died
        unwatched |= kind == "host" and has_lost_its_agent(victim)
        print(f"{time.monotonic():.3f} {number.name} to {kind} {victim.pid}")
        # Before its exec, a stopped child holds its parent up. The manual states that limit.
        unborn = number == signal.SIGSTOP and victim.cmdline() == (victim.parent() or victim).cmdline()
        if number == signal.SIGSTOP and (kind == "runner" or unwatched or unborn):
            time.sleep(dice.uniform(0, 0.3))
            victim.resume()
        return True
    return False


def has_lost_its_agent(process):
    """Whether it is a command supervisor that is on its way out, with nobody left to wake it if it is stopped."""
    arguments = process.cmdline()
    return "outlast._campaign.supervisor.main" in arguments and str(process.ppid()) != arguments[-2]


def withstand(project, command, faults, dice):
    """Returns how many faults are left, if the campaign has got to its end before them."""
    kind, ended = draw(project, dice), False
    while faults and not ended:
        begun = len(project.lines("begun"))
        runner = project.start_outlast(*command)
        if dice.random() < 0.8:
            wait_until(lambda: len(project.lines("begun")) > begun or runner.poll() is not None)  # noqa: B023
        struck = time.monotonic()
        # Hosts that go down again and again are left alone for a minute, but not by a new runner.
        while faults and runner.poll() is None and time.monotonic() < struck + 6:
            if strike(project, runner, kind, dice):
                faults, kind, struck = faults - 1, draw(project, dice), time.monotonic()
            time.sleep(dice.uniform(0, 0.06))
        runner.terminate()
        ran = project.finish(runner)
        # What has detached may be left to the next sweep, if the runner died with a supervisor.
        left = lambda: [each for each in project.leftovers() if ran.code >= 0 or not is_detached(each)]  # noqa: B023, E731
        wait_until(lambda: not left(), 5)  # noqa: B023
        assert ran.code in (1, 75, 129, 130, 143, *(-number for number in SIGNALS)), ran
        assert "Traceback" not in ran.out or "KeyboardInterrupt" in ran.out, ran
        with contextlib.closing(Reader.open(project.root / ".outlast/ledger.sqlite")) as ledger:
            ledger.check()
        ended = ran.code == 1 and " cells: " in ran.out
    return faults


def is_detached(process):
    with contextlib.suppress(psutil.Error):
        return process.cmdline()[-2:] == ["sleep", "300"]


def check_the_record(project):
    cells = project.cells()
    attempts = {
        each["log"].removesuffix(".log"): each for cell in cells.values() for each in cell["attempts"]
    }
    begun = Counter(Path(line).name for line in project.lines("begun"))  # a host has a folder of its own
    assert set(begun) <= {Path(each).name for each in attempts} and set(begun.values()) == {1}
    for output, attempt in attempts.items():
        assert attempt["outcome"] != "running"
        if attempt["outcome"] == "passed" and attempt["stage"] != "cleanup":
            assert Path(output, "proof").exists(), attempt
    assert not project.lines("betrayed")
    with contextlib.closing(sqlite3.connect(project.root / ".outlast/ledger.sqlite")) as ledger:
        assert ledger.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    return cells


@pytest.mark.parametrize("index", range(math.ceil(FAULTS / FAULTS_PER_CAMPAIGN)))
def test_chaos(project, index, request):
    kind = KINDS[index % len(KINDS)]
    keys = {"interleaved": "interleave = true", "ssh": 'partition = "boxes"'}.get(kind, "")
    if kind == "ssh":
        request.getfixturevalue("sshd")
    text = re.sub(r"\[jobs\.(use|served)\]", rf"\g<0>\n{keys}", CAMPAIGN)
    project.campaign(text + SSH * (kind == "ssh"), slots=4)
    soaking = kind == "soak"
    command = ["soak"] if soaking else ["run", "--until-settled"]
    faults, dice = FAULTS_PER_CAMPAIGN, random.Random(f"{SEED} {index}")
    while faults:
        faults = withstand(project, command, faults, dice)
        finish_and_check(project, soaking)
        shutil.rmtree(project.root / ".outlast")
        for name in ("begun", "told"):
            (project.root / name).unlink(missing_ok=True)


def finish_and_check(project, soaking):
    project.sweep(1, "--until-settled")
    assert not project.leftovers()
    with contextlib.closing(Reader.open(project.root / ".outlast/ledger.sqlite")) as ledger:
        notices = ledger.notices("outlast.toml")
    assert all(each.sent for each in notices)
    # A notice whose command was killed has been dealt with, but none may be made up.
    assert set(project.lines("told")) <= {f"{each.event} {each.cell}" for each in notices}
    assert {"doomed[n=0]", "doomed[n=1]"} <= {each.cell for each in notices if each.event == "failed"}
    for cell in check_the_record(project).values():
        assert cell["state"] == ("spent" if cell["job"] == "doomed" else "passed")
        passes = [each["stage"] for each in cell["attempts"] if each["outcome"] == "passed"]
        if cell["job"] == "use":
            assert cell["metrics"]["repeat"]["samples"] == [1, 2]
        if not soaking:
            made = {"lib": (1, 0), "use": (0, 2), "served": (0, 1), "doomed": (0, 0)}[cell["job"]]
            assert (passes.count("build"), passes.count("run")) == made, cell
