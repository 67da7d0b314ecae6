"""The same suite, plain and with outlast."""

import json
import re

import pytest

from pytest_plugin.support import ONE, TWO, totals

VARIETY = '''
    """
    >>> 1 + 1
    3
    """
    import logging, threading, unittest, warnings

    class Odd(UserWarning):
        def __init__(self, first, second): self.both = first, second
        def __str__(self): return "odd %s %s" % self.both

    @pytest.fixture
    def fails_early(): print("early words"); raise OSError("set-up")
    @pytest.fixture
    def fails_late(): yield; print("late words"); raise OSError("teardown")
    @pytest.fixture(scope="class")
    def class_fails_late(): yield; raise OSError("class teardown")

    def documented():
        """
        >>> 2 * 2
        4
        """
    def test_passes(): pass
    def test_chatty(capsys):
        print("swallowed"); assert capsys.readouterr().out == "swallowed\\n"
        print("out \\u00e9"); os.write(2, b"err \\xff\\n"); logging.error("logged")
    def test_warns(): warnings.warn(Odd(1, 2)); warnings.warn("old", DeprecationWarning)
    def test_leaks_a_file(): open(__file__)
    @pytest.mark.filterwarnings("error")
    def test_warning_is_an_error(): warnings.warn("fatal")
    def test_fails(): print("my words"); assert {"a": 1} == {"a": 2}
    def test_chained():
        try: 1 / 0
        except Exception as error: raise ValueError("outer \\x00 \\ud800") from error
    def test_group(): raise ExceptionGroup("two", [KeyError(1), KeyError(2)])
    def test_exits(): sys.exit(3)
    def test_no_traceback(): pytest.fail("plainly", pytrace=False)
    def test_skips(): pytest.skip("because")
    @pytest.mark.skip(reason="marked")
    def test_marked_skip(): pass
    @pytest.mark.xfail(reason="known")
    def test_xfails(): assert 0
    @pytest.mark.xfail
    def test_xpasses(): pass
    @pytest.mark.xfail(strict=True)
    def test_xpasses_strictly(): pass
    def test_bad_setup(fails_early): pass
    def test_bad_teardown(fails_late): pass
    def test_fails_twice(fails_late): assert 0
    def test_unknown_fixture(nothing): pass
    def test_tmp(tmp_path): assert not list(tmp_path.iterdir()); (tmp_path / "f").touch()
    def test_properties(record_property, record_testsuite_property, record_xml_attribute):
        record_property("odd", Odd(3, 4)); record_property("n", 1.5)
        record_testsuite_property("wide", 2); record_xml_attribute("mine", "x")
    def test_thread_raises():
        thread = threading.Thread(target=lambda: 1 / 0, name="t"); thread.start(); thread.join()
    def test_signals_are_as_ever():
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert signal.getsignal(signal.SIGTERM) == signal.getsignal(signal.SIGCHLD) == signal.SIG_DFL
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, []) and threading.active_count() == 1
    def test_replaces_the_basics(monkeypatch):
        for name in ("write", "read", "getpid"): monkeypatch.setattr(os, name, None)
        monkeypatch.setattr(time, "monotonic", lambda: 0); print("still heard")
    @pytest.mark.parametrize("text", ["a b", "<&>", "x::y", "\\u00fc"])
    def test_ids(text): pass

    class TestClass:
        def test_only(self, class_fails_late): pass
    class Case(unittest.TestCase):
        @classmethod
        def setUpClass(cls): cls.ready = True
        def test_ready(self): self.assertTrue(self.ready)
        def test_unequal(self): self.assertEqual(1, 2)
        @unittest.expectedFailure
        def test_expected(self): self.fail()
        def test_sub(self):
            for i in range(3):
                with self.subTest(i=i): self.assertNotEqual(i, 1)
'''

SUBTESTS = """
    def test_some_fail(subtests):
        for i in range(4):
            with subtests.test("part", i=i):
                print("in", i)
                if i == 3: pytest.skip("last")
                assert i % 2
    def test_none_fail(subtests):
        with subtests.test(): pass
    def test_after(): pass
"""
TELL_ALL = ("--cache-clear", "-rA")


def steady(text):
    # outlast adds xdist's two fixtures. Plain pytest captures its own progress letter for a failed subTest.
    # Where pytest cuts a long message depends on those fixtures, and on the length of the folder's path.
    text = re.sub(r"(> +available fixtures[^[]*)?\[\+\d+ more lines", "", text or "")
    return re.sub(r"0x[0-9a-f]+|=+ .* in [\d.]+s =+|testrun_uid, |, worker_id|(?<=-\n)u", "", text)


def everything(suite, *args):
    return left_by(suite, suite.pytest(*TELL_ALL, *args))


def left_by(suite, ran):
    """All that a run leaves, less times and the order of tests."""
    junit = suite.junit()
    cases = [
        (
            [pair for pair in case.items() if pair[0] != "time"],
            [(each.tag, steady(str(each.items())), steady(each.text)) for each in list(case.iter())[1:]],
        )
        for case in junit.iter("testcase")
        if case.get("name")
    ]
    warned = ran.out.partition("warnings summary")[2].partition("-- Docs:")[0]
    return {
        "code": ran.code,
        "totals": totals(ran),
        "counts": [junit.get(name) for name in ("tests", "errors", "failures", "skipped")],
        "properties": [each.attrib for each in junit.findall("properties/property")],
        "cases": sorted(cases),
        "warnings": sorted(steady(warned).splitlines()),
        "summary": sorted(steady(ran.out.partition("short test summary info")[2]).splitlines()),
        "last failed": json.loads(suite.read(".pytest_cache/v/cache/lastfailed") or "{}"),
    }


def test_every_kind_of_result(suite):
    suite.write(
        "test_it.py",
        VARIETY.replace("    import logging,", "    import os, pytest, signal, sys, time, logging,"),
    )
    suite.configure("junit_family = legacy", "junit_logging = all", "addopts = --doctest-modules -Wdefault")
    plain = everything(suite)
    assert plain["code"] == 1 and len(plain["cases"]) > 30 and plain["warnings"] and plain["last failed"]
    for ours in ([TWO], [ONE, "--outlast-recycle=never"], [TWO, "--outlast-recycle=always"]):
        assert everything(suite, *ours) == plain
    assert everything(suite, TWO, "--outlast-start=spawn", "--outlast-recycle=never") == plain


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="the subtests fixture came with pytest 9")
@pytest.mark.parametrize("flags", [[], ["-v"], ["-x"], ["--maxfail=2"]])
def test_subtests(suite, flags):
    suite.tests(SUBTESTS)
    assert everything(suite, ONE, *flags) == everything(suite, *flags)


@pytest.mark.parametrize("flag", ["-x", "--maxfail=2", "--stepwise"])
def test_stopping_early(suite, flag):
    suite.tests("""
        @pytest.fixture(scope="module", autouse=True)
        def wide(): yield; spy.log("down")
        @pytest.mark.parametrize("i", range(8))
        def test_it(i): spy.log("ran", i); assert i not in (1, 3, 5)
    """)
    plain, ran = everything(suite, flag), suite.values("ran")
    for recycle in ("failure", "never"):
        assert everything(suite, flag, ONE, f"--outlast-recycle={recycle}") == plain
        assert suite.values("ran") == ran and suite.logged()[-1][0] == "down"


@pytest.mark.parametrize(
    "ending",
    [
        "pytest.exit('enough')",
        "pytest.exit('enough', 0)",
        "pytest.exit('enough', 7)",
        "request.addfinalizer(lambda: pytest.exit('enough', 7))",
        "request.session.shouldstop = 'enough'",
        "request.session.shouldfail = 'enough'",
    ],
)
def test_a_test_ends_the_run(suite, ending):
    suite.tests(f"""
        @pytest.fixture(scope="session", autouse=True)
        def wide(): yield; spy.log("down")
        def test_first(): pass
        def test_ends(request): {ending}
        def test_never(): spy.log("ran")
    """)
    plain, ran = everything(suite), suite.pytest(*TELL_ALL, ONE)
    assert left_by(suite, ran) == plain and "enough" in ran.out
    assert [entry[0] for entry in suite.logged()] == ["down"]


@pytest.mark.parametrize("flags", [[], ["--continue-on-collection-errors"], ["-k", "nothing"], ["--co"]])
def test_trouble_in_collection(suite, flags):
    suite.tests("def test_fine(): pass")
    suite.write("test_broken.py", "import nowhere")
    suite.write("test_skipped.py", "import pytest; pytest.skip('no', allow_module_level=True)")
    if "--co" in flags:
        assert suite.pytest(TWO, *flags).code == suite.pytest(*flags).code
    else:
        assert everything(suite, TWO, *flags) == everything(suite, *flags)


def test_an_error_in_a_hook_is_an_internal_error(suite):
    suite.write("conftest.py", "def pytest_runtest_makereport(): raise KeyError('from the hook')")
    suite.tests("def test_it(): pass")
    ran = suite.pytest(ONE)
    assert ran.code == suite.pytest().code == 3 and "from the hook" in ran.out


def test_one_worker_that_is_never_replaced_is_a_plain_run(suite):
    suite.write(
        "conftest.py",
        """
        import pytest, spy
        def make(scope):
            @pytest.fixture(scope=scope, autouse=True, name=scope)
            def fixture(): spy.log("up", scope); yield; spy.log("down", scope)
            return fixture
        a, b, c = make("session"), make("module"), make("class")
    """,
    )
    for name in "ab":
        suite.tests(
            """
            @pytest.mark.parametrize("i", range(700))
            def test_many(i): assert i != 5
            class TestIt:
                def test_it(self): spy.log("test")
        """,
            f"test_{name}.py",
        )
    suite.pytest()
    plain = [entry[:2] for entry in suite.logged()]
    suite.pytest(ONE, "--outlast-recycle=never")
    assert [entry[:2] for entry in suite.logged()] == plain


def test_last_failed_and_durations(suite):
    suite.tests(
        "def test_good(): pass\ndef test_bad(): time.sleep(0.05); assert 0\ndef test_dies(): os._exit(1)"
    )
    assert re.search(r"\d\.\d\ds call +test_it.py::test_bad", suite.pytest(TWO, "--durations=9").out)
    suite.pytest(TWO, "--lf")
    assert set(suite.results()) == {"test_bad", "test_dies"}


@pytest.mark.parametrize(
    "flags", ["-vv", "-qq", "-sv", "--capture=sys", "-pno:terminal", "-pno:cacheprovider"]
)
def test_any_verbosity_with_repeats_from_the_environment(suite, flags):
    suite.tests("def test_a(): print('a')\ndef test_b(): assert 0")
    suite.env["PYTEST_ADDOPTS"] = "-p repeat --count 3 --outlast-batch-size 2"
    assert suite.pytest(flags).code == 1
    assert sorted(suite.results().values()) == ["", "", "", "failure", "failure", "failure"]


def test_streams_bound_at_import_are_captured_per_test(suite):
    suite.tests("""
        stream = sys.stdout
        @pytest.mark.parametrize("word", ["left", "right"])
        def test_it(word):
            stream.write(word.upper()); spy.meet("both", 2); assert 0
    """)
    suite.pytest(TWO, "-o", "junit_logging=system-out")
    assert [
        suite.testcase(f"test_it[{word}]").find("system-out").text.split()[-1] for word in ("left", "right")
    ] == [
        "LEFT",
        "RIGHT",
    ]


@pytest.mark.parametrize("flag", ["-s", "--log-cli-level=INFO"])
def test_live_output_shows_before_the_test_ends(suite, flag):
    suite.tests("""
        import logging
        def test_it(): print("LIVE"); logging.info("LIVE"); spy.hold()
    """)
    process = suite.start_held(ONE, flag, "-v")
    assert re.search(r"test_it.py::test_it.*LIVE", suite.output(process), re.DOTALL)
    suite.release()
    assert suite.finish(process).code == 0


def test_exit_handlers_and_cleanups_run_once_in_the_process_that_added_them(suite):
    suite.tests("""
        import atexit, tempfile
        atexit.register(spy.log, "exit", "import")
        folder = tempfile.TemporaryDirectory()
        kept = []
        @pytest.mark.parametrize("i", range(2))
        def test_it(i, pytestconfig):
            assert os.path.exists(folder.name)
            atexit.register(spy.log, "exit", "test")
            pytestconfig.add_cleanup(lambda: spy.log("exit", "cleanup"))
            kept.append(tempfile.TemporaryDirectory(dir=".", prefix="own"))
    """)
    assert suite.pytest(ONE, "--outlast-recycle=always").code == 0
    assert suite.by_worker("exit") == [["cleanup", "test"], ["cleanup", "test"], ["import"]]
    assert not list(suite.root.glob("own*"))


def test_workers_have_their_own_folders_below_one_base(suite):
    suite.tests("""
        @pytest.mark.parametrize("i", range(3))
        def test_it(i, tmp_path_factory):
            base = tmp_path_factory.getbasetemp()
            spy.log("base", [str(base.parent), base.name]); (base / "mark").touch()
    """)
    assert suite.pytest(TWO, "--outlast-recycle=always", "--basetemp=temp").code == 0
    assert {parent for parent, _ in suite.values("base")} == {str(suite.root / "temp")}
    assert len(list(suite.root.glob("temp/*/mark"))) == 3


@pytest.mark.parametrize("at_import", ["", "gc.set_threshold(500)", "gc.set_threshold(0, 3, 4)"])
def test_tests_see_the_collector_thresholds_of_a_plain_run(suite, at_import):
    suite.tests(f"""
        import gc
        {at_import}
        def test_it(): spy.log("thresholds", gc.get_threshold())
    """)
    seen = []
    for flags in ([], [ONE], [ONE, "--outlast-start=spawn"], [ONE, "--setup-show"]):
        assert suite.pytest(*flags).code == 0
        seen += suite.values("thresholds")
    assert seen == [seen[0]] * 4
