"""A worker that has collected ahead of need takes the place of the next one to go."""

import signal

import pytest

from harness import wait_until
from outlast._pytest.engine.workers import spare
from outlast._system import machine
from pytest_plugin.support import ONE, THREAD, TWO

# The tests' own machine may be busy, so the suite says that there is room.
CONFTEST = f"""{THREAD}
import os, psutil, pytest, spy
from outlast._pytest.engine.workers.spare import Room
Room.is_free = lambda self: spy.log("room sought") or True
def pytest_collection_finish(): spy.log("collected")
def pytest_outlast_worker_start(slot): spy.log("started", slot)
def waiting():
    "The living processes that have collected, and have yet to start as a worker."
    started = {{entry[2] for entry in spy.logged("started")}}
    return [pid for *_, pid, _ in spy.logged("collected")[1:] if pid not in started and psutil.pid_exists(pid)]
"""
# One slot is kept busy. In the other a worker dies, and so does its replacement once a spare waits.
TESTS = """
    import conftest
    def test_other_slot(): spy.until(lambda: spy.logged("last"))
    in_one_slot = pytest.mark.outlast(group="one slot")
    @in_one_slot
    def test_first(): os._exit(1)
    @in_one_slot
    def test_second(worker_id):
        spy.until(lambda: len(spy.logged("started")) == 3 and conftest.waiting())
        spy.log("spare", conftest.waiting()[0])
        open(f"rows-{worker_id}", "w").write("second")
        {second}
    @in_one_slot
    def test_third(worker_id, tmp_path):
        spy.log("third", [worker_id, os.environ["PYTEST_XDIST_WORKER"]])
        open(f"rows-{worker_id}", "w").write("third")
        spy.until(conftest.waiting)
        spy.log("last")
"""


def write(suite, second="os._exit(1)", more=""):
    suite.write("conftest.py", CONFTEST)
    suite.tests(TESTS.replace("{second}", second) + more)


@pytest.mark.parametrize("start", ["auto", "spawn"])
def test_the_spare_becomes_the_next_worker(suite, start):
    write(suite)
    ran = suite.pytest(TWO, f"--outlast-start={start}")
    assert suite.unusual() == {"test_first": "failure", "test_second": "failure"}, ran
    assert suite.pids("third") == suite.values("spare")
    slot = suite.values("started")[-1]
    assert suite.values("third") == [[f"gw{slot}"] * 2] and set(suite.values("started")) == {0, 1}
    assert sorted(path.read_text() for path in suite.root.glob("rows-*")) == ["second", "third"]
    assert "4 started, 2 replaced" in ran.out and not suite.leftovers()


def test_a_spare_that_is_killed_fails_nothing(suite):
    write(suite, "os.kill(conftest.waiting()[0], 9); spy.until(lambda: not conftest.waiting()); os._exit(1)")
    ran = suite.pytest(TWO)
    assert suite.unusual() == {"test_first": "failure", "test_second": "failure"}, ran
    assert suite.pids("third") != suite.values("spare")


def test_no_spare_is_beside_a_serial_test_or_a_retry(suite):
    more = """
    @pytest.mark.outlast(serial=True)
    def test_serial(): assert not conftest.waiting()
    @pytest.mark.outlast(retries=1)
    def test_flaky(): assert spy.nth("flaky") == 2 and not conftest.waiting()
    """
    write(suite, more=more)
    ran = suite.pytest(TWO)
    assert suite.values("spare") and suite.results()["test_serial"] == "", ran
    assert suite.results()["test_flaky"] == "flakyFailure", ran


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_spare_does_not_outlive_the_run(suite, number):
    write(suite, "spy.hold()")
    process = suite.start_held(TWO)
    process.send_signal(number)
    assert suite.finish(process).code
    wait_until(lambda: not suite.leftovers())


@pytest.mark.parametrize(
    ("start_up", "jobs"),
    [
        ("", TWO),
        ("", ONE),
        ("os.environ.get('PYTEST_XDIST_WORKER')", TWO),
        ("def pytest_configure(config): hasattr(config, 'workerinput')", TWO),
        ("def pytest_configure_node(node): pass", TWO),
        ("import subprocess; child = subprocess.Popen(['true'])", TWO),
    ],
)
def test_no_spare_where_its_start_could_matter(suite, start_up, jobs):
    suite.write("conftest.py", CONFTEST + start_up)
    suite.tests("@pytest.mark.parametrize('i', range(6))\ndef test_it(i): os._exit(1)")
    suite.pytest(jobs)
    assert len(suite.unusual()) == 6
    assert bool(suite.logged("room sought")) == (jobs == TWO and not start_up)


@pytest.mark.parametrize(
    ("idle", "quota", "available", "is_free"),
    [(1, 4, 0.5, True), (0.5, 4, 0.5, False), (2, 2, 0.5, False), (1, 4, 0.25, False)],
)
def test_room_is_a_core_within_the_quota_and_memory(monkeypatch, idle, quota, available, is_free):
    monkeypatch.setattr(spare.time, "monotonic", lambda: 0)
    monkeypatch.setattr(machine, "idle_seconds", lambda: [0] * 4)
    monkeypatch.setattr(machine, "usable_cpus", lambda: quota)
    monkeypatch.setattr(machine, "memory", lambda: machine.Memory(1 << 40, int(available * (1 << 40))))
    room = spare.Room()
    assert not room.is_free()
    monkeypatch.setattr(spare.time, "monotonic", lambda: 1)
    monkeypatch.setattr(machine, "idle_seconds", lambda: [idle / 4] * 4)
    assert room.is_free() is is_free
