"""Generated suites give the same results under outlast as under plain pytest, however workers start.

`DIFFERENTIAL_SUITES=2000` makes the long run, and `DIFFERENTIAL_SEED` another.
"""

import json
import os
import shutil
from random import Random

import pytest

from pytest_plugin.support import totals

SUITES = int(os.environ.get("DIFFERENTIAL_SUITES", "4"))
SEED = os.environ.get("DIFFERENTIAL_SEED", "0")
SCOPES = ("session", "package", "module", "class", "function")
TROUBLE = ("raise ValueError('no')", "assert 1 == 2", "pytest.skip('not today')", "pytest.xfail('known')")
BODIES = (*["pass"] * 6, *TROUBLE, "warnings.warn('mind', UserWarning)", "print('said'); sys.exit(3)")
MARKS = (
    "skip",
    "skipif(False, reason='')",
    "xfail",
    "xfail(strict=True)",
    "xfail(raises=ValueError)",
    "xfail(run=False)",
)
MARKS += ("parametrize('n', [1, 'é b', None])", "filterwarnings('error')")
HEAD = "import sys, unittest, warnings, pytest\n"


class Generator:
    def __init__(self, random):
        self._random = random
        self.fixtures = {}  # each one's scope
        self.wide_teardown_fails = False

    def conftest(self):
        random, lines = self._random, [HEAD]
        for number in range(random.randint(0, 5)):
            scope = random.choice(SCOPES)
            wider = [name for name, own in self.fixtures.items() if SCOPES.index(own) <= SCOPES.index(scope)]
            before = random.choice(["pass"] * 14 + list(TROUBLE))
            after = random.choice(["pass"] * 10 + list(TROUBLE[:2]))
            self.wide_teardown_fails |= after != "pass" and scope != "function"
            options = random.choice(["", "", "", ", params=[1, 2]", ", autouse=True" * (before == "pass")])
            lines += [
                f"@pytest.fixture(scope={scope!r}{options})",
                f"def f{number}({', '.join(random.sample(wider, min(len(wider), random.randint(0, 1))))}):",
                f"    {before}; yield; {after}",
            ]
            self.fixtures[f"f{number}"] = scope
        return "\n".join(lines)

    def module(self):
        random, lines = self._random, [HEAD]
        lines += random.choices(
            ["", "import missing", "pytest.skip('all', allow_module_level=True)"], [40, 1, 2]
        )
        for number in range(random.randint(1, 4)):
            kind = random.choices(["function", "class", "unittest"], [6, 2, 1])[0]
            if kind == "function":
                lines += self._test(number, [])
            elif kind == "class":
                lines.append(f"class Test{number}:")
                lines += [f"    {line}" for each in range(2) for line in self._test(each, ["self"])]
            else:
                lines += [
                    f"class Case{number}(unittest.TestCase):",
                    f"    def setUp(self): {random.choice(BODIES)}",
                ]
                lines += [
                    "    def test_it(self):",
                    f"        with self.subTest(n=1): {random.choice(BODIES)}",
                ]
        return "\n".join(lines)

    def _test(self, number, arguments):
        random = self._random
        marks = random.sample(MARKS, random.choice([0, 0, 0, 1, 2]))
        arguments += random.sample(list(self.fixtures), min(len(self.fixtures), random.randint(0, 2)))
        arguments += ["n"] * any("parametrize" in mark for mark in marks)
        body = [random.choice(BODIES)]
        if random.random() < 0.2 and hasattr(pytest, "Subtests"):
            arguments.append("subtests")
            body[:0] = [f"with subtests.test(i={each}): {random.choice(BODIES)}" for each in range(2)]
        head = [*(f"@pytest.mark.{mark}" for mark in marks), f"def test_{number}({', '.join(arguments)}):"]
        return head + [f"    {line}" for line in body]


def observe(suite, flags, again):
    """Of a run from an empty cache and, with `again`, of `--lf` after it."""
    shutil.rmtree(suite.root / ".pytest_cache", ignore_errors=True)
    seen = []
    for more in [[], ["--lf"]][: 1 + again]:
        ran = suite.pytest(*flags, *more)
        if "in pytest_sessionfinish" in ran.out and not any("--outlast" in flag for flag in flags):
            pytest.skip("plain pytest dies of a fixture's teardown, so there is nothing to compare with")
        cases = [
            (
                case.get("classname"),
                case.get("name"),
                [(each.tag, each.get("type")) for each in case if each.get("message")],
            )
            for case in suite.junit().iter("testcase")
        ]
        failed = json.loads(suite.read(".pytest_cache/v/cache/lastfailed") or "{}")
        seen.append((ran.code, totals(ran), sorted(cases, key=str), sorted(failed)))
    return seen


@pytest.mark.parametrize("index", range(SUITES))
def test_the_same_as_plain_pytest(suite, index):
    random = Random(f"{SEED} {index}")
    generator = Generator(random)
    suite.write("conftest.py", generator.conftest())
    for name in random.sample(["test_a.py", "pkg/test_b.py", "pkg/test_c.py"], random.randint(1, 3)):
        suite.write(name, generator.module())
    suite.write("pkg/__init__.py")
    flags = [
        "--tb=line",
        *random.choice([[], [], ["-x"], ["--continue-on-collection-errors"], ["-Werror::UserWarning"]]),
    ]
    ours = [f"--outlast-jobs={1 if '-x' in flags else random.randint(1, 2)}"]
    if generator.wide_teardown_fails:  # that falls to each worker's last test
        ours = ["--outlast-jobs=1", "--outlast-recycle=never"]
    again = random.random() < 0.2
    plain = observe(suite, flags, again)
    for start in ("fork", "preload", "spawn"):
        assert observe(suite, [*flags, *ours, f"--outlast-start={start}"], again) == plain, (
            start,
            flags,
            ours,
        )
