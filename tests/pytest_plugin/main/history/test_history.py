"""What a run learns from the ledger, and resuming."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from campaign.support import GIT
from harness import wait_until
from outlast._ledger import history
from outlast._ledger.history import History
from pytest_plugin.support import ONE, TWO, totals

STATE = "--outlast-state=state"


def attempts(suite):
    if not (suite.root / "state" / history.FILE_NAME).exists():
        return []
    ledger = History(suite.root / "state", write=False)
    with closing(ledger.connection):
        return [attempt for run in ledger.runs() for attempt in ledger.attempts(run.id)]


def test_every_attempt_is_on_record(suite):
    suite.tests("""
        def test_hungry(): data = b"x" * 80_000_000; time.sleep(0.05)
        def test_skips(): pytest.skip()
        def test_wobbles():
            if spy.nth("w") == 1: os._exit(3)
    """)
    suite.pytest(ONE, STATE, "--outlast-retries=1")
    rows = attempts(suite)
    assert [(row.test[17:], row.outcome, row.number, row.worker, row.place) for row in rows] == [
        ("hungry", "passed", 1, 1, 0),
        ("skips", "skipped", 1, 1, 1),
        ("wobbles", "lost", 1, 1, 2),
        ("wobbles", "passed", 2, 2, 0),
    ]
    assert 75e6 < rows[0].peak < 90e6 and rows[0].seconds >= 0.05 and "exit status 3" in rows[2].reason


@pytest.fixture
def uneven(suite):
    suite.tests(
        "@pytest.mark.parametrize('i', range(6))\ndef test_quick(i): spy.log('ran', f'a{i}')", "test_a.py"
    )
    suite.tests(
        """
        def test_quick(): spy.log("ran", "b")
        @pytest.mark.parametrize("i", range(2))
        def test_slow(i): spy.log("ran", f"slow{i}"); time.sleep(0.6)
    """,
        "test_b.py",
    )
    suite.pytest(TWO)


def test_the_slowest_tests_start_first_in_different_workers(suite, uneven):
    suite.pytest(TWO)
    assert sorted(worker[0] for worker in suite.by_worker("ran")) == ["slow0", "slow1"]


@pytest.mark.parametrize(
    "flags", [[ONE], [TWO, "--ff"], [TWO, "test_a.py::test_quick", "test_b.py"], [TWO, "-pswap"]]
)
def test_a_chosen_order_stands(suite, uneven, flags):
    suite.write(
        "swap.py", "def pytest_collection_modifyitems(items): items[1], items[2] = items[2], items[1]"
    )
    suite.pytest(*flags)
    assert "a0" in [worker[0] for worker in suite.by_worker("ran")]


def test_what_failed_starts_first_and_takes_its_module_along(suite):
    for name in "abc":
        suite.tests(
            f"""
            @pytest.mark.parametrize("i", range(8))
            def test_it(i): spy.log("ran", f"{name}{{i}}"); spy.meet("both", 2); assert ("{name}", i) != ("c", 5)
        """,
            f"test_{name}.py",
        )
    for _ in range(2):
        suite.pytest(TWO, "--outlast-recycle=never")
    assert all(worker[0].startswith("c") for worker in suite.by_worker("ran"))
    assert "c5" in [worker[0] for worker in suite.by_worker("ran")]


def test_memory_needs_are_learned(suite):
    suite.tests("""
        @pytest.mark.parametrize("name", ["big1", "big2", "small"])
        def test_it(name):
            with spy.busy(name):
                data = b"x" * (100_000_000 * ("big" in name)); spy.meet("two", 2); time.sleep(0.3)
    """)
    for _ in range(2):
        assert suite.pytest("--outlast-jobs=3", "--outlast-resource=memory=150MB").code == 0
    assert suite.together() and ("big1", "big2") not in suite.together()


@pytest.mark.parametrize("trouble", ["damaged", "newer", "locked", "not a folder"])
def test_trouble_with_the_ledger_changes_no_result(suite, trouble):
    suite.tests("def test_good(): pass\ndef test_bad(): assert 0")
    suite.pytest(STATE)
    path = suite.root / "state" / history.FILE_NAME
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        if trouble == "damaged":
            path.write_bytes(b"rubbish" * 999)
        other.execute({"newer": "PRAGMA user_version = 99", "locked": "BEGIN EXCLUSIVE"}.get(trouble, ""))
        before = path.stat().st_mtime_ns
        ran = suite.pytest(
            f"{STATE}/{history.FILE_NAME}" if trouble == "not a folder" else STATE, "--outlast-resume"
        )
    assert ran.code == 1 and totals(ran) == "1 failed, 1 passed" and "history is not being kept" in ran.out
    assert path.stat().st_mtime_ns == before


def test_runs_may_share_a_ledger(suite):
    suite.tests("@pytest.mark.parametrize('i', range(50))\ndef test_it(i): spy.hold()")
    suite.write("hold")
    runs = [suite.start_pytest(ONE, STATE, "--outlast-resume") for _ in range(3)]
    wait_until(lambda: len(suite.logged("holding")) == 3)
    suite.release()
    assert [totals(suite.finish(run)) for run in runs] == ["50 passed"] * 3 and len(attempts(suite)) == 150


def test_history_is_bounded(tmp_path):
    ledger = History(tmp_path, write=True)
    ledger.connection.execute("PRAGMA synchronous = OFF")
    for _ in range(history.MOST_RUNS + 5):
        run = ledger.begin_run(0, 1, "", "")
        ledger.add(
            run,
            [history.AttemptRow(0, "t", 1, True, "passed", None, False, 0, 1, 0, 0, 0, 0)],
            [(0, b"")],
            [("s", "")],
        )
        ledger.end_run(run, 1, True, {})
    assert len(ledger.runs()) == history.MOST_RUNS and not ledger.attempts(1) and not ledger.saved(run)
    ledger.connection.close()


RESUMABLE = """
    import warnings
    from importlib import util
    def test_plain():
        spy.log("ran", "plain")
        spec = util.spec_from_file_location("by_path", "by_path.py")
        spec.loader.exec_module(util.module_from_spec(spec))
    def test_rich(record_property): import late; record_property("n", 1); warnings.warn("heard " + "again")
    @pytest.mark.outlast(retries=0)
    def test_fails(): spy.log("ran", "fails"); assert 0, "still " + "shown"
    def test_awaits_retry(): spy.log("ran", "awaits"); assert not os.path.exists("hold")
    def test_held(): spy.log("ran", "held"); spy.hold()
"""


@pytest.fixture
def cut_short(suite, request):
    suite.tests(RESUMABLE)
    suite.write("late.py", "VALUE = 1")
    suite.write("by_path.py")
    process = suite.start_held(ONE, STATE, "--outlast-retries=1")
    wait_until(lambda: len(attempts(suite)) == 4)
    getattr(process, getattr(request, "param", "kill"))()
    suite.finish(process)
    suite.release()
    return lambda *more: suite.pytest(ONE, STATE, "--outlast-retries=1", *more)


@pytest.mark.parametrize("cut_short", ["kill", "terminate"], indirect=True)
def test_a_resumed_run_reports_the_whole_suite(suite, cut_short):
    suite.write("late.py", "VALUE = 1")  # as a fresh checkout would
    ran = cut_short("--outlast-resume")
    assert suite.values("ran") == ["held", "awaits"] and "FLAKY test_it.py::test_awaits_retry" in ran.out
    assert ran.code == 1 and totals(ran) == "1 failed, 4 passed, 2 warnings" and len(suite.results()) == 5
    assert "still shown" in ran.out and "heard again" in ran.out and 'name="n"' in suite.text_of("test_rich")
    assert "no run was cut short" in cut_short("--outlast-resume").out and len(suite.values("ran")) == 4


@pytest.mark.parametrize("cut_short", ["terminate"], indirect=True)
def test_a_start_that_is_killed_at_import_takes_nothing_from_the_run_to_resume(suite, cut_short):
    suite.write("conftest.py", "import os; os.kill(os.getpid(), 9)")
    assert cut_short("--outlast-resume").code == -9
    suite.close()  # which waits for the watchdog
    (suite.root / "conftest.py").unlink()
    assert "resuming: 3 of 5 tests had finished" in cut_short("--outlast-resume").out


@pytest.mark.parametrize(
    "changed", ["late.py", "by_path.py", "spy.py", "pytest.ini", "arguments", "collected tests"]
)
def test_a_change_runs_everything(suite, cut_short, changed):
    if "." in changed:
        suite.write(changed, suite.read(changed) + "\n# edited")
    elif changed == "collected tests":
        suite.write("test_new.py", "def test_new(): pass")
    ran = cut_short("--outlast-resume", *["-v"] * (changed == "arguments"))
    assert f"{changed} ha" in ran.out and "running everything" in ran.out and "plain" in suite.values("ran")


def test_a_change_that_is_no_import_runs_everything_too(suite):
    suite.tests("""
        def test_uses():
            spy.log("ran"); open("read.txt").close(); os.path.exists("sought.txt"); os.system("cat unseen.txt")
        def test_held(): spy.hold()
    """)
    for name in ("read.txt", "sought.txt", "unseen.txt"):
        suite.write(name)
    flags = [ONE, STATE, "--outlast-resume"]
    process = suite.start_held(*flags)
    wait_until(lambda: attempts(suite))
    process.kill()
    suite.finish(process)
    suite.release()
    before, environment = suite.root.with_name("before"), dict(suite.env)
    shutil.copytree(suite.root, before)
    for change, words in [
        (lambda: suite.write("unseen.txt", "1"), "unseen.txt has changed"),
        (lambda: (suite.root / "unseen.txt").unlink(), "unseen.txt has changed"),
        (lambda: (suite.root / "sought.txt").unlink(), "sought.txt has changed"),
        (lambda: suite.write("new.txt"), "new.txt has changed"),
        (lambda: suite.env.update(BACKEND="1"), "$BACKEND has changed"),
        (lambda: suite.env.update(SLURM_JOB_ID="2"), "resuming: 1 of 2"),
    ]:
        shutil.rmtree(suite.root)
        shutil.copytree(before, suite.root, copy_function=shutil.copyfile)  # a fresh checkout
        suite.env = dict(environment)
        change()
        assert words in suite.pytest(*flags).out


def test_without_the_flag_nothing_is_skipped(suite, cut_short):
    cut_short()
    assert len(suite.values("ran")) == 4


@pytest.mark.parametrize(
    ("conftest", "flags", "words"),
    [
        ("def pytest_outlast_worker_finish(): assert not spy.logged('first')", [], "outside its tests"),
        ("", ["--outlast-runner-prefix=env"], "no verdict"),
    ],
)
def test_resuming_loses_no_error_that_belongs_to_no_test(suite, conftest, flags, words):
    suite.write("conftest.py", f"import spy\n{conftest}")
    suite.tests("def test_first(): spy.log('first')\ndef test_held(): spy.hold()")
    flags = [ONE, STATE, "--outlast-batch-size=1", "--outlast-resume", *flags]
    process = suite.start_held(*flags)
    wait_until(lambda: attempts(suite))
    process.kill()
    suite.finish(process)
    suite.release()
    ran = suite.pytest(*flags)
    assert words in ran.out and suite.logged("first") and ran.code == bool(conftest)


@pytest.mark.parametrize("version", range(1, len(history.FORMAT.steps) + 1))
def test_a_ledger_of_every_released_format_opens_whole(suite, version):
    (suite.root / "state").mkdir()
    shutil.copy(
        Path(__file__).parent / f"ledgers/format-{version}.sqlite", suite.root / "state/history.sqlite"
    )
    suite.outlast("report", "--state=state", "--html=site", "--markdown=summary.md")
    assert "1 passed, 1 flaky, 1 crashed, 1 skipped" in suite.read("summary.md")
    assert "test_it.py::test_polluted  100%, 1 of 1 run" in suite.outlast("flaky", "--state=state").out
    suite.tests("def test_new(): pass")
    assert "history is not" not in suite.pytest(ONE, STATE).out
    ledger = history.History(suite.root / "state", write=False)
    new, old = ledger.runs()
    assert (new.attempts, old.attempts, old.tests, old.whole) == (1, 6, 4, True)
    outcomes = [row.outcome for row in ledger.attempts(old.id)]
    assert outcomes == ["passed", "failed", "lost", "skipped", "passed", "lost"]
    results = [row.result for row in ledger.attempts(old.id)]
    assert results == ["passed", "failed", "crashed", "skipped", "flaky", "crashed"]
    assert (old.exit_status, new.exit_status) == (1, 0)
    assert ledger.causes(old.id)["test_it.py::test_polluted"][:2] == ("polluted", "test_it.py::test_slow")
    assert {(row.vram, row.machine) for row in ledger.attempts(old.id)} == {(None, None)}
    assert ledger.known()["test_it.py::test_slow"].seconds > 0
    ledger.connection.close()


def test_the_results_and_exit_statuses_of_format_3_are_filled_in(tmp_path):
    """Its runs: a flaky and a quarantined test; a failure whose retry skipped; an interrupt; a kill."""
    shutil.copy(Path(__file__).parent / "ledgers/format-3-results.sqlite", tmp_path / "history.sqlite")
    for write in (False, True):
        ledger = History(tmp_path, write=write)
        with closing(ledger.connection):
            found = [
                (run.exit_status, [row.result for row in ledger.attempts(run.id)]) for run in ledger.runs()
            ]
        assert found[::-1] == [
            (0, ["failed", "quarantined", "flaky", "quarantined"]),
            (1, ["failed", None]),
            (2, ["cancelled"]),
            (None, []),
        ]


def test_a_run_that_an_earlier_release_left_unfinished_is_done_again(suite):
    (suite.root / "state").mkdir()
    path = suite.root / "state/history.sqlite"
    shutil.copy(Path(__file__).parent / "ledgers/format-3-results.sqlite", path)
    suite.tests("def test_it(): pass")
    suite.pytest(ONE, STATE)
    with closing(sqlite3.connect(path)) as ledger, ledger:
        ledger.execute("UPDATE runs SET arguments = (SELECT arguments FROM runs WHERE id = 5) WHERE id = 4")
        ledger.execute("UPDATE runs SET arguments = '' WHERE id = 5")
    out = suite.pytest(ONE, STATE, "--outlast-resume").out
    assert "outlast's version has changed since the run that was cut short" in out and "1 passed" in out


def test_a_run_that_fails_in_collection_is_on_record(suite):
    suite.tests("def test_it(): pass")
    suite.write("test_broken.py", "import nowhere")
    assert suite.pytest(ONE, STATE).code == 2
    ledger = History(suite.root / "state", write=False)
    with closing(ledger.connection):
        assert [(run.tests, run.attempts, run.errors) for run in ledger.runs()] == [(1, 0, 1)]


def test_a_run_records_its_checkout_whether_its_tests_were_picked_and_why_one_was_skipped(suite):
    suite.tests("""
        def test_skips(): pytest.skip("no device")
        @pytest.mark.xfail(reason="a known bug")
        def test_xfails(): assert False
    """)
    names = ("GITHUB_", "CI_", "CHANGE_", "BRANCH_")
    suite.env = {name: value for name, value in suite.env.items() if not name.startswith(names)} | GIT
    script = "git init -qb trunk; git add test_it.py; git commit -qm 'The subject'; git rev-parse HEAD"
    commit = suite.run("sh", "-ec", script).out.strip()
    suite.pytest(ONE, STATE)
    suite.write("test_it.py", suite.read("test_it.py") + "\n# edited")
    suite.env |= {"GITHUB_HEAD_REF": "topic", "GITHUB_BASE_REF": "trunk"}
    suite.pytest(ONE, STATE, "test_it.py::test_skips")
    ledger = History(suite.root / "state", write=False)
    with closing(ledger.connection):
        assert [(*ledger.checkout(run.id), run.picked) for run in ledger.runs()] == [
            (commit, "The subject", "topic", "trunk", True, True),
            (commit, "The subject", "trunk", None, False, False),
        ]
        assert [row.reason for row in ledger.attempts(1)] == ["no device", "expected to fail: a known bug"]
