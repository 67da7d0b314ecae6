"""A bisection's runs of one cell, one at a time and at any commit."""

from collections import deque

from outlast._analysis.bisection import Inconclusive
from outlast._analysis.commit_tests import RunFailed, Values
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Scope
from outlast._campaign.engine.engine import Engine
from outlast._campaign.engine.source import GitError
from outlast._campaign.engine.work import Work
from outlast._campaign.state.cell_state import fail_unstarted, forget_tries, is_skipped, start_over
from outlast._campaign.state.history import is_conclusive
from outlast._campaign.state.loading import latest_set
from outlast._ledger.campaign.rows import Bisection, commits_of, make_revision

_TRIES_WHEN_LOST = 3


class Trials:
    """The runs that an interrupted bisection has made are handed out first, in their order."""

    def __init__(self, engine: Engine, row: Bisection, cell: Cell, rank: int, in_use: set[str]) -> None:
        """`in_use` holds the revisions whose folders are wanted. Each run adds its own."""
        self._engine, self._ledger, self._plan = engine, engine.ledger, engine.plan
        self._fingerprints, self._readings = engine.fingerprints, engine.loader.readings
        self._row, self._cell, self._rank, self.in_use = row, cell, rank, in_use
        self._stored: dict[str, deque[Values]] = {}  # by commit
        self._warmed: dict[str, int] = {}

    def revision(self, commit: str) -> str:
        return make_revision(commits_of(self._row.bad) | {"": commit})

    async def run(self, commit: str) -> Values:
        if commit not in self._stored:
            self._stored[commit] = await self._from_before(commit)
        if stored := self._stored[commit]:
            return stored.popleft()
        work = self._work(commit)
        state = work.state
        if not (state.reason or is_skipped(state)) or state.outcome == "lost":
            await self._make(work, commit)
        if is_skipped(state):
            raise RunFailed(commit, "it was skipped", conclusive=False)
        if not work.passed:
            raise RunFailed(commit, state.reason or "it was cancelled", is_conclusive(self._cell, state))
        attempts = self._ledger.latest_attempts(self._cell.id, state.fingerprint)
        return self._readings.values(self._cell, next(each for each in attempts if each.id == state.attempt))

    def forget(self) -> None:
        """The next bisection may follow a mended machine or a rarer failure, so it judges for itself."""
        for commit in self._stored:
            start_over(state := self._work(commit).state)
            self._ledger.save(state)

    def _scope(self, commit: str) -> Scope:
        return Scope(self._fingerprints, self.revision(commit), trial=True)

    def _work(self, commit: str) -> Work:
        work = self._plan.work(self._cell, self._scope(commit), self._rank)
        work.repeats = work.state.passes + 1
        return work

    async def _from_before(self, commit: str) -> deque[Values]:
        await self._plan.wait_for(self._cell, self._scope(commit))
        state = self._work(commit).state
        runs = latest_set(self._ledger, state)[: state.passes]
        if runs and runs[0].started < self._row.started:  # of another bisection, which was given up
            start_over(state)
            self._ledger.save(state)
            return deque()
        if not self._cell.spec.run:
            return deque([{}] * state.passes)
        return deque(self._readings.values(self._cell, each) for each in runs)

    async def _make(self, work: Work, commit: str) -> None:
        revision, state = work.scope.revision, work.state
        work.warmed = self._warmed.get(commit, 0) if revision in self.in_use else 0
        self.in_use.add(revision)
        try:
            await self._engine.sources.check_out(revision)
        except GitError as error:
            raise RunFailed(commit, str(error), conclusive=False) from None
        for _ in range(_TRIES_WHEN_LOST):
            forget_tries(state)
            await self._plan.make(self._plan.with_missing_needs([work]))
            if need := work.blocker:
                fail_unstarted(state, f"needs {need.cell.id}: {need.state.reason}", need.state.outcome)
                self._ledger.save(state)
            if state.outcome != "lost":
                break
        self._warmed[commit] = work.warmed
        if self._fingerprints.inputs.changed:
            raise Inconclusive("inputs changed during the bisection")
