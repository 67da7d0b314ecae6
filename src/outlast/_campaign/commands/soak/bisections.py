"""A soak's bisections: those that its turns call for, and those that `outlast bisect` asks of it."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from outlast._campaign.commands import bisect, requests
from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Fingerprints
from outlast._campaign.engine.ledger import Ledger
from outlast._campaign.engine.source import Sources
from outlast._campaign.engine.work import Work
from outlast._campaign.events import Emit, Noted
from outlast._campaign.state.history import is_conclusive, last_regression
from outlast._campaign.state.readings import Readings
from outlast._campaign.state.steps import is_for_the_worse, ratio_of
from outlast._ledger.campaign.rows import Bisection, Change, commit_of
from outlast._system.errors import BadInput, CampaignError


@dataclass
class Bisections:
    _campaign: Campaign
    _ledger: Ledger
    _bisector: bisect.Bisector
    _sources: Sources
    _emit: Emit
    _fingerprints: Callable[[], Fingerprints]
    _occupied: Mapping[str, asyncio.Lock]  # by cell id; its turns take it too
    _bisecting: asyncio.Lock = field(default_factory=asyncio.Lock)
    _begun: set[int] = field(default_factory=set)
    _considered: dict[Cell, str] = field(default_factory=dict)  # the revision of each cell's last failure

    def after_turn(
        self, cell: Cell, failed: Work | None, changes: Sequence[Change]
    ) -> tuple[Cell, Bisection] | None:
        if failed and (row := self._of_failure(failed)):
            return failed.cell, row
        # Metrics that step together have most likely one cause, which the largest step shows soonest.
        for change in sorted(changes, key=lambda change: -abs(ratio_of(change) - 1)):
            good = commit_of(change.before)
            if good and good != commit_of(change.since) and is_for_the_worse(cell, change):
                return cell, bisect.open_bisection(self._ledger, cell, good, change.since, change.metric)
        return None

    def _of_failure(self, failed: Work) -> Bisection | None:
        """One, if the cell has turned red and nobody has bisected that."""
        cell, revision, ledger = failed.cell, failed.scope.revision, self._ledger
        if self._considered.get(cell) == revision or not is_conclusive(cell, failed.state):
            return None
        ledger.commit()
        readings = Readings(self._campaign, ledger)
        ends = last_regression(cell, ledger, self._fingerprints(), readings, lasting=True)
        if ends or not cell.spec.bounded:  # what looks like an outlier may not after further turns
            self._considered[cell] = revision
        last_good, bad = ends or ("", "")
        good = commit_of(last_good)
        done = {(row.good, row.bad) for row in ledger.bisections() if row.cell == cell.id and not row.metric}
        if good is None or (good, bad) in done:
            return None
        return bisect.open_bisection(ledger, cell, good, bad)

    async def answer(self, request: requests.Request, reply: Path) -> tuple[Cell, Bisection] | None:
        """None if it is refused."""
        campaign, ledger = self._campaign, self._ledger
        options = bisect.Options(request.good, request.bad, request.repeats, request.metric)
        try:
            cell = next((each for each in campaign.cells if each.id == request.cell), None)
            if cell is None or self._fingerprints().of(cell, "") != request.fingerprint:
                raise BadInput(f"the running soak has another definition of {request.cell}; restart it")
            campaign.check_variables(campaign.with_needs([cell]))
            await ledger.committed()
            row = await bisect.open_as_asked(
                campaign, ledger, self._fingerprints(), self._sources, cell, options
            )
        except CampaignError as error:
            requests.post(reply, str(error))
            return None
        await ledger.committed()
        requests.post(reply, row.id)
        return cell, row

    async def carry_out(self, cell: Cell, row: Bisection, rank: int, repeats: int | None) -> None:
        async with self._bisecting, self._occupied[cell.id]:
            if row.id not in self._begun:
                self._begun.add(row.id)
                await self._bisector.bisect(row, cell, self._fingerprints(), repeats, rank)
                self._emit(Noted(f"{cell.id}: {row.message}"))
