"""One run of `--outlast-watch`, in a fork of its server: an ordinary `--outlast-affected` with libraries imported."""

import os
import pickle
from pathlib import Path
from typing import NamedTuple

import pytest

from outlast._pytest.compat import internals, xdist
from outlast._pytest.fork_server.import_plan import ImportPlan
from outlast._pytest.inputs.file_uses import FILE_USES
from outlast._pytest.inputs.start import OBSERVER
from outlast._pytest.ipc.messages import Observed
from outlast._pytest.options import PLUGIN_NAME, WATCHED_RUN
from outlast._pytest.worker.preload_check import Libraries
from outlast._system import files

STALE = 75  # a run's exit status, if the libraries were imported for another suite than it has found
JOURNAL, FINDINGS = "journal", "findings"  # files in the watcher's folder


class Findings(NamedTuple):
    """What a run has learned by collecting, for the server of later runs."""

    plan: ImportPlan
    environment: dict[str, str]  # as the suite has left it
    modules: list[str]  # the files of the project's own


class WatchedRun:
    """A plugin of the run's main process."""

    __name__ = WATCHED_RUN

    def __init__(
        self, folder: Path, preloading: Observed, libraries: Libraries, expected: Findings | None
    ) -> None:
        self._folder, self._preloading = folder, preloading
        self._libraries, self._expected = libraries, expected

    def begin(self, config: pytest.Config) -> None:
        """Is called as soon as outlast has been switched on."""
        config.stash[FILE_USES].use_journal(str(self._folder / JOURNAL))
        if observer := config.stash.get(OBSERVER, None):
            observer.inherit(self._preloading)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        """Put the files with failures first. Within a file the order stays, since a failure may need it."""
        failed = {nodeid.partition("::")[0] for nodeid in internals.last_failures(config)}
        items.sort(key=lambda item: item.nodeid.partition("::")[0] not in failed)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if self._expected:
            expected = self._expected.environment | {xdist.RUN_ID: os.environ[xdist.RUN_ID]}
            if variable := self._libraries.variable_missed(expected, self._folder):
                pytest.exit(f"the imported libraries have seen another value of {variable}", STALE)
        config = session.config
        collection = config.pluginmanager.get_plugin(PLUGIN_NAME).collection  # type: ignore[union-attr]
        plan = collection.imports.plan(collection.per_worker_variables, collection.fork_safety.readers)
        observer = config.stash.get(OBSERVER, None)
        findings = Findings(plan, dict(os.environ), list(observer.modules) if observer else [])
        files.replace(self._folder / FINDINGS, [pickle.dumps(findings)])
