"""The pytest plugin's ledger: recent runs and their attempts, and what is worth remembering of each test."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from outlast._ledger.database import Format, open_ledger

FILE_NAME = "history.sqlite"
MOST_RUNS = 50
MOST_ATTEMPTS = 500_000  # the newest run is kept whatever its size
MOST_TEXT = 20_000_000  # characters of tracebacks and output, of which one run may have half
STEADY = 20  # runs in a row that a quarantined test has to pass

FORMAT = Format(
    application_id=0x6F6C7079,
    steps=[
        [
            """CREATE TABLE runs (
                id INTEGER PRIMARY KEY AUTOINCREMENT,
                started REAL NOT NULL,
                ended REAL,                  -- NULL while it runs, and after a kill
                whole INTEGER NOT NULL,      -- it was neither interrupted nor killed
                attempts INTEGER NOT NULL,
                jobs INTEGER NOT NULL,
                arguments TEXT NOT NULL,
                owner TEXT NOT NULL,         -- the main process: host, pid and start time
                tests INTEGER NOT NULL,      -- selected, whether or not they ran
                errors INTEGER NOT NULL      -- that are no test's: in collection, a wrapper, a shared fixture
            )""",
            """CREATE TABLE attempts (
                run INTEGER NOT NULL,
                sequence INTEGER NOT NULL,   -- in the order of ending
                test TEXT NOT NULL,
                number INTEGER NOT NULL,     -- above 1 for a retry
                final INTEGER NOT NULL,
                outcome TEXT NOT NULL,       -- passed, skipped, failed, timeout, lost (a crash) or cancelled
                reason TEXT,
                serial INTEGER NOT NULL,
                slot INTEGER NOT NULL,
                worker INTEGER NOT NULL,
                place INTEGER NOT NULL,      -- in that worker's order, from 0
                started REAL NOT NULL,
                seconds REAL NOT NULL,
                peak INTEGER,                -- bytes of growth; NULL if the worker died
                PRIMARY KEY (run, sequence)
            ) WITHOUT ROWID""",
            """CREATE TABLE causes (
                run INTEGER NOT NULL, test TEXT NOT NULL, cause TEXT NOT NULL, culprit TEXT,
                PRIMARY KEY (run, test)
            ) WITHOUT ROWID""",
            # Only tests that are slow, hungry or failing have a row.
            """CREATE TABLE known (
                test TEXT PRIMARY KEY, seconds REAL NOT NULL, peak INTEGER NOT NULL, failed INTEGER NOT NULL,
                seen REAL NOT NULL
            ) WITHOUT ROWID""",
            # These two serve resuming, and lose a run's rows once it is whole. Their contents are private.
            "CREATE TABLE saved (run INTEGER NOT NULL, sequence INTEGER NOT NULL, data BLOB NOT NULL)",
            "CREATE TABLE stamps (run INTEGER NOT NULL, subject TEXT NOT NULL, stamp TEXT NOT NULL)",
        ],
        [
            # The most bytes of device memory that the worker held; NULL if that was not measured.
            "ALTER TABLE attempts ADD COLUMN vram INTEGER",
            # Where it ran; NULL for the machine of the main process.
            "ALTER TABLE attempts ADD COLUMN machine TEXT",
            "ALTER TABLE known ADD COLUMN vram INTEGER",
            # Or else the test needs at most that much.
            "ALTER TABLE known ADD COLUMN vram_exact INTEGER NOT NULL DEFAULT 0",
        ],
        [
            # The command, less the tests to run, that runs them again as this run did.
            "ALTER TABLE runs ADD COLUMN rerun TEXT NOT NULL DEFAULT 'pytest'",
            # Of a quarantined test: in how many runs in a row it has passed at once. NULL for any other.
            "ALTER TABLE attempts ADD COLUMN streak INTEGER",
            # What shows the failure again.
            "ALTER TABLE causes ADD COLUMN command TEXT",
            """CREATE TABLE failures (
                run INTEGER NOT NULL, sequence INTEGER NOT NULL, place TEXT NOT NULL, traceback TEXT NOT NULL,
                output TEXT NOT NULL, PRIMARY KEY (run, sequence)
            )""",
            """CREATE TABLE errors (
                run INTEGER NOT NULL, subject TEXT NOT NULL, text TEXT NOT NULL, PRIMARY KEY (run, subject)
            )""",
        ],
        [
            # The test's result once this attempt had ended, so the last that is not NULL is its final one.
            # An attempt that shows nothing, such as a retry that was skipped, has NULL.
            "ALTER TABLE attempts ADD COLUMN result TEXT",
            """UPDATE attempts SET result = CASE
                WHEN outcome IN ('failed', 'timeout', 'lost') AND streak NOTNULL THEN 'quarantined'
                WHEN outcome = 'lost' THEN 'crashed'
                WHEN outcome IN ('failed', 'timeout') OR number = 1 THEN outcome
                WHEN outcome = 'passed' THEN 'flaky'
            END""",
            # pytest's own; NULL while it runs, and after a kill. An earlier run gets the one that its rows imply.
            "ALTER TABLE runs ADD COLUMN exit_status INTEGER",
            """UPDATE runs SET exit_status = CASE
                WHEN NOT whole THEN 2
                WHEN errors OR tests > (SELECT count(DISTINCT test) FROM attempts WHERE run = id) THEN 1
                ELSE EXISTS (
                    SELECT 1 FROM (
                        SELECT result, max(sequence) FROM attempts WHERE run = id AND result NOTNULL GROUP BY test
                    ) WHERE result IN ('failed', 'timeout', 'crashed', 'cancelled')
                )
            END WHERE ended NOTNULL""",
            # The result is an earlier run's, with its seconds. No worker ran it, so that and its slot mean nothing.
            "ALTER TABLE attempts ADD COLUMN reused INTEGER NOT NULL DEFAULT 0",
            # 0 for an ordinary test. Its slot and worker are those of the rank whose result it took.
            "ALTER TABLE attempts ADD COLUMN ranks INTEGER NOT NULL DEFAULT 0",
            # The fields of `Checkout`.
            "ALTER TABLE runs ADD COLUMN commit_hash TEXT",
            "ALTER TABLE runs ADD COLUMN subject TEXT",
            "ALTER TABLE runs ADD COLUMN branch TEXT",
            "ALTER TABLE runs ADD COLUMN base TEXT",
            "ALTER TABLE runs ADD COLUMN edited INTEGER NOT NULL DEFAULT 0",
            # Its tests were picked one by one: by their ids, or as the last failures.
            "ALTER TABLE runs ADD COLUMN picked INTEGER NOT NULL DEFAULT 0",
        ],
    ],
)

_FORGET_AFTER = 90 * 86400


class Known(NamedTuple):
    seconds: float
    peak: int
    failed: bool
    vram: int | None = None
    vram_exact: bool = False


class Checkout(NamedTuple):
    """What a run tested. Outside a git repository none of it is known."""

    commit_hash: str | None = None
    subject: str | None = None
    branch: str | None = None
    base: str | None = None  # the branch that a pull request is to be merged into
    edited: bool = False  # tracked files differed from the commit


class RunRow(NamedTuple):
    id: int
    started: float
    ended: float | None
    whole: bool
    attempts: int
    jobs: int
    arguments: str
    owner: str
    tests: int
    errors: int
    rerun: str
    exit_status: int | None
    picked: bool


class Failure(NamedTuple):
    place: str  # the file and line that raised, if one did
    traceback: str
    output: str


class Cause(NamedTuple):
    cause: str
    culprit: str | None
    command: str | None


class AttemptRow(NamedTuple):
    sequence: int
    test: str
    number: int
    final: bool
    outcome: str
    reason: str | None
    serial: bool
    slot: int
    worker: int
    place: int
    started: float
    seconds: float
    peak: int | None
    vram: int | None = None
    machine: str | None = None
    streak: int | None = None
    result: str | None = None
    reused: bool = False
    ranks: int = 0


class History:
    """pytest's ledger. Several runs may write one file at once, since each write is one short transaction."""

    def __init__(self, folder: Path, *, write: bool, patience: float = 30) -> None:
        self.connection = open_ledger(folder / FILE_NAME, FORMAT, write=write, patience=patience)

    def known(self) -> dict[str, Known]:
        rows = self.connection.execute("SELECT test, seconds, peak, failed, vram, vram_exact FROM known")
        return {
            test: Known(seconds, peak, bool(failed), vram, bool(exact))
            for test, seconds, peak, failed, vram, exact in rows
        }

    def runs(self) -> list[RunRow]:
        """All runs, the newest first."""
        query = f"SELECT {', '.join(RunRow._fields)} FROM runs ORDER BY id DESC"
        return [RunRow(*row) for row in self.connection.execute(query)]

    def checkout(self, run: int) -> Checkout:
        query = f"SELECT {', '.join(Checkout._fields)} FROM runs WHERE id = ?"
        return Checkout(*self.connection.execute(query, (run,)).fetchone() or ())

    def attempts(self, run: int) -> list[AttemptRow]:
        rows = self.connection.execute("SELECT * FROM attempts WHERE run = ?", (run,))
        return [AttemptRow._make(row[1:]) for row in rows]

    def causes(self, run: int) -> dict[str, Cause]:
        rows = self.connection.execute(
            "SELECT test, cause, culprit, command FROM causes WHERE run = ?", (run,)
        )
        return {test: Cause(*cause) for test, *cause in rows}

    def failures(self, run: int) -> dict[int, Failure]:
        """The texts of a run's failed attempts, by each attempt's `sequence`."""
        rows = self.connection.execute("SELECT * FROM failures WHERE run = ?", (run,))
        return {sequence: Failure(*failure) for _, sequence, *failure in rows}

    def errors(self, run: int) -> dict[str, str]:
        return dict(self.connection.execute("SELECT subject, text FROM errors WHERE run = ?", (run,)))

    def streaks(self) -> dict[str, int]:
        """For each quarantined test, the number of runs in a row that it has lately passed."""
        query = "SELECT test, streak FROM attempts WHERE streak NOTNULL ORDER BY run, sequence"
        return dict(self.connection.execute(query))

    def saved(self, run: int) -> dict[int, bytes]:
        return dict(self.connection.execute("SELECT sequence, data FROM saved WHERE run = ?", (run,)))

    def stamps(self, run: int) -> list[tuple[str, str]]:
        return self.connection.execute("SELECT subject, stamp FROM stamps WHERE run = ?", (run,)).fetchall()

    # Writing, each inside `transaction`

    def begin_run(self, started: float, jobs: int, arguments: str, owner: str, rerun: str = "pytest") -> int:
        execute = self.connection.execute
        superseded = execute("SELECT id FROM runs WHERE arguments = ? AND ended AND NOT whole", (arguments,))
        for (earlier,) in superseded.fetchall():
            self._forget(earlier, "saved", "stamps")
        values = (started, jobs, arguments, owner, rerun)
        run = execute(
            "INSERT INTO runs (started, jobs, arguments, owner, rerun, whole, attempts, tests, errors)"
            " VALUES (?, ?, ?, ?, ?, 0, 0, 0, 0)",
            values,
        )
        assert run.lastrowid is not None
        return run.lastrowid

    def describe_run(self, run: int, checkout: Checkout, picked: bool) -> None:
        columns = ", ".join(f"{name} = ?" for name in (*Checkout._fields, "picked"))
        self.connection.execute(f"UPDATE runs SET {columns} WHERE id = ?", (*checkout, picked, run))

    def reopen_run(self, run: int, owner: str) -> None:
        self.connection.execute(
            "UPDATE runs SET ended = NULL, exit_status = NULL, owner = ? WHERE id = ?", (owner, run)
        )

    def add(
        self,
        run: int,
        attempts: Sequence[AttemptRow],
        saved: Iterable[tuple[int, bytes]],
        stamps: Iterable[tuple[str, str]],
    ) -> None:
        many = self.connection.executemany
        many(f"INSERT INTO attempts VALUES ({run:d}{', ?' * len(AttemptRow._fields)})", attempts)
        many(f"INSERT INTO saved VALUES ({run:d}, ?, ?)", saved)
        many(f"INSERT INTO stamps VALUES ({run:d}, ?, ?)", stamps)
        self.connection.execute("UPDATE runs SET attempts = attempts + ? WHERE id = ?", (len(attempts), run))

    def add_texts(self, run: int, failures: Mapping[int, Failure], errors: Mapping[str, str]) -> None:
        many = self.connection.executemany
        many(
            f"REPLACE INTO failures VALUES ({run:d}, ?, ?, ?, ?)",
            [(key, *each) for key, each in failures.items()],
        )
        many(f"REPLACE INTO errors VALUES ({run:d}, ?, ?)", errors.items())

    def count(self, run: int, tests: int, errors: int) -> None:
        self.connection.execute("UPDATE runs SET tests = ?, errors = ? WHERE id = ?", (tests, errors, run))

    def remember(self, tests: Mapping[str, Known | None], now: float) -> None:
        many = self.connection.executemany
        rows = [(test, now, *past) for test, past in tests.items() if past]
        many(
            f"REPLACE INTO known (test, seen, {', '.join(Known._fields)}) VALUES (?, ?, ?, ?, ?, ?, ?)", rows
        )
        many("DELETE FROM known WHERE test = ?", [(test,) for test, past in tests.items() if not past])

    def end_run(self, run: int, now: float, whole: bool, causes: Mapping[str, Cause]) -> None:
        rows = [(test, *cause) for test, cause in causes.items()]
        self.connection.executemany(f"REPLACE INTO causes VALUES ({run:d}, ?, ?, ?, ?)", rows)
        self.connection.execute("UPDATE runs SET ended = ?, whole = ? WHERE id = ?", (now, whole, run))
        if whole:
            self._forget(run, "saved", "stamps")
        self.connection.execute("DELETE FROM known WHERE seen < ?", (now - _FORGET_AFTER,))
        attempts = text = 0
        sizes = "SELECT run, length(traceback) + length(output) AS size FROM failures"
        sizes += " UNION ALL SELECT run, length(text) FROM errors"
        texts = dict(self.connection.execute(f"SELECT run, sum(size) FROM ({sizes}) GROUP BY run"))
        for count, other in enumerate(self.runs(), 1):
            attempts += other.attempts
            if (text := text + texts.get(other.id, 0)) > MOST_TEXT and other.id < run:
                self._forget(other.id, "failures", "errors")
            if (count > MOST_RUNS or attempts > MOST_ATTEMPTS) and other.id < run:
                self._forget(other.id, "saved", "stamps", "causes", "attempts", "failures", "errors")
                self.connection.execute("DELETE FROM runs WHERE id = ?", (other.id,))

    def set_exit_status(self, run: int, status: int | None) -> None:
        self.connection.execute("UPDATE runs SET exit_status = ? WHERE id = ?", (status, run))

    def _forget(self, run: int, *tables: str) -> None:
        for table in tables:
            self.connection.execute(f"DELETE FROM {table} WHERE run = ?", (run,))
