"""Telling whether a hook has something new to say in this worker: whether what its code reads has changed."""

import dis
import functools
import inspect
import sys
from collections import ChainMap, deque
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import pytest

_MOST_OBJECTS = 5_000  # besides containers' plain values, and the tests
# These change in every worker, and say nothing of a plugin's own state.
_PYTESTS_OWN = {"testsfailed", "shouldfail", "shouldstop", "exitstatus", "workerinput", "workeroutput"}
_NOT_FOLLOWED = {*sys.stdlib_module_names, "_pytest", "pluggy", "pytest", "outlast"}


def names_in(code: CodeType) -> Iterator[str]:
    yield from (name for name in (*code.co_names, *code.co_freevars) if name != "items" or _reads_items(code))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)
        elif isinstance(constant, str):  # for `getattr`
            yield constant


@functools.cache
def _reads_items(code: CodeType) -> bool:
    """As opposed to calling a dictionary's method, which must not lead to `session.items`."""
    return any(
        each.argval == "items" and each.opname != "LOAD_METHOD" and "NULL|self" not in each.argrepr
        for each in dis.get_instructions(code)
    )


def snapshot(hook: Callable[..., object], session: pytest.Session, ignored: set[str]) -> object:
    """Equal to an earlier one if nothing has changed that the hook, or a function that it calls, names."""
    names: dict[str, None] = {}
    allowance = iter(range(_MOST_OBJECTS))  # for all the walks together
    while True:
        # A function that is found on the way may name more of the objects that have been seen already.
        known = len(names)
        state = _walk([hook, session, session.config], names, ignored | _PYTESTS_OWN, allowance)
        if state is None:
            return object()  # too much to tell, so it may have changed
        if len(names) == known:
            return state


def _walk(
    roots: list[Any], names: dict[str, None], ignored: set[str], allowance: Iterator[int]
) -> list[object] | None:
    state: list[object] = []
    seen: dict[int, object] = {}
    queue = deque(roots)
    while queue:
        value = queue.popleft()
        kind = type(value)
        if value is None or kind in (str, bytes, bool, int, float):
            state.append(value)
        elif id(value) not in seen:
            if not issubclass(kind, pytest.Item) and next(allowance, None) is None:
                return None
            seen[id(value)] = value
            if kind is FunctionType and str(value.__module__).partition(".")[0] not in _NOT_FOLLOWED:
                names.update(dict.fromkeys(name for name in names_in(value.__code__) if name not in ignored))
            parts = _parts(value, kind, names, seen)
            state.append((kind, len(parts)))
            queue += parts
    return state


def _parts(value: Any, kind: type, names: dict[str, None], seen: dict[int, object]) -> list[Any]:
    """It runs none of the value's own code, which may be a lazy module's or a mock's."""
    for container in (list, tuple, set, deque):
        if issubclass(kind, container):
            return list(container.__iter__(value))
    if issubclass(kind, dict):
        return list(dict.values(value))
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind is FunctionType:
        if str(value.__module__).partition(".")[0] in _NOT_FOLLOWED:
            return []
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        scope = ChainMap({name: _contents(cell) for name, cell in cells}, value.__globals__)
        return [scope[name] for name in names_in(value.__code__) if name in scope and name in names]
    if kind is pytest.Stash:
        return [value.get(key, None) for key in list(seen.values()) if type(key) is pytest.StashKey]
    if issubclass(kind, type):
        attributes, kinds = vars(type)["__dict__"].__get__(value), vars(type)["__bases__"].__get__(value)
    else:
        attributes, kinds = _own_attributes(value), [kind]
    if issubclass(kind, ModuleType) and attributes.get("__name__") in sys.stdlib_module_names:
        return []
    return [*(each for name, each in list(attributes.items()) if name in names and each is not None), *kinds]


def _own_attributes(value: object) -> Mapping[str, Any]:
    descriptor = inspect.getattr_static(value, "__dict__", None)
    is_plain = type(descriptor) in (GetSetDescriptorType, MemberDescriptorType)  # and not a proxy's property
    return object.__getattribute__(value, "__dict__") if is_plain else {}


def _contents(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None
