"""Ledgers of earlier releases open whole, and those that cannot be read are left untouched."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import pytest

from campaign.support import Repository

# Written by the first release, with what its `status` said. Never make these again: add a folder for a new format.
RELEASED = Path(__file__).with_name("format-1")


@pytest.fixture
def ledger(project):
    shutil.copytree(RELEASED, project.root, dirs_exist_ok=True)
    (project.root / ".outlast").mkdir()
    return (project.root / "ledger.sqlite").rename(project.root / ".outlast/ledger.sqlite")


def holds(now, then):
    """Later releases may add keys."""
    if isinstance(then, dict):
        return all(holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


@pytest.mark.parametrize("name", ["plain", "following"])
def test_a_released_ledger_reads_as_it_did(project, ledger, name):
    cells = list(project.cells(f"{name}.toml").values())
    assert holds(cells, json.loads(project.read(f"{name}.json"))), cells
    assert "first bad commit" in project.expect(0, "status", f"{name}.toml").out
    assert ledger.read_bytes() == (RELEASED / "ledger.sqlite").read_bytes()


@pytest.mark.usefixtures("ledger")
def test_a_released_ledger_is_carried_on(project):
    assert project.sweep(1, "plain.toml").out.startswith(
        "4 cells: 2 done, 1 spent, 1 blocked by those, 0 to do"
    )
    Repository(project).commit()
    assert "stress[plan=b]  round 3" in project.expect(0, "soak", "following.toml", "--cells", "1").out


def pragma(statement):
    def change(path):
        with contextlib.closing(sqlite3.connect(path)) as connection:
            connection.execute(f"PRAGMA {statement}")

    return change


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (pragma("user_version = 999"), "newer outlast"),
        (pragma("application_id = 7"), "not this kind of ledger"),
        (lambda path: path.write_text("not a database, " * 99), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "damaged"),
        (
            lambda path: path.write_bytes((whole := path.read_bytes())[:1024].ljust(len(whole), b"x")),
            "damaged",
        ),
    ],
    ids=["newer", "foreign", "text", "cut short", "overwritten"],
)
def test_a_ledger_that_cannot_be_read_is_named_and_left_untouched(project, ledger, spoil, said):
    spoil(ledger)
    before = ledger.read_bytes()
    for command in ("run", "status"):
        out = project.expect(2, command, "plain.toml").out
        assert said in out and str(ledger) in out
    assert ledger.read_bytes() == before
