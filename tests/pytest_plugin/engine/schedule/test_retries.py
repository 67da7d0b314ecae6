import pytest

from pytest_plugin.support import ONE, TWO, totals


def test_each_test_has_one_result_and_keeps_its_earlier_attempts(suite):
    suite.tests("""
        import warnings
        def test_wobbles(): print("ATTEMPT", n := spy.nth("w")); warnings.warn(f"w{n}"); assert n > 1
        def test_aborts_once():
            if spy.nth("a") == 1: os.abort()
        def test_broken(): raise KeyError("<always>")
        @pytest.mark.outlast(timeout=0.5, retries=1)
        def test_sleeps(): time.sleep(600)
        @pytest.mark.outlast(retries=0)
        def test_once_only(): assert 0
        def test_fine(): pass
    """)
    ran = suite.pytest(TWO, "--outlast-retries=2", "--outlast-keep-together=module")
    assert suite.results() == {
        "test_wobbles": "flakyFailure",
        "test_aborts_once": "flakyFailure",
        "test_broken": "failure rerunFailure rerunFailure",
        "test_sleeps": "failure rerunFailure",
        "test_once_only": "failure",
        "test_fine": "",
    }
    assert totals(ran) == "3 failed, 3 passed, 1 warning"
    assert (suite.junit().get("tests"), suite.junit().get("failures")) == ("6", "3")
    assert "ATTEMPT 1" in suite.text_of("test_wobbles") and "SIGABRT" in suite.text_of("test_aborts_once")
    assert suite.testcase("test_broken").find("rerunFailure").get("type") == "KeyError"
    assert (
        "FLAKY test_it.py::test_wobbles" in ran.out
        and "retry 2 of 2, alone: test_it.py::test_broken" in ran.out
    )


@pytest.mark.parametrize("flags", [[], ["-x"]])
def test_nothing_else_is_alive_during_a_retry(suite, flags):
    suite.tests("""
        import psutil
        def test_fails_in_company():
            if spy.nth("attempt") == 1:
                subprocess.Popen(["sleep", "600"]); spy.meet("both", 2); assert 0
            assert [each.pid for each in psutil.Process(os.getppid()).children(recursive=True)] == [os.getpid()]
        @pytest.mark.parametrize("i", range(3))
        def test_company(i): spy.meet("both", 2); time.sleep(0.2)
    """)
    assert suite.pytest(TWO, "--outlast-retries=1", *flags).code == 0
    assert suite.unusual() == {"test_fails_in_company": "flakyFailure"} and len(suite.results()) == 4


def test_retries_share_a_worker_until_one_fails(suite):
    suite.tests("""
        @pytest.mark.parametrize("name", "abcd")
        def test_it(name):
            if spy.nth(name) > 1: spy.log("retry", name)
            assert len(spy.logged(name)) > 1 and name != "b"
    """)
    suite.pytest(ONE, "--outlast-retries=1", "--outlast-recycle=never")
    assert suite.by_worker("retry") == [["a", "b"], ["c", "d"]] and suite.pids("a")[0] != suite.pids("a")[1]


@pytest.mark.parametrize("recycle", ["failure", "never"])
def test_with_exit_first_the_retry_comes_at_once_and_only_final_failures_count(suite, recycle):
    suite.tests("""
        @pytest.mark.parametrize("name", ["wobbles", "fine", "broken", "never"])
        def test_it(name):
            spy.log("ran", name); assert name != "broken" and (name != "wobbles" or spy.nth(name) > 1)
    """)
    ran = suite.pytest(ONE, "-x", "--outlast-retries=1", f"--outlast-recycle={recycle}")
    assert suite.values("ran") == ["wobbles", "wobbles", "fine", "broken", "broken"]
    assert ran.code == 1 and totals(ran) == "1 failed, 2 passed"


def test_a_flaky_test_fails_the_run_only_on_request(suite):
    suite.tests("def test_it(): assert spy.nth('it') > 1")
    assert suite.pytest("--outlast-retries=1").code == 0
    assert suite.pytest("--outlast-retries=1", "--outlast-fail-on-flaky").code == 1


def test_a_retry_that_skips_does_not_clear_a_failure(suite):
    suite.tests("def test_it():\n    assert spy.nth('it') > 1, 'device lost'\n    pytest.skip('no device')")
    assert suite.pytest("--outlast-retries=1").code == 1 and "device lost" in suite.text_of("test_it")


def test_failures_stay_failures_when_an_interrupt_prevents_their_retries(suite):
    suite.tests("""
        def test_retried():
            assert spy.nth("it") > 1
            spy.hold()
        def test_waiting(): assert 0
    """)
    process = suite.start_held(ONE, "--outlast-retries=1")
    process.terminate()
    assert suite.finish(process).code == 2
    assert suite.results() == {"test_retried": "failure", "test_waiting": "failure"}


@pytest.mark.parametrize("fault", ["1 / 0", "os.abort()"])
@pytest.mark.parametrize("last_uses_it", [False, True])
def test_only_a_retry_that_used_a_wide_fixture_clears_its_teardown(suite, fault, last_uses_it):
    suite.tests(f"""
        @pytest.fixture(scope="module")
        def wide():
            yield
            if spy.nth("down") == 1: {fault}
        def test_user(wide): pass
        def test_last({"wide" * last_uses_it}): pass
    """)
    ran = suite.pytest(ONE, "--outlast-retries=1")
    kept = {} if last_uses_it else {"wider fixtures, after test_last": "error"}
    assert suite.unusual() == {"test_last": "flakyFailure", **kept} and ran.code == len(kept)


def test_a_teardown_that_skips_is_not_retried(suite):
    suite.tests("def test_it(request): spy.log('ran'); request.addfinalizer(pytest.skip)")
    assert suite.pytest(ONE, "--outlast-retries=1").code == 0 and len(suite.logged("ran")) == 1


def test_an_immediate_retry_waits_for_a_group_that_has_begun(suite):
    suite.tests("""
        state = []
        @pytest.mark.outlast(group="g")
        @pytest.mark.parametrize("i", range(4))
        def test_member(i):
            spy.log("member"); spy.until(lambda: spy.logged("flaky")); time.sleep(0.1)
            state.append(i); assert len(state) == i + 1
        def test_flaky(): spy.until(lambda: spy.logged("member")); assert spy.nth("flaky") > 1
    """)
    assert suite.pytest("--outlast-jobs=2", "-x", "--outlast-retries=1").code == 0
    assert suite.unusual() == {"test_flaky": "flakyFailure"}
