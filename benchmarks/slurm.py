"""Campaigns on a Slurm sandbox: 40 trivial cells beside ReFrame, and the load of an idle wait.

Needs what the tests' Slurm sandbox needs. ReFrame is installed into the user's cache folder on first use.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import SCRIPTS, Rounds, Row, environment, in_turns, repeated, seconds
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
        yield _cancelling(folder, cluster)


def _beside_reframe(folder: Path, conf: str) -> Iterator[Row]:
    reframe = _install_reframe()
    calls: dict[str, list[Counter[str]]] = {}

    def timed(name: str, files: dict[str, str], argv: list[str | Path]) -> float:
        here = Path(tempfile.mkdtemp(dir=folder))
        for file, text in files.items():
            (here / file).write_text(text)
        elapsed = seconds(argv, here, SLURM_CONF=conf, HOME=str(here), PATH=_counting_path(here))
        calls.setdefault(name, []).append(_calls(here))
        assert _calls(here)["sbatch"] == CELLS, calls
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
    for name, rounds in calls.items():
        for program in sorted(set().union(*rounds) - {"sbatch"}):
            counts = Rounds(tuple(made[program] for made in rounds))
            yield Row(f"`{program}` for those cells, by {name}", counts, "calls")


@contextlib.contextmanager
def _all_queued(folder: Path, cluster: Sandbox) -> Iterator[Path]:
    """A sweep whose jobs are all held in the queue, in the folder that is yielded. SIGTERM then ends it."""
    here = Path(tempfile.mkdtemp(dir=folder))
    campaign = CAMPAIGN.format(max_jobs=QUEUED, options=["--hold"], numbers=list(range(QUEUED)))
    (here / "outlast.toml").write_text(campaign)
    env = environment(SLURM_CONF=str(cluster.conf), PATH=_counting_path(here))
    with subprocess.Popen(
        [SCRIPTS / "outlast", "run"], cwd=here, env=env, stdout=subprocess.DEVNULL
    ) as runner:
        try:
            while len(cluster.queue()) < QUEUED:
                assert runner.poll() is None, "the sweep ended early"
                time.sleep(1)
            yield here
        finally:
            runner.terminate()
    assert not cluster.queue(), "jobs were left queued"


def _idle_wait(folder: Path, cluster: Sandbox) -> Row:
    def polls() -> float:
        with _all_queued(folder, cluster) as here:
            time.sleep(SETTLING)
            before = _calls(here)
            time.sleep(WATCHED)
            return 10 * (_calls(here) - before)["squeue"] / WATCHED

    detail = f"for {WATCHED} s, from {SETTLING} s after the last submission"
    return Row(f"Idle wait on {QUEUED} queued jobs", repeated(polls), "squeue calls per 10 s", 1, detail)


def _cancelling(folder: Path, cluster: Sandbox) -> Row:
    scancels = []

    def seconds_to_stop() -> float:
        with _all_queued(folder, cluster) as here:
            start = time.perf_counter()
        scancels.append(_calls(here)["scancel"])
        return time.perf_counter() - start

    taken = repeated(seconds_to_stop)
    return Row("Cancelling those on SIGTERM", taken, "s", None, f"with at most {max(scancels)} scancel")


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
