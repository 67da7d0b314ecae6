"""Takes cells whose needs are met through their stages. The scheduler decides what starts, and when to retry.

Each stage is one unit, made when the stage before it passes. What follows from a result is added to the scheduler
before the slot is released, so that it competes for that slot by its rank.
"""

import asyncio
import math
import resource
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.fingerprints import Fingerprints, Scope
from outlast._campaign.engine.attempts import Attempts
from outlast._campaign.engine.folders import Folders
from outlast._campaign.engine.interleaving import Interleaving, interleavings
from outlast._campaign.engine.ledger import Ledger
from outlast._campaign.engine.tasks import Tasks
from outlast._campaign.engine.work import Work
from outlast._campaign.events import CellConcluded, Emit, ResultCommitted, Warned
from outlast._campaign.state import cell_state
from outlast._campaign.state.loading import Loader
from outlast._campaign.waiting import TaskSet
from outlast._ledger.campaign.rows import Attempt, Folder, Stage
from outlast._scheduler import model
from outlast._scheduler.scheduler import Scheduler
from outlast._system import debug_log
from outlast._system.machine import usable_cpus

_FIRST = -1  # the rank of checks and cleanups, which finish what has been begun
_OWN_FILES = 32


class _AfterStep(Enum):
    """What becomes of a cell when its step is over."""

    GOES_ON = auto()
    STOPS = auto()  # this sweep only waits for the job that a dead runner began
    REPLACED = auto()  # a new step has taken its place


@dataclass(slots=True)
class _Step:
    """One stage of a cell: what a unit of the scheduler stands for."""

    work: Work
    stage: Stage
    adopted: Attempt | None = None
    after: _AfterStep = _AfterStep.GOES_ON
    then: Callable[[], None] | None = None  # after a cleanup
    check: "asyncio.Future[model.Lease[_Step]] | None" = None  # a check waits for its lease in its run's task

    def __str__(self) -> str:
        return f"{'check' if self.check else self.stage} of {self.work.cell.id}"


_Unit = model.Unit[_Step]


def _pools(campaign: Campaign) -> dict[str, model.Pool]:
    local = [name for name in campaign.partitions if campaign.is_local(name)]
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    most = max(1, (files - _OWN_FILES) // len(local)) if files > 0 else 1 << 30  # a socket for each slot
    return {
        name: model.Pool(min(partition.slots or usable_cpus(), most), partition.resources)
        if name in local
        else model.Pool(partition.slots or 1, partition.resources, machine=name)
        for name, partition in campaign.partitions.items()
    }


class Pipeline:
    def __init__(
        self,
        campaign: Campaign,
        ledger: Ledger,
        tasks: Tasks,
        folders: Folders,
        attempts: Attempts,
        emit: Emit,
    ) -> None:
        self._campaign, self._ledger, self._tasks = campaign, ledger, tasks
        self._folders, self._attempts, self._emit = folders, attempts, emit
        self.pools = _pools(campaign)
        self.on_end: Callable[[Work], None] | None = None  # hears that it has passed or been set aside
        self.on_stuck: Callable[[Work], None] | None = None  # hears that it waits for a node that is down
        self.retrying: set[_Unit] = set()  # those that wait for, or are in, a quiet retry
        self._scheduler: Scheduler[_Step] = Scheduler(self.pools)
        self._running = TaskSet()
        self._interleavings: dict[Work, Interleaving] = {}
        tasks.on_stop = self._stop

    def reset(self) -> None:
        """Begin a sweep, in which no breaker has tripped yet. Nothing may be running."""
        self._scheduler = Scheduler(self.pools, log=debug_log.logger("scheduler"))
        for name, pool in self.pools.items():
            if pool.slots < (self._campaign.partitions[name].max_jobs or 0):
                self._emit(Warned(f"the limit on open files (ulimit -n) leaves `{name}` {pool.slots} slots"))

    def start(self, works: Iterable[Work]) -> None:
        """Queue the next stage of each work, as its state has it."""
        self._add([unit for work in works for unit in self._units(work, self._next_stage(work))])

    def interleave(self, works: Iterable[Work]) -> None:
        """Have these works take turns, before any starts. Each must then be started, adopted or withdrawn."""
        self._interleavings |= interleavings(works)

    def withdraw(self, work: Work) -> None:
        """Take a work that will make no further run out of its interleaving, so that nobody waits for it."""
        if interleaving := self._interleavings.pop(work, None):
            self._add([self._unit(each, Stage.RUN) for each in interleaving.leave(work)])

    def adopt(self, work: Work, attempt: Attempt, *, go_on: bool) -> None:
        unit = self._unit(work, stage := Stage(attempt.stage))
        unit.payload = _Step(work, stage, attempt, _AfterStep.GOES_ON if go_on else _AfterStep.STOPS)
        unit.rung = attempt.rung
        if stage is Stage.RUN and attempt.repeat:
            work.warmed = work.cell.spec.warmup
        self.handle(model.Adopted(unit))

    def adoptable(self, today: Fingerprints, afresh: Collection[str] = ()) -> list[tuple[Work, Attempt]]:
        """A dead runner's jobs, each with its work. Those that fit no cell of today's file are cancelled."""
        ledger = self._ledger
        attempts = [each for each in ledger.open_attempts() if each.token and each.sweep != ledger.sweep.id]
        cells = {cell.id: cell for cell in self._campaign.cells} if attempts else {}
        loader = Loader(self._campaign, ledger)
        found = []
        for attempt in attempts:
            cell = cells.get(attempt.cell)
            shown = ledger.sweep.kind != "at"
            scope = Scope(today, attempt.revision, bool(attempt.trial), attempt.round, shown)
            keys = "partition" if attempt.stage == Stage.RUN else "build_partition"
            if cell is None or scope.fingerprint(cell) != attempt.fingerprint:
                if ledger.file_of(attempt.sweep) != self._campaign.file.name:
                    continue  # another campaign in this folder knows it
                why = "its definition has changed"
            elif attempt.rung > max(len(cell.spec.ladder), 1):
                why = "its ladder has changed"
            elif attempt.fingerprint in afresh:
                why = "it is to be done afresh"
            else:
                self._campaign.check_variables([cell])  # it may not be selected
                state = loader.load(scope, [cell])[cell]
                passes = None if attempt.round is None else max(attempt.repeat - 1, 0)
                found.append((Work(cell, scope, state, rank=cell.index, turn_passes=passes), attempt))
                continue
            scheduler = ledger.definitions()[attempt.definition][keys]["scheduler"]
            self._running.track(self._tasks.spawn(self._attempts.abandon(attempt, scheduler, why)))
        return found

    def clean(self, work: Work, then: Callable[[], None]) -> None:
        """Run the cell's cleanup if it has one, and remove its folder unless that fails or it is kept."""
        job = work.cell.spec
        if work.state.folder != Folder.GONE:
            if job.cleanup and work.state.folder != Folder.OPEN:  # or else its build never got done
                step = _Step(work, Stage.CLEANUP, then=then)
                self.handle(model.Added([model.Unit(step, _FIRST, "local")]))
                return
            if not job.keep:
                self._let_go(work)
        then()

    def must_give_way(self, work: Work, pool: str) -> bool:
        """Whether a job that waits for a dead node is to free its slot. If so, its cell goes behind the others."""
        if self.on_stuck:
            self.on_stuck(work)
        work.stuck_since = work.stuck_since or time.monotonic()
        # Beyond `max_pending` it keeps its slot, so that it does in the end count as lost.
        if time.monotonic() - work.stuck_since > (self._campaign.partitions[pool].max_pending or math.inf):
            return False
        queued = list(self._scheduler.queued(pool))
        if all(unit.payload.work.stuck_since for unit in queued):
            return False
        work.rank = max(work.rank, *(unit.rank + 1 for unit in queued))
        return True

    async def drained(self) -> None:
        """Wait until all work has ended. After a stop it never does, and the caller is about to be cancelled."""
        await self._running.drain()
        if self._tasks.stopping:
            await asyncio.Future()

    # The scheduler

    def handle(self, event: model.Event[_Step]) -> None:
        self._obey(self._scheduler.handle(event))

    def _obey(self, commands: Iterable[model.Command[_Step]]) -> None:
        if self._tasks.stopping:
            return  # nothing starts any more, and results are in their cells' states already
        for command in commands:
            if isinstance(command, model.Start):
                step = command.lease.units[0].payload
                if step.check is None:
                    self._running.track(self._tasks.spawn(self._serve(command.lease, step)))
                elif not step.check.done():
                    step.check.set_result(command.lease)
            elif isinstance(command, model.Requeued) and command.why is model.Again.RETRY:
                self.retrying.add(command.unit)
            elif isinstance(command, model.Settled):
                self.retrying.discard(command.unit)
                step, passed = command.unit.payload, command.verdict is model.Verdict.PASSED
                if not (passed or step.then or step.after is _AfterStep.REPLACED):
                    self._end(step.work)
            elif isinstance(command, model.Tripped):
                after, key = command.breaker.after, command.breaker.key
                cause = f"{after} cells of {key} failed in a row"
                self._emit(Warned(f"breaker: {cause}; the rest wait for the next sweep"))

    def _add(self, units: list[_Unit]) -> None:
        if units:
            self.handle(model.Added(units))

    def _end(self, work: Work) -> None:
        has_result = work.passed or work.state.reason
        if has_result and not work.scope.trial and not cell_state.is_skipped(work.state):
            self._emit(CellConcluded(work.cell, work.state))
            if work.cell.expected and not work.state.reason:
                why = work.cell.expected.reason
                self._emit(Warned(f"{work.cell.id} has passed, but is expected to fail ({why})"))
        # A tree stays with a build that is to be run or looked at, and with a cell whose dependants start from it.
        job = work.cell.spec
        is_done_with = not work.passed or (job.keep and not job.cleanup)
        if is_done_with and not job.build and work.cell.job not in self._campaign.needed_jobs:
            self._folders.release_tree(work)
        self.withdraw(work)
        if self.on_end:
            self.on_end(work)

    def _stop(self) -> Iterable[asyncio.Task[None]]:
        for task in self._running:
            self._attempts.interrupt(task)
        return self._running

    def _next_stage(self, work: Work) -> Stage:
        job = work.cell.spec
        if work.only_builds or not job.run:
            return Stage.BUILD
        if job.build and not cell_state.has_folder(self._campaign, work.cell, work.state):
            return Stage.BUILD
        return Stage.RUN

    def _units(self, work: Work, stage: Stage) -> list[_Unit]:
        """The units to queue now: none if the work must wait for its turn, or a whole round's if they waited for it."""
        interleaving = self._interleavings.get(work) if stage is Stage.RUN else None
        ready = interleaving.arrive(work) if interleaving else [work]
        return [self._unit(each, stage) for each in ready]

    def _unit(self, work: Work, stage: Stage) -> _Unit:
        cell, job, state = work.cell, work.cell.spec, work.state
        pool = cell.partition if stage is Stage.RUN else cell.build_partition
        if cell.unavailable:  # it runs nothing, and so waits for no room
            return model.Unit(_Step(work, stage), work.rank, "local")
        unit: _Unit = model.Unit(_Step(work, stage), work.rank, pool)
        main = stage is cell.main_stage
        if main and job.uses:
            unit.needs = job.uses
        alone = bool(state.alone) and work.scope.uses_tries
        unit.exclusive = ((main and job.exclusive) or alone) and self._campaign.is_local(pool)
        if stage is Stage.RUN and job.ladder:
            unit.rungs = len(job.ladder)
            unit.rung = min(state.next_rung, unit.rungs)
        if job.retries and not work.scope.trial:
            unit.retries = job.retries - work.retries_used
            if work.scope.uses_tries:
                unit.retries = max(0, min(unit.retries, job.max_tries - state.tries - 1))
        if job.breaker and work.scope.uses_tries and (value := cell.params.get(job.breaker.axis)):
            completes = main and work.next_repeat >= work.passes_wanted
            key = f"{cell.job}[{job.breaker.axis}={value.text}]"
            unit.breaker = model.Breaker(key, job.breaker.after, cell.id, completes)
        return unit

    # Attempts

    async def _serve(self, lease: model.Lease[_Step], step: _Step) -> None:
        unit, work, slot = lease.units[0], step.work, _Slot(self, lease)
        attempt, step.adopted = step.adopted, None
        if attempt:
            await self._attempts.adopt(work, attempt, slot)
        elif work.outdated and step.stage is not Stage.CLEANUP:
            self.handle(model.Finished(unit, model.Outcome.CANCELLED))
            slot.release()
            return
        else:
            attempt = await self._attempts.make(work, step.stage, unit.rung, slot)
        if attempt.outcome != "cancelled":
            work.stuck_since = None
        self._ledger.save(attempt, work.state)
        self._emit(ResultCommitted(attempt, work.cell, work.passes_wanted))
        outcome = model.Outcome("passed" if attempt.outcome == "skipped" else attempt.outcome)
        if step.then:
            self._cleaned(work, attempt)
            step.then()
        elif attempt.outcome == "passed":
            outcome = self._passed(step, unit, attempt)
        elif attempt.outcome == "skipped":
            cell_state.count_skip(work.state, attempt)
            self._end(work)
        elif attempt.outcome == "cancelled" and step.after is _AfterStep.GOES_ON and not work.outdated:
            step.after = _AfterStep.REPLACED  # the last runner cancelled it, or an input was written
            self.start([work])
        self._finish(step, unit, attempt, outcome)
        self._ledger.save(attempt, work.state)  # again, since a query may have seen them half changed
        slot.release()

    def _finish(self, step: _Step, unit: _Unit, attempt: Attempt, outcome: model.Outcome) -> None:
        """Record what the scheduler makes of the attempt, before anything follows from that."""
        work, failures, last = step.work, unit.failures, step.after is _AfterStep.STOPS
        if is_expected := not work.scope.trial and cell_state.is_expected(work.cell, attempt):
            unit.breaker = None
        commands = self._scheduler.handle(model.Finished(unit, outcome, retryable=not is_expected, last=last))
        if unit.failures > failures and step.stage is not Stage.CLEANUP:
            cell_state.count_failure(work.state, attempt, use_try=work.scope.uses_tries)
            if work.turn_passes is not None:
                work.turn_passes = min(work.turn_passes, work.state.passes)
        elif unit.rung > attempt.rung:
            cell_state.move_to_rung(work.state, unit.rung)
        self._obey(commands)

    def _passed(self, step: _Step, unit: _Unit, attempt: Attempt) -> model.Outcome:
        """Count an attempt whose command has passed. Returns a failure if it completes a set that breaks a bound."""
        work, state = step.work, step.work.state
        cell_state.set_folder(state, Folder.READY)
        if not attempt.repeat:
            work.warmed += 1
        elif step.stage is work.cell.main_stage:
            cell_state.count_pass(state, attempt)
            if work.turn_passes is not None:
                work.turn_passes = attempt.repeat
            # A bisection weighs the values itself.
            bounded = work.cell.spec.bounded and not work.scope.trial
            if bounded and cell_state.judge_bounds(work.cell.spec, state, attempt, whole=work.passed):
                return model.Outcome.FAILED
            if work.passed:
                cell_state.keep_repeats(state, attempt.repeat)
                cell_state.forget_tries(state)
        work.retries_used += unit.failures
        if work.passed or work.only_builds or step.after is _AfterStep.STOPS:
            self._end(work)
        else:
            self._add(self._units(work, Stage.RUN))
        return model.Outcome.PASSED

    def _cleaned(self, work: Work, attempt: Attempt) -> None:
        if attempt.outcome == "passed":
            self._let_go(work)
        elif attempt.outcome != "cancelled":
            kept = self._folders.stage(work)
            self._emit(Warned(f"the cleanup of {work.cell.id} failed ({attempt.reason}), so {kept} stays"))

    def _let_go(self, work: Work) -> None:
        cell_state.set_folder(work.state, Folder.GONE)
        self._ledger.save(work.state)
        if not work.cell.spec.keep or work.scope.trial:
            # Only after the commit: a ledger that lacks a dependant's pass will want this folder again.
            self._ledger.after_commit(partial(self._folders.drop_stage, work))
            self._folders.release_tree(work)


class _Slot:
    """The lease that an attempt holds: its run's, and then its check's."""

    def __init__(self, pipeline: Pipeline, lease: model.Lease[_Step]) -> None:
        self._pipeline = pipeline
        self._lease: model.Lease[_Step] | None = lease
        self._work = lease.units[0].payload.work

    def release(self) -> None:
        lease, self._lease = self._lease, None
        if lease is not None:
            if lease.units[0].payload.check:
                self._pipeline.handle(model.Finished(lease.units[0], model.Outcome.PASSED))
            self._pipeline.handle(model.Released(lease))

    def is_wanted(self) -> bool:
        return self._lease is not None and self._pipeline.must_give_way(self._work, self._lease.pool)

    async def exchange_for_local(self) -> None:
        granted: asyncio.Future[model.Lease[_Step]] = asyncio.get_running_loop().create_future()
        check = model.Unit(_Step(self._work, Stage.RUN, check=granted), _FIRST, "local")
        self._pipeline.handle(model.Added([check]))
        self.release()
        self._lease = await granted
