"""The ledger as the campaign runner writes it: rows that change close together share a commit."""

import asyncio
import sqlite3
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import msgspec

from outlast._campaign.backends.interface import Usage
from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Fingerprints, Scope, digest
from outlast._campaign.config.inputs import Snapshot
from outlast._campaign.engine.work import Work
from outlast._ledger.campaign.rows import Attempt, CellRow, Listing, Machine
from outlast._ledger.campaign.writer import Row, Writer

_LAZY_COMMIT = 0.02  # seconds that a result waits for the next start, to share its commit


class Ledger(Writer):
    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        super().__init__(connection, path)
        self._after_commit: list[Callable[[], object]] = []
        self._commit_due: asyncio.TimerHandle | None = None
        self._machines: dict[tuple[str, str, str, str], int] = {}

    def save(self, *rows: Row) -> None:
        super().save(*rows)
        if self._commit_due is None:
            self._commit_due = asyncio.get_running_loop().call_later(_LAZY_COMMIT, self.commit)

    @cached_property
    def rows(self) -> dict[str, CellRow]:
        """Like `cells`, with what has not been committed yet."""
        return self.cells()

    def row(self, cell: Cell) -> CellRow:
        if (row := self.rows.get(cell.id)) is None:
            params = msgspec.json.encode(cell.plain_params).decode()
            row = self.rows[cell.id] = CellRow(cell.id, cell.job, params, "")
            self.save(row)
        return row

    @cached_property
    def lists(self) -> dict[str, Listing]:
        """Like `listings`, with what has not been committed yet."""
        return self.listings()

    def save_listing(self, listing: Listing) -> None:
        self.lists[listing.id] = listing
        self.save(listing)

    def holds_listing(self, campaign: Campaign, lister: Cell, scope: Scope) -> bool:
        """Only a lister's last list is kept, which may be of another commit."""
        listing = self.lists.get(campaign.listing_id(lister))
        return listing is not None and listing.fingerprint == scope.fingerprint(lister)

    def machine(self, usage: Usage) -> int:
        if (fields := (usage.host, usage.cpu, usage.governor, usage.kernel)) not in self._machines:
            self._machines[fields] = int(digest(*fields)[:12], 16)
            self.save(Machine(self._machines[fields], *fields))
        return self._machines[fields]

    def fingerprints(self, campaign: Campaign, inputs: Snapshot) -> Fingerprints:
        fingerprints = Fingerprints(campaign, inputs, self)
        self.save(*fingerprints.first_in_use)
        return fingerprints

    def note(self, work: Work) -> None:
        """Have `status` show the cell at this work's revision."""
        row, scope = self.row(work.cell), work.scope
        if scope.shown and not scope.trial and row.revision != scope.revision:
            row.revision = scope.revision
            self.save(row)
        self.save(work.state)

    def open_attempts(self) -> list[Attempt]:
        """A dead runner's jobs are among them, adopted or not, and still use their folders."""
        self.commit()
        return super().open_attempts()

    def after_commit(self, action: Callable[[], object]) -> None:
        self._after_commit.append(action)
        self.save()

    async def committed(self) -> None:
        """Commit, together with whatever else this turn of the loop has to commit."""
        await asyncio.sleep(0)
        self.commit()

    def commit(self) -> None:
        if self._commit_due:
            self._commit_due.cancel()
            self._commit_due = None
        super().commit()
        actions, self._after_commit = self._after_commit, []
        for action in actions:
            action()
