"""Whether `soak` stays cheap as its history grows."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import psutil

from benchmarks.ledgers import fill
from benchmarks.measure import SCRIPTS, Row, environment, in_turns, repeated, seconds

TURNS = 10_000
FILES = 20_000
CAMPAIGN = f"""
source.repo = "upstream"
partitions.local.max_jobs = 2
jobs.vm.build = "true"
[jobs.stress]
needs = ["vm"]
matrix.n = {list(range(99))}
run = "true"
"""


def run(folder: Path) -> Iterator[Row]:
    yield _one_cell(_campaign(folder / "cron"))
    growth = repeated(lambda: _daemons_growth(_campaign(Path(tempfile.mkdtemp(dir=folder)))))
    yield Row(f"The daemon's memory after {TURNS:,} cells", growth, "of that after 1,000", 1.1)
    yield _large_repository(_campaign(folder / "large"))


def _large_repository(home: Path) -> Row:
    """What each cell's own copy of the checkout costs, once the first cell's has been made."""
    for number in range(FILES):
        (path := home / f"upstream/{number // 50}/{number}.c").parent.mkdir(exist_ok=True)
        path.write_text(f"// {number}\n" * 1000)
    subprocess.run(["git", "add", "."], cwd=home / "upstream", check=True)
    _commit(home)
    run = f"matrix.n = {list(range(21))}\nrun = 'touch \"$OUTLAST_CHECKOUT/built\"'"
    (home / "outlast.toml").write_text(
        f"source.repo = 'upstream'\npartitions.local.max_jobs = 1\n[jobs.a]\n{run}"
    )
    command = [SCRIPTS / "outlast", "run", "--fresh"]
    seconds([*command, "--select=a[n=0]"], home)  # clones, and checks out

    def cpu_seconds(*argv: str | Path) -> float:
        before = os.times()
        seconds(list(argv), home)
        after = os.times()
        return after.children_user + after.children_system - before.children_user - before.children_system

    def further_cell() -> float:
        return (cpu_seconds(*command) - cpu_seconds(*command, "--select=a[n=0]")) / 20

    copy = partial(cpu_seconds, "sh", "-c", "cp -a .outlast/checkouts copy; rm -rf copy")
    taken = in_turns({"cell": further_cell, "copy": copy})
    detail = f"CPU: {taken['cell']:.2f} s; cp -a and rm {taken['copy']:.1f} s"
    return Row(
        f"A further cell's checkout of {FILES:,} files",
        taken["cell"] / taken["copy"],
        "of a copy",
        None,
        detail,
    )


def _campaign(home: Path) -> Path:
    subprocess.run(["git", "init", "-q", home / "upstream"], check=True)
    (home / "outlast.toml").write_text(CAMPAIGN)
    _commit(home)
    return home


def _commit(home: Path) -> None:
    author = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid"]
    subprocess.run(
        ["git", *author, "commit", "-qm", "next", "--allow-empty"], cwd=home / "upstream", check=True
    )


def _one_cell(home: Path) -> Row:
    fill(home / "outlast.toml", rounds=10_000)

    def turn(new_commit: bool) -> float:
        if new_commit:
            _commit(home)
        return seconds([SCRIPTS / "outlast", "soak", "--cells", "1"], home)

    taken = in_turns({"new": lambda: turn(True), "same": lambda: turn(False)})
    detail = f"on a new commit, with its checkout and build; {taken['same']:.2f} s on the same commit"
    return Row(
        "`soak --cells 1` of `true`, with 1,000,000 attempts in the ledger", taken["new"], "s", 1, detail
    )


def _daemons_growth(home: Path) -> float:
    argv = [SCRIPTS / "outlast", "soak"]
    sizes = []
    with subprocess.Popen(argv, cwd=home, env=environment(), stdout=subprocess.PIPE) as daemon:
        assert daemon.stdout
        for turns, _ in enumerate((line for line in daemon.stdout if b"stress[" in line), 1):
            if turns % 100 == 0:
                _commit(home)
            if turns in (TURNS // 10, TURNS):
                sizes.append(psutil.Process(daemon.pid).memory_info().rss)
            if turns == TURNS:
                daemon.terminate()
    return sizes[1] / sizes[0]
