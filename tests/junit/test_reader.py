"""Reading the JUnit files of a run."""

import pytest

from outlast._junit import reader
from outlast._report.merge import merge


def read(folder, content, *globs):
    (folder / "a.xml").write_bytes(content if isinstance(content, bytes) else content.encode())
    problem, cases = reader.read_results(str(folder), globs or ["a.xml"])
    if not problem:  # a merge tells the same story, and so does its output when that is read again
        totals = merge(folder / "all", [folder / "a.xml"]).totals
        outcomes = [case[2] for case in cases]
        assert totals["failures"] + totals["errors"] == outcomes.count("failed")
        assert totals["skipped"] == outcomes.count("skipped")
        assert [case[2] for case in reader.read_results(str(folder), ["all"])[1]] == outcomes
    return problem, cases


@pytest.mark.parametrize(
    ("case", "outcome"),
    [
        ("/>", "passed"),
        ("><flakyFailure message='x'/><system-out>failure</system-out></testcase>", "passed"),
        ("><failure/><rerunFailure/></testcase>", "failed"),
        ("><skipped/><error>in teardown</error></testcase>", "failed"),
        ("><skipped/></testcase>", "skipped"),
        ("><skipped message='TEST_CASE tagged with !mayfail'/><failure/></testcase>", "skipped"),
        ("><skipped message='not today'/><failure/></testcase>", "failed"),
        ("status='notrun' result='suppressed'/>", "skipped"),
        ("status='disabled'/>", "skipped"),
        ("><skip/></testcase>", "skipped"),
        ("tests='2' skipped='2'/>", "skipped"),
        ("tests='3' skipped='2'/>", "passed"),
        ("tests='0' skipped='0'/>", "passed"),
        ("status='notrun'><skipped message='SKIP_RETURN_CODE=77'/></testcase>", "skipped"),
        ("status='notrun'><skipped message='Unable to find executable'/></testcase>", "failed"),
    ],
)
def test_each_frameworks_way_to_say_an_outcome(tmp_path, case, outcome):
    suite = f"<testsuite name='s'><testcase name='é' time='1,200.5' {case}</testsuite>"
    text = f"<testsuites xmlns='urn:x'>{suite}</testsuites>"
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        problem, (found,) = read(tmp_path, text.encode(encoding))
        assert (problem, found[:4]) == (None, ("s", "é", outcome, 1200.5))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "a.xml: is empty or cut off"),
        ("<testsuite><testcase name='a'/>", "a.xml: is empty or cut off"),
        ("<html/>", "its root is <html>"),
        ("<testsuite/>", "hold no test"),
        ("<testsuite errors='1'><testcase name='a'/></testsuite>", "claim failures"),
        ("<?xml version='1.0' encoding='none'?><testsuite/>", "its encoding"),
        ("<!DOCTYPE a [<!ENTITY b 'c'>]><testsuite/>", "entities"),
    ],
)
def test_a_file_that_tells_nothing_is_a_problem(tmp_path, text, said):
    assert said in read(tmp_path, text)[0]


def test_each_glob_must_match_and_a_failure_outside_any_test_counts(tmp_path):
    problem, cases = read(
        tmp_path, "<testsuite name='s'><error message='no db'/></testsuite>", "*.xml", "**/a*", "b*"
    )
    assert "matches 'b*'" in problem and cases == [("", "s", "failed", 0, "no db")]


def item(key, child=""):
    named = f"<properties><property name='dd_tags[test.id]' value='{key}'/></properties>" if key else ""
    return f"<testcase name='a'>{named}{child}</testcase>"


@pytest.mark.parametrize(
    ("written", "outcomes"),
    [
        ([item("x", "<error/>"), item("x", "<error/>"), item("x")], ["passed"]),
        ([item("x", "<error/>"), item("x", "<error/>")], ["failed"]),
        ([item("x", "<error/>"), item("x", "<skipped/>")], ["failed", "skipped"]),
        ([item("x", "<error/>"), item("y")], ["failed", "passed"]),
        ([item("x", "<error/>"), "<error/>", item("x")], ["failed", "failed", "passed"]),
        ([item(None, "<error/>"), item(None)], ["failed", "passed"]),  # one assertion in a loop
    ],
)
def test_a_retry_replaces_the_failure_of_the_same_item_alone(tmp_path, written, outcomes):
    problem, cases = read(tmp_path, f"<testsuite errors='1'>{''.join(written)}</testsuite>")
    assert (problem, [case[2] for case in cases]) == (None, outcomes)


def test_surefires_totals_count_a_test_that_passed_on_a_rerun(tmp_path):
    problem, cases = read(
        tmp_path, "<testsuite errors='1'><testcase name='a'><flakyError/></testcase></testsuite>"
    )
    assert (problem, cases[0][2]) == (None, "passed")


GOTESTSUM = "<testsuite failures='1'><properties><property name='go.version' value='go1.22'/></properties>"
GRADLE = "<testsuite failures='1' hostname='h' timestamp='2024-01-01T00:00:00'><properties/>"
PYTEST = "<testsuite failures='1' hostname='h' timestamp='2024-01-01T00:00:00'>"


@pytest.mark.parametrize(
    ("head", "written", "failed"),
    [
        (GOTESTSUM, "a! a! b a", []),
        (GOTESTSUM, "a! a! b! b c", ["a", "a"]),
        (GOTESTSUM, "t/x! t/y! t! t/z t/x t t/y t u", []),
        (GOTESTSUM, "a! a b b", ["a"]),  # -count=2
        (GOTESTSUM, "a! a", ["a"]),  # the same, with -run
        (GOTESTSUM, "a! a a a a", ["a"]),
        (GOTESTSUM, "a! b! a b", ["a", "b"]),
        (GOTESTSUM, "t/x! t! t/y t/x t/y t", ["t/x", "t"]),
        (GRADLE, "a! b a! a", []),
        (GRADLE, "a! b! a b!", ["b", "b"]),
        (GRADLE, "a b a!", ["a"]),
        (GRADLE, "a! b a b", ["a"]),
        (GRADLE, "a! a c", ["a"]),
        (GRADLE, "[1]! [1]", ["[1]"]),
        (PYTEST, "a! a", ["a"]),
    ],
)
def test_only_a_tools_own_retry_clears_a_failure_of_the_same_name(tmp_path, head, written, failed):
    testcases = "".join(
        f"<testcase name='{word.rstrip('!')}'>{'<failure/>' if '!' in word else ''}</testcase>"
        for word in written.split()
    )
    problem, cases = read(tmp_path, f"{head}{testcases}</testsuite>")
    assert (problem, [case[1] for case in cases if case[2] == "failed"]) == (None, failed)


@pytest.mark.parametrize(("others", "outcomes"), [("", ["passed"]), ("bb", ["failed", *["passed"] * 3])])
def test_an_exit_status_of_0_settles_a_doubt_about_gotestsum(tmp_path, others, outcomes):
    passes = "".join(f"<testcase name='{name}'/>" for name in f"a{others}")
    (tmp_path / "a.xml").write_text(
        f"{GOTESTSUM}<testcase name='a'><failure/></testcase>{passes}</testsuite>"
    )
    assert [case[2] for case in reader.read_results(str(tmp_path), ["a.xml"], succeeded=True)[1]] == outcomes
