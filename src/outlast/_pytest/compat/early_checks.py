"""Plugins that ask whether they are in an xdist worker before there is one.

A fork after collection has the answer that the main process got. Workers are therefore spawned for such a plugin
or, where they cannot be, its start-up hooks are called again in each fork.
"""

import sys
from collections import defaultdict
from types import CodeType, FrameType, ModuleType

import pytest
from pluggy import HookImpl

from outlast._pytest.compat import hooks
from outlast._pytest.compat.known_plugins import is_known
from outlast._pytest.compat.worker_checks import WorkerChecks, files_on_stack, module_at

_START_UP = ("pytest_configure", "pytest_sessionstart")
_FOR_NODES = ("pytest_configure_node", "pytest_testnodeready", "pytest_testnodedown")


class EarlyChecks:
    """A plugin of the main process, which notes who asks for `config.workerinput` during start-up."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._askers: list[str] = []  # modules
        self._asking: set[CodeType | None] = set()  # the start-up hooks within which they asked
        self._registered: dict[CodeType | None, list[object]] = defaultdict(list)  # by start-up hook
        self._files: set[str] = set()  # of all code that was running when they asked
        self._checks = WorkerChecks(config, self._note)
        config.pluginmanager.register(self)

    def stop_watching(self) -> None:
        self._checks.close()

    def _note(self, frame: FrameType) -> None:
        self._askers.append(module_at(frame))
        self._asking.add(_start_up_hook(frame))
        self._files |= files_on_stack(frame)

    def aware_files(self) -> set[str]:
        """The files whose code knows of xdist's workers: it has asked, or it has one of the controller's hooks."""
        for_nodes = (each for hook in _FOR_NODES for each in hooks.implementations(self._config, hook))
        return self._files | {hooks.file_of(each) for each in for_nodes}

    def pytest_plugin_registered(self, plugin: object) -> None:
        if not isinstance(plugin, ModuleType):
            self._registered[_start_up_hook(sys._getframe())].append(plugin)

    def reason_to_spawn(self) -> str | None:
        if self._askers:
            return f"{self._askers[0]} asks whether it is in a worker before the workers start"
        if starting := self._to_call_again("pytest_sessionstart"):
            return f"{hooks.module_of(starting[0].plugin)} expects pytest_sessionstart in each xdist worker"
        return None

    def _to_call_again(self, hook: str) -> list[HookImpl]:
        aware = self.aware_files() if hook == "pytest_sessionstart" else ()
        return [
            each
            for each in hooks.implementations(self._config, hook)
            if not is_known(each.plugin)
            and (hooks.code_of(each) in self._asking or hooks.file_of(each) in aware)
        ]

    def start_again(self, session: pytest.Session) -> None:
        """In a fork, call the start-up hooks that have asked again, and drop the plugins that they had registered."""
        manager = self._config.pluginmanager
        for implementation in [each for hook in _START_UP for each in self._to_call_again(hook)]:
            for plugin in filter(manager.is_registered, self._registered[hooks.code_of(implementation)]):
                manager.unregister(plugin)
        for hook in _START_UP:
            hooks.call_only(
                self._config, hook, self._to_call_again(hook), config=self._config, session=session
            )


def _start_up_hook(frame: FrameType | None) -> CodeType | None:
    while frame and frame.f_code.co_name not in _START_UP:
        frame = frame.f_back
    return frame.f_code if frame else None
