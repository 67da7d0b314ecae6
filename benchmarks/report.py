"""A report of 10,000 cells and 100,000 attempts, each attempt with a log and a metric."""

import contextlib
import shutil
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from benchmarks import ledgers
from benchmarks.measure import SCRIPTS, Row, in_turns, seconds
from outlast._campaign.config.folder import DEFAULT_NAME, StateFolder

CELLS, ROUNDS = 10_000, 10
JOB = """
[jobs.{name}]
matrix.engine = {engines}
matrix.threads = {threads}
run = './bench.sh "$engine" "$threads"'
metrics.ops = {{ pattern = 'ops=(\\S+)', unit = "ops/s", reference = 1.5, lower = -0.1 }}
"""
LOG = b"".join(b"step %3d of 100: 1048576 keys written, no errors so far\n" % step for step in range(100))


def run(folder: Path) -> Iterator[Row]:
    # Small jobs make the largest index, since it shows their matrices, and the most charts.
    yield from _measure(folder, jobs=50, threads=10)
    yield from _measure(folder, jobs=1, threads=100)


def _measure(folder: Path, jobs: int, threads: int) -> Iterator[Row]:
    engines = [f"engine-{number}" for number in range(CELLS // jobs // threads)]
    values = {"engines": engines, "threads": list(range(1, threads + 1))}
    file, site, state = folder / "outlast.toml", folder / "site", StateFolder(folder / DEFAULT_NAME)
    file.write_text("".join(JOB.format(name=f"bench{number}", **values) for number in range(jobs)))
    state.ledger.unlink(missing_ok=True)
    ledgers.fill(file, ROUNDS)
    _vary(state.ledger)
    if not state.attempts.exists():
        for attempt in range(1, CELLS * ROUNDS + 1):
            (log := Path(state.log(attempt))).parent.mkdir(parents=True, exist_ok=True)
            log.write_bytes(LOG)

    def report() -> float:
        flags = ["--html", site, "--junit", "junit.xml", "--csv", "attempts.csv"]
        return seconds([SCRIPTS / "outlast", "report", *flags], folder)

    def from_nothing() -> float:
        shutil.rmtree(site, ignore_errors=True)
        return report()

    took = in_turns(
        {"report": from_nothing, "status": lambda: seconds([SCRIPTS / "outlast", "status", "--json"], folder)}
    )
    pages, charts = (len(list(site.rglob(pattern))) for pattern in ("*.html", "*.svg"))
    size = sum(path.stat().st_size for path in site.rglob("*.*"))
    work = f"{CELLS:,} cells in {jobs} job{'s' * (jobs > 1)}, {CELLS * ROUNDS:,} attempts"
    made = f"{pages:,} pages and {charts} charts, {size / 1e6:.0f} MB"
    ratio = f"{took['report'] / took['status']:.0f} times `status --json`"
    yield Row(f"{work}: HTML, JUnit and CSV", took["report"], "s", 30, f"{made}; {ratio}")
    yield Row(f"{work}: `index.html`", (site / "index.html").stat().st_size / 1e6, "MB", 2)


def _vary(ledger: Path) -> None:
    """Charts of the same values would be drawn only once."""
    with contextlib.closing(sqlite3.connect(ledger)) as connection, connection:
        connection.execute("UPDATE attempts SET metrics = json_object('ops', 1.4 + id * id % 9973 / 5e4)")
        connection.execute(
            "UPDATE standings SET samples = json_object('ops', json_array(1.4 + attempt * attempt % 9973 / 5e4))"
        )
