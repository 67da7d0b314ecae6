"""Plugins that ask whether they are in an xdist worker before there is one.

A fork after collection has the answer that the main process got. Workers are therefore spawned for such a plugin
or, where they cannot be, its start-up hooks are called again in each fork.
"""

import functools
import inspect
import re
import sys
from collections import defaultdict
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

import pytest
from pluggy import HookImpl

from outlast._pytest.compat import hooks
from outlast._pytest.compat.known_plugins import KNOWN, is_known

_START_UP = ("pytest_configure", "pytest_sessionstart")
_PROTOCOL = re.compile(
    rb"worker(in|out)put|is_xdist_|get_xdist_worker_id|PYTEST_XDIST_WORKER\b|pytest_testnodedown"
)


class EarlyChecks:
    """A plugin of the main process."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._askers: list[str] = []  # modules
        self._asking: set[CodeType | None] = set()  # the start-up hooks within which they asked
        self._registered: dict[CodeType | None, list[object]] = defaultdict(list)  # by start-up hook

        def missing(_: object, name: str) -> Any:
            if name in ("workerinput", "workeroutput"):
                self._note(sys._getframe(1))
            raise AttributeError(f"'Config' object has no attribute {name!r}", name=name, obj=config)

        self._patch = pytest.MonkeyPatch()
        self._patch.setattr(type(config), "__getattr__", missing, raising=False)
        config.pluginmanager.register(self)

    def pass_for_worker(self, worker_input: dict[str, Any]) -> None:
        """In an agent. A plugin that asks is told yes, and its forks would have the wrong worker's answer."""

        def watched(name: str) -> property:
            def get(config: object) -> Any:
                self._note(sys._getframe(1))
                if name not in vars(config):
                    raise AttributeError(name)
                return vars(config)[name]

            return property(
                get,
                lambda config, value: vars(config).update({name: value}),
                lambda config: vars(config).pop(name),
            )

        vars(self._config).update(workerinput=worker_input, workeroutput={})
        for name in ("workerinput", "workeroutput"):
            self._patch.setattr(type(self._config), name, watched(name), raising=False)

    def stop_watching(self) -> None:
        self._patch.undo()

    def _note(self, frame: FrameType) -> None:
        # Past `is_xdist_worker` and its like, to their caller.
        while frame.f_back and frame.f_globals.get("__name__") == "xdist.plugin":
            frame = frame.f_back
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] not in KNOWN:
            self._askers.append(module)
            self._asking.add(_start_up_hook(frame))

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
        return [
            each
            for each in hooks.implementations(self._config, hook)
            if _code(each) in self._asking
            or (hook == "pytest_sessionstart" and is_written_for_xdist(each.plugin))
        ]

    def start_again(self, session: pytest.Session) -> None:
        """In a fork. What those hooks registered in the main process makes way for what they register now."""
        manager = self._config.pluginmanager
        for implementation in [each for hook in _START_UP for each in self._to_call_again(hook)]:
            for plugin in filter(manager.is_registered, self._registered[_code(implementation)]):
                manager.unregister(plugin)
        for hook in _START_UP:
            hooks.call_only(
                self._config, hook, self._to_call_again(hook), config=self._config, session=session
            )


def is_written_for_xdist(plugin: object) -> bool:
    """Whether it is not one of the known plugins, and its source speaks of xdist's workers."""
    if is_known(plugin):
        return False
    if isinstance(plugin, ModuleType):
        return _speaks_of_workers(str(vars(plugin).get("__file__")))
    # Not by the class's module, whose name several conftest files may share.
    methods = [
        each for kind in type(plugin).__mro__ for each in vars(kind).values() if inspect.isfunction(each)
    ]
    return any(_speaks_of_workers(method.__code__.co_filename) for method in methods)


@functools.cache
def _speaks_of_workers(file: str) -> bool:
    try:
        return bool(_PROTOCOL.search(Path(file).read_bytes()))
    except OSError:
        return False


def _start_up_hook(frame: FrameType | None) -> CodeType | None:
    while frame and frame.f_code.co_name not in _START_UP:
        frame = frame.f_back
    return frame.f_code if frame else None


def _code(implementation: HookImpl) -> CodeType:
    code: CodeType = getattr(inspect.unwrap(implementation.function), "__code__", _code.__code__)
    return code
