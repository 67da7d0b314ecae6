"""The ledger as the campaign runner writes it. This is where commits are made.

Whoever changes a row only saves it, and queries see it at once. Rows that are saved close together share a commit.
Whatever shows outside the runner, such as a command or a printed line, waits for that commit.
"""

import asyncio
import sqlite3
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import msgspec

from outlast._campaign.backends.interface import Usage
from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.cells import Cell
from outlast._campaign.config.fingerprints import Scope, digest
from outlast._campaign.engine.work import Work
from outlast._ledger.campaign.rows import CellRow, Listing, Machine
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
        if rows and self._commit_due is None:
            self._commit_due = asyncio.get_running_loop().call_later(_LAZY_COMMIT, self.commit)

    @cached_property
    def rows(self) -> dict[str, CellRow]:
        """Every cell's row by its id, kept in memory."""
        return self.cells()

    def row(self, cell: Cell) -> CellRow:
        if (row := self.rows.get(cell.id)) is None:
            params = msgspec.json.encode(cell.plain_params).decode()
            row = self.rows[cell.id] = CellRow(cell.id, cell.job, params, "")
            self.save(row)
        return row

    @cached_property
    def lists(self) -> dict[str, Listing]:
        """Every listing by its id, kept in memory."""
        return self.listings()

    def save_listing(self, listing: Listing) -> None:
        self.lists[listing.id] = listing
        self.save(listing)

    def holds_listing(self, campaign: Campaign, lister: Cell, scope: Scope) -> bool:
        """Whether the lister's last list, which is the only one kept, is from this scope."""
        listing = self.lists.get(campaign.listing_id(lister))
        return listing is not None and listing.fingerprint == scope.fingerprint(lister)

    def machine(self, usage: Usage) -> int:
        if (fields := (usage.host, usage.cpu, usage.governor, usage.kernel)) not in self._machines:
            self._machines[fields] = int(digest(*fields)[:12], 16)
            self.save(Machine(self._machines[fields], *fields))
        return self._machines[fields]

    def note(self, work: Work) -> None:
        """Have `status` show the cell at this work's revision."""
        row, scope = self.row(work.cell), work.scope
        if scope.shown and not scope.trial and row.revision != scope.revision:
            row.revision = scope.revision
            self.save(row)
        self.save(work.state)

    def after_commit(self, action: Callable[[], object]) -> None:
        """Do this once all that has been saved so far is committed, which may be now."""
        if self._changed or self._after_commit:
            self._after_commit.append(action)
        else:
            action()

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
