"""The entry point that every pytest run loads: options, the marker and hooks. It imports little until switched on."""

from __future__ import annotations

import os
from collections.abc import Generator
from typing import Any

import pytest

from outlast._pytest.options import (
    FLAGS,
    INI_LISTS,
    INI_ONLY,
    MPI_SIZES,
    ON_EXIT,
    PLUGIN_NAME,
    RANK_INPUT,
    REPEATABLE,
    WATCHED_RUN,
    key_of,
)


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
    group.addoption("--no-outlast", action="store_true", help="switch outlast off, whatever other flags say")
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
    for name, text in INI_LISTS:
        parser.addini(key_of(name), text, type="args")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "outlast(serial=False, timeout=None, retries=None, fresh=False, group=None, needs=None, "
        "memory_limit=None, ranks=None, launcher='torchrun', always=False, inputs=()): "
        "how `pytest --outlast` runs this test",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """Skip a test of several ranks in a process that is none of them, where it would hang or prove nothing."""
    if "outlast" not in item.keywords or RANK_INPUT in vars(item.config).get("workerinput", ()):
        return
    given = (marker.kwargs.get("ranks") for marker in item.iter_markers("outlast"))
    ranks = next((each for each in given if each is not None), None)
    if ranks and str(ranks) not in map(os.environ.get, ("WORLD_SIZE", *MPI_SIZES)):
        pytest.skip(f"its {ranks} ranks need the workers of `pytest --outlast`, or torchrun or mpiexec")


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None]:
    _switch_on(early_config, early_config.known_args_namespace, before_conftests=True)
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, Any, Any]:
    # Again, since a conftest file may have loaded this plugin or changed the arguments.
    if plugin := _switch_on(config, config.option, before_conftests=False):
        plugin.take_over()
    status, pid = 1, os.getpid()  # 1 is Python's own, after an exception
    try:
        status = yield
        return status
    finally:
        # Only here is the status final: any plugin may change it, or raise, until the last clean-up.
        if (on_exit := config.stash.get(ON_EXIT, None)) and os.getpid() == pid:
            on_exit(int(status))


def _switch_on(config: pytest.Config, options: object, before_conftests: bool) -> Any:
    plugin = config.pluginmanager.get_plugin(PLUGIN_NAME)
    given = (getattr(options, key_of(name), None) is not None for name, _, _ in FLAGS)
    is_asked_for = getattr(options, "outlast", False) or any(given)
    if plugin is None and is_asked_for and not getattr(options, "no_outlast", False):
        from outlast._pytest.compat import importing_outlast

        with importing_outlast(config):
            from outlast._pytest.compat.early_settings import early_setting
            from outlast._pytest.main.plugin import MainPlugin

        watched_run = config.pluginmanager.get_plugin(WATCHED_RUN)
        if early_setting(config, "watch") and watched_run is None:
            if not before_conftests:
                raise pytest.UsageError("--outlast-watch must begin before conftest files: add -p outlast")
            with importing_outlast(config):
                from outlast._pytest.watch.watcher import watch

            raise SystemExit(watch(config))
        plugin = MainPlugin(config, before_conftests)
        config.pluginmanager.register(plugin, PLUGIN_NAME)
        if watched_run:
            watched_run.begin(config)
    return plugin
