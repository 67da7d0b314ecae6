"""Putting other functions in the place of the standard library's, under every name that a module has for them."""

import _thread
import contextlib
import functools
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from types import BuiltinFunctionType
from typing import Any

from outlast._system.unpatched import namespace_of, real

Function = Callable[..., Any]

# Python's import system calls these directly, and is to find the real files.
_LEFT_ALONE = ("posix", "_io")
_REPLACEABLE = ("posix", "io", "_io", "time", "_sqlite3")  # the homes of built-in functions
_searched: set[str] = set()
_names: list[tuple[dict[str, Any], str, Function]] = [(real.lookups, *each) for each in real.lookups.items()]


def find_names() -> list[tuple[dict[str, Any], str, Function]]:
    """Each module's namespace, name and function, for the functions that may be replaced. A module is searched once."""
    for name in sys.modules.keys() - _searched - set(_LEFT_ALONE):
        _searched.add(name)
        contents = namespace_of(sys.modules.get(name))
        _names.extend(
            (contents, key, value)
            for key, value in list(contents.items())
            if value is shutil.rmtree
            or (type(value) is BuiltinFunctionType and value.__module__ in _REPLACEABLE)
        )
    return _names


class CannotGoOn(BaseException):
    """A step needs something that a rehearsal withholds. This must get past its `except Exception`."""


class StandIns:
    """Replacement functions. They act only while `active`, and not in threads that were there before `install`."""

    def __init__(self) -> None:
        self.active = False
        self._places: list[tuple[dict[str, Any], str, Function, Function]] = []
        self._spared: set[int] = set()  # threads

    def prepare(self, replacements: Mapping[Function, Function]) -> None:
        """Find every name of the functions to replace. A fork server does this once for all its workers."""
        stand_ins = {original: self.wrap(original, new) for original, new in replacements.items()}
        self._places = [
            (contents, key, function, stand_ins[function])
            for contents, key, function in find_names()
            if function in stand_ins
        ]

    def wrap(self, original: Function, replacement: Function) -> Function:
        """Return the stand-in for `original`. Within `replacement`, the standard library is the real one."""

        @functools.wraps(original)
        def stand_in(*arguments: Any, **keywords: Any) -> Any:
            if not self.apply:
                return original(*arguments, **keywords)
            with self.set_aside():
                return replacement(*arguments, **keywords)

        return stand_in

    def install(self) -> None:
        self._spared = set(sys._current_frames()) - {_thread.get_ident()}  # noqa: SLF001
        for contents, key, original, stand_in in self._places:
            if contents.get(key) is original:
                contents[key] = stand_in

    @property
    def apply(self) -> bool:
        return self.active and _thread.get_ident() not in self._spared

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Let this thread use the real functions meanwhile."""
        was_spared = (thread := _thread.get_ident()) in self._spared
        self._spared.add(thread)
        try:
            yield
        finally:
            if not was_spared:
                self._spared.discard(thread)

    def call_back(self, function: Function, *arguments: Any) -> Any:
        """From within a replacement, call the suite's code, to which the stand-ins apply again."""
        self._spared.discard(_thread.get_ident())
        try:
            return function(*arguments)
        finally:
            self._spared.add(_thread.get_ident())
