"""One worker as the main process sees it: its queue, its messages, and the attempt that its death cuts short."""

import signal
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from outlast._pytest.common.output import read_path_cut
from outlast._pytest.engine.events import Running
from outlast._pytest.engine.model import Attempt, Test
from outlast._pytest.engine.workers.death_reports import When, complete_reports, own_frames
from outlast._pytest.engine.workers.stalls import CURE
from outlast._pytest.ipc import messages
from outlast._pytest.ipc.channel import QUIT, MainEnd
from outlast._pytest.ipc.messages import Details, ExitReason, QueueEmpty, StopKind, StopRequest
from outlast._pytest.ipc.orphans import PatientTermination
from outlast._pytest.ipc.scratch import (
    AT_A_PROMPT,
    ATTEMPT,
    CHILDREN,
    DEBUGGED,
    INDEX,
    PHASE,
    SINCE,
    STOPPED,
    Phase,
)
from outlast._scheduler.model import Outcome
from outlast._system.evidence import Evidence
from outlast._system.processes import describe_exit
from outlast._system.quantities import format_duration, format_size

_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_PHASES: dict[float, When] = {Phase.SETUP: "setup", Phase.OTHERS_SETUP: "setup", Phase.CALL: "call"}


class State(Enum):
    WAITING = auto()  # for tests
    RUNNING = auto()
    QUITTING = auto()  # it has been told to exit
    INTERRUPTED = auto()  # so whatever becomes of it is no test's fault


class _Position(NamedTuple):
    test: Test | None
    when: When
    seconds: float
    reason: ExitReason = ExitReason.TIMEOUT  # for which it is being ended
    amount: float = 0  # the seconds that it was allowed, or the bytes by which it has grown


class Children:
    """The memory of a worker's child processes. Sizes are by process id, and tests by their index."""

    def __init__(self) -> None:
        self._test = -1
        self._before: Mapping[int, int] = {}  # that test began
        self._latest: Mapping[int, int] = {}
        self.peaks: dict[int, tuple[int, int]] = {}  # by test: the most added, and the most in all

    def add_sample(self, test: int, sizes: Mapping[int, int]) -> int:
        """Returns the bytes that this test has added."""
        if test != self._test:
            self._test, self._before = test, self._latest
        self._latest = sizes
        added = sum(max(size - self._before.get(child, 0), 0) for child, size in sizes.items())
        most_added, most = self.peaks.get(test, (0, 0))
        self.peaks[test] = max(added, most_added), max(sum(sizes.values()), most)
        return added


class WorkerProxy:
    def __init__(self, spec: messages.WorkerSpec, end: MainEnd, epoch: float) -> None:
        self.spec, self.channel = spec, end
        self.started_as = spec.number  # to the fork server, which knows a spare by its first number
        self.pid: int | None = None
        self.exit: messages.Exited | None = None
        self.queue: deque[Test] = deque()  # given and not yet done; the first may be in flight
        self.state = State.WAITING
        self.exiting: messages.WorkerExiting | None = None
        self.stop_request: StopRequest | None = None
        self.terminate_at: float | None = None
        self.termination: PatientTermination | None = None
        self.exit_heard: float | None = None
        self.aborted: _Position | None = None  # where it stood when we began to end it
        self.evidence: Evidence | None = None  # while that is being gathered
        self.children = Children()
        self.done = 0
        self.has_gone_on_after_a_failure = False
        self.last_heard = self._born = time.monotonic()
        self._busy: tuple[float, float] | None = None  # from its first test's start to its last one's end
        self._epoch = epoch
        self._entries: Sequence[int] = ()
        self._reports: list[messages.Report] = []

    @property
    def quitting(self) -> bool:
        return self.state in (State.QUITTING, State.INTERRUPTED)

    @property
    def usable(self) -> bool:
        return not (self.quitting or self.exiting or self.stop_request or self.exit)

    @property
    def in_flight(self) -> Test | None:
        return self.queue[0] if self.queue and self.queue[0].index == self.channel.row[INDEX] else None

    @property
    def collecting(self) -> bool:
        return self.spec.collects and self.channel.row[PHASE] == Phase.STARTING

    @property
    def since(self) -> float:
        return self.channel.row[SINCE] or self.last_heard

    @property
    def reports_so_far(self) -> list[messages.Report]:
        """Those that it has sent of the test in flight."""
        return self._reports

    @property
    def was_ended_for_another(self) -> bool:
        return self.aborted is not None and self.aborted.reason is ExitReason.OTHER_RANK

    def running(self) -> Running | None:
        """What it is doing, if that is worth telling. A rank belongs to its test from its start."""
        spec, row = self.spec, self.channel.row
        test = self.queue[0] if spec.rank and self.queue else self.in_flight
        if spec.is_spare or not (test or self.collecting):
            return None
        return Running(
            spec.number,
            test,
            self.since,
            spec.slot,
            rank=spec.rank.number if spec.rank else None,
            pid=self.pid or 0,
            children_memory=int(row[CHILDREN]),
            is_at_a_prompt=row[DEBUGGED] == AT_A_PROMPT,
        )

    def note_exit(self, exit: messages.Exited) -> None:
        self.exit, self.exit_heard = exit, time.monotonic()

    def set_attempt(self, number: int) -> None:
        self.channel.row[ATTEMPT] = number

    def give(self, tests: Sequence[Test], entries: Sequence[int]) -> None:
        self.queue.extend(tests)
        self._entries = entries
        self.state, self.last_heard = State.RUNNING, time.monotonic()
        self.channel.put(entries)

    def take_back(self) -> list[Test]:
        """Take back the tests that it has not taken. One stays if it has taken none, since it would not ask again."""
        count = self.channel.take_back()
        if count and count == len(self._entries):
            self.channel.put(self._entries[:1])
            self._entries = self._entries[:1]
            count -= 1
        return [self.queue.pop() for _ in range(count)][::-1]

    def quit(self) -> list[Test]:
        """Let it finish the test in flight and go. Returns those that it will not run."""
        if self.quitting:
            return []
        count = self.channel.take_back()
        self.channel.put([QUIT])
        self.state, self.last_heard = State.QUITTING, time.monotonic()
        return [self.queue.pop() for _ in range(count)][::-1]

    def forbid_new_tests(self) -> None:
        """Let no further test start, not even one that it has taken, as `quit` would."""
        self.channel.row[STOPPED] = 1
        if not self.quitting:
            self.channel.take_back()
            self.channel.put([QUIT])
            self.state = State.QUITTING

    def _position(self) -> _Position:
        row = self.channel.row
        return _Position(self.in_flight, _PHASES.get(row[PHASE], "teardown"), time.monotonic() - row[SINCE])

    def abort(self, reason: ExitReason, amount: float) -> None:
        self.aborted = self._position()._replace(reason=reason, amount=amount)
        self.forbid_new_tests()

    def receive(self) -> Iterator[Attempt | QueueEmpty | StopRequest]:
        for message in self.channel.receive():
            if self.aborted:
                continue  # whatever the test makes of our signals, its result stands
            if type(message) is tuple:
                yield self._finished(messages.TestDone._make(message))
            elif isinstance(message, messages.NotCollected):
                yield self._not_collected(message.collection_errors)
            elif isinstance(message, messages.PartialReports):
                self._reports += message.reports
            elif isinstance(message, messages.WorkerExiting):
                self.exiting = message
            elif isinstance(message, StopRequest):
                self.stop_request = message
                yield message
            elif not self.quitting:
                self.state = State.WAITING
                yield message

    def _finished(self, done: messages.TestDone) -> Attempt:
        test, reports = self.queue.popleft(), done.reports
        if self._reports and isinstance(reports, list):
            reports, self._reports = self._reports + reports, []
        self.has_gone_on_after_a_failure |= done.failed and self.spec.recycling.may_go_on
        outcome = Outcome.FAILED if done.failed else Outcome.PASSED
        added, _ = self.children.peaks.get(test.index, (0, 0))
        attempt = self._attempt(test, outcome, reports, done.started, done.seconds)
        attempt.peak = None if done.peak is None else done.peak + added
        attempt.grown += done.grown
        attempt.vram, attempt.details = done.vram, done.details
        return attempt

    def _not_collected(self, errors: str) -> Attempt:
        test = self.queue.popleft()
        cause = "a spawned worker did not collect this test: does its id change between interpreters?"
        if errors:
            cause = f"a spawned worker could not collect this test:\n{errors}\n\n{CURE}"
        reports = complete_reports(test.item, [], "setup", cause, [], 0)
        return self._attempt(test, Outcome.FAILED, reports, time.monotonic(), 0.0)

    def _attempt(self, test: Test, outcome: Outcome, reports: Any, started: float, seconds: float) -> Attempt:
        self.done += 1
        self._busy = (self._busy[0] if self._busy else started), started + seconds
        return Attempt(
            test,
            outcome,
            reports,
            slot=self.spec.slot,
            worker=self.spec.number,
            place=self.done - 1,
            started=started + self._epoch,
            seconds=seconds,
            grown=self.children.peaks.pop(test.index, (0, 0))[1],
        )

    # After its end

    @property
    def overhead(self) -> float:
        first, last = self._busy or (0, 0)
        return max(time.monotonic() - self._born - (last - first), 0)

    @property
    def exit_reason(self) -> ExitReason:
        if self.aborted:
            return self.aborted.reason
        if self.exiting:
            return self.exiting.reason
        return ExitReason.CRASH if self.in_flight else ExitReason.DIED_IDLE

    def cut_short(self, stopped: bool) -> Attempt | None:
        """The attempt that was in flight, if any. It is nobody's fault if the run was `stopped`."""
        assert self.exit is not None
        row = self.channel.row
        test, when, seconds, reason, amount = self.aborted or self._position()
        if test is None or not self.queue:
            return None
        self.queue.popleft()
        cause: str | None
        if self.was_ended_for_another:
            has_failed = any(report["outcome"] == "failed" for report in self._reports)
            outcome, cause = Outcome.FAILED if has_failed else Outcome.CANCELLED, None
        elif self.aborted and reason is ExitReason.MEMORY:
            outcome, limit = Outcome.FAILED, format_size(test.memory_limit)
            cause = f"memory limit: grew by {format_size(amount)} in {when}, past the limit of {limit}; worker killed"
        elif self.aborted:
            outcome = Outcome.TIMEOUT
            cause = f"timeout: still in {when} after the limit of {format_duration(amount)}; worker killed"
        elif not (stopped or self.stop_request):
            outcome = Outcome.LOST
            cause = f"the worker died in {when}: {self.exit.error or describe_exit(self.exit.code)}"
        elif any(report["outcome"] == "failed" for report in self._reports):
            outcome, when, cause = Outcome.FAILED, "teardown", None
        else:
            attempt = self._attempt(test, Outcome.CANCELLED, self._reports, row[SINCE], seconds)
            attempt.called_exit = self.stop_request is not None and self.stop_request.kind is StopKind.EXIT
            return attempt
        if cause and (stacks := self.stacks()):
            cause += f"\n\n{stacks}"
        output = [(name, self._read(name)) for name in ("stdout", "stderr", "log", "wrapper")]
        reports = complete_reports(test.item, self._reports, when, cause, output, seconds)
        attempt = self._attempt(test, outcome, reports, row[SINCE], seconds)
        if row[PHASE] == Phase.OTHERS_TEARDOWN:
            attempt.details = Details(others_teardown=True)
        return attempt

    def died_before(self, test: Test) -> Attempt:
        """The attempt of a rank that has gone before it began its test."""
        cause = f"the worker died before the test began: {self.last_words()}"
        if self.aborted:
            cause = f"timeout: its start took more than {format_duration(self.aborted.amount)}\n\n{self._traces()}"
        reports = complete_reports(test.item, [], "setup", cause, [], 0)
        return self._attempt(test, Outcome.LOST, reports, time.monotonic(), 0.0)

    def stacks(self) -> str:
        """Where its threads stood, and what else was found out before it was ended."""
        return "\n\n".join(filter(None, [own_frames(self._read("stacks")), self._read("evidence")]))

    def errors(self, wrapper: str | None) -> list[str]:
        """The errors of a worker that has gone which belong to no test."""
        assert self.exit is not None
        errors, phase = list(self.exiting.errors) if self.exiting else [], self.channel.row[PHASE]
        if self.state is State.INTERRUPTED or (self.aborted.test if self.aborted else self.in_flight):
            return errors
        if self.aborted and phase >= Phase.FINISHING:
            waited = format_duration(int(self.aborted.seconds))
            errors.append(
                f"it had not exited {waited} after its last test, and was killed: a thread that is not a "
                "daemon, a hook or an exit handler was still at work. If that needs longer, raise "
                f"--outlast-timeout.\n\n{self._traces()}"
            )
        elif self.exiting and self.exit.code:
            errors.append(f"{wrapper or 'after its last test, the process'} ended with {self.last_words()}")
        # A kill from outside is no fault of the suite's, unless it prevents the verdict of a hook or a sanitizer.
        elif (
            not self.exiting
            and self.done
            and (phase >= Phase.FINISHING or -self.exit.code not in _FROM_OUTSIDE)
        ):
            errors.append(
                f"it died {'after its last test' if phase >= Phase.FINISHING else 'between tests'}: {self.last_words()}"
            )
        return errors

    def last_words(self) -> str:
        """Why it died, and what it had printed, for a worker that no test's report speaks for."""
        assert self.exit is not None
        return f"{self.exit.error or describe_exit(self.exit.code)}\n\n{self._traces()}".strip()

    def _traces(self) -> str:
        texts = [
            self.stacks(),
            *map(self._read, ("stdout", "stderr", "closing", "wrapper")),
        ]
        if self.collecting:
            texts.append(self._read("start"))
        return "\n\n".join(filter(None, texts))

    def _read(self, name: str) -> str:
        return read_path_cut(self.channel.path(name), self.spec.max_output // 2)
