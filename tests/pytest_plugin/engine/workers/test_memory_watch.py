from contextlib import closing

from outlast._ledger.history import History
from pytest_plugin.support import ONE

CHILD = """
    def child():
        code = "import sys; data = b'x' * 60_000_000; print(flush=True); sys.stdin.read()"
        process = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        process.stdout.readline()
        return process
    kept = []
"""


def test_a_tests_peak_has_its_children_but_nothing_that_they_inherit(suite):
    suite.tests(
        CHILD
        + """
    ballast = b"x" * 100_000_000
    def test_two():
        with child(), child(): time.sleep(0.7)
    def test_fork():
        if not (pid := os.fork()): data = b"x" * 60_000_000; time.sleep(0.7); os._exit(0)
        os.waitpid(pid, 0)
    def test_leaves_one(): kept.append(child()); time.sleep(0.7)
    def test_later(): time.sleep(0.4); kept[0].communicate()
    """
    )
    assert suite.pytest(ONE, "--outlast-state=state").code == 0
    ledger = History(suite.root / "state", write=False)
    with closing(ledger.connection):
        assert [round(row.peak / 62e6) for row in ledger.attempts(1)] == [2, 1, 1, 0]


def test_only_children_that_outlast_a_test_count_as_growth(suite):
    suite.tests(
        CHILD
        + """
    def test_ends_it():
        spy.log("ran", 1)
        with child(): time.sleep(0.7)
    def test_leaves_it(): spy.log("ran", 2); kept.append(child()); time.sleep(0.7)
    def test_later(): spy.log("ran", 3)
    """
    )
    ran = suite.pytest(ONE, "--outlast-max-rss=40MB")
    assert suite.by_worker("ran") == [[1, 2], [3]] and "for growing too large" in ran.out
