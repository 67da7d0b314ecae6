"""Building one cell at one revision, needs first. `soak` and `bisect` work this way, a cell at a time."""

import asyncio
import time
from dataclasses import dataclass, field

from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Scope
from outlast._campaign.config.needs import needed_by
from outlast._campaign.engine.ledger import Ledger
from outlast._campaign.engine.pipeline import Pipeline
from outlast._campaign.engine.work import Work
from outlast._campaign.state.cell_state import forget_passes, has_folder
from outlast._campaign.state.loading import Loader
from outlast._ledger.campaign.rows import Attempt

_SECOND_CHANCE = 300.0  # seconds before a need that failed at a commit is tried there again


@dataclass
class _Failure:
    """A need that failed. Each of its dependants is blocked once before any tries it again."""

    culprit: Work
    at: float = field(default_factory=time.monotonic)
    blocked: set[Cell] = field(default_factory=set)


class OnDemandBuilder:
    """Builds a cell's needs when it asks for them, once for all who ask together."""

    def __init__(self, campaign: Campaign, ledger: Ledger, pipeline: Pipeline) -> None:
        self._campaign = campaign
        self._ledger = ledger
        self._pipeline = pipeline
        self._loader = Loader(campaign, ledger)
        self._under_way: dict[str, asyncio.Event] = {}  # by fingerprint
        self._failures: dict[Cell, _Failure] = {}

    def work(self, cell: Cell, scope: Scope, rank: int) -> Work:
        return Work(cell, scope, self._loader.load(scope, [cell])[cell], rank=rank)

    def adopt(self, work: Work, attempt: Attempt) -> asyncio.Event:
        """The event is set when the work has ended."""
        fingerprint = work.state.fingerprint
        ended = self._under_way[fingerprint] = asyncio.Event()
        work.on_end = lambda _: self._under_way.pop(fingerprint).set()
        self._pipeline.adopt(work, attempt, go_on=not work.scope.trial)
        return ended

    async def await_adopted(self, cell: Cell, scope: Scope) -> None:
        if ended := self._under_way.get(scope.fingerprint(cell)):
            await ended.wait()

    async def do(self, work: Work) -> None:
        ended = asyncio.Event()
        work.on_end = lambda _: ended.set()
        self._pipeline.start([work])
        await ended.wait()

    async def provide_needs(self, work: Work, asker: Cell) -> Work | None:
        """Returns a need that failed, if any did. `asker` is the cell for whose sake it all is built."""
        culprits = await asyncio.gather(*(self._provide(cell, work, asker) for cell in needed_by(work.cell)))
        return next(filter(None, culprits), None)

    async def list_values(self, lister: Cell, scope: Scope, rank: int, asker: Cell) -> Work | None:
        """Run a lister whose list the ledger lacks. Returns it, or a need, if that failed."""
        work = self.work(lister, scope, rank)
        if work.passed and work.state.fingerprint not in self._under_way:
            forget_passes(work.state)
            self._ledger.save(work.state)
        return await self._provide(lister, work, asker)

    async def _provide(self, cell: Cell, dependant: Work, asker: Cell) -> Work | None:
        scope = dependant.scope
        fingerprint = scope.fingerprint(cell)
        waited = False
        while ended := self._under_way.get(fingerprint):
            waited = True
            await ended.wait()
        work = self.work(cell, scope, dependant.rank)
        if work.passed and has_folder(self._campaign, cell, work.state):
            return None
        if failure := self._known_failure(work, asker, just_failed=waited):
            return failure.culprit
        self._under_way[fingerprint] = asyncio.Event()
        try:
            if culprit := await self.provide_needs(work, asker):
                self._ledger.note(work)
                return culprit
            forget_passes(work.state)
            await self.do(work)
            if work.state.reason and not scope.trial:
                self._failures[cell] = _Failure(work, blocked={asker})
            return None if work.passed else work
        finally:
            self._under_way.pop(fingerprint).set()

    def _known_failure(self, work: Work, asker: Cell, just_failed: bool) -> _Failure | None:
        failure = self._failures.get(work.cell)
        if failure is None or failure.culprit.state.fingerprint != work.state.fingerprint:
            return None
        # A failure may be the machine's, and without a source no new commit will ever come to mend it.
        age = time.monotonic() - failure.at
        if asker in failure.blocked and not just_failed and (age > _SECOND_CHANCE or not work.scope.revision):
            return None
        failure.blocked.add(asker)
        return failure
