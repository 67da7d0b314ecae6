"""Workers that fork from an interpreter which has imported the installed libraries, but not the suite."""

import shutil
import signal
import sysconfig

import psutil
import pytest

from harness import wait_until
from pytest_plugin.support import ONE, THREAD, TWO, totals

ALWAYS = "--outlast-recycle=always"
COUNTED = "import spy; spy.log('imported', __name__)\n"
THREE = "@pytest.mark.parametrize('i', range(3))\n"


@pytest.fixture
def install(suite):
    """Into a user's site-packages of the suite's own."""
    base = suite.root.with_name("user")
    folder = sysconfig.get_path("purelib", "posix_user", {"userbase": str(base)})
    suite.env.update(PYTHONUSERBASE=str(base), PYTHONPATH=folder)

    def install(name, text):
        suite.write(f"{folder}/{name}.py", text)

    install("spy", suite.read("spy.py").replace("os.path.dirname(__file__)", repr(str(suite.root))))
    (suite.root / "spy.py").unlink()
    return install


def imports_of(suite, name):
    return suite.values("imported").count(name)


def test_libraries_are_imported_twice_in_all_and_the_suite_in_each_worker(suite, install):
    install("heavy", COUNTED)
    suite.write("mine.py", COUNTED + "import heavy")
    suite.tests(THREAD + f"import mine\n{THREE}def test_it(i): assert threading.active_count() == 2 and i")
    ran = suite.pytest(TWO, ALWAYS)
    assert totals(ran) == "1 failed, 2 passed" and "assert (2 == 2" in ran.out
    assert (
        "2 workers, preloaded because a fork is unsafe: a Python thread (idle) was started by test_it.py"
        in ran.out
    )
    assert (imports_of(suite, "heavy"), imports_of(suite, "mine")) == (2, 4)


def test_a_library_with_a_module_that_is_named_like_a_test(suite, install):
    install("heavy/__init__", COUNTED + "from . import t_test")
    install("heavy/t_test", "")
    suite.tests(THREAD + f"import heavy\n{THREE}def test_it(i): pass")
    assert suite.pytest(TWO, ALWAYS).code == 0 and imports_of(suite, "heavy") == 2


def test_each_library_sees_what_the_suite_had_set_by_then(suite, install):
    for name in ("first", "second"):
        install(name, COUNTED + "import os, sys\nSAW = os.environ.get('MODE'), 'extra' in sys.path")
    suite.write(
        "conftest.py",
        THREAD
        + "import os, sys, first\nos.environ['MODE'] = 'cpu'; sys.path.append('extra')\nimport second\n"
        "os.environ['MODE'] = 'later'",
    )
    suite.tests("""
        import first, second
        def test_it(): assert (first.SAW, second.SAW, os.environ["MODE"]) == ((None, False), ("cpu", True), "later")
    """)
    assert suite.pytest(TWO).code == 0 and imports_of(suite, "first") == imports_of(suite, "second") == 2


UNSAFE = {
    "thread": (THREAD, "a Python thread (idle) was started by its import"),
    "socket": ("import socket; kept = socket.socketpair()", "a socket was opened by its import"),
    "process": (
        "import subprocess; kept = subprocess.Popen(['cat'], stdin=-1)",
        "it starts a process at import",
    ),
    "project": ("import conftest", "it imports conftest"),
    "mock": ("try: import driver\nexcept Exception: pass", "it imports driver"),
    "device": ("import os; os.environ.get('CARDS')", "it reads CARDS at import"),
    "workers": (
        "import os; os.environ.get('PYTEST_XDIST_WORKER_COUNT')",
        "it reads PYTEST_XDIST_WORKER_COUNT",
    ),
    "state": ("import before; before.ready", "its import raised AttributeError"),
}


@pytest.mark.parametrize("kind", UNSAFE)
def test_a_library_that_cannot_be_preloaded_is_left_to_the_workers_and_named(suite, install, kind):
    code, why = UNSAFE[kind]
    install("before", COUNTED)
    install("unsafe", f"import os; IN = os.getpid()\n{code}")
    install("after", COUNTED)
    suite.write(
        "conftest.py",
        THREAD
        + "import sys, unittest.mock, before\nbefore.ready = sys.modules['driver'] = unittest.mock.Mock()\n"
        "import unsafe, after",
    )
    suite.tests(f"import unsafe\n{THREE}def test_it(i): assert unsafe.IN == os.getpid()")
    ran = suite.pytest(TWO, ALWAYS, "--outlast-devices=CARDS=a,b")
    assert ran.code == 0 and f"; unsafe is not preloaded: {why}" in ran.out
    assert imports_of(suite, "after") == 2


def test_nothing_is_preloaded_past_a_patch_of_the_standard_library(suite, install):
    install("early", COUNTED)
    install("late", "from time import sleep")
    suite.write(
        "conftest.py",
        THREAD
        + "import early, time\nreal = time.sleep\ntime.sleep = lambda s: 'patched'\nimport late\ntime.sleep = real",
    )
    suite.tests(f"import late\n{THREE}def test_it(i): assert late.sleep(0) == 'patched'")
    assert suite.pytest(TWO, ALWAYS).code == 0 and imports_of(suite, "early") == 2


def test_a_library_that_asks_for_rewritten_assertions_gets_them(suite, install):
    install("checks", "def equal(a, b): assert a == b")
    suite.write(
        "conftest.py", THREAD + "import pytest; pytest.register_assert_rewrite('checks')\nimport checks"
    )
    suite.tests("import checks\ndef test_it(): checks.equal(41, 42)")
    ran = suite.pytest(ONE)
    assert totals(ran) == "1 failed" and "assert 41 == 42" in ran.out


@pytest.mark.parametrize("reader", ["Python", "C", "nobody"])
def test_workers_are_spawned_if_a_library_may_have_read_what_differs_in_them(suite, install, reader):
    if reader == "C":
        if not shutil.which("gcc"):
            pytest.skip("needs gcc")
        at_load = '__attribute__((constructor)) void f(void) { saw = atoi(getenv("WIDTH")); }'
        suite.compile("native.so", f"#include <stdlib.h>\nint saw; {at_load}")
    saw = {
        "Python": "int(os.environ['WIDTH'])",
        "C": "ctypes.c_int.in_dll(ctypes.CDLL('./native.so'), 'saw').value",
        "nobody": "4",
    }
    install("pool", f"import ctypes, os\nSAW = {saw[reader]}; os.environ.get('FLAGS')")
    suite.write(
        "conftest.py",
        THREAD
        + "import os\nos.environ['WIDTH'] = str(8 // int(os.environ.get('PYTEST_XDIST_WORKER_COUNT', 1)))\n"
        "os.environ['FLAGS'] = os.environ.get('FLAGS', '') + ' --more'\nimport pool",
    )
    suite.tests(f"import pool\n{THREE}def test_it(i): assert pool.SAW == 4")
    ran = suite.pytest(TWO)
    assert totals(ran) == "3 passed"
    assert ran.out.count("spawned from now on, since the suite gives WIDTH another value") == (
        reader != "nobody"
    )


@pytest.mark.parametrize("place", ["conftest.py", "test_a.py"])
def test_a_suite_that_objects_to_preloading_is_spawned(suite, install, place):
    install("heavy", "")
    suite.write(
        place, THREAD + "import sys\nassert 'heavy' not in sys.modules\nimport heavy\ndef test_a(): pass"
    )
    suite.tests("@pytest.mark.parametrize('i', range(6))\ndef test_it(i): pass")
    ran = suite.pytest("--outlast-jobs=6")
    assert ran.code == 0 and "workers are spawned from now on" in ran.out


def test_a_crash_while_preloading_leaves_spawning(suite, install):
    install("fragile", "import os, sys\nif 'conftest' not in sys.modules: os.abort()")
    suite.write("conftest.py", THREAD + "import fragile")
    suite.tests("def test_it(): pass")
    ran = suite.pytest(ONE)
    assert (
        ran.code == 0
        and "1 worker, spawned because" in ran.out
        and "preloading the libraries crashed" in ran.out
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_run_that_is_ended_while_preloading_leaves_nothing(suite, install, number):
    install("stuck", "import spy, sys\nif 'conftest' not in sys.modules: spy.hold()")
    suite.write("conftest.py", THREAD + "import stuck")
    suite.tests("def test_it(): spy.log('ran')")
    process = suite.start_held(ONE)
    process.send_signal(number)
    assert suite.finish(process).code in (2, -signal.SIGKILL) and not suite.logged("ran")
    wait_until(lambda: not suite.leftovers(), 5)


def test_a_server_that_is_killed_is_preloaded_again(suite, install):
    install("heavy", COUNTED)
    suite.tests(THREAD + f"import heavy\ndef test_held(): spy.hold()\n{THREE}def test_it(i): pass")
    process = suite.start_held(ONE, ALWAYS)
    psutil.Process(suite.pids("holding")[0]).parent().kill()
    assert totals(suite.finish(process)) == "1 failed, 3 passed" and imports_of(suite, "heavy") == 3


def test_a_librarys_exit_handler_runs_in_each_worker(suite, install):
    install(
        "audit", "import atexit, os\nopen_handles = []\natexit.register(lambda: open_handles and os._exit(9))"
    )
    suite.tests(THREAD + "import audit\ndef test_it(): audit.open_handles.append(1)")
    ran = suite.pytest(ONE)
    assert ran.code == 9 and totals(ran) == "1 passed, 1 error"


def test_a_librarys_temporary_folder_lasts_until_the_runs_end(suite, install):
    install("cache", "import tempfile\nfolder = tempfile.TemporaryDirectory(prefix='cache-')")
    suite.env["TMPDIR"] = str(suite.write("tmp/keep").parent)
    suite.tests(THREAD + f"import cache\n{THREE}def test_it(i): assert os.path.isdir(cache.folder.name)")
    assert suite.pytest(ONE, ALWAYS).code == 0 and not list(suite.root.glob("tmp/cache-*"))


def test_coverage_of_a_preloaded_library_is_whole(suite, install):
    install("measured", "VALUE = 1\ndef f():\n    return VALUE")
    suite.tests(THREAD + "import measured\ndef test_it(): measured.f()")
    ran = suite.pytest(ONE, "-p", "pytest_cov", "--cov=measured", "--cov-fail-under=100")
    assert totals(ran) == "1 passed" and ran.code == 0


SHARED = """
    import dataclasses, os, pytest, spy, threading
    @dataclasses.dataclass
    class Address: port: int
    @pytest.fixture(scope="session")
    def server(tmp_path_factory):
        spy.log("up"); yield threading.Lock(); spy.log("down")
    @pytest.fixture(scope="session")
    def address(server):
        exec(os.environ.get("MISHAP", ""))
        return Address(80)
"""


@pytest.mark.parametrize("start", ["preload", "spawn"])
def test_a_shared_fixtures_value_is_carried_and_what_made_it_stays(suite, start):
    suite.write("conftest.py", SHARED)
    suite.tests(f"import conftest\n{THREE}def test_it(i, address): assert address == conftest.Address(80)")
    ran = suite.pytest(TWO, ALWAYS, f"--outlast-start={start}", "--outlast-share-fixture=address")
    assert totals(ran) == "3 passed" and len(suite.logged("up")) == len(suite.logged("down")) == 1


@pytest.mark.parametrize(
    ("mishap", "outcome"),
    [("raise OSError('no licence')", "error"), ("pytest.skip('no licence')", "skipped")],
)
def test_a_shared_fixtures_error_or_skip_is_carried(suite, mishap, outcome):
    suite.write("conftest.py", SHARED)
    suite.env["MISHAP"] = mishap
    suite.tests(THREAD + "def test_it(address): pass")
    suite.pytest(ONE, "--outlast-share-fixture=address")
    assert suite.results() == {"test_it": outcome} and "no licence" in suite.text_of("test_it")


def test_a_shared_value_that_a_test_needs_and_that_cannot_travel_is_refused_by_name(suite):
    suite.write("conftest.py", SHARED)
    suite.tests(THREAD + "def test_it(address, server): pass")
    ran = suite.pytest(ONE, "--outlast-share-fixture=address")
    assert ran.code == 4 and "'server' cannot be pickled" in ran.out and suite.logged("down")
