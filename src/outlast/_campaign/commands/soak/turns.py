"""Round and round the cells, each turn on the newest commit."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from outlast._campaign.backends.registry import Backends
from outlast._campaign.commands import bisect, requests
from outlast._campaign.commands.notify import Notifier
from outlast._campaign.commands.runner import emitter, execute
from outlast._campaign.commands.soak.backoff import Backoff
from outlast._campaign.commands.soak.bisections import Bisections
from outlast._campaign.commands.soak.publish import Publisher
from outlast._campaign.commands.soak.revisions import Revisions
from outlast._campaign.commands.soak.rotation import Rotation
from outlast._campaign.commands.soak.watch import Watcher
from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Scope, digest
from outlast._campaign.config.inputs import Inputs
from outlast._campaign.config.listers import listed_job
from outlast._campaign.engine.builder import OnDemandBuilder
from outlast._campaign.engine.ledger import Ledger
from outlast._campaign.engine.pipeline import Pipeline
from outlast._campaign.engine.retire import Cleaner, clean_up
from outlast._campaign.engine.source import GitError, Sources
from outlast._campaign.engine.tasks import Tasks
from outlast._campaign.engine.trash import Trash
from outlast._campaign.engine.work import Work
from outlast._campaign.events import CellConcluded, Noted, TurnBlocked, Warned
from outlast._campaign.state.cell_state import forget_passes, is_skipped
from outlast._campaign.ui.console import Console
from outlast._campaign.waiting import TaskSet, at_most
from outlast._ledger.campaign.rows import Bisection, Folder
from outlast._system.errors import BadInput, Exit
from outlast._system.quantities import counted


@dataclass(frozen=True)
class Options:
    select: Sequence[str] = ()
    cells: int | None = None
    rounds: int | None = None
    duration: float | None = None
    bisect: bool = False
    publish: Sequence[str] = ()  # a command to run whenever there are new results


def soak(campaign: Campaign, options: Options, console: Console) -> int:
    if options.bisect and not campaign.spec.source:
        raise BadInput(f"--bisect: {campaign.file} has no [source], so there are no commits to bisect")
    soaking = Soak(campaign, options, console)
    if not soaking.cells and not soaking.listers:
        raise BadInput("soak goes round the jobs that no other job needs, and --select picks none of those")
    try:
        execute(campaign, campaign.with_needs([*soaking.cells, *soaking.listers]), console, soaking.run)
    finally:
        if soaking.tally or soaking.unlisted:
            console.say(soaking.summary)
    return soaking.exit


class Soak:
    def __init__(self, campaign: Campaign, options: Options, console: Console) -> None:
        self._campaign = campaign
        self._options = options
        self._choose()
        self._console = console
        self._inputs = Inputs(campaign)
        self._first_inputs = self._inputs.read()
        self._rotation_id = int(digest(campaign.file.name, *sorted(options.select))[:12], 16)
        self.tally: Counter[str] = Counter()  # turns, by how they ended
        self._taken: Counter[str] = Counter()  # turns, by cell id
        self._listed: set[str] = set()  # listers that have been tried
        self.unlisted: set[str] = set()  # those that have failed
        self._expired = False
        self._turns = TaskSet()
        self._closed = asyncio.Event()
        self._occupied: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by a turn or a bisection

    @property
    def summary(self) -> str:
        counts = ", ".join(f"{count} {outcome}" for outcome, count in self.tally.most_common())
        unlisted = f"; could not list {', '.join(sorted(self.unlisted))}" * bool(self.unlisted)
        return f"{counted(self.tally.total(), 'turn')}{f': {counts}' * bool(counts)}{unlisted}"

    @property
    def exit(self) -> Exit:
        return (
            Exit.PASSED if self.tally.keys() <= {"passed", "skipped"} and not self.unlisted else Exit.FAILED
        )

    async def run(self, ledger: Ledger, tasks: Tasks, trash: Trash, backends: Backends) -> None:
        campaign, options = self._campaign, self._options
        notifier = Notifier(campaign, ledger, tasks, backends.supervisors)
        emit = self._emit = emitter(self._console, notifier.handle)
        self._fingerprints = ledger.fingerprints(campaign, self._first_inputs)
        self._watcher = Watcher(campaign, ledger, emit)
        self._inputs.remember()
        self._ledger, self._tasks = ledger, tasks
        self._pipeline = Pipeline("soak", campaign, ledger, tasks, trash, backends, emit)
        self._builder = OnDemandBuilder(campaign, ledger, self._pipeline)
        self._sources = Sources(campaign, trash, backends.supervisors, emit)
        self._publisher = Publisher(options.publish, ledger, tasks, backends.supervisors)
        self._backoff = Backoff(emit)
        cleaner = Cleaner(campaign, ledger, trash, self._pipeline)
        revisions = self._revisions = Revisions(
            cleaner, lambda: self._fingerprints, bool(campaign.spec.source)
        )
        tidy = partial(revisions.tidy, force=True)
        bisector = bisect.Bisector(
            campaign, ledger, self._builder, self._sources, emit, tidy, revisions.of_bisection
        )
        self._bisections = Bisections(
            campaign, ledger, bisector, self._sources, emit, lambda: self._fingerprints, self._occupied
        )
        if options.duration is not None:
            asyncio.get_running_loop().call_later(options.duration, self._expire)
        if campaign.spec.source:
            tasks.spawn(self._listen())
        await self._go_round()
        while not campaign.is_expanded_from(ledger.lists) and not self._is_over:
            campaign.expand(ledger.lists)
            self._choose()
            campaign.check_variables(self.cells)
            self._fingerprints = ledger.fingerprints(campaign, self._fingerprints.inputs)
            await self._go_round()
        await self._publisher.finish()
        await notifier.finish("soak", self.summary, self.exit)

    def _choose(self) -> None:
        campaign = self._campaign
        chosen = campaign.matching(self._options.select)
        leaves = [cell for cell in chosen if listed_job(cell.job) not in campaign.needed_jobs]
        self.cells = [cell for cell in leaves if not cell.is_lister]
        self.listers = (
            [cell for cell in campaign.with_needs(leaves) if cell.is_lister] if campaign.listers else []
        )

    @property
    def _is_over(self) -> bool:
        return self._expired or self._taken.total() == self._options.cells

    async def _go_round(self) -> None:
        """Until the options say to leave, or a lister gives other values."""
        options, place, pools = self._options, self._ledger.place(self._rotation_id), self._pipeline.pools
        left = options.cells and options.cells - self._taken.total()
        self._rotation = Rotation(self.cells, place, pools, self._begin, left, options.rounds, self._taken)
        self._closed.clear()
        busy = self._adopt()
        if options.bisect:
            cells = {cell.id: cell for cell in self._campaign.with_needs(self.cells)}
            for row in self._ledger.bisections():
                if row.outcome == "running" and (cell := cells.get(row.cell)):
                    resting = cell in self.cells and cell not in busy
                    self._spawn(self._bisect(cell, row, 0, then=[cell] * resting))
                    busy.add(cell)
        if options.cells is None:  # the first result may be a day away
            self._publisher.wake()
        if self.listers and not self.cells:  # or else the first turn lists
            self._revisions.newest = await self._sources.newest()
            await self._list(None, self._revisions.newest, 0)
        self._rotation.offer(cell for cell in self.cells if cell not in busy)
        await self._turns.drain()
        await self._pipeline.drained()

    async def _list(self, cell: Cell | None, revision: str, rank: int) -> bool:
        """Bring the lists that the cell comes from, or needs, up to this revision. Returns whether the cells stand."""
        campaign, scope = self._campaign, Scope(self._fingerprints, revision, round=0)
        for lister in self.listers:
            wanted = cell is None or lister is cell.lister or lister.job in campaign.needed_jobs
            # One that needs no build also runs at each start, since it may read what no fingerprint covers.
            first = not lister.needs and lister.id not in self._listed
            stale = first or not self._ledger.holds_listing(campaign, lister, scope)
            if stale and (wanted or not campaign.has_listed(lister)):
                self._listed.add(lister.id)
                with self._revisions.using(revision):
                    try:
                        await self._sources.check_out(revision)
                        culprit = await self._builder.list_values(lister, scope, rank, cell or lister)
                    except GitError:
                        if cell is None:
                            raise
                        continue  # the turn says so
                # A need's failure blocks the turn, and counts there.
                if culprit and (culprit.cell is lister or not campaign.has_listed(lister)):
                    self.unlisted.add(lister.id)
        if campaign.is_expanded_from(self._ledger.lists):
            return True
        if not self._closed.is_set() and self.cells:
            self._emit(
                Noted("The listed values have changed; new turns begin once those in progress have ended")
            )
        self._close()
        return False

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._turns.track(self._tasks.spawn(coroutine))

    def _expire(self) -> None:
        self._expired = True
        self._close()

    def _close(self) -> None:
        self._rotation.closed = True
        self._closed.set()

    def _adopt(self) -> set[Cell]:
        """Returns the cells whose turns a dead runner began."""

        async def finish(work: Work, ended: asyncio.Event, is_turn: bool) -> None:
            with self._revisions.using(work.scope.revision):
                await ended.wait()
                if work.scope.trial:
                    self._revisions.of_adopted_trials.remove(work.scope.revision)
                if is_turn:
                    await self._conclude(work, None)
                    self._publisher.wake()
            if is_turn:
                self._rotation.vacate(work.cell, again=True)

        busy = set()
        for work, attempt in self._pipeline.adoptable(self._fingerprints):
            if is_turn := work.cell in self.cells and not attempt.trial and work.cell not in busy:
                busy.add(work.cell)
                self._rotation.occupy(work.cell)
            self._revisions.of_adopted_trials += [attempt.revision] * bool(attempt.trial)
            self._spawn(finish(work, self._builder.adopt(work, attempt), is_turn))
        return busy

    # Turns

    def _begin(self, cell: Cell, rank: int) -> None:
        self._spawn(self._turn(cell, rank))
        if self._rotation.closed:
            self._closed.set()

    async def _turn(self, cell: Cell, rank: int) -> None:
        async with self._occupied[cell.id]:  # so that the commit is the newest when the turn begins
            pass
        while self._pipeline.retrying:  # a quiet retry waits for an empty machine
            await asyncio.sleep(0.25)
        await self._reread_inputs()
        revision = self._revisions.newest = await self._sources.newest()
        if self._tasks.stopping or (self.listers and not await self._list(cell, revision, rank)):
            return
        self._taken[cell.id] += 1
        start = time.monotonic()
        row = self._ledger.row(cell)
        row.round += 1
        self._ledger.save(row, self._rotation.place(self._rotation_id))
        with self._revisions.using(revision):
            async with self._occupied[cell.id]:
                culprit = await self._make(cell, Scope(self._fingerprints, revision, round=row.round), rank)
        pause = self._pause(cell, failed=culprit is not None, seconds=time.monotonic() - start)
        changes = await self._watcher.look(cell, self._fingerprints)
        self._publisher.wake()
        bisection = self._bisections.after_turn(cell, culprit, changes) if self._options.bisect else None
        self._rotation.vacate(cell, again=not pause and not bisection)
        await self._revisions.tidy()
        if bisection:
            await self._bisect(*bisection, rank, then=[cell])
        elif pause:
            await at_most(pause, self._closed)
            self._rotation.offer([cell])

    async def _make(self, cell: Cell, scope: Scope, rank: int) -> Work | None:
        """Returns the work that failed the turn: the cell's own, or a need's."""
        work = self._builder.work(cell, scope, rank)
        work.turn_passes = 0
        if is_skipped(work.state):
            forget_passes(work.state)
        work.state.tries = work.state.broken_sets = work.state.failures = 0
        work.state.folder, work.state.next_rung = Folder.GONE, 1
        try:
            await self._sources.check_out(scope.revision)
        except GitError as error:
            work.state.reason, work.state.stage, work.state.attempt = str(error), None, None
            self._emit(CellConcluded(cell, work.state))
            culprit: Work | None = work
        else:
            if (culprit := await self._builder.provide_needs(work, cell)) is None:
                await self._builder.do(work)
        await self._conclude(work, culprit)
        return None if work.passed else culprit or work

    async def _conclude(self, work: Work, blocker: Work | None) -> None:
        if blocker:
            forget_passes(work.state)
            self._ledger.note(work)
            await self._ledger.committed()
            cause = work.state.reason if blocker is work else f"needs {blocker.cell.id}"
            self._emit(TurnBlocked(work.cell, work.scope.revision, cause))
        missed = "blocked" if blocker else "cancelled" if work.outdated else "failed"
        self.tally[missed if not work.passed else "skipped" if is_skipped(work.state) else "passed"] += 1
        if work.passed:
            await clean_up(self._pipeline, work)

    def _pause(self, cell: Cell, *, failed: bool, seconds: float) -> float:
        if not failed:
            self._backoff.passed()
        elif self._rotation.has_turns_left(cell):
            return self._backoff.failed(cell, seconds, len(self.cells))
        return 0

    async def _reread_inputs(self) -> None:
        snapshot = self._fingerprints.inputs
        await snapshot.compare(self._inputs.jobs)
        if snapshot.changed:
            fresh = await asyncio.to_thread(self._inputs.read, strict=False)
            if self._fingerprints.inputs is snapshot:
                self._emit(Warned(f"inputs have changed, such as {min(map(min, snapshot.changed.values()))}"))
                self._fingerprints = self._ledger.fingerprints(self._campaign, fresh)

    # Bisection

    async def _listen(self) -> None:
        while True:
            await asyncio.sleep(requests.POLL)
            for request in requests.take(self._campaign) if self._turns else ():
                self._spawn(self._answer(*request))

    async def _answer(self, request: requests.Request, reply: Path) -> None:
        """Another process has run `outlast bisect`."""
        await self._reread_inputs()
        if bisection := await self._bisections.answer(request, reply):
            await self._bisect(*bisection, 0, then=(), repeats=request.repeats)

    async def _bisect(
        self, cell: Cell, row: Bisection, rank: int, then: Sequence[Cell], repeats: int | None = None
    ) -> None:
        await self._bisections.carry_out(cell, row, rank, repeats)
        self._publisher.wake()
        self._rotation.offer(then)
