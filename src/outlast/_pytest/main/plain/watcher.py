"""The two processes above a plain run: the user's own, which only passes signals on and waits, and the watcher."""

import contextlib
import os
import signal
import sys
import threading
import time
from typing import NamedTuple, NoReturn

import psutil
import pytest

from outlast._pytest.common.output import flush_streams, read_path_cut, say
from outlast._pytest.compat.early_settings import early_setting
from outlast._pytest.engine.workers import leaks
from outlast._pytest.engine.workers.deadlines import is_being_debugged
from outlast._pytest.engine.workers.stalls import Stall
from outlast._pytest.ipc import channel, orphans
from outlast._pytest.ipc.scratch import INDEX, LIMIT, PHASE, PID, SINCE, STOPPED, Phase, Scratch
from outlast._pytest.main.plain.tape import CutShort, Tape
from outlast._pytest.options import key_of
from outlast._system import processes
from outlast._system.evidence import Evidence
from outlast._system.processes import GRACE, STOP_SIGNALS, describe_exit
from outlast._system.reaper import Reaper
from outlast._system.unpatched import readable

_ROUND = 0.1  # seconds
# Each of these needs a worker that can be replaced, or results that can be held back.
_NEED_WORKERS = (
    *("retries", "diagnose", "quarantine", "resume", "max-rss", "batch-size", "runner-prefix", "devices"),
    *("memory-limit", "stress", "threads", "slurm", "ssh", "remote"),
    *("affected", "why", "watch"),
)
_OF_OTHER_PLUGINS = ("reruns", "force_reruns", "forked", "tx")


def is_asked_for(config: pytest.Config) -> bool:
    """Whether the settings ask for a plain run, by the first reading of the command line, before any conftest file."""
    options = vars(config.known_args_namespace)

    def value(name: str) -> str:
        return str(early_setting(config, name) or "").strip().lower()

    jobs = options.get(key_of("jobs")) or options.get("numprocesses") or value("jobs")
    return (
        (str(jobs).strip(), value("recycle")) == ("1", "never")
        and value("start") in ("", "auto")
        and all(value(name) in ("", "0") for name in _NEED_WORKERS)
        and not any(map(options.get, _OF_OTHER_PLUGINS))
    )


class Watched(NamedTuple):
    scratch: Scratch
    cut_short: CutShort | None  # if this process takes over from a plain run


def can_watch() -> bool:
    """Whether this process can be forked. A program that calls `pytest.main` may already have threads or children."""
    return threading.active_count() == 1 and not processes.has_children()


def fork_below_a_watcher(config: pytest.Config) -> Watched:
    """Fork the watcher and its child. This returns only in the process that is to go on as pytest."""
    try:
        scratch = Scratch.create(1)
    except OSError as error:
        raise pytest.UsageError(f"outlast cannot make its scratch folder: {error}") from None
    ends_strays = str(early_setting(config, "strays")).strip().lower() != "keep"
    hear, tell = os.pipe()
    flush_streams()
    with processes.blocking(STOP_SIGNALS) as mask:
        if pid := os.fork():
            os.close(hear)
            _wait_for(pid, tell, scratch, mask)
        os.close(tell)
        return _Watcher(scratch, hear, ends_strays).watch()


def _wait_for(watcher: int, tell: int, scratch: Scratch, mask: set[int]) -> NoReturn:
    """In the user's process, pass signals on to the watcher, and exit as it does."""

    def pass_on(number: int, _: object) -> None:
        with contextlib.suppress(OSError):
            os.write(tell, bytes([number]))

    processes.adopt_orphans()
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, pass_on)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    code = os.waitstatus_to_exitcode(os.waitpid(watcher, 0)[1])
    if code < 0:
        processes.end_descendants(grace=1)
        say(f"the process that watched the tests was killed by {describe_exit(code)}, and they with it")
    scratch.remove()
    os._exit(code if code >= 0 else pytest.ExitCode.INTERNAL_ERROR)


class _Watcher:
    """Enforces timeouts and adopts every orphan.

    It has a process group of its own, to outlive a kill of the whole job.
    """

    def __init__(self, scratch: Scratch, signals: int, ends_strays: bool) -> None:
        self._scratch, self._signals, self._ends_strays = scratch, signals, ends_strays
        self._tape, self._row = Tape(scratch), scratch.row(0)
        self._user, self._job = psutil.Process().parent(), os.getpgrp()
        self._received: list[int] = []
        self._timeout = 0.0
        self._began = time.monotonic()
        self._first_start = 0.0
        self._row[INDEX] = -1
        os.setpgid(0, 0)
        self._reaper = Reaper()

    def watch(self) -> Watched:
        if not (pid := self._fork()):
            return Watched(self._scratch, None)
        code = self._watch_tests(pid)
        if self._row[PHASE] in (Phase.STARTING, Phase.FINISHING):
            if code < 0 and not self._received:
                say(f"pytest died outside any test: {describe_exit(code)}")
                sys.stderr.write(read_path_cut(self._tape.path("stacks"), 1 << 16))
            self._leave(code, orphans.find(self._scratch.folder) if code >= 0 else None)
        self._end(None)
        if self._row[INDEX] >= 0:
            why = "a timeout" if self._timeout else describe_exit(code)
            say(f"after {why}, the session starts again, and takes over the results so far")
        if pid := self._fork():
            self._leave(self._watch_successor(pid), [])
        return Watched(self._scratch, CutShort(self._tape, code, self._timeout, self._received))

    def _fork(self) -> int:
        exit_with_us = processes.exit_with_us()
        if pid := os.fork():
            return pid
        exit_with_us()
        os.setpgid(0, self._job)
        os.close(self._signals)
        self._reaper.close()
        return 0

    def _watch_tests(self, pid: int) -> int:
        """Watch the plain run until it ends. Returns its exit code."""
        row, process = self._row, psutil.Process(pid)
        interrupt_at = kill_at = float("inf")
        while (code := self._wait_a_round(pid)) is None:
            now = time.monotonic()
            if row[PHASE] == Phase.STARTING:
                self._first_start = now - self._began
            if self._received and kill_at == float("inf"):
                # It may have had the signal too, as from the terminal, and then says so at once.
                interrupt_at, kill_at = now + _ROUND, now + GRACE
            if now >= interrupt_at:
                interrupt_at = float("inf")
                processes.send([] if row[STOPPED] else [process], signal.SIGINT)
            if len(self._received) > 1 or (now >= kill_at and not row[STOPPED]):
                processes.send([process], signal.SIGKILL)
            elif self._is_overdue(pid, now):
                self._timeout = row[LIMIT]
                row[STOPPED] = 1  # whatever the test makes of our signals, it has timed out
                evidence = Evidence(processes.own_descendants())
                processes.send([process], channel.DUMP_STACKS)
                time.sleep(channel.TIME_TO_DUMP)
                self._tape.path("evidence").write_text(evidence.wait(), "utf-8")
                processes.end(lambda: list(filter(processes.is_alive, [process])))
        if -code in STOP_SIGNALS:
            self._wait_a_round(pid)  # for the same signal to come from the user's process
        return code

    def _is_overdue(self, pid: int, now: float) -> bool:
        row = self._row
        return 0 < row[LIMIT] < now - row[SINCE] and not is_being_debugged(pid, row, now)

    def _watch_successor(self, pid: int) -> int:
        """Wait for the process that takes over, and return its exit code.

        Its start may wait for what exists only once.
        """
        process, stall, passed_on = psutil.Process(pid), Stall(self._first_start), len(self._received)
        while (code := self._wait_a_round(pid)) is None:
            for number in self._received[passed_on:]:
                if number != signal.SIGINT or processes.foreground_group(2) != self._job:
                    processes.send([process], number)
            passed_on = len(self._received)
            if not self._row[PID] and stall.is_stalled(pid):
                say("the session cannot be started a second time, so the remaining tests have not run")
                self._leave(pytest.ExitCode.TESTS_FAILED, None)
        return code

    def _wait_a_round(self, pid: int) -> int | None:
        """Wait a moment for a signal or the child's end. Returns its exit code, if it has ended."""
        before = time.monotonic()
        if self._signals in readable([self._signals, self._reaper.fileno()], _ROUND):
            if not (numbers := os.read(self._signals, 64)):  # the user's process has been killed
                orphans.PatientTermination(processes.own_descendants, grace=1, workers=[pid]).wait()
                self._scratch.remove()
                os._exit(1)
            self._received += numbers
        with contextlib.suppress(psutil.Error):
            if self._user and self._user.status() == psutil.STATUS_STOPPED:  # by Ctrl-Z
                self._row[SINCE] += time.monotonic() - before
        return self._reaper.reap().codes.get(pid)

    def _end(self, only: list[psutil.Process] | None) -> None:
        """End what is still below this process, or `only` those of them."""

        def look() -> list[psutil.Process]:
            return [each for each in processes.own_descendants() if only is None or each in only]

        if self._ends_strays:
            for line in leaks.end_all(look, GRACE):
                say(f"leaked process: {line}")
        self._reaper.reap()

    def _leave(self, code: int, strays: list[psutil.Process] | None) -> NoReturn:
        self._end(strays)
        flush_streams()
        if code < 0:
            code = pytest.ExitCode.INTERRUPTED if self._received else 128 - code
        os._exit(code)
