"""Nothing is lost that plain pytest saves: it is in the file, or in a share beside it that the output names."""

import json
import os
import shelve
import sqlite3

import pytest

from outlast._pytest.ipc.claims import Aliases
from pytest_plugin.support import ONE, STARTS, TWO

HEAD = "import atexit, gzip, json, logging.handlers, os, pathlib, pytest, shelve, sqlite3, time\nrows = []\n"
ROWS = [f"row{i}" for i in range(4)]
FAILING = "import conftest as c\n@pytest.mark.parametrize('i', range(4))\ndef test_it(i, request): {}; assert i != 1"
GATHER = "c.rows.append(f'row{i}')"
DUMP = "def pytest_sessionfinish(): pathlib.Path('out').write_text(' '.join(rows))"
PRINT = "print(f'row{i}', file=c.file)"
SAVER = "class Saver:\n    def __del__(self): pathlib.Path('out').write_text(' '.join(rows))\n"
WAYS = {
    "dumped": (DUMP, GATHER),
    "dumped at exit": ("atexit.register(lambda: pathlib.Path('out').write_text(' '.join(rows)))", GATHER),
    "replaced atomically": (
        "def pytest_unconfigure():\n    pathlib.Path('new').write_text(' '.join(rows)); os.replace('new', 'out')",
        GATHER,
    ),
    "only if there are any": (
        "def pytest_sessionfinish(): rows and print(*rows, file=open('out', 'x'))",
        GATHER,
    ),
    "appended": ("def pytest_sessionfinish(): print(*rows, file=open('out', 'a'))", GATHER),
    "named by the time": (
        "def pytest_sessionfinish(): print(*rows, file=open(f'out{time.time_ns()}', 'w'))",
        GATHER,
    ),
    "never closed": ("file = open('out', 'w')", PRINT),
    "read and written": ("file = open('out', 'w+')", "c.file.seek(0, 2); " + PRINT),
    "written at the end to a file from the start": (
        "file = open('out', 'w')\ndef pytest_unconfigure(): print(*rows, file=file); file.close()",
        GATHER,
    ),
    "appended to a file that start-up empties": (
        "open('out', 'w').close()",
        "print(f'row{i}', file=open('out', 'a'))",
    ),
    "opened by the first test": (
        "import functools\nfile = functools.cache(lambda: open('out', 'w'))",
        "print(f'row{i}', file=c.file())",
    ),
    "a session fixture's file": (
        "@pytest.fixture(scope='session')\ndef file():\n    with open('out', 'w') as file: yield file",
        "print(f'row{i}', file=request.getfixturevalue('file'))",
    ),
    "a session fixture's teardown": (
        "@pytest.fixture(scope='session', autouse=True)\ndef saving():\n"
        "    yield\n    pathlib.Path('out').write_text(' '.join(rows))",
        GATHER,
    ),
    "by a finaliser": (f"{SAVER}saver = Saver()", GATHER),
    "by a finaliser with slots": (
        f"{SAVER}class Slotted:\n    __slots__, __del__ = (), Saver.__del__\nsaver = Slotted()",
        GATHER,
    ),
    "by a finaliser that a test has made": (
        f"{SAVER}saver = None",
        f"c.saver = c.saver or c.Saver(); {GATHER}",
    ),
    "by a finaliser, through an object that has one too": (
        f"{SAVER}class Outer:\n    def __del__(self): rows.extend(self.own)\n"
        "inner, outer = Saver(), Outer()\nouter.inner, outer.own = [{'deep': inner}], []\ndel inner",
        "c.outer.own.append(f'row{i}')",
    ),
    "a log in memory": (
        "log = logging.getLogger('rows')\n"
        "log.addHandler(logging.handlers.MemoryHandler(99, target=logging.FileHandler('out')))",
        "c.log.warning(f'row{i}')",
    ),
}


def saved(suite):
    files = (path for path in suite.root.glob("out*") if path.name != "out.xml")
    return sorted(word for path in files for word in path.read_text().split())


@pytest.mark.parametrize("start", ["auto", "preload"])
@pytest.mark.parametrize("way", WAYS)
def test_every_row_is_kept_once_and_named(suite, way, start):
    conftest, body = WAYS[way]
    suite.write("conftest.py", HEAD + conftest)
    suite.tests(FAILING.format(body))
    ran = suite.pytest(ONE, "--outlast-recycle=failure", f"--outlast-start={start}")
    assert suite.unusual() == {"test_it[1]": "failure"} and saved(suite) == ROWS
    assert all(path.name in ran.out for path in suite.root.glob("out.outlast-*"))


@pytest.mark.parametrize("way", ["never closed", "a session fixture's file", "opened by the first test"])
def test_workers_side_by_side_do_not_write_over_each_other(suite, way):
    conftest, body = WAYS[way]
    suite.write("conftest.py", HEAD + conftest)
    suite.tests(FAILING.format(f"i and spy.until(lambda: spy.logged('both')); {body}; spy.meet('both', 2)"))
    suite.pytest(TWO, "--outlast-start=preload", "--outlast-recycle=never")
    assert saved(suite) == ROWS


@STARTS
@pytest.mark.parametrize("way", ["dumped", "dumped at exit", "only if there are any", "by a finaliser"])
def test_what_one_worker_has_gathered_is_the_file_itself(suite, way, start):
    suite.write("conftest.py", HEAD + WAYS[way][0])
    suite.tests("import conftest\ndef test_a(): conftest.rows.append('row')\ndef test_b(): pass")
    ran = suite.pytest(TWO, start)
    assert suite.read("out").split() == ["row"] and not list(suite.root.glob("out.outlast*"))
    assert "kept beside" not in ran.out


def test_what_is_appended_is_one_file_with_one_header_and_one_footer(suite):
    suite.write("out", "old\n")
    hook = "def pytest_sessionfinish(): print('head', *rows, 'foot', sep='\\n', file=open('out', 'a'))"
    suite.write("conftest.py", HEAD + hook)
    suite.tests(FAILING.format(GATHER))
    suite.pytest(ONE)
    assert suite.lines("out") == ["old", "head", *ROWS, "foot"] and not list(suite.root.glob("out.outlast*"))


def test_text_that_is_buffered_at_the_fork_is_written_once(suite):
    suite.write("conftest.py", HEAD + "file = open('out', 'w'); print('head', file=file)")
    suite.tests(FAILING.format(PRINT + "; c.file.flush()"))
    suite.pytest(ONE)
    assert suite.lines("out") == ["head", *ROWS]


def test_a_file_that_the_main_process_can_write_whole_has_no_shares(suite):
    suite.write(
        "conftest.py",
        HEAD + "def pytest_runtest_logfinish(nodeid): rows.append(nodeid)\n"
        "def pytest_sessionfinish(exitstatus):\n"
        "    pathlib.Path('out').write_text(json.dumps({'at': time.time(), 'code': exitstatus, 'tests': rows}))",
    )
    suite.tests(FAILING.format("pass"))
    suite.pytest(TWO)
    assert len(json.loads(suite.read("out"))["tests"]) == 4 and not list(suite.root.glob("out.outlast*"))


def test_an_earlier_runs_shares_go_when_the_file_is_saved_again(suite):
    suite.write("conftest.py", HEAD + DUMP)
    suite.tests(FAILING.format(GATHER))
    suite.pytest(ONE)
    for share in suite.root.glob("out.outlast*"):
        os.utime(share, (1, 1))
    suite.pytest(ONE, "-k", "3")
    assert suite.read("out") == "row3" and not list(suite.root.glob("out.outlast*"))


@pytest.mark.parametrize("opened", ["at import", "by a test"])
@pytest.mark.parametrize("passes", [True, False])
@pytest.mark.parametrize("call", ["shelve.open('shelf')", "shelve.Shelf(dbm.dumb.open('shelf'))"])
def test_a_shelf_that_nobody_closes(suite, opened, passes, call):
    opening = f"shelf = {call}" if opened == "at import" else ""
    suite.tests(f"""
        import dbm.dumb, shelve; {opening}
        def test_it():
            global shelf
            if {not opening}: shelf = {call}
            shelf["row"] = 1
            assert {passes}
    """)
    assert suite.pytest(ONE).code == (not passes)
    with shelve.open(str(suite.root / "shelf")) as shelf:
        assert dict(shelf) == {"row": 1}


@pytest.mark.parametrize("passes", [True, False])
def test_an_object_that_a_daemon_thread_holds_is_not_finalised(suite, passes):
    suite.tests(f"""
        import threading
        class Client:
            def serve(self): threading.Event().wait()
            def __del__(self, abort=os.abort): abort()
        def test_it():
            threading.Thread(target=Client().serve, daemon=True).start()
            assert {passes}
    """)
    assert suite.pytest(ONE).code == (not passes)
    assert suite.results() == {"test_it": "" if passes else "failure"}


def test_a_database_that_is_filled_at_the_end(suite):
    suite.write(
        "conftest.py",
        HEAD + "def pytest_sessionfinish():\n    with sqlite3.connect('db') as db:\n"
        "        db.execute('create table t(x)'); db.executemany('insert into t values (?)', zip(rows))",
    )
    suite.tests(FAILING.format(GATHER))
    assert suite.pytest(ONE).code == 1 and suite.unusual() == {"test_it[1]": "failure"}
    found = [sqlite3.connect(path).execute("select x from t").fetchall() for path in suite.root.glob("db*")]
    assert sorted(row for rows in found for (row,) in rows) == ROWS


@STARTS
def test_a_process_that_python_would_have_joined_does_its_work(suite, start):
    suite.tests("""
        import multiprocessing.util
        def work(): time.sleep(0.3); open("done", "w").close()
        def test_it(): multiprocessing.get_context("fork").Process(target=work).start()
    """)
    assert suite.pytest(ONE, start).code == 0 and (suite.root / "done").exists()


@pytest.mark.parametrize("when", ["True", "rows"])
def test_a_plugin_finds_every_workers_file_under_a_workers_name(suite, when):
    suite.write(
        "conftest.py",
        HEAD + "def pytest_sessionfinish(session):\n"
        f"    if {when} and hasattr(session.config, 'workerinput'):\n"
        "        pathlib.Path(f\"part-{session.config.workerinput['workerid']}.txt\").write_text(' '.join(rows))\n"
        "    elif parts := sorted(pathlib.Path().glob('part-gw*.txt')):\n"
        "        pathlib.Path('out').write_text(' '.join(part.read_text() for part in parts))",
    )
    suite.tests(FAILING.format(GATHER))
    for _ in range(2):  # the second time, beside the files of the first
        suite.pytest(ONE)
        assert sorted(suite.read("out").split()) == ROWS


def test_a_lock_file_stays_one_file(suite):
    suite.write("gw0/keep")  # a path with a worker's name in it, which is not that worker's
    suite.tests("""
        import fcntl
        @pytest.mark.parametrize("i", range(6))
        def test_it(i):
            spy.meet("both", 2)
            with open("gw0/lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                with spy.busy(i): time.sleep(0.02)
    """)
    assert suite.pytest(TWO).code == 0 and not suite.together() and not list(suite.root.glob("gw*/lock.*"))


@pytest.mark.parametrize(
    "flags", [[], ["--outlast-recycle=failure"]], ids=["second opinions", "replacements"]
)
def test_a_file_that_start_up_empties_and_tests_add_to_stays_whole(suite, flags):
    suite.write("conftest.py", HEAD + "pathlib.Path('out').write_text('head\\n')")
    suite.tests(FAILING.format("print(f'row{i}', file=open('out', 'a')); assert i != 2"))
    suite.pytest(ONE, "--outlast-start=preload", *flags)
    assert suite.lines("out") == ["head", *ROWS] and not list(suite.root.glob("out.outlast*"))


def test_rows_that_come_while_another_worker_sets_the_file_up(suite):
    for earlier_runs_share in ("gw0-1", "gw1-2"):
        suite.write(f"out.outlast-{earlier_runs_share}", "head\nstale\n")
        os.utime(suite.root / f"out.outlast-{earlier_runs_share}", (1, 1))
    suite.tests("""
        @pytest.fixture(scope="session")
        def rows():
            is_second = spy.logged("set up") and not spy.logged("emptied")
            with open("out", "w") as file:
                file.write("head\\n")
            if is_second:
                spy.log("emptied")
                spy.until(lambda: spy.logged("added"))
            spy.log("set up")
        def add(row):
            with open("out", "a") as file:
                print(row, file=file)
        def test_adds(request):
            spy.meet("both", 2)
            request.getfixturevalue("rows")
            spy.until(lambda: spy.logged("emptied"))
            add("row0")
            spy.log("added")
        def test_sets_up(request):
            spy.meet("both", 2)
            spy.until(lambda: spy.logged("set up"))
            request.getfixturevalue("rows")
        @pytest.mark.outlast(serial=True, fresh=True)
        def test_in_a_third_worker(rows): add("row1")
    """)
    assert suite.pytest(TWO).code == 0
    assert suite.lines("out") == ["head", "row0", "row1"] and not list(suite.root.glob("out.outlast*"))


in_each_repeated_set_up = pytest.mark.parametrize(
    ("opener", "start"),
    [
        ("@pytest.fixture(scope='session', autouse=True)\ndef set_up():", "fork"),
        ("def pytest_sessionstart():", "preload"),
    ],
    ids=["fixture", "start-up"],
)


@in_each_repeated_set_up
def test_a_replacement_that_clears_the_results_folder_loses_nothing(suite, opener, start):
    suite.write("results/stale", "row9")
    os.utime(suite.root / "results/stale", (1, 1))
    suite.write(
        "conftest.py", f"import os, pytest, shutil\n{opener} shutil.rmtree('results'); os.mkdir('results')"
    )
    suite.tests(
        FAILING.format("[print(f'row{i}', file=open(f'results/{name}', 'a')) for name in (i, 'all')]")
    )
    ran = suite.pytest(ONE, "--outlast-recycle=failure", f"--outlast-start={start}")
    assert [suite.read(f"results/{i}").strip() for i in range(4)] == ROWS and not suite.read("results/stale")
    assert sorted(" ".join(path.read_text() for path in suite.root.glob("results/all*")).split()) == ROWS
    assert "all.outlast-before-gw0-2" in ran.out


OWN_FILES = {
    "a lock": "os.close(os.open('left/lock', os.O_CREAT | os.O_EXCL)); os.unlink('left/lock')",
    "a temporary file": "os.unlink(tempfile.mkstemp(dir='left')[1])",
    "a folder": "os.mkdir('left/a'); pathlib.Path('left/a/b').write_text('1'); shutil.rmtree('left/a')",
    "a child's temporary file": "os.mkdir('left/c'); os.system('mktemp -p left/c'); shutil.rmtree('left/c')",
    "a renamed file": "open('left/a', 'a').close(); os.rename('left/a', 'left/b'); os.remove('left/b')",
    "a database": "sqlite3.connect('left/db').execute('create table t(a)'); os.remove('left/db')",
    "a child's file": "subprocess.run(['touch', 'left/built']); os.remove('left/built')",
}


@in_each_repeated_set_up
def test_what_a_replacement_makes_and_removes_as_it_sets_up_stays_removed(suite, opener, start):
    (suite.root / "left").mkdir()
    head = "import os, pathlib, pytest, shutil, sqlite3, subprocess, tempfile"
    suite.write("conftest.py", f"{head}\n{opener} {'; '.join(OWN_FILES.values())}")
    suite.tests("def test_fails(): assert False\ndef test_passes(): pass")
    suite.pytest(ONE, "--outlast-recycle=failure", f"--outlast-start={start}")
    assert suite.unusual() == {"test_fails": "failure"} and not list(suite.root.glob("left/*"))


def test_a_second_worker_that_clears_the_results_folder_late_loses_nothing(suite):
    suite.tests("""
        import shutil
        @pytest.fixture(scope="session")
        def results():
            shutil.rmtree("results", ignore_errors=True)
            os.mkdir("results")
        @pytest.mark.parametrize("row", ["first", "second"])
        def test_it(request, row):
            spy.meet("both", 2)
            if row == "second":
                spy.until(lambda: spy.logged("saved"))
            request.getfixturevalue("results")
            open(f"results/{row}", "w").close()
            spy.log("saved")
    """)
    assert suite.pytest(TWO).code == 0
    assert sorted(path.name for path in suite.root.glob("results/*")) == ["first", "second"]


@pytest.mark.parametrize(
    "opener",
    ["@pytest.fixture(scope='session', autouse=True)\ndef serve():", "def pytest_sessionstart():"],
    ids=["fixture", "start-up"],
)
def test_a_file_that_each_set_up_makes_anew_and_no_test_adds_to_has_no_share(suite, opener):
    renew = "(file := pathlib.Path('pid')).unlink(missing_ok=True); file.write_text(str(os.getpid()))"
    in_turn = f"fcntl.flock(lock := os.open(__file__, 0), fcntl.LOCK_EX); {renew}; os.close(lock)"
    suite.write("conftest.py", f"import fcntl, os, pathlib, pytest\n{opener} {in_turn}")
    suite.tests(FAILING.format("assert i % 2"))
    ran = suite.pytest(TWO, "--outlast-start=preload", "--outlast-recycle=failure")
    assert [path.name for path in suite.root.glob("pid*")] == ["pid"] and "lacks" not in ran.out


def test_a_stale_file_of_a_dead_worker_stays_removed_with_its_successor(suite):
    suite.tests("""
        import pathlib
        @pytest.fixture(scope="session", autouse=True)
        def server():
            (file := pathlib.Path("pid")).unlink(missing_ok=True)
            file.write_text(str(os.getpid()))
            yield
            file.unlink()
        def test_dies(): os._exit(1)
        def test_passes(): pass
    """)
    suite.pytest(ONE)
    assert list(suite.unusual()) == ["test_dies"] and not list(suite.root.glob("pid*"))


def test_what_a_fixtures_first_set_up_removes_stays_removed(suite):
    suite.tests("def test_fails(): open('litter', 'w').close(); assert False", "test_a.py")
    suite.tests(
        """
        @pytest.fixture(scope="module")
        def clean(): os.remove("litter")
        def test_passes(clean): pass
        """,
        "test_b.py",
    )
    suite.pytest(ONE)
    assert suite.unusual() == {"test_fails": "failure"} and not (suite.root / "litter").exists()


@pytest.mark.parametrize("earlier", ["", "from the last run"])
def test_two_teardowns_that_save_one_file_at_the_same_moment(suite, earlier):
    suite.write("rows", earlier)
    suite.tests("""
        @pytest.fixture(scope="session")
        def rows():
            yield (gathered := [])
            if gathered == ["second"]:
                spy.until(lambda: spy.logged("opened"))
                spy.log("opening")
            with open("rows", "w") as file:
                spy.log("opened")
                if gathered == ["first"]:
                    spy.until(lambda: spy.logged("opening"))
                    time.sleep(0.5)  # in which the other would write
                file.write(f"{gathered[0]:10}")
        @pytest.mark.parametrize("row", ["first", "second"])
        def test_it(rows, row): spy.meet("both", 2); rows.append(row)
    """)
    assert suite.pytest(TWO).code == 0
    assert sorted(path.read_text().strip() for path in suite.root.glob("rows*")) == ["first", "second"]


@pytest.mark.parametrize(
    "step", ["os.utime", "lambda path: os.truncate(path, 0)"], ids=["touched", "emptied"]
)
def test_a_save_that_is_held_up_within_the_kernels_open(suite, step):
    suite.write("rows", "from the last run")
    suite.tests(f"""
        def hold_up(event, arguments, step={step}):
            if event == "open" and arguments[0] == "rows":
                step("rows")
                spy.log("held up")
                spy.until(lambda: spy.logged("opening"))
                time.sleep(0.5)  # in which the other would write
        @pytest.fixture(scope="session")
        def rows():
            yield (gathered := [])
            if gathered == ["first"]:
                sys.addaudithook(hold_up)
            else:
                spy.until(lambda: spy.logged("held up"))
                spy.log("opening")
            with open("rows", "w") as file:
                file.write(gathered[0])
        @pytest.mark.parametrize("row", ["first", "second"])
        def test_it(rows, row): spy.meet("both", 2); rows.append(row)
    """)
    assert suite.pytest(TWO).code == 0
    assert sorted(path.read_text() for path in suite.root.glob("rows*")) == ["first", "second"]


def test_a_save_that_outlasts_the_other_workers_patience(suite):
    suite.tests("""
        @pytest.fixture(scope="session")
        def rows():
            yield (gathered := [])
            if gathered == ["second"]:
                spy.until(lambda: spy.logged("opened"))
            with open("rows", "w") as file:
                print(gathered[0], "begins", file=file, flush=True)
                spy.log("opened")
                if gathered == ["first"]:
                    spy.until(lambda: spy.logged("saved"))
                print(gathered[0], "ends", file=file)
            spy.log("saved")
        @pytest.mark.parametrize("row", ["first", "second"])
        def test_it(rows, row): spy.meet("both", 2); rows.append(row)
    """)
    ran = suite.pytest(TWO)
    assert ran.code == 0 and "rows lacks what 1 worker saved" in ran.out
    saved = sorted(path.read_text() for path in suite.root.glob("rows*"))
    assert saved == ["first begins\nfirst ends\n", "second begins\nsecond ends\n"]


def test_a_lock_that_a_slow_teardown_holds_stays_one_lock(suite):
    suite.tests("""
        import fcntl
        @pytest.fixture(scope="session")
        def turns():
            yield (gathered := [])
            if gathered == ["second"]:
                spy.until(lambda: spy.logged("locked"))
            with open("lock", "w") as file:
                if gathered == ["first"]:
                    fcntl.flock(file, fcntl.LOCK_EX)
                    spy.log("locked")
                    spy.until(lambda: spy.logged("tried"))
                else:
                    try:
                        pytest.raises(BlockingIOError, fcntl.flock, file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    finally:
                        spy.log("tried")
        @pytest.mark.parametrize("turn", ["first", "second"])
        def test_it(turns, turn): spy.meet("both", 2); turns.append(turn)
    """)
    assert suite.pytest(TWO).code == 0


def test_two_replacements_that_choose_an_alias_at_the_same_moment_get_one_each(tmp_path):
    chosen = [Aliases(tmp_path).reserve(f"{tmp_path}/{name}/rows", name) for name in ("gw0", "gw1")]
    assert chosen == [tmp_path / "gw10000/rows", tmp_path / "gw10001/rows"]
