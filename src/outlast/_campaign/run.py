"""`outlast run`."""

import asyncio
import contextlib
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from outlast._campaign import standing as standings
from outlast._campaign.campaign import Campaign
from outlast._campaign.cells import Cell
from outlast._campaign.console import Console
from outlast._campaign.errors import CampaignError, Exit, Stop
from outlast._campaign.fingerprints import Fingerprints
from outlast._campaign.inputs import Digests, Inputs, changes
from outlast._campaign.keepers import Keepers
from outlast._campaign.pipeline import Pipeline
from outlast._campaign.plan import Plan, load_standings, make_plan
from outlast._campaign.retire import retire
from outlast._campaign.runner import Runner, execute
from outlast._campaign.source import Sources, clones
from outlast._campaign.standing import State
from outlast._campaign.status import assess, split_open_attempts
from outlast._campaign.sweep import Sweep
from outlast._campaign.words import printable
from outlast._campaign.work import Scope
from outlast._ledger.campaign.reader import Reader
from outlast._ledger.campaign.rows import Standing, commit_of, make_revision

_WATCH_EVERY = 30.0  # seconds between looks at the inputs
_MOST_FAILURES = 100


@dataclass(frozen=True)
class Options:
    select: Sequence[str] = ()
    retry_failed: bool = False
    fresh: bool = False
    until_settled: bool = False


class Run:
    def __init__(self, campaign: Campaign, options: Options, console: Console) -> None:
        self._campaign = campaign
        self._options = options
        self._console = console
        self._selected = campaign.with_needs(campaign.matching(options.select))
        self._standings: list[Standing] = []
        self._inputs = Inputs(campaign)
        campaign.check_variables(self._selected)
        self._digests = self._inputs.read()
        self._unchanged_at = time.time()
        self._changed: dict[str, set[str]] = {}

    def dry_run(self) -> int:
        campaign = self._campaign
        revision = asyncio.run(_peek(campaign)) if campaign.spec.source else ""
        with contextlib.closing(Reader.open(campaign.folder.ledger)) as ledger:
            self._load(ledger, revision)
            _, lost = split_open_attempts(campaign, ledger)
        by_fingerprint = {each.fingerprint: each for each in self._standings} if lost else {}
        for attempt in lost.values():
            if standing := by_fingerprint.get(attempt.fingerprint):
                standings.count_lost(standing, attempt)
        self._forget()
        plan = self._plan()
        for cell in sorted(plan.to_do, key=lambda cell: (self._standings[cell.index].tries, cell.index)):
            print(printable(cell.id))
        self._console.say(f"{plan}{_at(revision)}; nothing was run")
        return Exit.PASSED

    def run(self) -> int:
        try:
            execute(self._campaign, self._console, self._sweeps)
        except Stop:
            self._summarise()
            raise
        plan = self._summarise()
        if self._changed:
            paths = sorted(set().union(*self._changed.values()))
            named = ", ".join(paths[:20]) + f" and {len(paths) - 20} more" * (len(paths) > 20)
            raise CampaignError(
                f"inputs changed during the sweep: {named}; run again for results of the new ones"
            )
        if plan.exit is Exit.FAILED:
            self._console.say(
                "What is missing is spent, or needs a spent cell. --retry-failed gives it new tries."
            )
        return plan.exit

    async def _sweeps(self, runner: Runner) -> None:
        runner.check_ready(self._selected)
        self._inputs.remember()
        sources = Sources(runner)
        scope = self._load(runner.ledger, await sources.newest())
        runner.save(*self._forget())
        afresh = {self._standings[cell.index].fingerprint for cell in self._selected if self._options.fresh}
        if self._inputs.declared:
            runner.spawn(self._watch_inputs(runner))
        while True:
            await runner.committed()
            pipeline = Pipeline(runner, "run")
            adopted = pipeline.adoptable(scope.fingerprints, afresh)
            plan = self._plan()
            self._console.say(f"{plan}{_at(scope.revision)}")
            if plan.to_do:
                await sources.check_out(scope.revision)
            try:
                await Sweep(runner, pipeline, scope, self._standings).run(plan, self._selected, adopted)
                await self._look_at_inputs(runner)
            finally:
                self._distrust(runner)
            if self._changed or not self._options.until_settled or not self._plan().to_do:
                break
        if scope.revision:
            await retire(runner, pipeline, scope.fingerprints, lambda revision, _: revision != scope.revision)
            sources.drop_checkouts(but=[scope.revision])

    def _load(self, ledger: Reader, revision: str) -> Scope:
        scope = Scope(Fingerprints(self._campaign, self._digests), revision)
        self._standings = load_standings(self._campaign, ledger, scope)
        return scope

    def _plan(self) -> Plan:
        return make_plan(self._campaign, self._selected, self._standings)

    def _forget(self) -> list[Standing]:
        """Apply --fresh and --retry-failed. Returns the standings that the ledger has and that changed."""
        changed = []
        for standing in (self._standings[cell.index] for cell in self._selected):
            if self._options.fresh and standing != Standing(
                standing.fingerprint, standing.cell, standing.revision
            ):
                standings.start_over(standing)
                changed.append(standing)
            elif self._options.retry_failed and standing.reason:
                standings.forget_tries(standing)
                changed.append(standing)
        return changed

    # Inputs that change under a sweep

    async def _watch_inputs(self, runner: Runner) -> None:
        pause = _WATCH_EVERY
        while not self._changed:
            await asyncio.sleep(pause)
            start = time.monotonic()
            await self._look_at_inputs(runner)
            pause = max(_WATCH_EVERY, 500 * (time.monotonic() - start))
        runner.warn(f"an input has changed: {min(min(paths) for paths in self._changed.values())}")

    async def _look_at_inputs(self, runner: Runner) -> None:
        if self._inputs.declared:
            now = time.time()
            self._compare(await asyncio.to_thread(self._inputs.read, strict=False), now)

    def _compare(self, digests: Digests, now: float) -> None:
        jobs = {cell.job for cell in self._selected}
        for job, paths in changes(self._digests, digests).items():
            if job in jobs:
                self._changed.setdefault(job, set()).update(paths)
        if not self._changed:
            self._unchanged_at = now

    def _distrust(self, runner: Runner) -> None:
        """What may have read the changed inputs must not pass for the old ones, should they come back."""
        if not self._changed:
            return
        runner.commit()
        jobs = set(self._changed)
        for cell in self._selected:
            if any(group.job in jobs for group in cell.needs):
                jobs.add(cell.job)
            if cell.job in jobs and self._ran_since_unchanged(runner, cell):
                standings.forget_passes(self._standings[cell.index])
                runner.save(self._standings[cell.index])

    def _ran_since_unchanged(self, runner: Runner, cell: Cell) -> bool:
        last = next(runner.ledger.latest_attempts(cell.id), None)
        if last is None or last.sweep != runner.sweep:
            return False
        return last.token is not None or last.started + (last.seconds or 0) + 1 >= self._unchanged_at

    # The end

    def _summarise(self) -> Plan:
        if not self._standings:  # stopped during the first fetch
            return Plan([], 0, 0, 0)
        console = self._console
        in_file_order = sorted(self._selected, key=lambda cell: cell.index)
        statuses = assess(in_file_order, self._selected, self._standings)
        console.table(statuses)
        failures = [status for status in statuses if status.state in (State.FAILED, State.SPENT)]
        for status in failures[:_MOST_FAILURES]:
            console.say(f"{status.state:8}  {status.cell.id}  {status.note}", status.state)
            if status.standing.attempt:
                console.say(f"{'':10}{self._campaign.folder.log(status.standing.attempt)}")
        if len(failures) > _MOST_FAILURES:
            console.say(f"and {len(failures) - _MOST_FAILURES} more, which `outlast status` lists")
        plan = self._plan()
        failed = sum(status.state is State.FAILED for status in failures)
        console.say(f"{plan}{f' ({failed} failed, with tries left)' * bool(failed)}")
        return plan


def _at(revision: str) -> str:
    return f", at commit {commit[:10]}" if (commit := commit_of(revision)) else ""


async def _peek(campaign: Campaign) -> str:
    with Path(os.devnull).open() as no_lock:
        keepers = Keepers(str(campaign.home), no_lock.fileno())
        try:
            return make_revision(
                {name: await clone.peek() for name, clone in clones(campaign, keepers).items()}
            )
        finally:
            await keepers.close()
