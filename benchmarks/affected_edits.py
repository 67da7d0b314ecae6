"""Seeded edits of real projects: the failing tests that `--outlast-affected` and pytest-testmon miss.

After each edit, outlast runs from its record of the clean project. If it has reused any test, plain pytest runs them
all; otherwise its own run was a full one. If a test fails, testmon runs from its record too. Every run is a
new process, forked from one that has imported pytest and that tool alone.

AFFECTED_EDITS sets how many edits there are in all, AFFECTED_SEED picks others, and AFFECTED_ONLY names the projects.
AFFECTED_LOG names a file that gets a line of JSON for each edit. A run leaves out the edits that are in it already.
"""

import contextlib
import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from benchmarks import edits, sdists, suites
from benchmarks.forked_pytest import ForkedPytest
from benchmarks.measure import Row, environment

EDITS, SEED = int(os.environ.get("AFFECTED_EDITS", "1000")), int(os.environ.get("AFFECTED_SEED", "0"))
_OUR_MODULES = ("main.plugin", "main.history.reuse", "engine.affected.witness", "worker.stretches")
_NO_REPORT = "the run itself"  # stands for the failing test, if pytest ends before it has reported any

# Edits make loops that never end. A limit on CPU time can be short, since a busy machine does not reach it sooner.
_LIMITS = """
import resource, signal, pytest

resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
signal.alarm(300)
signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail("out of time", pytrace=False))

@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.3, 0.3)
    try:
        return (yield)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)

pytest_runtest_setup = pytest_runtest_call
"""


class Subject(NamedTuple):
    name: str
    version: str
    share: float  # of the edits
    tests: str  # patterns of files
    left_out: str  # the slow ones among their tests, for -k
    edited: str  # patterns of files
    options: tuple[str, ...] = ()


SUBJECTS = [
    Subject(
        "networkx",
        "3.6.1",
        0.4,
        "networkx/algorithms/traversal/tests/test_*.py networkx/algorithms/components/tests/test_[abw]*.py "
        "networkx/algorithms/shortest_paths/tests/test_[au]*.py networkx/readwrite/tests/test_[lp]*.py",
        "slow",
        "networkx/algorithms/traversal/**/*.py networkx/algorithms/components/**/[abw]*.py "
        "networkx/algorithms/shortest_paths/[au]*.py networkx/algorithms/shortest_paths/tests/test_[au]*.py "
        "networkx/readwrite/[lp]*.py networkx/classes/graph.py networkx/classes/digraph.py",
        ("--noconftest",),  # which imports SciPy, pandas and Matplotlib
    ),
    Subject(
        "boltons",
        "25.0.0",
        0.45,
        "tests/test_[cdjmnqt]*.py tests/test_f[io]*.py tests/test_s[et]*.py tests/test_iterutils.py",
        "seqguiderator",
        "boltons/[cdjmnqt]*.py boltons/f[io]*.py boltons/s[et]*.py boltons/iterutils.py "
        "boltons/listutils.py tests/*.txt",
        ("--noconftest",),  # which pytest 9 rejects
    ),
    Subject(
        "cbor2",
        "5.6.5",
        0.15,
        "tests/test_decoder.py tests/test_tool.py tests/test_types.py",
        "huge or oversized",
        "cbor2/_decoder.py cbor2/_types.py cbor2/tool.py source/decoder.c source/tags.c "
        "tests/conftest.py tests/examples.*",
    ),
]


class _Tools(NamedTuple):
    plain: ForkedPytest
    ours: ForkedPytest
    testmon: ForkedPytest


def run(folder: Path) -> Iterator[Row]:
    ours = [f"outlast._pytest.{name}" for name in _OUR_MODULES]
    with contextlib.ExitStack() as stack:
        tools = (
            stack.enter_context(
                contextlib.closing(ForkedPytest(each, environment(**suites.ONLY_NAMED_PLUGINS)))
            )
            for each in ([], ours, ["testmon.pytest_testmon"])
        )
        yield from _run(folder, _Tools(*tools))


def _run(folder: Path, tools: _Tools) -> Iterator[Row]:
    log = Path(os.environ.get("AFFECTED_LOG", folder / "edits.jsonl"))
    log.touch()
    chosen = [each for each in SUBJECTS if each.name in os.environ.get("AFFECTED_ONLY", each.name)]
    waiting = []
    for subject in chosen:
        count = round(EDITS * subject.share)
        if numbers := set(range(count)) - {line["number"] for line in _logged(log, subject)}:
            trial = _Trial(subject, folder, tools)
            drawn = edits.draw(trial.files(subject.edited), count, SEED)
            waiting += [(number / count, number, trial, drawn[number]) for number in numbers]
    # The projects take turns, so that a run which is stopped has a fair part of each.
    for _, number, trial, edit in sorted(waiting, key=lambda each: each[0]):
        line = json.dumps({"project": trial.subject.name, "seed": SEED, "number": number} | trial.judge(edit))
        print(line, file=sys.stderr)
        with log.open("a") as appended:
            appended.write(f"{line}\n")
    for subject in chosen:
        yield _total(subject, _logged(log, subject))


def _logged(log: Path, subject: Subject) -> list[dict[str, Any]]:
    lines = map(json.loads, log.read_text().splitlines())
    return [line for line in lines if (line["project"], line["seed"]) == (subject.name, SEED)]


def _total(subject: Subject, lines: list[dict[str, Any]]) -> Row:
    failing = [line for line in lines if line["failing"]]
    work = f"{subject.name}: {len(lines)} edits, of which {len(failing)} fail a test"
    detail = (
        f"testmon: {sum(bool(line['missed by testmon']) for line in failing)}; "
        f"outlast reused tests after {sum(bool(line['reused']) for line in lines)} edits, "
        f"of which {sum(bool(line['reused']) for line in failing)} fail a test; "
        f"internal errors: {sum(line['internal error'] for line in lines)}"
    )
    return Row(work, sum(bool(line["missed"]) for line in failing), "with a missed failure", 0, detail)


class _Trial:
    """A project, with both tools' records of it as it was released."""

    def __init__(self, subject: Subject, folder: Path, tools: _Tools) -> None:
        self._tools = tools
        self.subject, self._root = subject, sdists.unpack(subject.name, subject.version, folder)
        self._state, self._clean = folder / f"{subject.name}-state", folder / f"{subject.name}-clean"
        self._junit = folder / "junit.xml"
        self._ours = [tools.ours, *suites.outlast(1), "--outlast-affected", f"--outlast-state={self._state}"]
        self._testmon = [tools.testmon, "-p", "pytest-testmon", "--testmon-forceselect"]
        (self._root / "limits.py").write_text(_LIMITS)
        self._build()
        if (
            failing := self._failures(tools.plain)
            | self._failures(*self._ours)
            | self._failures(*self._testmon)
        ):
            raise RuntimeError(f"{subject.name} fails with no edit: {sorted(failing)}")
        shutil.copytree(self._state, self._clean)

    def files(self, patterns: str) -> list[Path]:
        return sorted({file for pattern in patterns.split() for file in self._root.glob(pattern)})

    def judge(self, edit: edits.Edit) -> dict[str, Any]:
        name, start = str(edit), self._cpu_seconds()
        shutil.rmtree(self._state)
        shutil.copytree(self._clean, self._state)
        with self._made(edit):
            ours = self._failures(*self._ours)
            said = (self._root / "benchmark.log").read_text(errors="replace")
            marked = "properties/property[@name='outlast.reused']"
            reused = {_name(case) for case in self._cases() if case.find(marked) is not None}
            failing = self._failures(self._tools.plain) if reused else ours
            if _NO_REPORT in failing and reused:  # a crash has ended plain pytest
                failing = self._failures(self._tools.ours, *suites.outlast(1))
            theirs = self._failures(*self._testmon, "--testmon-nocollect") if failing else set()
        return {
            "edit": name,
            "failing": len(failing),
            "reused": len(reused),
            "missed": sorted(failing - ours),
            "missed by testmon": 0 if _NO_REPORT in theirs else len(failing - theirs),
            "internal error": "INTERNALERROR" in said,
            "CPU seconds": round(self._cpu_seconds() - start, 1),
        }

    def _failures(self, tool: ForkedPytest, *flags: str) -> set[str]:
        self._junit.unlink(missing_ok=True)
        shutil.rmtree(self._root / ".pytest_cache", ignore_errors=True)
        tests = [str(file.relative_to(self._root)) for file in self.files(self.subject.tests)]
        arguments = ["-q", "-p", "limits", "-o", "addopts=", "--tb=no", f"--junitxml={self._junit}", *flags]
        arguments += [*self.subject.options, "-k", f"not ({self.subject.left_out})", *tests]
        tool.run(self._root, arguments, TESTMON_DATAFILE=str(self._state / "testmon"))
        if not self._junit.exists():
            return {_NO_REPORT}
        return {_name(case) for case in self._cases() if {"failure", "error"} & {each.tag for each in case}}

    def _cpu_seconds(self) -> float:
        return sum(os.times()[:4]) + sum(tool.cpu_seconds for tool in self._tools)

    def _cases(self) -> list[ElementTree.Element]:
        return list(ElementTree.parse(self._junit).iter("testcase")) if self._junit.exists() else []

    @contextlib.contextmanager
    def _made(self, edit: edits.Edit) -> Iterator[None]:
        is_c = edit.kind == "C source"
        built = {file: file.read_bytes() for file in self.files("*.so source/*.o") if is_c}
        with edit.made():
            if is_c:
                self._build()
            yield
        for file, contents in built.items():
            file.write_bytes(contents)

    def _build(self) -> None:
        sdists.build(self._root, self.subject.name, "-O0")


def _name(case: ElementTree.Element) -> str:
    return f"{case.get('classname')}::{case.get('name')}"
