"""What the pytest plugin's benchmarks share: generated suites, the contenders' commands, and outcomes from JUnit."""

import sys
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.measure import seconds

HEAVY_IMPORTS = "import networkx, numpy, scipy.stats, sympy\n"
THREAD = "import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()\n"
# Each contender loads its own plugin and no other.
ONLY_NAMED_PLUGINS = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
PYTEST = [sys.executable, "-m", "pytest", "-q"]


def outlast(workers: int = 2) -> list[str]:
    return ["-p", "outlast", f"--outlast-jobs={workers}"]


def xdist(workers: int = 2) -> list[str]:
    return ["-p", "xdist", f"-n{workers}", "--max-worker-restart=100"]


def zygote(workers: int = 2) -> list[str]:
    return ["-p", "zygote", f"--workers={workers}", "--workers-max-restarts=100"]


def run_pytest(folder: Path, *arguments: str, codes: Sequence[int] = (0,), **env: str) -> float:
    return seconds([*PYTEST, *arguments], folder, codes, **ONLY_NAMED_PLUGINS, **env)


def last_line(folder: Path) -> str:
    """The totals that the last command run in `folder` printed."""
    return (folder / "benchmark.log").read_text(errors="replace").splitlines()[-1]


def make_suite(folder: Path, bodies: Sequence[str] = (), per_file: int = 200, conftest: str = "") -> Path:
    """A test for each body, which is one line."""
    folder.mkdir()
    (folder / "pytest.ini").write_text("[pytest]\n")
    (folder / "conftest.py").write_text(conftest)
    for first in range(0, len(bodies), per_file):
        numbered = enumerate(bodies[first : first + per_file], first)
        tests = "".join(f"def test_{number}(): {body}\n" for number, body in numbered)
        (folder / f"test_{first:06}.py").write_text(f"import os, time, conftest\n{tests}")
    return folder


def outcomes(junit: Path) -> dict[str, list[str]]:
    """By test: an entry for each of its testcases, such as "passed" or "failure error"."""
    found: dict[str, list[str]] = {}
    for case in ElementTree.parse(junit).iter("testcase"):
        marks = [child for child in case if child.tag in ("failure", "error", "skipped")]
        tags = " ".join("xfailed" if mark.get("type") == "pytest.xfail" else mark.tag for mark in marks)
        found.setdefault(f"{case.get('classname')}::{case.get('name')}", []).append(tags or "passed")
    return found


def differences(plain: dict[str, list[str]], ours: dict[str, list[str]]) -> list[str]:
    return [
        f"{test}: {plain.get(test)} plainly, not {ours.get(test)}"
        for test in sorted(plain.keys() | ours.keys())
        if plain.get(test) != ours.get(test)
    ]
