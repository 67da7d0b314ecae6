"""Assertions that are rewritten by another process come out as pytest's own."""

import marshal
import shutil

import pytest

from outlast._system.machine import usable_cpus
from pytest_plugin.support import ONE, totals

# The second file holds collection up until a helper has got through the rest.
CONFTEST = """
    import os, spy
    from _pytest.assertion import rewrite
    real = rewrite.rewrite_asserts
    def noting(tree, source, path, config):
        spy.log("rewriting", os.path.basename(path))
        real(tree, source, path, config)
    rewrite.rewrite_asserts = noting
    spy.log("main")
"""
WAIT = "spy.until(lambda: [entry[1] for entry in spy.logged('rewriting')].count('test_c.py'))\n"
pytestmark = pytest.mark.skipif(usable_cpus() < 2, reason="needs an idle core")


@pytest.fixture
def fresh(suite):
    suite.write("conftest.py", CONFTEST)
    suite.tests("def test_a(): pass", "test_a.py")
    suite.tests("if 'WAIT' in os.environ: " + WAIT + "def test_b(): pass", "test_b.py")
    suite.tests("def test_c(): pass", "test_c.py")
    suite.env["WAIT"] = "1"
    return suite


def rewriters(suite, name):
    main = suite.pids("main")[0]
    return [
        "main" if pid == main else "other" for _, file, pid, _ in suite.logged("rewriting") if file == name
    ]


def test_the_bytecode_is_what_pytest_writes(fresh):
    def bytecode():
        (path,) = fresh.root.glob("__pycache__/test_z.*")
        data = path.read_bytes()
        return data[:16], marshal.loads(data[16:])

    fresh.tests("def test_z(): assert [1, 2] == [1, 3]", "test_z.py")
    assert "At index 1 diff" in fresh.pytest(ONE).out
    ours = bytecode()
    if usable_cpus() == 2:  # with more helpers, the one for this file may be behind
        assert rewriters(fresh, "test_z.py") == ["other"]
    shutil.rmtree(fresh.root / "__pycache__")
    del fresh.env["WAIT"]
    fresh.pytest()
    assert bytecode() == ours


def test_warnings_errors_and_files_that_change_are_left_to_pytest(fresh):
    fresh.tests("def test_x(): assert (0, 'always true')", "test_x.py")
    fresh.tests("def test_y(:", "test_y.py")
    fresh.tests("def test_z(): pass", "test_z.py")
    fresh.tests(WAIT + "open('test_z.py', 'w').write('def test_z(): assert 0')", "test_b.py")
    ran = fresh.pytest(ONE, "--continue-on-collection-errors")
    assert totals(ran) == "1 failed, 3 passed, 1 warning, 1 error" and "SyntaxError" in ran.out


def test_where_bytecode_may_not_be_written_none_is_and_workers_rewrite_nothing(fresh):
    fresh.env["PYTHONDONTWRITEBYTECODE"] = "1"
    assert fresh.pytest(ONE, "--outlast-start=preload", "--outlast-recycle=always").code == 0
    assert not list(fresh.root.glob("__pycache__/*")) and rewriters(fresh, "test_a.py").count("main") == 1
    assert not {pid for *_, pid, _ in fresh.logged("rewriting")} & set(fresh.pids("main")[1:])
