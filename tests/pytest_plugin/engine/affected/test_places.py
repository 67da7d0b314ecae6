"""A change counts wherever the checkout or its data lies."""

import os
import tempfile
from pathlib import Path

import pytest

from harness import wait_until
from outlast._pytest.inputs.project import Project
from pytest_plugin.affected import WHY, listed
from pytest_plugin.support import ONE, Suite


@pytest.fixture(params=["/dev/shm", tempfile.gettempdir()], ids=["shm", "tmp"])
def far(request):
    with tempfile.TemporaryDirectory(dir=request.param) as folder:
        yield Path(folder)


def test_a_checkout_in_a_temporary_folder(suite, far):
    moved = Suite(far / "checkout")
    moved.env = suite.env | {"TMPDIR": str(far.parent)}
    moved.write("lib.py", "def f(): return 1")
    moved.write("data.txt", "1")
    moved.tests("import lib\ndef test_code(): assert lib.f() == 1", "test_code.py")
    moved.tests("def test_data(): assert open('data.txt').read() == '1'", "test_data.py")
    assert moved.pytest(WHY, ONE).code == 0 and not listed(moved)
    moved.write("lib.py", "def f(): return 2")
    moved.write("data.txt", "2")
    assert moved.pytest(WHY, ONE).code == 1
    assert moved.unusual() == {"test_code": "failure", "test_data": "failure"}


def test_data_in_a_temporary_folder_counts_and_what_the_tests_put_there_does_not(suite, far):
    (far / "linked").mkdir()
    (suite.root / "link").symlink_to(far / "linked")
    for name in ("staged", "linked/data"):
        (far / name).write_text("1")
    bodies = {
        "reads": f"open('{far}/staged').close()",
        "seeks": f"assert not os.path.exists('{far}/absent/data')",
        "shares": "import multiprocessing as m; m.get_context('fork').Value('i'); open('/dev/urandom').close()",
        # Last by name, since a worker that starts just after a child has read a file may have read it too.
        "with_child": "assert not os.system('cat link/data')",
    }
    for name, body in bodies.items():
        suite.tests(f"def test_{name}(): {body}", f"test_{name}.py")
    assert suite.pytest(WHY, ONE).code == 0 and not listed(suite)
    (far / "absent").mkdir()
    for name in ("staged", "linked/data", "absent/data"):
        (far / name).write_text("2")
    why = listed(suite)
    assert set(why) == {"reads", "seeks", "with_child"}, why
    assert "staged" in why["reads"] and "absent" in why["seeks"] and "link/data" in why["with_child"]


@pytest.mark.parametrize(("text", "words"), [("1", "resuming: 1 of 2"), ("2", "staged has changed")])
def test_data_in_a_temporary_folder_counts_for_a_resumed_run(suite, far, text, words):
    (far / "staged").write_text("1")
    suite.tests(f"""
        def test_reads(tmp_path):
            (tmp_path / "own").write_text(open("{far}/staged").read())
            (tmp_path / "own").read_text()
        def test_held(): spy.hold()
    """)
    process = suite.start_held(ONE, "-v", "--outlast-resume")
    wait_until(lambda: "PASSED" in suite.output(process))
    process.terminate()
    suite.finish(process)
    suite.release()
    (far / "staged").write_text(text)
    assert words in suite.pytest(ONE, "-v", "--outlast-resume").out


def test_nothing_is_reused_where_the_code_under_test_is_pythons_own(suite):
    suite.tests("def test_it(): pass")
    flags = [WHY, f"--rootdir={Path(os.__file__).parent}", "-o", f"cache_dir={suite.root}/.pytest_cache"]
    assert "every test runs, since the code of Python" in suite.pytest(*flags).out


def test_only_the_kernels_own_files_are_ignored(tmp_path):
    is_ignored = Project(tmp_path, [], []).is_ignored
    assert all(map(is_ignored, ["/dev", "/dev/null", "/dev/shm", "/proc/self/maps", "/sys/class"]))
    assert not any(map(is_ignored, ["/dev/shm/data", "/devel/data", "/system/data", "/process"]))
