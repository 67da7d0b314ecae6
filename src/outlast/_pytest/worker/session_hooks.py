"""The hooks that end a session, called in a worker for the plugins that need them there.

xdist calls them all, once for each worker and near the run's end. Our workers come and go, and a fork shares what
the suite set up at its start. So a plugin that knows nothing of workers, and perhaps stops a database at the end,
is called only if it has gathered something here that the main process cannot see.
"""

import contextlib
import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import pytest
from pluggy import HookImpl

from outlast._pytest.compat import hooks
from outlast._pytest.compat.early_checks import is_written_for_xdist
from outlast._pytest.compat.known_plugins import Needs, is_known, needs
from outlast._pytest.compat.reporters import RESULT_HOOKS
from outlast._pytest.worker import gathered

_CLOSING = ("pytest_sessionfinish", "pytest_terminal_summary", "pytest_unconfigure")
_ALSO_IN_MAIN = (*RESULT_HOOKS, *_CLOSING, "pytest_configure", "pytest_sessionstart", "__init__")


class SessionEnd:
    def __init__(self, session: pytest.Session, configured_here: bool) -> None:
        """Before the first test."""
        self._session, self._config = session, session.config
        self._always: list[HookImpl] = []
        self._before: dict[HookImpl, object] = {}
        for name in _CLOSING:
            for hook in hooks.implementations(self._config, name):
                # Only what was configured in this process may be unconfigured in it.
                expected = name == "pytest_sessionfinish" or (
                    name == "pytest_unconfigure" and configured_here
                )
                if expected and (is_written_for_xdist(hook.plugin) or needs(hook.plugin, Needs.FINISH)):
                    self._always.append(hook)
                if not is_known(hook.plugin):
                    self._before[hook] = self._snapshot(hook)

    def _snapshot(self, hook: HookImpl) -> object:
        return gathered.snapshot(hook.function, self._session, _filled_by_reports(hook.plugin))

    def finish(self, status: int) -> Iterator[str]:
        """Yields what fails the run. xdist would ignore a worker's verdict, where plain pytest would not."""
        config: Any = self._config
        session = self._session
        judges = [hook for hook, before in self._before.items() if self._snapshot(hook) != before]
        session.exitstatus, failures = status, session.testsfailed
        config.workeroutput.update(
            exitstatus=int(status), shouldfail=session.shouldfail, shouldstop=session.shouldstop
        )
        terminal = config.pluginmanager.get_plugin("terminalreporter")
        arguments = {"session": session, "config": config, "exitstatus": status, "terminalreporter": terminal}
        for name in _CLOSING:
            if terminal or name != "pytest_terminal_summary":
                with self._exit_as_status():
                    hooks.call_only(config, name, [*self._always, *judges], **arguments)
        if judges and (session.exitstatus not in (0, status) or session.testsfailed > failures):
            who = " or ".join(dict.fromkeys(hooks.module_of(hook.plugin) for hook in judges))
            yield f"{who} failed the session in this worker, with exit status {int(session.exitstatus) or 1}"

    @contextlib.contextmanager
    def _exit_as_status(self) -> Iterator[None]:
        try:
            yield
        except pytest.exit.Exception as error:
            print(error.msg)
            self._session.exitstatus = error.returncode or self._session.exitstatus


def _filled_by_reports(plugin: object) -> set[str]:
    """The names that only the plugin's hooks for results use. The main process calls those too, for every test."""
    by_reports: set[str] = set()
    otherwise: set[str] = set()
    for name, value in vars(plugin if isinstance(plugin, ModuleType) else type(plugin)).items():
        function = inspect.getattr_static(value, "__wrapped__", value)  # as a fixture has
        if inspect.isfunction(function) and (name in RESULT_HOOKS or name not in _ALSO_IN_MAIN):
            (by_reports if name in RESULT_HOOKS else otherwise).update(gathered.names_in(function.__code__))
    return by_reports - otherwise
