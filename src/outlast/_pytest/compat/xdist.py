"""Standing in for pytest-xdist: to plugins, the main process is its controller, and a worker is its worker."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from outlast._pytest.compat import hooks
from outlast._pytest.compat.known_plugins import Needs, needs

WORKER, WORKER_COUNT, RUN_ID = "PYTEST_XDIST_WORKER", "PYTEST_XDIST_WORKER_COUNT", "PYTEST_XDIST_TESTRUNUID"


def prepare(config: pytest.Config) -> None:
    """Add xdist's fixtures and switch it off, before conftest files can override those or pytest-cov looks for it."""
    if not hasattr(config.known_args_namespace, "numprocesses"):
        config.pluginmanager.register(_Fixtures(), "outlast-fixtures")
    switch_off(config.known_args_namespace)


def switch_off(options: object) -> None:
    if hasattr(options, "numprocesses"):
        vars(options).update(numprocesses=None, dist="no", distload=False, tx=[])


def become_controller(config: pytest.Config, dist: str, workers: int) -> None:
    """Have this process pass for xdist's controller. Call it before `pytest_configure`."""
    _take_its_place(config)
    count_workers(config, workers)
    config.option.dist = dist
    config.pluginmanager.register(_Controller(config), "dsession")

    @contextlib.contextmanager
    def hidden() -> Iterator[None]:
        workers, controller = config.option.numprocesses, config.pluginmanager.unregister(name="dsession")
        switch_off(config.option)
        try:
            yield
        finally:
            count_workers(config, workers)
            config.option.dist = dist
            config.pluginmanager.register(controller, "dsession")

    _hide(config, Needs.NO_CONTROLLER, hidden)


def count_workers(config: pytest.Config, workers: int) -> None:
    config.option.numprocesses, config.option.tx = workers, ["popen"] * workers


def stop_being_controller(config: pytest.Config) -> None:
    switch_off(config.option)
    if config.pluginmanager.has_plugin("dsession"):
        config.pluginmanager.unregister(name="dsession")


def become_spawned_worker(config: pytest.Config) -> None:
    """Have this process pass for one of xdist's workers. Call it before `pytest_configure`."""
    _take_its_place(config)
    switch_off(config.option)

    @contextlib.contextmanager
    def hidden() -> Iterator[None]:
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(config, "workerinput")
            patch.delenv(WORKER)
            yield

    _hide(config, Needs.NO_WORKER, hidden)


def _hide(config: pytest.Config, need: Needs, hidden: hooks.Context) -> None:
    for name in ("pytest_configure", "pytest_sessionstart"):
        for implementation in hooks.implementations(config, name):
            if needs(implementation.plugin, need):
                hooks.surround(implementation, hidden)


def _take_its_place(config: pytest.Config) -> None:
    """Disarm xdist, and see that some plugin has its name. Others look for that before they register their hooks."""
    manager = config.pluginmanager
    for name in ("pytest_cmdline_main", "pytest_configure"):
        for implementation in hooks.implementations(config, name):
            if hooks.module_of(implementation.plugin) == "xdist.plugin":
                hooks.replace(implementation, lambda *_: None)
    if not hasattr(config.option, "numprocesses"):
        manager.add_hookspecs(_Hooks)
        vars(config.option).update(numprocesses=None, maxprocesses=None, dist="no", distload=False, tx=[])
    if not manager.has_plugin("xdist"):
        manager.unblock("xdist")
        manager.register(_StandIn(), "xdist")


class _StandIn:
    pass


class _Controller:
    """What plugins find under the name "dsession"."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config


class _Hooks:
    """xdist's hooks, for where it is not loaded."""

    @pytest.hookspec
    def pytest_xdist_setupnodes(self, config: pytest.Config, specs: Any) -> None: ...
    @pytest.hookspec
    def pytest_xdist_newgateway(self, gateway: Any) -> None: ...
    @pytest.hookspec
    def pytest_configure_node(self, node: Any) -> None: ...
    @pytest.hookspec
    def pytest_testnodeready(self, node: Any) -> None: ...
    @pytest.hookspec
    def pytest_xdist_node_collection_finished(self, node: Any, ids: Any) -> None: ...
    @pytest.hookspec
    def pytest_testnodedown(self, node: Any, error: object) -> None: ...

    @pytest.hookspec(firstresult=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport, sched: Any) -> None: ...

    @pytest.hookspec(firstresult=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any: ...

    @pytest.hookspec(firstresult=True)
    def pytest_xdist_auto_num_workers(self, config: pytest.Config) -> Any: ...


class _Fixtures:
    """xdist's fixtures, for suites that use them where it is not installed."""

    @pytest.fixture(scope="session")
    @classmethod
    def worker_id(cls, request: pytest.FixtureRequest) -> str:
        """The worker's name, such as gw0."""
        return str(getattr(request.config, "workerinput", {}).get("workerid", "master"))

    @pytest.fixture(scope="session")
    @classmethod
    def testrun_uid(cls) -> str:
        """An id that all workers of this run share."""
        return os.environ[RUN_ID]


def scope_splitter(config: pytest.Config) -> Callable[[str], str] | None:
    """The function from a node id to its group, if the suite has a scheduler for xdist that keeps scopes together."""
    if "xdist" not in sys.modules or not hooks.implementations(config, "pytest_xdist_make_scheduler"):
        return None
    scheduler = config.hook.pytest_xdist_make_scheduler(config=config, log=None)
    return getattr(scheduler, "_split_scope", None)
