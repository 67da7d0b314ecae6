"""The entry point that every pytest run loads: options, the marker and hooks. It imports nothing until switched on."""

from __future__ import annotations

import sys
from collections.abc import Generator
from typing import Any

import pytest

# name, metavar (None for a switch), help
FLAGS = [
    ("jobs", "N|auto", "workers at once (default: auto, as many as CPUs, memory and tests allow)"),
    ("recycle", "failure|always|never", "when to replace a worker (default: after a failure)"),
    ("max-rss", "SIZE", "replace a worker that has grown by this much (default: its share of free memory)"),
    ("batch-size", "N", "replace a worker after N tests"),
    ("timeout", "T", "limit for each attempt, set-up and teardown included; 0 means none"),
    ("retries", "N", "run failed tests again up to N times, one at a time on an idle machine"),
    ("fail-on-flaky", None, "exit 1 if a test passed only on a retry"),
    ("max-output", "SIZE", "captured output kept per test (default: 10MB)"),
    ("keep-together", "none|class|module", "run these tests in order in one worker"),
    ("start", "auto|fork|spawn", "how workers start (default: auto, which forks unless that is unsafe)"),
    ("runner-prefix", "CMD", "start each worker under a wrapper such as valgrind"),
    ("resource", "NAME=AMOUNT", "a budget that running tests share, such as vram=8GiB; repeatable"),
    ("devices", "VAR[=a,b]", "deal devices round the workers through this variable"),
    ("share-fixture", "NAME", "set this session fixture up once, before forking; repeatable"),
    ("diagnose", None, "find out by experiment why each failed test failed"),
    ("shard", "I/N", "run the I-th of N parts of the suite"),
    ("only", "NODEID", "collect as usual, then run only these tests, in this order; repeatable"),
    ("resume", None, "carry on the last run if it was cut short"),
    ("state", "DIR", "where the ledger is kept; write it with = (default: in pytest's cache)"),
]
REPEATABLE = ("resource", "share-fixture", "only")
INI_ONLY = [
    ("serial", "before|after: when serial tests run (default: after the rest)"),
    ("strays", "end|keep: what happens to processes that tests leave behind (default: end)"),
    ("diagnose-budget", "time allowed for all of --outlast-diagnose's experiments (default: 5m)"),
    ("notice-after", "name a test, and estimate the run's end, after this long (default: 30s; 0: never)"),
]


def key_of(name: str) -> str:
    """The ini key of a setting, which is also its attribute among the options."""
    return "outlast_" + name.replace("-", "_")


class Hooks:
    @pytest.hookspec
    def pytest_outlast_worker_start(self, config: pytest.Config, slot: int) -> None:
        """Called in each worker before its first test. A replacement inherits its `slot`, counted from 0."""

    @pytest.hookspec
    def pytest_outlast_worker_finish(self, config: pytest.Config, slot: int) -> None:
        """Called in each worker after its last teardown, unless it dies."""


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(Hooks)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("outlast", "supervised parallel runs (any of these flags switches outlast on)")
    group.addoption("--outlast", action="store_true", help="run the tests in supervised workers")
    for name, metavar, text in FLAGS:
        flag, ini_help = f"--outlast-{name}", f"default for --outlast-{name}"
        if metavar is None:
            group.addoption(flag, action="store_true", default=None, help=text)
            parser.addini(key_of(name), ini_help, type="bool", default=False)
        elif name in REPEATABLE:
            group.addoption(flag, action="append", metavar=metavar, help=text)
            parser.addini(key_of(name), ini_help, type="args")
        else:
            group.addoption(flag, metavar=metavar, help=text)
            parser.addini(key_of(name), ini_help)
    for name, text in INI_ONLY:
        parser.addini(key_of(name), text)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "outlast(serial=False, timeout=None, retries=None, fresh=False, group=None, needs=None): "
        "how `pytest --outlast` runs this test",
    )


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None]:
    _switch_on(early_config, early_config.known_args_namespace)
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, Any, Any]:
    # Again, since a conftest file may have loaded this plugin or changed the arguments.
    if door := _switch_on(config, config.option):
        door.take_over()
    return (yield)


def _switch_on(config: pytest.Config, options: object) -> Any:
    door = config.pluginmanager.get_plugin("outlast-door")
    given = (getattr(options, key_of(name), None) is not None for name, _, _ in FLAGS)
    if door is None and (getattr(options, "outlast", False) or any(given)):
        # pytest would rewrite our assertions as a plugin's: at every start, where it cannot cache the result.
        with pytest.MonkeyPatch.context() as patch:
            hook: object = config.pluginmanager.rewrite_hook
            patch.setattr(sys, "meta_path", [finder for finder in sys.meta_path if finder is not hook])
            from outlast._pytest.main.plugin import Door

        door = Door(config)
        config.pluginmanager.register(door, "outlast-door")
    return door
