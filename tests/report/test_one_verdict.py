"""A run's exit status, its terminal, its JUnit file and every report of it tell one story."""

import json
import os
import re
from random import Random

import pytest

from pytest_plugin.support import ONE
from report.support import junit_cases, report

BODIES = [
    *["pass"] * 4,
    "assert 0",
    "pytest.skip()",
    "pytest.xfail()",
    "os._exit(3)",
    "assert spy.nth(request.node.name) > 1",
    "assert spy.nth(request.node.name) > 1; pytest.skip()",
    "request.addfinalizer(lambda: 1 / 0)",
    "request.getfixturevalue('corrupt')",
]
CORRUPT = (
    "@pytest.fixture(scope='module')\ndef corrupt():\n    yield\n    raise RuntimeError('left corrupt')\n"
)
OBJECTS = "def pytest_sessionfinish(session): session.exitstatus = session.exitstatus or 1"


def failing(cases):
    """The names of the tests that a JUnit file shows as failed."""
    return {case.get("name") for case in cases if {"failure", "error"} & {child.tag for child in case}}


def check(suite, *flags):
    ran = suite.pytest(ONE, *flags)
    page, failed = report(suite), ran.code != 0
    in_pytests = {name for name in failing(suite.junit().iter("testcase")) if name.startswith("test_")}
    in_ours = failing(junit_cases(suite).values())
    assert bool(in_ours) == failed, ran
    assert in_ours - {"the whole run"} == in_pytests, ran
    assert set(re.findall(r"^(?:FAILED|ERROR) test_it.py::(\w+)", ran.out, re.MULTILINE)) == in_pytests, ran
    as_json = json.loads(suite.outlast("flaky", "--json").out)
    assert as_json["failed"] == failed
    assert {each["test"].partition("::")[2] for each in as_json["failing"]} == in_pytests
    markdown = suite.read("summary.md")
    assert (bool(in_pytests) or "> Warning" in markdown) == failed
    assert all(f"test_it.py::{name}" in markdown for name in in_pytests)
    headline = markdown.partition("\n")[0].removeprefix("## pytest: ")
    assert headline in page.text()
    assert (
        bool(page.root.findall(".//*[@id='attention']//tr")) or "warning" in suite.read("site/index.html")
    ) == failed
    return ran, headline


@pytest.mark.parametrize("seed", range(int(os.environ.get("VERDICT_SUITES", "6"))))
def test_every_output_agrees(suite, seed):
    random = Random(seed)
    names = [f"test_{number}" for number in range(random.randint(1, 4))]
    suite.tests(CORRUPT + "".join(f"def {name}(request): {random.choice(BODIES)}\n" for name in names))
    suite.write("quarantine.txt", "\n".join(f"test_it.py::{name}" for name in names if random.random() < 0.5))
    if random.random() < 0.15:
        suite.write("conftest.py", OBJECTS)
    flags = [
        flag for flag in ("--outlast-retries=1", "--outlast-fail-on-flaky", "-x") if random.random() < 0.4
    ]
    check(suite, "--outlast-quarantine=quarantine.txt", *flags)


def test_the_quarantine_does_not_excuse_a_shared_fixtures_teardown(suite):
    suite.tests(f"{CORRUPT}def test_uses(corrupt): pass\ndef test_last(): pass")
    suite.write("quarantine.txt", "test_it.py::test_last")
    ran, headline = check(suite, "--outlast-quarantine=quarantine.txt")
    assert (ran.code, headline) == (1, "1 of 2 tests passed")


@pytest.mark.parametrize(
    ("conftest", "flags", "words"),
    [
        (OBJECTS, [], "1 of 1 test passed, but the run failed"),
        ("def pytest_unconfigure(): assert 0", [], "1 of 1 test passed, but the run failed"),
        ("", ["-k", "misspelt"], "0 of 0 tests passed, but the run failed"),
    ],
)
def test_a_run_that_fails_for_no_tests_sake_has_no_green_report(suite, conftest, flags, words):
    suite.tests("def test_it(): pass")
    suite.write("conftest.py", conftest)
    assert check(suite, *flags)[1] == words
