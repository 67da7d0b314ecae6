import os
import resource
import shutil
import subprocess
import sys

import pytest

from harness import SCRIPTS
from report.support import ALL, Page, report

TWO_JOBS = "jobs.a = { matrix.n = [1, 2], run = 'echo hello' }\njobs.b.run = 'true'"


@pytest.fixture
def swept(project):
    project.campaign(TWO_JOBS)
    project.sweep()
    return project


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_stale_pages_go_and_nothing_else_does(swept):
    report(swept)
    site = swept.root / "site"
    foreign = ["CNAME", "job-mine.html", f"cells/{'0' * 24}.html", "charts/mine.svg", ".outlast-notes"]
    for name in foreign:
        swept.write(f"site/{name}", "mine")
    shutil.copy(site / "job-b.html", site / "job-b-yesterday.html")
    shutil.copytree(site, site / "archive")
    (site / "folder.html").mkdir()
    os.utime(swept.write(f"site/.outlast-{'a' * 16}", "of a killed report"), (0, 0))
    swept.write(f"site/.outlast-{'b' * 16}", "of a report that is being written")
    before = contents(site)

    swept.campaign("jobs.a = { matrix.n = [1], run = 'echo hello' }")
    swept.expect(0, "report", "--html", "site")
    gone = before.keys() - contents(site).keys()
    assert sorted(name[:6] for name in gone) == [".outla", "cells/", "cells/", "job-b.", "logs/2"]
    assert {"job-b.html", f".outlast-{'a' * 16}"} < gone and all(
        swept.read(f"site/{name}") == "mine" for name in foreign
    )


def test_a_foreign_page_is_never_replaced(swept):
    swept.write("site/index.html", "my home page")
    assert "site/index.html was not written by outlast" in swept.expect(2, "report", "--html", "site").out
    assert contents(swept.root / "site") == {"index.html": b"my home page"}


def test_a_reader_keeps_the_whole_old_page_and_unchanged_pages_are_left_alone(swept):
    cell = report(swept).follow("b").follow("b").path
    inode, index = cell.stat().st_ino, swept.root / "site/index.html"
    old = index.read_bytes()
    with index.open("rb") as reader:
        swept.edit("hello", "goodbye")
        report(swept)
        assert reader.read() == old != index.read_bytes()
    assert cell.stat().st_ino == inode


def test_a_write_that_fails_keeps_the_old_report(swept):
    report(swept)
    before = contents(swept.root / "site")
    swept.edit("hello", "goodbye")
    swept.env["PYTHONDONTWRITEBYTECODE"] = "1"
    limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))}
    assert "cannot write site/cells/" in swept.expect(4, "report", "--html", "site", **limit).out
    assert contents(swept.root / "site") == before


def test_a_state_folder_that_cannot_be_written_will_do(swept):
    powerless = []
    if os.geteuid() == 0:
        powerless = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
        if not shutil.which("setpriv") or swept.run(*powerless, "true").code:
            pytest.skip("root can write anywhere, and setpriv cannot take that power away here")
    state = swept.root / ".outlast"
    before = contents(state)
    subprocess.run(["chmod", "-R", "a-w", state], check=True)
    try:
        assert swept.run(*powerless, "touch", state / "ledger.sqlite", state / "new").code == 1
        ran = swept.run(*powerless, SCRIPTS / "outlast", "report", *ALL)
    finally:
        subprocess.run(["chmod", "-R", "u+w", state], check=True)
    assert ran.code == 0 and "3 of 3 cells passed" in Page(swept.root / "site/index.html").text(), ran
    assert contents(state) == before


def test_bad_arguments_are_named_and_harm_nothing(swept):
    swept.write("file")
    before = contents(swept.root)
    for arguments, cause in {
        "": "say what to write",
        "missing.toml --html site": "missing.toml: no such file",
        "--state typo --html site": "typo holds no ledger",
        "outlast.toml --state typo --html site": "typo holds no campaign's ledger",
        "--html file": "cannot write file: a file is where a folder should be",
        "--csv file/out.csv": "cannot write file/out.csv",
        "--junit .outlast": "cannot write .outlast: Is a directory",
        "--csv outlast.toml": "--csv: outlast.toml is also what the report is made from",
        "--junit .outlast/ledger.sqlite": "is also what the report is made from",
        "--junit out --csv ./out": "--csv: out is also --junit",
    }.items():
        assert cause in swept.expect(2, "report", *arguments.split()).out
    assert contents(swept.root) == before


@pytest.mark.parametrize("ledger", ["ledger.sqlite", "history.sqlite"])
def test_a_damaged_ledger_is_named_and_left_alone(project, ledger):
    project.campaign(TWO_JOBS)
    project.write(f"state/{ledger}", "no database " * 100)
    assert f"{ledger} is damaged" in project.expect(2, "report", "--state", "state", *ALL).out
    assert contents(project.root).keys() == {"outlast.toml", f"state/{ledger}"}


def test_csv_can_be_piped(swept):
    piped = swept.run("sh", "-c", "outlast report --csv /dev/stdout 2>/dev/null | cut -d, -f3 | sort")
    assert piped.out.split() == ["a", "a", "b", "job"]


def test_libraries_are_loaded_only_when_needed(swept):
    def imported(*arguments):
        ran = swept.run(sys.executable, "-X", "importtime", "-m", "outlast", *arguments)
        assert ran.code == 0, ran
        return {library for library in ("jinja2", "matplotlib") if library in ran.out}

    assert imported("report", "--help") == set()
    assert imported("report", "--html", "site") == {"jinja2"}
