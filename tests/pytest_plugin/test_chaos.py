"""Seeded faults at random moments. CHAOS_FAULTS sets how many, and CHAOS_SEED which."""

import contextlib
import itertools
import math
import os
import random
import shutil
import signal
import time
from collections import Counter

import psutil
import pytest

from harness import children, wait_until
from outlast._ledger.history import History
from pytest_plugin import machines

FAULTS = int(os.environ.get("CHAOS_FAULTS", "40"))
SEED = int(os.environ.get("CHAOS_SEED", "1"))
AT_ONCE = min(FAULTS, 100)  # faults in one test
TESTS, RANKED = 120, 4
OF_RANKS = {f"test_ranks[{i}]" for i in range(RANKED)}
ALL = {*(f"test_it[{i}]" for i in range(TESTS)), *OF_RANKS}
NAMES = "abcd"

LIB = "def version(): return {}"
SUITE = f"""
    @pytest.fixture(scope="module", autouse=True)
    def wide(): time.sleep(0.005); yield; time.sleep(0.005)

    def marks(i):
        return pytest.mark.outlast(serial=i % 29 == 0, fresh=i % 17 == 0, group=i // 4 if i < 12 else None)

    def meet_the_other_ranks():
        "Like a collective, it waits for ever for a rank that never comes."
        import socket
        address = "127.0.0.1", int(os.environ["MASTER_PORT"])
        if os.environ["RANK"] == "0":
            with socket.create_server(address) as server:
                for peer in [server.accept()[0] for _ in range(int(os.environ["WORLD_SIZE"]) - 1)]:
                    peer.sendall(b".")
                    peer.close()
            return
        while (peer := socket.socket()).connect_ex(address): time.sleep(0.005)
        assert peer.recv(1)

    def of_ranks(i):
        is_mpi = i == 0 and "CHAOS_MPI" in os.environ
        return pytest.mark.outlast(ranks=2 + i % 2, launcher="mpi" if is_mpi else "torchrun", timeout=0)

    @pytest.mark.parametrize("i", [pytest.param(i, marks=of_ranks(i)) for i in range({RANKED})])
    def test_ranks(i):
        meet_the_other_ranks()
        time.sleep(0.03 * int(os.environ["RANK"]))
        assert __import__("lib").version()
        spy.log("rank passed", [f"test_ranks[{{i}}]", os.environ["MASTER_PORT"], os.environ["WORLD_SIZE"]])

    @pytest.mark.parametrize("i", [pytest.param(i, marks=marks(i)) for i in range({TESTS})])
    def test_it(i):
        if i % 13 == 0: subprocess.Popen(["sleep", "600"], start_new_session=True)
        if i % 7 == 0: print("x" * 100_000)
        time.sleep(0.002 * (i % 20))
        assert i % 20 != 3 and __import__("lib").version()
        spy.log("passed", f"test_it[{{i}}]")
"""
SHARES = (42, 7, 1)  # of the faults: workers, the fork server, the main process
SIGNALS = [signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGSEGV, signal.SIGSTOP, signal.SIGINT]


def strike(main, kind, chance):
    """Returns whether a process was hit."""
    with contextlib.suppress(psutil.Error):
        servers = children(main)
        workers = [worker for server in servers for worker in children(server)]
        launchers = [worker for worker in workers if worker.name().startswith("mpiexec")]
        workers += [below for launcher in launchers for below in children(launcher, recursive=True)]
        victims = [workers, servers, [main]][kind]
        if not servers or not victims:
            return False
        if victims == [main] and chance.random() < 0.3:
            print(f"{time.monotonic():.3f} SIGKILL to the main process and the fork server")
            machines.send([main, *servers], signal.SIGSTOP, signal.SIGKILL)
            return True
        victim, number = chance.choice(victims), chance.choice(SIGNALS)
        if number == signal.SIGINT and chance.random() < 0.8:  # it ends the run, even in a worker
            number = signal.SIGKILL
        role = "main" if victim == main else "fork server" if victim in servers else f"worker {victim.name()}"
        print(f"{time.monotonic():.3f} {number.name} to the {role}, pid {victim.pid} of {main.pid}")
        victim.send_signal(number)
        # A stopped fork server may be left so, while there is a main process. The long pause outlasts a timeout.
        if number == signal.SIGSTOP and (victim.ppid() != main.pid or chance.random() < 0.8):
            time.sleep(chance.uniform(0, 0.1) if chance.random() < 0.9 else 1.3)
            victim.send_signal(signal.SIGCONT)
        return True
    return False


def is_sleep(process):
    with contextlib.suppress(psutil.Error):
        return process.cmdline() == ["sleep", "600"]


def really_passed(suite):
    """The tests that have got to their end, in all their ranks at once."""
    ranks = Counter(map(tuple, suite.values("rank passed")))
    return {
        *suite.values("passed"),
        *(name for (name, _, size), count in ranks.items() if count >= int(size)),
    }


@pytest.mark.parametrize("index", range(math.ceil(FAULTS / AT_ONCE)))
def test_chaos(suite, index):
    withstand(suite, index, AT_ONCE, ALL)


@pytest.mark.parametrize("index", range(math.ceil(FAULTS / AT_ONCE / 4)))
def test_chaos_of_ranks(suite, index):
    """Beside other tests, those of several ranks come last and get few of the faults."""
    withstand(suite, index, AT_ONCE / 2, OF_RANKS, "-k", "test_ranks")


def withstand(suite, index, most_faults, names, *selection):
    suite.tests(SUITE)
    suite.env["TMPDIR"] = str(suite.write("tmp/made").parent)
    chance, faults = random.Random(f"{SEED} {index}"), 0
    kind = 0
    if shutil.which("mpiexec"):
        suite.env["CHAOS_MPI"] = "1"
    while faults < most_faults:
        suite.write("lib.py", LIB.format(faults + chance.random()))  # so that no earlier pass holds
        flags = [
            chance.choice(["--outlast", "--outlast-affected"]),
            f"--outlast-jobs={chance.choice([1, 2, 4])}",
            f"--outlast-retries={chance.choice([0, 1])}",
            f"--outlast-recycle={chance.choice(['failure', 'never'])}",
            f"--outlast-start={chance.choices(['fork', 'preload', 'spawn'], [7, 2, 1])[0]}",
            *("--outlast-timeout=1", "--outlast-resume", "--outlast-state=state", "--tb=no"),
        ]
        print(*flags)
        passed, code = set(), None
        # As a script that restarts the run would, until it gets to the end.
        while code not in (0, 1):
            process = suite.start_pytest(*flags, *selection)
            main = psutil.Process(process.pid)
            while process.poll() is None and faults < most_faults:
                time.sleep(chance.expovariate(30))
                if strike(main, kind, chance):
                    faults, kind = faults + 1, chance.choices(range(3), SHARES)[0]
            ran = suite.finish(process)
            # If the two died together, what tests have started is left to the next run that gets as far as workers.
            wait_until(lambda: ran.code != 1 or not suite.leftovers(), 5)  # noqa: B023
            wait_until(lambda: all(map(is_sleep, suite.leftovers())), 5)
            passed |= really_passed(suite)
            code = 2 if "no worker gets as far" in ran.out else ran.code
            assert code in (1, 2) or -code in SIGNALS or (code == 0 and passed == names), ran
            assert "INTERNALERROR" not in ran.out, ran
            if (suite.root / "state/history.sqlite").exists():
                with contextlib.closing(History(suite.root / "state", write=False).connection) as ledger:
                    assert ledger.execute("PRAGMA integrity_check").fetchall() == [("ok",)]

        # A test that fails and then dies in its teardown has two testcases, as under plain pytest.
        cases = [case for case in suite.junit().iter("testcase") if case.get("classname") != "outlast"]
        counts = Counter(case.get("name") for case in cases)
        good = {case.get("name") for case in cases if case.find("failure") is case.find("error") is None}
        assert set(counts) == names, ran
        assert good <= passed and all(counts[name] == 1 for name in good), ran
        doubled = [
            case for case in cases if counts[case.get("name")] > 1 and case.find("failure") is not None
        ]
        assert len(cases) - len(doubled) == len(names), ran


def strike_a_machine(suite, chance):
    """Returns whether one was hit. It spares the first, and no test is at fault, so no test may fail."""
    name = chance.choice(NAMES[1:])
    if len(found := machines.processes_on(suite, name)) < 3:
        return False
    how = chance.choice(["power", "silence", "SIGKILL", "SIGTERM", "supervisor", "agent", "pause"])
    print(f"{time.monotonic():.3f} {how} on {name}")
    if how == "power":
        machines.switch_off(suite, name)
    elif how in ("SIGKILL", "SIGTERM"):
        machines.send(chance.sample(found, len(found)), signal.Signals[how])
    elif how in ("supervisor", "agent"):
        machines.send([found[how == "agent"]], signal.SIGKILL)
    else:
        machines.send(found, signal.SIGSTOP)
        if how == "pause":
            time.sleep(chance.uniform(0, 0.3))
            machines.send(found, signal.SIGCONT)
    return True


@pytest.mark.parametrize("index", range(math.ceil(FAULTS / AT_ONCE / 4)))
def test_chaos_on_machines(suite, index):
    suite.tests(SUITE.replace("if i % 13 == 0", "if False").replace("0.002 *", "0.006 *"))
    suite.write("lib.py", LIB.format(1))
    suite.env["TMPDIR"] = str(suite.root)
    chance, faults = random.Random(f"{SEED} {index}"), 0
    while faults < AT_ONCE / 14:  # each costs a machine's start
        retries = chance.choice([0, 1])
        flags = [f"--outlast-retries={retries}", "-o", "outlast_lost_after=3s", "--tb=short"]
        process = suite.start_pytest(*machines.remotes(NAMES, chance.choice([1, 2])), *flags)
        while process.poll() is None:
            time.sleep(chance.expovariate(2))
            faults += strike_a_machine(suite, chance)
        ran = suite.finish(process)
        wait_until(lambda: not suite.leftovers(), 5)
        assert ran.code == 1 and "INTERNALERROR" not in ran.out and set(suite.results()) == ALL, ran
        # By bad luck, a test may have been on two machines as they were hit.
        unlucky = {name for name in suite.unusual() if "machines are lost" in suite.text_of(name)}
        failing = {f"test_it[{i}]" for i in range(3, TESTS, 20)}
        assert set(suite.unusual()) - unlucky == failing - unlucky and len(unlucky) <= 2, ran
        assert all(
            suite.results()[name] == "failure" + " rerunFailure" * retries for name in failing - unlucky
        ), ran
        assert set(suite.results()) - failing - unlucky <= really_passed(suite), ran


WATCHED = """
    import lib, psutil  # the server preloads the second
    @pytest.mark.parametrize("i", range(10))
    def test_it(i):
        time.sleep(0.02)
        spy.log(f"version {lib.version()}", i)
        assert (i + lib.version()) % 5
"""


def strike_below(watcher, chance):
    """Hits the server, a run or one of the run's processes. Returns whether it did."""
    with contextlib.suppress(psutil.Error, IndexError):
        victim, number = chance.choice(children(watcher, recursive=True)), chance.choice(SIGNALS)
        print(
            f"{time.monotonic():.3f} {number.name} to pid {victim.pid}, below {victim.ppid()} of {watcher.pid}"
        )
        victim.send_signal(number)
        if number == signal.SIGSTOP:
            time.sleep(chance.uniform(0, 0.1))
            victim.resume()
        return True
    return False


@pytest.mark.parametrize("index", range(math.ceil(FAULTS / AT_ONCE / 4)))
def test_chaos_under_watch(suite, index):
    suite.tests(WATCHED)
    suite.env["TMPDIR"] = str(suite.root.parent)
    chance, versions, faults = random.Random(f"{SEED} {index}"), itertools.count(), 0

    def save():
        (suite.root / "lib.py").write_text(LIB.format(version := next(versions)))
        return version

    def strike_during_a_run():
        save()
        time.sleep(chance.uniform(0, 0.6))
        return strike_below(watcher, chance)

    def has_settled_on(version):
        assert process.poll() is None, suite.output(process)
        return suite.logged(f"version {version}") and suite.output(process).endswith("Ctrl-C ends this\n")

    while faults < AT_ONCE / 5:  # each costs a run
        save()
        process = suite.start_pytest(
            "--outlast-watch", "--outlast-jobs=2", "--tb=no", "-o", "outlast_ignore_paths=log.jsonl"
        )
        watcher = psutil.Process(process.pid)
        wait_until(lambda: children(watcher))  # noqa: B023
        for _ in range(2):
            faults += sum(strike_during_a_run() for _ in range(4))
            # Whatever has happened, the next save gets its own results.
            version = save()
            wait_until(lambda: has_settled_on(version))  # noqa: B023
            expected = {f"test_it[{i}]": "" if (i + version) % 5 else "failure" for i in range(10)}
            assert suite.results() == expected, suite.output(process)
        faults += strike_during_a_run()
        process.send_signal(chance.choice([signal.SIGKILL, signal.SIGINT, signal.SIGTERM, signal.SIGHUP]))
        assert "INTERNALERROR" not in suite.finish(process).out, suite.output(process)
        wait_until(lambda: not suite.leftovers(), 15)
