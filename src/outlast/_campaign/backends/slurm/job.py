"""One command's life in Slurm: submitted once, followed to its end, and withdrawn if the sweep stops."""

import asyncio
import contextlib
import math
import shlex
import time
from collections.abc import Callable

from outlast._campaign.backends.interface import Command, Ending, Output, Progress, StillQueued
from outlast._campaign.backends.slurm import dialect, verdict
from outlast._campaign.backends.slurm.cluster import Cluster, NoAnswer
from outlast._campaign.backends.slurm.dialect import Row
from outlast._campaign.backends.slurm.files import Files, Record
from outlast._system.quantities import format_duration

_CANCELLED = Ending("cancelled")
_NO_REASON = "just submitted"
_USUAL_REASONS = (None, _NO_REASON, "not submitted yet", "Priority", "Resources", "Prolog", "CONFIGURING")


class Job:
    """One job, which is known by its name. Its id is only for show and for scancel, as Slurm reuses ids."""

    def __init__(self, cluster: Cluster, command: Command, report: Callable[[Progress], None]) -> None:
        self._cluster = cluster
        self._pace = cluster.pace
        self._command = command
        self._report = report
        self._name = dialect.job_name(command.token)
        self._files = Files(command)
        self._stop = asyncio.Event()
        self._shown: Progress | None = None

        self._request: list[str] = []  # what this runner has asked sbatch for
        self._may_exist = False
        self._sbatch: asyncio.Task[Output] | None = None
        self._id: str | None = None
        self._id_seen_at = -math.inf
        self._pending_since: float | None = None
        self._hopeless_since: float | None = None
        self._given_up: Ending | None = None  # why we cancelled it while it was pending
        self._over_since: float | None = None
        self._final: Row | None = None

    def assume_submitted(self, job_id: str | None, since: float) -> None:
        """Notes that a dead runner may have submitted this command, from `since` on. It did if there is an id."""
        self._may_exist = True
        self._id = job_id
        self._pending_since = time.monotonic() - max(0.0, time.time() - since)

    def stop(self) -> None:
        self._stop.set()

    async def finish(self) -> Ending:
        work = asyncio.create_task(self._see_through())
        stop = asyncio.create_task(self._stop.wait())
        try:
            await asyncio.wait((work, stop), return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                ending = work.result()
            else:
                work.cancel()
                ending = await self._withdraw()
        finally:
            tasks = [work, stop, *([self._sbatch] if self._sbatch else [])]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.to_thread(self._files.revoke)
        return ending

    async def _see_through(self) -> Ending:
        submitted = self._id is not None or (self._may_exist and await self._is_there())
        if not submitted and not self._command.argv:  # it was adopted only to be cancelled
            return _CANCELLED
        if not submitted and (refusal := await self._submit()):
            return refusal
        with self._cluster.watching(self._files):
            within = 4 * self._pace.quickest_poll
            while True:
                rows = await self._rows(within)
                if live := self._live(rows):
                    within = await self._follow(live)
                    continue
                self._over_since = self._over_since or time.monotonic()
                waited = time.monotonic() - self._over_since
                if ending := await self._conclude(rows, waited):
                    return ending
                within = min(waited / 2, self._pace.grace / 6)

    async def _submit(self) -> Ending | None:
        """Submits the job. Returns an ending, in Slurm's words, if Slurm does not take it."""
        if objection := dialect.objection(self._command.options):
            return Ending("failed", objection)
        self._pending_since = time.monotonic()
        await asyncio.to_thread(self._files.write_orders)
        turn = self._cluster.turns[tuple(self._command.options)]
        self._show("not submitted yet")
        # A refusal in words that we do not know may be a hiccup, or hide a success. So look, and ask again.
        for _ in range(2):
            async with turn:
                refusal = await self._submit_until_answered()
            if refusal is None or await self._is_there():
                return None
            if refusal.outcome == "lost":
                break
        return refusal

    async def _submit_until_answered(self) -> Ending | None:
        """Submit until Slurm has the job or refuses it, or `max_pending` is over."""
        longest = self._command.max_pending or math.inf
        pause = self._pace.first_resubmission
        while True:
            listing = await self._cluster.sinfo(dialect.SINFO) if self._command.timeout else ""
            self._request = dialect.request(self._command, dialect.parse_sinfo(listing))
            async with self._cluster.submitting:
                self._may_exist = True
                options = dialect.sbatch_options(self._command, self._request)
                self._sbatch = asyncio.create_task(self._cluster.submit(options, self._files))
                output = await asyncio.shield(self._sbatch)  # `_withdraw` wants to hear the id
            if self._note_id(dialect.submitted_id(output)):
                self._show(_NO_REASON)
                return None
            said = dialect.complaint("sbatch", output)
            failure = dialect.submit_failure(output)
            if failure == "refused":
                return self._refusal(said)
            if (left := (self._pending_since or 0) + longest - time.monotonic()) <= 0:
                limit = format_duration(longest)
                return Ending("lost", f"Slurm took no job for over max_pending, {limit} ({said})")
            self._show(said)
            warning = f"Slurm takes no job now; trying again, and no try is used ({said})"
            self._cluster.warn_once(said, warning)
            await asyncio.sleep(min(pause, left))
            pause = min(2 * pause, self._pace.slowest_resubmission)
            if failure == "unclear" and await self._is_there():
                return None

    def _refusal(self, why: str) -> Ending:
        return Ending("failed", f"{why} (it asked for {shlex.join(self._request)})" if self._request else why)

    async def _rows(self, within: float) -> list[Row]:
        """The job's rows from the next poll.

        A revoked record stays listed long after the job has ended on a sibling cluster. So it counts, as a job that
        has not ended, only while there is no other news of the job.
        """
        rows = await self._cluster.rows(self._name, within)
        others = [row for row in rows if row.state != dialect.REVOKED]
        if others or not rows or self._final:
            return others
        record = await asyncio.to_thread(self._files.record)
        return [] if record else rows

    async def _is_there(self) -> bool:
        """Whether an sbatch that gave us no id made a job all the same."""
        rows = await self._cluster.rows(self._name, 0)
        # Slurm lists some of the jobs that it refuses, as FAILED.
        return any(row.state != "FAILED" for row in rows) or any(await asyncio.to_thread(self._files.signs))

    def _live(self, rows: list[Row]) -> Row | None:
        """The row of the job, unless it has ended. There are several only if a lost submission arrived late."""
        live = [row for row in rows if row.state not in dialect.FINAL]
        return max(live, key=lambda row: row.state in dialect.STARTED, default=None)

    async def _follow(self, row: Row) -> float:
        """Deal with a job that has not ended. Returns how soon it must be looked at again."""
        now = time.monotonic()
        self._over_since = self._final = None
        self._note_id(row.job_id)
        if row.state != "PENDING":
            self._pending_since = self._hopeless_since = self._given_up = None
            self._show(None if row.state in dialect.STARTED else row.state)
            return math.inf
        self._show(_NO_REASON if row.reason in ("", "None") else row.reason)
        self._pending_since = self._pending_since or now
        hopeless = dialect.can_never_start(row)
        self._hopeless_since = (self._hopeless_since or now) if hopeless else None

        limits = []
        if self._hopeless_since:
            ending = self._refusal(f"Slurm can never start job {row.job_id}: {row.reason}")
            limits.append((self._hopeless_since + self._pace.hopeless, ending))
        if longest := self._command.max_pending:
            reason = f"Slurm job {row.job_id} was queued for over max_pending, {format_duration(longest)}"
            limits.append((self._pending_since + longest, Ending("lost", f"{reason} ({row.reason})")))
        if giving_way := await self._giving_way(row):
            limits.append((now, giving_way))
        for limit, ending in limits:
            if limit <= now:
                self._given_up = ending
                return 0 if await self._cluster.cancel(row.job_id, only_if_pending=True) else math.inf
        return min((limit - now for limit, _ in limits), default=math.inf)

    async def _giving_way(self, row: Row) -> Ending | None:
        """An ending for a pending job whose nodes are down, if another job could use its slot meanwhile."""
        options, is_wanted = self._command.options, self._command.slot_is_wanted
        if is_wanted and dialect.may_lack_nodes(row):
            listing = await self._cluster.sinfo(dialect.node_query(options, row.partition))
            dead = dialect.dead_nodes(options, listing)
            if dead and self._command.is_tied_to_node:
                return Ending("lost", f"{dead[0]} went down or was drained while its job waited")
            if dead and is_wanted():
                return Ending("cancelled", f"down or drained: {', '.join(dead[:5])}; other cells go first")
        return None

    async def _conclude(self, rows: list[Row], waited: float) -> Ending | None:
        """The ending of a job that Slurm has shown as over for `waited` seconds, unless it may yet change."""
        record = await asyncio.to_thread(self._files.record)
        row = self._own_row(rows, record)
        if self._given_up and record is None and (row is None or row.state == "CANCELLED"):
            return self._given_up
        if row is None and (job_id := record.job_id if record else self._id):
            try:
                accounts = await self._cluster.accounts(job_id)
                ours = [each for each in accounts or () if each.name == self._name and each.job_id == job_id]
                row = self._own_row([each for each in ours if each.state in dialect.FINAL], record)
                if accounts is not None and row is None and waited < self._pace.grace:
                    return None
            except NoAnswer:
                if waited < 3 * self._pace.grace:
                    return None
        if row and row.state in dialect.MAY_BE_REQUEUED and waited < self._pace.requeue:
            return None
        if ending := verdict.decide(self._command, row, record):
            return ending
        self._show("waiting for its result file")
        # A job that ended by itself has all but surely written one.
        if waited < self._pace.grace * (3 if row else 1):
            return None
        return verdict.without_record(self._command, self._id, row)

    def _own_row(self, rows: list[Row], record: Record | None) -> Row | None:
        """The final state of the job that ran the command, remembered once Slurm forgets it."""
        if record:
            rows = [row for row in rows if row.job_id == record.job_id]
        # A twin that ran nothing has FAILED.
        self._final = max(rows, key=lambda row: row.state != "FAILED", default=self._final)
        if record and self._final and self._final.job_id != record.job_id:
            self._final = None
        if self._id is None and (known := self._final or record):
            self._id = known.job_id
            self._show(None)
        return self._final

    async def _withdraw(self) -> Ending:
        if not self._may_exist:
            return _CANCELLED
        cancelled = False
        record = None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._pace.cancel):
                await self._wait_for_sbatch()
                # Before asking how it stands: a struggling controller may not answer twice in the time.
                cancelled = await self._scancel()
                while True:
                    record = await asyncio.to_thread(self._files.record)
                    rows = await self._rows(0)
                    if live := self._live(rows):
                        self._note_id(live.job_id)
                        cancelled = (cancelled and live.state == "COMPLETING") or await self._scancel()
                        continue
                    record = await asyncio.to_thread(self._files.record)
                    row = self._own_row(rows, record)
                    if row.state == "CANCELLED" if row else record is None:
                        return _CANCELLED
                    if ending := verdict.decide(self._command, row, record):
                        return ending
                    if self._id is None or not any(await asyncio.to_thread(self._files.signs)):
                        return _CANCELLED
                    cancelled = False  # it ended by itself, and the next sweep will see its result
        if cancelled and record is None:
            return _CANCELLED
        raise StillQueued(f"Slurm job {self._id or self._name}")

    async def _wait_for_sbatch(self) -> None:
        if self._sbatch and self._id is None:
            await asyncio.wait([self._sbatch], timeout=self._pace.cancel / 3)
            if not self._sbatch.cancel():
                self._note_id(dialect.submitted_id(self._sbatch.result()))

    async def _scancel(self) -> bool:
        if self._id and time.monotonic() - self._id_seen_at < 2 * self._pace.slowest_poll:
            return await self._cluster.cancel(self._id)
        return await self._cluster.cancel_by_name(self._name)

    def _note_id(self, job_id: str | None) -> bool:
        if job_id:
            self._id, self._id_seen_at = job_id, time.monotonic()
        return job_id is not None

    def _show(self, waiting: str | None) -> None:
        # As `sbatch --parsable` has it. The cluster is kept so that the job can be found whatever is edited.
        job_id = self._id and ";".join(filter(None, (self._id, self._cluster.name)))
        if (progress := Progress(job_id, waiting, unusual=waiting not in _USUAL_REASONS)) != self._shown:
            self._shown = progress
            self._report(progress)
