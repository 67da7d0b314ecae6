"""Plugins that decide which tests run, in what order and how often."""

import re
from collections import Counter

from pytest_plugin.compat.plugins.trial import cases

# The marker that allows a second attempt, and what the summary says of a test that passed on it.
RETRIERS = {
    "flaky": ("pytest.mark.flaky(max_runs=2)", r"^(\S+) passed 1 out of the required 1 times"),
    "pytest-rerunfailures": ("pytest.mark.flaky(reruns=1)", r"^(?:FLAKY|RERUN) test_it.py::(test_good\S+)"),
    "pytest-retry": ("pytest.mark.flaky(retries=1)", r"^\t(\S+) passed on attempt 2"),
}
# The flags that shuffle, and the one that takes the seed.
SHUFFLERS = {
    "pytest-randomly": ([], "--randomly-seed"),
    "pytest-random-order": (["--random-order"], "--random-order-seed"),
}


@cases(*RETRIERS, asks_for_xdist=True)
def test_retries(trial):
    marker, summary = RETRIERS[trial.plugin]
    trial.write(
        f"""
        @each
        @{marker}
        def test_good(i, request):
            spy.log("attempt", request.node.name)
            assert i % 2 or spy.nth(request.node.name) > 1
        """,
        f"@{marker}\ndef test_bad(): spy.log('attempt', 'test_bad'); assert 0",
    )
    ran = trial.run("-rR", repeats=True)
    attempts = Counter(trial.suite.values("attempt"))
    # Of the three, only pytest-rerunfailures tries again after a crash.
    twice = {
        "test_good[2]",
        "test_good[4]",
        "test_bad",
        trial.plugin == "pytest-rerunfailures" and trial.doomed,
    }
    assert attempts == {name: 2 if name in twice else 1 for name in trial.expected}
    named = Counter(re.findall(summary, ran.out, re.MULTILINE))
    assert all(named[name] == 1 for name in twice.intersection(trial.in_whole_workers)), named


@cases(*SHUFFLERS, asks_for_xdist=True)
def test_shuffle(trial):
    flags, seed_flag = SHUFFLERS[trial.plugin]
    trial.jobs = 1
    reseeds = trial.plugin == "pytest-randomly"
    trial.write(
        f"import random\n@each\ndef test_good(i): spy.log('ran', [i, {reseeds} and random.random()])",
        "def test_bad(): assert [entry[1][0] for entry in spy.logged('ran')] == [1, 2, 3, 4]",
    )
    # The bad test passes only in the order of the file, which a seed of the plugin's choice might keep.
    ran = trial.run(*flags, *[f"{seed_flag}=1"] * trial.fails)
    (seed,) = re.findall(rf"Using {seed_flag}=(\S+)", ran.out)
    order = trial.suite.values("ran")
    trial.run_freely(*flags, f"{seed_flag}={seed}", runner="plain")
    # After a crash, xdist puts the dead worker's other tests last.
    arrange = sorted if trial.crashes and not trial.is_outlast else list
    assert arrange(trial.suite.values("ran")) == arrange(order)


@cases("pytest-order")
def test_order(trial):
    trial.jobs = 1
    trial.write(
        """
        @pytest.mark.parametrize("i", [pytest.param(i, marks=pytest.mark.order(i)) for i in (3, 1, 4, 2)])
        def test_good(i): spy.log("ran", i)
        """,
        "@pytest.mark.order(after='test_absent')\ndef test_bad(): pass",
    )
    if trial.fails:
        trial.expected["test_bad"] = "error"
    trial.run("--error-on-failed-ordering")
    assert trial.suite.values("ran") == [1, 2, 3, 4]


@cases("pytest-repeat")
def test_repeat(trial):
    trial.write(
        "@pytest.mark.repeat(4)\ndef test_good(): spy.log('ran')",
        "@pytest.mark.repeat(2)\ndef test_bad(request): assert request.node.name == 'test_bad[1-2]'",
        name="test_good[{}-4]",
    )
    if trial.expected.pop("test_bad", None):
        trial.expected |= {"test_bad[1-2]": "passed", "test_bad[2-2]": "failed"}
    trial.run()
    assert len(trial.suite.logged("ran")) == 4


# With `--dist loadfile`, xdist runs a test that crashed again and again.
@cases("pytest-dependency", asks_for_xdist=True, without=[("crash", "xdist")])
def test_dependency(trial):
    """Each good test needs the one before. The failure in between must not make the last ones skip."""
    trial.write(
        """
        def link(i): return pytest.mark.dependency(name=str(i), depends=[str(i - 1)] if i > 1 else [])
        @pytest.mark.parametrize("i", [pytest.param(i, marks=link(i)) for i in (1, 2, 3, 4)])
        def test_good(i): pass
        """,
        """
        def test_unrelated(): assert 0
        @link(5)
        def test_bad(): assert 0
        @link(6)
        def test_after_bad(): pass
        """,
    )
    trial.suite.tests(
        """
        @pytest.mark.dependency()
        def test_first(): pass
        @pytest.mark.dependency(depends=["test_first"])
        def test_second(): pass
        """,
        "test_other.py",
    )
    trial.expected |= {"test_first": "passed", "test_second": "passed"}
    if trial.fails:
        trial.expected |= {"test_unrelated": "failed", "test_after_bad": "skipped"}
    if trial.crashes:
        trial.expected["test_good[4]"] = "skipped"
    # Its record of outcomes is in the worker, so workers can be replaced only between modules.
    if trial.case == "replacement":
        trial.jobs, trial.replace = 1, "--outlast-batch-size=7"
    trial.overlap = False
    if trial.has_xdist:
        trial.run("--dist=loadfile")
    else:
        trial.run(*["--outlast-keep-together=module"] * trial.is_outlast)
