"""What works on one machine works on several."""

import json
import re
import shutil

import pytest

from pytest_plugin.machines import MEET, machine_of, remotes
from pytest_plugin.support import totals
from report.support import report, text_of


def test_results_deaths_retries_groups_and_serial_tests(suite):
    suite.tests(
        MEET
        + """
    @pytest.fixture(scope="session")
    def model(): spy.log("model", MACHINE)
    @pytest.fixture(autouse=True)
    def noted(request, model):
        meet()
        spy.log("ran", [request.node.name, MACHINE, os.environ["DEVICE"]])
        if request.node.originalname in ("test_plain", "test_serial", "test_flaky"):
            with spy.busy(f"{MACHINE} {request.node.name}"): yield
        else: yield
    @pytest.mark.parametrize("i", range(8))
    def test_plain(i): time.sleep(0.02)
    def test_fails(record_property):
        record_property("odd", {1: (object, b"\\xff")}); print("said \\udc80"); assert [1] == [2]
    def test_crash(): os.abort()
    @pytest.mark.outlast(timeout=1)
    def test_hangs(): time.sleep(600)
    @pytest.mark.outlast(retries=1)
    def test_flaky(): assert spy.nth("flaky") > 1
    @pytest.mark.outlast(group="g")
    @pytest.mark.parametrize("i", range(4))
    def test_group(i): spy.log("group", i)
    @pytest.mark.serial
    def test_serial(): time.sleep(0.05)
    def test_skips(): pytest.skip()
    def test_warns(): __import__("warnings").warn("careful")
    def test_leaks(): subprocess.Popen(["sleep", "600"], start_new_session=True)
    """
    )
    ran = suite.pytest(*remotes("ab", 2), "--outlast-devices=DEVICE=0,1", "--outlast-share-fixture=model")
    assert ran.code == 1 and totals(ran) == "3 failed, 16 passed, 1 skipped, 2 warnings", ran
    failures = dict.fromkeys(("test_fails", "test_crash", "test_hangs"), "failure")
    assert suite.unusual() == failures | {"test_flaky": "flakyFailure", "test_skips": "skipped"}
    assert "SIGABRT" in suite.text_of("test_crash") and "timeout" in suite.text_of("test_hangs")
    assert "{1: (&lt;class 'object'&gt;, b'\\xff')}" in suite.text_of("test_fails")
    assert re.search(r"\[gw\d\] on env MACHINE=[ab]\n", ran.out) and "said" in ran.out
    assert re.search(r"leaked process: ended sleep 600 .*, on env MACHINE=", ran.out), ran

    where = suite.values("ran")
    assert all(machine_of(suite, name) == f"env MACHINE={machine}" for name, machine, _ in where)
    assert {(machine, device) for _, machine, device in where} == {(m, d) for m in "ab" for d in "01"}
    assert sorted(suite.values("model")) == ["a", "b"]
    assert suite.by_worker("group") == [[0, 1, 2, 3]] and where[-1][0] == "test_flaky"
    assert not [pair for pair in suite.together() if pair[0][0] == pair[1][0] and "serial" in str(pair)]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_plugins_see_one_controller_and_coverage_adds_up_from_another_folder(suite, tmp_path, start):
    suite.write(
        "library.py", "def a(x):\n    if x:\n        return 1\n    return 2\ndef b():\n    return 3\n"
    )
    suite.write(
        "conftest.py",
        """
        import spy
        def pytest_configure(config): spy.log("configured", hasattr(config, "workerinput"))
        def pytest_configure_node(node): node.workerinput["db"] = f"db{spy.nth('node')}"
        def pytest_testnodedown(node): spy.log("down", [node.workerinput["db"], node.workeroutput["db"]])
        def pytest_sessionfinish(session):
            if hasattr(session.config, "workerinput"):
                session.config.workeroutput["db"] = session.config.workerinput["db"]
        """
        * (start == "spawn"),
    )
    suite.tests(
        MEET
        + """
    import library
    @pytest.mark.parametrize("i", range(4))
    def test_it(i, worker_id, tmp_path):
        meet()
        spy.log("ran", [worker_id, os.environ["PYTEST_XDIST_WORKER_COUNT"], os.environ["GIVEN"], os.getcwd()])
        (tmp_path / "kept").touch()
        library.a(MACHINE == "a")
        print("printed on", MACHINE)
    """
    )
    there = shutil.copytree(suite.root, tmp_path / "else where")
    (there / "log.jsonl").symlink_to(suite.root / "log.jsonl")
    ran = suite.pytest(
        *remotes("ab"),
        *(f"--outlast-remote-dir={there}", "--outlast-remote-env=GIVEN=yes", f"--basetemp={tmp_path}/base"),
        *("-p", "pytest_cov", "--cov=.", "--cov-branch", "--cov-context=test", "--cov-report=json"),
        *("-p", "randomly", "-s", suite.root / "test_it.py"),
    )
    assert (
        ran.code == 0
        and totals(ran) == "4 passed"
        and f"1 worker, {start[:-1]}" in ran.out.replace("preloaded", "spaw")
    ), ran
    assert {tuple(each) for each in suite.values("ran")} == {(f"gw{n}", "2", "yes", str(there)) for n in "01"}
    assert ran.out.count("printed on") == len(list(tmp_path.glob("base/**/test_it_?_0/kept"))) == 4
    files = json.loads(suite.read("coverage.json"))["files"]
    assert files["library.py"]["missing_lines"] == [6] and files["library.py"]["missing_branches"] == []
    assert not [path.name for path in there.iterdir() if re.search("cov|xml|pytest_cache", path.name)]
    if start == "spawn":
        assert suite.values("configured").count(False) == 1
        assert sorted(suite.values("down")) == [[f"db{n + 1}"] * 2 for n in range(len(suite.logged("node")))]


def test_a_failure_stops_every_machine_once_it_is_final_and_the_run_resumes(suite):
    suite.tests("""
        def test_flaky(): assert spy.nth("flaky") > 1
        def test_passes(): spy.log("passed")
        def test_exits():
            if not os.path.exists("../fixed"): pytest.exit("enough", 7)
        def test_fails(): assert 0
        @pytest.mark.parametrize("i", range(20))
        def test_later(i): spy.log("later")
    """)
    flags = [*remotes("a"), "-x", "--outlast-retries=1", "--outlast-resume"]
    assert suite.pytest(*flags).code == 7
    suite.write("../fixed")
    ran = suite.pytest(*flags)
    assert (
        ran.code == 1 and totals(ran) == "1 failed, 3 passed" and "2 of 24 tests had finished" in ran.out
    ), ran
    assert suite.unusual() == {"test_flaky": "flakyFailure", "test_fails": "failure rerunFailure"}
    assert not suite.logged() and machine_of(suite, "test_passes") == "env MACHINE=a"


def test_failures_are_explained_on_their_machine_and_a_group_gets_its_state_back(suite):
    suite.tests(
        MEET
        + """
    state = []
    @pytest.fixture(autouse=True)
    def both(request):
        if not request.config.option.outlast_only: meet()
    @pytest.mark.outlast(group="g")
    class TestState:
        def test_first(self): assert spy.nth("first") > 1; state.append(1)
        def test_second(self):
            if not state: pytest.skip()
    @pytest.mark.outlast(group="h")
    class TestPollution:
        def test_polluter(self): os.environ["DIRTY"] = "1"
        def test_victim(self): assert "DIRTY" not in os.environ or not MACHINE
    """
    )
    ran = suite.pytest(*remotes("ab"), "--outlast-diagnose")
    assert ran.code == 0 and suite.unusual() == dict.fromkeys(
        ("test_first", "test_victim"), "flakyFailure"
    ), ran
    found = re.search(r"POLLUTED .*test_victim - fails after .*test_polluter \(on (.*)\)\n +(.*)", ran.out)
    assert found[1] == machine_of(suite, "test_victim") and found[2].count("--outlast-remote") == 1
    page = report(suite)
    assert (
        "slot 0, env MACHINE=a" in text_of(page.root)
        and suite.lines("out.csv")[1].count(",env MACHINE=") == 1
    )
    assert totals(suite.run("sh", "-c", found[2])).startswith("1 failed, 1 passed")


def test_a_run_on_one_machine_loads_none_of_this(suite):
    suite.tests("""
        def test_it():
            loaded = [name for name in sys.modules if name.startswith("outlast.")]
            assert not [name for name in loaded if {"_remote", "machines", "agent", "dealer"} & set(name.split("."))]
    """)
    suite.configure("outlast_srun = --partition=gpu")
    ran = suite.pytest("-p", "xdist", "--outlast", "-d", "--tx=2*popen")
    assert ran.code == 0 and "1 worker, forked" in ran.out, ran


def test_bad_flags_are_usage_errors(suite):
    suite.write(
        "each.py",
        """
        import pytest
        for flags in (
            "--outlast-slurm=0", "--outlast-slurm=auto", "--outlast-slurm=99999", "--outlast-ssh=",
            "--outlast-remote='", "--outlast-remote=env --outlast-remote-env=NOT_SET",
            "--outlast -o outlast_lost_after=0", "--outlast-remote=env --outlast-remote=env --sw",
        ):
            assert pytest.main(["-p", "outlast", *flags.split()]) == 4, flags
        """,
    )
    suite.env.pop("SLURM_JOB_ID", None)
    ran = suite.run("python", "each.py")
    assert ran.code == 0 and ran.out.count("ERROR: ") == 8, ran
