"""What the campaign runner costs: for each cell, for a large campaign, to start, and while it waits."""

import os
import pty
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.measure import ROUNDS, SCRIPTS, Rounds, Row, environment, in_turns, repeated, seconds

CELLS = 2000
OUTLAST = SCRIPTS / "outlast"


def run(folder: Path) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as in_memory:
        yield _trivial_cells(Path(in_memory), "tmpfs", 0.35)
    yield _trivial_cells(folder, "disk, synced", 0.6)
    yield from _large_campaign(folder)
    start = repeated(lambda: seconds([OUTLAST, "--help"], folder), 9)
    yield Row("`outlast --help`", start, "s", 0.3)
    for on_terminal in (False, True):
        yield _waiting(folder, on_terminal)


def _trivial_cells(folder: Path, where: str, target: float) -> Row:
    numbers = list(range(CELLS))
    (folder / "numbers").write_text("".join(f"{number}\n" for number in numbers))
    (folder / "outlast.toml").write_text(
        f"partitions.local.max_jobs = 2\n[jobs.a]\nmatrix.n = {numbers}\nrun = 'true'\n"
    )

    def outlast() -> float:
        shutil.rmtree(folder / ".outlast", ignore_errors=True)
        os.sync()
        return seconds([OUTLAST, "run"], folder)

    # All three start the same shell for each job; bash, which GNU parallel might pick, is slower.
    parallel = ["parallel", "--will-cite", "-j2", "--joblog", "jobs.log", "-a", "numbers", "true"]
    taken = in_turns(
        {
            "outlast": outlast,
            "parallel": lambda: seconds(parallel, folder, PARALLEL_SHELL="/bin/sh", TMPDIR=str(folder)),
            "xargs": lambda: seconds(["xargs", "-P2", "-n1", "-a", "numbers", "sh", "-c", "true"], folder),
        }
    )
    detail = ", ".join(f"{name} {value:.2f} s" for name, value in taken.items())
    ratio = taken["outlast"] / taken["parallel"]
    return Row(f"{CELLS:,} cells of `true` on 2 slots, {where}", ratio, "of GNU parallel", target, detail)


def _large_campaign(folder: Path) -> Iterator[Row]:
    """`status` is measured with a passed attempt and a metric in the ledger for every cell."""
    from benchmarks.ledgers import fill

    commands = {"run --dry-run": False, "status": True, "status --json": True}
    taken: dict[str, list[list[Rounds]]] = {command: [] for command in commands}
    for size in (10, 100):
        home = folder / f"large-{size}"
        home.mkdir()
        axes = f"matrix.a = {list(range(size))}\nmatrix.b = {list(range(100))}\nmatrix.c = {list(range(10))}"
        (home / "outlast.toml").write_text(f"[jobs.a]\n{axes}\nrun = 'true'\nmetrics.t.pattern = 't=(.+)'\n")
        for command, after_a_sweep in commands.items():
            if after_a_sweep and not (home / ".outlast").exists():
                fill(home / "outlast.toml", rounds=1)
            rounds = [_time_and_memory(command, home) for _ in range(ROUNDS)]
            taken[command].append(list(map(Rounds, zip(*rounds, strict=True))))
    for command, ((small, _), (large, memory)) in taken.items():
        yield Row(f"`{command}` on 100,000 cells", large, "s", 5)
        yield Row(f"`{command}` on 100,000 cells, peak memory", memory / 1e6, "MB", 500)
        yield Row(f"`{command}` on 100,000 cells", large / small, "of 10,000 cells", 12)


def _time_and_memory(command: str, folder: Path) -> tuple[float, float]:
    # A child's peak starts from its parent's size, so the parent that measures it must be a small one.
    measure = (
        "import os,sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"
    )
    taken = seconds([SCRIPTS / "python", "-Sc", measure, OUTLAST, *command.split()], folder)
    return taken, 1024 * float((folder / "benchmark.log").read_text().split()[-1])


def _waiting(folder: Path, on_terminal: bool) -> Row:
    home = folder / f"waiting-{on_terminal}"
    home.mkdir()
    (home / "outlast.toml").write_text("[jobs.a]\nmatrix.n = [1, 2, 3]\ntimeout = '1h'\nrun = 'sleep 600'\n")
    screen, terminal = pty.openpty()
    output = terminal if on_terminal else subprocess.DEVNULL
    env = environment(TERM="xterm")
    with subprocess.Popen([OUTLAST, "run"], cwd=home, env=env, stdout=output, stderr=output) as runner:

        def used() -> float:
            family = [psutil.Process(runner.pid), *psutil.Process(runner.pid).children()]
            # In nanoseconds, since `cpu_times` counts in ticks of 10 ms.
            return (
                sum(int(Path(f"/proc/{each.pid}/schedstat").read_text().split()[0]) for each in family) / 1e9
            )

        time.sleep(2)
        before, window = used(), 8
        time.sleep(window)
        share = (used() - before) / window
        runner.terminate()
    os.close(screen)
    os.close(terminal)
    return Row(
        f"A waiting runner and its supervisors{', on a terminal' * on_terminal}",
        100 * share,
        "% of a core",
        1,
    )
