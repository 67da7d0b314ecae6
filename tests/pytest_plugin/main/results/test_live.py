import time
from types import SimpleNamespace

import pytest

from campaign.support import Terminal
from outlast._pytest.engine import events as ev
from outlast._pytest.engine.model import Attempt, Test
from outlast._pytest.main.results.estimate import Estimate
from outlast._pytest.main.results.live import worker_line
from outlast._scheduler.model import Outcome
from pytest_plugin.support import TWO


def on_a_terminal(suite, *flags):
    suite.env["TERM"] = "xterm"
    return Terminal(suite, "pytest", "-p", "outlast", TWO, *flags)


def test_counts_workers_and_tracebacks_show_while_the_run_goes_on(suite):
    suite.write("hold")
    suite.tests("""
        def test_good(): pass
        def test_bad(): raise ValueError("early" + " news")
        @pytest.mark.outlast(retries=1)
        def test_flaky(): assert spy.nth("flaky") > 1
        def test_slow(): spy.hold()
    """)
    terminal = on_a_terminal(suite)
    terminal.await_text(r"3/4 in \S+, ETA .*1 passed.*1 failed.*1 retrying")
    terminal.await_text(r"gw\d +[\d.]+s +\d+ MB  test_it.py::test_slow")
    terminal.await_text("ValueError: early news")
    suite.release()
    assert terminal.finish() == 1 and "100%" not in terminal.text()
    terminal.await_text("1 failed.*3 passed")


@pytest.mark.parametrize("flag", ["-v", "-s", "-oconsole_output_style=classic"])
def test_it_gives_way(suite, flag):
    suite.tests("def test_it(): time.sleep(0.3)")
    terminal = on_a_terminal(suite, flag)
    assert terminal.finish() == 0 and "ETA" not in terminal.text()


def test_workers_take_turns_at_the_debuggers_prompt(suite):
    suite.tests("@pytest.mark.parametrize('case', [1, 2])\ndef test_it(case):\n    breakpoint()\n    pass")
    terminal = on_a_terminal(suite)
    terminal.await_text(r"\(Pdb\)")
    terminal.type("p case * 111\nc\np case * 111\nc\n")
    assert (
        terminal.finish() == 0
        and "111\r" in terminal.text().replace("* 111", "")
        and "222" in terminal.text()
    )


def make_test(name, seconds=0.002, **fields):
    return Test(SimpleNamespace(nodeid=name), 0, name, 0, 0, seconds=seconds, **fields)


def since(seconds, test):
    return ev.Running(1, test, time.monotonic() - seconds)


@pytest.mark.parametrize("width", [20, 35, 79])
def test_a_long_name_loses_its_beginning_and_steers_no_terminal(width):
    line = worker_line(since(3, make_test("漢" * 60 + "\x1b[2Jend")), width)
    assert len(line) + line.count("漢") <= width and line.endswith("d") and "\x1b" not in line


def test_the_estimate_allows_for_a_long_test_that_runs_or_is_yet_to():
    events, tests = ev.Events(), [make_test("long", 20), *(make_test(str(number), 1) for number in range(10))]
    estimate = Estimate(events, tests, {test.key for test in tests}, jobs=2)
    assert estimate.words([]) == "ETA 20s"
    for test in tests[1:]:
        events.emit(ev.AttemptEnded(Attempt(test, Outcome.PASSED, [], 0, 1, 0, 0, 1), final=True))
    assert estimate.words([since(5, tests[0])]) == "ETA 15s"
    assert estimate.words([since(60, tests[0])]) == "ETA unknown"


def test_the_estimate_counts_slots_and_goes_by_todays_pace_without_a_ledger():
    tests = [make_test("serial", 10, serial=True), make_test("ranks", 10, ranks=2), make_test("other", 20)]
    assert Estimate(ev.Events(), tests, {test.key for test in tests}, jobs=4).words([]) == "ETA 20s"
    events, tests = ev.Events(), [make_test(str(number)) for number in range(21)]
    estimate = Estimate(events, tests, (), jobs=2)
    assert estimate.words([]) == "ETA unknown"
    events.emit(ev.AttemptEnded(Attempt(tests[0], Outcome.PASSED, [], 0, 1, 0, 0, 3), final=True))
    assert estimate.words([]) == "ETA 30s at this pace"
