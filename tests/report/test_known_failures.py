"""Which failures of pytest runs are new, since which commit, and what a rerun changes."""

import contextlib
import json

import pytest

from outlast._ledger import history
from outlast._report.suite.errors import Error, in_common
from outlast._report.suite.runs import Runs
from outlast._report.suite.trends import Trends
from pytest_plugin.support import ONE, TWO
from report.support import csv_rows, report, text_of, verdicts, with_class


def add_run(folder, commit, branch="main", base=None, picked=False, seconds=1, **reasons):
    """Each test has the reason for which it failed, or None."""
    folder.mkdir(exist_ok=True)
    made = history.History(folder, write=True)
    with contextlib.closing(made.connection):
        now = len(made.runs())
        run = made.begin_run(now, 1, "", "")
        made.describe_run(run, history.Checkout(commit * 40, "a subject", branch, base), picked)
        for place, (test, reason) in enumerate(reasons.items()):
            state = "failed" if reason else "passed"
            row = history.AttemptRow(place, test, 1, True, state, reason, False, 0, 1, place, now, seconds, 0)
            made.add(run, [row._replace(result=state)], [], [])
        made.count(run, len(reasons), 0)
        made.end_run(run, now + 0.5, True, {})
        made.set_exit_status(run, int(any(reasons.values())))


def ages(folder):
    return {each.past.test: each.age for each in Trends(Runs([folder])).failing}


A, B, C = "a" * 10, "b" * 10, "c" * 10


def test_a_failure_is_known_since_a_commit_only_while_its_error_is_the_same(tmp_path):
    add_run(tmp_path, "a", same=None, other=None)
    add_run(tmp_path, "b", same="OSError: /tmp/1 is full", other="HTTP 404")
    add_run(tmp_path, "c", same="OSError: /tmp/2 is full", other="HTTP 500")
    assert ages(tmp_path) == {
        "same": f"known: failing since {B}; passed at {A}",
        "other": f"new: had another error at {B}",
    }
    add_run(tmp_path, "c", same="KeyError", other=None)
    assert ages(tmp_path) == {"same": f"new: had another error at {C}, the same commit, in run 3"}


@pytest.mark.parametrize(
    ("one", "other", "alike"),
    [
        (Error("Refused: localhost:43211"), Error("Refused: localhost:50122"), True),
        (Error("Timeout after 31 ms in <A at 0x7f01>"), Error("Timeout after 207 ms in <A at 0x7e99>"), True),
        (
            Error("no job 9f1c2ab4-77aa-4c1d-8e0f-0a1b2c3d4e5f"),
            Error("no job 0e1c2ab4-17aa-4c1d-8e0f-ba1b2c3d4e5f"),
            True,
        ),
        (
            Error("assert 1.31 < 1", "a:3", ">  assert t < 1"),
            Error("assert 1.7 < 1", "a:9", ">  assert t < 1"),
            True,
        ),
        (Error("assert False", "a:3", ">  assert a"), Error("assert False", "a:4", ">  assert b"), False),
        (Error("assert 404 == 200"), Error("assert 500 == 200"), False),
        (Error("KeyError: 'a'"), Error("KeyError: 'b'"), False),
    ],
)
def test_which_errors_are_the_same(one, other, alike):
    assert one.repeats(other) is alike


@pytest.mark.parametrize(
    ("reasons", "heading"),
    [
        (["HTTP 404 from 10.1", "HTTP 500 from 10.1"], "HTTP … from 10.1"),
        (["assert 'ab' == x", "assert 'ac' == x"], "assert …"),
        (["assert a", "assert a or b"], "assert a …"),
        (["HTTP 404"] * 2, "HTTP 404"),
    ],
)
def test_a_heading_is_true_of_all_its_failures(reasons, heading):
    assert in_common(reasons) == heading


@pytest.mark.parametrize(("branch", "base"), [("topic", None), ("main", "main")], ids=["local", "of a fork"])
def test_a_branch_tells_its_own_failures_from_those_of_main(project, branch, base):
    state = project.root / "state"
    for _ in range(3):
        add_run(state, "a", shared="OSError", own=None, other="KeyError", slow=None)
        add_run(
            state, "b", branch, base, seconds=9, shared="OSError", own="OSError", other="TypeError", slow=None
        )
    assert ages(state) == {
        "shared": f"known: main has it too, at {A}",
        "own": f"new: passed on main at {A}; failing here since {B}",
        "other": f"new: had another error on main at {A}; failing here since {B}",
    }
    assert "2 new failures, 1 that main has too." in report(project, "--state=state").text()
    own, _, inherited = project.read("summary.md").partition("### Failing on `main` too")
    assert "`own`" in own and "`shared`" not in own and "`shared`" in inherited
    assert f"`slow` `1s to 9s, since {B}`" in inherited
    # Nor does a branch's history count for main.
    add_run(state, "c", shared="OSError", own="OSError", other=None, slow=None)
    found = json.loads(project.expect(0, "flaky", "--state=state", "--json").out)
    assert {each["test"]: (each["new"], each["commit"][0]) for each in found["failing"]} == {
        "shared": (False, "a"),
        "own": (True, "c"),
    }
    assert found["flaky"] == found["slower"] == []


def test_a_rerun_adds_to_its_run_and_a_skipped_test_says_why(suite):
    suite.tests("""
        @pytest.mark.parametrize("status", [404, 500, 403])
        def test_http(status):
            if not os.path.exists("mended"): raise OSError(f"HTTP {status}")
        def test_gpu():
            pytest.skip("no device") if os.path.exists("tried") else open("tried", "x").read()
    """)
    for _ in range(2):
        suite.pytest(ONE, "--outlast-state=state")
    command = report(suite, "--state=state").follow("test_it.py::test_http[500]").text("rerun")
    suite.write("mended")
    assert suite.run("sh", "-c", command).code == 0
    index = report(suite, "--state=state")
    assert text_of(index.root.find(".//h1")) == "0 of 4 tests passed; 1 more passed when run again"
    assert text_of(index.part("attention").find(".//h3/span[2]")) == "OSError: HTTP …"
    assert [row[1] for row in index.rows("attention")] == [
        "OSError: HTTP 404 known: failing since run 1",
        "OSError: HTTP 500 known: failing since run 1 Run again in run 3: passed.",
        "OSError: HTTP 403 known: failing since run 1",
    ]
    assert len(verdicts(suite)) == 4
    assert [row[0] for row in index.rows("failing")] == ["test_it.py::test_gpu"]
    assert text_of(with_class(index.follow("test_it.py::test_gpu").root, "lead")[0]) == "» skipped no device"


def test_a_rerun_hides_no_failure_and_does_not_move_the_blame(project):
    state = project.root / "state"
    add_run(state, "a", one=None, two=None)
    add_run(state, "a", picked=True, one="OSError")
    index = report(project, "--state=state")
    assert (
        "2 of 2 tests passed; 1 failed when run again" in index.text()
        and index.rows("attention")[0][0] == "one"
    )
    assert verdicts(project)["the whole run"] == ["error"] and Runs([state]).failed
    add_run(state, "b", one=None, two="KeyError")
    add_run(state, "b", picked=True, two=None)
    add_run(state, "c", one=None, two="KeyError")
    assert ages(state) == {"two": f"known: failing since {B}; passed at {A}"}
    add_run(state, "d", "topic", picked=True, two=None)
    assert Runs([state]).headline == "1 of 1 test passed"


def test_reused_results_and_ranks_are_shown_as_such(suite):
    suite.write("test_kept.py", "def test_kept(): pass")
    suite.tests("@pytest.mark.outlast(ranks=2)\ndef test_ranks(): assert os.environ['RANK'] == '0'")
    for _ in range(2):
        suite.pytest(TWO, "--outlast-affected")
    index = report(suite)
    heading = "1 of 2 tests passed (1 result reused)"
    assert heading in index.text() and heading in suite.read("summary.md")
    assert "test_kept" not in index.text("timeline") and "reused from an earlier run" in suite.read(
        "site/tests.js"
    )
    assert index.rows("attention") == [["test_it.py::test_ranks in 2 ranks", "known: failing since run 1"]]
    assert {(row["reused"], row["ranks"]) for row in csv_rows(suite) if row["run"] == "2"} == {
        ("true", ""),
        ("false", "2"),
    }
    assert "affected" not in index.follow("test_it.py::test_ranks").text("rerun")  # or it might run nothing
