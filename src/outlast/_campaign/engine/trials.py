"""A bisection's runs of one cell, one at a time and at any commit."""

from collections import deque
from dataclasses import dataclass, field

from outlast._analysis.bisection import Inconclusive
from outlast._analysis.commit_tests import RunFailed, Values
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Fingerprints, Scope
from outlast._campaign.engine.builder import OnDemandBuilder
from outlast._campaign.engine.ledger import Ledger
from outlast._campaign.engine.source import GitError, Sources
from outlast._campaign.engine.work import Work
from outlast._campaign.state.cell_state import forget_tries, is_skipped, start_over
from outlast._campaign.state.history import is_conclusive
from outlast._campaign.state.loading import latest_set
from outlast._campaign.state.readings import Readings
from outlast._ledger.campaign.rows import Bisection, commits_of, make_revision

_TRIES_WHEN_LOST = 3


@dataclass
class Trials:
    """The runs that an interrupted bisection has made are handed out first, in their order."""

    _row: Bisection
    _cell: Cell
    _fingerprints: Fingerprints
    _rank: int
    _ledger: Ledger
    _builder: OnDemandBuilder
    _sources: Sources
    _readings: Readings
    in_use: set[str]  # revisions whose folders are wanted; this adds to it
    _stored: dict[str, deque[Values]] = field(default_factory=dict)  # by commit
    _warmed: dict[str, int] = field(default_factory=dict)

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
        await self._ledger.committed()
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
        work = self._builder.work(self._cell, self._scope(commit), self._rank)
        work.repeats = work.state.passes + 1
        return work

    async def _from_before(self, commit: str) -> deque[Values]:
        await self._builder.await_adopted(self._cell, self._scope(commit))
        await self._ledger.committed()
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
            await self._sources.check_out(revision)
        except GitError as error:
            raise RunFailed(commit, str(error), conclusive=False) from None
        for _ in range(_TRIES_WHEN_LOST):
            forget_tries(state)
            if culprit := await self._builder.provide_needs(work, work.cell):
                state.reason = f"needs {culprit.cell.id}: {culprit.state.reason}"
                state.stage, state.outcome = None, culprit.state.outcome
                self._ledger.save(state)
            else:
                await self._builder.do(work)
            if state.outcome != "lost":
                break
        self._warmed[commit] = work.warmed
        if self._fingerprints.inputs.changed:
            raise Inconclusive("inputs changed during the bisection")
