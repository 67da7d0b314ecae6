"""Things that suites do to their process, which must not get in outlast's way."""

import pytest

from pytest_plugin.support import ONE, STARTS, TWO, totals


@pytest.mark.parametrize("flag", ["--outlast", "--outlast-affected", "--outlast-resume"])
def test_a_fake_file_system_for_the_whole_session(suite, flag):
    suite.tests("""
        def test_a(fs_session): fs_session.create_file("/made")
        def test_b(fs_session): assert os.path.exists("/made")
        def test_c(fs_session): assert os.path.exists("/not made")
    """)
    assert totals(suite.pytest("-p", "fakefs", ONE, flag)) == "1 failed, 2 passed"


@pytest.mark.parametrize("start", ["auto", "fork"])
@pytest.mark.parametrize(
    "patch", ["import eventlet; eventlet.monkey_patch()", "from gevent import monkey; monkey.patch_all()"]
)
def test_green_threads(suite, patch, start):
    suite.write("conftest.py", patch)
    suite.tests("""
        import threading
        def test_thread(): threading.Thread(target=lambda: (time.sleep(0.01), spy.log("done"))).start()
        def test_child(): assert subprocess.call(["false"]) == 1
        def test_crash(): os._exit(3)
    """)
    suite.pytest(TWO, f"--outlast-start={start}", "--outlast-recycle=always")
    assert suite.results() == {"test_thread": "", "test_child": "", "test_crash": "failure"}


@pytest.mark.parametrize("capture", ["fd", "sys"])
def test_closing_stdout_costs_only_that_test(suite, capture):
    suite.tests("def test_closes(): sys.stdout.close()\ndef test_prints(): print('fine')")
    suite.pytest(ONE, "--outlast-recycle=never", f"--capture={capture}")
    assert list(suite.unusual()) == ["test_closes"] and len(suite.results()) == 2


def test_a_property_that_contains_itself(suite):
    suite.tests("""
        import collections
        def test_a(record_property):
            d = collections.OrderedDict(); d["d"] = d
            record_property("d", d)
        def test_b(): pass
    """)
    assert suite.pytest(ONE).code == 0 and "OrderedDict" in suite.text_of("test_a")


@STARTS
def test_workers_start_after_the_scratch_folder_is_cleaned_away(suite, start):
    suite.env["TMPDIR"] = str(suite.write("tmp/keep").parent)
    suite.tests("""
        import glob, shutil
        def test_cleans():
            (folder,) = glob.glob("tmp/outlast-*")
            shutil.rmtree(folder)
        def test_crashes(): os._exit(1)
        def test_last(): pass
    """)
    suite.pytest(ONE, start, "--outlast-recycle=always")
    assert suite.results() == {"test_cleans": "", "test_crashes": "failure", "test_last": ""}


def test_each_fork_reads_a_file_from_where_the_import_left_it(suite):
    suite.write("data", "abc")
    suite.tests("""
        file = open("data", "rb", buffering=0); file.read(1)
        @pytest.mark.parametrize("i", range(3))
        def test_it(i): assert file.read(1) == b"b"
    """)
    ran = suite.pytest(TWO, "--outlast-recycle=always")
    assert totals(ran) == "3 passed" and "2 workers, forked\n" in ran.out


@pytest.mark.parametrize(
    ("opening", "what"),
    [
        ("import socket; kept = socket.socketpair()", "a socket"),
        ("kept = os.pipe()", "a pipe"),
        (
            "import sqlite3; kept = sqlite3.connect('a.db'); kept.execute('create table if not exists t(x)')",
            "a file for both reading and writing (a.db)",
        ),
    ],
)
def test_nothing_is_forked_after_a_connection(suite, opening, what):
    suite.tests(f"{opening}\nMADE_IN = os.getpid()\ndef test_it(): assert MADE_IN == os.getpid()")
    ran = suite.pytest(TWO)
    assert ran.code == 0 and f"{what} was opened by test_it.py" in ran.out


def test_a_name_that_all_forks_share_is_a_suspect(suite):
    suite.tests("""
        import tempfile
        FOLDER = tempfile.mkdtemp(dir=".")
        @pytest.mark.parametrize("i", range(2))
        def test_it(i):
            try:
                os.mkdir(FOLDER + "/lock")
            finally:
                spy.meet("both", 2)
            os.rmdir(FOLDER + "/lock")
    """)
    ran = suite.pytest(TWO, "--outlast-retries=1")
    assert "tempfile.mkdtemp() at test_it.py:3; --outlast-start " in ran.out


def test_a_timeout_for_the_function_only_spares_its_fixtures(suite):
    suite.tests("""
        @pytest.fixture
        def slow(): time.sleep(1)
        @pytest.mark.timeout(0.5, func_only=True)
        def test_slow_fixture(slow): pass
        @pytest.mark.timeout(0.5, func_only=True)
        def test_hangs(): time.sleep(600)
    """)
    suite.pytest(TWO)
    assert suite.unusual() == {"test_hangs": "failure"}


def test_logs_and_output_in_memory_outlive_a_death(suite):
    suite.tests("""
        import logging
        def test_earlier(): print("old" + "news"); logging.error("old" + "news")
        def test_dies(): print("last" + "words"); logging.error("last" + "log"); os._exit(1)
    """)
    ran = suite.pytest(ONE, "--capture=sys")
    assert "lastwords" in ran.out and "lastlog" in ran.out and "oldnews" not in ran.out


def test_a_teardown_hook_is_told_which_test_its_worker_runs_next(suite):
    suite.write(
        "conftest.py",
        """
        import pytest, spy
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_teardown(item, nextitem):
            spy.log("pair", [item.name, nextitem and nextitem.name])
            return (yield)
    """,
    )
    suite.tests("@pytest.mark.parametrize('i', range(30))\ndef test_it(i): assert i != 7")
    suite.pytest(TWO)
    assert len(suite.values("pair")) == 30
    for pairs in suite.by_worker("pair"):
        assert [told for _, told in pairs] == [*(name for name, _ in pairs[1:]), None]
