"""The plugin that is registered once outlast is switched on."""

import gc
import os
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING

import pytest

from outlast._pytest.compat import importing_outlast, internals, plugins, replaced, xdist
from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.compat.xdist_nodes import Nodes
from outlast._pytest.engine.collect.plugin import CollectingPlugin
from outlast._pytest.engine.settings import read_settings
from outlast._pytest.engine.suite import CollectedSuite
from outlast._pytest.ipc.scratch import PID
from outlast._pytest.main.collecting.plugin import WatchedCollection
from outlast._pytest.main.plain import watcher
from outlast._pytest.main.results.console import Console
from outlast._pytest.main.run import Run
from outlast._system import debug_log
from outlast._system.machine import usable_cpus

if TYPE_CHECKING:
    from outlast._pytest.main.machines.launch import Launched

_IN_PROCESS_FLAGS = {
    "collectonly": "",
    "showfixtures": "",
    "show_fixtures_per_test": "",
    "usepdb": "--pdb",
    "trace": "--trace",
    "setupplan": "--setup-plan",
    "setuponly": "--setup-only",
    "setupshow": "--setup-show",
    # syrupy deletes every snapshot that this process has not seen asserted.
    "update_snapshots": "--snapshot-update",
    "update_new_snapshots_only": "--snapshot-update-new-only",
}


class MainPlugin(CollectingPlugin):
    def __init__(self, config: pytest.Config, before_conftests: bool) -> None:
        """It is made before conftest files are imported, unless one of them loads the plugin."""
        self._is_plain, self._watched = watcher.is_asked_for(config), None
        if self._is_plain and before_conftests and watcher.can_watch():
            self._watched = watcher.fork_below_a_watcher(config)
            self._is_plain = self._watched.cut_short is None
        self._watched_collection = WatchedCollection(config)
        config.pluginmanager.register(self._watched_collection, "outlast-collection")
        super().__init__(config, before_conftests)
        self._collection.hung = self._watched_collection.hung
        self._console = Console(config)
        self._in_process: str | None = None
        self._may_be_empty = False
        self._launched: Launched | None = None

    def take_over(self) -> None:
        """Read the settings and take xdist's place, before any other plugin acts on the command line."""
        options = vars(self._config.option)
        self._note_options()
        self._settings = read_settings(self._config)
        self._in_process = next((flag for name, flag in _IN_PROCESS_FLAGS.items() if options.get(name)), None)
        if options.get("numprocesses") == 0 and options["outlast_jobs"] is None:
            self._in_process = "-n 0"
        if self._in_process in ("--pdb", "--trace"):
            self._watched_collection.stop()  # an import may be waiting for the user
        dist = options.get("dist", "no")
        xdist.switch_off(self._config.option)
        if self._is_plain and not self._watched and self._in_process is None:
            self._in_process = "the session had begun before outlast could watch it"
        if self._in_process is None:
            replaced.switch_off(self._config)
        if self._in_process is None and not self._is_plain:
            xdist.become_controller(
                self._config, "load" if dist == "no" else dist, self._settings.jobs or usable_cpus()
            )
        if self._settings.debug:
            try:
                self._config.add_cleanup(debug_log.start(self._settings.debug))
            except OSError as error:
                raise pytest.UsageError(f"--outlast-debug: {error}") from None

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._nodes = Nodes(session)
        if self._settings.machines and self._in_process is None:
            with importing_outlast(self._config):
                from outlast._pytest.main.machines import launch, remote  # noqa: F401

            self._launched = launch.launch(session, self._settings, self._collection, self._nodes)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        if self._settings.shard and items and not self._settings.only:
            from outlast._pytest.main import shards

            shards.keep_shard(config, items, self._settings, self._settings.shard)
            self._may_be_empty = not items

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Apply --outlast-only, and list affected tests, here: no other plugin reorders the tests afterwards."""
        if self._settings.only:
            _keep_only(session, self._settings.only)
        if self._collection.witness and session.config.option.collectonly and session.items:
            unaffected = self._run(session, plugins.in_use(session.config)).unaffected()
            session.config.hook.pytest_deselected(
                items=[item for item in session.items if item in unaffected]
            )
            session.items[:] = [item for item in session.items if item not in unaffected]
            self._may_be_empty = True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        """Run the tests in workers, or return None to leave them to pytest's own loop."""
        self._finish_collecting(session)
        cut_short = self._watched and self._watched.cut_short
        if cut_short:
            cut_short.tape.row[PID] = os.getpid()  # its start is over, so the watcher need not worry
        if not session.items or (
            session.testsfailed and not session.config.option.continue_on_collection_errors
        ):
            if self._in_process is None:
                self._run(session, []).record_failed_collection()
            return None
        in_use = plugins.in_use(session.config)
        why = self._in_process
        if why is None and not self._is_plain:
            why = next(filter(None, (adapter.reason_to_stay_in_process() for adapter in in_use)), None)
            if why is None:
                self._run(session, in_use).go(self._launched, cut_short)
                return True
        if why:
            self._console.notice(f"running in process, unsupervised: {why}")
        self._collection.gc_thresholds.restore()
        xdist.stop_being_controller(session.config)
        if why is None and self._watched:
            self._run(session, in_use).go_plainly(self._watched.scratch)
        return None

    def _run(self, session: pytest.Session, adapters: Sequence[Adapter]) -> Run:
        return Run(
            CollectedSuite(session, self._settings, self._collection, adapters, self._nodes), self._console
        )

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        yield
        if internals.garbage_can_fail_the_run():
            gc.unfreeze()  # pytest's last collection is about to look for files and sockets that nobody closed
        if self._may_be_empty and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        self._console.write_closing_section(terminalreporter)


def _keep_only(session: pytest.Session, nodeids: Sequence[str]) -> None:
    """Deselect all but these tests, and put them in this order."""
    others = {item.nodeid: item for item in session.items}
    missing = [nodeid for nodeid in nodeids if nodeid not in others]
    if missing and not session.testsfailed:  # or else pytest shows the error in collection that explains it
        raise pytest.UsageError(f"--outlast-only: no selected test has the id {missing[0]}")
    session.items[:] = [others.pop(nodeid) for nodeid in nodeids if nodeid in others]
    if others:
        session.config.hook.pytest_deselected(items=list(others.values()))
