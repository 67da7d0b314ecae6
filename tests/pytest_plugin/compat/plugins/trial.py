"""Four cases for each real plugin, and the runners that must agree on them.

| Case | The miniature suite |
|---|---|
| pass | `test_good[1]` to `[4]`, which use the plugin, in two workers |
| fail | those, and something that the plugin must fail or report |
| replacement | the same, with a new worker for each test |
| crash | the good tests in one worker, which segfaults in the third while its fixtures are still up |

COMPAT_ALL=1 adds preloaded and spawned workers and, as a check on the expectations, pytest-xdist and plain pytest.
"""

import os
import re
import textwrap
from importlib.metadata import distribution

import pytest

CASES = ("pass", "fail", "replacement", "crash")
SPAWN = "--outlast-start=spawn"
# Only those with `-n` load pytest-xdist. Plugins ask whether it is there before they register their node hooks.
RUNNERS = {
    "auto": ("--outlast-jobs={}",),
    "auto-n": ("-n{}", "--outlast"),
    "preload": ("--outlast-jobs={}", "--outlast-start=preload"),
    "spawn": ("--outlast-jobs={}", SPAWN),
    "spawn-n": ("-n{}", SPAWN),
    "xdist": ("-n{}",),
    "plain": (),
}
# Neither replaces workers on demand, and plain pytest does not survive a crash.
BEYOND = {("replacement", "xdist"), ("replacement", "plain"), ("crash", "plain")}

CONFTEST = """
import functools, os, signal, pytest, spy

DOOMED, WORKERS = os.environ["DOOMED"], int(os.environ["WORKERS"])

@functools.cache
def wait_for_the_others():
    spy.meet("workers", WORKERS)

@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    wait_for_the_others()
    item.user_properties.append(("pid", os.getpid()))

@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item):
    if item.name == DOOMED:
        signal.raise_signal(signal.SIGSEGV)
"""


def variants(plugin, *, asks_for_xdist=False, without=()):
    for case in CASES:
        for runner in RUNNERS:
            usual = runner == "auto" or (asks_for_xdist and (case, runner) == ("replacement", "auto-n"))
            possible = {runner, (case, runner)}.isdisjoint([*BEYOND, *without])
            if possible and (usual or os.environ.get("COMPAT_ALL")):
                yield pytest.param((plugin, case, runner), id=f"{plugin or 'all'}-{case}-{runner}")


def cases(*plugins, **options):
    """Gives the test a `trial` for each case of these distributions. None stands for autoloading them all.

    `asks_for_xdist` adds a default run with pytest-xdist loaded. `without` names runners, or (case, runner) pairs.
    """
    every = [variant for plugin in plugins for variant in variants(plugin, **options)]
    return pytest.mark.parametrize("trial", every, indirect=True)


def outcome_of(testcase):
    if (error := testcase.find("error")) is not None:
        # xdist and pytest-forked report a death in no phase, which JUnit takes for an error.
        return "failed" if re.search("crashed while|running the test", error.get("message")) else "error"
    if testcase.find("failure") is not None:
        return "failed"
    return "passed" if testcase.find("skipped") is None else "skipped"


class Trial:
    def __init__(self, suite, plugin, case, runner, record):
        self.suite, self.plugin, self.case, self.runner, self._record = suite, plugin, case, runner, record
        self.fails, self.crashes = case in ("fail", "replacement"), case == "crash"
        self.is_outlast = runner not in ("xdist", "plain")
        self.has_xdist = "-n{}" in RUNNERS[runner]
        self.jobs = 1 if self.crashes or runner == "plain" else 2
        self.replace = "--outlast-recycle=always"
        self.overlap = True  # each worker waits for the others, so that all of them get tests
        self._plugins = [plugin] if plugin else []
        if not plugin:
            del suite.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"]

    def load(self, *plugins):
        self._plugins += plugins

    def write(self, good, bad="", conftest="", name="test_good[{}]"):
        """`@each` gives a test the argument `i`, from 1 to 4. `bad` is left out where nothing should fail."""
        bad *= self.fails
        each = "each = pytest.mark.parametrize('i', [1, 2, 3, 4])"
        self.suite.tests("\n".join(map(textwrap.dedent, (each, good, bad))))
        self.suite.write("conftest.py", CONFTEST + textwrap.dedent(conftest))
        self.good = [name.format(i) for i in (1, 2, 3, 4)]
        self.doomed = self.good[2] if self.crashes else ""
        # What a worker keeps in memory for the end dies with it.
        self.in_whole_workers = self.good[3:] if self.crashes else self.good
        self.expected = {name: "failed" if name == self.doomed else "passed" for name in self.good}
        if bad:
            self.expected["test_bad"] = "failed"

    def named(self, outcome):
        return [name for name, expected in self.expected.items() if expected == outcome]

    def run(self, *flags, code=None, repeats=False):
        """Run the case, and check the exit code and each test's outcome."""
        ran = self._pytest(self.runner, flags, self.doomed, self.jobs)
        if self.is_outlast and (start := re.search(r"^outlast: \d+ workers?, (\w+)", ran.out, re.MULTILINE)):
            self._record("start", start[1])
        code = int(self.case != "pass") if code is None else code
        assert ran.code == code, f"exit code {ran.code}, not {code}"
        assert "INTERNALERROR" not in ran.out, "an internal error"
        outcomes = self.outcomes(repeats)
        assert outcomes == self.expected, f"the outcomes are {outcomes}, not {self.expected}"
        pids = {each.get("value") for each in self.suite.junit().iterfind(".//property[@name='pid']")}
        assert self.case != "replacement" or len(pids) > self.jobs, "no worker was replaced"
        return ran

    def run_freely(self, *flags, runner=None):
        """Another run, in which nothing crashes and nothing is checked."""
        return self._pytest(runner or self.runner, flags, "", 1)

    def outcomes(self, repeats=False):
        """With `repeats`, a test may have a testcase for each attempt, and the last one counts."""
        testcases = list(self.suite.junit().iter("testcase"))
        outcomes = {testcase.get("name"): outcome_of(testcase) for testcase in testcases}
        if repeats and not self.is_outlast:
            outcomes.pop(None, None)  # a crash that xdist runs again leaves a testcase with no name
        assert repeats or len(outcomes) == len(testcases), "a test has two results"
        return outcomes

    def message(self, name):
        testcase = self.suite.testcase(name)
        return "\n".join(each.get("message") for each in testcase if each.tag in ("failure", "error"))

    def _pytest(self, runner, flags, doomed, workers):
        args = [flag.format(self.jobs) for flag in RUNNERS[runner]]
        has_xdist = "-n{}" in RUNNERS[runner]
        if self.plugin:
            for plugin in dict.fromkeys(self._plugins + ["pytest-xdist"] * has_xdist):
                args += [
                    f"-p{entry.name}" for entry in distribution(plugin).entry_points.select(group="pytest11")
                ]
        elif not has_xdist:
            args += ["-pno:xdist", "-pno:xdist.looponfail"]
        if self.case == "replacement" and runner != "plain":
            args.append(self.replace)
        self.suite.env.update(DOOMED=doomed, WORKERS=str(workers if self.overlap else 1))
        ran = self.suite.pytest(*args, *flags)
        print("$ pytest", *args, *flags, "\n" + ran.out)
        return ran
