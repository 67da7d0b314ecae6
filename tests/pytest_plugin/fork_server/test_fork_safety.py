"""A fork is made only where it shares and loses nothing, and the suite cannot tell that anybody has looked."""

import pytest

from pytest_plugin.support import ONE, STARTS, TWO, totals


@pytest.mark.parametrize(
    ("made", "check", "why"),
    [
        (
            "build = subprocess.Popen(['false'])",
            "build.wait() == 1",
            "a child process was started by test_it.py",
        ),
        (
            "build = subprocess.Popen(['false']); os.waitid(os.P_PID, build.pid, os.WEXITED | os.WNOWAIT)",
            "build.wait() == 1",
            "a child process was started",
        ),
        (
            "import mmap; memory = mmap.mmap(-1, 1)",
            "memory.read(1) == b'\\0' and not memory.seek(0)",
            "shared memory",
        ),
        ("counter = os.eventfd(0)", "not os.eventfd_write(counter, 1)", "[eventfd] was opened"),
        (
            "import tempfile; scratch = tempfile.TemporaryFile()",
            "not scratch.read()",
            "both reading and writing",
        ),
        ("N = os.environ.get('PYTEST_XDIST_WORKER_COUNT')", "N == '1'", "reads PYTEST_XDIST_WORKER_COUNT"),
        ("NAME = os.environ.get('PYTEST_XDIST_WORKER')", "NAME == worker_id", "reads PYTEST_XDIST_WORKER "),
    ],
    ids=["child", "ended child", "memory", "event", "unnamed file", "count", "name"],
)
def test_what_prevents_a_fork(suite, made, check, why):
    suite.tests(f"{made}\ndef test_it(worker_id): assert {check}")
    ran = suite.pytest(ONE)
    assert ran.code == 0 and "preloaded because" in ran.out and why in ran.out


@pytest.mark.parametrize(
    "made",
    [
        "subprocess.run(['true'])",
        "kept = open(os.devnull, 'r+b'), open('/dev/urandom', 'rb'), open('log', 'a+'), os.open('.', os.O_RDONLY)",
        "import mmap; file = open(__file__); kept = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)",
        "import fcntl; fcntl.flock(os.open('lock', os.O_RDWR | os.O_CREAT), fcntl.LOCK_EX)",
    ],
    ids=["child that was waited for", "harmless descriptors", "memory that is only read", "lock"],
)
def test_what_does_not(suite, made):
    suite.tests(f"{made}\ndef test_it(): pass")
    assert "1 worker, forked\n" in suite.pytest(ONE).out


def test_a_dead_workers_lock_holds_nobody(suite):
    suite.tests("""
        import multiprocessing
        lock = multiprocessing.Lock()
        def test_dies():
            with lock: os._exit(3)
        def test_later(): assert lock.acquire(block=False)
    """)
    assert totals(suite.pytest(ONE)) == "1 failed, 1 passed"


@STARTS
def test_the_standard_library_and_the_environment_are_the_suites_own(suite, start):
    suite.tests("""
        import importlib.machinery, tempfile
        def foreign():
            holders = (os, tempfile, time, subprocess, importlib.machinery.SourceFileLoader)
            homes = (getattr(each, "__module__", None) for holder in holders for each in vars(holder).values())
            return [home for home in homes if str(home).startswith("outlast") and "worker_checks" not in home]
        AT_IMPORT = foreign()
        def test_it():
            assert not AT_IMPORT + foreign() and type(os.environ).__module__ == "os"
            spy.log("variables", [name for name in os.environ if "PYTEST" not in name and "OUTLAST" not in name])
    """)
    suite.pytest()
    (plain,) = suite.values("variables")
    assert suite.pytest(ONE, start).code == 0
    assert set(suite.values("variables")[0]) - {"PYTHONHASHSEED"} == set(plain)


GENERATORS = {
    "random": ("import random", "random.seed(1)", "random.random()"),
    "numpy": ("import numpy.random", "numpy.random.seed(1)", "numpy.random.rand()"),
    "torch": ("import torch", "torch.manual_seed(2**40)", "torch.rand(1).item()"),
}


@pytest.mark.parametrize("start", ["fork", "preload"])
@pytest.mark.parametrize("seeded", [True, False])
@pytest.mark.parametrize("library", GENERATORS)
def test_a_retry_draws_the_same_numbers_only_after_a_seed(suite, library, seeded, start):
    pytest.importorskip(library)
    importing, seeding, drawing = GENERATORS[library]
    suite.tests(
        f"{importing}; {drawing}\n{seeding if seeded else ''}\ndef test_it(): spy.log('drew', {drawing}); assert 0"
    )
    suite.pytest(TWO, "--outlast-retries=2", f"--outlast-start={start}")
    assert len(set(suite.values("drew"))) == (1 if seeded else 3)
