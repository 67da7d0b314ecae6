"""What a sweep asks of a scheduler. A new scheduler is one class that follows `Backend`.

A sweep makes one back end per scheduler, whatever the number of partitions, and calls it on its asyncio
loop, which nothing may block. The sweep decides what starts when, so a back end never counts slots.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from outlast._campaign.config.spec import Partition
from outlast._campaign.logs import SETUP_SUFFIX, Cap
from outlast._campaign.supervisor.requests import Run


@dataclass(frozen=True, slots=True)
class Command:
    """One attempt's command. The attempt is in the ledger, with its token, before a back end sees it."""

    token: str  # unique among all ledgers; letters, digits and `-`
    argv: Sequence[str]  # the shell, its flags and the script, with the partition's `prepare` lines
    env: Mapping[str, str]  # added to the runner's own environment
    workdir: str  # absolute; may not exist, which fails the attempt
    log: Path  # takes stdout and stderr. Its folder exists, and other suffixes of it are the back end's
    timeout: float | None  # seconds from the real start
    exclusive: bool = False
    options: Sequence[str] = ()  # the partition's, then the job's, already expanded
    max_pending: float | None = None
    # Like `argv`, and each with the same timeout. What `setup` leaves running lives until `teardown` has ended.
    setup: Sequence[str] = ()
    teardown: Sequence[str] = ()  # whatever became of the other two, unless the command was cancelled
    partition: Partition = field(default_factory=Partition)
    cap: Cap | None = None  # a back end may cut the log meanwhile; the sweep does so afterwards
    # Asked while the command waits for a node that is down. If true, it is to end as cancelled, and is made again.
    slot_is_wanted: Callable[[], bool] | None = None
    is_tied_to_node: bool = False  # it is lost as soon as its node is down, and does not wait for that
    setup_allowance: float = 0  # seconds that `setup` and `teardown` have beyond the timeout
    # Cores of its own: the command's under "", and each service's under its name as variables spell it.
    cpus: Mapping[str, int] = field(default_factory=dict)

    @property
    def sbatch_request(self) -> list[str]:
        """The options of a batch job that follow from `exclusive` and `cpus`."""
        options = ["--exclusive"] if self.exclusive else []
        if self.cpus:
            # A run without `cpus` of its own needs one beside those of its services.
            options += [f"--cpus-per-task={sum({'': 1, **self.cpus}.values())}", "--threads-per-core=1"]
        return options

    @property
    def setup_log(self) -> Path:
        """The log of `setup` and `teardown`, which is kept apart so that no pattern sees it."""
        return self.log.with_suffix(SETUP_SUFFIX)

    @property
    def request(self) -> Run:
        """What a command supervisor needs to know of it."""
        return Run(
            setup=self.setup,
            argv=self.argv,
            teardown=self.teardown,
            env=dict(self.env),
            workdir=self.workdir,
            log=str(self.log),
            setup_log=str(self.setup_log),
            timeout=self.timeout,
            cap=self.cap,
            setup_allowance=self.setup_allowance,
        )


@dataclass(frozen=True, slots=True)
class Progress:
    """How a queued command stands, for the console and `status`."""

    job_id: str | None
    waiting: str | None  # why it has not started, in the scheduler's words; None once it runs
    unusual: bool = False  # that is more than waiting for its turn


@dataclass(frozen=True, slots=True)
class Usage:
    """Where a command ran, and what it and the children that it waited for took. What is unknown is empty."""

    host: str = ""
    cpu: str = ""
    governor: str = ""
    kernel: str = ""
    load: float | None = None  # over the minute before
    cpu_seconds: float | None = None
    peak_bytes: int | None = None  # of the largest process


@dataclass(frozen=True, slots=True)
class Ending:
    """How a command ended. `passed` means only exit status 0: the sweep judges the output."""

    outcome: Literal["passed", "failed", "timeout", "lost", "cancelled"]
    reason: str | None = None
    seconds: float | None = None  # from the real start; None if it never started or nobody knows
    usage: Usage | None = field(default=None, compare=False)
    status: int | None = field(default=None, compare=False)  # the exit status of a command that failed

    def of_part(self, part: str) -> "Ending":
        """This ending, if it was `setup` or `teardown` that ended so. Their timeouts lead to no other rung."""
        if not part or self.outcome not in ("failed", "timeout"):
            return self
        return Ending("failed", f"{part}: {self.reason}", None, self.usage)


@dataclass(frozen=True, slots=True)
class Output:
    """What one of outlast's own helper programs said."""

    status: int | None  # None if it ran out of time or was killed; 127 if it could not start
    stdout: str
    stderr: str


class BackendServices(Protocol):
    """What the runner does for a back end."""

    warn: Callable[[str], None]
    home: str  # the campaign file's folder

    def start_helper(self, start: Callable[[Sequence[int]], int]) -> None:
        """Start a child that ends when the runner does. `start` gets descriptors for it to hold, and gives its pid."""

    async def capture(self, argv: Sequence[str], *, env: Mapping[str, str], timeout: float) -> Output:
        """Run a program with exactly this environment and no input. It never outlives the runner.

        Cancelling the call ends the program. A back end starts processes in only these two ways: the runner
        takes a child that it does not know for a leaked process, and ends it.
        """


class StillQueued(Exception):
    """A job could not be cancelled. Its attempt stays open, for the next sweep to adopt."""


class Backend(Protocol):
    """Any exception but `StillQueued` stops the sweep with exit 4."""

    def __init__(self, services: BackendServices) -> None: ...

    def missing(self) -> str | None:
        """Why this machine cannot use the scheduler at all, if so. Asked before anything runs."""

    async def run(self, command: Command, report: Callable[[Progress], None]) -> Ending:
        """Run the command exactly once, and return when it is over and its log is whole."""

    def cancel(self, token: str) -> None:
        """Make that command's `run` or `adopt` return within seconds, submitting nothing more.

        Only called once that coroutine has begun. A command that had already ended keeps its result.
        """

    async def close(self) -> None:
        """Called last, when no command is left."""


class QueueBackend(ABC):
    """A back end whose commands go on when the runner dies, as a batch system's do, is also one of these."""

    @abstractmethod
    async def adopt(
        self, command: Command, report: Callable[[Progress], None], job_id: str | None, since: float
    ) -> Ending:
        """Like `run`, for a command that a dead runner committed at `since` (`time.time()`).

        `job_id` is None unless one was reported, so the command may or may not have been submitted.
        """
