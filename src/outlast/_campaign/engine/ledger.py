"""The ledger as the campaign runner writes it: rows that change close together share a commit."""

import asyncio
import sqlite3
from collections.abc import Callable
from pathlib import Path

from outlast._ledger.campaign.rows import Attempt
from outlast._ledger.campaign.writer import Row, Writer

_LAZY_COMMIT = 0.02  # seconds that a result waits for the next start, to share its commit


class Ledger(Writer):
    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        super().__init__(connection, path)
        self._after_commit: list[Callable[[], object]] = []
        self._commit_due: asyncio.TimerHandle | None = None

    def save(self, *rows: Row) -> None:
        super().save(*rows)
        if self._commit_due is None:
            self._commit_due = asyncio.get_running_loop().call_later(_LAZY_COMMIT, self.commit)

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
