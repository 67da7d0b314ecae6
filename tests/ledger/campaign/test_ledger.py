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
    then = json.loads(project.read(f"{name}.json"))
    if name == "plain":
        # That release took the median of two rungs' values. Each is still with its attempt.
        assert [each["metrics"]["t"] for each in cells[2]["attempts"][1:]] == then[2]["metrics"]["t"][
            "samples"
        ]
        then[2]["metrics"]["t"] = {"unit": "s", "samples": [1.0], "median": 1.0}
    else:
        assert "commit 74c6ea5e20: 1 cell fails" in project.expect(0, "status", "following.toml").out
        project.expect(0, "report", "following.toml", "--html=site", "--markdown=summary.md")
        assert "`commit 74c6ea5e20`: 1 cell fails" in project.read("summary.md")
    assert holds(cells, then), cells
    assert ledger.read_bytes() == (RELEASED / "ledger.sqlite").read_bytes()


@pytest.mark.usefixtures("ledger")
def test_a_released_ledger_is_carried_on(project):
    assert project.sweep(1, "plain.toml").out.startswith(
        "4 cells: 2 done, 1 spent, 1 blocked by those, 0 to do"
    )
    Repository(project).commit()
    assert "stress[plan=b]  round 3" in project.expect(0, "soak", "following.toml", "--cells", "1").out


@pytest.fixture
def bounds(project):
    """The release ran `steady` under two bounds, and the file is back at the first. It has its logs."""
    shutil.copytree(RELEASED.with_name("format-1-bounds"), project.root / ".outlast")
    (project.root / ".outlast/bounds.toml").rename(project.root / "outlast.toml")
    project.write("tried/.keep")


@pytest.mark.usefixtures("bounds")
def test_released_passes_stand_and_a_broken_set_starts_again(project):
    assert project.expect(0, "status").out.splitlines()[3] == "passed    lucky  ms 210  after 1 failed try"
    project.sweep(75)
    cells = project.cells()
    assert len(project.lines("ran")) == 2 and cells["slow"]["metrics"]["ms"]["samples"] == [215, 225]
    assert [(cell["state"], cell["tries"]) for cell in cells.values()].count(("passed", 0)) == 3
    assert cells["slow"]["tries"] == 3


@pytest.mark.usefixtures("bounds")
def test_released_runs_are_judged_again_from_their_logs(project):
    project.edit("upper = 0.1 }", "upper = 0.15 }\nmetrics.last.pattern = '(\\d)'")
    before = project.cells()
    project.sweep()
    for cells in (before, project.cells()):
        assert {cell["state"] for cell in cells.values()} == {"passed"}
        assert cells["slow"]["metrics"]["ms"]["samples"] == [215, 225]
        assert cells["steady"]["metrics"]["last"]["samples"] == [7, 7]
    assert not project.lines("ran")


@pytest.mark.usefixtures("bounds")
def test_an_edit_to_a_bound_stays_with_the_released_definition_last_used(project):
    project.edit("repeats = 2", "repeats = 3")
    project.sweep(0, "--select", "steady")
    project.edit("upper = 0.1", "upper = 0.2")
    assert project.states()["steady"] == "passed" and len(project.lines("ran")) == 1


@pytest.fixture
def second(project):
    """Written by the second release, which passed every job but `spent` and `cargo`. It has its logs."""
    shutil.copytree(RELEASED.with_name("format-2"), project.root / ".outlast")
    (project.root / ".outlast/campaign.toml").rename(project.root / "outlast.toml")
    project.write("script.sh", "#!/bin/sh\n").chmod(0o755)
    project.env["CC"] = "gcc"


@pytest.mark.usefixtures("second")
def test_the_second_releases_wrong_verdicts_are_mended_and_nothing_else_runs(project):
    before = project.cells()
    project.sweep(75)
    assert project.lines("ran") == ["variable"]
    for cells in (before, project.cells()):
        others = {name: cell["state"] for name, cell in cells.items() if cell["state"] != "passed"}
        assert others == {"spent": "spent", "coloured": "failed"}
        assert cells["cargo"]["metrics"]["ns"]["median"] == 1412.25
        assert list(cells["google"]["metrics"]) == ["time:copy"]
    assert "Judged" not in project.sweep(75).out
    (project.root / "script.sh").chmod(0o644)
    assert project.states()["script"] == "pending"


@pytest.mark.usefixtures("second")
def test_the_second_releases_verdicts_stand_without_their_logs(project):
    shutil.rmtree(project.root / ".outlast/attempts")
    assert "8 cells: 6 done, 2 spent, 0 to do" in project.sweep(1).out
    assert project.lines("ran") == ["variable"]


def test_the_second_releases_soak_keeps_its_step_its_bisections_and_its_tests(project):
    """One commit halved `ops` and a later one broke `stress`. Of each attempt, `status.json` has six keys."""
    shutil.copytree(RELEASED.with_name("format-2-soak"), project.root / ".outlast")
    (project.root / ".outlast/outlast.toml").rename(project.root / "outlast.toml")
    assert holds(list(project.cells().values()), json.loads(project.read(".outlast/status.json")))
    project.expect(0, "report", "--html=site", "--markdown=summary.md", "--csv=out.csv")
    summary = project.read("summary.md")
    assert "`commit 7b7741bb9b`: 1 cell fails" in summary and "`commit 4e8f61b8fc`: 1 metric" in summary
    assert len(project.read("out.csv").splitlines()) == 1 + 121
    Repository(project).commit(ops="500")
    assert "stress  round 11" in project.expect(1, "soak", "--rounds=1").out


def test_format_5_keeps_what_a_bisection_has_measured(project):
    """A commit made `time` 30% slower, and the machine doubled it."""
    shutil.copytree(RELEASED.with_name("format-5"), project.root / ".outlast")
    (project.root / ".outlast/outlast.toml").rename(project.root / "outlast.toml")
    assert "commit c00d929910: 1 metric in 1 cell (time 30% slower)" in project.expect(0, "status").out
    assert [(each["old"], each["new"]) for each in project.cells()["bench"]["changes"]] == [(1000, 2600)]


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
