"""The verdicts on a real Redis: like with like, and a bisection."""

import json
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import SCRIPTS, Row, environment, seconds

COPIES, COMMITS, CULPRIT = 21, 64, 41
JOB = r"""
[jobs.redis]
setup = '''
cd "$OUTLAST_TMP"
if [ "$fsync" = off ]; then log="--appendonly no"; else log="--appendonly yes --appendfsync $fsync"; fi
redis-server --port 0 --unixsocket redis.sock --save "" $log &
until redis-cli -s redis.sock ping 2>/dev/null | grep -q PONG; do sleep 0.02; done
'''
run = 'cd "$OUTLAST_TMP"; redis-benchmark -s redis.sock -t "$command" -n 5000 -c 20 --csv'
metrics.ops = { pattern = '^"[A-Z]+","([\d.]+)"', unit = "ops/s", better = "higher" }
warmup = 1
repeats = 10
interleave = true
exclusive = true
timeout = "1m"
env.command = 'set'
"""


def _campaign(folder: Path, matrix: str) -> str:
    folder.mkdir()
    return JOB + matrix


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
