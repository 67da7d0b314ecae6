"""Noticing when code asks whether it is in an xdist worker, or reads a variable that differs between workers."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import pytest

from outlast._pytest.compat.known_plugins import KNOWN

_ATTRIBUTES = ("workerinput", "workeroutput")
_ASK_FOR_OTHERS = ("os", "collections.abc", "_collections_abc", "xdist.plugin", __name__)


def module_at(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def file_at(frame: FrameType) -> str:
    return os.path.abspath(frame.f_code.co_filename)  # noqa: PTH100


def files_on_stack(frame: FrameType) -> set[str]:
    return {file_at(each) for each, _ in traceback.walk_stack(frame)}


def _asker() -> FrameType | None:
    """The frame that has asked, past `os.getenv`, `is_xdist_worker` and their like. None for a known plugin's."""
    frame = sys._getframe(2)
    while frame.f_back and module_at(frame) in _ASK_FOR_OTHERS:
        frame = frame.f_back
    return None if module_at(frame).partition(".")[0] in KNOWN else frame


class VariableReads:
    """Calls `note` when one of `variables` is read, other than to copy them all. None stands for every variable."""

    def __init__(self, variables: frozenset[str] | None, note: Callable[[str, FrameType], object]) -> None:
        plain: Any = type(os.environ)
        self._plain = plain
        being_copied: set[str] = set()

        class Watching(plain):  # type: ignore[misc]
            def __iter__(self) -> Iterator[str]:
                being_copied.clear()
                for key in plain.__iter__(self):
                    if variables is None or key in variables:
                        being_copied.add(key)
                    yield key

            def __getitem__(self, key: str) -> Any:
                if key in being_copied:
                    being_copied.remove(key)
                elif (variables is None or key in variables) and (frame := _asker()):
                    note(key, frame)
                return plain.__getitem__(self, key)

        os.environ.__class__ = Watching

    def close(self) -> None:
        os.environ.__class__ = self._plain


class WorkerChecks:
    """Calls `note` when `config.workerinput` or `config.workeroutput` is asked for."""

    def __init__(self, config: pytest.Config, note: Callable[[FrameType], object]) -> None:
        def watched(name: str) -> property:
            def get(asked: object) -> Any:
                if asked is config and (frame := _asker()):
                    note(frame)
                if name not in vars(asked):
                    raise AttributeError(f"'Config' object has no attribute {name!r}", name=name, obj=asked)
                return vars(asked)[name]

            def delete(asked: object) -> None:
                del vars(asked)[name]

            return property(get, lambda asked, value: vars(asked).update({name: value}), delete)

        self._patch = pytest.MonkeyPatch()
        for name in _ATTRIBUTES:
            self._patch.setattr(type(config), name, watched(name), raising=False)

    def close(self) -> None:
        self._patch.undo()
