"""Round and round the cells, each turn on the newest commit."""

import asyncio
import dataclasses
import time
from collections import Counter
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from outlast._campaign.commands import requests
from outlast._campaign.commands.runner import execute
from outlast._campaign.commands.soak.bisections import Bisections
from outlast._campaign.commands.soak.needs import Needs
from outlast._campaign.commands.soak.publish import Publisher
from outlast._campaign.commands.soak.revisions import Revisions
from outlast._campaign.commands.soak.rotation import AT_ONCE, Backoff, Rotation
from outlast._campaign.commands.soak.watch import Watcher
from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Scope, digest
from outlast._campaign.config.inputs import Inputs
from outlast._campaign.config.job import listed_job
from outlast._campaign.config.selection import falls_to
from outlast._campaign.engine.engine import Engine
from outlast._campaign.engine.source import GitError
from outlast._campaign.engine.work import Work
from outlast._campaign.events import CellConcluded, TurnBlocked
from outlast._campaign.state import cell_state
from outlast._campaign.ui.console import Console
from outlast._campaign.waiting import TaskSet, at_most
from outlast._ledger.campaign.rows import Bisection
from outlast._system.errors import BadInput, Exit
from outlast._system.quantities import Shard, counted

_NODES_STAY = 600.0  # seconds before a job's nodes are listed again


@dataclass(frozen=True)
class Options:
    select: Sequence[str] = ()
    shard: Shard | None = None
    cells: int | None = None
    rounds: int | None = None
    duration: float | None = None
    bisect: bool = False
    bisecting: requests.Options = field(default_factory=requests.Options)  # for the bisections that it begins
    publish: Sequence[str] = ()  # a command to run whenever there are new results


@dataclass
class Tally:
    """What a soak has done so far."""

    outcomes: Counter[str] = field(default_factory=Counter)  # turns, by how they ended
    taken: Counter[str] = field(default_factory=Counter)  # turns, by cell id
    listed: dict[str, float] = field(default_factory=dict)  # when each lister was last tried
    unlisted: set[str] = field(default_factory=set)  # those that have failed

    def __str__(self) -> str:
        text = counted(self.outcomes.total(), "turn")
        if self.outcomes:
            text += ": " + ", ".join(f"{count} {outcome}" for outcome, count in self.outcomes.most_common())
        return f"{text}; could not list {', '.join(sorted(self.unlisted))}" if self.unlisted else text

    @property
    def exit(self) -> Exit:
        return Exit.FAILED if self.outcomes.keys() - {"passed", "skipped"} or self.unlisted else Exit.PASSED


def soak(campaign: Campaign, options: Options, console: Console) -> int:
    if options.bisect and not campaign.spec.source:
        raise BadInput(f"--bisect: {campaign.file} has no [source], so there are no commits to bisect")
    if not any(_choose(campaign, dataclasses.replace(options, shard=None))):
        raise BadInput("soak goes round the jobs that no other job needs, and --select picks none of those")
    cells, listers = _choose(campaign, options)
    if not cells and not listers:
        console.say(f"No cell falls to shard {options.shard}.")
    inputs, tally = Inputs(campaign), Tally()
    every = campaign.with_needs([*cells, *listers])
    try:
        execute(campaign, every, inputs.read(), console, lambda it: Soak(it, options, inputs, tally).run())
    finally:
        if tally.outcomes or tally.unlisted:
            console.say(str(tally))
    return tally.exit


def _choose(campaign: Campaign, options: Options) -> tuple[list[Cell], list[Cell]]:
    """The cells that get turns, and the listers that they come from or need."""
    chosen = campaign.matching(options.select)
    leaves = [cell for cell in chosen if listed_job(cell.job) not in campaign.needed_jobs]
    listers = [cell for cell in campaign.with_needs(leaves) if cell.is_lister]
    cells = [cell for cell in leaves if not cell.is_lister]
    return [cell for cell in cells if not options.shard or falls_to(cell, options.shard)], listers


class Soak:
    def __init__(self, engine: Engine, options: Options, inputs: Inputs, tally: Tally) -> None:
        self._engine = engine
        self._options = options
        self._inputs = inputs
        self._tally = tally
        self._cells, self._listers = _choose(engine.campaign, options)
        self._rotation = self._new_rotation()
        self._turns = TaskSet()
        self._expired = False
        self._needs = Needs(engine)
        self._watcher = Watcher(engine)
        self._publisher = Publisher(options.publish, engine)
        self._backoff = Backoff(engine.warn)
        self._revisions = Revisions(engine)
        self._bisections = Bisections(engine, self._revisions)

    async def run(self) -> None:
        engine, campaign, options = self._engine, self._engine.campaign, self._options
        engine.begin_sweep("soak")
        self._inputs.remember()
        if options.duration is not None:
            asyncio.get_running_loop().call_later(options.duration, self._expire)
        if campaign.spec.source:
            engine.tasks.spawn(self._listen())
        await self._go_round()
        while not campaign.is_expanded_from(engine.ledger.lists):
            if self._expired or self._tally.taken.total() == options.cells:
                break
            campaign.expand(engine.ledger.lists)
            engine.refresh()
            self._cells, self._listers = _choose(campaign, options)
            campaign.check_variables(self._cells)
            self._rotation = self._new_rotation()
            await self._go_round()
        await self._publisher.finish()
        await engine.notifier.finish("soak", str(self._tally), self._tally.exit)

    def _new_rotation(self) -> Rotation:
        options, taken = self._options, self._tally.taken
        self._sources = {cell.lister for cell in self._cells}  # a shard may have no cell of some lister yet
        return Rotation(
            self._engine,
            int(digest(self._engine.campaign.file.name, *sorted(options.select))[:12], 16),
            self._cells,
            begin=lambda cell, rank: self._spawn(self._turn(cell, rank)),
            turns_left=options.cells and options.cells - taken.total(),
            rounds=options.rounds,
            taken=taken,
        )

    async def _go_round(self) -> None:
        """Give out turns until the options say to leave, or a lister gives other values."""
        engine, busy = self._engine, self._adopt()
        if self._options.bisect:
            cells = {cell.id: cell for cell in engine.campaign.with_needs(self._cells)}
            for row in engine.ledger.bisections():
                if row.outcome == "running" and (cell := cells.get(row.cell)):
                    self._spawn(self._bisect(cell, row, 0, resume=cell in self._cells and cell not in busy))
                    busy.add(cell)
        if self._options.cells is None:  # the first result may be a day away
            self._publisher.wake()
        if self._listers and not self._cells:  # or else the first turn lists
            self._revisions.newest = await engine.sources.newest()
            await self._list(None, self._revisions.newest, 0)
        self._rotation.offer(cell for cell in self._cells if cell not in busy)
        await self._turns.drain()
        await engine.pipeline.drained()

    async def _list(self, cell: Cell | None, revision: str, rank: int) -> bool:
        """Bring the lists that the cell comes from, or needs, up to this revision. Returns whether the cells stand."""
        engine, campaign, tally = self._engine, self._engine.campaign, self._tally
        scope = Scope(engine.fingerprints, revision, round=0)
        for lister in self._listers:
            wanted = cell is None or lister is cell.lister or lister.job in campaign.needed_jobs
            if not wanted and campaign.has_listed(lister) and lister in self._sources:
                continue
            with self._revisions.using(revision):
                try:
                    await engine.sources.check_out(revision)
                except GitError:
                    if cell is None:
                        raise
                    continue  # the turn says so
                await engine.plan.wait_for(lister, scope)
                # One that needs no build also runs at each start, since it may read what no fingerprint covers.
                is_first = not lister.needs and lister.id not in tally.listed
                age = time.monotonic() - tally.listed.get(lister.id, 0)
                is_stale = lister.spec.each_node and age > _NODES_STAY
                if not is_first and not is_stale and engine.ledger.holds_listing(campaign, lister, scope):
                    continue
                tally.listed[lister.id] = time.monotonic()
                culprit = await self._needs.make_list(engine.plan.work(lister, scope, rank), cell or lister)
            # A need's failure blocks the turn, and counts there.
            if culprit and (culprit.cell is lister or not campaign.has_listed(lister)):
                tally.unlisted.add(lister.id)
        if campaign.is_expanded_from(engine.ledger.lists):
            return True
        if not self._rotation.closed.is_set() and self._cells:
            engine.note("The listed values have changed; new turns begin once those in progress have ended")
        self._rotation.closed.set()
        return False

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._turns.track(self._engine.tasks.spawn(coroutine))

    def _expire(self) -> None:
        self._expired = True
        self._rotation.closed.set()

    def _adopt(self) -> set[Cell]:
        """Follow a dead runner's jobs. Returns the cells whose turns those belong to."""
        engine, busy = self._engine, set()

        async def finish(work: Work, is_turn: bool) -> None:
            with self._revisions.using(work.scope.revision):
                await engine.plan.wait_for(work.cell, work.scope)
                if work.scope.trial:
                    self._revisions.of_adopted_trials.remove(work.scope.revision)
                if is_turn:
                    await self._conclude(work, None)
                    self._publisher.wake()
            if is_turn:
                self._rotation.vacate(work.cell, again=True)

        for work, attempt in engine.pipeline.adoptable(engine.fingerprints):
            if is_turn := work.cell in self._cells and not attempt.trial and work.cell not in busy:
                busy.add(work.cell)
                self._rotation.occupy(work.cell)
            if attempt.trial:
                self._revisions.of_adopted_trials.append(attempt.revision)
            engine.plan.adopt(work, attempt, go_on=not attempt.trial)
            self._spawn(finish(work, is_turn))
        return busy

    # Turns

    async def _turn(self, cell: Cell, rank: int) -> None:
        engine, occupied = self._engine, self._bisections.occupied[cell.id]
        async with occupied:  # so that the commit is the newest when the turn begins
            pass
        while engine.pipeline.retrying:  # a quiet retry waits for an empty machine
            await asyncio.sleep(0.25)
        await self._reread_inputs()
        revision = self._revisions.newest = await engine.sources.newest()
        if engine.tasks.stopping or (self._listers and not await self._list(cell, revision, rank)):
            return
        self._tally.taken[cell.id] += 1
        start = time.monotonic()
        row = engine.ledger.row(cell)
        row.round += 1
        engine.ledger.save(row, self._rotation.place())
        with self._revisions.using(revision):
            async with occupied:
                scope = Scope(engine.fingerprints, revision, round=row.round)
                work, culprit = await self._make(cell, scope, rank)
        pause, seconds = 0.0, time.monotonic() - start
        if culprit is None and not cell_state.skips_dependants(cell, work.state):
            self._backoff.passed()
        elif self._rotation.has_turns_left(cell) and seconds <= AT_ONCE:
            pause = self._backoff.failed(cell, len(self._cells)) if culprit else self._backoff.idled(cell)
        changes = await self._watcher.look(cell)
        self._publisher.wake()
        bisection = self._bisections.after_turn(cell, culprit, changes) if self._options.bisect else None
        self._rotation.vacate(cell, again=not pause and not bisection)
        await self._revisions.tidy()
        if bisection:
            await self._bisect(*bisection, rank, resume=False)
        elif pause:
            await at_most(pause, self._rotation.closed)
        if bisection or pause:
            self._rotation.offer([cell])

    async def _make(self, cell: Cell, scope: Scope, rank: int) -> tuple[Work, Work | None]:
        """Make one turn. Returns its work, and the work that failed it: the same, or a need's."""
        await self._engine.plan.wait_for(cell, scope)
        work = self._engine.plan.work(cell, scope, rank)
        work.begin_turn(keep_build=False)
        try:
            await self._engine.sources.check_out(scope.revision)
        except GitError as error:
            cell_state.fail_unstarted(work.state, str(error))
            self._engine.emit(CellConcluded(cell, work.state))
            blocker: Work | None = work
        else:
            blocker = await self._needs.make_turn(work)
        await self._conclude(work, blocker)
        return work, None if work.passed else blocker or work

    async def _conclude(self, work: Work, blocker: Work | None) -> None:
        if blocker:
            cell_state.forget_passes(work.state)
            self._engine.ledger.note(work)
            cause = work.state.reason if blocker is work else f"needs {blocker.cell.id}"
            self._engine.emit(TurnBlocked(work.cell, work.scope.revision, cause))
            self._tally.outcomes["blocked"] += 1
        elif work.passed:
            is_skipped = cell_state.has_no_verdict(work.cell, work.state)
            self._tally.outcomes["skipped" if is_skipped else "passed"] += 1
            await self._engine.cleaner.clean_up(work)
        else:
            self._tally.outcomes["cancelled" if work.outdated else "failed"] += 1

    async def _reread_inputs(self) -> None:
        engine, snapshot = self._engine, self._engine.fingerprints.inputs
        await snapshot.compare(self._inputs.jobs)
        if snapshot.changed:
            fresh = await asyncio.to_thread(self._inputs.read, strict=False)
            if engine.fingerprints.inputs is snapshot:
                engine.warn(f"inputs have changed, such as {min(map(min, snapshot.changed.values()))}")
                engine.refresh(fresh)

    # Bisection

    async def _listen(self) -> None:
        while True:
            await asyncio.sleep(requests.POLL)
            if self._turns:
                for request in requests.take(self._engine.campaign):
                    self._spawn(self._answer(*request))

    async def _answer(self, request: requests.Request, reply: Path) -> None:
        """Do the bisection that `outlast bisect` in another process has asked for."""
        await self._reread_inputs()
        if bisection := await self._bisections.answer(request, reply):
            await self._bisections.carry_out(*bisection, 0, request.options)
            self._publisher.wake()

    async def _bisect(self, cell: Cell, row: Bisection, rank: int, *, resume: bool) -> None:
        """Bisect, and then `resume` the cell's turns if nobody else will."""
        await self._bisections.carry_out(cell, row, rank, self._options.bisecting)
        self._publisher.wake()
        if resume:
            self._rotation.offer([cell])
