"""The one writer. It gathers changed rows, and commits them together."""

import contextlib
import socket
import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import astuple

from outlast._ledger.campaign import rows
from outlast._ledger.campaign.reader import Reader
from outlast._ledger.campaign.rows import FORMAT, CellState, SweepRow
from outlast._ledger.database import open_ledger

Row = Struct  # of one of the types in `rows.TABLES`, whose first field is its key
_Rows = dict[tuple[type[Row], Any], Row]

_QUICK_TO_CHECK = 16 << 20  # bytes; in a larger ledger, damage is found when a query meets it
_PATIENCE = 600  # seconds; a reader that was stopped in mid-query is no reason to give a campaign up


def _upsert(table: str, row: type[Struct]) -> str:
    columns = row.__struct_fields__
    # An attempt's first columns never change, and leaving them out spares their indexes.
    fixed = columns.index("job_id") if row is rows.Attempt else 1
    changes = ", ".join(f"{column} = excluded.{column}" for column in columns[fixed:])
    values = ", ".join("?" * len(columns))
    return f"INSERT INTO {table} VALUES ({values}) ON CONFLICT ({columns[0]}) DO UPDATE SET {changes}"


_STATEMENTS = {row: _upsert(table, row) for row, table in rows.TABLES.items()}


class Writer(Reader):
    """Its own queries see the rows that have been saved, committed or not."""

    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        super().__init__(connection, path)
        self.sweep = SweepRow(0, "", 0, "", "")  # the one in progress
        self._changed: _Rows = {}  # since the last commit
        self._unwritten: _Rows = {}  # those of them that no query has seen yet
        self._definitions: set[str] = set()
        self._last_ids: dict[str, int] = {}

    @classmethod
    def open(cls, path: Path) -> Self:
        if path.exists() and path.stat().st_size <= _QUICK_TO_CHECK:
            with contextlib.closing(Reader.open(path)) as reader:
                reader.check()
        return cls(open_ledger(path, FORMAT, write=True, patience=_PATIENCE), path)

    def cell_states(self, fingerprints: Sequence[str]) -> dict[str, CellState]:
        """A state that awaits its commit is returned as the very object that was saved."""
        found = super().cell_states(fingerprints)
        for fingerprint in found:
            if isinstance(saved := self._changed.get((CellState, fingerprint)), CellState):
                found[fingerprint] = saved
        return found

    def next_id(self, table: str) -> int:
        if table not in self._last_ids:
            self._last_ids[table] = self._rows(f"SELECT max(id) FROM {table}")[0][0] or 0
        self._last_ids[table] += 1
        return self._last_ids[table]

    def begin_sweep(self, kind: str, file: str) -> int:
        self.sweep = SweepRow(self.next_id("sweeps"), kind, time.time(), socket.gethostname(), file)
        self.save(self.sweep)
        return self.sweep.id

    def save(self, *changed: Row) -> None:
        """The next commit writes each row as it is by then."""
        for row in changed:
            key = type(row), getattr(row, row.__struct_fields__[0])
            self._changed[key] = self._unwritten[key] = row

    def define(self, digest: str, keys: str) -> None:
        if digest not in self._definitions:
            self._definitions.add(digest)
            self.save(rows.Definition(digest, keys))

    def commit(self) -> None:
        """Commit the saved rows. If that fails, they are kept for the next commit."""
        if self._changed:
            self._write(self._changed, commit=True)
            self._changed.clear()

    def _rows(self, query: str, *parameters: object) -> list[Any]:
        if self._unwritten:
            self._write(self._unwritten, commit=False)
        return super()._rows(query, *parameters)

    def _write(self, changed: _Rows, *, commit: bool) -> None:
        try:
            if not self._connection.in_transaction:
                self._connection.execute("BEGIN IMMEDIATE")
            for (kind, _), row in changed.items():
                self._connection.execute(_STATEMENTS[kind], astuple(row))
            if commit:
                self._connection.commit()
        except BaseException:
            self._unwritten = self._changed.copy()
            self._connection.rollback()
            raise
        self._unwritten.clear()
