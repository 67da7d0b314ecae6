"""`--outlast-watch`, as a user saves files."""

import os
import re
import signal
import sys

import psutil
import pytest

from harness import wait_until
from outlast._pytest.watch.saves import Saves, Verdict
from pytest_plugin.support import ONE


class Watching:
    def __init__(self, suite, *flags):
        self._suite, self._waits = suite, 0
        self.process = suite.start_pytest("--outlast-watch", "-q", ONE, *flags)

    def next_run(self):
        """The last run's counts and totals, once it is waiting again."""
        self._waits += 1
        output = lambda: self._suite.output(self.process)  # noqa: E731
        wait_until(
            lambda: output().count("waiting for a save") >= self._waits or self.process.poll() is not None
        )
        assert output().count("waiting for a save") == self._waits, output()
        return re.findall(r"affected: (\d+) tests? ran", output())[-1], re.findall(
            r"(.*) in \d.*s", output()
        )[-1]


@pytest.fixture
def site(suite, tmp_path):
    """A folder of installed libraries: the user's own, which needs no new environment."""
    suite.env["PYTHONUSERBASE"] = str(tmp_path / "user")
    folder = tmp_path / f"user/lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
    folder.mkdir(parents=True)
    suite.env["PYTHONPATH"] = str(folder)
    return folder


def test_each_save_runs_what_it_affects_with_the_libraries_kept_until_they_change(suite, site, tmp_path):
    imports = tmp_path / "imports"
    library = f"import os; VALUE = {{}}; MODE = os.environ.get('HEAVY_MODE')\nopen({str(imports)!r}, 'a').write('.')"
    (site / "heavy.py").write_text(library.format(1))
    suite.write("conftest.py", "import os; os.environ['HEAVY_MODE'] = 'old'")
    suite.write("lib.py", "def f(): return 1")
    suite.tests("import lib\ndef test_a(): spy.log('ran', 'a'); assert lib.f() == 1", "test_a.py")
    suite.tests("import heavy\ndef test_b(): assert (heavy.VALUE, heavy.MODE) == (1, 'old')", "test_b.py")
    watching = Watching(suite)
    assert watching.next_run() == ("2", "2 passed")
    for value, result in ((2, "1 failed, 1 passed"), (1, "2 passed")):
        (suite.root / "lib.py").write_text(f"def f(): return {value}")  # perhaps within the second
        assert watching.next_run()[1] == result
    assert imports.read_text() == "..", "once by the first run, and once by the server"

    (site / "heavy.py").write_text(library.format(22))
    (suite.root / "README").write_text("")
    assert watching.next_run() == ("2", "1 failed, 1 passed")
    (site / "heavy.py").write_text(library.format(1))
    (suite.root / "README").write_text("again")
    assert watching.next_run()[1] == "2 passed"
    (suite.root / "conftest.py").write_text("import os; os.environ['HEAVY_MODE'] = 'other'")
    assert watching.next_run() == ("2", "1 failed, 1 passed")
    os.killpg(watching.process.pid, signal.SIGINT)
    assert suite.finish(watching.process).code == 2 and not suite.leftovers()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_save_starts_the_run_again_and_its_end_leaves_nothing_behind(suite, number):
    held = "def test_it(): subprocess.Popen(['sleep', '600'], start_new_session=True); spy.hold()"
    suite.write("hold")
    suite.tests(held)
    watching = Watching(suite)
    wait_until(lambda: suite.logged("holding"))
    suite.tests(f"{held}; assert True")
    wait_until(lambda: len(suite.logged("holding")) == 2)
    watching.process.send_signal(number)
    assert "test_it.py changed" in suite.finish(watching.process).out
    wait_until(lambda: not suite.leftovers())


def test_what_a_run_writes_does_not_start_it_again_for_ever():
    contents = iter(range(100))
    saves = Saves(lambda path: "same" if path == "generated.py" else str(next(contents)))

    def run(path):
        saves.begin_run({"output.h5", "generated.py"})
        return saves.during_a_run(path, written={"own.py"})

    assert [run("output.h5") for _ in range(3)] == [Verdict.AT_ONCE, Verdict.AFTERWARDS, Verdict.NOTHING]
    assert saves.while_idle("output.h5") is run("output.h5") is Verdict.AT_ONCE
    assert [run("generated.py") for _ in range(2)] == [Verdict.AT_ONCE, Verdict.NOTHING]
    assert {run("edited.py") for _ in range(5)} == {Verdict.AT_ONCE}
    assert run("own.py") is run("new-at-1200.log") is Verdict.NOTHING


def test_a_stopped_server_ends_when_the_watcher_is_killed(suite):
    suite.tests("def test_it(): pass")
    watching = Watching(suite)
    watching.next_run()
    watcher = psutil.Process(watching.process.pid)
    watcher.children()[0].suspend()
    watcher.kill()
    wait_until(lambda: not suite.leftovers(), 10)
