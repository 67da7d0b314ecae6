"""Opening a ledger: an SQLite file that says whether it is pytest's or a campaign's, and in which format."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path


class LedgerError(Exception):
    """The file is damaged, foreign or newer than this outlast. It has been left untouched."""


@dataclass(frozen=True)
class Format:
    """`steps[n]` holds the statements that take format n to n + 1, where 0 is an empty file.

    A released step never changes: a new format is a new step.
    """

    application_id: int
    steps: Sequence[Sequence[str]]


def open_ledger(
    path: Path, format: Format, *, write: bool, synced: bool = True, patience: float = 30
) -> sqlite3.Connection:
    """A connection in autocommit mode, at the newest format. Only a writer creates or migrates the file.

    Without `synced`, a power cut may lose or damage the file. `patience` is how long to wait for a lock.
    """
    # Readers open it writable where they may, since only then can they roll back a killed writer's journal.
    mode = "rwc" if write else "rw" if os.access(path, os.W_OK) else "ro"
    try:
        with contextlib.ExitStack() as on_error:
            connection = sqlite3.connect(
                f"{path.absolute().as_uri()}?mode={mode}", uri=True, timeout=patience, isolation_level=None
            )
            on_error.callback(connection.close)
            outdated = _version(connection, path, format) < len(format.steps)
            if write:
                # A rollback journal, since WAL fails on NFS and Lustre. Keeping the journal file is fastest.
                connection.execute("PRAGMA journal_mode = PERSIST")
                connection.execute(f"PRAGMA synchronous = {'FULL' if synced else 'OFF'}")
                if outdated:
                    _migrate(connection, path, format)
            else:
                if outdated:
                    connection = _migrated_copy(connection, path, format)
                connection.execute("PRAGMA query_only = ON")
            on_error.pop_all()
            return connection
    except sqlite3.DatabaseError as error:
        if is_damage(error):
            raise LedgerError(f"{path} is damaged ({error}); it was left untouched") from error
        raise


def is_damage(error: sqlite3.Error) -> bool:
    """Whether the file itself is bad, as opposed to a full disk, a lock or a lack of permission."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


@contextlib.contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        yield


def _version(connection: sqlite3.Connection, path: Path, format: Format) -> int:
    owner, version, tables = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if owner != format.application_id and (owner or tables):
        raise LedgerError(f"{path} is not this kind of ledger; it was left untouched")
    if version > len(format.steps):
        raise LedgerError(
            f"{path} has format {version} and was written by a newer outlast "
            f"(this one reads up to {len(format.steps)}); it was left untouched"
        )
    return int(version)


def _migrate(connection: sqlite3.Connection, path: Path, format: Format) -> None:
    with transaction(connection):
        # Read again under the lock: another process may have just done this.
        for step in format.steps[_version(connection, path, format) :]:
            for statement in step:
                connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {format.application_id}")
        connection.execute(f"PRAGMA user_version = {len(format.steps)}")


def _migrated_copy(connection: sqlite3.Connection, path: Path, format: Format) -> sqlite3.Connection:
    copy = sqlite3.connect(":memory:", isolation_level=None)
    connection.backup(copy)
    connection.close()
    _migrate(copy, path, format)
    return copy
