"""The verdicts on a real Redis, started as in `examples/redis`: like with like, and a bisection."""

import json
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import SCRIPTS, Row, environment, seconds

EXAMPLE = Path(__file__).parent.parent / "examples/redis/outlast.toml"
COPIES, COMMITS, CULPRIT = 21, 64, 41


def _campaign(folder: Path, matrix: str) -> str:
    folder.mkdir()
    lines = [line for line in EXAMPLE.read_text().splitlines() if not line.startswith("matrix.")]
    return "\n".join([*lines, "env.command = 'set'", matrix]).replace("-n 20000", "-n 5000")


def _comparisons(folder: Path) -> Iterator[Row]:
    matrix = f"matrix.copy = {list(range(COPIES))}\nenv.fsync = 'off'"
    text = _campaign(folder, matrix)
    (folder / "outlast.toml").write_text(text)
    seconds([SCRIPTS / "outlast", "run"], folder)
    argv = [SCRIPTS / "outlast", "compare", "--axis=copy", "--base=0", "--json"]
    rows = json.loads(subprocess.check_output(argv, cwd=folder, env=environment()))["comparisons"]
    verdicts = Counter(row["verdict"] for row in rows)
    ratios = sorted(row["ratio"] for row in rows)
    detail = f"{verdicts['same']} same, {verdicts['unsure']} unsure; ratios from {ratios[0]:.2f} to {ratios[-1]:.2f}"
    alarms = verdicts["better"] + verdicts["worse"]
    yield Row(
        f"Redis: {len(rows)} comparisons of like with like, 10 repeats", alarms, "false alarms", 0, detail
    )


def _bisection(folder: Path) -> Iterator[Row]:
    text = _campaign(folder, "[source]\nrepo = 'upstream'")
    text = text.replace("setup = '''", "setup = '''\nfsync=$(cat \"$OUTLAST_CHECKOUT/fsync\")")
    (folder / "outlast.toml").write_text(text)
    (upstream := folder / "upstream").mkdir()

    def git(*arguments: str) -> str:
        who = ("-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid")
        return subprocess.check_output(["git", *who, *arguments], cwd=upstream, text=True).strip()

    git("init", "--quiet", "--initial-branch=main")
    for number in range(COMMITS + 1):
        (upstream / "fsync").write_text("always" if number >= CULPRIT else "off")
        git("add", "fsync")
        git("commit", "--quiet", "--allow-empty", f"--message={number}")
    seconds(
        [SCRIPTS / "outlast", "bisect", "redis", "--metric=ops", f"--good=main~{COMMITS}"], folder, (0, 1)
    )
    lines = (folder / "benchmark.log").read_text().splitlines()
    wrong = git("rev-parse", f"main~{COMMITS - CULPRIT}") not in lines[-1]
    runs = sum(line.startswith("passed") for line in lines)
    work = f"Redis: `bisect --metric` for the one of {COMMITS} commits that turns on fsync"
    yield Row(work, wrong, "missed", 0, f"{runs} runs; {lines[-1].partition('(')[2].rstrip(')')}")


def run(folder: Path) -> Iterator[Row]:
    if shutil.which("redis-benchmark"):
        yield from _comparisons(folder / "alike")
        yield from _bisection(folder / "bisect")
