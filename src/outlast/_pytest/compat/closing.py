"""The suite's code that closes a session, taken apart into steps that can each be run alone.

That is the rest of each wrapper of `pytest_runtestloop`, the three closing hooks, and what `config.add_cleanup` was
given, in the order in which pytest would run them. The known plugins' code is left out.
"""

import atexit
import contextlib
import functools
import gc
import inspect
import logging
import sys
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import pytest
from pluggy import HookImpl, Result

from outlast._pytest.common.finalizers import Finalizers
from outlast._pytest.common.writers import Writers
from outlast._pytest.compat import hooks, interpreter
from outlast._pytest.compat.known_plugins import KNOWN, is_known
from outlast._pytest.compat.worker_checks import file_at, module_at

LOOP, FINISH = "pytest_runtestloop", "pytest_sessionfinish"
SUMMARY, UNCONFIGURE = "pytest_terminal_summary", "pytest_unconfigure"
CLEANUP = "add_cleanup"


class Step(NamedTuple):
    hook: str  # or CLEANUP
    file: str
    line: int
    run: Callable[[], object]
    is_python: bool = True  # as opposed to a single call of a built-in function

    @property
    def name(self) -> str:
        """The step's hook and place, which are the same in every process."""
        return f"{self.hook} at {self.file}:{self.line}"


class ClosingCode:
    def __init__(self, config: pytest.Config) -> None:
        """Start noting the clean-ups that are added. It is made before conftest files are imported."""
        self._config = config
        self._loop_wrappers: list[Step] = []
        self._cleanups: list[Step] = []
        self._pytests_attributes = set(vars(config))
        add_cleanup = config.add_cleanup

        def note_cleanup(func: Callable[[], None]) -> None:
            caller = sys._getframe(1)
            if module_at(caller).partition(".")[0] not in KNOWN:
                is_python = not inspect.isbuiltin(getattr(func, "func", func))
                self._cleanups.append(Step(CLEANUP, file_at(caller), caller.f_lineno, func, is_python))
            add_cleanup(func)

        vars(config)["add_cleanup"] = note_cleanup

    def collected(self) -> None:
        """Keep hold of the wrappers of `pytest_runtestloop`, which is about to be called.

        A worker never returns to them.
        """
        vars(self._config).pop("add_cleanup", None)
        for implementation in self._implementations(LOOP):
            if hooks.is_wrapper(implementation):
                hooks.replace(implementation, self._keeping_generator(implementation))

    def _keeping_generator(self, implementation: HookImpl) -> Callable[..., object]:
        function, place = implementation.function, _place(implementation)

        @functools.wraps(function)
        def start(*arguments: object) -> object:
            generator: Any = function(*arguments)
            resume = functools.partial(_resume, implementation, generator, True)
            self._loop_wrappers.append(Step(LOOP, *place, resume))
            return generator

        return start

    @property
    def has_steps(self) -> bool:
        closing = (self._implementations(hook) for hook in (FINISH, SUMMARY, UNCONFIGURE))
        return bool(self._loop_wrappers or self._cleanups or any(closing))

    @property
    def has_exit_handlers(self) -> bool:
        return not all(map(self._is_known_handler, interpreter.exit_handlers()))

    def forget_known_exit_handlers(self) -> None:
        """Unregister the handlers of pytest and the known plugins, which are the main process's, and logging's."""
        for handler in filter(self._is_known_handler, interpreter.exit_handlers()):
            atexit.unregister(handler)

    def _is_known_handler(self, handler: Callable[..., object]) -> bool:
        temporary_folders = getattr(getattr(self._config, "_tmp_path_factory", None), "_exit_stack", None)
        return (
            handler is logging.shutdown
            or str(getattr(handler, "__module__", "")).partition(".")[0] in KNOWN
            or (temporary_folders is not None and handler == temporary_folders.close)
        )

    def hook_steps(self, session: pytest.Session) -> Iterator[Step]:
        """Yield the steps of the hooks. Run each before taking the next, whose arguments depend on it."""
        yield from reversed(self._loop_wrappers)
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        arguments = {"session": session, "config": self._config, "terminalreporter": terminal}
        arguments["exitstatus"] = session.exitstatus
        for hook in (FINISH, SUMMARY, UNCONFIGURE):
            if terminal or hook != SUMMARY:
                yield from self._steps_of(hook, arguments)

    def cleanup_steps(self) -> list[Step]:
        return self._cleanups[::-1]

    def drop_attributes(self, session: pytest.Session) -> None:
        """Let go of what plugins keep on the config and the session, which a worker's stack would hold for ever."""
        for name in vars(self._config).keys() - self._pytests_attributes:
            del vars(self._config)[name]
        for stash in (self._config.stash, session.stash):
            for key, value in list(stash._storage.items()):
                if type(value).__module__.partition(".")[0] not in (*KNOWN, "contextlib"):
                    del stash[key]
        vars(session).clear()

    def _steps_of(self, hook: str, arguments: dict[str, Any]) -> Iterator[Step]:
        after: list[Step] = []
        for implementation in reversed(self._implementations(hook)):
            given = (arguments[name] for name in implementation.argnames)
            call, place = functools.partial(implementation.function, *given), _place(implementation)
            if hooks.is_wrapper(implementation):
                generator: Any = call()
                yield Step(hook, *place, functools.partial(next, generator, None))
                after.append(Step(hook, *place, functools.partial(_resume, implementation, generator, [])))
            else:
                yield Step(hook, *place, call)
        yield from reversed(after)

    def _implementations(self, hook: str) -> list[HookImpl]:
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        every = hooks.implementations(self._config, hook)
        return [each for each in every if not is_known(each.plugin) and each.plugin is not terminal]


class Afterwards:
    """Work for when the main process has ended the session for real. Each piece may return a line to print."""

    def __init__(self, config: pytest.Config) -> None:
        """It is made before conftest files are imported, since the clean-ups and exit handlers added first run last."""
        self._after_pytest: list[Callable[[], str | None]] = []
        self._at_exit: list[Callable[[], str | None]] = []
        config.add_cleanup(functools.partial(self._run, self._after_pytest))
        atexit.register(self._run_at_exit)

    def add(self, work: Callable[[], str | None], at_exit: bool) -> None:
        (self._at_exit if at_exit else self._after_pytest).append(work)

    def _run_at_exit(self) -> None:
        if self._at_exit:
            gc.unfreeze()
            Finalizers().call()  # or else they would write over the work
            self._run(self._at_exit)

    @staticmethod
    def _run(pieces: list[Callable[[], str | None]]) -> None:
        if pieces:
            gc.unfreeze()
            Writers().flush()
        for work in pieces:
            if line := work():
                print(f"outlast: {line}", file=sys.stderr)


def _place(implementation: HookImpl) -> tuple[str, int]:
    return hooks.file_of(implementation), hooks.code_of(implementation).co_firstlineno


def _resume(implementation: HookImpl, generator: Generator[None, Any, Any], result: object) -> None:
    outcome = Result(result, None)
    with contextlib.suppress(StopIteration):
        generator.send(outcome if implementation.hookwrapper else result)
    outcome.get_result()  # which raises what an old-style wrapper has forced on it
