"""`outlast run`."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from outlast._campaign.backends.registry import Backends
from outlast._campaign.backends.supervisors import Supervisors
from outlast._campaign.commands.runner import emitter, execute
from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Fingerprints, Scope
from outlast._campaign.config.inputs import Inputs, Snapshot
from outlast._campaign.engine.ledger import Ledger
from outlast._campaign.engine.pipeline import Pipeline
from outlast._campaign.engine.retire import Cleaner
from outlast._campaign.engine.source import Sources, clones
from outlast._campaign.engine.sweep import Sweep
from outlast._campaign.engine.tasks import Tasks
from outlast._campaign.engine.trash import Trash
from outlast._campaign.events import Noted
from outlast._campaign.state.cell_state import State, forget_tries, load_states, start_over
from outlast._campaign.state.plan import Plan, make_plan
from outlast._campaign.state.status import assess, split_open_attempts
from outlast._campaign.state.words import printable
from outlast._campaign.ui.console import Console
from outlast._ledger.campaign.reader import Reader
from outlast._ledger.campaign.rows import CellState, Folder, commit_of, make_revision
from outlast._system.errors import CampaignError, Exit, Stop

_QUICK_INPUTS = 64 << 20  # bytes that are read before anything starts
_MOST_FAILURES = 100


@dataclass(frozen=True)
class Options:
    select: Sequence[str] = ()
    retry_failed: bool = False
    fresh: bool = False
    until_settled: bool = False


class Run:
    """One `outlast run`: a sweep, or with --until-settled several."""

    def __init__(self, campaign: Campaign, options: Options, console: Console) -> None:
        self._campaign = campaign
        self._options = options
        self._console = console
        self._emit = emitter(console)
        self._selected = campaign.with_needs(campaign.matching(options.select))
        self._states: dict[Cell, CellState] = {}
        self._inputs = Inputs(campaign)
        self._snapshots: list[Snapshot] = []

    def dry_run(self) -> int:
        campaign = self._campaign
        campaign.check_variables(self._selected)
        fingerprints = Fingerprints(campaign, self._inputs.read())
        revision = asyncio.run(_peek(campaign, self._console.warn)) if campaign.spec.source else ""
        with contextlib.closing(Reader.open(campaign.folder.ledger)) as ledger:
            _, lost = split_open_attempts(campaign, ledger)
            self._states = load_states(ledger, Scope(fingerprints, revision), campaign.cells, lost.values())
        self._forget(self._selected)
        plan = self._plan(self._selected)
        for cell in sorted(plan.to_do, key=lambda cell: (self._states[cell].tries, cell.index)):
            print(printable(cell.id))
        print(f"{plan}{_at(revision)}; nothing was run")
        return Exit.PASSED

    def run(self) -> int:
        self._snapshots.append(self._inputs.read(most=_QUICK_INPUTS))
        try:
            execute(self._campaign, self._selected, self._console, self._sweeps)
        except Stop:
            if self._states:
                self._summarise()
            raise
        plan = self._summarise()
        if paths := self._changed_inputs():
            named = ", ".join(paths[:20]) + f" and {len(paths) - 20} more" * (len(paths) > 20)
            raise CampaignError(f"inputs changed during the sweep: {named}; run again to use the new ones")
        if plan.exit is Exit.FAILED:
            self._console.say("What is missing is spent, or needs a spent cell: see --retry-failed.")
        return plan.exit

    async def _sweeps(self, ledger: Ledger, tasks: Tasks, trash: Trash, backends: Backends) -> None:
        self._ledger = ledger
        self._sources = Sources(self._campaign, trash, backends.supervisors, self._emit)
        revision = await self._sources.newest()
        new_pipeline = partial(Pipeline, "run", self._campaign, ledger, tasks, trash, backends, self._emit)
        self._pipeline = new_pipeline()
        self._load(revision)
        slow = self._snapshots[0].unread
        cells = await self._read_slow_inputs(slow) if slow else self._selected
        self._inputs.remember()
        ledger.save(*self._forget(cells))
        afresh = {self._states[cell].fingerprint for cell in cells if self._options.fresh}
        while True:
            await ledger.committed()
            self._emit(Noted(f"{self._plan(self._selected)}{_at(revision)}"))
            await self._sweep(cells, afresh)
            await self._snapshots[-1].compare({cell.job for cell in self._selected})
            unsettled = self._options.until_settled and self._plan(self._selected).to_do
            if self._changed_inputs() or not unsettled:
                break
            self._pipeline, cells = new_pipeline(), self._selected
        if revision:
            cleaner = Cleaner(self._campaign, ledger, trash, self._pipeline)
            await cleaner.retire(self._scope.fingerprints, lambda other, _: other != revision)
            cleaner.drop_checkouts(but=[revision])

    async def _sweep(self, cells: Sequence[Cell], afresh: Collection[str]) -> None:
        to_do = self._plan(cells).to_do
        if to_do or any(self._states[cell].folder != Folder.GONE for cell in cells):
            await self._sources.check_out(self._scope.revision)
        # Others' jobs are left to a sweep that wants them, unless they hold slots that this one is to use.
        if jobs := self._pipeline.adoptable(self._scope.fingerprints, afresh):
            chosen = set(cells)
            used = {name for cell in to_do for name in (cell.partition, cell.build_partition)}
            jobs = [(work, each) for work, each in jobs if work.cell in chosen or each.partition in used]
        self._new_sweep(to_do).begin(cells, jobs)
        await self._pipeline.drained()

    def _new_sweep(self, to_do: Sequence[Cell]) -> Sweep:
        return Sweep(self._ledger, self._pipeline, self._emit, self._scope, self._states, to_do)

    async def _read_slow_inputs(self, slow: set[str]) -> list[Cell]:
        """Cells that have nothing to do with those jobs start meanwhile. Returns the rest."""
        waiting = self._campaign.connected(slow)
        early = [cell for cell in self._selected if cell.job not in waiting]
        if self._ledger.open_attempts():  # which cells those are cannot be told yet
            early = []
        self._emit(Noted(f"Reading the inputs of {', '.join(sorted(slow))}"))
        begun = {cell: self._states[cell] for cell in early}
        if early:
            self._ledger.save(*self._forget(early))
            await self._sources.check_out(self._scope.revision)
            self._new_sweep(self._plan(early).to_do).begin(early, ())
        self._snapshots.append(await asyncio.to_thread(self._inputs.read))
        self._load(self._scope.revision)
        self._states |= begun
        return [cell for cell in self._selected if cell.job in waiting] if early else self._selected

    def _load(self, revision: str) -> None:
        """The cells' states at this revision, under the inputs as they were last read."""
        self._scope = Scope(Fingerprints(self._campaign, self._snapshots[-1]), revision)
        self._states = load_states(self._ledger, self._scope, self._campaign.cells)

    def _plan(self, cells: Sequence[Cell]) -> Plan:
        return make_plan(self._campaign, cells, self._states)

    def _forget(self, cells: Sequence[Cell]) -> list[CellState]:
        """Apply --fresh and --retry-failed. Returns the states that changed."""
        changed = []
        for state in (self._states[cell] for cell in cells):
            if self._options.fresh and (state.attempt or state.folder != Folder.GONE):
                start_over(state)
                changed.append(state)
            elif self._options.retry_failed and state.reason:
                forget_tries(state)
                changed.append(state)
        return changed

    def _changed_inputs(self) -> list[str]:
        return sorted({path for each in self._snapshots for paths in each.changed.values() for path in paths})

    def _summarise(self) -> Plan:
        console = self._console
        statuses = assess(sorted(self._selected, key=lambda cell: cell.index), self._selected, self._states)
        failures = [status for status in statuses if status.state in (State.FAILED, State.SPENT)]
        if not console.table(statuses) and failures:
            console.say("")
        for status in failures[:_MOST_FAILURES]:
            console.say(f"{status.state:8}  {status.cell.id}  {status.note}", status.state)
            if attempt := status.stored.attempt:
                for log in (self._campaign.folder.log(attempt), self._campaign.folder.check_log(attempt)):
                    if Path(log).exists():
                        console.say(f"{'':10}{log}")
        if len(failures) > _MOST_FAILURES:
            console.say(f"and {len(failures) - _MOST_FAILURES} more, which `outlast status` lists")
        plan = self._plan(self._selected)
        failed = sum(status.state is State.FAILED for status in failures)
        console.say(f"{plan}{f' ({failed} failed, with tries left)' * bool(failed)}")
        return plan


def _at(revision: str) -> str:
    return f", at commit {commit[:10]}" if (commit := commit_of(revision)) else ""


async def _peek(campaign: Campaign, warn: Callable[[str], None]) -> str:
    with Path(os.devnull).open() as no_lock:
        supervisors = Supervisors(str(campaign.home), no_lock.fileno(), warn)
        try:
            commits = {name: await each.peek() for name, each in clones(campaign, supervisors).items()}
            return make_revision(commits)
        finally:
            await supervisors.close()
