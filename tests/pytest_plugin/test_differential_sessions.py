"""Generated suites whose session does more than run tests end as under plain pytest, and never worse than under xdist.

Each has things that start-up makes, tests that use them and sometimes fail, and code that judges, saves or stops them
at the end. `DIFFERENTIAL_SUITES=2000` makes the long run, and `DIFFERENTIAL_SEED` another.
"""

import os
import re
import shutil
from collections import Counter
from random import Random

import pytest

SUITES = int(os.environ.get("DIFFERENTIAL_SUITES", "6"))
SEED = os.environ.get("DIFFERENTIAL_SEED", "0")
HEAD = """
import array, atexit, collections, json, logging.handlers, multiprocessing, os, pathlib, queue, shutil, socket
import subprocess, sys, tempfile, threading, time, types, weakref, pytest
class Slots: __slots__ = ["rows"]
held, seen = types.SimpleNamespace(), []
"""
# In each: what start-up does, what a test does with its `row`, and the rows so far. `X` is the thing's own name.
STATES = [
    ("X = []", "X.append(row)", "X"),
    ("X = Slots(); X.rows = ()", "X.rows += (row,)", "X.rows"),
    ("X = queue.Queue()", "X.put(row)", "X.queue"),
    ("X = array.array('B')", "X.extend(f'{row} '.encode())", "bytes(X).decode().split()"),
    (
        "X = str(id(held))",
        "os.environ[X] = os.environ.get(X, '') + ' ' + row",
        "os.environ.get(X, '').split()",
    ),
    ("X = threading.local()", "X.rows = [*getattr(X, 'rows', ()), row]", "getattr(X, 'rows', ())"),
    ("X = collections.Counter()", "X[row] += 1", "X.elements()"),
]
# What start-up does, what a test asserts of it, and how the end stops it.
THINGS = [
    (
        "X = threading.Thread(target=(X_stop := threading.Event()).wait, daemon=True); X.start(); X.stop = X_stop",
        "X.is_alive()",
        "X.stop.set(); X.join()",
    ),
    ("X = subprocess.Popen(['sleep', '100'])", "X.poll() is None", "X.terminate(); X.wait()"),
    ("X = subprocess.Popen(['false'])", "X.wait() == 1", "X.wait()"),
    (
        "X = multiprocessing.Value('i')",
        "setattr(X, 'value', os.getpid()) or time.sleep(0.005) or X.value == os.getpid()",
        "pass",
    ),
    ("X = socket.socketpair()", "X[0].send(row.encode()) and X[1].recv(99) == row.encode()", "X[0].close()"),
    ("X = tempfile.mkdtemp(dir='.', prefix='up')", "os.path.isdir(X)", "shutil.rmtree(X)"),
    ("X = tempfile.TemporaryDirectory(dir='.', prefix='up')", "os.path.isdir(X.name)", "pass"),
    ("X = pathlib.Path('up_NAME'); X.touch()", "X.exists()", "X.unlink()"),
    ("X = 'up_NAME'; os.system('touch ' + X)", "os.path.exists(X)", "subprocess.run(['rm', X], check=True)"),
    ("os.remove(tempfile.mkstemp(dir='.', prefix='up')[1])", "True", "pass"),
]
# What start-up does, how a test writes its `row`, and how the end may close it.
FILES = [
    ("X = open('out_NAME', 'w'); print('head', file=X)", "print(row, file=X)", "X.close()"),
    ("X = open('out_NAME', 'a')", "print(row, file=X, flush=True)", "X.close()"),
    ("X = pathlib.Path('out_NAME'); X.write_text('')", "print(row, file=X.open('a'))", "pass"),
    (
        "X = logging.getLogger('NAME'); "
        "X.addHandler(logging.handlers.MemoryHandler(99, target=logging.FileHandler('out_NAME')))",
        "X.warning(row)",
        "X.handlers[0].flush()",
    ),
]
SAVES = [
    "pathlib.Path('out_NAME').write_text(json.dumps(list(ROWS)))",
    "pathlib.Path('out_NAME').write_text(json.dumps({'at': time.time(), 'rows': list(ROWS), 'tests': len(seen)}))",
    "with open('out_NAME', 'a') as file: print('head', *ROWS, sep='\\n', file=file)",
    "pathlib.Path('new_NAME').write_text(' '.join(ROWS)); os.replace('new_NAME', 'out_NAME')",
    "os.makedirs('out_NAME/deep', exist_ok=True); pathlib.Path('out_NAME/deep/rows').write_text(' '.join(ROWS))",
    "[pathlib.Path(f'out_NAME_{row}').write_text(row) for row in ROWS]",
]
STARTS = ("import", "pytest_configure", "pytest_sessionstart")
ENDS = ("loop", "pytest_sessionfinish", "pytest_terminal_summary", "pytest_unconfigure", "cleanup", "atexit")
VERDICTS = {
    "loop": ["held.session.testsfailed += 1", "raise held.session.Failed('no')"],
    "atexit": ["os._exit(1)", "os.abort()"],
    "pytest_sessionfinish": [
        "held.session.exitstatus = 1",
        "held.session.exitstatus = 7",
        "pytest.exit('no', 6)",
    ],
}
OTHER_VERDICTS = ["held.session.exitstatus = 1", "raise ValueError", "sys.exit(5)"]


class Generator:
    def __init__(self, random):
        self._random = random
        self._code = {place: [] for place in (*STARTS, *ENDS)}
        self._uses, self._fixtures = [], []

    def make(self):
        """Returns the conftest file and the test file."""
        random = self._random
        kinds = [self._state, self._state, self._thing, self._file, self._fixture, self._check_of_all]
        for number in range(random.randint(1, 3)):
            random.choice(kinds)(f"n{number}")
        return self._conftest(), self._tests()

    def _add(self, name, start, use, *ends):
        def fill(code):
            return re.sub(r"\bX\b", f"held.{name}", code).replace("NAME", name)

        self._code[self._random.choice(STARTS)].append(fill(start))
        self._uses.append(fill(use))
        for place, end in ends:
            self._code[place].append(fill(end))

    def _state(self, name):
        random, ends = self._random, []
        start, use, rows = random.choice(STATES)
        if random.random() < 0.7:
            ends.append((random.choice(ENDS), random.choice(SAVES).replace("ROWS", rows)))
        if random.random() < 0.6:
            place = random.choice(ENDS)
            verdict = random.choice(VERDICTS.get(place, OTHER_VERDICTS))
            ends.append(
                (place, f"if any(row.startswith('row{random.randint(0, 6)}_') for row in {rows}): {verdict}")
            )
        self._add(name, start, use, *ends)

    def _thing(self, name):
        start, check, stop = self._random.choice(THINGS)
        self._add(name, start, f"assert {check}", (self._random.choice(ENDS), stop))

    def _file(self, name):
        start, write, close = self._random.choice(FILES)
        self._add(name, start, write, (self._random.choice(ENDS), self._random.choice([close, "pass"])))

    def _fixture(self, name):
        random = self._random
        path = random.choice([f"'out_{name}'", f"f'out_{name}_{{worker_id}}'"])
        body = random.choice(
            [
                f"with open({path}, 'w') as file: yield lambda row: print(row, file=file)",
                f"rows = []; yield rows.append; pathlib.Path({path}).write_text(' '.join(rows))",
            ]
        )
        scope = random.choice(["session", "module"])
        self._fixtures.append(f"@pytest.fixture(scope={scope!r})\ndef {name}(worker_id):\n    {body}")
        self._uses.append(f"request.getfixturevalue('{name}')(row)")

    def _check_of_all(self, name):
        check = "if len(seen) < len(held.session.items): held.session.exitstatus = 1"
        self._add(name, "pass", "pass", (self._random.choice(ENDS[1:4]), check))

    def _conftest(self):
        def body(place):
            return "".join(f"\n    {line}" for line in self._code[place] or ["pass"])

        return "\n".join(
            [
                HEAD,
                *self._code["import"],
                f"def at_exit():{body('atexit')}\natexit.register(at_exit)",
                f"def clean_up():{body('cleanup')}",
                f"def pytest_configure(config):\n    config.add_cleanup(clean_up){body('pytest_configure')}",
                f"def pytest_sessionstart(session):\n    held.session = session{body('pytest_sessionstart')}",
                "def pytest_runtest_logfinish(nodeid): seen.append(nodeid)",
                "@pytest.hookimpl(wrapper=True)",
                f"def pytest_runtestloop():\n    result = yield{body('loop')}\n    return result",
                *(f"def {hook}():{body(hook)}" for hook in ENDS[1:4]),
                *self._fixtures,
            ]
        )

    def _tests(self):
        random, lines = self._random, ["import os, time, pytest\nfrom conftest import held"]
        failing = random.choice([0, 0.3, 0.6])
        for number in range(random.randint(2, 5)):
            lines.append(f"def test_{number}(request):")
            for place, use in enumerate(self._uses):
                if random.random() < 0.8:
                    lines.append(f"    row = 'row{number}_{place}'; {use}")
            lines.append(f"    assert {random.random() >= failing}")
        return "\n".join(lines)


def observe(suite, *flags):
    """The exit code, each test's result, and the rows in the files themselves and in their shares."""
    for path in suite.root.glob("[ou][up][t_]*"):
        if path.name != "out.xml":
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    ran = suite.pytest("--tb=line", *flags)
    rows = {False: Counter(), True: Counter()}
    for path in suite.root.rglob("*"):
        if path.is_file() and path.relative_to(suite.root).parts[0].startswith("out_"):
            is_share = ".outlast-" in path.name
            rows[is_share].update(re.findall(r"row\d+_\d+", path.read_text()))
            assert not is_share or path.name in ran.out, f"{path.name} is not named\n{ran.out}"
    results = suite.results() if (suite.root / "out.xml").exists() else None
    results = results and {name: tags for name, tags in results.items() if str(name).startswith("test_")}
    return ran, results, rows[False], rows[True]


@pytest.mark.parametrize("index", range(SUITES))
def test_it_ends_as_under_plain_pytest(suite, index):
    random = Random(f"{SEED} {index}")
    conftest, tests = Generator(random).make()
    suite.write("conftest.py", conftest)
    suite.write("test_it.py", tests)
    jobs = random.randint(1, 2)
    more = random.choices(
        ["start=auto", "start=preload", "start=spawn", "recycle=never", "recycle=always"], [8, 2, 1, 2, 1]
    )
    flags = [f"--outlast-jobs={jobs}", f"--outlast-{more[0]}"]

    plain, plain_results, plain_rows, _ = observe(suite, "-p", "xdist")
    stopped = not list(suite.root.glob("up*"))
    for process in suite.leftovers():  # a verdict that raises keeps plain pytest from stopping its child
        stopped = False
        process.kill()
    for path in suite.root.glob("up*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    ours, results, rows, in_shares = observe(suite, *flags)
    said = f"{flags}\n{conftest}\n{tests}\n{ours.out}"

    assert bool(ours.code) == bool(plain.code), said
    assert results == plain_results or plain_results is None, said
    assert not plain_rows - rows - in_shares, said
    assert not (stopped and (list(suite.root.glob("up*")) or "leaked process" in ours.out)), said
    if plain_rows - rows:
        _, _, xdists_rows, _ = observe(suite, "-p", "xdist", f"-n{jobs}")
        for process in suite.leftovers():
            process.kill()
        # xdist has one worker's rows whole if that has gone on after a failure, or chanced on all of a fixture's tests.
        has_gone_on = jobs == 1 and "replaced (" in ours.out
        is_by_chance = jobs > 1 and "@pytest.fixture" in conftest
        assert plain_rows - xdists_rows or has_gone_on or is_by_chance, said
