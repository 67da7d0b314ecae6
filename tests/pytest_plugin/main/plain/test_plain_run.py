"""One worker that is never replaced is a plain run, and still has someone watching it."""

import shutil
import signal

import pytest

from harness import wait_until
from pytest_plugin.support import ONE, THREAD, totals

PLAIN = (ONE, "--outlast-recycle=never")
ONCE = """
    import socket, spy
    def pytest_sessionstart():
        global server
        spy.log("start")
        server = socket.socket(socket.AF_UNIX); server.bind("\\0" + spy.HERE)
    def pytest_sessionfinish(): spy.log("finish")
"""


def test_one_process_starts_runs_and_ends_the_session(suite):
    suite.write("conftest.py", ONCE)
    suite.tests("""
        def test_a(request, worker_id):
            spy.log("test")
            assert worker_id == "master" and not request.config.pluginmanager.has_plugin("dsession")
            added = pytest.Function.from_parent(request.node.parent, name="test_added", callobj=lambda: 1 / 0)
            request.session.items.append(added)
    """)
    ran = suite.pytest(*PLAIN)
    assert totals(ran) == "1 failed, 1 passed" and "1 process, as in a plain run" in ran.out
    assert [entry[0] for entry in suite.logged()] == ["start", "test", "finish"] and len(
        set(suite.pids(None))
    ) == 1


@pytest.mark.parametrize(
    ("death", "said"), [("os.abort()", "SIGABRT"), ("time.sleep(600)", "after the limit of 1s")]
)
def test_a_death_fails_that_test_and_the_rest_go_on(suite, death, said):
    suite.tests(f"""
        def test_passes(): spy.log("ran")
        def test_fails(): spy.log("ran"); assert 0, "the " + "bug"
        @pytest.mark.outlast(timeout=1)
        def test_dies(): subprocess.Popen(["sleep", "600"]); print("last" + "words"); {death}
        def test_after(): spy.log("ran")
    """)
    ran = suite.pytest(*PLAIN)
    assert ran.code == 1 and len(suite.logged("ran")) == 3
    assert all(
        words in ran.out for words in (said, "lastwords", "the bug", "in test_dies", "ended sleep 600")
    )
    assert suite.results()["test_passes"] == "" and suite.results()["test_dies"] == "failure"


def test_after_a_death_the_run_is_whole(suite):
    suite.tests(
        "@pytest.mark.parametrize('i', range(5))\ndef test_it(i): spy.log('ran', i); i % 2 and os._exit(0)"
    )
    assert totals(suite.pytest(*PLAIN)) == "2 failed, 3 passed" and suite.values("ran") == list(range(5))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("deaf", [False, True])
def test_stopping_it(suite, number, deaf):
    suite.tests(f"""
        @pytest.fixture
        def held(): yield; spy.log("torn down")
        def test_done(): pass
        def test_held(held):
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            if {deaf}: signal.signal(signal.SIGINT, signal.SIG_IGN)
            spy.hold()
    """)
    process = suite.start_held(*PLAIN)
    process.send_signal(number)
    ran = suite.finish(process)
    wait_until(lambda: not suite.leftovers(), 5)
    if number != signal.SIGKILL:
        assert ran.code == 2 and "INTERRUPTED test_it.py::test_held" in ran.out
        assert suite.results()["test_done"] == "" and "error" in suite.text_of("test_held")
        assert bool(suite.logged("torn down")) != deaf


def test_a_marker_that_needs_workers_gets_them(suite):
    suite.tests("@pytest.mark.outlast(retries=1)\ndef test_it(): assert spy.nth('try') > 1")
    assert suite.pytest(*PLAIN).code == 0 and suite.results() == {"test_it": "flakyFailure"}


def test_a_crash_at_shutdown_fails_it(suite):
    suite.tests("import atexit\ndef test_it(): atexit.register(os.abort)")
    ran = suite.pytest(*PLAIN)
    assert ran.code and "SIGABRT" in ran.out


def test_it_is_in_the_ledger(suite):
    suite.tests("def test_a(): pass\ndef test_b(): assert 0")
    suite.pytest(*PLAIN)
    assert suite.outlast("report", "--markdown=report.md").code in (0, 1) and "test_b" in suite.read(
        "report.md"
    )


@pytest.mark.parametrize(
    "taking",
    [ONCE, "import fcntl\nlock = open('lock', 'a'); fcntl.flock(lock, fcntl.LOCK_EX)\n" + THREAD],
    ids=["error", "wait"],
)
def test_a_session_that_cannot_be_started_twice_is_told_the_cure(suite, taking):
    suite.write("conftest.py", taking)
    suite.tests("def test_it(): pass")
    ran = suite.pytest(ONE)
    assert ran.code == 1 and "--outlast-jobs 1 --outlast-recycle never" in ran.out
    assert ("Address already in use" in ran.out) == (taking == ONCE)
    assert suite.pytest(*PLAIN).code == 0


@pytest.mark.skipif(not shutil.which("mpiexec.mpich"), reason="needs MPICH")
def test_under_mpiexec(suite):
    suite.write(
        "conftest.py",
        "import ctypes\nmpi = ctypes.CDLL('libmpich.so.12'); mpi.MPI_Init(None, None)\n"
        "def pytest_unconfigure(): mpi.MPI_Finalize()",
    )
    suite.tests("""
        from ctypes import byref, c_int
        from conftest import mpi
        INT, SUM, WORLD = 0x4C000405, 0x58000003, 0x44000000  # as MPICH numbers them
        def test_it():
            mpi.MPI_Allreduce(byref(c_int(1)), byref(total := c_int()), 1, INT, SUM, WORLD)
            spy.log("sum", total.value)
    """)
    ran = suite.run("mpiexec.mpich", "-n", "2", "pytest", "-p", "outlast", *PLAIN)
    assert ran.code == 0 and suite.values("sum") == [2, 2]
    ran = suite.run("mpiexec.mpich", "-n", "2", "pytest", "-p", "outlast", ONE)
    assert ran.code == 4 and "has initialised MPI" in ran.out and "--outlast-recycle never" in ran.out
