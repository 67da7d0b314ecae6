"""What happens in a run. The console, the recorder, JUnit and the debug log learn of it only from here."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import pytest

from outlast._pytest.engine.model import Attempt, Test
from outlast._pytest.ipc.messages import ExitReason, StopRequest, WorkerExiting
from outlast._system import debug_log

E = TypeVar("E")


class WorkerStarted(NamedTuple):
    number: int
    slot: int


class WorkerExited(NamedTuple):
    number: int
    slot: int
    reason: ExitReason
    last_message: WorkerExiting | None  # None if it died
    overhead: float = 0  # seconds that it took to start, and to exit after its last test


class MachineJoined(NamedTuple):
    name: str
    jobs: int


class MachineLost(NamedTuple):
    name: str
    why: str  # one line, and then what it has printed
    had_joined: bool
    tests: int  # that it held


class MachinesUnused(NamedTuple):
    """These machines had not joined when the work was done."""

    names: Sequence[str]


class RetryStarted(NamedTuple):
    test: Test
    retry: int


class AttemptEnded(NamedTuple):
    attempt: Attempt
    final: bool


class FailureHeld(NamedTuple):
    """An attempt has failed, and is kept from the results for now."""

    attempt: Attempt
    why: str


class FailuresConfirmed(NamedTuple):
    """So many held failures have been tried again, each in a new worker."""

    tests: int
    seconds: float


class AttemptRestored(NamedTuple):
    """An attempt of the run that this one resumes."""

    attempt: Attempt


class TestSettled(NamedTuple):
    """This test has had its last attempt."""

    test: Test


class ReplayStarted(NamedTuple):
    """pytest's hooks are about to hear of a test that has more to it than a plain pass."""

    attempt: Attempt
    first_report: pytest.TestReport


class FailureReplayed(NamedTuple):
    """pytest's hooks have heard of a test that failed at first."""

    test: Test
    flaky: bool
    earlier: Sequence[tuple[pytest.TestReport, str]]  # each earlier attempt's failure, and its reason


class TestInterrupted(NamedTuple):
    test: Test


class ErrorOutsideTests(NamedTuple):
    subject: str
    text: str

    @property
    def report(self) -> pytest.TestReport:
        location = ("outlast", None, self.subject)
        return pytest.TestReport(f"outlast::{self.subject}", location, {}, "failed", self.text, "teardown")


class Diagnosed(NamedTuple):
    test: Test
    cause: str
    culprit: str | None
    words: str  # for the summary
    command: str  # that shows the failure again


class StressProgress(NamedTuple):
    runs: int
    failures: int
    seconds_left: float


class Stressed(NamedTuple):
    """How a test has fared under --outlast-stress. Skips are no runs."""

    test: Test
    runs: int
    failures: int


class ResultsGathered(NamedTuple):
    """Closing code in a worker has saved to this file what its tests had gathered."""

    path: str


class ReuseCounted(NamedTuple):
    """Under --outlast-affected, how the results have come about."""

    ran: int
    reused: int


class ProcessLeaked(NamedTuple):
    text: str  # what became of it, and what it was


class Notice(NamedTuple):
    text: str
    routine: bool = False


class Running(NamedTuple):
    worker: int
    test: Test | None  # None while a spawned worker collects
    since: float
    slot: int = 0
    rank: int | None = None
    pid: int = 0  # 0 if it is not known, or on another machine
    children_memory: int = 0
    is_at_a_prompt: bool = False  # of a debugger
    machine: str | None = None


class Tick(NamedTuple):
    """Time has passed. It comes after each round of results, and ten times a second while there are none."""

    running: Callable[[], list[Running]]


# What an executor says that the controller passes on as it is.
WorkerEvent = WorkerStarted | WorkerExited | RetryStarted | StopRequest | ErrorOutsideTests


class Events:
    """Calls each event's handlers at once, in the order in which they subscribed."""

    def __init__(self) -> None:
        self._handlers: dict[type, list[Callable[[Any], object]]] = defaultdict(list)
        self._log = debug_log.logger("event")
        self._subjects: Counter[str] = Counter()

    def on(self, kind: type[E], handler: Callable[[E], object]) -> None:
        self._handlers[kind].append(handler)

    def emit(self, event: object) -> None:
        if isinstance(event, ErrorOutsideTests):
            event = self._with_unique_subject(event)
        if self._log and not isinstance(event, Tick):
            self._log("%.500r", event)
        for handler in self._handlers[type(event)]:
            handler(event)

    def _with_unique_subject(self, error: ErrorOutsideTests) -> ErrorOutsideTests:
        """Number the later errors of one subject: the ledger and the readers of JUnit keep one result for a name."""
        self._subjects[error.subject] += 1
        count = self._subjects[error.subject]
        return error if count == 1 else error._replace(subject=f"{error.subject}, error {count}")
