"""A soak's bisections: those that its turns call for, and those that `outlast bisect` asks of it."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from outlast._campaign.commands import bisect, requests
from outlast._campaign.commands.soak.revisions import Revisions
from outlast._campaign.config.cells import Cell
from outlast._campaign.engine.engine import Engine
from outlast._campaign.engine.work import Work
from outlast._campaign.state.history import last_regression
from outlast._campaign.state.steps import Move
from outlast._ledger.campaign.rows import Bisection, Change, commit_of
from outlast._system.errors import BadInput, CampaignError


class Bisections:
    def __init__(self, engine: Engine, revisions: Revisions) -> None:
        self.occupied: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by cell id; turns take it too
        self._engine, self._ledger = engine, engine.ledger
        self._bisector = bisect.Bisector(engine, partial(revisions.tidy, force=True), revisions.of_bisection)
        self._bisecting = asyncio.Lock()
        self._begun: set[int] = set()
        self._considered: dict[Cell, str] = {}  # the revision of each cell's last failure

    def after_turn(
        self, cell: Cell, failed: Work | None, changes: Sequence[Change]
    ) -> tuple[Cell, Bisection] | None:
        if failed and (row := self._of_failure(failed)):
            return failed.cell, row
        # Metrics that step together have most likely one cause, which the largest step shows soonest.
        for change in sorted(changes, key=lambda change: -abs(Move.of(change).ratio - 1)):
            good = commit_of(change.before)
            if good and good != commit_of(change.since) and Move.of(change).is_worse(cell.spec):
                return cell, bisect.open_bisection(self._ledger, cell, good, change.since, change.metric)
        return None

    def _of_failure(self, failed: Work) -> Bisection | None:
        """A new bisection, if the cell has turned red and nobody has bisected that."""
        cell, revision, ledger = failed.cell, failed.scope.revision, self._ledger
        has_result = failed.state.stage is not None and failed.state.outcome != "lost"
        if self._considered.get(cell) == revision or not has_result:
            return None
        ends = last_regression(cell, self._engine.loader, self._engine.fingerprints, lasting=True)
        if ends or not cell.spec.bounded:  # what looks like an outlier may not after further turns
            self._considered[cell] = revision
        last_good, bad = ends or ("", "")
        good = commit_of(last_good)
        done = {(row.good, row.bad) for row in ledger.bisections() if row.cell == cell.id and not row.metric}
        if good is None or (good, bad) in done:
            return None
        return bisect.open_bisection(ledger, cell, good, bad)

    async def answer(self, request: requests.Request, reply: Path) -> tuple[Cell, Bisection] | None:
        """Reply to a request. Returns its cell and bisection, unless it is refused."""
        engine, campaign = self._engine, self._engine.campaign
        try:
            cell = next((each for each in campaign.cells if each.id == request.cell), None)
            if cell is None or engine.fingerprints.of(cell, "") != request.fingerprint:
                raise BadInput(f"the running soak has another definition of {request.cell}; restart it")
            campaign.check_variables(campaign.with_needs([cell]))
            row = await bisect.open_as_asked(engine, cell, request.options)
        except CampaignError as error:
            requests.post(reply, str(error))
            return None
        self._ledger.after_commit(partial(requests.post, reply, row.id))
        return cell, row

    async def carry_out(self, cell: Cell, row: Bisection, rank: int, options: requests.Options) -> None:
        async with self._bisecting, self.occupied[cell.id]:
            if row.id not in self._begun:
                self._begun.add(row.id)
                await self._bisector.bisect(row, cell, options, rank)
                self._engine.note(f"{cell.id}: {row.message}")
