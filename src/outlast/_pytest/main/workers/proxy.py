"""One worker as the main process sees it: its orders, its messages, and the attempt that its death cuts short."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import psutil

from outlast._pytest.common.output import read_path_cut
from outlast._pytest.ipc import channel as berth
from outlast._pytest.ipc import messages as wire
from outlast._pytest.ipc.channel import HALTED, INDEX, PHASE, SINCE, MainEnd, Phase
from outlast._pytest.ipc.messages import Parting
from outlast._pytest.main.attempt import Attempt, When, complete_reports, own_frames
from outlast._pytest.main.schedule.plan import Test
from outlast._scheduler.model import Outcome
from outlast._system.processes import describe_exit
from outlast._system.quantities import format_duration

_PHASES: dict[float, When] = {Phase.SETUP: "setup", Phase.CALL: "call"}


@dataclass
class Ending:
    """A worker that is being ended, or has died and may have left processes."""

    terminate_at: float
    kill_at: float | None = None  # set once SIGTERM has been sent
    tree: list[psutil.Process] = field(default_factory=list)


class Handle:
    def __init__(self, brief: wire.Brief, end: MainEnd, epoch: float) -> None:
        self.brief, self.berth = brief, end
        self.pid: int | None = None
        self.exit: wire.Exited | None = None
        self.queue: deque[Test] = deque()  # ordered and not yet done; the first may be in flight
        self.waiting = True  # for orders
        self.quitting = False
        self.leaving: wire.Leaving | None = None
        self.halt: wire.Halt | None = None
        self.ending: Ending | None = None
        self.timed_out: tuple[Test | None, When, float] | None = None
        self.done = 0
        self.last_heard = time.monotonic()
        self._epoch = epoch
        self._orders: Sequence[int] = ()
        self._reports: list[wire.Report] = []

    @property
    def usable(self) -> bool:
        return not (self.quitting or self.leaving or self.halt or self.exit)

    @property
    def in_flight(self) -> Test | None:
        return self.queue[0] if self.queue and self.queue[0].index == self.berth.row[INDEX] else None

    @property
    def collecting(self) -> bool:
        return bool(self.brief.command) and self.berth.row[PHASE] == Phase.STARTING

    @property
    def since(self) -> float:
        return self.berth.row[SINCE] or self.last_heard

    def give(self, tests: Sequence[Test], orders: Sequence[int]) -> None:
        self.queue.extend(tests)
        self._orders = orders
        self.waiting, self.last_heard = False, time.monotonic()
        self.berth.give(orders)

    def take_back(self) -> list[Test]:
        """The tests that it has not taken. One stays if it has taken none, since it would not ask again."""
        count = self.berth.take_back()
        if count and count == len(self._orders):
            self.berth.give(self._orders[:1])
            self._orders = self._orders[:1]
            count -= 1
        return [self.queue.pop() for _ in range(count)][::-1]

    def quit(self) -> list[Test]:
        """Let it finish the test in flight and go. Returns those that it will not run."""
        if self.quitting:
            return []
        count = self.berth.take_back()
        self.berth.give([berth.QUIT])
        self.quitting, self.waiting, self.last_heard = True, False, time.monotonic()
        return [self.queue.pop() for _ in range(count)][::-1]

    def forbid_new_tests(self) -> None:
        """Firmer than `quit`: not even a test that it has taken may start."""
        self.berth.row[HALTED] = 1
        if not self.quitting:
            self.berth.take_back()
            self.berth.give([berth.QUIT])
            self.quitting, self.waiting = True, False

    def time_out(self, now: float) -> None:
        row = self.berth.row
        self.timed_out = (self.in_flight, _PHASES.get(row[PHASE], "teardown"), now - row[SINCE])
        self.forbid_new_tests()

    def receive(self) -> Iterator[Attempt | wire.Dry | wire.Halt]:
        for message in self.berth.receive():
            if self.timed_out:
                continue  # whatever the test makes of our signals, it has timed out
            if type(message) is tuple:
                yield self._finished(wire.Done._make(message))
            elif isinstance(message, wire.Progress):
                self._reports += message.reports
            elif isinstance(message, wire.Leaving):
                self.leaving = message
            elif isinstance(message, wire.Halt):
                self.halt = message
                yield message
            elif not self.quitting:
                self.waiting = True
                yield message

    def _finished(self, done: wire.Done) -> Attempt:
        test, reports = self.queue.popleft(), done.reports
        if "uncollected" in done.notes:
            cause = "a spawned worker did not collect this test: does its id change between interpreters?\n"
            reports = complete_reports(test.item, [], "setup", cause + self._read("collection"), [], 0)
        elif self._reports and isinstance(reports, list):
            reports, self._reports = self._reports + reports, []
        outcome = Outcome.FAILED if done.failed else Outcome.PASSED
        return self._attempt(
            test, outcome, reports, done.started, done.seconds, done.peak, done.grown, done.notes
        )

    def _attempt(self, test: Test, outcome: Outcome, reports: Any, started: float, *rest: Any) -> Attempt:
        self.done += 1
        place = (self.brief.slot, self.brief.number, self.done - 1)
        return Attempt(test, outcome, reports, *place, started + self._epoch, *rest)

    # After its end

    @property
    def parting(self) -> Parting:
        if self.timed_out:
            return Parting.TIMEOUT
        if self.leaving:
            return Parting(self.leaving.parting)
        return Parting.CRASH if self.in_flight else Parting.DIED_IDLE

    def cut_short(self, stopped: bool) -> Attempt | None:
        """The attempt that was in flight, if any. It is nobody's fault if the run was `stopped`."""
        assert self.exit is not None
        row = self.berth.row
        test, when, seconds = self.timed_out or (
            self.in_flight,
            _PHASES.get(row[PHASE], "teardown"),
            time.monotonic() - row[SINCE],
        )
        if test is None:
            return None
        self.queue.popleft()
        cause: str | None
        if self.timed_out:
            outcome = Outcome.TIMEOUT
            cause = (
                f"timeout: still in {when} after the limit of {format_duration(test.timeout)}; worker killed"
            )
        elif not (stopped or self.halt):
            outcome = Outcome.LOST
            cause = f"the worker died in {when}: {self.exit.error or describe_exit(self.exit.code)}"
        elif any(report["outcome"] == "failed" for report in self._reports):
            outcome, when, cause = Outcome.FAILED, "teardown", None
        else:
            notes = {"exited": True} if self.halt and self.halt.kind == "exit" else {}
            return self._attempt(test, Outcome.CANCELLED, self._reports, row[SINCE], seconds, None, 0, notes)
        if cause and (stacks := own_frames(self._read("stacks"))):
            cause += f"\n\n{stacks}"
        output = [(name, self._read(name)) for name in ("stdout", "stderr", "wrapper")]
        reports = complete_reports(test.item, self._reports, when, cause, output, seconds)
        notes = {"others_teardown": True} if row[PHASE] == Phase.OTHERS_TEARDOWN else {}
        return self._attempt(test, outcome, reports, row[SINCE], seconds, None, 0, notes)

    def last_words(self) -> str:
        """Why it died, and what it had printed, for a worker that no test's report speaks for."""
        assert self.exit is not None
        texts = [own_frames(self._read("stacks")), *map(self._read, ("stdout", "stderr", "wrapper"))]
        return "\n\n".join(filter(None, [self.exit.error or describe_exit(self.exit.code), *texts])).strip()

    def _read(self, name: str) -> str:
        return read_path_cut(self.berth.path(name), self.brief.max_output // 2)
