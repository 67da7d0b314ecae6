import signal
from xml.etree import ElementTree

import pytest

from harness import wait_until
from outlast._ledger.history import AttemptRow
from outlast._report.suite.timeline import timeline
from pytest_plugin.support import ONE, TWO
from report.support import HOSTILE, csv_rows, junit_cases, report, text_of, verdicts, with_class

RETRY = "--outlast-retries=1"


def counts(page):
    totals = (text_of(each).split(" ", 2) for each in with_class(page.root, "totals")[0])
    return {state: int(count) for count, _, state in totals if count != "0"}


def test_flaky_tests_are_shown_over_runs_with_their_causes(suite):
    suite.tests("""
        state = []
        def test_pollutes(): state.extend(os.environ["POLLUTE"])
        def test_victim(): assert not state, "dirty state"
        def test_regresses(): assert not os.environ["POLLUTE"], "regressed"
        def test_fine(): pass
    """)
    for pollute, flags in (("", []), ("x", []), ("x", ["--outlast-diagnose"])):
        suite.env["POLLUTE"] = pollute
        assert suite.pytest(ONE, RETRY, *flags).code == bool(pollute)
    page = report(suite)
    assert counts(page) == {"passed": 2, "flaky": 1, "failed": 1}
    ((test, runs, why),) = page.rows("flaky")
    assert (test, runs) == ("test_it.py::test_victim", "✓~~ failed at first in 2 of 3 runs (67%)")
    assert why == "polluted by test_it.py::test_pollutes AssertionError: dirty state"
    assert page.part("failing") is None and "✓✕✕" in page.follow("test_it.py::test_regresses").text()
    assert page.rows("attention") == [["test_it.py::test_regresses", "broken known: failing since run 2"]]
    assert [row[0] for row in page.rows("runs")] == ["3", "2", "1"]

    import pandas  # slow to load, so only the test that uses it does

    table = pandas.read_csv(suite.root / "out.csv")
    victim = table[(table["run"] == 3) & table["test"].str.endswith("victim")]
    assert victim[["attempt", "outcome", "result", "cause"]].values.tolist() == [
        [1, "failed", "flaky", "polluted"],
        [2, "passed", "flaky", "polluted"],
    ]
    assert len(table) == 4 + 6 + 6 and table["peak_bytes"].dtype.kind == "i"


def test_timeline_rankings_and_junit_agree_with_the_run(suite):
    suite.tests(
        """
        def test_slow(): time.sleep(1)
        def test_hungry(): b"x" * 60_000_000
        def test_dies(): os.abort()
        def test_wobbles(): assert spy.nth("w") > 1
        def test_skips_its_retry(): pytest.skip() if spy.nth("s") > 1 else pytest.fail("at first")
        @pytest.mark.outlast(timeout=0.2, retries=0)
        def test_hangs(): time.sleep(600)
        @pytest.mark.outlast(serial=True)
        def test_alone(): pass
        class TestKinds:
            @pytest.mark.parametrize("text", ["a::b/c.py"])
            def test_skipped(self, text): pytest.skip()
        """,
        "tests/test_it.py",
    )
    assert suite.pytest(TWO, RETRY, "--outlast-state=state").code == 1
    page = report(suite, "--state", "state")
    assert counts(page) == {"passed": 3, "flaky": 1, "failed": 1, "crashed": 1, "timeout": 1, "skipped": 1}
    assert "tests/test_it.py::test_slow" in [row[0] for row in page.rows("slowest")[:3]]
    assert page.rows("hungriest")[0][0] == "tests/test_it.py::test_hungry"

    lanes = page.part("timeline")
    assert len(lanes.findall(".//svg[@role='img']")) == 2 and with_class(lanes, "replacement")
    titles = {role: " ".join(map(text_of, with_class(lanes, role))) for role in ("serial", "retry")}
    assert "test_alone" in titles["serial"] and "test_wobbles: passed, retry" in titles["retry"]
    assert "test_dies: crashed, retry" in titles["retry"] and "test_slow" not in " ".join(titles.values())

    def summary(cases):
        return {
            (case.get("classname"), case.get("name")): sorted(each.tag for each in case) for case in cases
        }

    own = ElementTree.parse(suite.root / "out.xml").iter("testcase")
    assert summary(junit_cases(suite).values()) == summary(own)


@pytest.mark.parametrize(("number", "warning"), [(signal.SIGTERM, "interrupted"), (signal.SIGKILL, "killed")])
def test_a_run_that_was_cut_short_is_no_pass_until_it_is_resumed(suite, number, warning):
    suite.tests("def test_a(): pass\ndef test_b(): spy.hold()\ndef test_c(): pass")
    running = suite.start_held(ONE)
    wait_until(lambda: suite.outlast("report", "--csv=out.csv").code == 0 and csv_rows(suite))
    assert "still going" in report(suite).text()
    running.send_signal(number)
    suite.finish(running)
    wait_until(lambda: not suite.leftovers())
    page = report(suite)
    assert "1 of 3 tests passed" in page.text() and warning in text_of(with_class(page.root, "warning")[0])
    assert verdicts(suite)["the whole run"] == ["error"]

    suite.release()
    assert suite.pytest(ONE, "--outlast-resume").code == 0
    assert counts(page := report(suite)) == {"passed": 3} and not with_class(page.root, "warning")
    assert verdicts(suite) == {"test_a": [], "test_b": [], "test_c": []}


def test_errors_outside_tests_and_tests_that_never_ran_are_no_pass(suite):
    suite.tests("def test_a(): pass")
    suite.tests("import missing_module", "test_broken.py")
    assert suite.pytest(ONE, "--continue-on-collection-errors").code == 1
    assert "1 of 1 test passed, with errors" in report(suite).text()
    assert verdicts(suite) == {"test_a": [], "the whole run": ["error"]}

    suite.tests("def test_b(): assert False", "test_broken.py")
    assert suite.pytest(ONE, "-x").code == 1
    assert counts(report(suite)) == {"failed": 1, "not run": 1}


def test_hostile_names_reasons_and_arguments_stay_text(suite):
    suite.configure("disable_test_id_escaping_and_forfeit_all_rights_to_community_support = true")
    suite.tests(
        f"""
        @pytest.mark.parametrize("text", [{HOSTILE!r}])
        def test_it(text):
            if spy.nth("n") == 1: pytest.fail(text + "\\0\\udcff")
        def test_broken(): pytest.fail({HOSTILE!r})
        """,
        "=test_it.py",
    )
    assert suite.pytest(ONE, RETRY, "=test_it.py", f"--deselect={HOSTILE}").code == 1
    page = report(suite)
    for part in ("flaky", "attention", "timeline", "slowest"):
        assert HOSTILE in page.text(part)
    assert "<planted>" in page.text("runs") and verdicts(suite)[f"test_it[{HOSTILE}]"] == ["flakyFailure"]
    assert csv_rows(suite)[0]["test"] == f"'=test_it.py::test_it[{HOSTILE}]"


def test_file_picks_the_campaign_where_both_ledgers_share_a_folder(suite):
    suite.tests("def test_a(): pass")
    suite.write("outlast.toml", "jobs.cell.run = 'true'")
    suite.pytest(ONE, "--outlast-state=state")
    assert "leave FILE out" in suite.outlast("report", "outlast.toml", "--state=state", "--html=site").out
    assert suite.outlast("run", "--state=state").code == 0
    assert report(suite, "outlast.toml", "--state=state").tiles().keys() == {"cell"}
    assert "test_a" in report(suite, "--state=state").text() and not list(suite.root.glob("site/cells/*"))


def attempt(number, started, outcome="passed"):
    return AttemptRow(number, f"t{number}", 1, True, outcome, None, False, 0, number, 0, started, 0.001, 0)


def test_a_timeline_of_many_tests_stays_small_and_loses_no_failure():
    (lane,) = timeline(
        [attempt(n, n / 1000, "failed" if n == 31_234 else "passed") for n in range(50_000)]
    ).lanes
    assert len(lane.bars) < 600 and len(lane.replacements) <= 500
    assert sum(bar.count for bar in lane.bars) == 50_000 and lane.bars[-1].first.test == "t31234"


def test_the_wait_before_a_resumed_run_is_cut_out():
    drawn = timeline([attempt(0, 100), attempt(1, 86_500)])
    assert [(round(bar.start), round(bar.end)) for bar in drawn.lanes[0].bars] == [(0, 50), (50, 100)]
    assert drawn.paused == pytest.approx(86_400)


def test_signs_that_would_run_together_are_one_with_a_count_and_workers_have_totals():
    attempts = [
        attempt(n, n / 1000, "failed" if 100 <= n < 104 or n == 200 else "passed") for n in range(263)
    ]
    drawn = timeline([each._replace(worker=each.sequence // 200) for each in attempts], 2000)
    (lane,) = drawn.lanes
    assert [sign for _, sign in lane.signs(3)] == ["✕4", "✕"] and len(drawn.listed) == 263
    assert [(each.attempts, each.failed) for each in lane.workers.values()] == [(200, 4), (63, 1)]
