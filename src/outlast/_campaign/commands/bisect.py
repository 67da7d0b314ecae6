"""`outlast bisect`: the first commit at which a cell fails."""

import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from enum import StrEnum

from outlast._campaign.backends.registry import Backends
from outlast._campaign.commands.runner import emitter, execute
from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Fingerprints, Scope
from outlast._campaign.config.inputs import Inputs
from outlast._campaign.engine.builder import OnDemandBuilder
from outlast._campaign.engine.ledger import Ledger
from outlast._campaign.engine.pipeline import Pipeline
from outlast._campaign.engine.retire import Cleaner
from outlast._campaign.engine.source import GitError, Sources
from outlast._campaign.engine.tasks import Tasks
from outlast._campaign.engine.trash import Trash
from outlast._campaign.engine.work import Work
from outlast._campaign.events import CommitJudged, Emit, Noted
from outlast._campaign.state.cell_state import forget_tries, start_over
from outlast._campaign.state.history import is_conclusive, last_regression
from outlast._campaign.ui.console import Console
from outlast._ledger.campaign.rows import Bisection, CellState, commit_of, commits_of, make_revision
from outlast._system.errors import BadInput, Exit

_TRIES_WHEN_LOST = 3


class Verdict(StrEnum):
    GOOD = "good"
    BAD = "bad"
    UNTESTABLE = "untestable"


def open_bisection(ledger: Ledger, cell: Cell, good: str, bad: str) -> Bisection:
    """The unfinished one between these ends, or a new one."""
    for row in ledger.bisections():
        if (row.cell, row.good, row.bad, row.outcome) == (cell.id, good, bad, "running"):
            return row
    ledger.save(row := Bisection(ledger.next_id("bisections"), cell.id, good, bad, time.time()))
    return row


@dataclass
class Bisector:
    """Verdicts stay in the ledger until a bisection ends, so one that is interrupted just starts again."""

    _campaign: Campaign
    _ledger: Ledger
    _builder: OnDemandBuilder
    _sources: Sources
    _emit: Emit
    _tidy: Callable[[], Awaitable[None]]
    _judged: list[CellState] = field(default_factory=list)
    revision: str | None = None  # the one being tried

    async def bisect(
        self, row: Bisection, cell: Cell, fingerprints: Fingerprints, repeats: int, rank: int
    ) -> None:
        """Fills in the row's outcome, candidates and message."""

        async def test(commit: str) -> Verdict:
            scope = Scope(fingerprints, make_revision(commits_of(row.bad) | {"": commit}), trial=True)
            verdict, why = await self._test(cell, scope, repeats, rank)
            await self._ledger.committed()
            self._emit(CommitJudged(cell, commit, verdict, why))
            return verdict

        bad = commit_of(row.bad) or ""
        self._emit(Noted(f"Bisecting {cell.id} between {row.good[:10]} (good) and {bad[:10]} (bad)"))
        self._judged = []
        try:
            if not self._campaign.follows(row.bad):
                raise _Inconclusive("the companions are no longer those of the failing run")
            candidates = await self._search(row.good, bad, test)
        except (_Inconclusive, GitError) as error:
            row.outcome, row.message = "failed", str(error)
        else:
            row.candidates = " ".join(candidates)
            if len(candidates) == 1:
                self._emit(Noted(await self._sources.clones[""].describe(candidates[0])))
                row.outcome, row.message = "found", f"first bad commit: {row.candidates}"
            else:
                row.outcome = "range"
                row.message = f"untestable commits leave these as the first bad one: {row.candidates}"
        # The next bisection may follow a mended machine or a rarer failure, so it judges for itself.
        for state in self._judged:
            start_over(state)
        self._ledger.save(row, *self._judged)

    async def _search(self, good: str, bad: str, test: Callable[[str], Awaitable[Verdict]]) -> list[str]:
        clone = self._sources.clones[""]
        if good == bad:
            cause = "the cell fails only sometimes, or a companion broke it"
            raise _Inconclusive(f"both ends are one commit: {cause}")
        bases = await clone.merge_bases(good, bad)
        if not bases:
            raise _Inconclusive("the ends share no history")
        if bases == [bad]:
            raise _Inconclusive("the bad end is an ancestor of the good one")
        if (verdict := await test(bad)) is not Verdict.BAD:
            hint = "; if it fails only sometimes, raise --repeats" * (verdict is Verdict.GOOD)
            raise _Inconclusive(f"the ends do not check out: the bad one is {verdict}{hint}")
        # After a force-push or from another branch, the search starts where the two histories part.
        goods = list(dict.fromkeys([good, *bases]))
        for commit in goods:
            if (verdict := await test(commit)) is not Verdict.GOOD:
                which = "the good one" if commit == good else "their merge base"
                raise _Inconclusive(f"the ends do not check out: {which} is {verdict}")
        untestable: set[str] = set()
        while True:
            candidates = await clone.candidates(bad, goods)
            testable = [commit for commit in candidates if commit != bad and commit not in untestable]
            if not testable:
                return candidates
            commit = testable[0]
            if candidates[0] in untestable:
                # Its neighbours are likely to be broken too. The seed makes a restart take the same path.
                commit = testable[int(random.Random(len(untestable)).random() ** 2 * len(testable))]
            verdict = await test(commit)
            if verdict is Verdict.GOOD:
                goods.append(commit)
            elif verdict is Verdict.BAD:
                bad = commit
            else:
                untestable.add(commit)

    async def _test(self, cell: Cell, scope: Scope, repeats: int, rank: int) -> tuple[Verdict, str | None]:
        await self._builder.await_adopted(cell, scope)
        work = self._builder.work(cell, scope, rank)
        state = work.state
        work.repeats = repeats if cell.spec.run else 1
        if not work.passed and (not state.reason or state.outcome == "lost"):
            self.revision = scope.revision
            try:
                await self._sources.check_out(scope.revision)
                await self._run(work)
            except GitError as error:
                return Verdict.UNTESTABLE, str(error)
            finally:
                self.revision = None
            await self._tidy()
            if scope.fingerprints.inputs.changed:
                forget_tries(state)
                self._ledger.save(state)
                raise _Inconclusive("inputs changed during the bisection")
        self._judged.append(state)
        if work.passed:
            return Verdict.GOOD, None
        return Verdict.BAD if is_conclusive(cell, state) else Verdict.UNTESTABLE, state.reason

    async def _run(self, work: Work) -> None:
        state = work.state
        for _ in range(_TRIES_WHEN_LOST):
            forget_tries(state)
            if culprit := await self._builder.provide_needs(work, work.cell):
                state.reason = f"needs {culprit.cell.id}: {culprit.state.reason}"
                state.stage, state.outcome = None, culprit.state.outcome
                self._ledger.save(state)
            else:
                await self._builder.do(work)
            if state.outcome != "lost":
                return


class _Inconclusive(Exception):
    """The search cannot give an answer."""


def bisect(
    campaign: Campaign, console: Console, name: str, *, good: str | None, bad: str | None, repeats: int | None
) -> int:
    if not campaign.spec.source:
        raise BadInput(f"{campaign.file} has no [source], so there are no commits to bisect")
    cell = campaign.one(name)
    fingerprints = Fingerprints(campaign, Inputs(campaign).read())
    emit = emitter(console)

    async def main(ledger: Ledger, tasks: Tasks, trash: Trash, backends: Backends) -> Bisection:
        sources = Sources(campaign, trash, backends.supervisors, emit)
        row = open_bisection(ledger, cell, *await _ends(campaign, ledger, sources, cell, good, bad))
        pipeline = Pipeline("bisect", campaign, ledger, tasks, trash, backends, emit)
        builder = OnDemandBuilder(campaign, ledger, pipeline)
        cleaner = Cleaner(campaign, ledger, trash, pipeline)
        in_use = {each.revision for each in ledger.rows.values()}
        for work, attempt in pipeline.adoptable(fingerprints):
            if attempt.trial:
                await builder.adopt(work, attempt).wait()

        async def tidy() -> None:
            await cleaner.retire(fingerprints, lambda _, trial: trial)
            cleaner.drop_checkouts(but=in_use)

        bisector = Bisector(campaign, ledger, builder, sources, emit, tidy)
        await bisector.bisect(row, cell, fingerprints, repeats or cell.spec.repeats, 0)
        await pipeline.drained()
        return row

    row = execute(campaign, campaign.with_needs([cell]), console, main)
    console.say(row.message or "")
    return Exit.PASSED if row.outcome == "found" else Exit.FAILED


async def _ends(
    campaign: Campaign, ledger: Ledger, sources: Sources, cell: Cell, good: str | None, bad: str | None
) -> tuple[str, str]:
    """The good commit, and the bad revision."""
    regression = last_regression(cell, ledger.latest_attempts(cell.id))
    if regression is None and good is None:
        raise BadInput(f"the ledger has no pass of {cell.id} that a failure follows; give --good and --bad")
    good_revision, bad_revision = regression or ("", "")
    if good is not None or bad is not None or not campaign.follows(bad_revision):
        newest = commits_of(await sources.newest())
        known = commits_of(bad_revision)
        commits = {name: known.get(name, commit) for name, commit in newest.items()}
        bad_revision = make_revision(commits | ({"": await sources.resolve(bad)} if bad is not None else {}))
    return commit_of(good_revision) or "" if good is None else await sources.resolve(good), bad_revision
