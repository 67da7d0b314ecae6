"""Miniature suites for the pytest plugin's tests."""

import json
import re
import subprocess
import sys
from collections import defaultdict
from itertools import combinations
from xml.etree import ElementTree

import pytest

from harness import Project, wait_until

ONE, TWO = "--outlast-jobs=1", "--outlast-jobs=2"
STARTS = pytest.mark.parametrize("start", [f"--outlast-start={way}" for way in ("fork", "preload", "spawn")])
THREAD = (
    "import threading; threading.Thread(target=threading.Event().wait, name='idle', daemon=True).start()\n"
)

# The miniature suites import this, to say what ran where and when, and to wait for each other.
SPY = """
import contextlib, json, os, time

HERE = os.path.dirname(__file__)

def log(kind, value=None):
    with open(os.path.join(HERE, "log.jsonl"), "a") as file:
        file.write(json.dumps([kind, value, os.getpid(), time.monotonic()]) + "\\n")

def logged(kind):
    with contextlib.suppress(FileNotFoundError), open(os.path.join(HERE, "log.jsonl")) as file:
        return [entry for entry in (json.loads(line) for line in file if line[-1] == "\\n") if entry[0] == kind]
    return []

def nth(name):
    log(name)
    return len(logged(name))

def until(condition):
    give_up = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < give_up, "waited in vain"
        time.sleep(0.005)

def meet(name, count):
    "Returns only once `count` tests are in here together, which proves that they overlap."
    log(name)
    until(lambda: len(logged(name)) >= count)

def hold():
    "Stay in flight for as long as the file `hold` exists."
    log("holding")
    while os.path.exists(os.path.join(HERE, "hold")):
        time.sleep(0.01)

@contextlib.contextmanager
def busy(name):
    log("enter", name)
    try:
        yield
    finally:
        log("leave", name)
"""


class Suite(Project):
    def __init__(self, root):
        super().__init__(root)
        self.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        self.write("spy.py", SPY)
        self.configure()

    def configure(self, *lines):
        self.write("pytest.ini", "\n".join(["[pytest]", "pythonpath = .", *lines]))

    def tests(self, text, name="test_it.py"):
        path = self.write(name, text)
        path.write_text("import os, signal, subprocess, sys, time, pytest, spy\n" + self.read(name), "utf-8")

    def compile(self, name, source, *flags):
        """A shared library, from C."""
        self.write("library.c", source)
        command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", name, "library.c", *flags]
        subprocess.run(command, cwd=self.root, check=True)

    def start_pytest(self, *args, **popen):
        for name in ("out.xml", "log.jsonl"):
            (self.root / name).unlink(missing_ok=True)
        return self.start(
            sys.executable, "-m", "pytest", "-p", "outlast", "--junitxml=out.xml", *args, **popen
        )

    def pytest(self, *args, **popen):
        return self.finish(self.start_pytest(*args, **popen))

    def start_held(self, *args, holders=1, **popen):
        """Start a run, and wait until its tests are in `spy.hold`."""
        self.write("hold")
        process = self.start_pytest(*args, **popen)
        wait_until(lambda: len(self.logged("holding")) >= holders or process.poll() is not None)
        assert process.poll() is None, self.output(process)
        return process

    def release(self):
        (self.root / "hold").unlink()

    # What the suite logged

    def logged(self, kind=None):
        entries = (
            json.loads(line) for line in self.read("log.jsonl").splitlines(keepends=True) if line[-1] == "\n"
        )
        return [entry for entry in entries if kind in (None, entry[0])]

    def values(self, kind):
        return [entry[1] for entry in self.logged(kind)]

    def pids(self, kind):
        return [entry[2] for entry in self.logged(kind)]

    def by_worker(self, kind):
        """The values logged, in a list for each process."""
        workers = defaultdict(list)
        for _, value, pid, _ in self.logged(kind):
            workers[pid].append(value)
        return list(workers.values())

    def together(self):
        """The pairs of names that were ever in `spy.busy` at once."""
        inside, pairs = set(), set()
        for kind, name, _, _ in self.logged():
            if kind == "enter":
                inside.add(name)
                pairs |= set(combinations(sorted(inside), 2))
            elif kind == "leave":
                inside.discard(name)
        return pairs

    # The JUnit file

    def junit(self):
        return ElementTree.parse(self.root / "out.xml").getroot()[0]

    def testcase(self, name):
        (found,) = (case for case in self.junit().iter("testcase") if case.get("name") == name)
        return found

    def text_of(self, name):
        return ElementTree.tostring(self.testcase(name), encoding="unicode")

    def results(self):
        """Each testcase's children, such as "flakyFailure" or "failure rerunFailure"; none for a plain pass."""
        cases = list(self.junit().iter("testcase"))
        tags = {
            case.get("name"): " ".join(c.tag for c in case if not c.tag.startswith(("system-", "properties")))
            for case in cases
        }
        assert len(tags) == len(cases), "a test has two results"
        return tags

    def unusual(self):
        return {name: tags for name, tags in self.results().items() if tags}


def totals(ran):
    """Such as "1 failed, 2 passed"."""
    return re.findall(r"^=* ?(\d+ [a-z].*|no tests ran) in \d", ran.out, re.MULTILINE)[-1]
