import pytest

from harness import wait_until
from pytest_plugin.support import ONE, TWO, totals

WIDE = """
    @pytest.fixture(scope="session", autouse=True)
    def wide(): spy.log("up"); yield; spy.log("down")
"""


def test_the_suite_is_imported_once_and_one_test_gets_one_worker(suite):
    suite.tests("""
        spy.log("import")
        @pytest.mark.parametrize("i", range(8))
        def test_it(i): spy.log("test")
    """)
    assert suite.pytest("--outlast-jobs=4", "--outlast-recycle=always").code == 0
    assert len(suite.logged("import")) == 1 and len(set(suite.pids("test"))) == 8
    assert "workers: 1 started" in suite.pytest("--outlast-jobs=4", "test_it.py::test_it[3]").out


@pytest.mark.parametrize("poisoner", ["assert 0, 'the bug'", "request.addfinalizer(lambda: 1 / 0)"])
def test_a_poisoner_fails_alone(suite, poisoner):
    suite.tests(
        WIDE
        + f"""
    state = []
    def test_poisons(request): state.append(1); {poisoner}
    @pytest.mark.parametrize("i", range(5))
    def test_later(i): assert not state
    """
    )
    ran = suite.pytest(ONE)
    assert list(suite.unusual()) == ["test_poisons"] and suite.pids("up") == suite.pids("down")
    assert (
        "workers: 2 started, 1 replaced (1 after a failure)" in ran.out and "setting them up again" in ran.out
    )


def test_a_failed_module_teardown_also_ends_the_worker(suite):
    suite.write("conftest.py", "import pytest, spy" + WIDE.replace("\n    ", "\n"))
    suite.tests(
        """
        @pytest.fixture(scope="module")
        def narrow(): yield; raise OSError("narrow")
        def test_first(narrow): spy.log("test")
    """,
        "test_a.py",
    )
    suite.tests("def test_second(): spy.log('test')", "test_b.py")
    suite.pytest(ONE)
    assert suite.results() == {"test_first": "error", "test_second": ""}
    assert len(set(suite.pids("test"))) == 2 and suite.pids("down") == suite.pids("test")


def test_every_workers_failed_session_teardown_is_reported(suite):
    suite.tests("""
        @pytest.fixture(scope="session")
        def wide(): yield; raise OSError("cannot close")
        @pytest.mark.parametrize("i", range(6))
        def test_it(wide, i): pass
    """)
    ran = suite.pytest(ONE, "--outlast-batch-size=2")
    assert ran.code == 1 and totals(ran) == "6 passed, 3 errors"
    assert suite.unusual() == {f"test_it[{i}]": "error" for i in (1, 3, 5)}


@pytest.mark.parametrize("limit", ["--outlast-batch-size=2", "--outlast-max-rss=30MB"])
def test_limits_replace_workers_and_fail_nothing(suite, limit):
    suite.tests(
        WIDE
        + """
    inherited, leaked = b"i" * 150_000_000, []
    @pytest.mark.parametrize("i", range(6))
    def test_it(i): leaked.append(b"l" * 20_000_000); spy.log("test", i)
    """
    )
    ran = suite.pytest(ONE, limit)
    assert ran.code == 0 and suite.by_worker("test") == [[0, 1], [2, 3], [4, 5]]
    assert suite.pids("up") == suite.pids("down") and "peak memory: a worker grew by 4" in ran.out


def test_reports_piling_up_in_the_main_process_do_not_grow_later_workers(suite):
    suite.tests("""
        import psutil
        @pytest.mark.parametrize("i", range(12))
        def test_it(i): spy.log("size", psutil.Process().memory_info().rss); print("x" * 3_000_000)
    """)
    assert suite.pytest(ONE, "--outlast-recycle=always").code == 0
    assert suite.values("size")[-1] < suite.values("size")[0] + 2_000_000


@pytest.mark.parametrize("marker", ["outlast(fresh=True)", "forked"])
def test_a_fresh_test_has_a_worker_to_itself_and_fixtures_balance(suite, marker):
    module = """
        @pytest.fixture(scope="module", autouse=True)
        def narrow(): spy.log("up"); yield; spy.log("down")
        def test_{0}(): spy.log("test", "{0}")
    """
    suite.tests(
        module.format("a")
        + f"""
        @pytest.mark.{marker}
        def test_own(): spy.log("test", "own")
    """,
        "test_a.py",
    )
    suite.tests(module.format("b"), "test_b.py")
    assert suite.pytest(ONE, "--strict-markers").code == 0
    assert suite.by_worker("test") == [["a"], ["own"], ["b"]] and suite.pids("up") == suite.pids("down")


def test_worker_hooks_know_their_slot(suite):
    suite.write(
        "conftest.py",
        """
        import spy
        def pytest_outlast_worker_start(config, slot): spy.log("hook", ["start", slot])
        def pytest_outlast_worker_finish(config, slot): spy.log("hook", ["finish", slot])
    """,
    )
    suite.tests("@pytest.mark.parametrize('i', range(5))\ndef test_it(i): spy.meet('both', 2)")
    assert suite.pytest(TWO, "--outlast-recycle=always").code == 0
    slots = [start[1] for start, finish in suite.by_worker("hook") if finish == ["finish", start[1]]]
    assert len(slots) == 5 and set(slots) == {0, 1}


@pytest.mark.parametrize(("hook", "code"), [("start", 3), ("finish", 1)])
def test_an_error_in_a_worker_hook_fails_the_run(suite, hook, code):
    suite.write("conftest.py", f"def pytest_outlast_worker_{hook}(): raise OSError('no ' + 'device')")
    suite.tests("def test_it(): pass")
    ran = suite.pytest(ONE)
    assert ran.code == code and "no device" in ran.out


def test_output_is_cut_per_test(suite):
    suite.tests("""
        @pytest.fixture
        def noisy(): print("s" * 50_000)
        def test_it(noisy):
            print("HEAD" + "x" * 30_000_000 + "TAIL"); print("short", "note", file=sys.stderr); assert 0
    """)
    ran = suite.pytest(ONE, "--outlast-max-output=20kB")
    assert all(part in ran.out for part in ("HEADx", "xTAIL", "short note", "outlast cut output"))
    assert len(ran.out) < 25_000


def test_a_long_test_is_named_and_the_end_estimated(suite):

    suite.configure("outlast_notice_after = 0.3s")
    suite.tests("def test_quick(): pass\ndef test_slow(): spy.hold()")
    process = suite.start_held(ONE)
    wait_until(lambda: "test_it.py::test_slow has been running for" in suite.output(process))
    wait_until(lambda: "1 of 2 tests done; ETA" in suite.output(process))
    suite.release()
    assert suite.finish(process).code == 0


def test_a_worker_that_starts_before_its_tests_come_loses_no_test(suite):
    suite.write(
        "conftest.py",
        """
        import spy
        from outlast._pytest.engine.workers.proxy import WorkerProxy
        give = WorkerProxy.give
        def give_late(self, *args):
            spy.until(lambda: len(spy.logged("started")) >= self.spec.number)
            give(self, *args)
        WorkerProxy.give = give_late
        def pytest_outlast_worker_start(): spy.log("started")
    """,
    )
    suite.tests("@pytest.mark.parametrize('i', range(20))\ndef test_it(i): pass")
    assert totals(suite.pytest(ONE, "--outlast-recycle=always")) == "20 passed"
