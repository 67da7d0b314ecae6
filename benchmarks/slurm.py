"""Campaigns on a Slurm sandbox: 40 trivial cells beside ReFrame, and the load of an idle wait.

Needs what the tests' Slurm sandbox needs. ReFrame is installed into the user's cache folder on first use.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import SCRIPTS, Row, environment, in_turns, seconds
from tests.campaign.backends.slurm.sandbox import Sandbox, unavailable

REFRAME = "reframe-hpc==4.10.4"
CELLS, MAX_JOBS = 40, 8
QUEUED, SETTLING, WATCHED = 500, 30, 90  # jobs, seconds, seconds

CAMPAIGN = """
[partitions.cluster]
scheduler = "slurm"
max_jobs = {max_jobs}
options = {options}

[jobs.trivial]
partition = "cluster"
matrix.n = {numbers}
run = "echo done"
expect = "done"
"""

REFRAME_SITE = {
    "systems": [
        {
            "name": "sandbox",
            "hostnames": [".*"],
            "partitions": [
                {
                    "name": "main",
                    "scheduler": "squeue",
                    "launcher": "local",
                    "environs": ["builtin"],
                    "max_jobs": MAX_JOBS,
                }
            ],
        }
    ]
}

REFRAME_TEST = f"""
import reframe as rfm
import reframe.utility.sanity as sn

@rfm.simple_test
class Trivial(rfm.RunOnlyRegressionTest):
    n = parameter(range({CELLS}))
    valid_systems = valid_prog_environs = ["*"]
    executable = "echo done"

    @sanity_function
    def printed(self):
        return sn.assert_found("done", self.stdout)
"""


def run(folder: Path) -> Iterator[Row]:
    if problem := unavailable():
        print(f"slurm: skipped, no sandbox: {problem}", file=sys.stderr)
        return
    with Sandbox() as cluster:
        yield from _beside_reframe(folder, str(cluster.conf))
        yield _idle_wait(folder, cluster)


def _beside_reframe(folder: Path, conf: str) -> Iterator[Row]:
    reframe = _install_reframe()
    calls: dict[str, Counter[str]] = {}

    def timed(name: str, files: dict[str, str], argv: list[str | Path]) -> float:
        here = Path(tempfile.mkdtemp(dir=folder))
        for file, text in files.items():
            (here / file).write_text(text)
        elapsed = seconds(argv, here, SLURM_CONF=conf, HOME=str(here), PATH=_counting_path(here))
        calls[name] = _calls(here)
        assert calls[name]["sbatch"] == CELLS, calls
        return elapsed

    campaign = CAMPAIGN.format(max_jobs=MAX_JOBS, options=[], numbers=list(range(CELLS)))
    checks = {"settings.py": f"site_configuration = {REFRAME_SITE}", "trivial.py": REFRAME_TEST}
    times = in_turns(
        {
            "outlast": lambda: timed("outlast", {"outlast.toml": campaign}, [SCRIPTS / "outlast", "run"]),
            "ReFrame": lambda: timed(
                "ReFrame", checks, [reframe, "-C", "settings.py", "-c", "trivial.py", "-r"]
            ),
        }
    )
    work = f"{CELLS} trivial cells on Slurm, {MAX_JOBS} at a time"
    detail = ", ".join(f"{name} {elapsed:.1f} s" for name, elapsed in times.items())
    yield Row(work, times["outlast"] / times["ReFrame"], "of ReFrame", 0.5, detail)
    detail = "; ".join(
        f"{name}: " + ", ".join(f"{count} {program}" for program, count in made.items())
        for name, made in calls.items()
    )
    yield Row("Slurm commands for those cells", calls["outlast"].total(), "calls", None, detail)


def _idle_wait(folder: Path, cluster: Sandbox) -> Row:
    campaign = CAMPAIGN.format(max_jobs=QUEUED, options=["--hold"], numbers=list(range(QUEUED)))
    (folder / "outlast.toml").write_text(campaign)
    env = environment(SLURM_CONF=str(cluster.conf), PATH=_counting_path(folder))
    with subprocess.Popen(
        [SCRIPTS / "outlast", "run"], cwd=folder, env=env, stdout=subprocess.DEVNULL
    ) as runner:
        try:
            while len(cluster.queue()) < QUEUED:
                assert runner.poll() is None, "the sweep ended early"
                time.sleep(1)
            time.sleep(SETTLING)
            before = _calls(folder)
            time.sleep(WATCHED)
            polls = (_calls(folder) - before)["squeue"]
        finally:
            stopping = time.perf_counter()
            runner.terminate()
    stopped = time.perf_counter() - stopping
    assert not cluster.queue(), "jobs were left queued"
    detail = (
        f"{polls} in {WATCHED} s, from {SETTLING} s after the last submission; "
        f"SIGTERM then cancelled all in {stopped:.1f} s with {_calls(folder)['scancel']} scancel"
    )
    return Row(f"Idle wait on {QUEUED} queued jobs", 10 * polls / WATCHED, "squeue calls per 10 s", 1, detail)


def _counting_path(folder: Path) -> str:
    """A PATH on which each Slurm program first notes that it was called."""
    (folder / "bin").mkdir()
    for program in ("sbatch", "squeue", "scancel", "sacct", "scontrol", "sinfo"):
        script = folder / "bin" / program
        script.write_text(
            f'#!/bin/sh\necho {program} >> "{folder}/calls"\nexec {shutil.which(program)} "$@"\n'
        )
        script.chmod(0o755)
    return f"{folder}/bin{os.pathsep}{environment()['PATH']}"


def _calls(folder: Path) -> Counter[str]:
    return Counter((folder / "calls").read_text().split())


def _install_reframe() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    venv = cache / "outlast-benchmarks" / REFRAME.replace("==", "-")
    if not (venv / "bin/reframe").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "--quiet", REFRAME], check=True)
    return venv / "bin/reframe"
