"""pluggy's private parts: whose a hook implementation is, and changing or removing one."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Container
from types import CodeType, ModuleType
from typing import Any

import pytest
from pluggy import HookImpl

Context = Callable[[], contextlib.AbstractContextManager[object]]


def implementations(config: pytest.Config, hook: str) -> list[HookImpl]:
    caller = getattr(config.hook, hook, None)
    return caller.get_hookimpls() if caller else []


def module_of(plugin: object) -> str:
    return plugin.__name__ if isinstance(plugin, ModuleType) else type(plugin).__module__


def package_of(plugin: object) -> str:
    return module_of(plugin).partition(".")[0]


def code_of(implementation: HookImpl) -> CodeType:
    code: CodeType = getattr(inspect.unwrap(implementation.function), "__code__", code_of.__code__)
    return code


def file_of(implementation: HookImpl) -> str:
    return os.path.abspath(code_of(implementation).co_filename)  # noqa: PTH100


def is_wrapper(implementation: HookImpl) -> bool:
    return implementation.wrapper or implementation.hookwrapper


def replace(implementation: HookImpl, function: Callable[..., object]) -> None:
    """Have pluggy call `function` for this implementation, even in a call of the hook that is under way."""
    vars(HookImpl)["function"].__set__(implementation, function)


def surround(implementation: HookImpl, context: Context) -> None:
    function = implementation.function

    @functools.wraps(function)
    def surrounded(*arguments: object) -> object:
        __tracebackhide__ = True
        with context():
            return function(*arguments)

    if not is_wrapper(implementation):
        replace(implementation, surrounded)


def change_argument(implementation: HookImpl, name: str, change: Callable[[Any], object]) -> None:
    function, position = implementation.function, implementation.argnames.index(name)

    @functools.wraps(function)
    def changed(*arguments: object) -> object:
        __tracebackhide__ = True
        return function(*arguments[:position], change(arguments[position]), *arguments[position + 1 :])

    replace(implementation, changed)


def mute(config: pytest.Config, plugin: object, muted: Callable[[str], bool]) -> None:
    """Stop calling some of a plugin's hooks, but leave it for others to find by name."""
    for hook in config.pluginmanager.get_hookcallers(plugin) or ():
        if muted(hook.name):
            hook._remove_plugin(plugin)


def call_only(config: pytest.Config, hook: str, chosen: Container[HookImpl], /, **arguments: Any) -> None:
    if only := [each for each in implementations(config, hook) if each in chosen]:
        config.pluginmanager._hookexec(hook, only, arguments, False)
