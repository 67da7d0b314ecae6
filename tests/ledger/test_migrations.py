"""A migration that is killed at any point leaves a ledger that opens whole."""

import contextlib
import shutil
import sys

import pytest

from harness import REPOSITORY
from outlast._ledger import history
from outlast._ledger.campaign import rows
from outlast._ledger.database import open_ledger

# For each copy of a ledger, a fork that dies at its n-th statement. A tiny cache sends changes to the file early.
KILLING = """
    import importlib, itertools, os, pathlib, shutil, signal, sqlite3, sys
    from outlast._ledger.database import open_ledger

    format, connect = importlib.import_module(sys.argv[1]).FORMAT, sqlite3.connect
    for moment in itertools.count():
        shutil.copy("released", f"{moment}.sqlite")
        if not os.fork():
            statements = itertools.count()
            def doomed(*arguments, **options):
                connection = connect(*arguments, **options)
                connection.execute("PRAGMA cache_size = 1")
                connection.set_trace_callback(
                    lambda _: next(statements) == moment and os.kill(os.getpid(), signal.SIGKILL)
                )
                return connection
            sqlite3.connect = doomed
            open_ledger(pathlib.Path(f"{moment}.sqlite"), format, write=True)
            os._exit(0)
        if not os.wait()[1]:
            break
"""


@pytest.mark.parametrize(
    ("module", "released"),
    [
        (rows, "ledger/campaign/format-1/ledger.sqlite"),
        (history, "pytest_plugin/main/history/ledgers/format-1.sqlite"),
    ],
    ids=["campaign", "pytest"],
)
def test_chaos_in_a_migration(project, module, released):
    def contents(path, write):
        with contextlib.closing(open_ledger(path, module.FORMAT, write=write)) as ledger:
            assert ledger.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            return list(ledger.iterdump())

    shutil.copy(REPOSITORY / "tests" / released, project.root / "released")
    assert project.run(sys.executable, project.write("kill.py", KILLING), module.__name__).code == 0
    whole, killed = contents(project.root / "released", False), sorted(project.root.glob("*.sqlite"))
    print(f"faults: {len(killed) - 1}")
    assert len(killed) > 10 and any(path.read_bytes()[:1] != b"\0" for path in project.root.glob("*-journal"))
    for number, path in enumerate(killed):
        assert contents(path, write=number % 2 == 0) == whole
