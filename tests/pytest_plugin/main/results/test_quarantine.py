import json
from pathlib import Path

import pytest

from outlast._pytest.engine.collect import quarantine
from pytest_plugin import machines
from pytest_plugin.support import ONE, totals

LIST = "--outlast-quarantine=list.txt"


@pytest.mark.parametrize(
    "flags",
    [
        [ONE],
        [ONE, "-x"],
        [ONE, "-x", "--outlast-retries=1", "--outlast-fail-on-flaky"],
        [*machines.remotes("a"), "-x"],
    ],
    ids=" ".join,
)
def test_listed_tests_run_and_are_reported_but_fail_nothing(suite, flags):
    suite.write("list.txt", "test_it.py::TestListed")
    suite.tests("""
        state = []
        @pytest.fixture
        def breaks(): yield; raise OSError
        class TestListed:
            def test_poisons(self): state.append(1); assert 0, "on purpose"
            def test_dies(self): os.abort()
            def test_wobbles(self): assert spy.nth("w") > 1
            @pytest.mark.outlast(timeout=0.2)
            def test_hangs(self): time.sleep(600)
            def test_teardown(self, breaks): pass
        def test_after(): assert not state and "BREAK" not in os.environ
    """)
    ran = suite.pytest(LIST, *flags)
    assert (
        ran.code == 0
        and "QUARANTINED test_it.py::TestListed::test_poisons - AssertionError: on purpose" in ran.out
    )
    assert "xfailed" in totals(ran) and suite.results()["test_after"] == ""
    assert "quarantined: " in suite.text_of("test_dies")
    assert suite.outlast("report", "--junit=report.xml").code == 0 and 'failures="0"' in suite.read(
        "report.xml"
    )
    suite.env["BREAK"] = "1"
    assert suite.pytest(LIST, *flags, "-k", "after or poisons").code == 1


def test_the_teardown_of_another_tests_fixture_is_not_excused(suite):
    suite.write("list.txt", "test_it.py::test_listed")
    suite.tests("""
        @pytest.fixture(scope="module")
        def wide(): yield; raise OSError
        def test_first(wide): pass
        def test_listed(): pass
    """)
    assert suite.pytest(LIST, ONE).code == 1


def test_a_test_that_keeps_passing_is_called_steady(suite):
    suite.write("conftest.py", "from outlast._pytest.main import run; run.STEADY = 2")
    suite.write("list.txt", "test_it.py")
    suite.tests("def test_it(): assert os.environ['RESULT'] == 'p'")
    said = []
    for suite.env["RESULT"] in "pfpp":
        said.append("STEADY test_it.py::test_it - passed its last 2 runs" in suite.pytest(LIST, ONE).out)
    assert said == [False, False, False, True]
    (listed,) = json.loads(suite.outlast("flaky", "--json").out)["quarantined"]
    assert (listed["streak"], listed["failed"], listed["steady"]) == (2, 1, False)


def test_the_list_as_people_write_it(tmp_path):
    text = "# all\r\n\r\n ./gpu/ \r\na.py::test_b  # see [12]\r\na.py::test_c[x #1] # why\r\n#a.py::test_d"
    (file := tmp_path / "list").write_text(text, "utf-8-sig")
    listed = ["gpu/t.py::test", "a.py::test_b", "a.py::test_b[x/y]", "a.py::test_c[x #1]"]
    others = ["gpus/t.py::test", "a.py::test_bb", "a.py::test_c[x]", "a.py::test_d", "b/a.py::test_b"]
    assert list(filter(quarantine.read(file), listed + others)) == listed
    file.write_text(text, "utf-16")
    for path, why in ((file, "not UTF-8"), (tmp_path / "none", "No such file")):
        with pytest.raises(pytest.UsageError, match=why):
            quarantine.read(path)


def test_an_endless_list_is_refused():
    with pytest.raises(pytest.UsageError, match="over 10 MB"):
        quarantine.read(Path("/dev/zero"))


def test_a_tests_escape_codes_stay_out_of_the_summary(suite):
    suite.write("list.txt", "test_it.py::test_listed")
    suite.tests(r"""
        SAID = "\x1b[31mred\x1b[0m \x1b]0;title\a"
        def test_listed(): raise OSError(SAID)
        def test_wobbles():
            if spy.nth("w") == 1: raise OSError(SAID)
    """)
    out = suite.pytest(LIST, "--outlast-retries=1").out
    lines = [line for line in out.split("\n") if line.startswith(("FLAKY", "QUARANTINED"))]
    assert len(lines) == 2 and all(line.endswith(r"OSError: red \x1b]0;title\x07") for line in lines)
