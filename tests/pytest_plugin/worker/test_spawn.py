"""Suites that cannot be forked."""

import shutil
import sys

import pytest

from harness import wait_until
from pytest_plugin.machines import remotes
from pytest_plugin.support import ONE, TWO, totals

SPAWN = "--outlast-start=spawn"
needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")


def not_forked_because(suite, *flags):
    ran = suite.pytest(TWO, "--outlast-timeout=60", *flags)
    assert ran.code == 0 and ran.out.count("test session starts") == 1, ran
    return ran.out.partition("preloaded because a fork is unsafe: ")[2].partition("\n")[0]


def test_a_python_thread(suite):
    suite.tests("""
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(1, "loader"); pool.submit(int).result()
        def test_it(): assert pool.submit(int, "3").result(20) == 3
    """)
    assert not_forked_because(suite) == "a Python thread (loader_0) was started by test_it.py"


@needs_gcc
def test_an_openmp_pool(suite):
    source = (
        "int team(void) { int n = 0;\n#pragma omp parallel num_threads(2) reduction(+:n)\nn++; return n; }"
    )
    suite.compile("team.so", source, "-fopenmp")
    suite.tests("""
        import ctypes
        team = ctypes.CDLL("./team.so").team; team()
        def test_it(): assert team() == 2
    """)
    assert not_forked_because(suite) == "native threads (GNU OpenMP is loaded) were started by test_it.py"


def test_polars_at_work_but_not_merely_imported(suite):
    pytest.importorskip("polars")
    suite.tests("""
        import polars
        def load():
            polars.DataFrame({"n": range(5)}).write_parquet(f := f"{os.getpid()}.pq")
            return polars.read_parquet(f)
        @pytest.mark.parametrize("n", load()["n"].to_list()[:2] if os.environ["AT_IMPORT"] else [0, 1])
        def test_it(n): assert len(load().filter(polars.col("n") > n)) == 4 - n
    """)
    suite.env["AT_IMPORT"] = "1"
    assert not_forked_because(suite).endswith(" by test_it.py")
    suite.env["AT_IMPORT"] = ""
    assert not not_forked_because(suite)


def test_numpy_and_its_blas_pool_still_fork(suite):
    suite.tests("""
        import numpy
        square = lambda: (numpy.ones((400, 400)) @ numpy.ones((400, 400)))[0, 0]
        square()
        def test_it(): assert square() == 400
    """)
    assert not not_forked_because(suite)


@needs_gcc
@pytest.mark.parametrize("probed", [True, False])
def test_a_driver_that_has_started(suite, probed):
    # As a GPU's does, this one holds a device open, and refuses to work in a fork of the process that started it.
    suite.compile(
        "driver.so",
        """
        #include <fcntl.h>
        #include <unistd.h>
        static int owner;
        int start(void) { if (!owner) owner = getpid(), open("/dev/ptmx", O_RDWR); return owner != getpid(); }
    """,
    )
    suite.tests(
        f"""
        import ctypes
        driver = ctypes.CDLL("./driver.so")
        @pytest.mark.skipif({probed} and driver.start() != 0, reason="no GPU")
        def test_it(): assert driver.start() == 0
    """,
        "test_gpu.py",
    )
    assert not_forked_because(suite).endswith("/ptmx was opened by test_gpu.py") == probed


@pytest.mark.parametrize("variable", ["PYTEST_XDIST_WORKER", "GPUS"])
def test_identity_read_at_import(suite, variable):
    suite.write("names.py", f"import os\nMINE = os.getenv('{variable}')")
    suite.write("conftest.py", "import names")
    suite.tests("""
        import names
        @pytest.mark.parametrize("i", range(2))
        def test_it(i): spy.log("name", names.MINE); spy.meet("both", 2)
    """)
    assert (
        not_forked_because(suite, "--outlast-devices=GPUS=gw0,gw1")
        == f"names reads {variable} before the workers start"
    )
    assert sorted(suite.values("name")) == ["gw0", "gw1"]


@pytest.mark.parametrize("start", ["fork", "preload", "spawn"])
def test_each_test_runs_once_however_collection_varies(suite, start):
    suite.tests("""
        import random, uuid
        @pytest.mark.parametrize("word", list({"a", "b", "c", "d", "crash"}))
        def test_set(word):
            spy.log("ran", word)
            if word == "crash": os._exit(1)
        @pytest.mark.parametrize("number", [random.random()])
        def test_random(number, request): spy.log("ran", request.node.name)
        @pytest.mark.parametrize("pair", [f"{n}-{uuid.uuid4()}" for n in "12"])
        def test_unique(pair): spy.log("ran", pair[0])
    """)
    assert totals(suite.pytest(TWO, f"--outlast-start={start}")) == "1 failed, 7 passed"
    (drawn,) = (name for name in suite.results() if "random" in name)
    assert sorted(suite.values("ran")) == ["1", "2", "a", "b", "c", "crash", "d", drawn]


def test_a_test_that_a_spawned_worker_cannot_collect_is_an_error(suite):
    suite.tests("def test_fine(): pass", "test_a.py")
    suite.tests("assert spy.nth('import') == 1, 'port ' + 'taken'\ndef test_lost(): pass", "test_b.py")
    assert suite.pytest(ONE, SPAWN).code == 1
    assert suite.unusual() == {"test_lost": "error"} and "port taken" in suite.text_of("test_lost")


@pytest.mark.parametrize("start", [SPAWN, "--outlast-start=preload"])
def test_they_are_supervised_alike_and_spare_the_main_process_its_files(suite, start):
    suite.write(
        "conftest.py",
        """
        import spy
        def pytest_configure(config):
            if not hasattr(config, "workerinput"): config.cache.set("mine", 1); spy.log("main")
    """,
    )
    suite.tests("""
        import ctypes, logging
        def test_temp(tmp_path, cache): (tmp_path / "kept").touch(); logging.error("FIRST"); assert cache.get("mine", 0)
        def test_crashes(): print("LAST", "WORDS"); ctypes.string_at(0)
        @pytest.mark.outlast(timeout=1, retries=0)
        def test_hangs(): logging.error("SECOND"); time.sleep(600)
    """)
    ran = suite.pytest(
        ONE, start, "--cache-clear", "--basetemp=temp", "--log-file=run.log", "--outlast-retries=1"
    )
    assert suite.results() == {
        "test_temp": "",
        "test_crashes": "failure rerunFailure",
        "test_hangs": "failure",
    }
    assert all(words in ran.out for words in ("SIGSEGV", "LAST WORDS", "in test_hangs"))
    assert ran.out.count("test session starts") == len(suite.logged("main")) == 1
    assert list(suite.root.glob("temp/*/*/kept")) and len(suite.lines("run.log")) == 2


def test_a_wrapper_wraps_only_workers_and_its_verdict_counts(suite):
    suite.write("wrap it.sh", 'INSIDE=yes "$@"; echo "checked" "$CODE"; exit "$CODE"')
    suite.tests("spy.log('import', os.getenv('INSIDE'))\ndef test_it(): pass")
    for code in "09":
        suite.env["CODE"] = code
        ran = suite.pytest("--outlast-runner-prefix", "sh 'wrap it.sh'")
        assert suite.values("import") == [None, "yes"]
        assert (ran.code, "checked 9" in ran.out, "checked 0" in ran.out) == (
            int(code == "9"),
            code == "9",
            False,
        )
    assert suite.unusual() == {"worker 1 (gw0)": "error"}


def test_a_wrapper_that_starts_nothing_ends_the_run(suite):
    suite.tests("def test_it(): pass")
    ran = suite.pytest("--outlast-runner-prefix", "sh -c 'echo no licence >&2; exit 4'")
    assert ran.code == 1 and "no licence" in ran.out


@needs_gcc
@pytest.mark.skipif(not shutil.which("valgrind"), reason="needs valgrind")
@pytest.mark.skipif(sys.version_info >= (3, 12), reason="slow; one Python is enough")
def test_valgrind_finds_a_bad_write(suite):
    source = "#include <stdlib.h>\nvoid overrun(void) { volatile char *p = malloc(8); p[8] = 1; }"
    suite.compile("bad.so", source, "-g")
    suite.tests("import ctypes\ndef test_it(): ctypes.CDLL('./bad.so').overrun()")
    prefix = "valgrind -q --undef-value-errors=no --error-exitcode=9"
    ran = suite.finish(suite.start_pytest("--outlast-runner-prefix", prefix), 300)
    assert ran.code == 1 and "Invalid write of size 1" in ran.out and "overrun" in ran.out


@needs_gcc
def test_a_spawned_worker_writes_gcov_data(suite):
    suite.compile("counted.so", "int one(void) { return 1; }", "--coverage")
    suite.tests("import ctypes\ndef test_it(): assert ctypes.CDLL('./counted.so').one()")
    assert suite.pytest(SPAWN).code == 0 and list(suite.root.glob("*.gcda"))


def test_a_worker_that_is_stuck_in_collection_is_named(suite):
    suite.tests("if spy.nth('imported') > 1: spy.hold()\ndef test_it(): pass")
    process = suite.start_held(SPAWN, "-o", "outlast_notice_after=0.1")
    wait_until(lambda: "a spawned worker's collection has been running" in suite.output(process))
    suite.release()
    assert suite.finish(process).code == 0


@pytest.mark.parametrize("how", ["--outlast-start=preload", "--outlast-start=spawn", "--outlast-remote=env"])
def test_starting_a_worker_raises_no_warning(suite, how):
    suite.configure("filterwarnings = error")
    suite.tests("def test_it(): pass")
    ran = suite.pytest(ONE, how)
    assert ran.code == 0 and "spawned from now on" not in ran.out, ran


@pytest.mark.parametrize("where", ["command line", "PYTEST_ADDOPTS", "addopts"])
@pytest.mark.parametrize("start", [["--outlast-start=preload"], [SPAWN], [SPAWN, *remotes("a", 1)]])
def test_an_options_folder_that_the_run_makes_moves_neither_rootdir_nor_conftest_files(
    suite, tmp_path_factory, start, where
):
    option = ["--results", str(tmp_path_factory.mktemp("elsewhere") / "results")]
    suite.write(
        "conftest.py",
        """
        import os
        def pytest_addoption(parser): parser.addoption("--results")
        def pytest_configure(config): os.makedirs(config.option.results, exist_ok=True)
        """,
    )
    suite.tests("def test_it(pytestconfig): assert str(pytestconfig.inipath.parent) == spy.HERE")
    if where == "addopts":
        suite.configure(f"addopts = {' '.join(option)}")
    elif where == "PYTEST_ADDOPTS":
        suite.env[where] = " ".join(option)
    ran = suite.pytest(ONE, *start, *(option if where == "command line" else ()))
    assert ran.code == 0 and totals(ran) == "1 passed" and "from now on" not in ran.out, ran
