"""Plugins that gather in the workers, and judge or summarise at the end."""

import json
import re

from matplotlib.figure import Figure

from pytest_plugin.compat.plugins.trial import cases

LIB = "".join(f"def f{i}():\n    return {i}\n" for i in (1, 2, 3, 4))
USES_LIB = "import lib\n@each\ndef test_good(i): assert getattr(lib, f'f{i}')() == i"


def write_snapshots(suite, names):
    entries = "".join(f"# name: {name}\n  {name[-2]}\n# ---\n" for name in names)
    suite.write("__snapshots__/test_it.ambr", "# serializer version: 1\n" + entries)


@cases("pytest-xdist", without=["plain"])
def test_xdist(trial):
    trial.write(
        """
        @each
        def test_good(i, request, worker_id, testrun_uid):
            given = request.config.workerinput
            assert worker_id == given["workerid"] == os.environ["PYTEST_XDIST_WORKER"]
            assert given["word"] == "hello"
            spy.log("run", testrun_uid)
            request.config.workeroutput.setdefault("seen", []).append(request.node.name)
        """,
        conftest=f"""
        seen = []
        def pytest_configure_node(node): node.workerinput["word"] = "hello"
        def pytest_testnodedown(node, error):
            seen.extend([] if error else node.workeroutput.get("seen", []))
            spy.log("down", bool(error))
        def pytest_sessionfinish(session):
            if not hasattr(session.config, "workerinput"):
                spy.log("seen", sorted(seen))
                if {trial.fails} and seen: session.exitstatus = 1
        """,
    )
    trial.run()
    assert trial.suite.values("seen") == [trial.in_whole_workers]
    assert trial.suite.values("down").count(True) == trial.crashes
    assert len(set(trial.suite.values("run"))) == 1


@cases("pytest-cov", asks_for_xdist=True)
def test_cov(trial):
    trial.suite.write("lib.py", LIB + "def unused():\n    return 0\n" * trial.fails)
    trial.write(USES_LIB)
    ran = trial.run("--cov=lib", "--cov-fail-under=100", "--cov-report=json")
    missing = set(json.loads(trial.suite.read("coverage.json"))["files"]["lib.py"]["missing_lines"])
    if trial.crashes:
        # Under xdist, the dead worker's earlier tests lose their lines too.
        assert missing <= ({6} if trial.is_outlast else {2, 4, 6})
    else:
        assert missing == ({10} if trial.fails else set())
        assert ("Total coverage: 90.00%" if trial.fails else "Total coverage: 100.00%") in ran.out
        assert "failed workers" not in ran.out
    assert [path.name for path in trial.suite.root.glob(".coverage*")] == [".coverage"]


@cases("syrupy", asks_for_xdist=True)
def test_syrupy(trial):
    trial.write("@each\ndef test_good(i, snapshot): assert i == snapshot")
    write_snapshots(trial.suite, trial.good + ["test_good[5]"] * trial.fails)
    ran = trial.run()
    assert int(re.search(r"(\d) snapshots? passed", ran.out)[1]) >= len(trial.in_whole_workers)
    if not trial.crashes:
        assert "4 snapshots passed." in ran.out
    # After a crash, xdist calls the dead worker's snapshots unused.
    if trial.is_outlast or not trial.crashes:
        assert re.findall(r"(\d) snapshots? unused", ran.out) == ["1"] * trial.fails


@cases("pytest-benchmark", without=["xdist"])  # which turns benchmarks off
def test_benchmark(trial):
    trial.overlap = False
    trial.write("""
        import itertools
        ticks = itertools.count(step=float(os.environ["COST"]))
        def clock(): return next(ticks)
        @each
        @pytest.mark.benchmark(timer=clock)
        def test_good(i, benchmark): benchmark.pedantic(int, rounds=i)
    """)
    flags = ["--benchmark-json=times.json"]
    if trial.fails:
        trial.suite.env["COST"] = "1"
        assert trial.run_freely("--benchmark-json=before.json", runner="plain").code == 0
        flags += ["--benchmark-compare=before.json", "--benchmark-compare-fail=min:50%"]
    trial.suite.env["COST"] = "2"
    ran = trial.run(*flags)
    saved = json.loads(trial.suite.read("times.json"))["benchmarks"]
    timed = [(each["name"], each["stats"]["rounds"], each["stats"]["min"]) for each in saved]
    assert sorted(each for each in timed if each[0] != trial.doomed) == [
        (name, int(name[-2]), 2) for name in trial.named("passed")
    ]
    assert ran.out.count("Name (time in") == 1
    assert ran.out.count("has failed PercentageRegressionCheck") == 4 * trial.fails


@cases("pytest-metadata")
def test_metadata(trial):
    trial.write(
        "@each\ndef test_good(i, metadata, request): metadata[request.node.name] = metadata['shade']",
        "def test_bad(metadata): assert 'shade' not in metadata",
        conftest="""
        from pytest_metadata.plugin import metadata_key
        def pytest_sessionfinish(session):
            if not hasattr(session.config, "workerinput"):
                spy.log("blue", sorted(k for k, v in session.config.stash[metadata_key].items() if v == "blue"))
        """,
    )
    trial.run("--metadata", "shade", "blue")
    assert trial.suite.values("blue") == [["shade", *trial.in_whole_workers]]


@cases("pytest-testmon", asks_for_xdist=True)
def test_testmon(trial):
    trial.suite.write("lib.py", LIB)
    trial.write(USES_LIB, "def test_bad(): assert lib.f2() == 0")
    trial.run("--testmon")
    if trial.case == "pass":
        assert trial.run_freely("--testmon").code == 0 and trial.outcomes() == {}
    trial.suite.write("lib.py", LIB.replace("return 1", "return -1"))
    assert trial.run_freely("--testmon").code == 1
    again = trial.outcomes()
    if trial.crashes:
        assert again.pop(trial.doomed) == "passed"
        again.pop("test_good[2]", None)  # its record may have died with the worker
    assert again == dict.fromkeys(["test_good[1]"] + ["test_bad"] * trial.fails, "failed")


@cases("pytest-split")
def test_split(trial):
    trial.write("@each\ndef test_good(i): pass", "def test_bad(): assert 0")
    trial.suite.tests("def test_in_the_other_group(): pass", "test_other.py")
    ours = {f"test_it.py::{name}": 1000 for name in trial.expected}
    other = {"test_other.py::test_in_the_other_group": sum(ours.values())}
    trial.suite.write(".test_durations", json.dumps(ours | other))
    ran = trial.run("--splits=2", "--group=1", "--store-durations")
    stored = json.loads(trial.suite.read(".test_durations"))
    assert {name: seconds for name, seconds in stored.items() if seconds >= 1000} == other
    assert stored.keys() == (ours | other).keys() and ran.out.count("Stored test durations") == 1


@cases("hypothesis")
def test_hypothesis(trial):
    trial.write(
        """
        from hypothesis import Phase, given, settings, strategies
        brief = settings(max_examples=5, deadline=None, database=None, phases=[Phase.generate])
        @each
        @brief
        @given(n=strategies.integers())
        def test_good(i, n): pass
        """,
        "@brief\n@given(n=strategies.just(17))\ndef test_bad(n): assert n < 10",
    )
    ran = trial.run("--hypothesis-show-statistics")
    statistics = re.findall(r"^test_it.py::(\S+):$", ran.out, re.MULTILINE)
    assert sorted(statistics) == sorted(trial.expected.keys() - {trial.doomed})
    assert ("n=17" in ran.out) == trial.fails


@cases("pytest-django")
def test_django(trial):
    trial.suite.write(
        "site_settings.py",
        """
        SECRET_KEY, INSTALLED_APPS = "k", ["django.contrib.contenttypes"]
        DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "x", "TEST": {"NAME": "file"}}}
        """,
    )
    trial.write(
        """
        from django.contrib.contenttypes.models import ContentType
        from django.db import connection
        @each
        def test_good(i, db):
            ContentType.objects.create(app_label="same", model="same")
            spy.log("database", connection.settings_dict["NAME"])
        """,
        "def test_bad(): ContentType.objects.count()",
    )
    trial.run("--ds=site_settings")
    databases = set(trial.suite.values("database"))
    if trial.runner == "plain":
        assert databases == {"file"}
    else:
        assert len(databases) >= trial.jobs and all(re.fullmatch(r"file_gw\d+", name) for name in databases)
    if trial.fails:
        assert "Database access not allowed" in trial.message("test_bad")


@cases("pytest-custom-exit-code")
def test_custom_exit_code(trial):
    """It can only forgive, so its failing case is a failure that it was not asked to forgive."""
    trial.write("@each\ndef test_good(i): pass", "def test_bad(): assert 0")
    if trial.case == "fail":
        trial.run("--suppress-no-test-exit-code", code=1)
    else:
        trial.run("--suppress-tests-failed-exit-code", code=0)
    if trial.case == "pass":
        assert trial.run_freely("--suppress-no-test-exit-code", "-k", "absent").code == 0


@cases("pytest-mpl", asks_for_xdist=True)
def test_mpl(trial):
    trial.write(
        """
        from matplotlib.figure import Figure
        def draw(): return Figure(figsize=(0.1, 0.1))
        @each
        @pytest.mark.mpl_image_compare(filename="blank.png", baseline_dir=".")
        def test_good(i): return draw()
        """,
        "@pytest.mark.mpl_image_compare(filename='missing.png')\ndef test_bad(): return draw()",
    )
    Figure(figsize=(0.1, 0.1)).savefig(trial.suite.root / "blank.png", dpi=100)
    trial.run("--mpl", "--mpl-results-path=results", "--mpl-generate-summary=json")
    summary = json.loads(trial.suite.read("results/results.json"))
    listed = {name.partition(".")[2]: result["status"] for name, result in summary.items()}
    expected = dict.fromkeys(trial.in_whole_workers, "passed") | (
        {"test_bad": "failed"} if trial.fails else {}
    )
    assert listed == expected


# Under plain pytest it crashes if xdist is installed and not loaded.
@cases("pytest-harvest", asks_for_xdist=True, without=["plain"])
def test_harvest(trial):
    trial.write(
        "@each\ndef test_good(i, results_bag): results_bag.i = i",
        "def test_bad(results_bag): results_bag.i = 0; assert 0",
        conftest="""
        import pytest_harvest
        def pytest_sessionfinish(session):
            if pytest_harvest.is_main_process(session):
                bags = pytest_harvest.get_fixture_store(session)["results_bag"]
                spy.log("harvested", sorted(name.partition("::")[2] for name in bags))
        """,
    )
    trial.run()
    assert trial.suite.values("harvested") == [["test_bad"] * trial.fails + trial.in_whole_workers]


@cases("pytest-codspeed")
def test_codspeed(trial):
    trial.write(
        "@each\ndef test_good(i, benchmark): benchmark(int)",
        "def test_bad(benchmark): benchmark(lambda: 1 / 0)",
    )
    trial.run("--codspeed", "--codspeed-warmup-time=0", "--codspeed-max-rounds=1", "--codspeed-max-time=0.01")
    files = trial.suite.root.glob(".codspeed/results_*")
    saved = [each["name"] for file in files for each in json.loads(file.read_text())["benchmarks"]]
    assert sorted(saved) == trial.in_whole_workers
