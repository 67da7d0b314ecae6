import ctypes.util
import importlib.util
import os
import shutil
import signal
import sys

import psutil
import pytest

from campaign.backends.slurm.conftest import sandbox  # noqa: F401
from campaign.support import blocks
from harness import REPOSITORY, wait_until
from pytest_plugin.machines import remotes, send
from pytest_plugin.support import ONE, THREAD, TWO, totals

RANKS = """
    ranks = lambda count=2, **more: pytest.mark.outlast(ranks=count, **more)
    rank = lambda: int(os.environ["RANK"])
"""


@pytest.mark.parametrize("start", ["fork", "preload"])
def test_ranks_run_together_with_torchruns_variables_and_give_one_result(suite, start):
    suite.tests(f"""{RANKS}
    @pytest.mark.parametrize("case", "ab")
    @ranks()
    def test_it(case, record_property):
        import socket
        names = "RANK LOCAL_RANK WORLD_SIZE MASTER_ADDR MASTER_PORT GPU".split()
        spy.log(case, [os.environ[name] for name in names])
        record_property("rank", rank())
        if rank() == 0: server = socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"])))
        spy.meet("all", 4)
    """)
    ran = suite.pytest("--outlast-jobs=4", "--outlast-devices=GPU=a,b,c,d", f"--outlast-start={start}")
    assert ran.code == 0 and suite.results() == {"test_it[a]": "", "test_it[b]": ""}
    first, second = sorted(suite.values("a")), sorted(suite.values("b"))
    assert [each[:4] for each in first] == [[rank, rank, "2", "127.0.0.1"] for rank in "01"]
    assert first[0][4:] == first[1][4:] and first[0][4] != second[0][4]
    assert sorted(f"{first[0][5]},{second[0][5]}".split(",")) == list("abcd")
    assert len(suite.testcase("test_it[a]").find("properties")) == 2


def test_the_first_rank_in_trouble_leads_the_report_and_the_rest_are_ended(suite):
    suite.tests(f"""{RANKS}
    def wait_for_rank_one(name):
        print("I am", rank())
        spy.meet(name, 2)
        if rank() == 0: time.sleep(600)
    @pytest.fixture
    def tidy(): yield; spy.log("torn down", rank())
    @ranks()
    def test_fails(tidy): wait_for_rank_one("fails"); raise ValueError("bad shard")
    @ranks()
    def test_dies(): wait_for_rank_one("dies"); os.abort()
    @ranks()
    def test_exits(): wait_for_rank_one("exits"); os._exit(0)
    @ranks(timeout=1)
    def test_hangs():
        if rank() == 1: subprocess.run(["sleep", "617"])
    @ranks()
    def test_echo():
        if rank() == 0: spy.log("echo"); raise RuntimeError("Connection closed by peer")
        spy.until(lambda: spy.logged("echo")); raise ValueError("the cause")
    def test_ordinary(): assert "RANK" not in os.environ
    """)
    ran = suite.pytest("--outlast-jobs=4")
    assert ran.code == 1 and totals(ran) == "5 failed, 1 passed" and suite.values("torn down") == [1]
    causes = {
        "fails": "ValueError: bad shard",
        "dies": "the worker died in call: SIGABRT",
        "exits": "the worker died in call: exit status 0",
        "hangs": "timeout",
        "echo": "ValueError: the cause",
    }
    for name, cause in causes.items():
        assert suite.testcase(f"test_{name}").find("failure").get("message").startswith(f"rank 1: {cause}")
    for name in ("test_fails", "test_dies"):
        text = suite.text_of(name)
        assert "rank 1 of 2 failed first" in text
        assert "in wait_for_rank_one" in text.partition("rank 0 was still running, and was ended")[2]
    assert "[rank 0] I am 0\n[rank 1] I am 1" in ran.out
    assert "sleep 617" in suite.text_of("test_hangs")
    assert "rank 0 then lost its connection" in suite.text_of("test_echo")


def test_a_test_passes_only_if_every_rank_has(suite):
    suite.tests(f"""{RANKS}
    @pytest.fixture
    def bad_end(): yield; assert rank() == 0
    @pytest.fixture
    def bad_start(): assert rank() == 0
    @ranks()
    def test_teardown(bad_end): pass
    @ranks()
    def test_setup(bad_start): pass
    @ranks()
    def test_one_skips():
        if rank() == 1: pytest.skip("not here")
    @ranks()
    def test_skip_hides_no_failure():
        if rank() == 0: pytest.skip("not here")
        assert False
    @ranks()
    @pytest.mark.xfail(strict=True)
    def test_one_fails_as_expected(): assert rank() == 0
    @ranks()
    @pytest.mark.xfail(strict=True)
    def test_none_fails_as_expected(): pass
    @ranks()
    @pytest.mark.xfail
    def test_xfail_hides_no_death():
        spy.meet("both", 2)
        if rank() == 0: os.abort()
        time.sleep(600)
    @ranks(1)
    def test_single(): assert os.environ["WORLD_SIZE"] == "1"
    """)
    assert suite.pytest("--outlast-jobs=4").code == 1
    assert suite.unusual() == {
        "test_teardown": "error",
        "test_setup": "error",
        "test_one_skips": "skipped",
        "test_skip_hides_no_failure": "failure",
        "test_one_fails_as_expected": "skipped",
        "test_none_fails_as_expected": "failure",
        "test_xfail_hides_no_death": "failure",
    }


def test_a_rank_that_leaves_early_lets_none_wait_for_ever(suite):
    suite.write(
        "conftest.py", "from outlast._pytest.engine.workers import deadlines; deadlines.STRAGGLERS_LIMIT = 1"
    )
    suite.tests(f"""{RANKS}
    @pytest.fixture
    def group(): yield; raise RuntimeError("Connection closed by peer")
    @pytest.fixture
    def barrier(): yield; time.sleep(600 * rank())
    def only_rank_one(name):
        spy.meet(name, 2)
        if rank() == 0: time.sleep(600)
    @ranks()
    def test_skips(group): only_rank_one("skips"); pytest.skip("no data")
    @ranks()
    def test_xfails(group): only_rank_one("xfails"); pytest.xfail("known")
    @ranks()
    def test_skip_breaks_a_connection():
        if rank() == 1: pytest.skip("no data")
        raise RuntimeError("Connection closed by peer")
    @ranks()
    def test_returns(): only_rank_one("returns")
    @ranks()
    def test_waits_in_teardown(barrier): spy.meet("teardown", 2)
    @ranks()
    def test_works_on():
        until = time.monotonic() + 1.3
        while rank() == 0 and time.monotonic() < until: pass
    @ranks(timeout=60)
    def test_may_take_longer(): time.sleep(2.5 * rank())
    """)
    ran = suite.pytest("--outlast-jobs=14")
    assert totals(ran) == "1 failed, 3 passed, 2 skipped, 1 xfailed, 1 error"
    assert "no data (in rank 1, which ended rank 0)" in suite.text_of("test_skips")
    assert "rank 0 of 2 seems to wait for a rank that has finished" in suite.text_of("test_returns")
    assert "in only_rank_one" in suite.text_of("test_returns")
    assert "rank 1 of 2 seems to wait" in suite.text_of("test_waits_in_teardown")


def test_retries_and_a_diagnosis_run_all_ranks_again(suite):
    suite.tests(f"""{RANKS}
    @ranks()
    def test_flaky(request): assert rank() == 0 or spy.nth("flaky") > 1
    @ranks(3)
    def test_broken(): spy.log("broken"); spy.until(lambda: len(spy.logged("broken")) % 3 == 0); assert rank() < 2
    """)
    ran = suite.pytest(TWO, "--outlast-diagnose")
    assert suite.unusual() == {"test_flaky": "flakyFailure", "test_broken": "failure rerunFailure"}
    assert "BROKEN test_it.py::test_broken" in ran.out and len(suite.logged("broken")) == 6


def test_ranks_get_distinct_devices_or_a_skip(suite):
    suite.tests(f"""{RANKS}
    @ranks()
    def test_fits(): assert os.environ["GPU"] == "a,b"
    @ranks(3)
    def test_too_many(): assert False
    """)
    assert suite.pytest(ONE, "--outlast-devices=GPU=a,a,b").code == 0
    assert "3 ranks need a device each, and there are only 2" in suite.text_of("test_too_many")
    assert suite.unusual() == {"test_too_many": "skipped"}


def test_a_rank_that_is_read_at_import_is_each_ranks_own(suite):
    suite.tests("RANK = os.environ.get('RANK')\ndef test_it(): spy.log('rank', RANK)")
    assert "forked" in suite.pytest(ONE).out
    suite.tests(
        "RANK = os.environ.get('RANK')\n@pytest.mark.outlast(ranks=2)\ndef test_it(): spy.log('rank', RANK)"
    )
    assert "reads RANK" in suite.pytest(ONE).out and sorted(suite.values("rank")) == ["0", "1"]


def test_a_rank_that_dies_as_it_starts_fails_the_test(suite):
    suite.write("conftest.py", THREAD + "import os\nif os.environ.get('RANK') == '1': os._exit(7)")
    suite.tests("@pytest.mark.outlast(ranks=2)\ndef test_it(): time.sleep(600)")
    assert suite.pytest(TWO, "--outlast-start=spawn").code == 1
    assert "rank 1: the worker died before the test began: exit status 7" in suite.text_of("test_it")


def test_an_interrupt_is_no_pass(suite):
    suite.tests("@pytest.mark.outlast(ranks=2)\ndef test_it():\n if os.environ['RANK'] == '1': spy.hold()")
    process = suite.start_held(TWO)
    process.send_signal(signal.SIGTERM)
    ran = suite.finish(process)
    assert ran.code == 2 and "INTERRUPTED test_it.py::test_it" in ran.out
    assert suite.results() == {"test_it": "error"}


def test_ranks_run_on_another_machine(suite):
    suite.tests(f"""{RANKS}
    @ranks()
    def test_good(): spy.meet("both", 2)
    @ranks(retries=1)
    def test_bad(): assert rank() == 0
    """)
    suite.pytest(*remotes("a"))
    assert suite.results() == {"test_good": "", "test_bad": "failure rerunFailure"}
    assert "rank 1 of 2 failed first" in suite.text_of("test_bad")


def test_one_process_is_not_taken_for_several_ranks(suite):
    suite.tests("@pytest.mark.outlast(ranks=2)\ndef test_it(): spy.log('ran')")
    assert suite.pytest().code == 0 and "its 2 ranks need the workers" in suite.text_of("test_it")
    assert suite.pytest(ONE, "--outlast-recycle=never").code == 0 and len(suite.logged("ran")) == 2
    assert suite.pytest(env=suite.env | {"WORLD_SIZE": "2"}).code == 0 and len(suite.logged("ran")) == 1


@pytest.mark.parametrize("arguments", ["ranks=0", "ranks=10**6", "ranks=True", "ranks=2, launcher='srun'"])
def test_a_bad_marker_is_a_usage_error(suite, arguments):
    suite.tests(f"@pytest.mark.outlast({arguments})\ndef test_it(): pass")
    ran = suite.pytest(ONE)
    assert ran.code == 4 and "test_it.py::test_it: marker outlast" in ran.out


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_the_example_names_the_rank_that_dies(suite):
    shutil.copytree(REPOSITORY / "examples/distributed", suite.root, dirs_exist_ok=True)
    ran = suite.pytest()
    assert totals(ran) == "1 failed, 2 passed"
    assert "rank 2: the worker died in call: SIGSEGV" in ran.out and "in load_shard" in ran.out


# MPI


@pytest.fixture
def mpi(suite):
    library = ctypes.util.find_library("mpich")
    if not (library and shutil.which("mpiexec") and importlib.util.find_spec("mpi4py")):
        pytest.skip("needs MPICH and mpi4py")
    # mpi4py's wheel wants the name that MPICH's makers give the library, and Debian gives it another.
    (found,) = {line.split()[-1] for line in os.popen("/sbin/ldconfig -p") if line.split()[0] == library}
    (suite.root / "libmpi.so.12").symlink_to(found)
    suite.env["LD_LIBRARY_PATH"] = str(suite.root)
    return suite


WORLD = """
    ranks = pytest.mark.outlast(ranks=2, launcher="mpi")
    @pytest.fixture
    def world():
        from mpi4py import MPI
        return MPI.COMM_WORLD
"""


def test_mpi_ranks_are_one_world_and_the_report_names_the_one_at_fault(mpi):
    mpi.tests(f"""{WORLD}
    @ranks
    def test_sum(world): assert world.allreduce(world.rank + 1) == 3 and os.environ["RANK"] == str(world.rank)
    @ranks
    def test_fails(world): assert world.rank == 0; world.barrier()
    @ranks
    def test_dies(world):
        world.barrier()
        if world.rank: os.kill(os.getpid(), 9)
        world.recv()
    @ranks
    def test_aborts(world):
        world.barrier()
        if world.rank: world.Abort(3)
        world.recv()
    """)
    ran = mpi.pytest(TWO)
    assert totals(ran) == "3 failed, 1 passed" and "leaked" not in ran.out
    assert "rank 1: assert 1 == 0" in mpi.text_of("test_fails")
    assert "rank 1: the worker died in call: SIGKILL" in mpi.text_of("test_dies")
    assert "in test_dies" in mpi.text_of("test_dies").partition("rank 0 was still running")[2]
    assert "rank 1 of 2 failed first" in mpi.text_of("test_aborts")


def test_an_mpi_rank_that_has_passed_waits_for_a_slow_one_and_a_skip_ends_a_wait(mpi):
    mpi.write(
        "conftest.py",
        """
        from outlast._pytest.engine.workers import deadlines, ranks
        deadlines._LEAST_TIME_BETWEEN_TESTS, ranks._LONGEST_WAIT = 3, 0
    """,
    )
    mpi.tests(f"""{WORLD}
    @ranks
    def test_slow(world): world.barrier(); time.sleep(4 * world.rank)
    @ranks
    def test_skips(world):
        if world.rank: pytest.skip("no data")
        world.barrier()
    """)
    assert totals(mpi.pytest("--outlast-jobs=4")) == "1 passed, 1 skipped"


def test_ranks_that_srun_starts_are_no_descendants_and_are_ended_all_the_same(suite, sandbox):  # noqa: F811
    suite.env["SLURM_CONF"] = str(sandbox.conf)
    suite.tests(f"""{WORLD}
    @ranks
    def test_good(): assert os.environ["RANK"] == os.environ["SLURM_PROCID"]
    @ranks
    def test_dies():
        spy.meet("both", 2)
        if os.environ["RANK"] == "1": os.abort()
        time.sleep(600)
    """)
    suite.pytest(TWO, "--outlast-mpiexec=srun -N1")
    assert suite.unusual() == {"test_dies": "failure"}
    assert "in test_dies" in suite.text_of("test_dies").partition("rank 0 was still running")[2]


def test_a_launcher_of_another_mpi_gives_no_pass(mpi):
    mpi.write("launcher.sh", 'shift 2; SLURM_PROCID=0 "$@" & SLURM_PROCID=1 "$@"; wait')
    mpi.tests(f"{WORLD}\n    @ranks\n    def test_it(world): world.barrier()")
    assert mpi.pytest(TWO, "--outlast-mpiexec=sh launcher.sh").code == 1
    assert "COMM_WORLD has a size of 1, not 2" in mpi.text_of("test_it")


def test_a_launcher_that_waits_in_a_queue_is_ended_by_an_interrupt(suite):
    suite.tests(f"{WORLD}\n    @ranks\n    def test_it(): pass")
    process = suite.start_held(TWO, f"--outlast-mpiexec={sys.executable} -c 'import spy; spy.hold()'")
    process.send_signal(signal.SIGTERM)
    ran = suite.finish(process)
    assert ran.code == 2 and "not run: 1 test" in ran.out and not suite.leftovers()


def test_no_mpi_rank_outlives_the_main_process(mpi):
    mpi.tests(f"{WORLD}\n    @ranks\n    def test_it(world): spy.hold()")
    mpi.start_held(TWO, holders=2).kill()
    wait_until(lambda: not mpi.leftovers())


@pytest.mark.parametrize(
    ("launcher", "words"),
    [
        ("no-such-launcher", "there is no program 'no-such-launcher'"),
        (
            "sh -c 'echo no nodes; exit 5'",
            "sh ended with exit status 5\n\nrank 0 of 2 failed first\n\nno nodes",
        ),
        ("true", "true ended with exit status 0"),
    ],
)
def test_a_launcher_that_starts_no_rank_fails_the_test(suite, launcher, words):
    suite.tests(f"{WORLD}\n    @ranks\n    def test_it(): pass")
    assert suite.pytest(TWO, f"--outlast-mpiexec={launcher}").code == 1
    assert words in suite.testcase("test_it").find("error").text


@pytest.mark.parametrize(
    ("module", "marker", "flags"),
    [("pytest_mpi.plugin", "parallel(3)", []), ("pytest_mpi", "mpi(min_size=3)", ["--with-mpi"])],
)
def test_other_plugins_markers_give_ranks(mpi, module, marker, flags):
    # The two have one package's name, so no environment holds both. mpi-pytest loads MPI in every run.
    proof = "import pytest_mpi as m; m.MPIPlugin" if flags else "import pytest_mpi.plugin"
    if mpi.run(sys.executable, "-c", proof).code:
        pytest.skip(f"needs {'pytest-mpi' if flags else 'mpi-pytest'}")
    mpi.tests(f"{WORLD}\n    @pytest.mark.{marker}\n    def test_it(world): spy.log('rank', world.rank)")
    assert mpi.pytest(TWO, "-p", module, *flags).code == 0 and sorted(mpi.values("rank")) == [0, 1, 2]


@pytest.mark.parametrize(("block", "library"), [(0, "torch"), (1, "mpi4py")])
def test_the_manuals_ranks_with_a_wrong_sum(suite, request, block, library):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    if library == "mpi4py":
        request.getfixturevalue("mpi")
    code = blocks("ranks", "python")[block]
    suite.write("test_right.py", code)
    suite.write("test_wrong.py", code.replace(" == ", " == 1 + "))
    ran = suite.pytest("--outlast")
    assert ran.code == 1 and "1 failed, 1 passed" in ran.out and "FAILED test_wrong.py" in ran.out, ran


def test_ranks_that_outlive_their_launcher_end_when_the_main_process_and_the_fork_server_are_killed(suite):
    suite.write("launcher.sh", 'shift 2; PMI_RANK=0 "$@" & PMI_RANK=1 "$@" & wait')
    suite.tests(f"{WORLD}\n    @ranks\n    def test_it(): spy.hold()")
    process = suite.start_held(TWO, "--outlast-mpiexec=sh launcher.sh", holders=2)
    main = psutil.Process(process.pid)
    send([main, *main.children()], signal.SIGSTOP, signal.SIGKILL)
    suite.finish(process)
    wait_until(lambda: not suite.leftovers(), 5)


@pytest.mark.parametrize(
    ("second", "words"), [('PMI_RANK=1 "$@" &', "gone with its parent"), ("", "never appeared")]
)
def test_a_rank_that_its_launcher_loses_unnoticed_lets_none_wait_for_ever(suite, second, words):
    suite.write("launcher.sh", f'shift 2; PMI_RANK=0 "$@" & {second} wait')
    if not second:
        suite.write(
            "conftest.py", "import outlast._pytest.engine.workers.mpi_job as m; m._TIME_TO_APPEAR = 1"
        )
    suite.tests("""
        @pytest.mark.outlast(ranks=2, launcher="mpi")
        def test_it():
            if os.environ["PMI_RANK"] == "1":
                os.kill(os.getppid(), 9)
            time.sleep(600)
    """)
    assert suite.pytest(TWO, "--outlast-mpiexec=sh launcher.sh").code == 1
    assert words in suite.text_of("test_it") and not suite.leftovers()


@pytest.mark.parametrize("how", ["starting", "queued"])
def test_a_rank_that_comes_after_its_launcher_has_died_takes_no_later_tests_place(suite, how):
    """One that is queued is not yet a process of the job, as under srun."""
    suite.write(
        "late.py",
        """
        import os, subprocess, sys, time, spy
        spy.log("late", os.getpid())
        while not os.path.exists("next"): time.sleep(0.01)
        subprocess.call(sys.argv[1:] or open("command").read().split("\\0")[:-1])
        open("came", "w").close()
        """,
    )
    arguments = '"$@"' if how == "starting" else ""
    suite.write(
        "launcher.sh",
        f"""
        shift 2; printf '%s\\0' "$@" > command
        PMI_RANK=0 {sys.executable} late.py {arguments} >/dev/null 2>&1 &
        until grep -qs late log.jsonl; do sleep 0.01; done; kill -9 $$
        """,
    )
    suite.tests("""
        @pytest.mark.outlast(ranks=2, launcher="mpi")
        def test_a(): pass

        @pytest.mark.outlast(ranks=2)
        def test_b():
            import json, psutil
            spy.log("rank", os.environ["RANK"])
            (late,) = [json.loads(line)[1] for line in open("log.jsonl") if "late" in line]
            open("next", "w").close()
            while psutil.pid_exists(late) and not os.path.exists("came"): time.sleep(0.01)
            spy.log("came", os.path.exists("came"))
    """)
    ran = suite.pytest(TWO, "--outlast-mpiexec=sh launcher.sh")
    assert suite.results() == {"test_a": "error", "test_b": ""}, ran
    assert sorted(suite.values("rank")) == ["0", "1"] and not suite.leftovers()
    assert suite.values("came") == [how == "queued"] * 2
