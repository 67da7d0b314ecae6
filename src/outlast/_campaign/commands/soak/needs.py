"""What must come before a turn of `soak`: the builds and tests that its cell needs, and the lists it comes from."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from outlast._campaign.config.cells import Cell
from outlast._campaign.engine.engine import Engine
from outlast._campaign.engine.work import Work
from outlast._campaign.state import cell_state

_SECOND_CHANCE = 300.0  # seconds before a need that failed at a commit is tried there again


@dataclass
class _Failure:
    """A need that failed. Each of its dependants is blocked once before any tries it again."""

    fingerprint: str
    at: float = field(default_factory=time.monotonic)
    blocked: set[Cell] = field(default_factory=set)


class Needs:
    def __init__(self, engine: Engine) -> None:
        self._campaign = engine.campaign
        self._plan = engine.plan
        self._failures: dict[Cell, _Failure] = {}

    async def make_turn(self, work: Work) -> Work | None:
        """Take a cell through its turn. Returns the need that blocked it, if one did."""
        if (tests := self._tests_due(work)) and (blocker := await self._make(tests, work.cell)):
            return blocker
        await self._make([work], work.cell)
        return work.blocker

    async def make_list(self, lister: Work, asker: Cell) -> Work | None:
        """Run a lister for the sake of `asker`. Returns it, or a need of it, if that failed."""
        cell_state.forget_passes(lister.state)
        return await self._make([lister], asker)

    def _tests_due(self, turn: Work) -> list[Work]:
        """The needed cells with a `run` that have not passed since this cell last ran."""
        due = []
        for cell in self._campaign.with_needs([turn.cell]):
            if cell.spec.run and cell is not turn.cell and not self._plan.has(cell, turn.scope):
                test = self._plan.work(cell, turn.scope, turn.rank)
                if not test.passed or (test.state.attempt or 0) < (turn.state.attempt or 0):
                    test.begin_turn(keep_build=True)
                    due.append(test)
        return due

    async def _make(self, wanted: Sequence[Work], asker: Cell) -> Work | None:
        """Make these works and what they lack. Returns the first work that failed."""
        works = self._plan.with_missing_needs(wanted)
        failed = [work for work in works if self._has_just_failed(work, asker)]

        def remember(work: Work) -> None:
            if work.state.reason and not work.blocker and work not in failed and work.cell is not asker:
                self._failures[work.cell] = _Failure(work.state.fingerprint)

        await self._plan.make(works, remember, failed)
        culprits = [work.blocker or work for work in works if not work.passed]
        for culprit in culprits:
            if failure := self._failures.get(culprit.cell):
                failure.blocked.add(asker)
        return next(iter(culprits), None)

    def _has_just_failed(self, work: Work, asker: Cell) -> bool:
        failure = self._failures.get(work.cell)
        if failure is None or failure.fingerprint != work.state.fingerprint or not work.state.reason:
            return False
        # A failure may be the machine's, and without a source no new commit will ever come to mend it.
        is_recent = bool(work.scope.revision) and time.monotonic() - failure.at <= _SECOND_CHANCE
        return is_recent or asker not in failure.blocked
