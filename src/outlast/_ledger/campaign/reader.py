"""Queries. Each is short and fetched whole, since the writer cannot commit while one is open."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from msgspec import Struct

from outlast._ledger.campaign import rows
from outlast._ledger.campaign.rows import FORMAT, Attempt, CellState, TestCase
from outlast._ledger.database import LedgerError, is_damage, open_ledger

R = TypeVar("R", bound=Struct)
_PAGE = 5000
_KEYS_AT_ONCE = 500


class Reader:
    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        self._connection = connection
        self._path = path

    @classmethod
    def open(cls, path: Path) -> Self:
        """Open a ledger to read. One that does not exist yet reads as an empty one."""
        if path.exists():
            connection = open_ledger(path, FORMAT, write=False)
            connection.execute("PRAGMA cache_size = -32000")  # kB; fingerprints are looked up at random
            return cls(connection, path)
        empty = sqlite3.connect(":memory:")
        for step in FORMAT.steps:
            empty.executescript(";".join(step))
        return cls(empty, path)

    def close(self) -> None:
        self._connection.close()

    def check(self) -> None:
        if (verdict := self._rows("PRAGMA quick_check(1)")[0][0]) != "ok":
            raise self._damaged(" ".join(verdict.split()))

    def table(self, kind: type[R]) -> list[R]:
        """Every row of one kind."""
        return [kind(*row) for row in self._rows(f"SELECT * FROM {rows.TABLES[kind]}")]

    def sweeps(self) -> list[rows.SweepRow]:
        return self.table(rows.SweepRow)

    def sweeps_of(self, kind: str) -> set[int]:
        return {sweep for (sweep,) in self._rows("SELECT id FROM sweeps WHERE kind = ?", kind)}

    def file_of(self, sweep: int) -> str | None:
        return next((file for (file,) in self._rows("SELECT file FROM sweeps WHERE id = ?", sweep)), None)

    def definitions(self) -> dict[str, dict[str, Any]]:
        """By digest: the commands and other keys of the job, as they were when an attempt was made."""
        return {digest: json.loads(keys) for digest, keys in self._rows("SELECT * FROM definitions")}

    def cells(self) -> dict[str, rows.CellRow]:
        return {row[0]: rows.CellRow(*row) for row in self._rows("SELECT * FROM cells")}

    def cell_states(self, fingerprints: Sequence[str]) -> dict[str, CellState]:
        found = {}
        for start in range(0, len(fingerprints), _KEYS_AT_ONCE):
            keys = fingerprints[start : start + _KEYS_AT_ONCE]
            query = f"SELECT * FROM standings WHERE fingerprint IN ({','.join('?' * len(keys))})"
            for row in self._rows(query, *keys):
                found[row[0]] = CellState(*row)
        return found

    def attempts(self) -> Iterator[Attempt]:
        """Every attempt, oldest first."""
        after = 0
        while found := self._attempts("id > ? ORDER BY id LIMIT ?", after, _PAGE):
            yield from found
            after = found[-1].id

    def latest_attempts(self, cell: str, fingerprint: str | None = None) -> Iterator[Attempt]:
        """A cell's attempts, newest first. Read only as far as the caller goes."""
        before, page = 1 << 62, 50
        query = "cell = ? AND id < ? AND fingerprint = coalesce(?, fingerprint) ORDER BY id DESC LIMIT ?"
        while found := self._attempts(query, cell, before, fingerprint, page):
            yield from found
            before, page = found[-1].id, min(4 * page, _PAGE)

    def started(self, attempt: int) -> float:
        return self._attempts("id = ?", attempt)[0].started

    def open_attempts(self) -> list[Attempt]:
        return self._attempts("outcome = 'running' ORDER BY id")

    def place(self, rotation: int = 0) -> rows.Place | None:
        """Where this rotation of `soak` stands. One that has no place yet starts from another's."""
        found = self._rows("SELECT * FROM rotation ORDER BY id != ? LIMIT 1", rotation)
        return rows.Place(*found[0]) if found else None

    def bisections(self) -> list[rows.Bisection]:
        return self.table(rows.Bisection)

    def revisions(self) -> list[str]:
        """The revisions at which any cell has a state, the most recently run first."""
        query = "SELECT revision FROM standings GROUP BY revision ORDER BY max(attempt) DESC"
        return [revision for (revision,) in self._rows(query)]

    def machines(self) -> dict[int, rows.Machine]:
        return {row[0]: rows.Machine(*row) for row in self._rows("SELECT * FROM machines")}

    def first_definitions(self) -> list[rows.FirstDefinition]:
        return self.table(rows.FirstDefinition)

    def first_run_bits(self, inputs: str) -> str | None:
        return next(
            (first for (first,) in self._rows("SELECT first FROM run_bits WHERE id = ?", inputs)), None
        )

    def last_used(self, definitions: Sequence[str]) -> str | None:
        """Which of these definitions the latest attempt had."""
        query = "SELECT definition FROM attempts WHERE definition IN (SELECT value FROM json_each(?)) ORDER BY id DESC"
        return next((digest for (digest,) in self._rows(f"{query} LIMIT 1", json.dumps(definitions))), None)

    def last_sweep(self, cell: str, but: str) -> int:
        """The latest sweep in which the cell had a result under any fingerprint `but` this one, or 0."""
        query = (
            "SELECT sweep FROM attempts WHERE cell = ? AND fingerprint != ? AND NOT trial AND stage != 'cleanup'"
            " AND outcome NOT IN ('cancelled', 'running') ORDER BY id DESC LIMIT 1"
        )
        return next((sweep for (sweep,) in self._rows(query, cell, but)), 0)

    def changes(self) -> list[rows.Change]:
        return self.table(rows.Change)

    def notices(self, file: str) -> list[rows.Notice]:
        return [rows.Notice(*row) for row in self._rows("SELECT * FROM notices WHERE file = ?", file)]

    def tests(self, attempt: int) -> list[TestCase]:
        found = self._rows("SELECT * FROM test_results WHERE id = ?", attempt)
        return rows.TestResults(*found[0]).cases if found else []

    def listings(self) -> dict[str, rows.Listing]:
        return {row[0]: rows.Listing(*row) for row in self._rows("SELECT * FROM listings")}

    def last_seconds(self, cell: str) -> float | None:
        """How long the cell's latest run took, of whatever definition and commit."""
        query = "SELECT seconds FROM attempts WHERE cell = ? AND stage = 'run' AND seconds NOTNULL ORDER BY id DESC"
        return next((seconds for (seconds,) in self._rows(f"{query} LIMIT 1", cell)), None)

    def _attempts(self, condition: str, *parameters: object) -> list[Attempt]:
        return [Attempt(*row) for row in self._rows(f"SELECT * FROM attempts WHERE {condition}", *parameters)]

    def _rows(self, query: str, *parameters: object) -> list[Any]:
        try:
            return self._connection.execute(query, parameters).fetchall()
        except sqlite3.DatabaseError as error:
            if is_damage(error):
                raise self._damaged(str(error)) from error
            raise

    def _damaged(self, how: str) -> LedgerError:
        return LedgerError(f"{self._path} is damaged ({how}); it was left untouched")
