"""Standing in for pytest-xdist: its variables, its fixtures and `config.workerinput`."""

import os
import sys
from types import SimpleNamespace
from typing import Any

import pytest

WORKER, WORKER_COUNT, RUN_ID = "PYTEST_XDIST_WORKER", "PYTEST_XDIST_WORKER_COUNT", "PYTEST_XDIST_TESTRUNUID"


def prepare(config: pytest.Config) -> None:
    """Before conftest files load, so that their fixtures override ours, and before pytest-cov looks for xdist."""
    if not hasattr(config.known_args_namespace, "numprocesses"):
        config.pluginmanager.register(_Fixtures(), "outlast-fixtures")
    switch_off(config.known_args_namespace)


def switch_off(options: object) -> None:
    if hasattr(options, "numprocesses"):
        vars(options).update(numprocesses=None, dist="no", distload=False, tx=[])


def worker_input(config: pytest.Config, slot: int, jobs: int) -> dict[str, Any]:
    """What xdist gives a worker as `config.workerinput`, with what plugins and conftest files add to it."""
    name = f"gw{slot}"
    given = {
        "workerid": name,
        "workercount": jobs,
        "testrunuid": os.environ[RUN_ID],
        "mainargv": list(sys.argv),
    }
    if hasattr(config.hook, "pytest_configure_node"):
        # pytest-cov's hook wants a remote gateway; its adapter does the work instead.
        skipped = filter(None, [config.pluginmanager.get_plugin("_cov")])
        hook = config.pluginmanager.subset_hook_caller("pytest_configure_node", list(skipped))
        hook(node=SimpleNamespace(config=config, workerinput=given, gateway=SimpleNamespace(id=name)))
    return given


class _Fixtures:
    """For suites that use xdist's fixtures where xdist is not installed."""

    @pytest.fixture(scope="session")
    def worker_id(self, request: pytest.FixtureRequest) -> str:
        """The worker's name, such as gw0."""
        return str(getattr(request.config, "workerinput", {}).get("workerid", "master"))

    @pytest.fixture(scope="session")
    def testrun_uid(self) -> str:
        """An id that all workers of this run share."""
        return os.environ[RUN_ID]
