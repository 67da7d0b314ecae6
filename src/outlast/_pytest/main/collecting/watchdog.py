"""The child process that names a slow import, ends one that has run out of time, and speaks for one that has died."""

import contextlib
import os
import signal
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from outlast._junit import writer
from outlast._pytest.common.output import read_cut, say
from outlast._pytest.engine.workers.death_reports import own_frames
from outlast._pytest.ipc import channel, pickling
from outlast._pytest.main.history.recorder import record_failed_start
from outlast._pytest.main.results.progress import later
from outlast._system import oom, processes
from outlast._system.errors import CampaignError
from outlast._system.evidence import Evidence
from outlast._system.processes import STOP_SIGNALS
from outlast._system.quantities import format_duration
from outlast._system.unpatched import readable

_ROUND = 0.25  # seconds
_TIME_TO_DIE = 2.0  # once its files are closed
MOST_EVIDENCE = 1 << 20  # bytes


class Step(NamedTuple):
    """What the main process is doing."""

    file: str  # that it imports, or nothing
    can_fail: bool  # it runs a collector, whose error pytest would report

    @property
    def words(self) -> str:
        return f"importing {self.file}" if self.file else "starting the session or collecting"

    @property
    def subject(self) -> str:
        """What the ledger calls an error in this step."""
        return f"collecting {self.file or 'the session'}"


class Orders(NamedTuple):
    main: int  # its process id
    steps: int  # a pipe from it
    notes: int  # a file, for its stacks and then for the whole report of a timeout
    notice_after: float
    timeout: float
    junit: Path | None
    config: pytest.Config


class Watchdog:
    def __init__(self, orders: Orders) -> None:
        self._orders, self._main = orders, psutil.Process(orders.main)
        self._step, self._inbox = Step("", can_fail=False), pickling.Inbox()
        self._pipes = [orders.steps]
        self._seconds = 0.0  # that the step has taken
        self._oom_kills = oom.kills()

    def watch(self) -> None:
        """Watch until the main process dies. If all goes well, that kills this process first."""
        orders = self._orders
        for number in (*STOP_SIGNALS, signal.SIGQUIT, signal.SIGTTOU):
            signal.signal(number, signal.SIG_IGN)
        notice_at = orders.notice_after
        while os.getppid() == orders.main:
            if self._wait():
                notice_at = orders.notice_after
            elif not self._pipes and self._seconds > _TIME_TO_DIE:
                return  # it has become another program
            elif self._pipes and 0 < orders.timeout <= self._seconds:
                if not self._time_out():
                    return
            elif 0 < notice_at <= self._seconds:
                notice_at = later(self._seconds)
                say(f"still {self._step.words} after {format_duration(int(self._seconds) or self._seconds)}")
        self._wait()  # for its last steps
        by = f", killed by {oom.KILLER}" if oom.kills() > self._oom_kills else ""
        self._report(f"pytest died while {self._step.words}{by}\n\n{self._stacks()}".strip())

    def _wait(self) -> bool:
        """Wait a moment. Returns whether another step has begun."""
        began = time.monotonic()
        if readable(self._pipes, _ROUND if self._pipes else 0.01):
            if not (data := os.read(self._orders.steps, 1 << 20)):
                self._pipes, self._seconds = [], 0.0
            for step in self._inbox.feed(data):
                self._step, self._seconds = Step(*step), 0.0
            return bool(data)
        self._seconds += min(time.monotonic() - began, 2 * _ROUND)  # Ctrl-Z stops the clock
        return False

    def _time_out(self) -> bool:
        """Make the step fail or, where it will not, end the main process. Returns whether that goes on."""
        orders, step = self._orders, self._step
        evidence = Evidence(self._tree())
        os.ftruncate(orders.notes, 0)
        processes.send([self._main], channel.DUMP_STACKS)
        time.sleep(channel.TIME_TO_DUMP)
        first = f"timeout: still {step.words} after the limit of {format_duration(orders.timeout)}"
        text = "\n\n".join(filter(None, [first, self._stacks(), evidence.wait()]))
        os.ftruncate(orders.notes, 0)
        if readable(self._pipes, 0):
            return True  # it has got there meanwhile
        if step.can_fail:
            os.write(orders.notes, text.encode(errors="backslashreplace"))
            processes.send([self._main], channel.INTERRUPT)
            while self._seconds < orders.timeout + processes.GRACE:
                if self._wait():
                    return True
        self._report(text)
        # The main process last: without it, nothing leads to the others.
        processes.end(lambda: self._tree()[1:], grace=1)
        processes.end(self._tree, grace=1)
        return False

    def _tree(self) -> list[psutil.Process]:
        return [each for each in processes.with_descendants([self._main]) if each.pid != os.getpid()]

    def _stacks(self) -> str:
        lines = own_frames(read_cut(self._orders.notes, MOST_EVIDENCE)).splitlines()
        plumbing = ("<frozen importlib", str(Path(__file__).parent))
        return "\n".join(line for line in lines if not any(part in line for part in plumbing))

    def _report(self, text: str) -> None:
        if self._orders.junit:
            write_junit(self._orders.junit, self._step, text)
        say(text)
        record_failed_start(self._orders.config, self._step.subject, text, status=None)


def write_junit(path: Path, step: Step, text: str) -> None:
    """Write a file with one error. As in pytest's, an error of collection is named after its module."""
    name = step.file.removesuffix(".py").replace("/", ".") or "collection"
    message, _, details = text.partition("\n")
    case = writer.Case("", name, 0, [writer.Verdict("error", message, details.lstrip("\n"))])
    with contextlib.suppress(CampaignError, OSError):
        writer.write_junit(path, "pytest tests", [("pytest", [case])])
