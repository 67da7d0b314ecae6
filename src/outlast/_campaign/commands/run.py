"""`outlast run`."""

import asyncio
import contextlib
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from outlast._campaign.commands.runner import execute
from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Fingerprints, Scope
from outlast._campaign.config.inputs import Inputs, Snapshot
from outlast._campaign.config.needs import memberships, needed_by
from outlast._campaign.config.selection import falls_to
from outlast._campaign.engine.engine import Engine
from outlast._campaign.engine.source import Clone, ask_clones
from outlast._campaign.engine.sweep import Sweep
from outlast._campaign.engine.work import Work
from outlast._campaign.events import CellConcluded
from outlast._campaign.parsers import output
from outlast._campaign.state import cell_state
from outlast._campaign.state.cell_state import State
from outlast._campaign.state.loading import Loader, States
from outlast._campaign.state.status import CellStatus, assess, split_open_attempts
from outlast._campaign.state.to_do import ToDo, in_order, what_to_do
from outlast._campaign.ui.console import Console
from outlast._ledger.campaign.rows import Attempt, CellState, Folder, commit_of, commits_of, make_revision
from outlast._system.errors import BadInput, CampaignError, Exit, Stop
from outlast._system.quantities import Shard, counted, format_duration, some_of
from outlast._system.text import printable

_QUICK_INPUTS = 64 << 20  # bytes that are read before anything starts
_MOST_FAILURES = 100


@dataclass(frozen=True)
class Options:
    select: Sequence[str] = ()
    shard: Shard | None = None
    retry_failed: bool = False
    fresh: bool = False
    until_settled: bool = False
    at: Sequence[str] = ()


@dataclass
class _Target:
    """The campaign at one revision. Only --at makes several."""

    campaign: Campaign
    scope: Scope
    states: States
    rejected: set[Cell] = field(default_factory=set)  # had their try in this sweep, as by being judged again

    @property
    def at(self) -> str:
        return f", at commit {commit[:10]}" if (commit := commit_of(self.scope.revision)) else ""

    def outlook(self, cells: Sequence[Cell]) -> ToDo:
        """What a new sweep would find to do among these cells."""
        return what_to_do(self.campaign, cells, self.states)

    def to_do(self, cells: Sequence[Cell]) -> list[Cell]:
        """Those of the cells that this sweep has to do."""
        return what_to_do(self.campaign, cells, self.states, self.rejected).cells

    def apply(self, options: Options, cells: Sequence[Cell], loader: Loader) -> list[CellState]:
        """Apply --fresh and --retry-failed. Returns the states that differ from the ledger's."""
        changed = []
        for cell in cells:
            state = self.states[cell]
            if options.fresh and (state.attempt or state.folder != Folder.GONE):
                cell_state.start_over(state)
            elif options.retry_failed and (state.reason or state.tries):
                cell_state.forget_tries(state)
            elif state.fingerprint not in loader.changed:
                continue
            elif state.fingerprint in loader.rejected:
                self.rejected.add(cell)
            changed.append(state)
        return changed


def dry_run(campaign: Campaign, options: Options, console: Console) -> int:
    async def peek(clones: dict[str, Clone]) -> list[str]:
        newest = make_revision({name: await clone.peek() for name, clone in clones.items()})
        return _revisions(newest, [await clones[""].peek_at(each) for each in options.at])

    campaign.check_variables(selected := _select(campaign, options))
    for warning in campaign.idle_entries:
        console.warn(warning)
    revisions = ask_clones(campaign, console.warn, peek) if campaign.spec.source else [""]
    with campaign.read_ledger() as ledger:
        loader, (_, lost) = Loader(campaign, ledger), split_open_attempts(campaign, ledger)
        for scope in _scopes(Fingerprints(campaign, Inputs(campaign).read(), ledger), revisions):
            target = _Target(campaign, scope, loader.load(scope, campaign.cells, lost.values()))
            target.apply(options, selected, loader)
            for cell in in_order(target.to_do(selected), target.states, ledger):
                print(printable(cell.id))
            also = f"; {len(target.rejected)} would only be judged again, and fail" if target.rejected else ""
            print(f"{target.outlook(selected)}{target.at}{also}; nothing was run")
    return Exit.PASSED


def run(campaign: Campaign, options: Options, console: Console) -> int:
    selected, inputs = _select(campaign, options), Inputs(campaign)
    snapshot = inputs.read(most=math.inf if options.at or campaign.listers else _QUICK_INPUTS)
    runs: list[Run] = []

    async def main(engine: Engine) -> None:
        runs.append(Run(engine, options, inputs, snapshot))
        await runs[0].sweep_to_the_end()

    try:
        execute(campaign, selected, snapshot, console, main)
    except Stop:
        if runs:
            runs[0].summarise(console)
        raise
    runs[0].summarise(console)
    if paths := runs[0].changed_inputs():
        named = some_of(paths, 20)
        raise CampaignError(f"inputs changed during the sweep: {named}; run again to use the new ones")
    if (code := runs[0].exit) is Exit.FAILED:
        console.say("What is missing is spent, or needs a spent cell: see --retry-failed.")
    return code


def _select(campaign: Campaign, options: Options) -> list[Cell]:
    if options.at and not campaign.spec.source:
        raise BadInput(f"--at: {campaign.file} has no [source], so there are no commits to run at")
    cells = campaign.matching(options.select)
    if shard := options.shard:
        # A need runs wherever its dependants do, and every runner has to know the listed values.
        needed = memberships(campaign.with_needs(cells))
        listers = [cell for cell in campaign.with_needs(cells) if cell.is_lister]
        cells = list({*listers, *(cell for cell in cells if cell not in needed and falls_to(cell, shard))})
    return campaign.with_needs(cells)


class Run:
    """One `outlast run`: a sweep, or with --until-settled several."""

    def __init__(self, engine: Engine, options: Options, inputs: Inputs, snapshot: Snapshot) -> None:
        self._engine, self._campaign, self._ledger = engine, engine.campaign, engine.ledger
        self._options = options
        self._inputs, self._snapshots = inputs, [snapshot]
        self._selected = _select(engine.campaign, options)
        self._targets: list[_Target] = []
        self._afresh: set[str] = set()  # fingerprints

    async def sweep_to_the_end(self) -> None:
        engine, options, sources = self._engine, self._options, self._engine.sources
        revisions = _revisions(await sources.newest(), [await sources.resolve(each) for each in options.at])
        engine.begin_sweep(kind := "at" if options.at else "run")
        await self._load(revisions)
        slow = self._snapshots[0].unread
        cells = await self._read_slow_inputs(slow) if slow else self._selected
        self._inputs.remember()
        self._record(cells)
        while True:
            if self._campaign.listers:
                await self._list()
                cells = self._selected
            for target in self._targets:
                engine.note(f"{target.outlook(self._selected)}{target.at}")
            await self._sweep(cells, [target.to_do(cells) for target in self._targets])
            await self._expand()  # a lister whose folder a dependant wanted has run again
            await self._snapshots[-1].compare({cell.job for cell in self._selected})
            if self.changed_inputs() or not options.until_settled or self.exit is not Exit.TRY_AGAIN:
                break
            engine.begin_sweep(kind)
            cells = self._selected
            for target in self._targets:
                target.rejected.clear()
        self._note_if_idle()
        if self._campaign.spec.source:
            await engine.cleaner.retire(engine.fingerprints, lambda other, _: other not in revisions)
            engine.cleaner.drop_checkouts(but=revisions)
        summary = "; ".join(f"{target.outlook(self._selected)}{target.at}" for target in self._targets)
        code = Exit.CANNOT_GO_ON if self.changed_inputs() else self.exit
        await engine.notifier.finish("run", summary, code)

    async def _list(self) -> None:
        """Run the listers and their needs, and make cells of what they print. Of several commits, the last lists."""
        campaign, target = self._campaign, self._targets[-1]
        listers = [cell for cell in self._selected if cell.is_lister]
        for lister in listers:
            # Its command may read what no fingerprint covers, so it runs again whenever that takes no build.
            is_cheap = all(cell_state.has_folder(campaign, it, target.states[it]) for it in needed_by(lister))
            if is_cheap or not self._ledger.holds_listing(campaign, lister, target.scope):
                cell_state.forget_passes(target.states[lister])
        cells = campaign.with_needs(listers)
        if to_do := target.to_do(cells):
            await self._sweep(cells, [to_do if it is target else [] for it in self._targets], cleans=False)
            target.rejected.update(cell for cell in to_do if target.states[cell].reason)
        await self._expand()

    async def _expand(self) -> None:
        """Make the cells anew, if a lister has given other values."""
        campaign = self._campaign
        if campaign.is_expanded_from(self._ledger.lists):
            return
        known = {cell.id for cell in self._selected}
        rejected = [{cell.id for cell in target.rejected} for target in self._targets]
        revisions, self._targets = [target.scope.revision for target in self._targets], []
        warned = campaign.idle_entries
        campaign.expand(self._ledger.lists)
        for warning in campaign.idle_entries:
            if warning not in warned:
                self._engine.warn(warning)
        self._engine.refresh()
        self._selected = _select(campaign, self._options)
        campaign.check_variables(self._selected)
        await self._load(revisions)
        for target, ids in zip(self._targets, rejected, strict=True):
            target.rejected.update(cell for cell in self._selected if cell.id in ids)
        self._record([cell for cell in self._selected if cell.id not in known])

    async def _sweep(self, cells: Sequence[Cell], to_do: Sequence[list[Cell]], cleans: bool = True) -> None:
        """Make one sweep of these cells. `to_do` has a list for each target."""
        engine, by_target = self._engine, list(zip(self._targets, to_do, strict=True))
        for target, own in by_target:
            if own or any(target.states[cell].folder != Folder.GONE for cell in cells):
                await engine.sources.check_out(target.scope.revision)
        if jobs := engine.pipeline.adoptable(engine.fingerprints, self._afresh):
            # Other cells' jobs are left to a sweep that wants them, unless this one is to use their slots or folders.
            remade = {target.states[cell].fingerprint for target, own in by_target for cell in own}
            others = [work for work, job in jobs if job.fingerprint not in remade]
            users = [work for work in others if remade & work.needed_fingerprints(self._campaign.needed_jobs)]
            if users:
                engine.note(f"Waiting for {counted(len(users), 'job')} whose needs are to be built again")
            chosen = {*cells, *(work.cell for work in users)}
            used = {name for own in to_do for cell in own for name in (cell.partition, cell.build_partition)}
            jobs = [(work, job) for work, job in jobs if work.cell in chosen or job.partition in used]
        sweeps = {it.scope.revision: Sweep(engine, it.scope, it.states, own, cleans) for it, own in by_target}
        engine.pipeline.interleave(work for sweep in sweeps.values() for work in sweep.works.values())
        first = next(iter(sweeps.values()))
        for sweep in sweeps.values():
            sweep.begin(cells, [job for job in jobs if sweeps.get(job[1].revision, first) is sweep])
        await engine.pipeline.drained()

    async def _read_slow_inputs(self, slow: set[str]) -> list[Cell]:
        """Read these jobs' inputs, and meanwhile start the cells that are unrelated to them. Returns the rest."""
        engine, (target,), waiting = self._engine, self._targets, self._campaign.connected(slow)
        early = [cell for cell in self._selected if cell.job not in waiting]
        if self._ledger.open_attempts():  # which cells those are cannot be told yet
            early = []
        engine.note(f"Reading the inputs of {', '.join(sorted(slow))}")
        begun = {cell: target.states[cell] for cell in early}
        if early:
            self._record(early)
            await engine.sources.check_out(target.scope.revision)
            sweep = Sweep(engine, target.scope, target.states, target.to_do(early), cleans=True)
            engine.pipeline.interleave(sweep.works.values())
            sweep.begin(early, ())
        self._snapshots.append(await asyncio.to_thread(self._inputs.read))
        engine.refresh(self._snapshots[-1])
        await self._load([target.scope.revision])
        self._targets[0].states |= begun
        return [cell for cell in self._selected if cell.job in waiting] if early else self._selected

    async def _load(self, revisions: Sequence[str]) -> None:
        """Load the cells' states at these revisions, under the inputs as they were last read."""
        loader, targets = self._engine.loader, []
        for scope in _scopes(self._engine.fingerprints, revisions):
            states = loader.stored(scope, self._campaign.cells)
            await asyncio.gather(*(self._read_again(*each) for each in loader.runs_to_judge(scope, states)))
            targets.append(_Target(self._campaign, scope, loader.judge(scope, states)))
        self._targets = targets

    async def _read_again(self, cell: Cell, attempt: Attempt) -> None:
        """Have a supervisor read a stored run's output. In the loader, a slow pattern would keep a stop waiting."""
        readings = self._engine.loader.readings
        if arguments := readings.to_read(cell, attempt, thorough=True):
            with contextlib.suppress(FileNotFoundError):
                readings.found[attempt.id] = await self._engine.supervisors.call(output.read, *arguments)

    def _record(self, cells: Sequence[Cell]) -> None:
        """Save what has become of these cells before anything runs."""
        engine, ledger, options = self._engine, self._ledger, self._options
        for target in self._targets:
            ledger.save(*target.apply(options, cells, engine.loader))
            if target.scope.revision and not (options.at or options.fresh or options.retry_failed):
                self._carry_tries(target, cells)
            again = [cell for cell in cells if target.states[cell].fingerprint in engine.loader.judged_again]
            if options.fresh:
                self._afresh.update(target.states[cell].fingerprint for cell in cells)
            elif again:
                note = f"Judged {counted(len(again), 'cell')} again from the stored runs{target.at}"
                if target.rejected:
                    note += f": {len(target.rejected)} failed, and the next sweep runs those"
                engine.note(note)
            for cell in again:
                if cell in target.rejected or cell_state.has_passed(cell, target.states[cell]):
                    engine.emit(CellConcluded(cell, target.states[cell]))
            if target.scope.revision and target.scope.shown:
                for cell in cells:
                    # A branch may have gone back to a commit at which there is nothing left to do.
                    state = target.states[cell]
                    if options.at or (state.attempt and ledger.row(cell).revision != state.revision):
                        ledger.note(Work(cell, target.scope, state))

    def _carry_tries(self, target: _Target, cells: Sequence[Cell]) -> None:
        """Count a failing cell's tries across commits, or a loop that restarts sweeps would never end."""
        rows, fingerprints = self._ledger.rows, target.scope.fingerprints
        new = [cell for cell in cells if cell.id in rows and target.states[cell].attempt is None]
        before = {cell: fingerprints.of(cell, rows[cell.id].revision) for cell in new}
        states = self._ledger.cell_states(list(before.values()))
        for cell, fingerprint in before.items():
            if (earlier := states.get(fingerprint)) and earlier.tries:
                cell_state.carry_tries(cell.spec, target.states[cell], earlier.tries)
                self._ledger.save(target.states[cell])

    def _note_if_idle(self) -> None:
        """Say so if every pass is an earlier sweep's."""
        states = [it.states[cell] for it in self._targets for cell in self._selected if not cell.is_lister]
        if self._engine.notifier.has_run or not states:
            return
        note = "Nothing ran"
        if passes := [state.attempt for state in states if state.attempt and state.outcome == "passed"]:
            seconds = (time.time() - self._ledger.started(it) for it in (max(passes), min(passes)))
            ages = (format_duration(max(1, int(each))) for each in seconds)
            age = " to ".join(dict.fromkeys(ages))
            note += f": the passes are {age} old, and --fresh would run them again"
        self._engine.note(note)

    @property
    def exit(self) -> Exit:
        return max(target.outlook(self._selected).exit for target in self._targets)

    def changed_inputs(self) -> list[str]:
        return sorted({path for each in self._snapshots for paths in each.changed.values() for path in paths})

    def summarise(self, console: Console) -> None:
        for target in self._targets:
            statuses = assess(sorted(self._selected, key=lambda it: it.index), self._selected, target.states)
            statuses = [status for status in statuses if status.is_shown]
            failures = [status for status in statuses if status.state in (State.FAILED, State.SPENT)]
            has_table = console.table(statuses)
            if not has_table and failures:
                console.say("")
            for status in console.first_of(failures, _MOST_FAILURES, "status"):
                console.say(f"{status.state:8}  {status.cell.id}  {status.note}", status.state)
                if attempt := status.stored.attempt:
                    for log in self._campaign.folder.logs(attempt):
                        if Path(log).exists():
                            console.say(f"{'':10}{log}")
            console.slow_nodes(statuses)
            if not has_table:
                for status in console.first_of(
                    list(filter(_is_misleading, statuses)), _MOST_FAILURES, "status"
                ):
                    console.say(f"{status.state:8}  {status.cell.id}  {status.note}", status.state)
            notes = []
            if failed := sum(status.state is State.FAILED for status in failures):
                notes.append(f"{failed} failed, with tries left")
            if skipped := sum(status.state is State.SKIPPED for status in statuses):
                notes.append(f"{skipped} of those done skipped")
            said = f" ({'; '.join(notes)})" if notes else ""
            console.say(f"{target.outlook(self._selected)}{said}{target.at if self._options.at else ''}")


def _is_misleading(status: CellStatus) -> bool:
    """Whether the cell is done, but the user may take it for more than it is."""
    is_skipped = status.state is State.SKIPPED and status.reason
    return bool(is_skipped or status.passed_unexpectedly or status.unmet_references)


def _revisions(newest: str, commits: Sequence[str]) -> list[str]:
    """A revision for each commit, with the companions at their newest. With no commits, the newest revision."""
    return [make_revision(commits_of(newest) | {"": commit}) for commit in dict.fromkeys(commits)] or [newest]


def _scopes(fingerprints: Fingerprints, revisions: Sequence[str]) -> list[Scope]:
    return [Scope(fingerprints, revision, shown=revision == revisions[-1]) for revision in revisions]
