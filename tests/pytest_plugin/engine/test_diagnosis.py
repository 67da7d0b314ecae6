import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast._pytest.engine.diagnosis import narrow
from pytest_plugin.support import ONE, TWO, totals

DIAGNOSE = "--outlast-diagnose"


def finding(suite, name):
    found = {each.get("name"): each.get("value") for each in suite.testcase(name).iter("property")}
    return found.get("outlast.cause"), found.get("outlast.culprit")


def reproduce(suite, ran, heading):
    lines = ran.out.splitlines()
    (at,) = (number for number, line in enumerate(lines) if line.startswith(heading))
    junit = suite.read("out.xml")
    again = suite.run("sh", "-c", lines[at + 1])
    assert suite.read("out.xml") == junit
    return again


@given(st.sets(st.integers(0, 59), min_size=1, max_size=4))
def test_narrowing_finds_exactly_the_tests_that_matter(needed):
    assert set(narrow(list(range(60)), lambda tests: needed <= set(tests))) == needed


def test_causes_and_commands(suite):
    suite.write("conftest.py", "def pytest_addoption(parser): parser.addoption('--data', required=True)")
    suite.tests(
        """
        state = set()
        @pytest.mark.parametrize("i", [*range(40), "it's odd"])
        def test_other(i): state.add(i)
        def test_victim(): assert "it's odd" not in state
        @pytest.mark.parametrize("i", range(100, 130))
        def test_more(i): state.add(i)
        def test_needs_two(): assert not {103, 121} <= state
        def test_broken(): os.abort()
        def test_once(): assert spy.nth("once") > 1
        def test_by_chance(): assert spy.nth("chance") == 2
    """,
        "tests/test_it.py",
    )
    ran = suite.pytest(ONE, DIAGNOSE, "--data", "tests", "tests")
    assert ran.code == 1 and totals(ran) == "1 failed, 75 passed"
    assert finding(suite, "test_victim") == ("polluted", "tests/test_it.py::test_other[it's odd]")
    assert finding(suite, "test_broken") == ("broken", None)
    assert finding(suite, "test_once") == finding(suite, "test_by_chance") == ("unexplained", None)
    assert "after tests/test_it.py::test_more[103] and tests/test_it.py::test_more[121] together" in ran.out
    for heading, expected in [
        ("POLLUTED tests/test_it.py::test_victim", "1 failed, 1 passed"),
        ("POLLUTED tests/test_it.py::test_needs_two", "1 failed, 2 passed"),
        ("BROKEN", "1 failed"),
    ]:
        again = reproduce(suite, ran, heading)
        assert (again.code, totals(again)) == (
            1,
            f"{expected}, {76 - sum(map(int, expected.split()[::2]))} deselected",
        )


def test_the_rival_is_named(suite):
    suite.tests("""
        def test_hog():
            open("taken", "w").close(); time.sleep(2); os.remove("taken")
        def test_bystander(): time.sleep(2.2)
        def test_victim():
            for _ in range(100):
                assert not os.path.exists("taken"); time.sleep(0.01)
    """)
    ran = suite.pytest("--outlast-jobs=3", DIAGNOSE)
    assert ran.code == 0 and finding(suite, "test_victim") == ("contended", "test_it.py::test_hog")
    assert reproduce(suite, ran, "CONTENDED").code == 1


@pytest.mark.parametrize("stop", ["budget", "signal"])
def test_an_experiment_that_hangs_is_cut_off(suite, stop):
    suite.configure(f"outlast_diagnose_budget = {'1s' if stop == 'budget' else '1h'}")
    suite.tests("""
        state = []
        def test_polluter():
            state.append(1)
            if spy.nth("polluter") > 1: spy.hold()
        def test_victim(): assert not state
    """)
    suite.write("hold")
    process = suite.start_pytest(ONE, DIAGNOSE) if stop == "budget" else suite.start_held(ONE, DIAGNOSE)
    if stop == "signal":
        process.terminate()
    ran = suite.finish(process)
    assert ran.code == (0 if stop == "budget" else 2) and finding(suite, "test_victim") == (
        "unexplained",
        None,
    )
    assert ("budget ran out" in ran.out) == (stop == "budget")


def test_a_run_without_failures_makes_no_experiment(suite):
    suite.tests("def test_it(): spy.log('ran')")
    assert suite.pytest(TWO, DIAGNOSE).code == 0 and len(suite.logged("ran")) == 1


def test_commands_reproduce_whatever_imports_hooks_and_shards_do(suite):
    suite.write("conftest.py", "def pytest_collection_modifyitems(items): items.reverse()")
    suite.tests("os.environ['AT_IMPORT'] = '1'", "test_other.py")
    suite.tests("""
        pytestmark = pytest.mark.outlast(group="one shard")
        def test_broken(): assert "AT_IMPORT" not in os.environ
        def test_victim(): assert "BY_TEST" not in os.environ
        def test_polluter(): os.environ["BY_TEST"] = "1"
    """)
    for shard in "12":
        suite.env["PYTEST_ADDOPTS"] = f"--outlast-shard={shard}/2"
        if (ran := suite.pytest(ONE, DIAGNOSE)).code:
            break
    assert [reproduce(suite, ran, heading).code for heading in ("BROKEN", "POLLUTED")] == [1, 1]
    assert suite.pytest("--outlast-only=test_it.py::nothing").code == 4
