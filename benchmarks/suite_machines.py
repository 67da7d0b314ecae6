"""One suite on 16 machines with 50 ms of latency, beside the ideal time and xdist's `--tx`."""

import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.measure import Row, in_turns
from benchmarks.suites import last_line, make_suite, run_pytest

MACHINES, WORKERS, LATENCY = 16, 4, 0.05
# Each test notes when it ran. None starts before every worker is up, so start-up is left out for both contenders.
_CONFTEST = f"""
import os, time, pytest

@pytest.fixture(scope="session", autouse=True)
def everyone():
    with open("arrived", "ab") as file:
        file.write(b".")
    while os.path.getsize("arrived") < {MACHINES * WORKERS}:
        time.sleep(0.05)

def sleep(seconds):
    start = time.time()
    time.sleep(seconds)
    with open("times", "a") as file:
        file.write(f"{{start}} {{time.time()}}\\n")
"""
# Stands in for ssh, for both contenders: it runs the command here, and delays each direction by half the latency.
_SSH = f"""#!{sys.executable} -IS
import os, queue, subprocess, sys, threading, time

def delay(source, target):
    chunks = queue.SimpleQueue()
    def read():
        while True:
            data = os.read(source, 1 << 16)
            chunks.put((time.monotonic() + {LATENCY / 2}, data))
            if not data:
                return
    threading.Thread(target=read, daemon=True).start()
    while True:
        due, data = chunks.get()
        time.sleep(max(due - time.monotonic(), 0))
        if not data:
            return target.close()
        target.write(data)
        target.flush()

child = subprocess.Popen("exec " + sys.argv[-1], shell=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
threading.Thread(target=delay, args=(0, child.stdin), daemon=True).start()
delay(child.stdout.fileno(), sys.stdout.buffer)
os._exit(child.wait())
"""


def run(folder: Path) -> Iterator[Row]:
    (folder / "ssh").write_text(_SSH)
    (folder / "ssh").chmod(0o755)
    slots = MACHINES * WORKERS
    yield _race(folder, "0.5 s each", [0.5] * 30 * slots)
    yield _race(folder, "0.05 s to 1 s", [0.05 + 0.95 * (n * 0.618 % 1) ** 2 for n in range(40 * slots)])


def _race(folder: Path, kind: str, seconds: list[float]) -> Row:
    bodies = [f"conftest.sleep({each:.3f})" for each in seconds]
    suite = make_suite(folder / str(len(seconds)), bodies, conftest=_CONFTEST)
    run_pytest(suite, "--collect-only")
    specs = [f"--tx={WORKERS}*ssh=m{n}//python={sys.executable}//chdir={suite}" for n in range(MACHINES)]
    whole: dict[str, float] = {}

    def contender(name: str, *flags: str) -> float:
        for file in ("arrived", "times"):
            (suite / file).unlink(missing_ok=True)
        path = f"{folder}{os.pathsep}{os.environ['PATH']}"
        # With no cache there is no history, so neither knows how long the tests take.
        whole[name] = run_pytest(suite, "-p", "no:cacheprovider", "-p", "xdist", *specs, *flags, PATH=path)
        if not last_line(suite).startswith(f"{len(seconds)} passed"):
            raise RuntimeError(f"{name}: {last_line(suite)}")
        times = list(map(float, (suite / "times").read_text().split()))
        return max(times) - min(times)

    taken = in_turns(
        {
            "outlast": partial(contender, "outlast", "-p", "outlast", "--outlast"),
            "xdist": partial(contender, "xdist", "--dist=worksteal"),
        }
    )
    ideal = sum(seconds) / (MACHINES * WORKERS)
    detail = (
        f"{taken['outlast']:.1f} s for {ideal:.1f} s; xdist takes {taken['xdist'] / ideal:.2f} of it; "
        f"with start-up, {whole['outlast']:.0f} s against {whole['xdist']:.0f} s"
    )
    work = f"{len(seconds):,} sleeping tests, {kind}, on {MACHINES} machines of {WORKERS} workers, 50 ms away"
    return Row(work, taken["outlast"] / ideal, "of the ideal", 1.1, detail)
