"""What the processes say to each other."""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any, NamedTuple

Report = dict[str, Any]  # as pytest's serialisation hooks make and read it
UNEXPECTED_PASS = "[XPASS(strict)]"  # how pytest begins the failure of a test that should have failed

# Between the main process and the fork server


class Recycling(NamedTuple):
    """When a worker makes way for a new one."""

    when: str  # failure, always or never
    batch_size: int | None = None
    max_rss: int | None = None
    may_go_on: bool = False  # after a failure, since a replacement would have to collect again
    credit: float | None = (
        None  # seconds that a fresh worker for the next file may cost; None if it gains nothing
    )


SHARE_FOR_FRESH_WORKERS = 0.04  # of the tests' time, that --outlast-affected may spend on them


class Role(StrEnum):
    TESTS = auto()
    EXPERIMENT = auto()  # neither its results nor what it has gathered count
    LAUNCHER = auto()  # it is no worker, but the `mpiexec` that starts a test's ranks


class Rank(NamedTuple):
    """A worker's place among the ranks of its one test."""

    number: int
    size: int
    uses_mpi: bool
    variables: tuple[str, ...]  # those of its environment that say so


class WorkerSpec(NamedTuple):
    """Start this worker."""

    number: int  # counts the run's workers
    slot: int
    recycling: Recycling
    max_output: int
    temp: str | None
    environment: dict[str, str]
    worker_input: dict[str, Any]
    command: list[str]  # empty to run in the fork itself
    run_began: float  # seconds since the epoch
    role: Role = Role.TESTS
    is_replacement: bool = False
    is_spare: bool = False  # it has no tests, and waits after collecting to be given another spec
    has_timeouts: bool = False  # for any test
    records: bool = False  # what its tests depend on
    journal: str | None = None  # of the files that the run writes
    hears_lookups: bool = False  # of files, for a run that may be resumed
    start_after: tuple[int, float] | None = None  # wait for the worker in this slot, and then so many seconds
    only_files: tuple[str, ...] = ()  # it collects no others
    forks_for_each_test: bool = False  # if it shares nothing with a fork; or else it runs one test
    control_of: int | None = None  # it runs no test, and rehearses the session's end as that worker did
    preloaded: bool = False  # it starts pytest in a fork of the preloading server, and does not run `command`
    rank: Rank | None = None
    shows_output: bool = False  # a launcher's goes to the terminal
    main_pid: int = 0
    threads: int | None = None  # of OpenMP and BLAS

    @property
    def collects(self) -> bool:
        """Whether the worker starts a session of its own, as opposed to inheriting the main process's."""
        return bool(self.command)

    @property
    def name(self) -> str:
        """xdist's name for the worker, such as gw0, which its replacements have too."""
        return str(self.worker_input["workerid"])

    @property
    def label(self) -> str:
        """A name that no other worker has, such as gw0-3."""
        return f"{self.name}-{self.number}"

    @property
    def title(self) -> str:
        rank = f", rank {self.rank.number}" if self.rank else ""
        return f"worker {self.number} (gw{self.slot}{rank})"


class Preloaded(NamedTuple):
    """The preloading fork server is ready."""

    packages: list[str]
    left_out: dict[str, str]  # why, by module


class Forked(NamedTuple):
    number: int
    pid: int


class Exited(NamedTuple):
    number: int
    code: int
    error: str = ""  # why it could not be started


# From a worker to the main process


class RecordedWarning(NamedTuple):
    module: str
    category: str
    text: str
    filename: str
    lineno: int
    line: str | None
    has_source: bool


@dataclass
class Details:
    """What an attempt has besides its reports. Most have none of it."""

    warnings: list[RecordedWarning] = field(default_factory=list)
    fixtures: list[tuple[Any, float]] = field(default_factory=list)  # wide ones that it set up, with seconds
    files: list[str] = field(default_factory=list)  # that it loaded from under rootdir
    junit_attributes: list[tuple[str, str]] = field(default_factory=list)
    junit_suite_properties: list[tuple[str, str]] = field(default_factory=list)
    plugin_data: dict[str, Any] = field(default_factory=dict)  # by adapter
    # These fail the run, though no report of the test shows them.
    errors: list[str] = field(default_factory=list)
    retryable: bool = True  # as far as the filters on exceptions go
    needs_no_thread: bool = False  # it has failed, and no thread from start-up had run by then
    others_teardown: bool = False  # it tore down a wide fixture that only earlier tests used


class PartialReports(NamedTuple):
    """Reports that a death later in this test must not lose."""

    reports: list[Report]


# All there is to three passing reports that carry nothing else: the location, the keywords, and the duration,
# start and stop of each phase.
PlainPass = tuple[tuple[str, int | None, str], Any, list[tuple[float, float, float]]]


# The most device memory that a worker held during a test, and whether the test needs that much, or at most that.
DevicePeak = tuple[int, bool]


class TestDone(NamedTuple):
    """A test has ended. As the commonest message it travels as a bare tuple, which pickles several times faster."""

    reports: list[Report] | PlainPass
    failed: bool
    started: float
    seconds: float
    peak: int  # the most that this test added to the worker's memory
    grown: int  # the most that the worker had grown by during it
    details: Details | None
    vram: DevicePeak | None


class NotCollected(NamedTuple):
    """A spawned worker lacks the test that it has taken."""

    collection_errors: str


class QueueEmpty(NamedTuple):
    """The worker has taken every test in its queue, and waits for another."""


class StopKind(StrEnum):
    SHOULD_STOP = auto()  # as `session.shouldstop` says
    SHOULD_FAIL = auto()
    EXIT = auto()  # `pytest.exit`
    INTERRUPT = auto()
    USAGE_ERROR = auto()
    INTERNAL_ERROR = auto()
    NO_WORKER = auto()  # none gets as far as a test
    NO_MACHINE = auto()


class StopRequest(NamedTuple):
    """Something in a worker ends the whole run."""

    kind: StopKind
    message: str
    code: int | None = None


class ExitReason(StrEnum):
    """Why a worker went, in the words of the summary."""

    FINISHED = "with nothing left to do"
    FAILURE = "after a failure"
    CRASH = "after a crash"
    TIMEOUT = "after a timeout"
    DIED_IDLE = "after dying between tests"
    MEMORY = "for growing too large"
    DEVICE_MEMORY = "for holding too much device memory"
    BATCH = "at the end of a batch"
    ALWAYS = "after every test"
    FRESH = "for a test that wants its own"
    RESOURCE = "to free a resource"
    OTHER_RANK = "after another rank's failure"
    NEW_FILE = "to keep test files apart"


@dataclass
class Observed:
    """What Python code in a process has used, by absolute paths. A file's time is its last change before that use."""

    modules: dict[str, int] = field(default_factory=dict)  # the project's that it imported, with their times
    functions: dict[str, list[int]] = field(default_factory=dict)  # the first lines of those that ran
    read: dict[str, int] = field(default_factory=dict)  # files that count whole, with their times
    libraries: list[str] = field(default_factory=list)  # those of them that it has loaded as code
    answers: dict[tuple[str, str], str] = field(default_factory=dict)  # by question and path
    variables: list[str] = field(default_factory=list)  # that the project's code has asked for
    written: list[str] = field(default_factory=list)  # below rootdir
    opens: dict[str, int] = field(default_factory=dict)  # how often it has opened each file below rootdir
    children: bool = False  # it has had child processes
    native: bool = False  # it may have run native code other than Python's own
    obstacle: str | None = None  # why this is not all


@dataclass
class Stretch:
    """Tests of one file that a worker has run in a row, and what it used for the first time meanwhile."""

    tests: list[int] = field(default_factory=list)
    observed: Observed = field(default_factory=Observed)
    peers: dict[int, str] = field(default_factory=dict)  # in words, the connection of each test that has one
    serves_earlier_ones: bool = False  # it has torn down a fixture that earlier files may have used


class Trace(NamedTuple):
    """All that a worker has used, under --outlast-affected."""

    start: Observed
    stretches: list[Stretch]
    end: Observed
    repeated_seconds: float  # spent on fixtures that a fresh worker sets up again


class WorkerExiting(NamedTuple):
    """A worker has ended its session, and all that is left is for its interpreter to shut down."""

    reason: ExitReason
    errors: list[str]
    plugin_data: dict[str, Any]  # by adapter
    worker_output: dict[str, Any]  # xdist's `config.workeroutput`
    busy_pool: tuple[int, float] = (0, 0.0)  # the threads that OpenMP or BLAS kept at work, and their seconds
    trace: Trace | None = None
