"""What the main process's plugin and an agent's have in common: watching the suite as it is collected."""

import contextlib
import os
import time
from collections.abc import Generator
from typing import Any

import pytest

from outlast._pytest.compat import check_internals, importing_outlast, replaced, xdist
from outlast._pytest.compat.early_settings import early_setting
from outlast._pytest.engine.collect.collection import Collection
from outlast._pytest.engine.collect.rewrite_ahead import RewriteAhead
from outlast._pytest.inputs import start
from outlast._pytest.inputs.file_uses import FileUses


class CollectingPlugin:
    def __init__(self, config: pytest.Config, before_conftests: bool = True) -> None:
        self._config = config
        witness, project = None, start.project_of(config)
        FileUses(config, project, time.time())
        if start.records(config):
            with importing_outlast(config):
                from outlast._pytest.engine.affected.witness import Witness

            witness = Witness(config, project, before_conftests)
        environment = pytest.MonkeyPatch()
        config.add_cleanup(environment.undo)
        environment.delenv(xdist.WORKER, raising=False)  # that of an enclosing run
        environment.setenv(xdist.RUN_ID, os.urandom(16).hex())
        xdist.prepare(config)

        per_worker = {
            xdist.WORKER,
            xdist.WORKER_COUNT,
            early_setting(config, "devices").partition("=")[0].strip(),
        }
        self._collection = Collection(config, frozenset(per_worker), witness)

    @property
    def collection(self) -> Collection:
        return self._collection

    def _note_options(self) -> None:
        if self._collection.witness:
            self._collection.witness.note_options()

    def pytest_configure(self, config: pytest.Config) -> None:
        replaced.register_markers(config)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, Any, Any]:
        with contextlib.closing(RewriteAhead(session, self._collection.not_cached)):
            result = yield
        self._collection.closing_code.collected()
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        if isinstance(collector, pytest.Session):
            self._collection.look("a conftest file or plugin")
        report = yield
        if isinstance(collector, pytest.File):
            self._collection.look(collector.nodeid)
        elif isinstance(collector, pytest.Directory):
            self._collection.look(f"{collector.nodeid}/conftest.py")
        return report

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._collection.errors[report.nodeid or "the session"] = report.longreprtext

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._collection.items.append(item)

    def _finish_collecting(self, session: pytest.Session) -> None:
        self._collection.look("collection")
        self._collection.stop_watching()
        check_internals(session)
