"""`--outlast-affected` on all of networkx, beside a full run and pytest-testmon, and `--outlast-watch` with PyTorch."""

import importlib.util
import itertools
import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import edits, sdists, suites
from benchmarks.measure import ROUNDS, SCRIPTS, Row, environment, medians, seconds

_EDITS = 15
_TESTMON = ["-p", "pytest-testmon", "--testmon"]


def run(folder: Path) -> Iterator[Row]:
    yield from _networkx(sdists.unpack("networkx", "3.6.1", folder), folder / "state")
    if importlib.util.find_spec("torch"):
        yield _watch(suites.make_suite(folder / "watch"))


def _networkx(root: Path, state: Path) -> Iterator[Row]:
    def pytest(*flags: str) -> float:
        return suites.run_pytest(
            root, *flags, "networkx", codes=(0, 1, 2), TESTMON_DATAFILE=str(state / "testmon")
        )

    ours = partial(pytest, *suites.outlast(), f"--outlast-state={state}", "--outlast-timeout=60")
    xdist = partial(pytest, *suites.xdist())

    def anew(record: partial[float], files: str) -> float:
        for file in state.glob(files):
            file.unlink()
        return record()

    ours()  # for the bytecode and the tests' times
    taken = medians(
        {
            "full": ours,
            "recording": partial(anew, partial(ours, "--outlast-affected"), "results.*"),
            "xdist": xdist,
            "testmon": partial(anew, partial(xdist, *_TESTMON), "testmon*"),
        }
    )
    full, theirs = taken["full"], taken["testmon"] / taken["xdist"]
    python = f"Python {sys.version_info.major}.{sys.version_info.minor}"
    target = 1.15 if sys.version_info >= (3, 12) else round(theirs, 2)
    detail = f"{taken['recording']:.1f} s and {full:.1f} s; testmon under xdist: {theirs:.2f}"
    yield Row(
        f"networkx: the recording run, on {python}",
        taken["recording"] / full,
        "of a full run",
        target,
        detail,
    )

    idle = medians({"ours": partial(ours, "--outlast-affected"), "testmon": partial(pytest, *_TESTMON)})
    yield Row("nothing changed", idle["ours"] / full, "of a full run", 0.1, f"{idle['ours']:.1f} s")
    yield Row("the same", idle["ours"] / idle["testmon"], "of testmon", 1, f"{idle['testmon']:.1f} s")

    shutil.copytree(state, clean := state.with_name("clean"))
    files, times = [file for file in root.glob("networkx/**/*.py") if "tests" not in file.parts], []
    for edit in edits.draw(files, _EDITS, seed=0, kinds=["body"]):
        shutil.copytree(clean, state, dirs_exist_ok=True)
        shutil.rmtree(root / ".pytest_cache", ignore_errors=True)
        with edit.made():
            times.append(ours("--outlast-affected") / full)
    detail = f"from {min(times):.2f} to {max(times):.2f}; mean {statistics.fmean(times):.2f}"
    yield Row(
        f"the median of {_EDITS} seeded edits of functions' bodies",
        statistics.median(times),
        "of a full run",
        0.15,
        detail,
    )


def _watch(root: Path) -> Row:
    (root / "tests").mkdir()
    (root / "tests/test_it.py").write_text(
        "import torch, lib\ndef test_it(): assert lib.f(torch.ones(2)).sum()"
    )
    numbers = itertools.count(1)

    def save() -> float:
        (root / "tests/lib.py").write_text(f"def f(x): return x * {next(numbers)}")
        return time.perf_counter()

    save()
    command = [*suites.PYTEST, "-p", "outlast", "--outlast-watch"]
    watching = subprocess.Popen(
        command, cwd=root, env=environment(**suites.ONLY_NAMED_PLUGINS), stdout=subprocess.PIPE, text=True
    )

    def until(words: str) -> float:
        next(line for line in watching.stdout if words in line)
        return time.perf_counter()

    def watched() -> float:
        saved = save()
        taken = until("1 passed") - saved
        until("waiting for a save")
        return taken

    try:
        until("waiting for a save")
        watched()  # which waits for the server
        ours = statistics.median(watched() for _ in range(3 * ROUNDS))
    finally:
        watching.send_signal(signal.SIGINT)
        watching.communicate()

    def after_a_save(*command: str | Path, **env: str) -> float:
        save()
        return seconds(command, root, **suites.ONLY_NAMED_PLUGINS, **env)

    peers = {"new": partial(after_a_save, *suites.PYTEST)}
    if (fast := SCRIPTS / "pytest-fast").exists():  # its daemon ends by itself
        peers["fast"] = partial(
            after_a_save,
            fast,
            "--address",
            root / "socket",
            "--workers=1",
            "--ttl=8",
            PYTEST_PLUGINS="xdist.plugin,pytest_fast",
        )
    taken = medians(peers)
    detail = f"{ours:.2f} s and {taken['new']:.2f} s"
    if "fast" in taken:
        detail += f"; pytest-fast: {taken['fast'] / taken['new']:.2f}"
    return Row(
        "from a save to the result, with PyTorch imported",
        ours / taken["new"],
        "of a new pytest",
        0.25,
        detail,
    )
