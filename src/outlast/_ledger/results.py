"""The ledger of `--outlast-affected`: results that later runs may reuse, and what each depended on.

Its blobs are private to the plugin. outlast's own version is among what they depend on, so no other release reads them.
"""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from outlast._ledger.database import Format, open_ledger, transaction

FILE_NAME = "results.sqlite"
MOST_RUNS = 4  # for each test file, those whose records are kept
MOST_START_UPS = 8  # of the latest, and as many of those with the most records
MOST_BYTES = 200_000_000
MOST_OUTPUTS = 10_000
FORGET_AFTER = 30 * 86400

FORMAT = Format(
    application_id=0x6F6C6166,
    steps=[
        [
            "CREATE TABLE start_ups (id TEXT PRIMARY KEY, data BLOB NOT NULL)",
            """CREATE TABLE records (
                id INTEGER PRIMARY KEY AUTOINCREMENT,
                file BLOB NOT NULL,
                start_up TEXT NOT NULL,
                used REAL NOT NULL,          -- when a run last wrote or reused it
                data BLOB NOT NULL
            )""",
            # Python files as they were, to tell which of their functions have changed since.
            "CREATE TABLE texts (digest TEXT PRIMARY KEY, name BLOB NOT NULL, used REAL NOT NULL, data BLOB NOT NULL)",
            "CREATE TABLE notes (subject TEXT PRIMARY KEY, json TEXT NOT NULL)",
        ]
    ],
)


class StoredRecord(NamedTuple):
    id: int
    file: str
    start_up: str
    data: bytes


class Stored(NamedTuple):
    start_ups: dict[str, bytes]
    records: list[StoredRecord]  # the most recently used first
    texts: set[str]  # their digests
    digests: dict[str, tuple[str, str]]
    outputs: list[str]  # the names of files that runs write


NOTHING = Stored({}, [], set(), {}, [])


class Offer(NamedTuple):
    """The ledger as it goes to other machines. Each finds out for itself which results hold there."""

    stored: Stored
    old_texts: dict[str, bytes]  # by digest
    must_run: dict[str, str]  # with the reasons
    obstacle: str | None  # to any reuse
    hash_seed: str | None  # as the user has set it; an agent always has one


class Learned(NamedTuple):
    """What one machine adds after a run."""

    start_up_id: str
    start_up: bytes
    kept: list[int]  # the records that it found to hold, which belong to its start-up from now on
    records: list[tuple[str, bytes]]  # with their files
    texts: dict[str, tuple[str, bytes]]  # names and data, by digest
    texts_in_use: list[str]
    digests: dict[str, tuple[str, str]]
    outputs: list[str]


class Results:
    def __init__(self, folder: Path) -> None:
        self.connection = open_ledger(folder / FILE_NAME, FORMAT, write=True, patience=5)

    def load(self) -> Stored:
        execute = self.connection.execute
        with transaction(self.connection):
            rows = execute("SELECT id, file, start_up, data FROM records ORDER BY used DESC, id DESC")
            return Stored(
                dict(execute("SELECT id, data FROM start_ups")),
                [StoredRecord(key, os.fsdecode(file), start_up, data) for key, file, start_up, data in rows],
                {digest for (digest,) in execute("SELECT digest FROM texts")},
                {path: tuple(known) for path, known in self._note("digests").items()},
                list(self._note("outputs")),
            )

    def text(self, digest: str) -> bytes | None:
        row = self.connection.execute("SELECT data FROM texts WHERE digest = ?", (digest,)).fetchone()
        return bytes(row[0]) if row else None

    def names_of_texts(self) -> dict[str, str]:
        rows = self.connection.execute("SELECT digest, name FROM texts")
        return {digest: os.fsdecode(name) for digest, name in rows}

    def add(self, learned: Learned, now: float) -> None:
        many, start_up = self.connection.executemany, learned.start_up_id
        with transaction(self.connection):
            many("REPLACE INTO start_ups VALUES (?, ?)", [(start_up, learned.start_up)])
            many(
                "UPDATE records SET start_up = ?, used = ? WHERE id = ?",
                [(start_up, now, key) for key in learned.kept],
            )
            records = [(os.fsencode(file), start_up, now, data) for file, data in learned.records]
            many("INSERT INTO records VALUES (NULL, ?, ?, ?, ?)", records)
            texts = [(digest, os.fsencode(name), now, data) for digest, (name, data) in learned.texts.items()]
            many("REPLACE INTO texts VALUES (?, ?, ?, ?)", texts)
            many(
                "UPDATE texts SET used = ? WHERE digest = ?",
                [(now, digest) for digest in learned.texts_in_use],
            )
            outputs = self._note("outputs") | dict.fromkeys(learned.outputs)
            self._set_note("outputs", outputs, MOST_OUTPUTS)
            self._set_note(
                "digests", self._note("digests") | learned.digests, 2 * len(learned.digests) + MOST_OUTPUTS
            )
            self._prune(now)

    def _note(self, subject: str) -> dict[str, Any]:
        row = self.connection.execute("SELECT json FROM notes WHERE subject = ?", (subject,)).fetchone()
        return dict(json.loads(row[0])) if row else {}

    def _set_note(self, subject: str, note: dict[str, Any], most: int) -> None:
        newest = dict(list(note.items())[-most:])
        self.connection.execute("REPLACE INTO notes VALUES (?, ?)", (subject, json.dumps(newest)))

    def _prune(self, now: float) -> None:
        execute = self.connection.execute
        ranked = "SELECT id, dense_rank() OVER (PARTITION BY file ORDER BY used DESC) AS age FROM records"
        execute(f"DELETE FROM records WHERE id IN (SELECT id FROM ({ranked}) WHERE age > {MOST_RUNS})")
        best = "SELECT start_up FROM records GROUP BY start_up ORDER BY {} DESC LIMIT " + str(MOST_START_UPS)
        execute(
            f"DELETE FROM records WHERE used < ? AND start_up NOT IN ({best.format('max(used)')})"
            f" AND start_up NOT IN ({best.format('count(*)')})",
            (now,),
        )
        sizes = (
            "SELECT used, length(data) AS size FROM records UNION ALL SELECT used, length(data) FROM texts"
        )
        totals = (
            f"SELECT used, sum(sum(size)) OVER (ORDER BY used DESC) AS total FROM ({sizes}) GROUP BY used"
        )
        (too_much,) = execute(
            f"SELECT max(used) FROM ({totals}) WHERE total > {MOST_BYTES} AND used < ?", (now,)
        ).fetchone()
        execute("DELETE FROM records WHERE used <= ?", (max(too_much or 0, now - FORGET_AFTER),))
        execute("DELETE FROM texts WHERE used <= ?", (too_much or 0,))
        execute("DELETE FROM texts WHERE used < (SELECT coalesce(min(used), ?) FROM records)", (now,))
        execute("DELETE FROM start_ups WHERE id NOT IN (SELECT start_up FROM records)")
