"""`outlast run`."""

import asyncio
import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from outlast._campaign.backends.registry import Backends
from outlast._campaign.commands.notify import Notifier
from outlast._campaign.commands.runner import emitter, execute
from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Fingerprints, Scope
from outlast._campaign.config.inputs import Inputs, Snapshot
from outlast._campaign.config.needs import needed_by
from outlast._campaign.engine.ledger import Ledger
from outlast._campaign.engine.pipeline import Pipeline
from outlast._campaign.engine.retire import Cleaner
from outlast._campaign.engine.source import Clone, Sources, ask_clones
from outlast._campaign.engine.sweep import Sweep
from outlast._campaign.engine.tasks import Tasks
from outlast._campaign.engine.trash import Trash
from outlast._campaign.engine.work import Work
from outlast._campaign.events import CellConcluded, Noted
from outlast._campaign.parsers import output
from outlast._campaign.state.cell_state import (
    State,
    forget_passes,
    forget_tries,
    has_folder,
    has_passed,
    start_over,
)
from outlast._campaign.state.loading import Loader
from outlast._campaign.state.status import assess, split_open_attempts
from outlast._campaign.state.to_do import Plan, make_plan
from outlast._campaign.ui.console import Console
from outlast._campaign.words import printable
from outlast._ledger.campaign.reader import Reader
from outlast._ledger.campaign.rows import Attempt, CellState, Folder, commit_of, commits_of, make_revision
from outlast._system.errors import BadInput, CampaignError, Exit, Stop
from outlast._system.quantities import counted

_QUICK_INPUTS = 64 << 20  # bytes that are read before anything starts
_MOST_FAILURES = 100


@dataclass(frozen=True)
class Options:
    select: Sequence[str] = ()
    retry_failed: bool = False
    fresh: bool = False
    until_settled: bool = False
    at: Sequence[str] = ()


@dataclass
class _Target:
    """The campaign at one revision. Only --at makes several."""

    scope: Scope
    states: dict[Cell, CellState]
    # These have had their try in this sweep, as by being judged again.
    rejected: set[Cell] = field(default_factory=set)

    @property
    def at(self) -> str:
        return f", at commit {commit[:10]}" if (commit := commit_of(self.scope.revision)) else ""


class Run:
    """One `outlast run`: a sweep, or with --until-settled several."""

    def __init__(self, campaign: Campaign, options: Options, console: Console) -> None:
        if options.at and not campaign.spec.source:
            raise BadInput(f"--at: {campaign.file} has no [source], so there are no commits to run at")
        self._campaign = campaign
        self._options = options
        self._console = console
        self._selected = campaign.with_needs(campaign.matching(options.select))
        self._targets: list[_Target] = []
        self._inputs = Inputs(campaign)
        self._snapshots: list[Snapshot] = []
        self._afresh: set[str] = set()  # fingerprints

    def dry_run(self) -> int:
        campaign = self._campaign
        campaign.check_variables(self._selected)
        revisions = ask_clones(campaign, self._console.warn, self._peek) if campaign.spec.source else [""]
        with contextlib.closing(Reader.open(campaign.folder.ledger)) as ledger:
            fingerprints, loader = (
                Fingerprints(campaign, self._inputs.read(), ledger),
                Loader(campaign, ledger),
            )
            _, lost = split_open_attempts(campaign, ledger)
            for scope in _scopes(fingerprints, revisions):
                self._targets.append(_Target(scope, loader.load(scope, campaign.cells, lost.values())))
        for target in self._targets:
            self._prepare(target, self._selected, loader)
            for cell in sorted(
                self._to_do(target, self._selected), key=lambda cell: (target.states[cell].tries, cell.index)
            ):
                print(printable(cell.id))
            rejected = f"; {len(target.rejected)} would only be judged again, and fail" * bool(
                target.rejected
            )
            print(f"{self._plan(target)}{target.at}{rejected}; nothing was run")
        return Exit.PASSED

    async def _peek(self, clones: dict[str, Clone]) -> list[str]:
        newest = {name: await clone.peek() for name, clone in clones.items()}
        return _revisions(
            make_revision(newest), [await clones[""].peek_at(each) for each in self._options.at]
        )

    def run(self) -> int:
        self._snapshots.append(
            self._inputs.read(most=math.inf if self._options.at or self._campaign.listers else _QUICK_INPUTS)
        )
        try:
            execute(self._campaign, self._selected, self._console, self._sweeps)
        except Stop:
            self._summarise()
            raise
        self._summarise()
        if paths := self._changed_inputs():
            named = ", ".join(paths[:20]) + f" and {len(paths) - 20} more" * (len(paths) > 20)
            raise CampaignError(f"inputs changed during the sweep: {named}; run again to use the new ones")
        if self._exit is Exit.FAILED:
            self._console.say("What is missing is spent, or needs a spent cell: see --retry-failed.")
        return self._exit

    async def _sweeps(self, ledger: Ledger, tasks: Tasks, trash: Trash, backends: Backends) -> None:
        campaign, options = self._campaign, self._options
        self._ledger, self._supervisors, self._loader = ledger, backends.supervisors, Loader(campaign, ledger)
        notifier = Notifier(campaign, ledger, tasks, backends.supervisors)
        notifier.follows_cells = not options.at
        self._emit = emitter(self._console, notifier.handle)
        sources = self._sources = Sources(campaign, trash, backends.supervisors, self._emit)
        revisions = _revisions(await sources.newest(), [await sources.resolve(each) for each in options.at])
        kind = "at" if options.at else "run"
        new_pipeline = partial(Pipeline, kind, campaign, ledger, tasks, trash, backends, self._emit)
        self._pipeline = new_pipeline()
        await self._load(revisions)
        slow = self._snapshots[0].unread
        cells = await self._read_slow_inputs(slow) if slow else self._selected
        self._inputs.remember()
        self._record(cells)
        while True:
            if campaign.listers:
                await self._list()
                cells = self._selected
            await ledger.committed()
            for target in self._targets:
                self._emit(Noted(f"{self._plan(target)}{target.at}"))
            await self._sweep(cells, [self._to_do(target, cells) for target in self._targets])
            await self._expand()  # a lister whose folder a dependant wanted has run again
            await self._snapshots[-1].compare({cell.job for cell in self._selected})
            if self._changed_inputs() or not options.until_settled or self._exit is not Exit.TRY_AGAIN:
                break
            self._pipeline, cells = new_pipeline(), self._selected
            for target in self._targets:
                target.rejected.clear()
        if campaign.spec.source:
            cleaner = Cleaner(campaign, ledger, trash, self._pipeline)
            await cleaner.retire(self._targets[0].scope.fingerprints, lambda other, _: other not in revisions)
            cleaner.drop_checkouts(but=revisions)
        summary = "; ".join(f"{self._plan(target)}{target.at}" for target in self._targets)
        await notifier.finish("run", summary, Exit.CANNOT_GO_ON if self._changed_inputs() else self._exit)

    async def _list(self) -> None:
        """Run the listers and their needs, and make cells of what they print. Of several commits, the last lists."""
        campaign, target = self._campaign, self._targets[-1]
        listers = [cell for cell in self._selected if cell.is_lister]
        for lister in listers:
            # Its command may read what no fingerprint covers, so it runs again whenever that takes no build.
            is_cheap = all(has_folder(campaign, need, target.states[need]) for need in needed_by(lister))
            if is_cheap or not self._ledger.holds_listing(campaign, lister, target.scope):
                forget_passes(target.states[lister])
        cells = campaign.with_needs(listers)
        if to_do := self._to_do(target, cells):
            await self._sweep(
                cells, [to_do if each is target else [] for each in self._targets], cleans=False
            )
            target.rejected.update(cell for cell in to_do if target.states[cell].reason)
        await self._expand()

    async def _expand(self) -> None:
        campaign = self._campaign
        if campaign.is_expanded_from(self._ledger.lists):
            return
        await self._ledger.committed()
        known = {cell.id for cell in self._selected}
        rejected = [{cell.id for cell in target.rejected} for target in self._targets]
        revisions, self._targets = [target.scope.revision for target in self._targets], []
        campaign.expand(self._ledger.lists)
        self._selected = campaign.with_needs(campaign.matching(self._options.select))
        campaign.check_variables(self._selected)
        await self._load(revisions)
        for target, ids in zip(self._targets, rejected, strict=True):
            target.rejected.update(cell for cell in self._selected if cell.id in ids)
        self._record([cell for cell in self._selected if cell.id not in known])

    async def _sweep(
        self, cells: Sequence[Cell], to_do: Sequence[Sequence[Cell]], cleans: bool = True
    ) -> None:
        """`to_do` is by target."""
        for target, own in zip(self._targets, to_do, strict=True):
            if own or any(target.states[cell].folder != Folder.GONE for cell in cells):
                await self._sources.check_out(target.scope.revision)
        # Others' jobs are left to a sweep that wants them, unless they hold slots that this one is to use.
        if jobs := self._pipeline.adoptable(self._targets[0].scope.fingerprints, self._afresh):
            jobs = await self._await_users(jobs, to_do)
            chosen = set(cells)
            used = {name for own in to_do for cell in own for name in (cell.partition, cell.build_partition)}
            jobs = [(work, each) for work, each in jobs if work.cell in chosen or each.partition in used]
        self._begin(cells, to_do, jobs, cleans)
        await self._pipeline.drained()

    async def _await_users(
        self, jobs: list[tuple[Work, Attempt]], to_do: Sequence[Sequence[Cell]]
    ) -> list[tuple[Work, Attempt]]:
        """Wait for the jobs of other cells that use a folder which is to be made again. Returns the rest."""
        remade = {
            each.states[cell].fingerprint
            for each, own in zip(self._targets, to_do, strict=True)
            for cell in own
        }
        users = {
            attempt.id: (work, attempt)
            for work, attempt in jobs
            if attempt.fingerprint not in remade
            and remade.intersection(map(work.scope.fingerprint, needed_by(work.cell)))
        }
        if users:
            self._emit(Noted(f"Waiting for {counted(len(users), 'job')} whose needs are to be built again"))
            self._begin([], [[] for _ in to_do], list(users.values()), cleans=False)
            await self._pipeline.drained()
        return [job for job in jobs if job[1].id not in users]

    def _begin(
        self,
        cells: Sequence[Cell],
        to_do: Sequence[Sequence[Cell]],
        jobs: Sequence[tuple[Work, Attempt]],
        cleans: bool = True,
    ) -> None:
        sweeps = {
            target.scope.revision: Sweep(
                self._ledger, self._pipeline, self._emit, target.scope, target.states, own, cleans
            )
            for target, own in zip(self._targets, to_do, strict=True)
        }
        self._pipeline.interleave(work for sweep in sweeps.values() for work in sweep.works)
        first = next(iter(sweeps.values()))
        for sweep in sweeps.values():
            sweep.begin(cells, [job for job in jobs if sweeps.get(job[1].revision, first) is sweep])

    async def _read_slow_inputs(self, slow: set[str]) -> list[Cell]:
        """Cells that have nothing to do with those jobs start meanwhile. Returns the rest."""
        waiting = self._campaign.connected(slow)
        early = [cell for cell in self._selected if cell.job not in waiting]
        if self._ledger.open_attempts():  # which cells those are cannot be told yet
            early = []
        self._emit(Noted(f"Reading the inputs of {', '.join(sorted(slow))}"))
        (target,) = self._targets
        begun = {cell: target.states[cell] for cell in early}
        if early:
            self._record(early)
            await self._sources.check_out(target.scope.revision)
            self._begin(early, [self._to_do(target, early)], ())
        self._snapshots.append(await asyncio.to_thread(self._inputs.read))
        await self._load([target.scope.revision])
        self._targets[0].states |= begun
        return [cell for cell in self._selected if cell.job in waiting] if early else self._selected

    async def _load(self, revisions: Sequence[str]) -> None:
        """The cells' states at these revisions, under the inputs as they were last read."""
        loader, targets = self._loader, []
        for scope in _scopes(self._ledger.fingerprints(self._campaign, self._snapshots[-1]), revisions):
            states = loader.stored(scope, self._campaign.cells)
            await asyncio.gather(*(self._read_again(*each) for each in loader.runs_to_judge(scope, states)))
            targets.append(_Target(scope, loader.judge(scope, states)))
        self._targets = targets

    async def _read_again(self, cell: Cell, attempt: Attempt) -> None:
        """The loader would do this itself, but a slow pattern would then keep a stop waiting."""
        readings = self._loader.readings
        if arguments := readings.to_read(cell, attempt):
            with contextlib.suppress(FileNotFoundError):
                readings.found[attempt.id] = await self._supervisors.call(output.read, *arguments)

    def _record(self, cells: Sequence[Cell]) -> None:
        """Save what has become of these cells before anything runs."""
        for target in self._targets:
            self._ledger.save(*self._prepare(target, cells, self._loader))
            self._afresh.update(target.states[cell].fingerprint for cell in cells if self._options.fresh)
            again = [cell for cell in cells if target.states[cell].fingerprint in self._loader.judged_again]
            if again and not self._options.fresh:
                failing = f": {len(target.rejected)} failed, and the next sweep runs those" * bool(
                    target.rejected
                )
                self._emit(
                    Noted(
                        f"Judged {counted(len(again), 'cell')} again from the stored runs{target.at}{failing}"
                    )
                )
            for cell in again:
                if cell in target.rejected or has_passed(cell, target.states[cell]):
                    self._emit(CellConcluded(cell, target.states[cell]))
            for cell in cells if target.scope.revision and target.scope.shown else ():
                # A branch may have gone back to a commit at which there is nothing left to do.
                state = target.states[cell]
                if self._options.at or (state.attempt and self._ledger.row(cell).revision != state.revision):
                    self._ledger.note(Work(cell, target.scope, state))

    def _prepare(self, target: _Target, cells: Sequence[Cell], loader: Loader) -> list[CellState]:
        """Apply --fresh and --retry-failed. Returns the states that differ from the ledger's."""
        changed = []
        for cell in cells:
            state = target.states[cell]
            if self._options.fresh and (state.attempt or state.folder != Folder.GONE):
                start_over(state)
            elif self._options.retry_failed and (state.reason or state.tries):
                forget_tries(state)
            elif state.fingerprint not in loader.judged_again:
                continue
            elif state.fingerprint in loader.rejected:
                target.rejected.add(cell)
            changed.append(state)
        return changed

    def _plan(self, target: _Target) -> Plan:
        return make_plan(self._campaign, self._selected, target.states)

    def _to_do(self, target: _Target, cells: Sequence[Cell]) -> list[Cell]:
        return make_plan(self._campaign, cells, target.states, target.rejected).to_do

    @property
    def _exit(self) -> Exit:
        return max(self._plan(target).exit for target in self._targets)

    def _changed_inputs(self) -> list[str]:
        return sorted({path for each in self._snapshots for paths in each.changed.values() for path in paths})

    def _summarise(self) -> None:
        for target in self._targets:
            self._summarise_one(target)

    def _summarise_one(self, target: _Target) -> None:
        console, folder = self._console, self._campaign.folder
        statuses = assess(sorted(self._selected, key=lambda cell: cell.index), self._selected, target.states)
        statuses = [status for status in statuses if status.is_shown]
        failures = [status for status in statuses if status.state in (State.FAILED, State.SPENT)]
        if not console.table(statuses) and failures:
            console.say("")
        for status in failures[:_MOST_FAILURES]:
            console.say(f"{status.state:8}  {status.cell.id}  {status.note}", status.state)
            if attempt := status.stored.attempt:
                for log in folder.logs(attempt):
                    if Path(log).exists():
                        console.say(f"{'':10}{log}")
        if len(failures) > _MOST_FAILURES:
            console.say(f"and {len(failures) - _MOST_FAILURES} more, which `outlast status` lists")
        failed = sum(status.state is State.FAILED for status in failures)
        at = target.at * bool(self._options.at)
        skipped = sum(status.state is State.SKIPPED for status in statuses)
        notes = [f"{failed} failed, with tries left"] * bool(failed) + [
            f"{skipped} of those done skipped"
        ] * bool(skipped)
        said = f" ({'; '.join(notes)})" * bool(notes)
        console.say(f"{self._plan(target)}{said}{at}")


def _revisions(newest: str, commits: Sequence[str]) -> list[str]:
    """Companions stay at their newest commits."""
    return [make_revision(commits_of(newest) | {"": commit}) for commit in dict.fromkeys(commits)] or [newest]


def _scopes(fingerprints: Fingerprints, revisions: Sequence[str]) -> list[Scope]:
    return [Scope(fingerprints, revision, shown=revision == revisions[-1]) for revision in revisions]
