"""Machines that are lost, late, silent or wrong, and a main process that is stopped."""

import signal

import pytest

from harness import wait_until
from pytest_plugin.machines import MEET, machine_of, processes_on, remotes, send
from pytest_plugin.support import totals

HELD = (
    MEET
    + """
    @pytest.mark.parametrize("i", range(8))
    def test_it(i):
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        spy.hold()
"""
)


def test_machines_that_are_killed_or_silent_fail_no_test(suite):
    suite.tests(HELD)
    process = suite.start_held(*remotes("abcd"), "-o", "outlast_lost_after=3s", holders=4)
    # Workers first, as a sweep may find them.
    send(processes_on(suite, "b")[::-1], signal.SIGKILL)
    send(processes_on(suite, "c")[::-1], signal.SIGTERM)
    send(processes_on(suite, "d"), signal.SIGSTOP)
    suite.release()
    ran = suite.finish(process)
    assert ran.code == 0 and totals(ran) == "8 passed" and not suite.leftovers(), ran
    assert {machine_of(suite, name) for name in suite.results()} == {"env MACHINE=a"}
    summary = ran.out.partition("= outlast =")[2]
    assert all(f"machine env MACHINE={name} was lost, with" in summary for name in "bcd"), ran
    assert "silent for 3" in summary


def test_a_test_that_takes_down_two_machines_fails_and_no_other(suite):
    suite.tests(
        MEET
        + """
    import psutil
    @pytest.mark.parametrize("i", range(12))
    def test_it(i):
        meet()
        if i == 7:
            spy.log("took down", MACHINE)
            agent = psutil.Process().parent().parent()
            for process in (agent.parent(), agent): process.kill()
            time.sleep(600)
    """
    )
    ran = suite.pytest(*remotes("ab", 2), "--outlast-retries=2")
    assert ran.code == 1 and totals(ran) == "1 failed, 11 passed", ran
    assert suite.unusual() == {"test_it[7]": "failure"} and sorted(suite.values("took down")) == ["a", "b"]
    assert "machines are lost when it runs" in suite.text_of("test_it[7]")


def test_a_late_machine_joins_and_one_that_is_queued_or_broken_is_named(suite):
    suite.tests(
        MEET
        + """
    @pytest.mark.parametrize("i", range(16))
    def test_it(i):
        open("begun", "w").close()
        meet()
        time.sleep(0.05)
        assert MACHINE != "late"
    """
    )
    suite.write("late", 'until test -e begun; do sleep 0.02; done; MACHINE=late exec "$@"')
    others = ["sh late", "sh -c 'sleep 600; true'", "sh -c 'echo no route >&2; exit 255'"]
    ran = suite.pytest(*remotes("a"), *(f"--outlast-remote={prefix}" for prefix in others))
    assert ran.code == 1 and len(suite.results()) == 16 and not suite.leftovers(), ran
    assert "failures cluster on sh late" in ran.out and "not waited for: sh -c 'sleep 600" in ran.out, ran
    assert "could not be used: sh ended with exit status 255\n    no route" in ran.out


def test_each_machine_that_cannot_be_used_says_why(suite):
    suite.write("conftest.py", "import os\nif os.environ.get('MACHINE') == 'c': import not_installed")
    suite.tests("""
        machine = os.environ.get("MACHINE")
        @pytest.mark.parametrize("i", range(1 if machine == "a" else 20))
        def test_it(i): pass
        if machine == "a":
            def test_only_there(): pass
    """)
    ran = suite.pytest(*remotes("abc"), "--outlast-devices=NOT_SET", "--tb=no", "-k", "not 5")
    assert ran.code == 1 and "no machine to run the tests" in ran.out and "not run: 18 tests" in ran.out, ran
    assert "NOT_SET is not set" in ran.out and "No module named 'not_installed'" in ran.out, ran


def test_a_machine_that_collects_other_tests_fails_the_run_though_the_rest_pass(suite):
    suite.tests("""
        differs = os.environ.get("MACHINE") == "b"
        @pytest.mark.parametrize("i", range(1 if differs else 20))
        def test_it(i):
            spy.until(lambda: spy.logged("differs"))
            spy.until(lambda: not os.path.exists(f"/proc/{spy.logged('differs')[0][2]}"))
        def test_deselected(): pass
        if differs:
            spy.log("differs")
            def test_only_there(): pass
    """)
    ran = suite.pytest(*remotes("ab"), "-k", "not deselected")
    assert ran.code == 1 and totals(ran) == "20 passed, 1 deselected, 1 error", ran
    text = suite.text_of("collection on env MACHINE=b")
    assert "only there: test_it.py::test_only_there\nmissing there: test_it.py::test_it[1]\n" in text
    assert "missing there: 9 more" in text


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_stopping_the_main_process_leaves_nothing_anywhere(suite, sshd, number):
    suite.tests(HELD)
    process = suite.start_held("--outlast-ssh=alpha", *remotes("b"), holders=2)
    process.send_signal(number)
    ran = suite.finish(process)
    wait_until(lambda: not suite.leftovers(), 5)
    if number == signal.SIGINT:
        assert ran.code == 2 and ran.out.count("INTERRUPTED test_it.py") == 2 and "not run: 6" in ran.out, ran
        assert "lost" not in ran.out
