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

from outlast._ledger.campaign.reader import Reader
from outlast._ledger.campaign.rows import (
    FORMAT,
    Attempt,
    Bisection,
    CellRow,
    CellState,
    Change,
    FirstDefinition,
    Listing,
    Machine,
    Notice,
    Place,
    SweepRow,
    TestResults,
)
from outlast._ledger.database import open_ledger, transaction

Row = (
    Attempt
    | Bisection
    | CellRow
    | CellState
    | Change
    | FirstDefinition
    | Listing
    | Machine
    | TestResults
    | Notice
    | Place
    | SweepRow
)

_QUICK_TO_CHECK = 16 << 20  # bytes; in a larger ledger, damage is found when a query meets it
_PATIENCE = 600  # seconds; a reader that was stopped in mid-query is no reason to give a campaign up


def _upsert(table: str, row: type[Struct], fixed: int = 1) -> str:
    """The first `fixed` columns never change. Leaving them out spares their indexes."""
    columns = row.__struct_fields__
    changes = ", ".join(f"{column} = excluded.{column}" for column in columns[fixed:])
    values = ", ".join("?" * len(columns))
    return f"INSERT INTO {table} VALUES ({values}) ON CONFLICT ({columns[0]}) DO UPDATE SET {changes}"


_STATEMENTS: dict[type[Row], str] = {
    Attempt: _upsert("attempts", Attempt, Attempt.__struct_fields__.index("job_id")),
    Bisection: _upsert("bisections", Bisection),
    CellRow: _upsert("cells", CellRow),
    Change: _upsert("changes", Change),
    FirstDefinition: _upsert("first_definitions", FirstDefinition),
    Listing: _upsert("listings", Listing),
    TestResults: _upsert("test_results", TestResults),
    Machine: _upsert("machines", Machine),
    Notice: _upsert("notices", Notice),
    Place: _upsert("rotation", Place),
    CellState: _upsert("standings", CellState),
    SweepRow: _upsert("sweeps", SweepRow),
}


class Writer(Reader):
    """Its queries, `cell_states` aside, see only what has been committed."""

    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        super().__init__(connection, path)
        self._changed: dict[tuple[type[Row], Any], Row] = {}
        self._new_definitions: list[tuple[str, str]] = []
        self._definitions: set[str] = set()
        self._last_ids: dict[str, int] = {}

    @classmethod
    def open(cls, path: Path) -> Self:
        if path.exists() and path.stat().st_size <= _QUICK_TO_CHECK:
            with contextlib.closing(Reader.open(path)) as reader:
                reader.check()
        return cls(open_ledger(path, FORMAT, write=True, patience=_PATIENCE), path)

    def cell_states(self, fingerprints: Sequence[str]) -> dict[str, CellState]:
        found = super().cell_states(fingerprints)
        for fingerprint in fingerprints if self._changed else ():
            if isinstance(unsaved := self._changed.get((CellState, fingerprint)), CellState):
                found[fingerprint] = unsaved
        return found

    def next_id(self, table: str) -> int:
        if table not in self._last_ids:
            self._last_ids[table] = self._rows(f"SELECT max(id) FROM {table}")[0][0] or 0
        self._last_ids[table] += 1
        return self._last_ids[table]

    def begin_sweep(self, kind: str, file: str) -> int:
        sweep = SweepRow(self.next_id("sweeps"), kind, time.time(), socket.gethostname(), file)
        self.save(sweep)
        return sweep.id

    def save(self, *rows: Row) -> None:
        """The next commit writes each row as it is by then."""
        for row in rows:
            self._changed[type(row), row.fingerprint if isinstance(row, CellState) else row.id] = row

    def define(self, digest: str, keys: str) -> None:
        if digest not in self._definitions:
            self._definitions.add(digest)
            self._new_definitions.append((digest, keys))

    def commit(self) -> None:
        """If this fails, the rows are kept for the next one."""
        if not self._changed:
            return
        execute = self._connection.execute
        with transaction(self._connection):
            for definition in self._new_definitions:
                execute("INSERT OR IGNORE INTO definitions VALUES (?, ?)", definition)
            for (kind, _), row in self._changed.items():
                execute(_STATEMENTS[kind], astuple(row))
        self._changed.clear()
        self._new_definitions.clear()
