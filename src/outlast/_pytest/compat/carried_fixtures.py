"""Carrying the values of shared fixtures to workers that are not forks of the main process."""

import inspect
import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import pytest

from outlast._pytest.compat.internals import fixture_definition, with_dependencies

# Their fixtures, such as `tmp_path_factory` and `worker_id`, belong to each process.
_OWN_IN_EACH = ("_pytest", "xdist", "outlast")


class Carried(NamedTuple):
    name: str
    place: tuple[str, int]  # of its definition
    value: bytes | None = None  # None if it has none, or one that cannot travel
    error: str | None = None
    skipped: bool = False


class _LeftBehind:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, _: str) -> NoReturn:
        raise AttributeError(f"the value of the fixture {self._name!r} has stayed in the main process")


def pack(items: Sequence[pytest.Item], names: Sequence[str]) -> list[Carried]:
    """Pickle the shared fixtures' values. Raises ValueError for one that tests need, and that cannot be pickled."""
    shared = {
        definition: None
        for item in items
        for name in names
        if getattr(fixture_definition(item, name), "cached_result", None)
        for each in with_dependencies(item, name)
        if (definition := fixture_definition(item, each))
        and definition.cached_result
        and not definition.func.__module__.startswith(_OWN_IN_EACH)
    }
    needed = {*names, *_asked_for(items, shared)}
    return [_pack(definition, definition.argname in needed) for definition in shared]


def _asked_for(items: Sequence[Any], shared: dict[Any, None]) -> Iterator[str]:
    """Tell which shared fixtures a test asks for, itself or through a fixture that workers set up."""
    for item in items:
        yield from getattr(getattr(item, "_fixtureinfo", None), "argnames", ())
        for name in getattr(item, "fixturenames", ()):
            if (definition := fixture_definition(item, name)) and definition not in shared:
                yield from definition.argnames


def _pack(definition: Any, needed: bool) -> Carried:
    carried = Carried(definition.argname, _place(definition))
    value, _, raised = definition.cached_result
    if raised:
        error = raised[0]
        if isinstance(error, pytest.skip.Exception):
            return carried._replace(error=error.msg or "", skipped=True)
        return carried._replace(error=str(pytest.ExceptionInfo.from_exception(error).getrepr(style="short")))
    try:
        return carried._replace(value=pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
    except Exception as error:
        if needed:
            raise ValueError(f"the value of {carried.name!r} cannot be pickled ({error})") from None
        return carried


def _place(definition: Any) -> tuple[str, int]:
    code = inspect.unwrap(definition.func).__code__
    return code.co_filename, code.co_firstlineno


def install(items: Sequence[pytest.Item], fixtures: Iterable[Carried]) -> None:
    """Put the shared values into a worker's fixture caches. With no finaliser, such a cache is never cleared."""
    for carried in fixtures:
        for definition in {fixture_definition(item, carried.name) for item in items}:
            if definition and _place(definition) == carried.place:
                try:
                    definition.cached_result = (_unpack(carried), None, None)
                except (Exception, pytest.fail.Exception, pytest.skip.Exception) as error:
                    definition.cached_result = (None, None, (error, error.__traceback__))


def _unpack(carried: Carried) -> object:
    __tracebackhide__ = True
    if carried.error is None:
        return _LeftBehind(carried.name) if carried.value is None else pickle.loads(carried.value)
    if carried.skipped:
        pytest.skip(carried.error)
    pytest.fail(carried.error, pytrace=False)
