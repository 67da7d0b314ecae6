"""What `cpus` does to the spread of a Redis benchmark. The two variants of `examples/redis` take turns."""

import json
import shutil
import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import SCRIPTS, Row, environment, seconds

RUNS = 40

JOB = r"""
[jobs.{name}]
workdir = "$OUTLAST_TMP"
services.redis.command = 'redis-server --bind 127.0.0.1 --port $OUTLAST_PORT_REDIS --save ""'
run = 'redis-benchmark -p $OUTLAST_PORT_REDIS -t set -n 30000 -c 20 --csv'
metrics.ops.pattern = '^"SET","([\d.]+)"'
exclusive = true
"""


def run(folder: Path) -> Iterator[Row]:
    if not shutil.which("redis-benchmark"):
        return
    pinned = JOB.format(name="pinned") + "cpus = 1\nservices.redis.cpus = 1\n"
    (folder / "outlast.toml").write_text(JOB.format(name="unpinned") + pinned)
    seconds([SCRIPTS / "outlast", "soak", f"--rounds={RUNS}"], folder)
    status = subprocess.check_output([SCRIPTS / "outlast", "status", "--json"], cwd=folder, env=environment())
    for cell in json.loads(status)["cells"]:
        values = [attempt["metrics"]["ops"] for attempt in cell["attempts"]]
        low, middle, high = statistics.quantiles(values)
        detail = f"median {middle:,.0f} ops/s; the middle half spans {(high - low) / middle:.1%} of that"
        spread = 100 * statistics.stdev(values) / statistics.mean(values)
        yield Row(
            f"Redis, {cell['id']}: standard deviation of {RUNS} runs", spread, "% of the mean", None, detail
        )
