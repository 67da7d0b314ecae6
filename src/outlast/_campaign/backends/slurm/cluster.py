"""Talks to one Slurm cluster on behalf of all our jobs, as seldom as will do."""

import asyncio
import contextlib
import math
import os
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from outlast._campaign.backends.interface import BackendServices, Output
from outlast._campaign.backends.slurm import dialect
from outlast._campaign.backends.slurm.dialect import Row
from outlast._campaign.backends.slurm.files import WRAPPER, Files
from outlast._campaign.waiting import TaskSet, at_most
from outlast._system.errors import CampaignError
from outlast._system.grouping import grouped_by

Answer = TypeVar("Answer")
_Listing = dict[str, list[Row]]  # by name

_IDS_PER_CALL = 2000
_SUBMISSIONS_AT_ONCE = 4
_CANCELLATIONS_AT_ONCE = 8


@dataclass(frozen=True, slots=True)
class Pace:
    """Every wait of the back end, in seconds."""

    quickest_poll: float = 0.25
    slowest_poll: float = 30.0
    answer: float = 20.0  # for one of Slurm's programs; in an outage they give up after 9 to 18
    first_resubmission: float = 1.0
    slowest_resubmission: float = 60.0
    hopeless: float = 1.5  # Slurm's first reason for a pending job is a guess
    requeue: float = 10.0  # for a job to come back from a node failure or preemption
    grace: float = 30.0  # for the shared file system, or accounting, to catch up
    cancel: float = 5.0


class Cluster:
    def __init__(self, services: BackendServices, name: str | None, pace: Pace) -> None:
        self.name = name
        self.pace = pace
        self._services = services
        self._where = [f"--clusters={name}"] if name else []
        self._environment = dialect.scrubbed(os.environ)
        self._warned: set[str] = set()
        self._patience: dict[str, float] = {}
        self._tasks = TaskSet()

        self._asking: list[asyncio.Future[_Listing]] = []
        self._watched: dict[Files, tuple[bool, bool]] = {}
        self._states: set[tuple[str, str]] | None = None  # at the last poll; None before the first answer
        self._pause = 0.0
        self._due = math.inf
        self._woken = asyncio.Event()

        # Jobs with the same options count against the same quota: one of them finds out for all.
        self.turns: defaultdict[tuple[str, ...], asyncio.Lock] = defaultdict(asyncio.Lock)
        self.submitting = asyncio.Semaphore(_SUBMISSIONS_AT_ONCE)
        self._cancelling = asyncio.Semaphore(_CANCELLATIONS_AT_ONCE)
        self._has_accounting = True
        self._is_federated = False
        self._sinfo: dict[tuple[str, ...], tuple[float, asyncio.Task[Output]]] = {}
        self._accounts = _Batch(self._sacct, self._tasks)
        self._cancel = _Batch(self._scancel, self._tasks)
        self._cancel_pending = _Batch(lambda ids: self._scancel(["--state=PENDING", *ids]), self._tasks)

        self._tasks.track(asyncio.create_task(self._keep_polling()))
        self._tasks.track(asyncio.create_task(self._keep_watching_files()))

    async def close(self) -> None:
        await self._tasks.cancel()

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._services.warn(message)

    async def submit(self, options: Sequence[str], files: Files) -> Output:
        return await self._call(["sbatch", *options, str(WRAPPER), str(files.base)])

    async def sinfo(self, argv: Sequence[str]) -> str:
        """The output of an sinfo command, or nothing if it fails. All jobs that ask within a while share one call."""
        asked, call = self._sinfo.get(key := tuple(argv), (-math.inf, None))
        if call is None or time.monotonic() - asked > self.pace.slowest_poll:
            call = asyncio.create_task(self._call([*argv, *self._where]))
            self._tasks.track(call)
            self._sinfo[key] = time.monotonic(), call
        return (await asyncio.shield(call)).stdout

    async def rows(self, name: str, within: float = math.inf) -> list[Row]:
        """The jobs of this name, from a poll that begins after now. Waits out any outage.

        The poll comes when the back-off says so, or `within` seconds from now if that is sooner.
        """
        self._asking.append(answer := asyncio.get_running_loop().create_future())
        self._due = min(self._due, time.monotonic() + within)
        self._woken.set()
        listed: _Listing = await answer
        return listed.get(name, [])

    async def accounts(self, job_id: str) -> list[Row] | None:
        """What accounting knows of this id and others. None if there is none; raises `NoAnswer`."""
        return await self._accounts.ask(job_id) if self._has_accounting else None

    async def cancel(self, job_id: str, *, only_if_pending: bool = False) -> bool:
        """Whether Slurm took the request. Ids are reused: this one must have been seen lately."""
        return await (self._cancel_pending if only_if_pending else self._cancel).ask(job_id)

    async def cancel_by_name(self, name: str) -> bool:
        return await self._scancel(["--me", f"--name={name}"])

    @contextlib.contextmanager
    def watching(self, files: Files) -> Iterator[None]:
        """Poll at once when this job starts or ends, which its files show at no cost to the controller."""
        self._watched[files] = (False, False)
        try:
            yield
        finally:
            del self._watched[files]

    async def _keep_polling(self) -> None:
        finished = took = 0.0
        while True:
            await self._rest(finished, took)
            asking, self._asking, self._due = self._asking, [], math.inf
            self._pause = min(self.pace.slowest_poll, 1.6 * max(self._pause, self.pace.quickest_poll))
            started = time.monotonic()
            try:
                listed = await self._squeue()
            except Exception as error:
                _reply(asking, error)
                continue
            finally:
                finished = time.monotonic()
            if listed is None:
                self._asking += asking
                took = 0.0
                continue
            took = finished - started
            _reply(asking, listed)

    async def _rest(self, last_poll: float, took: float) -> None:
        while True:
            self._woken.clear()
            # However much is going on, a slow controller or a long listing is asked for less often.
            polite = min(max(4 * took, len(self._watched) / 200), self.pace.slowest_poll / 3)
            planned = min(last_poll + max(self._pause, polite), self._due)
            left = max(planned, last_poll + self.pace.quickest_poll) - time.monotonic()
            if self._asking and left <= 0:
                return
            await at_most(left if self._asking else None, self._woken)

    async def _squeue(self) -> _Listing | None:
        where = ["--federation"] if self._is_federated else self._where
        output = await self._call([*dialect.SQUEUE, *where])
        if output.status != 0:
            said = dialect.complaint("squeue", output)
            if self._states is None and dialect.is_misconfigured(output):
                raise CampaignError(f"Slurm cannot be used from this machine: {said}")
            self.warn_once("squeue", f"Slurm is not answering; its jobs go on, and no try is used ({said})")
            return None
        self._warned.discard("squeue")
        listed = grouped_by(dialect.parse_squeue(output.stdout), lambda row: row.name)
        # The user's other jobs, other sweeps' among them, are no reason to poll faster.
        ours = (listed.get(dialect.job_name(files.token), []) for files in self._watched)
        states = {(row.job_id, row.state) for rows in ours for row in rows}
        # A sibling cluster has taken a job over, and is listed only on request.
        if not (self._is_federated or self._where) and any(state == dialect.REVOKED for _, state in states):
            self._is_federated = True
            return await self._squeue()
        if states != self._states:
            self._states = states
            self._pause = min(self._pause, 2 * self.pace.quickest_poll)
        return listed

    async def _keep_watching_files(self) -> None:
        while True:
            await asyncio.sleep(max(self.pace.quickest_poll / 3, self._pause / 10, len(self._watched) / 200))
            if not self._watched:
                continue
            for files, signs in (await asyncio.to_thread(_signs, list(self._watched))).items():
                if self._watched.get(files, signs) != signs:
                    self._watched[files] = signs
                    self._pause = 0.0
                    self._woken.set()

    async def _sacct(self, ids: list[str]) -> list[Row] | None:
        output = await self._call([*dialect.SACCT, *self._where, f"--jobs={','.join(ids)}"])
        if dialect.has_no_accounting(output):
            self._has_accounting = False
            return None
        if output.status != 0:
            said = dialect.complaint("sacct", output)
            self.warn_once("sacct", f"Slurm's accounting is not answering; asking again ({said})")
            raise NoAnswer
        self._warned.discard("sacct")
        return dialect.parse_sacct(output.stdout)

    async def _scancel(self, which: list[str]) -> bool:
        async with self._cancelling:
            return (await self._call(["scancel", "--quiet", *self._where, *which])).status == 0

    async def _call(self, argv: Sequence[str]) -> Output:
        patience = self._patience.get(argv[0], self.pace.answer)
        output = await self._services.capture(argv, env=self._environment, timeout=patience)
        if output.status is None:
            # Some sites' controllers are just that slow, and would otherwise never be heard.
            self._patience[argv[0]] = min(2 * patience, 8 * self.pace.answer)
        return output


class NoAnswer(Exception):
    """Accounting exists, but failed this time."""


@dataclass
class _Batch(Generic[Answer]):
    """Makes one call, and one at a time, for all the job ids that are asked about meanwhile."""

    _call: Callable[[list[str]], Awaitable[Answer]]
    _tasks: TaskSet
    _asking: list[tuple[str, asyncio.Future[Answer]]] = field(default_factory=list)
    _busy: bool = False

    async def ask(self, job_id: str) -> Answer:
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._asking.append((job_id, answer))
        if not self._busy:
            self._busy = True
            self._tasks.track(asyncio.create_task(self._serve()))
        return await answer

    async def _serve(self) -> None:
        while self._asking:
            await asyncio.sleep(0.02)  # for the other jobs that the same poll or signal woke
            asking, self._asking = self._asking[:_IDS_PER_CALL], self._asking[_IDS_PER_CALL:]
            answers = [answer for _, answer in asking]
            try:
                _reply(answers, await self._call([job_id for job_id, _ in asking]))
            except Exception as error:
                _reply(answers, error)
        self._busy = False


def _signs(watched: list[Files]) -> dict[Files, tuple[bool, bool]]:
    return {files: files.signs() for files in watched}


def _reply(answers: list[asyncio.Future[Answer]], result: Answer | Exception) -> None:
    for answer in (each for each in answers if not each.done()):
        if isinstance(result, Exception):
            answer.set_exception(result)
        else:
            answer.set_result(result)
