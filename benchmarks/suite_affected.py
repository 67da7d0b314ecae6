"""`--outlast-affected` on real projects, beside a full run and pytest-testmon, and `--outlast-watch` with PyTorch.

AFFECTED_ONLY names the projects.
"""

import importlib.util
import itertools
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import edits, sdists, suites
from benchmarks.measure import ROUNDS, SCRIPTS, Rounds, Row, environment, in_turns, seconds

_EDITS = 15
_TESTMON = ["-p", "pytest-testmon", "--testmon"]
# For each project: its version, pytest's arguments, and the files to edit.
_PROJECTS = {
    "boltons": ("25.0.0", ["--noconftest", "tests"], "boltons/*.py"),  # pytest 9 rejects its conftest file
    "cbor2": ("5.6.5", ["-o", "addopts=", "-p", "hypothesispytest", "tests"], "cbor2/*.py"),
    "networkx": ("3.6.1", ["networkx"], "networkx/**/*.py"),
}


def run(folder: Path) -> Iterator[Row]:
    if importlib.util.find_spec("torch"):
        yield from _watch(suites.make_suite(folder / "watch"))
    for name in os.environ.get("AFFECTED_ONLY", " ".join(_PROJECTS)).split():
        project = _Project(name, folder)
        yield from project.recording()
        yield from project.unchanged()
        yield project.edited()


class _Project:
    def __init__(self, name: str, folder: Path) -> None:
        version, self._arguments, self._edited = _PROJECTS[name]
        self._name, self._root, self._state = name, sdists.unpack(name, version, folder), folder / name
        sdists.build(self._root, name, "-O2")
        self._ours = partial(
            self._pytest, *suites.outlast(), f"--outlast-state={self._state}", "--outlast-timeout=60"
        )
        self._affected = partial(self._ours, "--outlast-affected")
        self._ours()  # for the bytecode and the tests' times

    def _pytest(self, *flags: str) -> float:
        datafile = str(self._state / "testmon")
        return suites.run_pytest(
            self._root, *flags, *self._arguments, codes=(0, 1, 2), TESTMON_DATAFILE=datafile
        )

    def recording(self) -> Iterator[Row]:
        def anew() -> float:
            for file in self._state.glob("results.*"):
                file.unlink()
            return self._affected()

        def testmon_anew() -> float:
            for file in self._state.glob("testmon*"):
                file.unlink()
            return self._pytest(*suites.xdist(), *_TESTMON)

        peers = in_turns({"full": partial(self._pytest, *suites.xdist()), "recording": testmon_anew})
        theirs = peers["recording"] / peers["full"]
        yield Row(f"{self._name}: testmon's recording run, under xdist", theirs, "of a full run")
        taken = in_turns({"full": self._ours, "recording": anew})
        self._full, totals = taken["full"].median, suites.last_line(self._root)
        yield Row(
            f"{self._name}: the recording run, on Python {sys.version_info.major}.{sys.version_info.minor}",
            taken["recording"] / taken["full"],
            "of a full run",
            1.15 if sys.version_info >= (3, 12) else round(theirs.median, 2),
            f"a full run takes {self._full:.1f} s; {totals}",
        )

    def unchanged(self) -> Iterator[Row]:
        taken = in_turns({"testmon": partial(self._pytest, *_TESTMON), "ours": self._affected})
        work, ours = f"{self._name}: nothing changed", taken["ours"]
        ran = re.search("affected: (.*)", (self._root / "benchmark.log").read_text())[1]
        yield Row(work, ours / self._full, "of a full run", 0.1, f"{ours:.1f} s; {ran}")
        yield Row(work, ours / taken["testmon"], "of testmon", 1, f"{taken['testmon']:.1f} s")

    def edited(self) -> Row:
        shutil.copytree(self._state, clean := self._state.with_name(f"{self._name}-clean"))
        files, times = [file for file in self._root.glob(self._edited) if "tests" not in file.parts], []
        for edit in edits.draw(files, _EDITS, seed=0, kinds=["body"]):
            shutil.copytree(clean, self._state, dirs_exist_ok=True)
            shutil.rmtree(self._root / ".pytest_cache", ignore_errors=True)
            with edit.made():
                times.append(self._affected() / self._full)
        work = f"{self._name}: {_EDITS} seeded edits of functions' bodies"
        return Row(work, Rounds(tuple(times)), "of a full run", 0.15, f"mean {statistics.fmean(times):.2f}")


def _watch(root: Path) -> Iterator[Row]:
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
        ours = Rounds(tuple(watched() for _ in range(3 * ROUNDS)))
    finally:
        watching.terminate()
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
        peers["fast"]()  # which starts the daemon
    taken = in_turns(peers)
    work = "from a save to the result, with PyTorch imported"
    detail = f"{ours:.2f} s and {taken['new']:.2f} s"
    yield Row(work, ours / taken["new"].median, "of a new pytest", 0.25, detail)
    if "fast" in taken:
        yield Row(f"{work}, under pytest-fast", taken["fast"] / taken["new"], "of a new pytest")
