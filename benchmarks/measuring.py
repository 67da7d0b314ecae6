"""Built-in timing beside hyperfine's, and how long `compare` takes on a large campaign."""

import json
import random
import shutil
import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path

import outlast
from benchmarks import ledgers
from benchmarks.measure import SCRIPTS, Row, environment, in_turns, seconds

COMMAND = "sleep 0.01"
TURNS, REPEATS = 10, 30


def _timing(folder: Path) -> Iterator[Row]:
    file = folder / "outlast.toml"
    file.write_text(f"[jobs.a]\nrun = '{COMMAND}'\nrepeats = {REPEATS}\nwarmup = 3\n")
    peers = {
        "with the shell's start": ["-N", f"/bin/sh -ec '{COMMAND}'"],
        "less the shell's start": [COMMAND],
    }
    times: dict[str, list[float]] = {name: [] for name in peers}
    for _ in range(TURNS):
        seconds([SCRIPTS / "outlast", "run", "--fresh"], folder)
        for name, words in peers.items():
            argv = ["hyperfine", "--warmup=3", f"--runs={REPEATS}", "--export-json=peer.json", *words]
            subprocess.run(argv, cwd=folder, env=environment(), capture_output=True, check=True)
            times[name] += json.loads((folder / "peer.json").read_text())["results"][0]["times"]
    own = statistics.median(record["wall_time"] for record in outlast.load(file).records())
    for name, theirs in times.items():
        middle, deviation = statistics.median(theirs), statistics.stdev(theirs)
        detail = (
            f"{1e3 * own:.2f} ms against {1e3 * middle:.2f} ± {1e3 * deviation:.2f}; {len(theirs)} runs each"
        )
        work = f"`wall_time` of `{COMMAND}`, from hyperfine's {name}"
        yield Row(work, abs(own - middle) / deviation, "of its deviation", 1, detail)


def _compare(folder: Path) -> Row:
    file, dice = folder / "outlast.toml", random.Random(0)
    file.write_text(
        f"[jobs.a]\nmatrix.n = {list(range(1000))}\nmatrix.side = {list(range(10))}\nrun = 'true'\nrepeats = 10\n"
        "metrics.time = { pattern = '(.+)', unit = 's' }\n"
    )
    ledgers.fill_repeats(file, lambda _: round(dice.lognormvariate(0, 0.03), 4))
    argv = [SCRIPTS / "outlast", "compare", "--axis=side", "--base=0"]
    took = in_turns({"compare": lambda: seconds(argv, folder)})["compare"]
    return Row(
        "`compare` on 10,000 cells of 10 repeats",
        took,
        "s",
        10,
        (folder / "benchmark.log").read_text().splitlines()[-1],
    )


def run(folder: Path) -> Iterator[Row]:
    if shutil.which("hyperfine"):
        (folder / "timing").mkdir()
        yield from _timing(folder / "timing")
    yield _compare(folder)
