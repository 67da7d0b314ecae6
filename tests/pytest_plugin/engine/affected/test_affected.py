"""Which tests `--outlast-affected` runs after an edit, in real runs."""

import contextlib
import shutil
import socket
import sqlite3

import pytest

from pytest_plugin.affected import WHY, listed, reasons
from pytest_plugin.machines import remotes
from pytest_plugin.support import ONE, STARTS, TWO, Suite, totals

LIB = """
import functools, threading

def plain(): return 1
def inner(): return 1
def in_a_thread(): return 1
def only_read(): return 1
def in_a_fork(): return 1
def unused(): return 1

@functools.cache
def cached(): return inner()

def decorator(function):
    def wrapper(): return function() * 1
    return wrapper

@decorator
def decorated(): return 1
"""
NATIVE = "import ctypes; libc = ctypes.CDLL(None); buffer = ctypes.create_string_buffer(1)\n    "

# A test's body, the edit that fails it, and the reason that is given. No edit concerns another of these tests.
CASES = {
    "plain": (
        "assert lib.plain() == 1",
        ("lib.py", "plain(): return 1", "plain(): return 2"),
        "lib.py: `plain` changed",
    ),
    "cached": (
        "assert lib.cached() == 1",
        ("lib.py", "inner(): return 1", "inner(): return 2"),
        "`inner` changed",
    ),
    "wrapped": ("assert lib.decorated() == 1", ("lib.py", "() * 1", "() * 2"), "`decorator.wrapper` changed"),
    "thread": (
        "import _thread, queue; got = queue.Queue()\n"
        "    _thread.start_new_thread(lambda: got.put(lib.in_a_thread()), ()); assert got.get() == 1",
        ("lib.py", "in_a_thread(): return 1", "in_a_thread(): return 2"),
        "`in_a_thread` changed",
    ),
    "jit": (
        "assert 'x' not in lib.only_read.__code__.co_consts",
        ("lib.py", "only_read(): return 1", "only_read(): return 'x'"),
        "`only_read` changed",
    ),
    "late": ("import late; assert late.N == 1", ("late.py", "1", "2"), "late.py: what is outside"),
    "optional": (
        "with pytest.raises(ImportError): import optional",
        ("optional.py", None, ""),
        "imported as optional",
    ),
    "data": ("assert open('data.txt').read() == '1'", ("data.txt", "1", "2"), "data.txt changed"),
    "missing": ("assert not os.path.exists('absent')", ("absent", None, ""), "absent has appeared"),
    "size": ("assert os.path.getsize('sized.txt') == 1", ("sized.txt", "1", "22"), "sized.txt changed"),
    "listing": ("assert os.listdir('cases') == ['a']", ("cases/b", None, ""), "cases/b has appeared"),
    "fixture": (
        "assert request.getfixturevalue('number') == 1",
        ("conftest.py", "return 1", "return 2"),
        "`number`",
    ),
    "source": (
        "import inspect, shown; assert 'old' in inspect.getsource(shown)",
        ("shown.py", "# old", "# new"),
        "shown.py changed",
    ),
    "own": ("assert 'a' == 'a'", ("test_own.py", "== 'a'", "== 'b'"), "`test_own` changed"),
}
# Each of these may depend on more than it has to, so they have a suite to themselves.
UNSEEN = {
    "native": (
        NATIVE + "libc.read(libc.open(b'native.txt', 0), buffer, 1); assert buffer.raw == b'1'",
        ("native.txt", "1", "2"),
    ),
    "script": ("subprocess.run(['sh', 'script.sh'], check=True)", ("script.sh", "true", "false")),
    "child": (
        "subprocess.run([sys.executable, '-c', 'import late; assert late.N == 1'], check=True)",
        ("late.py", "1", "2"),
    ),
    "fork": (
        "pid = os.fork() or os._exit(lib.in_a_fork() - 1); assert not os.waitpid(pid, 0)[1]",
        ("lib.py", "in_a_fork(): return 1", "in_a_fork(): return 2"),
    ),
    "unseen_child": (NATIVE + "assert not libc.system(b'test ! -e flag')", ("flag", None, "")),
}


def write_cases(suite, cases):
    files = {"lib.py": LIB, "late.py": "N = 1", "shown.py": "# old", "script.sh": "true", "cases/a": ""}
    files |= dict.fromkeys(("data.txt", "sized.txt", "native.txt"), "1")
    files["conftest.py"] = "import pytest\n@pytest.fixture\ndef number(): return 1"
    for name, text in files.items():
        suite.write(name, text)
    for name, (body, *_) in (cases | {"bystander": ("assert lib.unused()",)}).items():
        suite.tests(f"import lib\ndef test_{name}(request):\n    {body}", f"test_{name}.py")


def edit(suite, name, old, new):
    """As an editor does, which leaves the cached bytecode alone."""
    path = suite.root / name
    assert old is None or old in path.read_text()
    path.write_text(new if old is None else path.read_text().replace(old, new))


def reused(suite):
    cases = suite.junit().iter("testcase")
    return {
        case.get("name") for case in cases if case.find(".//property[@name='outlast.reused']") is not None
    }


def test_each_edit_runs_the_test_that_it_fails_and_no_other(suite):
    write_cases(suite, CASES)
    assert suite.pytest(WHY, TWO).code == 0
    ran = suite.pytest(WHY, TWO)
    assert (ran.code, reasons(ran)) == (0, {})
    assert f"affected: 0 tests ran, {len(CASES) + 1} reused" in ran.out

    for _, change, _ in CASES.values():
        edit(suite, *change)
    ran = suite.pytest(WHY, TWO)
    assert ran.code == 1
    assert suite.unusual() == {f"test_{name}": "failure" for name in CASES}
    assert reused(suite) == {"test_bystander"}
    assert [name for name, (*_, words) in CASES.items() if words not in reasons(ran)[name]] == []
    counts = {each.get("name"): each.get("value") for each in suite.junit().find("properties")}
    assert counts == {"outlast.ran": str(len(CASES)), "outlast.reused": "1"}
    assert set(listed(suite)) == set(CASES)


def test_what_native_code_and_children_read_is_seen(suite):
    write_cases(suite, UNSEEN)
    assert suite.pytest(WHY, ONE).code == 0
    for name, (_, (file, old, new)) in UNSEEN.items():
        edit(suite, file, old, new)
        assert name in listed(suite)
        (suite.root / file).unlink() if old is None else edit(suite, file, new, old)
    suite.write("README", "1")
    assert suite.pytest(WHY, ONE).code == 0
    edit(suite, "README", "1", "2")
    assert listed(suite) == {}


@STARTS
def test_a_file_has_a_worker_of_its_own_however_workers_start(suite, start):
    write_cases(suite, {"plain": CASES["plain"]})
    assert suite.pytest(WHY, ONE, start).code == 0
    edit(suite, "lib.py", "unused(): return 1", "unused(): return 2")
    assert set(reasons(suite.pytest(WHY, ONE, start))) == {"bystander"}
    assert reused(suite) == {"test_plain"}


def test_what_happens_at_start_up_concerns_every_test(suite):
    suite.write("lib.py", "N = 1\ndef f(a=1):\n    'doc'\ndef at_import(): return 1\nM = at_import()")
    suite.write("settings.txt", "1")
    suite.write("conftest.py", "open('settings.txt').close()")
    suite.tests("import lib\nVALUE = 1\nlib.N = VALUE\nDATA = 1\ndef test_a(): pass", "test_a.py")
    suite.tests("from test_a import DATA\ndef test_b(): pass", "test_b.py")
    suite.tests("def test_c(): pass", "test_c.py")
    assert suite.pytest(WHY, ONE).code == 0
    for file, old, new, expected in [
        ("lib.py", "N = 1", "N = 2", "abc"),
        ("lib.py", "a=1", "a=2", "abc"),
        ("lib.py", "'doc'", "'other'", "abc"),
        ("lib.py", "return 1", "return 2", "abc"),
        ("settings.txt", "1", "2", "abc"),
        ("pytest.ini", "[pytest]", "[pytest]\nxfail_strict = true", "abc"),
        ("test_a.py", "VALUE = 1", "VALUE = 2", "abc"),
        ("test_a.py", "DATA = 1", "DATA = 2", "ab"),
        ("test_d.py", None, "import lib\nlib.N = 3\ndef test_d(): pass", "abcd"),
        ("test_d.py", None, "import json\ndef test_d(): pass", "d"),
        ("lib.py", "N = 1\n", "# A comment\n\nN = (1)\n", ""),
    ]:
        edit(suite, file, old, new)
        assert set(listed(suite)) == set(expected), (file, new)
        (suite.root / file).unlink() if old is None else edit(suite, file, new, old)
    assert "the option pythonwarnings changed" in listed(suite, "-Werror::SyntaxWarning")["c"]


def test_variables_count_unless_they_are_a_sessions_and_nobody_reads_them(suite):
    suite.configure("outlast_ignore_variables = NOISE_*")
    suite.tests("def test_a(): os.getenv('GITHUB_REF')", "test_a.py")
    suite.tests("def test_b(): dict(os.environ)", "test_b.py")
    assert suite.pytest(WHY, ONE).code == 0
    suite.env |= {"GITHUB_REF": "new", "GITHUB_RUN_ID": "7", "NOISE_A": "1"}
    assert listed(suite) == {"a": "$GITHUB_REF changed"}
    suite.env["OMP_NUM_THREADS"] = "3"
    assert listed(suite)["b"] == "$OMP_NUM_THREADS changed"


def test_a_fresh_checkout_elsewhere_reuses_skips_and_warnings_too(suite, tmp_path):
    write_cases(
        suite, {name: CASES[name] for name in ("data", "listing", "late")} | {"script": UNSEEN["script"]}
    )
    suite.tests(
        """
        import warnings
        def test_skip(): pytest.skip("not here")
        def test_warn(record_property, tmp_path):
            record_property("speed", 7); warnings.warn("old")
            (tmp_path / "a").write_text(""); open("made.txt", "w").close(); open("made.txt").close()
        @pytest.mark.xfail
        def test_xfail(): assert 0
        """
    )
    with contextlib.closing(Suite(tmp_path / "elsewhere")) as fresh:
        shutil.copytree(suite.root, fresh.root, dirs_exist_ok=True)
        fresh.env |= {name: suite.env[name] for name in ("PYTHONPATH", "PYTEST_PLUGINS", "PYTEST_ADDOPTS")}
        first = suite.pytest(WHY, TWO, "-rs")
        shutil.copytree(suite.root / ".pytest_cache", fresh.root / ".pytest_cache")
        shutil.rmtree(suite.root)
        second = fresh.pytest(WHY, TWO, "-rs")
        assert (second.code, reasons(second), totals(second)) == (0, {}, totals(first))
        assert "SKIPPED [1] test_it.py:3: not here" in second.out
        assert 'name="speed" value="7"' in fresh.text_of("test_warn")


def test_what_cannot_be_trusted_runs_again(suite):
    suite.configure("outlast_retries = 1", "outlast_ignore_paths = scratch")
    outside = suite.write("../outside/table.bin", "1")
    suite.write("scratch/note", "1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for name, text in {
            "flaky": "def test_flaky(): assert not os.path.exists('scratch/note') or os.remove('scratch/note')",
            "always": "@pytest.mark.outlast(always=True)\ndef test_always(): pass\ndef test_beside(): pass",
            "network": f"def test_network(): socket.create_connection({server.getsockname()}).close()",
            "served": "def test_served():\n    with socket.create_server(('127.0.0.1', 0)) as own:\n"
            "        socket.create_connection(own.getsockname()).close()",
            "saved": "def test_saved(): open('n.txt').close(); os.system('echo 2 > n.txt')",
            "declared": f"@pytest.mark.outlast(inputs=['{outside.parent}/*.bin'])\ndef test_declared(): pass",
            "polluter": "state = []\ndef test_polluter(): state.append(1)\n"
            "@pytest.mark.outlast(retries=0)\ndef test_victim(): assert not state",
            "group": "@pytest.mark.outlast(group='g')\ndef test_member(): pass",
            "group2": "@pytest.mark.outlast(group='g', always=True)\ndef test_other_member(): pass",
        }.items():
            suite.tests(f"import socket\n{text}", f"test_{name}.py")
        suite.write("n.txt", "1")
        assert suite.pytest(WHY, ONE).code == 1
        outside.with_name("new.bin").touch()
        found = reasons(suite.pytest(WHY, ONE))
    assert suite.unusual() == {"test_victim": "failure"}
    assert reused(suite) == {"test_beside", "test_served"}
    assert "n.txt changed during the run" in found["saved"]
    assert "talks to 127.0.0.1" in found["network"]


@pytest.mark.parametrize(
    ("conftest", "flags", "words"),
    [
        ("", ["-p", "pytest_cov", "--cov=."], "every test runs, since coverage is being measured"),
        (
            "seen = []\ndef pytest_runtest_call(item): seen.append(item.name)\n"
            "def pytest_sessionfinish(): open('seen.txt', 'w').write(str(seen))",
            [],
            "seen.txt is saved from",
        ),
        ("def pytest_outlast_worker_finish(): raise OSError", [], "an error that belongs to no test"),
    ],
)
def test_what_needs_every_test_gets_every_test(suite, conftest, flags, words):
    suite.write("conftest.py", conftest)
    suite.tests("def test_a(): pass")
    first, second = (suite.pytest(WHY, ONE, *flags) for _ in range(2))
    assert (second.code, reused(suite)) == (first.code, set())
    assert words in second.out


def test_replacing_os_stat_upsets_neither_the_suite_nor_a_rehearsal(suite):
    suite.write(
        "conftest.py",
        """
        import os, random
        def pytest_addoption(parser): parser.addoption("--unused-seed", default=random.random())
        def pytest_sessionfinish():
            open("made", "w").close(); assert os.path.exists("made")
            os.remove("made"); assert not os.path.exists("made")
        """,
    )
    suite.tests("""
        import pickle
        def test_it():
            assert pickle.loads(pickle.dumps(os.stat)) is os.stat and os.stat in os.supports_dir_fd
            assert type("Holder", (), {"stat": os.stat})().stat(path=".")
    """)
    assert [suite.pytest(WHY, ONE).code for _ in range(2)] == [0, 0] and reused(suite) == {"test_it"}


def test_a_damaged_ledger_costs_a_notice(suite):
    suite.tests("def test_a(): pass")
    assert suite.pytest(WHY, ONE).code == 0
    ledger = suite.root / ".pytest_cache/d/outlast/results.sqlite"
    with contextlib.closing(sqlite3.connect(ledger)) as connection, connection:
        connection.execute("UPDATE start_ups SET data = x'00'")
    assert set(listed(suite)) == {"a"}
    ledger.write_bytes(b"no database" * 100)
    ran = suite.pytest(WHY, ONE)
    assert (ran.code, reused(suite)) == (0, set())
    assert "results are not being kept" in ran.out


def test_machines_and_shards_share_one_ledger(suite):
    write_cases(suite, {name: CASES[name] for name in ("plain", "data")})
    machines = [WHY, *remotes("a"), "--outlast-remote=env MACHINE=a"]
    assert {suite.pytest(*machines, f"--outlast-shard={part}/2").code for part in (1, 2)} == {0}
    edit(suite, *CASES["plain"][1])
    ran = suite.pytest(*machines)
    assert (ran.code, reasons(ran)) == (1, {"plain": "lib.py: `plain` changed"})
    assert reused(suite) == {"test_data", "test_bystander"}


def test_a_test_of_several_ranks_depends_on_what_any_of_them_runs(suite):
    write_cases(suite, {})
    suite.tests(
        "import lib\n@pytest.mark.outlast(ranks=2)\ndef test_ranks(): os.environ['RANK'] == '0' or lib.plain()"
    )
    assert suite.pytest(WHY, TWO).code == 0
    assert listed(suite) == {}
    edit(suite, *CASES["plain"][1])
    assert listed(suite) == {"ranks": "lib.py: `plain` changed"}


def test_a_conftest_file_whose_bytecode_names_another_folder_still_counts(suite, tmp_path):
    write_cases(suite, {"fixture": CASES["fixture"]})
    assert suite.pytest().code == 0
    with contextlib.closing(Suite(tmp_path / "moved")) as moved:
        shutil.copytree(suite.root, moved.root, dirs_exist_ok=True)
        assert moved.pytest(WHY, ONE).code == 0
        edit(moved, *CASES["fixture"][1])
        assert moved.pytest(WHY, ONE).code == 1
