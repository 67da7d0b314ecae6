"""One attempt, from its commit to its outcome."""

# ruff: noqa: PTH110, PTH202 (see StateFolder)

import asyncio
import contextlib
import errno
import math
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import msgspec
import psutil

from outlast._campaign import logs
from outlast._campaign.backends.interface import Backend, Command, Ending, Progress, QueueBackend, StillQueued
from outlast._campaign.backends.registry import Backends
from outlast._campaign.config import listers
from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.job import LISTED_VALUES
from outlast._campaign.config.needs import needed_by
from outlast._campaign.config.rules import MOST_CELLS
from outlast._campaign.config.values import listed
from outlast._campaign.engine import services
from outlast._campaign.engine.command import cap_of, command_for
from outlast._campaign.engine.folders import Folders
from outlast._campaign.engine.ledger import Ledger
from outlast._campaign.engine.scripts import keep_script
from outlast._campaign.engine.tasks import Tasks
from outlast._campaign.engine.work import Work
from outlast._campaign.events import AttemptEnded, AttemptQueued, AttemptStarted, Emit, Noted, Warned
from outlast._campaign.parsers import output
from outlast._campaign.state import cell_state
from outlast._campaign.state.loading import Loader
from outlast._campaign.state.readings import complete, search_for
from outlast._campaign.words import failed_tests
from outlast._ledger.campaign.rows import Attempt, Fault, Folder, Listing, Stage, TestCase, TestResults
from outlast._system.errors import Exit
from outlast._system.quantities import format_duration

_BEING_CANCELLED = "being cancelled"
_QUICK_JUDGEMENT = 0.25  # seconds
_IDLE_WINDOW = 0.5
_IDLE_TIMEOUT = 3600.0
_FULL = 16 * 1024  # free bytes


class Slot(Protocol):
    """The place in a partition that an attempt holds while it runs."""

    def release(self) -> None: ...

    def is_wanted(self) -> bool: ...

    async def exchange_for_local(self) -> None: ...


class Attempts:
    """Opens attempts in the ledger, has back ends run them, and judges them."""

    def __init__(
        self,
        campaign: Campaign,
        ledger: Ledger,
        tasks: Tasks,
        folders: Folders,
        backends: Backends,
        emit: Emit,
    ) -> None:
        self._campaign, self._ledger, self._tasks = campaign, ledger, tasks
        self._folders, self._backends, self._emit = folders, backends, emit
        self._loader = Loader(campaign, ledger)
        self._commands: dict[asyncio.Task[None] | None, tuple[Backend, str, Attempt]] = {}

    async def make(self, work: Work, stage: Stage, rung: int, slot: Slot) -> Attempt:
        """Make one attempt, and return it with its outcome and metrics set. Saving those is the caller's job."""
        cell, state = work.cell, work.state
        partition = {Stage.BUILD: cell.build_partition, Stage.RUN: cell.partition}.get(stage, "local")
        if stage is not Stage.CLEANUP and (why := self._why_skipped(work)):
            attempt = self._open(work, stage, rung, partition)
            attempt.outcome, attempt.reason, attempt.token = "skipped", why, None
            cell_state.set_folder(state, Folder.GONE)
            return attempt
        begins_empty = stage is Stage.BUILD or (stage is Stage.RUN and state.folder != Folder.READY)
        await self._folders.provide_tree(work, afresh=begins_empty)
        if stage is Stage.BUILD:
            self._folders.forget_build(work)
        elif stage is Stage.RUN and work.rewinds:
            work.rewinds = False
            await self._folders.rewind(work)
        if stage is Stage.RUN and cell.spec.idle is not None and self._campaign.is_local(partition):
            await self._wait_until_idle(work, cell.spec.idle)
        attempt = self._open(work, stage, rung, partition)
        backend = self._backends.of(partition)
        submitted = False
        self._emit(AttemptStarted(attempt, cell))
        try:
            await self._ledger.committed()
            self._folders.make(work, attempt, afresh=begins_empty)
            command = command_for(self._campaign, work, attempt, slot_is_wanted=slot.is_wanted)
            keep_script(self._campaign, work, attempt, command)
            submitted = True
            ending = await self._execute(backend, command, attempt)
            await self._judge(work, attempt, ending, slot)
            return attempt
        except BaseException:
            # A job that outlives the runner stays open, and the next sweep learns its result.
            if not (submitted and _outlives_runner(backend)):
                attempt.outcome = "cancelled"
                self._ledger.save(attempt)
            raise
        finally:
            self._folders.drop_temporary(attempt)
            self._emit(AttemptEnded(attempt))

    async def adopt(self, work: Work, attempt: Attempt, slot: Slot) -> None:
        backend = self._backends.of(attempt.partition)
        command = command_for(self._campaign, work, attempt, slot_is_wanted=slot.is_wanted)
        self._emit(AttemptStarted(attempt, work.cell, adopted=True))
        try:
            self._folders.make(work, attempt, afresh=False)
            await self._judge(work, attempt, await self._execute(backend, command, attempt, adopt=True), slot)
        finally:
            self._folders.drop_temporary(attempt)
            self._emit(AttemptEnded(attempt))

    async def abandon(self, attempt: Attempt, scheduler: str, why: str) -> None:
        """Cancel a dead runner's job whose result nobody could judge or use."""
        backend = self._backends.named(scheduler)
        token, log = attempt.token or "", Path(self._campaign.folder.log(attempt.id))
        command = Command(token, [], {}, str(self._campaign.home), log, None)
        asyncio.get_running_loop().call_soon(backend.cancel, token)
        await self._execute(backend, command, attempt, adopt=True)
        attempt.outcome, attempt.reason, attempt.waiting = "cancelled", why, None
        self._folders.drop_temporary(attempt)
        self._ledger.save(attempt)
        self._emit(Warned(f"cancelled job {attempt.job_id or token} of {attempt.cell}: {why}"))

    def interrupt(self, task: asyncio.Task[None]) -> None:
        """Stop a task. If it runs a command, the back end cancels that, and waits for it to be gone."""
        if task not in self._commands:
            task.cancel()
            return
        backend, token, attempt = self._commands[task]
        if _outlives_runner(backend):
            attempt.reason = _BEING_CANCELLED
            self._ledger.save(attempt)
        backend.cancel(token)

    def _why_skipped(self, work: Work) -> str | None:
        """Why none of the cell's commands is to run, if so. Notes which of its needs have made nothing."""
        if work.cell.unavailable or not (self._campaign.needs_may_skip and work.cell.needs):
            return work.cell.unavailable
        states = self._loader.load(work.scope, needed_by(work.cell))
        work.skipped_needs = {need for need in states if cell_state.skips_dependants(need, states[need])}
        need = cell_state.skipping_need(work.cell, states)
        return f"needs {need.id}, which was skipped" if need else None

    def _open(self, work: Work, stage: Stage, rung: int, partition: str) -> Attempt:
        ledger, scope, state = self._ledger, work.scope, work.state
        definition, keys = scope.fingerprints.definition(work.cell)
        ledger.define(definition, keys)
        attempt = Attempt(
            id=self._next_id(),
            cell=work.cell.id,
            fingerprint=state.fingerprint,
            definition=definition,
            revision=scope.revision,
            sweep=ledger.sweep.id,
            round=scope.round,
            trial=scope.trial,
            stage=stage.value,
            repeat=work.next_repeat if stage is Stage.RUN else 1,
            rung=rung,
            partition=partition,
            started=time.time(),
            token=f"outlast-{uuid.uuid4().hex}" if _outlives_runner(self._backends.of(partition)) else None,
        )
        cell_state.begin_stage(state, stage)
        if stage is Stage.CLEANUP:
            ledger.save(state)  # it may be of a revision that the cell has left behind
        else:
            ledger.note(work)
        ledger.save(attempt)
        return attempt

    def _next_id(self) -> int:
        """An attempt id that has no files yet. A ledger that was deleted or restored knows fewer attempts."""
        while os.path.exists(self._campaign.folder.output(number := self._ledger.next_id("attempts"))):
            pass
        return number

    async def _execute(
        self, backend: Backend, command: Command, attempt: Attempt, adopt: bool = False
    ) -> Ending:
        def report(progress: Progress) -> None:
            news = attempt.job_id != progress.job_id or (progress.job_id and progress.unusual)
            attempt.job_id, attempt.waiting = progress.job_id, progress.waiting
            self._ledger.save(attempt)
            if news:
                self._emit(AttemptQueued(attempt))

        task = asyncio.current_task()
        self._commands[task] = (backend, command.token, attempt)
        try:
            if adopt:
                assert isinstance(backend, QueueBackend)
                ending = await backend.adopt(command, report, attempt.job_id, attempt.started)
            else:
                ending = await backend.run(command, report)
        except StillQueued:
            job = attempt.job_id or attempt.token
            self._emit(Warned(f"could not cancel job {job} of {attempt.cell}; the next sweep adopts it"))
            raise asyncio.CancelledError from None
        finally:
            del self._commands[task]
        # A service manager signals every process at once, so commands may die of the stop itself.
        stopping = self._tasks.stopping
        died_of_stop = stopping and not _outlives_runner(backend) and ending.outcome == "failed"
        was_cancelled = ending.outcome == "lost" and (attempt.reason == _BEING_CANCELLED or stopping)
        return Ending("cancelled", None, ending.seconds) if died_of_stop or was_cancelled else ending

    async def _judge(self, work: Work, attempt: Attempt, ending: Ending, slot: Slot) -> None:
        job, folder = work.cell.spec, self._campaign.folder.output(attempt.id)
        outcome: str = ending.outcome
        reason = ending.reason
        values: dict[str, float] = {}
        fault = listing = None
        attempt.seconds = ending.seconds and round(ending.seconds, 6)
        if usage := ending.usage:
            attempt.machine, attempt.load = self._ledger.machine(usage), usage.load
            attempt.cpu_seconds = usage.cpu_seconds and round(usage.cpu_seconds, 6)
            attempt.peak_bytes = usage.peak_bytes
        self._refuse_full_disk()
        is_run = attempt.stage == Stage.RUN
        # A timeout or a cancellation ends the services too, and is not their doing.
        has_exited = outcome in ("passed", "failed")
        if is_run and job.services and has_exited and (death := services.failure(folder)):
            outcome, reason = "failed", death
        elif attempt.stage != Stage.CLEANUP and job.skip_exit and ending.status == job.skip_exit:
            outcome = "skipped"
        elif is_run and job.results and attempt.repeat and has_exited:
            outcome, reason = await self._read_tests(work, attempt, ending, slot)
        elif work.cell.is_lister and outcome == "passed":
            reason, listing = self._read_listing(work, attempt)
            outcome = "failed" if reason else "passed"
        if outcome == "passed" and is_run and attempt.repeat:
            if job.expect or job.reject or job.metrics:
                reason, values = await self._scan(work, attempt, slot)
                fault = Fault.OUTPUT.value if reason else None
            if job.check and not reason:
                reason = await self._check(work, attempt, slot)
            outcome = "failed" if reason else "passed"
        if job.inputs and attempt.stage != Stage.CLEANUP and outcome != "cancelled":
            with _release_slot_if_slow(slot):
                if change := await _input_change(work, attempt):
                    outcome, reason, fault = "cancelled", change, None
        if not self._tasks.stopping and (cap := cap_of(job)):
            await self._cut_logs(attempt, cap, slot)
        reason = reason and reason.encode(errors="backslashreplace").decode()  # a path may be any bytes
        attempt.outcome, attempt.reason, attempt.fault, attempt.waiting = outcome, reason, fault, None
        if outcome == "passed" and listing:
            self._ledger.save_listing(listing)
        if outcome == "passed" and values:
            attempt.metrics = msgspec.json.encode(values).decode()

    async def _cut_logs(self, attempt: Attempt, cap: logs.Cap, slot: Slot) -> None:
        for log in self._campaign.folder.logs(attempt.id):
            with contextlib.suppress(FileNotFoundError), _release_slot_if_slow(slot):
                if os.path.getsize(log) > cap.size:
                    await self._backends.supervisors.call(logs.cut, log, *cap)

    async def _read_tests(
        self, work: Work, attempt: Attempt, ending: Ending, slot: Slot
    ) -> tuple[str, str | None]:
        """The run's outcome and reason, once its JUnit files have had their say."""
        from outlast._junit.reader import read_results  # its XML parser is of no use to most campaigns

        folder, globs = self._campaign.folder.output(attempt.id), listed(work.cell.spec.results)
        succeeded = ending.outcome == "passed"
        with _release_slot_if_slow(slot):
            problem, found = await self._backends.supervisors.call(read_results, folder, globs, succeeded)
        self._ledger.save(TestResults.pack(attempt.id, found))
        cases = [TestCase(*each) for each in found]
        if reason := failed_tests(cases) or ending.reason or problem:
            return "failed", reason
        if all(case.outcome == "skipped" for case in cases):
            return "skipped", "all its tests were skipped"
        return "passed", None

    def _read_listing(self, work: Work, attempt: Attempt) -> tuple[str | None, Listing | None]:
        campaign = self._campaign
        path = f"{campaign.folder.output(attempt.id)}/{LISTED_VALUES}"
        try:
            values = listers.read_values(path, MOST_CELLS // len(campaign.listers))
        except ValueError as error:
            return f"the command {error}", None
        return None, Listing(campaign.listing_id(work.cell), attempt.fingerprint, "\n".join(values))

    async def _scan(self, work: Work, attempt: Attempt, slot: Slot) -> output.Reading:
        folder, job = self._campaign.folder, work.cell.spec
        reason, found = None, dict[str, float]()
        if any(search := search_for(job)):
            paths = folder.log(attempt.id), folder.output(attempt.id)
            try:
                with _release_slot_if_slow(slot):
                    reason, found = await self._backends.supervisors.call(output.read, *paths, search)
            except FileNotFoundError:
                reason = "its log has gone"
        return (reason, {}) if reason else complete(job, attempt, found)

    async def _check(self, work: Work, attempt: Attempt, slot: Slot) -> str | None:
        if self._tasks.stopping:
            raise asyncio.CancelledError
        await slot.exchange_for_local()
        command = command_for(self._campaign, work, attempt, check=True)
        ending = await self._execute(self._backends.of("local"), command, attempt)
        if ending.outcome == "cancelled":
            raise asyncio.CancelledError
        if ending.outcome == "passed":
            return None
        self._refuse_full_disk()
        said = ending.outcome == "failed" and output.last_line(str(command.log))
        return said or f"check: {ending.reason}"

    def _refuse_full_disk(self) -> None:
        """Raise if the disk is full: a failure is then not the cell's fault, and a pass may rest on half a log."""
        disk = os.statvfs(self._campaign.folder.root)
        free = disk.f_bavail if os.geteuid() else disk.f_bfree
        if disk.f_blocks and free * disk.f_frsize < _FULL:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self._campaign.folder.root))

    async def _wait_until_idle(self, work: Work, most: float) -> None:
        job = work.cell.spec
        patience = _IDLE_TIMEOUT if job.idle_timeout is None else job.idle_timeout
        start, told = time.monotonic(), False
        while (busy := await _busy_cores()) > most:
            if time.monotonic() - start >= patience:
                found = f"{busy:.1f} cores are still busy after {format_duration(patience)}"
                wanted = f"{work.cell.id} wants an idle machine (at most {most:g})"
                self._tasks.stop(Exit.TRY_AGAIN, f"{found}, and {wanted}")
                raise asyncio.CancelledError
            if not told:
                self._emit(Noted(f"{work.cell.id} waits for an idle machine: {busy:.1f} cores are busy"))
                told = True


def _outlives_runner(backend: Backend) -> bool:
    return isinstance(backend, QueueBackend)


@contextlib.contextmanager
def _release_slot_if_slow(slot: Slot) -> Iterator[None]:
    """Release the slot if the block takes long. Quick judging keeps it, so that cells go in their order."""
    too_slow = asyncio.get_running_loop().call_later(_QUICK_JUDGEMENT, slot.release)
    try:
        yield
    finally:
        too_slow.cancel()


async def _input_change(work: Work, attempt: Attempt) -> str | None:
    """Why the attempt may have read other inputs than those in its fingerprint."""
    inputs = work.scope.fingerprints.inputs
    await inputs.compare([work.cell.job])
    if work.outdated:
        return "its inputs have changed"
    # It may have been changed and changed back. If that happens twice, the campaign does it itself.
    if not work.restarted and (path := inputs.written_since(work.cell.job, attempt.started)):
        work.restarted = True
        return f"{path} was written meanwhile, so it starts again"
    return None


async def _busy_cores() -> float:
    def busy_seconds() -> float:
        times = psutil.cpu_times()
        return math.fsum(getattr(times, kind, 0.0) for kind in ("user", "nice", "system", "irq", "softirq"))

    before, start = busy_seconds(), time.monotonic()
    await asyncio.sleep(_IDLE_WINDOW)
    return round((busy_seconds() - before) / (time.monotonic() - start), 1)
