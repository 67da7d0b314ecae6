"""Hearing of the questions about paths for which Python has no audit event, such as `os.path.exists`."""

import os
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from outlast._pytest.inputs import states
from outlast._system.unpatched import real

Listener = Callable[[str, Any, FrameType], object]  # is given the question, the path and the frame that asks

_CAPABILITIES = (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks, os.supports_effective_ids)


class _Heard:
    """Takes the place of one of `os`'s functions. Like a built-in function, it pickles by name and is never bound."""

    def __init__(self, name: str, question: str) -> None:
        self.__name__ = self.__qualname__ = name
        self.__module__, self.__doc__ = "os", getattr(os, name).__doc__
        self.__wrapped__ = getattr(os, name)
        self._question, self._functions, self._frame = question, real.lookups, sys._getframe  # noqa: SLF001
        self.listeners: list[Listener] = []

    def __call__(self, /, path: Any, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        if keywords.get("dir_fd") is None:
            for listener in self.listeners:
                listener(self._question, path, self._frame(1))
        return self._functions[self.__name__](path, *arguments, **keywords)

    def __reduce__(self) -> str:
        return self.__name__


_QUESTIONS = {"stat": states.SIZE, "lstat": states.SIZE, "access": states.EXISTS, "readlink": states.LINK}
_heard = {name: _Heard(name, question) for name, question in _QUESTIONS.items()}


def listen(listener: Listener) -> Callable[[], None]:
    """Call `listener` before each question about a path. Returns a function that stops that."""
    for name, function in _heard.items():
        function.listeners = [*function.listeners, listener]
        setattr(os, name, function)
        for capable in _CAPABILITIES:
            if function.__wrapped__ in capable:
                capable.add(function)

    def stop() -> None:
        for name, function in _heard.items():
            function.listeners = [each for each in function.listeners if each != listener]
            if not function.listeners and getattr(os, name) is function:
                setattr(os, name, function.__wrapped__)

    return stop


class Imports:
    """A finder that finds nothing, and tells where each module is sought. A new file there would be imported."""

    def __init__(self, note: Callable[[str, str], object]) -> None:
        self._note = note
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> None:
        for folder in list(sys.path if path is None else path):
            self._note(folder, name.rpartition(".")[2])

    def invalidate_caches(self) -> None:
        """It has none, but some libraries call this on every finder."""
