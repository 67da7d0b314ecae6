import random
import re
from collections import Counter

import pytest

from harness import REPOSITORY
from outlast._pytest.main.shards import by_time, read_timings


@pytest.mark.parametrize("seed", range(20))
def test_parts_are_even_in_time_and_in_new_tests_whatever_the_order(seed):
    chance = random.Random(seed)
    parts = chance.randint(1, 8)
    old = {f"old{n}": [chance.paretovariate(2) for _ in range(chance.randint(1, 3))] for n in range(300)}
    new = {f"new{n}": [None] for n in range(chance.choice([0, 5, 40]))}
    part_of = by_time(old | new, parts)
    shuffled = chance.sample(list((old | new).items()), len(old | new))
    assert by_time({block: times[::-1] for block, times in shuffled}, parts) == part_of

    counts = [sum(part_of[block] == part + 1 for block in new) for part in range(parts)]
    assert max(counts) - min(counts) <= 1
    loads = Counter()
    for block, times in old.items():
        loads[part_of[block]] += sum(times)
    assert len(loads) == parts
    assert max(loads.values()) <= max(1.05 * loads.total() / parts, *map(sum, old.values()))


def test_tests_that_took_no_time_are_spread_too_and_many_parts_cost_nothing():
    assert Counter(by_time({str(n): [0.0] for n in range(9)}, 3).values()) == {1: 3, 2: 3, 3: 3}
    assert by_time({"a": [1.0]}, 999_999_999) == {"a": 1}
    assert by_time({"a": [None]}, 2) == {}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_timings_as_tools_write_them(tmp_path, encoding):
    cases = """<testcase classname="a" name="é" time="2"/><testcase classname="a" name="é" time="0.5"/>
        <testcase name="b" time="nan"/><testcase name="c" time="-1"/><testcase name="d"/>"""
    (tmp_path / "t.xml").write_text(f'<testsuite xmlns="urn:x">{cases}</testsuite>', encoding)
    assert read_timings(tmp_path / "t.xml") == {("a", "é"): 2, ("", "b"): 0, ("", "c"): 0, ("", "d"): 0}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "No such file"),
        ("", "cut off"),
        ('{"test_a": 1}', "not well-formed XML"),
        ("<coverage/>", "its root is <coverage>"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><testsuite/>', "entities"),
        ('<?xml version="1.0" encoding="nothing"?><testsuite/>', "encoding"),
    ],
)
def test_bad_timings_are_refused(tmp_path, text, words):
    if text is not None:
        (tmp_path / "t.xml").write_text(text)
    with pytest.raises(pytest.UsageError, match=words):
        read_timings(tmp_path / "t.xml")


def test_the_recipes_balance_a_suite_and_notice_what_went_wrong(suite):
    suite.tests("""
        class TestIt:
            @pytest.mark.parametrize("name", ["slow::a/b.py", "slow é", *"abcdef"])
            def test_it(self, name): assert name not in os.environ
    """)
    suite.env["PYTEST_ADDOPTS"] = "-p outlast --junit-prefix=linux"
    page = (REPOSITORY / "docs/shards.md").read_text("utf-8")
    github = " ".join(re.search(r"run: >\n(.*\n.*)", page)[1].split())
    github = github.replace("${{ matrix.shard }}", "1").replace("${{ strategy.job-total }}", "2")
    gitlab = "CI_NODE_INDEX=2 CI_NODE_TOTAL=2; " + re.search(r"- (pytest .*)", page)[1]
    (fetch,) = set(re.findall(r"cp all.xml.*", page))
    (check,) = set(re.findall(r"(?:-|run:) (outlast merge .*)", page))

    assert suite.run("sh", "-ec", "; ".join([fetch, github, gitlab, check])).code == 0
    even = re.sub(r'time="[^"]*"', 'time="1"', suite.read("all.xml"))
    suite.write("all.xml", re.sub(r'(\[slow[^"]*" time=)"1"', r'\1"50"', even))
    assert suite.run("sh", "-ec", "; ".join([fetch, github, gitlab, check])).code == 0
    for name in ("shard-1.xml", "shard-2.xml"):
        assert (suite.read(name).count("<testcase"), suite.read(name).count("[slow")) == (4, 1)

    suite.env |= dict.fromkeys("abcdef", "fails")
    ran = suite.run("sh", "-c", f"echo '<testsuites/>' > last.xml; {gitlab} -x --outlast-jobs=1; {check}")
    assert ran.code == 1 and "2/2 (shard-2.xml) is from another split" in ran.out, ran
    assert "2/2 (shard-2.xml) was cut short" in ran.out and "shard 1/2" not in ran.out, ran


@pytest.mark.parametrize("flag", ["--setup-plan", "--setup-only"])
def test_a_shard_that_called_no_test_fails_the_check(suite, flag):
    suite.tests("def test_a(): assert 0")
    assert suite.pytest(flag, "--outlast-shard=1/1").code == 0
    ran = suite.outlast("merge", "--check", "all.xml", "out.xml")
    assert ran.code == 1 and "0 of its 1 tests finished" in ran.out, ran
