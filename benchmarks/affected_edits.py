"""Seeded edits of real projects: the failing tests that `--outlast-affected` and pytest-testmon miss.

Each edit is followed by a run of each from its record of the clean project, and by a full run. AFFECTED_EDITS sets how
many edits there are in all, and AFFECTED_SEED picks others. A thousand take hours.
"""

import contextlib
import os
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from benchmarks import edits, sdists, suites
from benchmarks.measure import Row, seconds

EDITS, SEED = int(os.environ.get("AFFECTED_EDITS", "1000")), int(os.environ.get("AFFECTED_SEED", "0"))
_ANY_CODE = [code for code in range(-64, 256) if code != 3]  # but that of an internal error
_BUILD = [sys.executable, "setup.py", "-q", "build_ext", "--inplace", "--force"]


class Subject(NamedTuple):
    name: str
    version: str
    tests: list[str]
    edited: list[str]  # patterns of files
    is_compiled: bool = False


SUBJECTS = [
    Subject(
        "networkx",
        "3.6.1",
        ["networkx/readwrite", "networkx/algorithms/shortest_paths", "networkx/algorithms/traversal"],
        [
            "networkx/readwrite/**/*.py",
            "networkx/algorithms/shortest_paths/**/*.py",
            "networkx/classes/*graph.py",
        ],
    ),
    Subject(
        "boltons",
        "25.0.0",
        ["tests", "--noconftest", "--ignore=tests/test_socketutils.py"],
        ["boltons/*.py", "tests/*.txt"],
    ),
    Subject(
        "cbor2",
        "5.6.5",
        ["tests", "-k", "not invariant and not huge and not oversized"],
        ["cbor2/*.py", "source/*coder.c", "tests/conftest.py", "tests/examples.*"],
        is_compiled=True,
    ),
]


def run(folder: Path) -> Iterator[Row]:
    for subject in SUBJECTS:
        if os.environ.get("AFFECTED_ONLY", subject.name) == subject.name:
            yield _Trial(subject, folder).run(EDITS // len(SUBJECTS))


class _Trial:
    def __init__(self, subject: Subject, folder: Path) -> None:
        self._subject, self._root = subject, sdists.unpack(subject.name, subject.version, folder)
        self._outside = folder / f"{subject.name}-state"
        self._ours = [*suites.outlast(), "--outlast-timeout=20", f"--outlast-state={self._outside}/now"]
        self._testmon = [
            "-p",
            "pytest-testmon",
            "--testmon-forceselect",
            "-p",
            "timeout",
            "--timeout=20",
            "-o",
            "timeout_func_only=true",
        ]

    def run(self, count: int) -> Row:
        self._build()
        self._failures(*self._ours, "--outlast-affected")
        clean = self._failures(*self._testmon)
        shutil.copytree(self._outside / "now", self._outside / "clean")
        files = [file for pattern in self._subject.edited for file in self._root.glob(pattern)]
        tally: Counter[str] = Counter()
        for edit in edits.draw(files, count, SEED):
            name = str(edit)
            with edit.made(), self._built(edit):
                reused, theirs, everything = self._after_an_edit()
            # One that takes turns at failing is no miss, so a miss has to be a test that was reused.
            failing = everything - clean
            missed = failing & reused
            tally.update(edits=1, failing=bool(failing), ours=bool(missed), testmon=bool(failing - theirs))
            print(
                f"{name}: {len(failing)} fail, {len(reused)} reused, missed {sorted(missed)}", file=sys.stderr
            )
        work = f"{self._subject.name}: {tally['edits']} edits, of which {tally['failing']} fail a test"
        return Row(work, tally["ours"], "with a missed failure", 0, f"testmon: {tally['testmon']}")

    def _after_an_edit(self) -> tuple[set[str], set[str], set[str]]:
        """The tests that outlast has reused, those that fail under testmon, and all that fail."""
        shutil.rmtree(self._outside / "now")
        shutil.copytree(self._outside / "clean", self._outside / "now")
        ours = self._failures(*self._ours, "--outlast-affected")
        marked = "properties/property[@name='outlast.reused']"
        reused = {_name(case) for case in self._cases() if case.find(marked) is not None}
        everything = self._failures(*self._ours) if reused else ours
        return reused, self._failures(*self._testmon) if everything else set(), everything

    def _failures(self, *flags: str) -> set[str]:
        junit = self._outside / "junit.xml"
        junit.unlink(missing_ok=True)
        shutil.rmtree(self._root / ".pytest_cache", ignore_errors=True)
        options = ["-o", "addopts=", "--tb=no", f"--junitxml={junit}", *flags, *self._subject.tests]
        suites.run_pytest(
            self._root, *options, codes=_ANY_CODE, TESTMON_DATAFILE=str(self._outside / "now/testmon")
        )
        return {_name(case) for case in self._cases() if {"failure", "error"} & {each.tag for each in case}}

    def _cases(self) -> list[ElementTree.Element]:
        junit = self._outside / "junit.xml"
        return list(ElementTree.parse(junit).iter("testcase")) if junit.exists() else []

    @contextlib.contextmanager
    def _built(self, edit: edits.Edit) -> Iterator[None]:
        if edit.kind != "C source":
            yield
            return
        (library,) = self._root.glob("*.so")
        clean = library.read_bytes()
        try:
            self._build()
            yield
        finally:
            library.write_bytes(clean)

    def _build(self) -> None:
        if self._subject.is_compiled:
            seconds(_BUILD, self._root, CFLAGS="-O0")


def _name(case: ElementTree.Element) -> str:
    return f"{case.get('classname')}::{case.get('name')}"
