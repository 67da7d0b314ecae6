"""Answers that pytest works out again for every test, and that a worker remembers: a tenth of an empty test's time."""

from pathlib import Path
from types import FunctionType
from typing import Any

import pytest
from _pytest import python


def take(session: pytest.Session) -> None:
    _remember_source_files()
    _remember_hook_proxies(session)


def _remember_source_files() -> None:
    locate = python.getfslineno  # type: ignore[attr-defined]
    paths: dict[str, Path] = {}

    def locate_quickly(function: Any) -> Any:
        if type(function) is not FunctionType or vars(function).keys() - {"pytestmark"}:
            return locate(function)  # it may wrap another, or ask to be placed as one
        file, line = function.__code__.co_filename, function.__code__.co_firstlineno - 1
        if file in paths:
            return paths[file], line
        found = locate(function)
        if isinstance(found[0], Path) and (str(found[0]), found[1]) == (file, line):
            paths[file] = found[0]
        return found

    python.getfslineno = locate_quickly  # type: ignore[attr-defined, assignment]


def _remember_hook_proxies(session: Any) -> None:
    find, conftests = session.gethookproxy, session.config.pluginmanager._conftest_plugins
    last: tuple[object, int, Any] = (None, 0, None)

    def find_quickly(path: Any) -> Any:
        nonlocal last
        if path is not last[0] or len(conftests) != last[1]:
            last = path, len(conftests), find(path)
        return last[2]

    session.gethookproxy = find_quickly
