"""What the report of pytest runs says of failures, and of tests over several runs."""

import contextlib
import json
import shutil

from outlast._ledger import history
from outlast._report.suite.runs import Runs
from outlast._report.suite.trends import Trends
from pytest_plugin.support import ONE, TWO
from report.support import report, text_of, with_class


def test_a_failed_test_has_its_traceback_output_attempts_diagnosis_and_command(suite):
    suite.tests("""
        import numpy
        state = []
        def test_pollutes(): state.append(1)
        def test_it():
            print("\\033[31mred <b>\\033[0m")
            numpy.testing.assert_allclose([1.0], [1.0 + len(state)])
        def test_broken(): assert spy.nth("n") < 0
    """)
    suite.tests("import nowhere", "test_uncollected.py")
    suite.pytest(ONE, "--outlast-diagnose", "--continue-on-collection-errors")
    index = report(suite)
    assert "collecting test_uncollected.py" in text_of(with_class(index.root, "warning")[0])
    assert "No module named 'nowhere'" in index.text("errors") and "nowhere" in suite.read("summary.md")
    page = index.follow("test_it.py::test_it")
    assert "AssertionError: Not equal to tolerance" in text_of(page.root.find(".//dl"))
    assert "Max absolute difference" in page.text("attempts")
    assert list(map(text_of, with_class(page.root, "c1"))) == ["red <b>"]
    assert [text_of(each.find("summary"))[:8] for each in with_class(page.root, "attempt")] == [
        "✕ failed",
        "✓ passed",
    ]
    assert page.text("diagnosis") == "polluted by test_it.py::test_pollutes"
    assert "1 failed, 1 passed, 1 deselected" in suite.run("sh", "-c", page.text("rerun")).out
    broken = index.follow("test_it.py::test_broken").text("attempts")
    assert "assert 1 < 0" in broken and "assert 2 < 0" in broken


def test_one_error_in_many_tests_is_one_problem(suite):
    suite.tests("""
        @pytest.mark.parametrize("i", range(300))
        def test_many(i, tmp_path): raise OSError(f"no device {i} at {tmp_path}")
        def test_one(): assert 1 == 2
        def test_other(): assert 1 == 2
    """)
    suite.pytest(TWO, "--outlast-recycle=never", "--tb=line")
    index = report(suite)
    assert [text_of(each.find("h3/small")) for each in with_class(index.root, "problem")] == [
        *("300 tests, 300 new", "1 test, 1 new", "1 test, 1 new")
    ]
    assert "### 300 tests: `OSError: no device" in suite.read("summary.md")
    assert "1 failed" in suite.run("sh", "-c", index.follow("test_it.py::test_one").text("rerun")).out


def test_the_ledger_keeps_its_texts_within_a_limit(suite):
    suite.write("conftest.py", "from outlast._pytest.main.history import texts; texts.MOST_TEXT = 400_000")
    suite.write(
        "conftest.py",
        suite.read("conftest.py") + "\nfrom outlast._ledger import history; history.MOST_TEXT = 300_000",
    )
    suite.tests(
        "@pytest.mark.parametrize('i', range(90))\ndef test_it(i): print('a', 'x' * 99_000, 'z'); assert 0"
    )
    for _ in range(2):
        suite.pytest(
            ONE, "--outlast-recycle=never", "--outlast-state=state", "--tb=line", "--show-capture=no"
        )
    old, new = Runs([suite.root / "state"]).all
    kept = [each.output.split("---")[-1].strip() for each in new.failures.values()]
    assert not old.failures and 40 < len(kept) < 90 and sum(map(len, kept)) < 210_000
    assert {(text[0], text[-1]) for text in kept} == {("a", "z")}
    assert (
        "does not hold its traceback"
        in report(suite, "--state=state").follow("test_it.py::test_it[89]").text()
    )


def ledger(folder, start=0, **tests):
    """Each test has a letter for each run (passed, failed, flaky, or absent), or its seconds in each."""
    folder.mkdir(exist_ok=True)
    made = history.History(folder, write=True)
    with contextlib.closing(made.connection):
        made.connection.execute("PRAGMA synchronous = OFF")
        for index in range(max(map(len, tests.values()))):
            rows, run = [], made.begin_run(start + index, 1, "", "")
            for test, results in tests.items():
                seconds = 1 if isinstance(results, str) else results[index]
                states = {"f": ["failed"], "~": ["failed", "flaky"], " ": []}.get(results[index], ["passed"])
                for number, state in enumerate(states, 1):
                    outcome, peak = state.replace("flaky", "passed"), int(seconds * 1e8)
                    row = history.AttemptRow(
                        len(rows), test, number, True, outcome, "why", False, 0, 1, 0, 0, seconds, peak
                    )
                    rows.append(row._replace(result=state))
            made.add(run, rows, [], [])
            made.end_run(run, start + index + 0.5, True, {})
            made.set_exit_status(run, 0)
    return folder


def test_flaky_new_known_slower_and_larger_are_told_apart(project):
    results = {
        "often": "~p~p~~",
        "once": "pp~ppp",
        "flips": "fpfppf",
        "fixed": "pffppp",
        "old": "pppfff",
        "new": "pppppf",
    }
    times = {"slower": [1, 1.1, 0.9, 2, 2.1, 2], "spike": [1, 1, 9, 1, 1, 1.2], "noisy": [1, 2, 1, 2, 1, 2]}
    ledger(project.root / "state", **results, **times, added="     f", tiny=[0.001] * 3 + [0.01] * 3)
    found = json.loads(project.expect(0, "flaky", "--state=state", "--json").out)
    assert [(each["test"], each["failed"], each["runs"]) for each in found["flaky"]] == [
        ("often", 4, 6),
        ("flips", 3, 6),
        ("once", 1, 6),
    ]
    assert {each["test"]: (each["new"], each["since"]) for each in found["failing"]} == {
        "flips": (False, "6"),
        "old": (False, "4"),
        "new": (True, "6"),
        "added": (True, "6"),
    }
    assert found["slower"] == [
        {"test": "slower", "old": 1, "new": 2, "since": "4", "commit": None, "runs": 3}
    ]
    assert [each["test"] for each in found["larger"]] == ["slower"]
    assert "  often  67%, 4 of 6 runs: why\n" in project.expect(0, "flaky", "--state=state").out
    index = report(project, "--state=state")
    assert index.rows("slower") == [["slower in 3 runs, since run 4", "1s", "2s"]]
    assert ["new", "new: passed in run 5"] in index.rows("attention")


def test_ledgers_of_several_machines_are_read_together(project):
    shutil.copytree(ledger(project.root / "cache", wobbly="p~"), project.root / "one")
    ledger(project.root / "one", 10, wobbly="p", broken="f")
    ledger((project.root / "cache").rename(project.root / "two"), 20, wobbly="~", fine="p")
    trends = Trends(Runs([project.root / "one", project.root / "two"]))
    assert [(past.test, past.rate) for past in trends.flaky] == [("wobbly", 0.5)]
    index = report(project, "--state=one", "--state=two")
    assert "3 of 4 tests passed" in index.text() and index.rows("attention") == [["broken", "new, in one"]]
    assert "holds no ledger" in project.expect(2, "flaky", "--state=one", "--state=three").out
    assert "holds no ledger" in project.expect(2, "flaky").out


def test_a_summary_can_be_appended(project):
    ledger(project.root / "state", broken="f")
    script = "echo before > page; outlast report --state state --markdown /dev/stdout >> page"
    assert project.run("sh", "-ec", script).code == 0
    assert project.read("page").startswith("before\n## pytest: 0 of 1 test passed")


def test_of_many_nodes_the_one_out_of_bounds_is_quoted_and_sizes_make_a_curve(project):
    project.campaign(r"""
        [jobs.a]
        run = 'echo n0 rate=9; seq -f "n%g rate=99" 60; for size in 0 1 32 1024; do echo $size took 5; done'
        metrics.rate = { pattern = '(?P<node>\S+) rate=(?P<value>\S+)', by = "node", min = 50 }
        metrics.time = { pattern = '(?P<size>\d+) took (?P<value>\S+)', by = "size", unit = "us" }
    """)
    project.sweep(75)
    project.expect(0, "report", "--html", "site")
    index = project.read("site/index.html")
    assert "n0 rate=9" in index and "n60 rate=99" not in index
    assert "time by size" in project.read("site/job-a.html")
