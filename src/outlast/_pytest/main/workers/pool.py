"""The run's live workers: starting them, hearing from them, timing them out and ending them. Main process."""

import contextlib
import os
import selectors
import signal
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import psutil

from outlast._pytest.fork_server.server import RunWorker, Template, TemplateDied
from outlast._pytest.ipc import channel as berth
from outlast._pytest.ipc import messages as wire
from outlast._pytest.ipc.channel import FAILURES, PHASE, PID, SINCE, MainEnd, Phase, Scratch
from outlast._pytest.ipc.messages import Parting
from outlast._pytest.main.attempt import Attempt
from outlast._pytest.main.interrupts import Interrupts
from outlast._pytest.main.settings import Settings
from outlast._pytest.main.workers import leaks as strays
from outlast._pytest.main.workers.proxy import Ending, Handle
from outlast._system import processes
from outlast._system.processes import GRACE

_ROUND = 0.1  # the longest that a result waits to be shown, or a timeout to be noticed
_TIME_TO_DUMP = 0.15
_LEAST_TIME_BETWEEN_TESTS = 30.0
_SPARE_DESCRIPTORS = 6  # for the ledger, a new template and reading /proc


class Gone(NamedTuple):
    parting: Parting
    attempt: Attempt | None


Event = Attempt | wire.Dry | wire.Halt | Gone


class Crew:
    def __init__(
        self, settings: Settings, scratch: Scratch, prepare: Callable[[], RunWorker], interrupts: Interrupts
    ) -> None:
        self.workers: dict[int, Handle] = {}  # by slot
        self.strays: list[str] = []
        self.interrupted = False
        self.scratch = scratch
        self._settings, self._prepare, self._interrupts = settings, prepare, interrupts
        self._berths: dict[int, MainEnd] = {}
        self._failures = 0
        self._epoch = time.time() - time.monotonic()
        self._last_round = self._last_wake = time.monotonic()
        # Far more than this process took, and valgrind slows Python down fifty times.
        took = time.time() - psutil.Process().create_time()
        self._time_to_collect = took * (500 if settings.runner_prefix else 10)
        self._family = processes.own_descendants()
        self._selector = selectors.PollSelector()
        self._selector.register(scratch.bell, selectors.EVENT_READ)
        self._make_template()
        # Should the template die, its children come to us.
        processes.adopt_orphans()

    def _make_template(self) -> None:
        self._template = Template(self.scratch, self._prepare, self._family)
        self._selector.register(self._template.socket, selectors.EVENT_READ)

    def make_berths(self, slots: int) -> None:
        """All at the start, so that a lack of file descriptors shows before any test has run."""
        with contextlib.ExitStack() as spares:
            for _ in range(_SPARE_DESCRIPTORS):
                spares.callback(os.close, os.dup(self.scratch.bell))
            for slot in range(slots):
                self._berths[slot] = MainEnd(self.scratch, slot)

    def hire(self, brief: wire.Brief) -> Handle:
        end = self._berths[brief.slot]
        end.clear()
        end.row[FAILURES] = self._failures
        worker = self.workers[brief.slot] = Handle(brief, end, self._epoch)
        self._template.hire(brief)
        return worker

    def announce_failures(self, count: int) -> None:
        """So that a worker knows when its own failure is the one that reaches --maxfail."""
        self._failures = count
        for worker in self.workers.values():
            worker.berth.row[FAILURES] = count

    def poll(self) -> Iterator[tuple[Handle, Event]]:
        """Wait a moment, then yield what has happened."""
        hurried = any(worker.ending for worker in self.workers.values())
        for key, _ in self._selector.select(0.01 if hurried else _ROUND):
            if key.fd == self.scratch.bell:
                berth.drain(key.fd)
            else:
                self._hear_template()
        now = time.monotonic()
        if self._interrupts.take_resumed():
            # Ctrl-Z stops the clocks of the tests too.
            for worker in self.workers.values():
                worker.berth.row[SINCE] += now - self._last_round
                worker.last_heard = now
        self._last_round = now
        if now - self._last_wake > 1:
            self._last_wake = now
            self._template.wake()
        for worker in list(self.workers.values()):
            for event in worker.receive():
                yield worker, event
            if self._watch(worker, now):
                del self.workers[worker.brief.slot]
                stopped = self.interrupted or bool(self._interrupts.received)
                yield worker, Gone(worker.parting, worker.cut_short(stopped))

    def _hear_template(self) -> None:
        by_number = {worker.brief.number: worker for worker in self.workers.values()}
        try:
            for message in self._template.receive():
                if worker := by_number.get(message.number):
                    if isinstance(message, wire.Hired):
                        worker.pid = message.pid
                    else:
                        worker.exit = message
        except TemplateDied:
            self._selector.unregister(self._template.socket)
            self._template.close()
            strays.end_adopted(self._family)
            for worker in by_number.values():
                lost = wire.Exited(0, -signal.SIGKILL, "SIGKILL, when the template that forked it was killed")
                worker.exit = worker.exit or lost
            self._make_template()

    # Ending workers

    def _watch(self, worker: Handle, now: float) -> bool:
        """Returns whether the worker is gone, along with all that must go with it."""
        if worker.exit and worker.leaving and not worker.timed_out:
            return True
        if worker.exit and not (worker.ending and worker.ending.kill_at):
            worker.ending = Ending(now)
        elif not worker.ending and self._is_overdue(worker, now):
            worker.time_out(now)
            self._signal(worker, berth.DUMP_STACKS)
            worker.ending = Ending(now + _TIME_TO_DUMP)
        ending = worker.ending
        if not ending or now < ending.terminate_at:
            return False
        if ending.kill_at is None:
            ending.kill_at, ending.tree = now + GRACE, self._tree(worker)
            processes.send(ending.tree, signal.SIGTERM)
            processes.send(ending.tree, signal.SIGCONT)
        elif now >= ending.kill_at:
            ending.tree = list({*ending.tree, *self._tree(worker)})
            processes.send(ending.tree, signal.SIGKILL)
        ending.tree = list(filter(processes.is_alive, ending.tree))
        if now > ending.kill_at + 5:
            # Stuck in a driver, most likely. The run's end names what is still there.
            worker.exit = worker.exit or wire.Exited(0, -signal.SIGKILL)
            return True
        return bool(worker.exit) and not ending.tree

    def _is_overdue(self, worker: Handle, now: float) -> bool:
        row, test = worker.berth.row, worker.in_flight
        if test and row[PHASE] in (Phase.SETUP, Phase.CALL, Phase.TEARDOWN, Phase.OTHERS_TEARDOWN):
            # Asked again: it may have gone on to its next test meanwhile.
            return 0 < test.timeout < now - row[SINCE] and worker.in_flight is test
        if worker.waiting or not self._settings.timeout:
            return False
        limit = max(self._settings.timeout, _LEAST_TIME_BETWEEN_TESTS)
        if worker.collecting:
            limit += self._time_to_collect
        return now - max(row[SINCE], worker.last_heard) > limit

    def _tree(self, worker: Handle) -> list[psutil.Process]:
        others = {other.pid for other in self.workers.values() if other is not worker}
        own = None if worker.exit else worker.pid
        if self._settings.strays == "keep" and not worker.timed_out and worker.exit:
            return []
        test = worker.timed_out[0] if worker.timed_out and self._settings.strays == "keep" else None
        tree = strays.of_worker(self._template.pid, own, others, worker.berth.path(""), worker.brief, test)
        if worker.exit:
            self.strays += [f"ended {strays.describe(process)}" for process in tree]
        return tree

    def _signal(self, worker: Handle, number: int) -> None:
        """Under a wrapper, the interpreter is not the process that we started."""
        if worker.exit or not (pid := worker.berth.row[PID]):
            return
        # The board is in the worker's memory, where a stray write can leave any number.
        processes.send(
            (each for each in processes.descendants(self._template.pid) if each.pid == pid), number
        )

    def interrupt(self, at_once: bool) -> None:
        """Give the workers a moment to tear down, as plain pytest does after Ctrl-C; or none."""
        now = time.monotonic()
        for worker in self.workers.values():
            if at_once:
                worker.ending = Ending(now, now, worker.ending.tree if worker.ending else [])
            elif not worker.ending:
                worker.forbid_new_tests()
                self._signal(worker, berth.INTERRUPT)
                worker.ending = Ending(now + GRACE * bool(worker.berth.row[PID]))
        self.interrupted = True

    def end_strays(self) -> None:
        """With no worker alive, whatever is left below the template is a stray."""
        if self._settings.strays == "end":
            self.strays += strays.end_all(
                self._template.pid, 0 if len(self._interrupts.received) > 1 else GRACE
            )

    def close(self) -> None:
        try:
            if self.workers:  # only after an error of our own
                processes.end(lambda: processes.descendants(self._template.pid), grace=1)
            elif self._settings.strays == "keep":
                self.strays += [f"kept {strays.describe(each)}" for each in strays.find(self._template.pid)]
            else:
                self.end_strays()
            # Killed since the last round, it would have left its children to us.
            if not self._template.is_alive:
                strays.end_adopted(self._family)
        finally:
            processes.adopt_orphans(False)
            self._template.close()
            for end in self._berths.values():
                end.close()
