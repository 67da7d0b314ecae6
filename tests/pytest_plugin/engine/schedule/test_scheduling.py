"""Who runs where, and beside whom."""

import pytest

from pytest_plugin.support import ONE, TWO


@pytest.mark.parametrize("when", ["before", "after"])
def test_serial_tests_run_with_every_other_worker_gone(suite, when):
    suite.configure(f"outlast_serial = {when}")
    suite.tests("""
        import psutil
        def alone(): spy.log("ran", "serial"); assert len(psutil.Process(os.getppid()).children()) == 1
        def test_a(): spy.log("ran", "other"); spy.meet("both", 2)
        @pytest.mark.serial
        def test_plain_marker(): alone()
        def test_b(): spy.log("ran", "other"); spy.meet("both", 2)
        @pytest.mark.outlast(serial=True)
        def test_our_marker(): alone()
    """)
    assert suite.pytest("--outlast-jobs=3", "--strict-markers").code == 0
    assert suite.values("ran") == sorted(suite.values("ran"), reverse=when == "before")


def test_no_test_waits_behind_a_slow_one(suite):
    suite.tests("""
        @pytest.mark.parametrize("i", range(300))
        def test_it(i):
            spy.log("ran", i)
            if i == 3: spy.until(lambda: len(spy.logged("ran")) == 300)
    """)
    assert suite.pytest(TWO).code == 0 and sorted(suite.values("ran")) == list(range(300))


GROUPED = """
    class TestOne:
        @pytest.mark.parametrize("i", range(4))
        def test_it(self, i): spy.log(__name__, i); spy.meet("all", 2); time.sleep(0.02)
    class TestTwo:
        @pytest.mark.parametrize("i", range(4, 8))
        def test_it(self, i): spy.log(__name__, i); spy.meet("all", 2); time.sleep(0.02)
"""


@pytest.mark.parametrize("flag", ["--outlast-keep-together=module", "--dist=loadfile"])
def test_modules_stay_together(suite, flag):
    for name in "ab":
        suite.tests(GROUPED, f"test_{name}.py")
    assert suite.pytest("-p", "xdist", "--outlast-jobs=4", flag).code == 0
    assert suite.by_worker("test_a") == suite.by_worker("test_b") == [list(range(8))]


@pytest.mark.parametrize("flag", ["--outlast-keep-together=class", "--dist=loadscope"])
def test_classes_stay_together(suite, flag):
    suite.tests(GROUPED)
    assert suite.pytest("-p", "xdist", "--outlast-jobs=4", flag).code == 0
    assert sorted(suite.by_worker("test_it")) == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize("marker", ["outlast(group='db')", "xdist_group('db')"])
def test_a_named_group_spans_files_and_goes_on_in_order_after_a_crash(suite, marker):
    for name in "ab":
        suite.tests(
            f"""
            @pytest.mark.{marker}
            @pytest.mark.parametrize("i", range(3))
            def test_{name}(i):
                spy.log("db", f"{name}{{i}}"); time.sleep(0.02)
                if "{name}" == "b" and i == 0: os._exit(1)
            def test_free_{name}(): pass
        """,
            f"test_{name}.py",
        )
    suite.pytest("--outlast-jobs=4")
    assert suite.by_worker("db") == [["a0", "a1", "a2", "b0"], ["b1", "b2"]]


NEEDY = """
    @pytest.mark.outlast(needs={"vram": "6GiB"})
    @pytest.mark.parametrize("name", ["big1", "big2"])
    def test_big(name):
        with spy.busy(name): spy.meet("here", int(os.environ["WIDTH"])); time.sleep(0.2)
    def test_small():
        with spy.busy("small"): spy.meet("here", int(os.environ["WIDTH"])); time.sleep(0.2)
"""


@pytest.mark.parametrize(
    ("budget", "width"), [("vram=4GiB", 1), ("vram=8GiB", 2), ("vram=12g", 3), ("fpga=1", 3)]
)
def test_tests_overlap_as_far_as_the_budget_allows(suite, budget, width):
    suite.tests(NEEDY)
    suite.env["WIDTH"] = str(width)
    assert suite.pytest("--outlast-jobs=3", "--outlast-resource", budget).code == 0
    assert (("big1", "big2") in suite.together()) == (width == 3) and bool(suite.together()) == (width > 1)


def test_a_worker_that_held_a_resource_is_gone_before_another_takes_it(suite):
    suite.tests("""
        import fcntl
        cache = []
        @pytest.mark.parametrize("i", [pytest.param(i, marks=[pytest.mark.outlast(needs={"vram": 6})] * (i % 3 == 0))
                                       for i in range(18)])
        def test_it(i):
            if i % 3 == 0 and not cache:
                cache.append(open("device", "w")); fcntl.flock(cache[0], fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.01 * (i % 4))
    """)
    assert suite.pytest("--outlast-jobs=3", "--outlast-resource=vram=8").code == 0


SHORT_OF_MEMORY = """
    import psutil, types
    psutil.virtual_memory = lambda: types.SimpleNamespace(total=64 << 30, available=100 << 20)
"""


def test_one_test_runs_at_a_time_while_memory_is_short(suite):
    suite.write("conftest.py", SHORT_OF_MEMORY)
    suite.tests(
        "@pytest.mark.parametrize('name', 'abcd')\ndef test_it(name):\n    with spy.busy(name): time.sleep(0.1)"
    )
    ran = suite.pytest("--outlast-jobs=4")
    assert ran.code == 0 and not suite.together() and "one test at a time" in ran.out
    assert "outlast: 1 worker," in suite.pytest("--outlast").out


@pytest.mark.parametrize(
    ("own", "flag", "seen"),
    [("2,3", "GPUS", {"2", "3"}), ("0", "GPUS=GPU-aa, GPU-bb", {"GPU-aa", "GPU-bb"}), ("", "GPUS", {""})],
)
def test_devices_are_dealt_round_the_slots(suite, own, flag, seen):
    suite.env["GPUS"] = own
    suite.tests("""
        spy.log("import", dict(os.environ)["PATH"])
        @pytest.mark.parametrize("i", range(6))
        def test_it(i, worker_id):
            spy.log("device", [worker_id, os.environ["GPUS"]]); spy.meet("both", 2)
            if i == 0: os._exit(1)
    """)
    suite.pytest(TWO, "--outlast-devices", flag)
    dealt = {tuple(pair) for pair in suite.values("device")}
    assert len(dealt) == 2 and {device for _, device in dealt} == seen and len(suite.logged("import")) == 1


def test_each_device_has_a_budget_of_its_own(suite):
    suite.configure("outlast_device_resource = vram=8GiB")
    suite.tests("""
        @pytest.mark.outlast(needs={"vram": "6GiB"})
        @pytest.mark.parametrize("i", range(6))
        def test_it(i):
            with spy.busy(f"{os.environ['CARDS']}{i}"): spy.meet("both", 2); time.sleep(0.05)
    """)
    assert suite.pytest("--outlast-jobs=4", "--outlast-devices=CARDS=a,b").code == 0
    assert {first[0] + second[0] for first, second in suite.together()} == {"ab"}


def test_a_shared_fixture_outlives_every_worker_and_retry(suite):
    suite.tests("""
        @pytest.fixture(scope="session")
        def base(): spy.log("life", "base up"); yield; spy.log("life", "base down")
        @pytest.fixture(scope="session")
        def server(base):
            process = subprocess.Popen(["sleep", "600"]); spy.log("life", "up")
            yield process.pid
            process.kill(); process.wait(); spy.log("life", "down"); raise OSError("would not " + "close")
        @pytest.mark.parametrize("i", range(3))
        def test_it(server, base, i): os.kill(server, 0); spy.log("life", "test"); assert i or spy.nth("0") > 1
    """)
    ran = suite.pytest(
        TWO, "--outlast-share-fixture=server", "--outlast-recycle=always", "--outlast-retries=1"
    )
    assert suite.values("life") == ["base up", "up", *["test"] * 4, "down", "base down"]
    assert ran.code == 1 and "would not close" in ran.out
    assert suite.unusual() == {"test_it[0]": "flakyFailure", "shared fixture server": "error"}


@pytest.mark.parametrize(("error", "tries"), [("OSError", [1]), ("SystemExit", [1, 3])])
def test_a_shared_fixture_that_fails_is_each_users_error(suite, error, tries):
    suite.tests(f"""
        @pytest.fixture(scope="session")
        def model(): spy.log("up"); raise {error}("no weights")
        def test_a(model): pass
        def test_b(model): pass
        def test_c(): pass
    """)
    suite.pytest(ONE, "--outlast-share-fixture=model")
    assert (
        suite.results() == {"test_a": "error", "test_b": "error", "test_c": ""}
        and len(suite.logged("up")) in tries  # some releases of pytest do not remember a SystemExit
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["typo"], "typo"),
        (["narrow"], "function scope"),
        (["wide", "--outlast-start=spawn"], "'wide' cannot be pickled"),
    ],
)
def test_fixtures_that_cannot_be_shared_are_refused(suite, flags, words):
    suite.tests("""
        @pytest.fixture(scope="session")
        def wide(): return lambda: None
        @pytest.fixture
        def narrow(): pass
        def test_it(wide, narrow): pass
    """)
    ran = suite.pytest("--outlast-share-fixture", *flags)
    assert ran.code == 4 and words in ran.out and "--outlast-share-fixture" in ran.out


def test_shards_cover_the_suite_once_even_where_machines_collect_more(suite):
    suite.tests("""
        @pytest.mark.parametrize("i", list({str(i) for i in range(90)} | {os.environ["EXTRA"]}))
        def test_it(i): pass
        @pytest.mark.outlast(group="db")
        @pytest.mark.parametrize("i", range(5))
        def test_db(i): pass
    """)
    parts = []
    for number in "123":
        suite.env["EXTRA"] = "0" if number == "1" else "0 of this machine"
        assert suite.pytest(f"--outlast-shard={number}/3").code == 0
        parts.append([name for name in suite.results() if "machine" not in name])
    assert len({name for part in parts for name in part}) == sum(map(len, parts)) == 95
    assert sorted(sum("db" in name for name in part) for part in parts) == [0, 0, 5]
    assert min(map(len, parts)) > 20


def test_an_empty_shard_passes_but_an_empty_suite_does_not(suite):
    assert suite.pytest("--outlast-shard=1/2").code == 5
    suite.tests("def test_it(): pass")
    assert [suite.pytest(f"--outlast-shard={number}/2").code for number in "12"] == [0, 0]


@pytest.mark.parametrize("between", ["fresh=True", "needs={'cpu': 1}"])
def test_one_worker_keeps_a_group_whole(suite, between):
    suite.tests(f"""
        @pytest.mark.outlast(group="g")
        def test_a(): spy.log("ran")
        @pytest.mark.outlast({between})
        def test_between(): pass
        @pytest.mark.outlast(group="g")
        def test_b(): spy.log("ran")
    """)
    assert suite.pytest(ONE).code == 0 and len(set(suite.pids("ran"))) == 1


def test_stepwise_skips_no_serial_test(suite):
    suite.tests("@pytest.mark.serial\ndef test_serial(): assert 0\ndef test_plain(): assert 0")
    suite.pytest("--outlast", "--stepwise")
    assert suite.results() == {"test_serial": "failure"}


def test_a_shared_fixture_leaves_workers_their_identity_and_keeps_its_warnings(suite):
    suite.tests("""
        import warnings
        @pytest.fixture(scope="session")
        def model(worker_id): warnings.warn("old " + "weights"); spy.log("up"); yield; spy.log("down")
        @pytest.mark.parametrize("i", range(2))
        def test_it(i, model, worker_id): spy.log("id", worker_id); spy.meet("both", 2)
    """)
    assert "old weights" in suite.pytest(TWO, "--outlast-share-fixture=model").out
    assert sorted(suite.values("id")) == ["gw0", "gw1"]
    assert len(suite.logged("up")) == len(suite.logged("down")) == 1


def test_a_fixture_is_parametrised_by_what_it_depends_on(suite):
    suite.tests("""
        @pytest.fixture(scope="session", params=[1, 2])
        def size(): pass
        @pytest.fixture(scope="session")
        def model(size): pass
        def test_it(model): pass
    """)
    ran = suite.pytest("--outlast-share-fixture=model")
    assert ran.code == 4 and "parametrised" in ran.out


@pytest.mark.parametrize("body", ["spy.hold(); yield", "yield; spy.hold()"])
def test_a_signal_reaches_a_shared_fixture_that_hangs(suite, body):
    suite.tests(f"@pytest.fixture(scope='session')\ndef model(): {body}\ndef test_it(model): pass")
    process = suite.start_held("--outlast-share-fixture=model")
    process.terminate()
    assert suite.finish(process).code == 2
